"""Arithmetic, losses, and means of metrics."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base.shapes import InputError
from lingo.core.layers.softmax import cross_entropy
from lingo.core.lingvo.py_utils import checks

Zeros = tf.zeros

_Metrics = Mapping[str, tuple[Any, Any]]


class BoundariesError(InputError, AssertionError):
    """The pieces of a function do not fit. Lingvo's users catch that as an AssertionError."""


def Matmul(x: tf.Tensor, y: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
    """`tf.matmul`, for matrices only."""
    return tf.matmul(checks.HasRank(x, 2), checks.HasRank(y, 2), *args, **kwargs)


def ArgMax(inputs: tf.Tensor) -> tf.Tensor:
    """The int64 index of the largest entry along the last axis."""
    return tf.argmax(inputs, -1)


def TopK(x_in: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The `k` largest entries along the last axis, and their indices."""
    values, indices = tf.math.top_k(x_in, k)
    return values, indices


def Softmax(
    logits: tf.Tensor, axis: int | None = None, extra_logit: Any = None, name: str | None = None
) -> tf.Tensor:
    """A softmax, by default over the last axis. `extra_logit` joins only its denominator."""
    if extra_logit is None:
        return tf.nn.softmax(logits, axis, name)
    logits = tf.convert_to_tensor(logits)
    log_total = tf.reduce_logsumexp(logits, -1 if axis is None else axis, keepdims=True)
    extra = tf.cast(extra_logit, logits.dtype) + tf.zeros_like(log_total)
    return tf.exp(logits - tf.reduce_logsumexp([log_total, extra], 0), name)


def DivideNoNan(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """`x / y`, but 0 where `y` is 0."""
    return tf.math.divide_no_nan(x, y)


def ReduceRms(x: tf.Tensor) -> tf.Tensor:
    """The root of the mean square of all entries."""
    return tf.sqrt(tf.reduce_mean(tf.square(x)))


def PiecewiseConstant(
    x_in: tf.Tensor, boundaries: Sequence[float], values: Sequence[Any], vdtype: tf.DType
) -> tf.Tensor:
    """`values[i]`, where i is the number of `boundaries` that the scalar `x_in` has reached."""
    if len(values) != len(boundaries) + 1 or sorted(boundaries) != list(boundaries):
        raise BoundariesError(
            f"boundaries must rise, and values needs one entry more: {boundaries}, {values}."
        )
    x = tf.convert_to_tensor(x_in)
    dtype = x.dtype if x.dtype.is_floating else tf.float64  # A float32 0.7 has reached 0.7.
    is_reached = tf.cast(x, dtype) >= tf.constant(list(boundaries), dtype)
    return tf.gather(tf.convert_to_tensor(list(values), vdtype), tf.math.count_nonzero(is_reached))


def WeightedAvg(
    values: tf.Tensor,
    weights: tf.Tensor,
    sum_reduction_fn: Callable[..., tf.Tensor] = tf.reduce_sum,
    axis: int | None = None,
    name: str = "",
) -> tuple[tf.Tensor, tf.Tensor]:
    """The weighted mean and the total weight, of tensors of one shape. With no weight it is 0."""
    values, weights = tf.convert_to_tensor(values), tf.convert_to_tensor(weights)
    is_alike = checks.assert_shape_match(tf.shape(values), tf.shape(weights), f"{name} weights:")
    values = checks.with_dependencies([is_alike], values)
    dtype = tf.float64 if values.dtype == tf.float64 else tf.float32
    total_weight = sum_reduction_fn(weights, axis=axis)
    total = sum_reduction_fn(tf.cast(values, dtype) * tf.cast(weights, dtype), axis=axis)
    mean = tf.math.divide_no_nan(total, tf.cast(total_weight, dtype))
    return tf.cast(mean, values.dtype), total_weight


def WeightedAvgOfMetrics(metrics: Iterable[_Metrics]) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """One `(mean, weight)` for each name, from the dicts that have it."""
    pairs = collections.defaultdict(list)
    for one in metrics:
        for name, pair in one.items():
            pairs[name].append(pair)
    means = {}
    for name, weighted_values in sorted(pairs.items()):
        values, weights = zip(*weighted_values, strict=True)
        means[name] = WeightedAvg(tf.stack(values), tf.stack(weights), name=name)
    return means


def CombineMetrics(
    loss_metric_weight_pairs: Sequence[tuple[_Metrics, Any]],
) -> dict[str, tuple[Any, Any]]:
    """Merges the metrics of several losses, each given with that loss's weight.

    A metric that all have is averaged, with its own weights times the losses'. One that only a
    single loss has stays as it is.
    """
    found = collections.defaultdict(list)
    for metrics, loss_weight in loss_metric_weight_pairs:
        for name, (value, weight) in metrics.items():
            found[name].append((value, weight, loss_weight))
    combined = {}
    for name, terms in found.items():
        if len(terms) == 1:
            combined[name] = terms[0][:2]
        elif len(terms) == len(loss_metric_weight_pairs):
            total_weight = sum(weight * share for _, weight, share in terms)
            total = sum(value * weight * share for value, weight, share in terms)
            combined[name] = (total / total_weight, total_weight)
        else:
            raise InputError(f"The metric {name} exists in more than one loss, but not in all.")
    return combined


def SoftmaxCrossEntropyFocalLoss(
    logits: tf.Tensor,
    label_ids: tf.Tensor | None = None,
    label_probs: tf.Tensor | None = None,
    alpha: Any = None,
    gamma: float | None = None,
    stop_gradient_on_focal_loss_coefficient: bool = False,
) -> tf.Tensor:
    """Returns the `[...]` loss of `FocalFullSoftmax` for `[..., classes]` logits.

    If both kinds of label are given, `label_probs` is used.
    """
    labels = label_ids if label_probs is None else label_probs
    if labels is None:
        raise InputError("Pass label_ids or label_probs.")
    return cross_entropy.Focal(
        tf.convert_to_tensor(logits),
        tf.convert_to_tensor(labels),
        alpha,
        gamma,
        is_damping_constant=stop_gradient_on_focal_loss_coefficient,
    )


def SigmoidCrossEntropyFocalLoss(
    logits: tf.Tensor, labels: tf.Tensor, alpha: float | None = None, gamma: float | None = None
) -> tf.Tensor:
    """Each entry's binary cross-entropy, times the chance of error to the power of `gamma`.

    `alpha` weighs a label of 1, and 1 - `alpha` one of 0.
    """
    logits = tf.convert_to_tensor(logits)
    labels = tf.cast(labels, logits.dtype)
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
    if gamma is not None:
        losses *= tf.exp(gamma * tf.math.log_sigmoid(logits * (1 - 2 * labels)))
    if alpha is not None:
        losses *= alpha * labels + (1 - alpha) * (1 - labels)
    return losses
