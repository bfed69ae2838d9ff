"""State that a layer carries through a forward pass, beside its outputs."""

from __future__ import annotations

import abc

import tensorflow as tf


class Accumulator(abc.ABC):
    """A tensor that `FProp` updates with `SetValue`, such as a count of calls.

    Layers that loop carry it from one iteration to the next. Register it in the layer's
    constructor with `RegisterAccumulator`, and read it with `GetAccumulatorValues`.
    """

    _value: tf.Tensor | None = None

    @abc.abstractmethod
    def DefaultValue(self) -> tf.Tensor:
        """The value before the first update."""

    def GetValue(self) -> tf.Tensor:
        return self.DefaultValue() if self._value is None else self._value

    def SetValue(self, value: tf.Tensor) -> None:
        self._value = value

    def Reset(self) -> None:
        """Goes back to the default value."""
        self._value = None
