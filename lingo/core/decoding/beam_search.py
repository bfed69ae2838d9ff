"""Beam search that stops only when no live hypothesis can overtake the finished ones."""

from __future__ import annotations

import functools
import math

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.decoding import search
from lingo.core.params.nested_map import NestedMap

_BLOCK_SIZE = 40
"""The size of the blocks into which `TopK` cuts each row."""


def BeamSearch(problem: search.Problem, num_hyps: int, length_normalization: float) -> NestedMap:
    """The `num_hyps` best continuations of each prompt, best first.

    At each step, the `width` likeliest extensions are finished if they end or reach the limit. The
    `width` likeliest extensions that do not end stay in the beam.
    """
    batch, width, limits = problem.batch, problem.width, problem.limits

    # All the beams of a prompt start out equal, so only the first one may be extended.
    first_only = tf.one_hot(tf.zeros([batch], tf.int32), width, 0.0, -math.inf)
    best = problem.Empty(num_hyps)
    best.scores = best.log_probs = tf.where(
        limits[:, None] > 0, -math.inf, first_only[:, :num_hyps]
    )
    start = NestedMap(
        active=limits > 0,
        last_ids=tf.tile(problem.last_ids[:, None], [1, width]),
        history=problem.Empty(width).ids,
        log_probs=first_only,
        state=problem.state,
        best=best,
    )

    def StepOf(part: search.Problem) -> search.Body:
        return functools.partial(_Step, part, num_hyps, length_normalization)

    return search.Solve(problem, StepOf, start)


def _Step(
    problem: search.Problem, num_hyps: int, length_normalization: float, old: NestedMap
) -> NestedMap:
    """Extends the beams by one token, and returns the new loop state."""
    batch, width, limits = problem.batch, problem.width, problem.limits
    log_probs, state = problem.Advance(old.last_ids, old.state, old.t)
    candidates = _Extensions(problem, log_probs, old.log_probs)

    top = _SelectTop(candidates, candidates.log_probs, width)
    ended = problem.IsEos(top.ids)
    is_final = old.active[:, None] & (ended | (old.t + 1 >= limits)[:, None])
    scores = search.Score(top.log_probs, old.t + 1, length_normalization)
    finished = NestedMap(
        ids=problem.Write(_Take(old.history, top.parents), tf.where(ended, 0, top.ids), old.t),
        lengths=old.t + tf.cast(~ended, tf.int32),
        ended=ended,
        log_probs=top.log_probs,
        scores=tf.where(is_final, scores, -math.inf),
    )
    both = tf.nest.map_structure(lambda *parts: tf.concat(parts, 1), old.best, finished)
    best = _SelectTop(both, both.scores, num_hyps)

    candidates.log_probs = tf.where(problem.IsEos(candidates.ids), -math.inf, candidates.log_probs)
    live = _SelectTop(candidates, candidates.log_probs, width)
    rows = tf.reshape(live.parents + width * tf.range(batch)[:, None], [batch * width])
    # A log probability can only fall, so a live hypothesis scores best at the greatest length.
    upper_bound = search.Score(live.log_probs[:, 0], limits, length_normalization)
    return NestedMap(
        active=old.active & (old.t + 1 < limits) & (upper_bound > best.scores[:, -1]),
        last_ids=live.ids,
        history=problem.Write(_Take(old.history, live.parents), live.ids, old.t),
        log_probs=live.log_probs,
        state=search.MapRows(lambda x: tf.gather(x, rows, axis=problem.row_axis), state),
        best=best,
    )


def _Extensions(problem: search.Problem, log_probs: tf.Tensor, so_far: tf.Tensor) -> NestedMap:
    """Returns the likeliest one-token extensions of each beam.

    The result has their `ids`, their `parents` and their total `log_probs`, each `[batch, n]`.
    """
    batch, width = problem.batch, problem.width
    vocab = shapes.GetShape(log_probs)[1]
    # More than the beam, because some may end the sequence.
    wanted = width + len(problem.end_ids)
    count = min(wanted, vocab) if isinstance(vocab, int) else tf.minimum(wanted, vocab)
    values, ids = TopK(log_probs, count)
    shape = [batch, width * count]
    return NestedMap(
        ids=tf.reshape(ids, shape),
        parents=tf.broadcast_to(tf.range(width * count) // count, shape),
        log_probs=tf.reshape(values + tf.reshape(so_far, [batch * width, 1]), shape),
    )


def TopK(values: tf.Tensor, count: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`tf.math.top_k` of `[rows, n]`, which is slow on a CPU, run on just a few blocks of each row.

    The `count` highest values all lie in the `count` blocks that have the highest maxima.
    """
    rows, size = shapes.GetShape(values)
    if not (isinstance(size, int) and isinstance(count, int)) or size < 4 * count * _BLOCK_SIZE:
        return tuple(tf.math.top_k(values, count))
    if excess := -size % _BLOCK_SIZE:
        values = tf.pad(values, [[0, 0], [0, excess]], constant_values=-math.inf)
    blocks = tf.reshape(values, [rows, (size + excess) // _BLOCK_SIZE, _BLOCK_SIZE])
    # The blocks are put back in order, so that the first of equal values still wins.
    chosen = tf.sort(tf.math.top_k(tf.reduce_max(blocks, 2), count).indices)
    top, indices = tf.math.top_k(
        tf.reshape(_Take(blocks, chosen), [rows, count * _BLOCK_SIZE]), count
    )
    return top, _Take(chosen, indices // _BLOCK_SIZE) * _BLOCK_SIZE + indices % _BLOCK_SIZE


def _SelectTop(candidates: NestedMap, by: tf.Tensor, count: int) -> NestedMap:
    """Returns the `count` of `[batch, n, ...]` candidates that rank highest in `by`.

    Ties go to the earlier candidate.
    """
    order = tf.math.top_k(by, count).indices
    return candidates.Transform(lambda x: _Take(x, order))


def _Take(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(x, indices, axis=1, batch_dims=1)
