"""Cross-entropy with class ids, in as few passes over the logits as it can take."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from lingo.core.base import compilation


def SparseCrossEntropy(logits: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """`[..., classes]` and `[...]` to `[...]`."""
    if not compilation.ShouldFuse(logits):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits)
    ids = tf.gather(tf.range(logits.shape[-1]), ids)  # XLA would let an id out of range pass.

    @compilation.CustomGradient
    def Loss(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        loss, top, total = _Forward(logits, ids)
        return loss, lambda dloss: _Backward(logits, ids, top, total, dloss)

    return Loss(logits)


@compilation.Kernel
def _Forward(logits: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    top = tf.reduce_max(logits, -1)
    total = tf.reduce_sum(tf.exp(logits - top[..., None]), -1)
    right = tf.gather(logits, ids, batch_dims=ids.shape.rank)
    return tf.math.log(total) + (top - right), top, total


@compilation.Kernel
def _Backward(
    logits: tf.Tensor, ids: tf.Tensor, top: tf.Tensor, total: tf.Tensor, dloss: tf.Tensor
) -> tf.Tensor:
    scaled = tf.exp(logits - top[..., None]) * (dloss / total)[..., None]
    return tf.where(tf.range(logits.shape[-1]) == ids[..., None], scaled - dloss[..., None], scaled)
