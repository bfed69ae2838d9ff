"""Moving averages that a forward pass asks for and the training step carries out.

`FProp` changes no variable. A layer such as batch norm states the change that it wants, and the
task applies it with the gradients, so an evaluation or a refused step leaves no trace.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from contextvars import ContextVar

import tensorflow as tf

from lingo.core import contexts


@dataclasses.dataclass(frozen=True)
class Update:
    """variable ← decay·variable + (1 - decay)·value."""

    variable: tf.Variable
    value: tf.Tensor
    decay: float


_collected: ContextVar[list[Update] | None] = ContextVar("updates", default=None)


def UpdateMovingAverage(variable: tf.Variable, value: tf.Tensor, decay: float) -> None:
    """Asks the training step to move `variable` toward `value`. Elsewhere it does nothing."""
    if (updates := _collected.get()) is not None:
        updates.append(Update(variable, tf.stop_gradient(tf.cast(value, variable.dtype)), decay))


def CollectUpdates() -> contextlib.AbstractContextManager[list[Update]]:
    """Gives a list that gathers the moving-average updates asked for in the `with` block.

    An enclosing collection does not get them.
    """
    return contexts.Setting(_collected, [])


def ApplyUpdates(updates: Sequence[Update]) -> tf.Operation:
    """Carries out `updates` in order, since a layer that ran twice has two."""
    done: list[tf.Operation] = []
    for update in updates:
        with tf.control_dependencies(done):
            change = (update.value - update.variable) * (1 - update.decay)
            done = [update.variable.assign_add(change, read_value=False)]
    return tf.group(done)
