"""Metrics that add up over the batches of a data set."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import tensors
from lingo.core.params import ParamsError

__all__ = ["AverageMetric", "BaseMetric", "Metrics"]

Metrics = dict[str, tuple[tf.Tensor, tf.Tensor]]
"""What a task reports for a batch: for each name, a scalar mean and its weight."""

NUM_SAMPLES = "num_samples_in_batch"
"""The one metric that is summed and not averaged."""


def Metric(name: str, pair: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Checks what a task reported under `name`, and makes it two scalars of at least float32."""
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise ParamsError(f"the metric {name} must be a pair: (mean, weight).")
    value = tensors.Widen(pair[0])
    weight = tf.cast(pair[1], value.dtype)
    if value.shape.rank or weight.shape.rank:
        shapes = f"{value.shape} and {weight.shape}"
        raise ParamsError(f"the metric {name} must be two scalars, but has shapes {shapes}.")
    return value, weight


class BaseMetric(abc.ABC):
    """A figure that `PostProcessDecodeOut` updates with each batch."""

    @property
    @abc.abstractmethod
    def value(self) -> float:
        """The figure so far."""

    def Reports(self) -> dict[str, str | np.ndarray]:
        """What decoding leaves in its folder.

        That is text by file name, and uint8 `[height, width, channels]` pictures by name.
        """
        return {}


class AverageMetric(BaseMetric):
    """A weighted mean.

    >>> mean = AverageMetric()
    >>> mean.Update(1.0, weight=3), mean.Update(5.0)
    (None, None)
    >>> mean.value
    2.0
    """

    def __init__(self) -> None:
        self.total_value = 0.0
        self.total_weight = 0.0

    def Update(self, value: float, weight: float = 1.0) -> None:
        if weight < 0:
            raise ValueError(f"A metric's weight must not be negative, but is {weight}.")
        if weight:  # The mean of nothing may well be NaN.
            self.total_value += float(value) * float(weight)
            self.total_weight += float(weight)

    @property
    def value(self) -> float:
        return self.total_value / self.total_weight if self.total_weight else 0.0
