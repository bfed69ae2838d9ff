"""TensorFlow's `ResourceApply...` kernels in plain ops, for a mesh, where they fail or crash."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

Changes = list[tuple[tf.Variable, tf.Tensor]]
"""Variables with their next values."""


def _Momentum(
    var: tf.Variable,
    grad: tf.Tensor,
    lr: tf.Tensor,
    accum: tf.Variable,
    momentum: float,
    use_nesterov: bool,
) -> Changes:
    velocity = momentum * accum + grad
    step = grad + momentum * velocity if use_nesterov else velocity
    return [(accum, velocity), (var, var - lr * step)]


def _RMSProp(
    var: tf.Variable,
    grad: tf.Tensor,
    lr: tf.Tensor,
    ms: tf.Variable,
    mom: tf.Variable,
    rho: float,
    momentum: float,
    epsilon: float,
) -> Changes:
    square = ms + (tf.square(grad) - ms) * (1 - rho)
    step = momentum * mom + lr * grad * tf.math.rsqrt(square + epsilon)
    return [(ms, square), (mom, step), (var, var - step)]


def _Adagrad(var: tf.Variable, grad: tf.Tensor, lr: tf.Tensor, accum: tf.Variable) -> Changes:
    total = accum + tf.square(grad)
    return [(accum, total), (var, var - lr * grad * tf.math.rsqrt(total))]


def _Adam(
    var: tf.Variable,
    grad: tf.Tensor,
    lr: tf.Tensor,
    m: tf.Variable,
    v: tf.Variable,
    beta1: tf.Tensor,
    beta2: tf.Tensor,
    beta1_power: tf.Tensor,
    beta2_power: tf.Tensor,
    epsilon: tf.Tensor,
) -> Changes:
    mean = m + (grad - m) * (1 - beta1)
    square = v + (tf.square(grad) - v) * (1 - beta2)
    rate = lr * tf.sqrt(1 - beta2_power) / (1 - beta1_power)
    return [(m, mean), (v, square), (var, var - rate * mean / (tf.sqrt(square) + epsilon))]


KERNELS: dict[str, Callable[..., Changes]] = {
    "Adagrad": _Adagrad,
    "Adam": _Adam,
    "Momentum": _Momentum,
    "RMSProp": _RMSProp,
}


def Assign(changes: Changes) -> tf.Operation:
    """Returns an op that gives each variable its next value."""
    return tf.group([variable.assign(value, read_value=False) for variable, value in changes])
