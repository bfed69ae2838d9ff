"""Where a training step's time and memory go, by layer and by op."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from lingo.core import tables
from lingo.core.base.layer import BaseLayer
from lingo.core.runtime import analysis, benchmark_flops
from lingo.core.runtime.benchmark_run import INPUT_SCOPE, Step, TimedRun
from lingo.core.runtime.profile_ops import BACKWARD_SCOPE, XLA, OpIndex
from lingo.core.runtime.profile_trace import OpRun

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
        op_index = run.Replay(sample, OpIndex)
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
        compiled = product._replace(type=XLA)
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
    is_backward = any(re.fullmatch(rf"({BACKWARD_SCOPE}|gradients)(_\d+)?", s) for s in scopes)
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
