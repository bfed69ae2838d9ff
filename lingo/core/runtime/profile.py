"""Where a training step's time and memory go, by layer and by op."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core import tables
from lingo.core.base import calls, compilation
from lingo.core.base.layer import BaseLayer
from lingo.core.runtime import analysis, benchmark_flops
from lingo.core.runtime.benchmark_run import INPUT_SCOPE, Step, TimedRun
from lingo.core.runtime.profile_trace import OpRun

_BACKWARD_SCOPE = "gradient_tape"
_XLA = "XLA"

# In a trace, the name of an op within a loop, branch or call has this prefix.
_CALL_PREFIX = re.compile(r".*(?:/_\d+|PartitionedCall(?:_\d+)?)/")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_OPAQUE = (tf.resource, tf.variant, tf.string)
_ALLOCATION_FREE_OPS = (
    "ReadVariableOp",
    "Identity",
    "Reshape",
    "TensorListGetItem",
    "TensorListPopBack",
)

TRACED_STEPS = 3

_INPUT, _REST = "(input)", "(optimiser and the rest)"
_BRANCH = re.compile(r"/\w+/_\d+(?=/)")  # As in while/body/_7/, which is no layer called body.
_SHOWN_SHAPES = 4
_FIGURES = ("ms", "share", "MFLOP", "MiB", "device")

_NOTES = """\
Figures are for one step, and a layer's include its children's. Times are of ops, which may run
side by side, so their sum can exceed the step. Memory is what the ops write, not what is held at
once. FLOPs are those of products and convolutions. What XLA compiles is one op, and ops
of a few microseconds may be left out."""


@dataclasses.dataclass(frozen=True)
class _OpInfo:
    """What the graph says about one op of a trace."""

    name: str
    """Its name, with the scopes of the layers that it belongs to."""
    type: str
    input_shapes: str = ""
    output_bytes: int = 0
    made_as: tuple[str, str] | None = None
    """Its name and type in the graph, before TensorFlow fused or replaced it."""
    device: str = ""
    """The one that it asked for, if any, as in `CPU:1`."""


class _OpIndex:
    """An index of a function's ops. It runs the function once, to learn their dynamic shapes."""

    def __init__(self, fn: Callable[[], Any]) -> None:
        self._graphs: dict[tf.Graph, None] = {}
        self._shapes: dict[Any, list[int] | None] = {}
        self._layer_inputs: dict[BaseLayer, list[tf.Tensor]] = {}
        with calls.Observe(self._WatchLayer):
            traced = benchmark_flops.TraceWatching(fn, self._Watch)
        traced()
        self._ops: dict[str, list[tf.Operation]] = {}
        for graph in self._graphs:
            for op in graph.get_operations():
                self._ops.setdefault(op.name, []).append(op)

    def Describe(self, name: str, op_type: str) -> _OpInfo:
        """Looks up an op of a trace. If its name is ambiguous, only name and type are known."""
        ops = self._ops.get(_CALL_PREFIX.sub("", name), ())
        found = {self._Info(op, name, op_type) for op in ops}
        return found.pop() if len(found) == 1 else _OpInfo(name, op_type)

    def InputShapes(self) -> dict[BaseLayer, str]:
        """Returns the input shapes of each layer's first call, in the order of the calls."""
        return {layer: self._Texts(inputs) for layer, inputs in self._layer_inputs.items()}

    def _WatchLayer(self, call: calls.Call, run: Callable[[], Any]) -> Any:
        leaves = tf.nest.flatten([call.args, call.kwargs])
        self._layer_inputs.setdefault(call.layer, [x for x in leaves if isinstance(x, tf.Tensor)])
        return run()

    def _Watch(self, op: tf.Operation) -> None:
        if compilation.IsCompiling() or op.type == "Placeholder":
            return
        self._graphs[op.graph] = None
        for x in (*op.inputs, *op.outputs):
            if not (x.shape.is_fully_defined() or x.dtype in _OPAQUE or x.ref() in self._shapes):
                self._NoteShape(x)

    def _NoteShape(self, x: tf.Tensor) -> None:
        def Note(shape: np.ndarray) -> None:
            self._shapes[x.ref()] = shape.tolist()

        self._shapes[x.ref()] = None
        tf.numpy_function(Note, [tf.shape(x)], [])

    def _Shape(self, x: tf.Tensor) -> tf.TensorShape:
        return x.shape.merge_with(self._shapes.get(x.ref()))

    def _Texts(self, tensors: Any) -> str:
        return " ".join(_Text(self._Shape(x)) for x in _Dense(tensors))

    def _Info(self, op: tf.Operation, name: str, op_type: str) -> _OpInfo:
        outputs = [] if op_type in _ALLOCATION_FREE_OPS else op.outputs
        size = sum((self._Shape(x).num_elements() or 0) * x.dtype.size for x in _Dense(outputs))
        if op.type in _CALLS:
            name = _NameOfCall(op, name)
            op_type = _XLA if "_XlaMustCompile" in op.node_def.attr else op_type
        elif first := _FirstOfFused(op, op_type):
            name, op = name.removesuffix(op.name) + first.name, first
        device = op.device.rpartition("device:")[2]
        return _OpInfo(name, op_type, self._Texts(op.inputs), size, (op.name, op.type), device)


def _Dense(tensors: Any) -> list[tf.Tensor]:
    return [x for x in tensors if x.dtype not in _OPAQUE]


def _Text(shape: tf.TensorShape) -> str:
    if shape.rank is None:
        return "?"
    return f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def _NameOfCall(op: tf.Operation, name: str) -> str:
    """Returns a call's name. A backward call has no scope, so it takes its forward call's."""
    if "__backward_" in op.get_attr("f").name:
        for source in (x.op for x in op.inputs):
            if source.type in _CALLS and source.get_attr("f").name.startswith("__forward_"):
                return f"{_BACKWARD_SCOPE}/{source.name}"
    return name


def _FirstOfFused(last: tf.Operation, fused_type: str) -> tf.Operation | None:
    """Returns the first of the ops that a fused op replaced. The fused op has the last's name."""
    op, wanted = last, re.sub(r"^_(Mkl)?(Native)?(Fused)?", "", fused_type)
    for _ in range(4):  # A product, its bias, a reshape and an activation.
        if op.type == wanted:
            return op
        op = op.inputs[0].op if op.inputs else op
    return None


class _Key(NamedTuple):
    layer: tuple[str, ...]
    """The names of the layers from the task down."""
    is_backward: bool
    type: str

    @property
    def direction(self) -> str:
        if self.is_backward:
            return "backward"
        return "" if self.layer[0] in (_INPUT, _REST) else "forward"


@dataclasses.dataclass
class _Cost:
    """The time, FLOPs and memory that a group of ops takes in one step."""

    calls: float = 0
    seconds: float = 0
    flops: float = 0
    bytes: float = 0
    devices: frozenset[str] = frozenset()
    slowest: tuple[float, str] = (0, "")
    """The time and the input shapes of the slowest call."""

    def __add__(self, other: _Cost) -> _Cost:
        return _Cost(
            self.calls + other.calls,
            self.seconds + other.seconds,
            self.flops + other.flops,
            self.bytes + other.bytes,
            self.devices | other.devices,
            max(self.slowest, other.slowest),
        )


class Profile:
    """Attributes the ops of a trace to the layers that made them, and reports their costs."""

    def __init__(self, run: TimedRun, op_runs: Sequence[Sequence[OpRun]]) -> None:
        """`op_runs` has the ops of each of the run's steps."""
        self._tasks: dict[str, BaseLayer] = {}
        self._inputs: dict[BaseLayer, str] = {}
        self._costs: dict[_Key, _Cost] = collections.defaultdict(_Cost)
        for key in run.model.task_names:
            pairs = zip(run.steps, op_runs, strict=False)  # A step that was cut short has ops too.
            if task_steps := [(step, ops) for step, ops in pairs if step.task_name == key]:
                self._AddTask(run, task_steps[0][0], [ops for _, ops in task_steps])

    def _AddTask(self, run: TimedRun, sample: Step, op_runs: list[Sequence[OpRun]]) -> None:
        """Adds a task's costs: times from all its steps, and shapes and FLOPs from `sample`."""
        task, share = run.model.GetTask(sample.task_name), 1 / len(run.steps)
        label = sample.task_name or task.params.name
        op_index = run.Replay(sample, _OpIndex)
        self._tasks[label] = task
        self._inputs |= op_index.InputShapes()
        describe = functools.cache(op_index.Describe)
        find_key = functools.cache(functools.partial(_FindKey, task, label))
        runners: dict[tuple[str, str] | None, _Key] = {}
        for op in itertools.chain(*op_runs):
            info = describe(op.name, op.type)
            runners[info.made_as] = key = find_key(info.name, info.type)
            self._costs[key] += _Cost(
                calls=share,
                seconds=op.seconds * share,
                bytes=info.output_bytes * share,
                devices=frozenset([info.device or op.device]),
                slowest=(op.seconds, info.input_shapes),
            )
        for product, flops in run.Replay(sample, benchmark_flops.Count).items():
            key = runners.get(product) or self._XlaRow(find_key(*product))
            self._costs[key].flops += flops * len(op_runs) * share

    def Report(self, most_ops: int | None = None) -> str:
        """Returns the tables. Those by op show only the `most_ops` slowest rows, if given."""
        tables = [
            ("By layer", self._ByLayer()),
            ("By op", self._ByType(most_ops)),
            ("By op and layer", self._ByOp(most_ops)),
        ]
        return "\n\n".join([*("\n".join([title, *rows]) for title, rows in tables), _NOTES]) + "\n"

    def _XlaRow(self, product: _Key) -> _Key:
        """Returns the row for a product that is not in the trace: its layer's XLA row, if any."""
        compiled = product._replace(type=_XLA)
        return compiled if compiled in self._costs else product

    # The tables.

    def _Total(self, wanted: Callable[[_Key], bool]) -> _Cost:
        return sum((cost for key, cost in self._costs.items() if wanted(key)), _Cost())

    def _Figures(self, cost: _Cost) -> tuple[str, ...]:
        whole = sum(each.seconds for each in self._costs.values()) or 1
        flops = f"{cost.flops / 1e6:,.2f}" if cost.flops else ""
        time = f"{cost.seconds * 1e3:,.2f}", f"{cost.seconds / whole:.1%}"
        return (*time, flops, f"{cost.bytes / 2**20:,.2f}", ",".join(sorted(cost.devices)))

    def _ByLayer(self) -> Iterable[str]:
        rows = [
            row for label, task in self._tasks.items() for row in self._LayerRows(task, (label,))
        ]
        rows += [self._LayerRow((name,), ("", "", "")) for name in (_INPUT, _REST)]
        header = ("layer", "class", "input shapes", "weights", "forward ms", "backward ms")
        return tables.Table((*header, *_FIGURES), rows, left=3)

    def _LayerRows(self, layer: BaseLayer, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        """Yields the table's rows for a layer and those below it, if they have weights or costs."""
        weights = analysis.CountWeights(layer)
        if weights or any(key.layer[: len(path)] == path for key in self._costs):
            shapes = _Shorten(self._inputs.get(layer, ""))
            yield self._LayerRow(path, (type(layer).__name__, shapes, f"{weights:,}"))
            children = layer.children.Flatten()
            called = [child for child in self._inputs if child in children]
            for child in dict.fromkeys([*called, *children]):
                yield from self._LayerRows(child, (*path, child.params.name))

    def _LayerRow(self, path: tuple[str, ...], about: tuple[str, ...]) -> tuple[str, ...]:
        forward = self._Total(lambda k: k.layer[: len(path)] == path and not k.is_backward)
        backward = self._Total(lambda k: k.layer[: len(path)] == path and k.is_backward)
        times = (f"{cost.seconds * 1e3:,.2f}" for cost in (forward, backward))
        name = "  " * (len(path) - 1) + path[-1]
        return (name, *about, *times, *self._Figures(forward + backward))

    def _ByType(self, most: int | None) -> Iterable[str]:
        totals: dict[tuple[str, ...], _Cost] = collections.defaultdict(_Cost)
        for key, cost in self._costs.items():
            totals[key.type,] += cost
        return self._OpTable(("op",), totals, most)

    def _ByOp(self, most: int | None) -> Iterable[str]:
        costs: dict[tuple[str, ...], _Cost] = {
            (key.type, "/".join(key.layer), key.direction): cost
            for key, cost in self._costs.items()
        }
        return self._OpTable(("op", "layer", "pass"), costs, most)

    def _OpTable(
        self, labels: tuple[str, ...], costs: dict[tuple[str, ...], _Cost], most: int | None
    ) -> Iterable[str]:
        rows = [
            (*label, _Shorten(cost.slowest[1]), f"{cost.calls:,.0f}", *self._Figures(cost))
            for label, cost in sorted(costs.items(), key=lambda item: -item[1].seconds)[:most]
        ]
        header = (*labels, "input shapes", "calls", *_FIGURES)
        return tables.Table(header, rows, left=len(labels) + 1)


def _Shorten(text: str) -> str:
    shapes = text.split()
    ellipsis = ["..."] if len(shapes) > _SHOWN_SHAPES else []
    return " ".join(shapes[:_SHOWN_SHAPES] + ellipsis)


def _FindKey(task: BaseLayer, label: str, name: str, op_type: str) -> _Key:
    """The row of an op, by the scopes in its name. `label` is what the tables call the task."""
    scopes = _BRANCH.sub("", name).split("/")[:-1]
    is_backward = any(re.fullmatch(rf"({_BACKWARD_SCOPE}|gradients)(_\d+)?", s) for s in scopes)
    path: list[BaseLayer] = []
    for names in map(_PossibleNames, scopes):
        if INPUT_SCOPE in names:
            return _Key((_INPUT,), False, op_type)
        if path and (below := _PathTo(path[-1], names)):
            path += below
        elif task.params.name in names:
            path = [task]  # The name of an op in a loop starts from the top again.
        elif not path and (below := _PathTo(task, names)):
            path = [task, *below]  # That of a recomputed op starts lower.
    layers = (label, *(layer.params.name for layer in path[1:])) if path else (_REST,)
    return _Key(layers, is_backward, op_type)


def _PossibleNames(scope: str) -> tuple[str, str]:
    """Returns `scope` with and without the number that TensorFlow adds to a repeated name."""
    return scope, re.sub(r"_\d+$", "", scope)


def _PathTo(layer: BaseLayer, names: Sequence[str]) -> list[BaseLayer]:
    """Returns the layers down to the nearest descendant of `layer` that has one of `names`."""
    paths = [[child] for child in layer.children.Flatten()]
    while paths:
        for name in names:
            if found := next((path for path in paths if path[-1].params.name == name), None):
                return found
        paths = [[*path, child] for path in paths for child in path[-1].children.Flatten()]
    return []
