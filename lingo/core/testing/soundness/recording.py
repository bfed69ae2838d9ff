"""Records each layer's inputs and outputs in a pass, to find where two passes first differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import calls, random_streams
from lingo.core.devices import cluster_factory
from lingo.core.layers import experts
from lingo.core.model.task import BaseTask
from lingo.core.params.nested_map import NestedMap
from lingo.core.testing.contract.example import Array
from lingo.core.testing.contract.layer_under_test import Leaves
from lingo.core.testing.contract.verdicts import AssertSame, Violation
from lingo.core.testing.soundness.model_under_test import Fault

Align = Callable[[Array, Array], tuple[Array, Array] | None]
"""Picks the parts of two passes' tensors that should be equal, or returns None to skip them."""


@dataclasses.dataclass
class _Event:
    layer_path: str
    """The path of the layer that computed these tensors."""
    tensors: dict[str, tf.Tensor]


class Recording:
    """Runs a task eagerly on one batch, and keeps the tensors that each layer takes and returns."""

    def __init__(
        self, task: BaseTask, batch: NestedMap, *, do_eval: bool = True, step: int = 0
    ) -> None:
        self.task = task
        self.calls: list[calls.Call] = []
        """The calls of layers, in the order in which they returned."""
        self._events: list[_Event] = []
        self._running: list[str] = []
        with (
            cluster_factory.SetEval(do_eval),
            random_streams.GlobalStepContext(step),
            calls.Observe(self._Watch),
            experts.CollectRouting() as routings,
        ):
            metrics, _ = task.FProp(task.MakeTheta(lambda weight: weight.variable), batch)
            self.random_layer_paths = random_streams.RandomLayerPaths()
            """The paths of the layers that drew random numbers."""
        self.loss, self.weight = map(float, metrics["loss"])
        self.has_experts = bool(routings)

    def _Watch(self, call: calls.Call, run: Callable[[], Any]) -> Any:
        """Runs a layer's call and, in eager mode, records it with its arguments and output."""
        if not tf.executing_eagerly() or call.layer is self.task:
            return run()
        caller = self._running[-1] if self._running else self.task.path
        self._Note(caller, [call.args, call.kwargs], f"what it gives {call.layer.path}: argument")
        self._running.append(call.layer.path)
        result = run()
        self._running.pop()
        self._Note(call.layer.path, result, "its output")
        self.calls.append(call)
        return result

    def _Note(self, layer_path: str, nest: Any, name: str) -> None:
        leaves = Leaves(nest, name)
        self._events.append(
            _Event(layer_path, {k: x for k, x in leaves if isinstance(x, tf.Tensor)})
        )

    def Faults(self, other: Recording, when: str, align: Align | None = None) -> Iterator[Fault]:
        """Yields a fault for each tensor that differs from the other pass's, earliest first."""
        for ours, theirs in zip(self._events, other._events, strict=False):
            if ours.layer_path != theirs.layer_path:
                return  # From here on they run other layers, as in a loop of another length.
            for key in ours.tensors.keys() & theirs.tensors.keys():
                pair = _Array(ours.tensors[key]), _Array(theirs.tensors[key])
                aligned = align(*pair) if align else pair
                if aligned:
                    try:
                        AssertSame({key: aligned[0]}, {key: aligned[1]}, when)
                    except Violation as violation:
                        yield Fault(ours.layer_path, str(violation))

    def AssertSameLoss(self, loss: float, when: str, suspects: Iterator[Fault]) -> None:
        """If `loss` is not this pass's, raises the first of `suspects`, or blames the task."""
        try:
            AssertSame({"the loss": loss}, {"the loss": self.loss}, when)
        except Violation:
            seen = f"{when}, the loss is {loss:.6g}, and not {self.loss:.6g}."
            raise next(suspects, Fault(self.task.path, seen)) from None


def _Array(x: tf.Tensor) -> Array:
    return np.asarray(tf.cast(x, tf.float32) if x.dtype == tf.bfloat16 else x)


def SomeRows(few: range, many: int) -> Align:
    """Returns an `Align` for a pass on the rows `few` and a pass on all `many` rows.

    It compares only the tensors that have a plain batch axis.
    """

    def Pick(part: Array, whole: Array) -> tuple[Array, Array] | None:
        if part.ndim != whole.ndim:
            return None
        axes = [i for i in range(part.ndim) if part.shape[i] != whole.shape[i]]
        if [(part.shape[i], whole.shape[i]) for i in axes] != [(len(few), many)]:
            return None
        return part, whole.take(few, axes[0])

    return Pick
