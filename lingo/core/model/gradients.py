"""The result of a forward and backward pass, and how several of them add up to one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.base.layer import Weight
from lingo.core.base.updates import Update
from lingo.core.model.metrics import NUM_SAMPLES, Metrics


class LossGradients(NamedTuple):
    """The gradients of one learner's loss. Weights that the loss does not reach are left out."""

    weights: list[Weight]
    grads: list[tf.Tensor]
    loss_weight: tf.Tensor
    """How many examples or tokens the loss is a mean over."""


@dataclasses.dataclass(frozen=True)
class Backward:
    """All that a batch says about how to change the model. Nothing has changed yet."""

    metrics: Metrics
    gradients: list[LossGradients]
    updates: list[Update]


def Accumulate(run: Callable[[], Backward], count: int) -> Backward:
    """Runs `count` passes, one after the other, and returns what one large batch would give."""
    if count == 1:
        return run()
    fork = random_streams.Fork()
    with fork.At(0):
        first = run()  # Outside the loop, because only running it tells the loop's structure.

    def AddOne(index: tf.Tensor, sums: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with fork.At(index):
            return index + 1, [a + b for a, b in zip(sums, _Terms(run()), strict=True)]

    _, sums = tf.while_loop(
        lambda index, _: index < count,
        AddOne,
        (tf.constant(1), _Terms(first)),
        parallel_iterations=1,
    )
    return _FromSums(first, sums, count)


def _Terms(backward: Backward) -> list[tf.Tensor]:
    """A pass as a flat list of tensors that can be added to another pass's."""
    terms = []
    for _, (value, weight) in sorted(backward.metrics.items()):
        terms += [weight, tf.math.multiply_no_nan(value, weight)]
    for loss in backward.gradients:
        terms += [loss.loss_weight, *(g * tf.cast(loss.loss_weight, g.dtype) for g in loss.grads)]
    return terms + [update.value for update in backward.updates]


def _FromSums(like: Backward, sums: list[tf.Tensor], count: int) -> Backward:
    """The inverse of `_Terms`: weighted means, in the structure of `like`."""
    terms = iter(sums)

    def Mean(weight: tf.Tensor) -> tf.Tensor:
        total = next(terms)
        return tf.math.divide_no_nan(total, tf.cast(weight, total.dtype))

    metrics = {}
    for name in sorted(like.metrics):
        weight = next(terms)
        metrics[name] = (Mean(weight), weight)
    samples, weight = metrics[NUM_SAMPLES]
    metrics[NUM_SAMPLES] = (samples * count, weight / count)
    gradients = []
    for loss in like.gradients:
        weight = next(terms)
        gradients.append(LossGradients(loss.weights, [Mean(weight) for _ in loss.grads], weight))
    updates = [dataclasses.replace(update, value=next(terms) / count) for update in like.updates]
    return Backward(metrics, gradients, updates)
