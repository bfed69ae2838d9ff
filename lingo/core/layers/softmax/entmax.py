"""Entmax: a softmax that gives unlikely classes exactly zero (Peters et al., 2019)."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import tensors
from lingo.core.params import ParamsError

__all__ = ["entmax_loss", "entmax_support"]


def entmax_support(
    inputs: tf.Tensor,
    alpha: float = 1.5,
    axis: int = -1,
    n_iter: int = 50,
    ensure_sum_one: bool = True,
) -> tf.Tensor:
    """max((alpha - 1)·inputs - t, 0)^(1/(alpha - 1)), with t such that these sum to 1.

    >>> entmax_support([[3.0, 3.0, 0.0]]).numpy().tolist()
    [[0.5, 0.5, 0.0]]

    Args:
        inputs: Logits.
        alpha: Above 1. Near 1 this is softmax, and 2 is sparsemax.
        axis: The axis of the classes.
        n_iter: How often to halve the interval in which t lies.
        ensure_sum_one: Divides by the sum, to remove what error is left.
    """
    inputs = tf.convert_to_tensor(inputs)
    logits = tensors.Widen(inputs)
    probs = _Bisect(logits, alpha, axis, n_iter, ensure_sum_one)
    # The search has no useful gradient. This adds zero, and has the gradient of the exact solution.
    is_live = probs > 0
    slope = tf.where(is_live, probs, 1) ** (2 - alpha) * tf.cast(is_live, probs.dtype)
    change = slope * tf.where(is_live, logits - tf.stop_gradient(logits), 0)
    shift = tf.reduce_sum(change, axis, True) / tf.reduce_sum(slope, axis, True)
    return tf.cast(probs + change - slope * shift, inputs.dtype)


def entmax_loss(
    labels: tf.Tensor,
    inputs: tf.Tensor,
    alpha: float = 1.5,
    n_iter: int = 50,
    ensure_sum_one: bool = True,
) -> tf.Tensor:
    """Returns the `[...]` entmax loss for `[..., classes]` labels and logits.

    Its gradient in the logits is `entmax_support(inputs) - labels`.
    """
    logits = tensors.Widen(inputs)
    probs = _Bisect(logits, alpha, -1, n_iter, ensure_sum_one)
    entropy = (1 - tf.reduce_sum(probs**alpha, -1)) / (alpha * (alpha - 1))
    # A class that is banned by a logit of -inf adds 0.
    terms = tf.math.multiply_no_nan(logits, probs - tf.cast(labels, logits.dtype))
    return entropy + tf.reduce_sum(terms, -1)


def _Bisect(logits: tf.Tensor, alpha: float, axis: int, n_iter: int, normalize: bool) -> tf.Tensor:
    """Returns entmax's probabilities, finding by bisection the threshold at which they sum to 1."""
    if alpha <= 1:
        raise ParamsError(f"entmax needs an alpha above 1, not {alpha}.")
    scaled = tf.stop_gradient(logits) * (alpha - 1)
    top = tf.reduce_max(scaled, axis, keepdims=True)
    scaled -= top

    def Probs(threshold: tf.Tensor) -> tf.Tensor:
        excess = tf.maximum(scaled - threshold, 0)
        return tf.square(excess) if alpha == 1.5 else excess ** (1 / (alpha - 1))

    def Halve(low: tf.Tensor, width: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_below = tf.reduce_sum(Probs(low + width), axis, keepdims=True) >= 1
        return tf.where(is_below, low + width, low), width / 2

    # At -1 the likeliest class alone has probability 1, and at 0 none has any.
    start = tf.zeros_like(top) - 1, tf.constant(0.5, top.dtype)
    low, _ = tf.while_loop(lambda *_: True, Halve, start, maximum_iterations=n_iter)
    probs = Probs(tf.stop_gradient(low))
    return probs / tf.reduce_sum(probs, axis, keepdims=True) if normalize else probs
