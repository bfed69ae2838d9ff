"""The result of a forward and backward pass, and how several of them add up to one."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.base.layer import Weight
from lingo.core.base.updates import Update
from lingo.core.model.metrics import FromSums, Metrics, Terms
from lingo.errors import UserError

users_tape: contextvars.ContextVar[tf.GradientTape | None] = contextvars.ContextVar(
    "tape", default=None
)
"""The tape of the enclosing `py_utils.GradientTape`."""


def OfUsersLoss(loss: Any, variables: list[tf.Variable]) -> list[Any]:
    """The gradients of a loss that was computed in a graph, or within `py_utils.GradientTape`."""
    if tape := users_tape.get():
        with tape.stop_recording():
            return list(tape.gradient(loss, variables))
    if tf.executing_eagerly():
        raise UserError("Eagerly, compute the loss and its gradients within py_utils.GradientTape.")
    return list(tf.gradients(loss, variables))


class LossGradients(NamedTuple):
    """The gradients of one loss of a learner. Weights that the loss does not reach are left out."""

    weights: list[Weight]
    grads: list[tf.Tensor]
    loss_weight: tf.Tensor
    """How many examples or tokens the loss is a mean over."""


@dataclasses.dataclass(frozen=True)
class PassResult:
    """The metrics, gradients and moving-average updates of one pass, not yet applied."""

    metrics: Metrics
    gradients: list[LossGradients]
    updates: list[Update]


def Accumulate(run: Callable[[], PassResult], count: int) -> PassResult:
    """Runs `count` passes, one after the other, and returns what one large batch would give."""
    return AccumulateEach(lambda: [run()], count)[0]


def AccumulateEach(run: Callable[[], list[PassResult]], count: int) -> list[PassResult]:
    """Like `Accumulate`, for several replicas, each of which keeps its sums on its own device."""
    if count == 1:
        return run()
    fork = random_streams.Fork()
    with fork.At(0):
        first = run()  # Outside the loop, because only running it tells the loop's structure.

    def OnEach(function: Callable[..., Any], *arguments: list[Any]) -> list[Any]:
        results = []
        for one_pass, *own in zip(first, *arguments, strict=True):
            device = one_pass.gradients[0].loss_weight.device if len(first) > 1 else ""
            with tf.device(device):
                results.append(function(*own))
        return results

    def Add(sums: list[tf.Tensor], result: PassResult) -> list[tf.Tensor]:
        return [a + b for a, b in zip(sums, _Terms(result), strict=True)]

    def AddOne(index: tf.Tensor, sums: list[Any]) -> tuple[tf.Tensor, list[Any]]:
        with fork.At(index):
            return index + 1, OnEach(Add, sums, run())

    _, sums = tf.while_loop(
        lambda index, _: index < count,
        AddOne,
        (tf.constant(1), OnEach(_Terms, first)),
        parallel_iterations=1,
    )
    return OnEach(lambda like, own: _FromSums(like, own, count), first, sums)


def Combine(passes: list[PassResult]) -> PassResult:
    """Merges passes that have already run into what one large batch would give."""
    if len(passes) == 1:
        return passes[0]
    sums = [sum(terms[1:], terms[0]) for terms in zip(*map(_Terms, passes), strict=True)]
    return _FromSums(passes[0], sums, len(passes))


def _Terms(result: PassResult) -> list[tf.Tensor]:
    """A pass as a flat list of tensors that can be added to another pass's."""
    terms = Terms(result.metrics)
    for loss in result.gradients:
        terms += [loss.loss_weight, *(g * tf.cast(loss.loss_weight, g.dtype) for g in loss.grads)]
    return terms + [update.value for update in result.updates]


def _FromSums(like: PassResult, sums: list[tf.Tensor], count: int) -> PassResult:
    """The inverse of `_Terms`: weighted means, in the structure of `like`."""
    terms = iter(sums)

    def Mean(weight: tf.Tensor) -> tf.Tensor:
        total = next(terms)
        return tf.math.divide_no_nan(total, tf.cast(weight, total.dtype))

    metrics = FromSums(like.metrics, terms)
    gradients = []
    for loss in like.gradients:
        weight = next(terms)
        gradients.append(LossGradients(loss.weights, [Mean(weight) for _ in loss.grads], weight))
    updates = [dataclasses.replace(update, value=next(terms) / count) for update in like.updates]
    return PassResult(metrics, gradients, updates)
