"""Replays a step whose loss or gradient was not finite, to find the layer where that began."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lingo.core.base import calls, random_streams
from lingo.core.base.layer import BaseLayer
from lingo.core.model.task import BaseTask


class _Found(BaseException):
    """Ends the replay with the cause. It is no Exception, so that no layer catches it."""


@dataclasses.dataclass
class _Visit:
    layer: BaseLayer
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor] = dataclasses.field(default_factory=list)


def Diagnose(task: BaseTask) -> str:
    """Runs the task's next step eagerly, without applying it, and says what went wrong first."""
    count = task.params.train.accumulation_steps
    with random_streams.GlobalStepContext(task.global_step):
        fork = random_streams.Fork() if count > 1 else None
        for index in range(count):
            try:
                with fork.At(index) if fork else contextlib.nullcontext():
                    _Replay(task).Run()
            except _Found as found:
                return str(found)
            except Exception as error:  # The divergence must still be reported.
                return f"the layer is not known, because replaying the step failed: {error}"
    if not task.input_generator.is_seekable:
        return f"the layer is not known, because {task.input_generator.path} cannot repeat a batch"
    return (
        "every value and gradient is finite when the step is replayed, so the gradients' norm "
        "overflowed or the learning rate is not finite"
    )


class _Replay:
    """Runs a task's next batch eagerly, and raises `_Found` at the first value not finite."""

    def __init__(self, task: BaseTask) -> None:
        self._task = task
        self._visits: list[_Visit] = []
        self._running: list[BaseLayer] = []

    def Run(self) -> None:
        task = self._task
        batch = task.input_generator.GetPreprocessedInputBatch()
        for name, value in batch.FlattenItems():
            if not _AreFinite(_Floats(value)):
                raise _Found(
                    f"the batch from {task.input_generator.path} has a {name} that is not finite"
                )
        with tf.GradientTape(persistent=True) as tape, calls.Observe(self._Watch):
            metrics, _ = task.Forward(batch)
        for learner in task.learners:
            loss = learner.Loss(metrics)[0]
            if not _AreFinite([loss]):
                raise _Found(f"the loss of {_Name(task)} is not finite")
            self._CheckGradients(tape, loss)

    def _Watch(self, call: calls.Call, run: Callable[[], Any]) -> Any:
        """Runs a layer's call, and raises `_Found` if its inputs or outputs are not finite."""
        visit = _Visit(call.layer, _Floats([call.args, call.kwargs]))
        if self._running and not _AreFinite(visit.inputs):
            caller = _Name(self._running[-1])
            raise _Found(f"{caller} computed a value that is not finite for {call.layer.path}")
        self._visits.append(visit)
        self._running.append(call.layer)
        result = run()
        self._running.pop()
        visit.outputs = _Floats(result)
        # A task's metrics, other than its losses, may be NaN without harm.
        if call.layer is not self._task and not _AreFinite(visit.outputs):
            raise _Found(f"the output of {_Name(call.layer)} is the first that is not finite")
        return result

    def _CheckGradients(self, tape: tf.GradientTape, loss: tf.Tensor) -> None:
        """Blames the last layer that received finite gradients and produced ones that are not."""
        sources = [
            (
                visit.outputs,
                visit.inputs + [w.variable for w in visit.layer.Weights() if w.variable.trainable],
            )
            for visit in self._visits
        ]
        for visit, (taken, passed) in reversed(
            [*zip(self._visits, tape.gradient(loss, sources), strict=True)]
        ):
            if _AreFinite(taken) and not _AreFinite(passed):
                raise _Found(
                    f"the gradient of {_Name(visit.layer)} is the first that is not finite"
                )


def _Name(layer: BaseLayer) -> str:
    return f"{layer.path} ({type(layer).__name__})"


def _Floats(tree: Any) -> list[tf.Tensor]:
    """Returns the eager float tensors in `tree`. Symbolic ones have no values to check."""
    tensors = (x for x in tf.nest.flatten(tree) if isinstance(x, tf.Tensor))
    return [x for x in tensors if x.dtype.is_floating and not tf.is_symbolic_tensor(x)]


def _AreFinite(tensors: list[Any]) -> bool:
    present = (tf.convert_to_tensor(x) for x in tensors if x is not None)
    return all(tf.reduce_all(tf.math.is_finite(x)) for x in present)
