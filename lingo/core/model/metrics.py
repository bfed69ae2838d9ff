"""Metrics that add up over the batches of a data set."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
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


def Counted(metrics: Metrics, counts: tf.Tensor) -> Metrics:
    """The metrics as they are if `counts` is 1, and with no weight if it is 0."""
    return {name: (x, weight * tf.cast(counts, x.dtype)) for name, (x, weight) in metrics.items()}


def Terms(metrics: Metrics) -> list[tf.Tensor]:
    """The metrics of a part of a batch, as scalars that can be added to another part's."""
    terms = []
    for name, (value, weight) in sorted(metrics.items()):
        weight = tf.sign(weight) if name == NUM_SAMPLES else weight
        terms += [weight, tf.math.multiply_no_nan(value, weight)]
    return terms


def FromSums(like: Metrics, sums: Iterator[tf.Tensor]) -> Metrics:
    """The metrics of the whole batch, from the sums of its parts' `Terms`."""
    metrics = {}
    for name in sorted(like):
        weight, total = next(sums), next(sums)
        if name == NUM_SAMPLES:
            metrics[name] = (total, tf.ones_like(weight))
        else:
            metrics[name] = (tf.math.divide_no_nan(total, weight), weight)
    return metrics


class BaseMetric(abc.ABC):
    """A figure that `PostProcessDecodeOut` updates with each batch."""

    @property
    @abc.abstractmethod
    def value(self) -> float:
        """The figure so far."""

    @property
    def signature(self) -> str | None:
        """How the figure was computed, if only figures that agree in that compare."""
        return None

    def Summary(self, name: str) -> tf.compat.v1.Summary:
        """The figure as a TensorBoard summary of this name."""
        summary = tf.compat.v1.Summary()
        summary.value.add(tag=name, simple_value=self.value)
        return summary

    def Reports(self) -> dict[str, str | np.ndarray]:
        """What decoding leaves in its folder.

        That is text by file name, and uint8 `[height, width, channels]` pictures by name. The
        pictures, and the texts whose names end in `.md`, go to TensorBoard too.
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


class DerivedMetric(BaseMetric):
    """A figure that another metric has the counts for."""

    def __init__(self, compute: Callable[[], float]) -> None:
        self._compute = compute

    @property
    def value(self) -> float:
        return self._compute()
