"""Cross-entropy with class ids: exact, estimated from a few classes, or computed in chunks.

Logits may be of half precision. The losses are at least float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base import compilation, shapes, tensors
from lingo.core.layers import nests
from lingo.core.params.nested_map import NestedMap

Score = Callable[[NestedMap, tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
"""Takes `theta`, `[n, dim]` inputs and their labels. Gives each one's loss and likeliest class."""


def SparseCrossEntropy(logits: tf.Tensor, ids: tf.Tensor, smoothing: float = 0.0) -> tf.Tensor:
    """Returns the `[...]` cross-entropy of `[..., classes]` logits with `[...]` class ids.

    `smoothing` is the probability that label smoothing spreads over the other classes.
    """
    if not compilation.ShouldFuse(logits):
        logits = tensors.Widen(logits)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits)
        return loss + _SmoothingCost(logits, ids, smoothing) if smoothing else loss
    ids = tf.gather(tf.range(logits.shape[-1]), ids)  # XLA would let an id out of range pass.

    @compilation.CustomGradient
    def Loss(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        loss, top, total = _Forward(logits, ids, smoothing=smoothing)
        return loss, lambda dloss: _Backward(logits, ids, top, total, dloss, smoothing=smoothing)

    return Loss(logits)


def Focal(
    logits: tf.Tensor,
    labels: tf.Tensor,
    alpha: Sequence[float] | tf.Tensor | None,
    gamma: float | None,
    *,
    is_damping_constant: bool = False,
) -> tf.Tensor:
    """Returns the focal loss: the sum over c of -alpha[c]·(1 - p[c])^gamma·label[c]·log p[c].

    `labels` are class ids or probabilities.
    """
    logits = tensors.Widen(logits)
    if labels.dtype.is_integer:
        labels = tf.one_hot(labels, shapes.GetShape(logits)[-1], dtype=logits.dtype)
    log_probs = tf.nn.log_softmax(logits)
    losses = -labels * log_probs
    if tf.is_tensor(gamma) or gamma:
        # The floor keeps the gradient finite where a class is certain and gamma < 1.
        damping = tf.maximum(-tf.math.expm1(log_probs), 1e-30) ** gamma
        losses *= tf.stop_gradient(damping) if is_damping_constant else damping
    if alpha is not None:
        losses *= tf.convert_to_tensor(alpha, logits.dtype)
    return tf.reduce_sum(losses, axis=-1)


def _SmoothingCost(logits: tf.Tensor, ids: tf.Tensor, smoothing: float) -> tf.Tensor:
    """Returns the term that label smoothing adds to the loss. It is linear in the logits."""
    label_logit = tf.gather(logits, ids, batch_dims=logits.shape.rank - 1)
    mean_of_others = (tf.reduce_sum(logits, -1) - label_logit) / (logits.shape[-1] - 1)
    return smoothing * (label_logit - mean_of_others)


@compilation.Kernel
def _Forward(
    logits: tf.Tensor, ids: tf.Tensor, *, smoothing: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    logits = tensors.Widen(logits)
    top = tf.reduce_max(logits, -1)
    total = tf.reduce_sum(tf.exp(logits - top[..., None]), -1)
    loss = tf.math.log(total) + (top - tf.gather(logits, ids, batch_dims=ids.shape.rank))
    return (loss + _SmoothingCost(logits, ids, smoothing) if smoothing else loss), top, total


@compilation.Kernel
def _Backward(
    logits: tf.Tensor,
    ids: tf.Tensor,
    top: tf.Tensor,
    total: tf.Tensor,
    dloss: tf.Tensor,
    *,
    smoothing: float,
) -> tf.Tensor:
    scaled = tf.exp(tensors.Widen(logits) - top[..., None]) * (dloss / total)[..., None]
    dloss, classes = dloss[..., None], logits.shape[-1]
    others = scaled - dloss * (smoothing / (classes - 1)) if smoothing else scaled
    is_label = tf.equal(tf.range(classes), ids[..., None])
    return tf.cast(tf.where(is_label, scaled - dloss * (1 - smoothing), others), logits.dtype)


def SampleCandidates(num_classes: int, count: int, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Samples `count` classes. Returns their ids, and the log of each one's expected count.

    Half are the first classes, which are assumed to be the most frequent. The rest are drawn from
    the other classes by stratified sampling of a log-uniform (Zipfian) distribution.
    """
    head = count // 2
    draws, low = count - head, math.log(head + 1)
    span = math.log(num_classes + 1) - low
    noise = tf.random.stateless_uniform([draws], seed, dtype=tf.float64, alg="philox")
    places = (tf.range(draws, dtype=tf.float64) + noise) / draws
    drawn = tf.clip_by_value(tf.floor(tf.exp(low + span * places)) - 1, head, num_classes - 1)
    expected = draws * tf.math.log1p(1 / (drawn + 1)) / span
    ids = tf.concat([tf.range(head), tf.cast(drawn, tf.int32)], 0)
    return ids, tf.pad(tf.math.log(expected), [[head, 0]])


@compilation.Fused
def SampledCrossEntropy(
    label_logit: tf.Tensor, sampled_logits: tf.Tensor, is_label: tf.Tensor
) -> tf.Tensor:
    """Returns the `[...]` cross-entropy of the label's logit against `[..., count]` sampled ones.

    The sampled logits must be corrected for their expected counts. `is_label` marks the samples
    that hit the label itself, which are left out.
    """
    margins = tf.where(is_label, sampled_logits.dtype.min, sampled_logits) - label_logit[..., None]
    top = tf.stop_gradient(tf.maximum(tf.reduce_max(margins, -1), 0))
    return top + tf.math.log(tf.exp(-top) + tf.reduce_sum(tf.exp(margins - top[..., None]), -1))


def ScoreInChunks(
    score: Score, theta: NestedMap, x: tf.Tensor, labels: tf.Tensor, chunk_size: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes `score(theta, x, labels)`, at most `chunk_size` rows at a time in both passes.

    The weights' gradient computes each chunk's logits again. The gradient of `x` does not need to:
    a loss depends only on its own row, so a training step takes that gradient in the forward pass.
    With frozen weights the logits are therefore computed only once.
    """
    count = shapes.GetShape(x)[0]
    at_least = max if isinstance(count, int) else tf.maximum
    num_chunks = at_least(-(-count // chunk_size), 1)
    size = at_least(-(-count // num_chunks), 1)
    keeps_input_gradients = compilation.IsFusing()
    loss_dtype = tf.float64 if x.dtype == tf.float64 else tf.float32

    def Split(rows: tf.Tensor) -> tf.Tensor:
        rest = shapes.GetShape(rows)[1:]
        filler = [[0, num_chunks * size - count]] + [[0, 0]] * len(rest)
        return tf.reshape(tf.pad(rows, filler), [num_chunks, size, *rest])

    def Join(chunks: tf.Tensor) -> tf.Tensor:
        return tf.reshape(chunks, [-1, *chunks.shape[2:]])[:count]

    @compilation.CustomGradient
    def Run(x: tf.Tensor, *weights: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        chunks, label_chunks = Split(x), Split(labels)

        def Forward(chunk: tuple[tf.Tensor, tf.Tensor]) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(chunk[0])
                loss, argmax = score(nests.WithParts(theta, weights), *chunk)
            if not keeps_input_gradients:
                return [loss, argmax]
            return [loss, argmax, tape.gradient(loss, chunk[0])]

        dtypes = [loss_dtype, tf.int64, *([x.dtype] if keeps_input_gradients else [])]
        results = tf.map_fn(
            Forward, (chunks, label_chunks), fn_output_signature=dtypes, parallel_iterations=1
        )
        loss, argmax, *input_gradients = map(Join, results)

        def Backward(dloss: tf.Tensor, _: Any) -> list[tf.Tensor]:
            dloss_chunks = Split(dloss)

            def Add(i: tf.Tensor, dx: tf.TensorArray, totals: list[tf.Tensor]) -> tuple[Any, ...]:
                sources = [chunks[i], *map(tf.identity, weights)]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    chunk_loss, _ = score(
                        nests.WithParts(theta, sources[1:]), sources[0], label_chunks[i]
                    )
                rows, *terms = tape.gradient(chunk_loss, sources, dloss_chunks[i], "zero")
                totals = [
                    total + tensors.Widen(term) for total, term in zip(totals, terms, strict=True)
                ]
                return i + 1, dx.write(i, rows), totals

            zeros = [tensors.Widen(tf.zeros_like(weight)) for weight in weights]
            start = 0, tf.TensorArray(x.dtype, num_chunks), zeros
            _, dx, totals = tf.while_loop(
                lambda i, *_: i < num_chunks,
                Add,
                start,
                parallel_iterations=1,
                maximum_iterations=num_chunks,
            )
            totals = [tf.cast(total, w.dtype) for total, w in zip(totals, weights, strict=True)]
            if not keeps_input_gradients:
                return [Join(dx.stack()), *totals]
            compilation.RefuseGradient(input_gradients, [x, *weights])
            return [input_gradients[0] * tf.cast(dloss, x.dtype)[:, None], *totals]

        return (loss, argmax), Backward

    loss, argmax = Run(x, *nests.Parts(theta))
    return loss, argmax
