"""Cuts recordings of any length into windows that fit Whisper's encoder."""

from __future__ import annotations

import math

import tensorflow as tf

from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr.pretrained.features import RATE
from lingo.tasks.asr.segmenter import SpeechSegmenter

_CONTEXT = RATE // 2  # The most of a pause that a window takes along on each side.
_FRAME, _PAUSE_FRAMES = RATE // 100, 21

LONG_SECONDS = 8
"""The text of a longer window may not fit in the model's context, or may stop after a sentence."""


def Cut(segmenter: SpeechSegmenter, samples: tf.Tensor, lengths: tf.Tensor, size: int) -> NestedMap:
    """Cuts `[batch, time]` samples at pauses into windows of at most `size`. Silence has none.

    A recording that fits in one window stays whole, as other programs give it to Whisper.

    Returns:
        For each window in order: its `samples`; the row that it is from, in `rows`; and the
        samples of that row at which it `starts` and `ends`, and at which its sound does, in
        `sound_ends`.
    """
    pieces = segmenter.Cut(samples, lengths)
    is_first = _Group(pieces, segmenter.params, size)
    is_last = tf.concat([is_first, [True]], 0)[1:]
    rows, starts, ends = pieces.rows[is_first], pieces.starts[is_first], pieces.ends[is_last]
    row_lengths, sound_ends = tf.gather(lengths, rows), ends

    # Neighbours share the pause between them.
    opens_row = tf.not_equal(rows, tf.concat([[-1], rows], 0)[:-1])
    closes_row = tf.concat([opens_row, [True]], 0)[1:]
    halves = (starts - tf.concat([[0], ends], 0)[:-1]) // 2
    context = tf.clip_by_value((size - (ends - starts)) // 2, 0, _CONTEXT)
    before = tf.where(opens_row, starts, halves)
    after = tf.where(closes_row, row_lengths - ends, tf.concat([halves, [0]], 0)[1:])
    is_whole = opens_row & closes_row & (row_lengths <= size)
    starts = tf.where(is_whole, 0, starts - tf.minimum(before, context))
    ends = tf.where(is_whole, row_lengths, ends + tf.minimum(after, context))

    gathered = _Gather(samples, rows, starts, tf.minimum(ends, starts + size))
    return NestedMap(samples=gathered, rows=rows, starts=starts, ends=ends, sound_ends=sound_ends)


def Halve(samples: tf.Tensor, lengths: tf.Tensor, is_chosen: tf.Tensor) -> NestedMap:
    """Cuts the chosen rows of `[batch, time]` samples at the quietest moment of their middle third.

    Returns:
        For each half in order: its `samples` and `lengths`, its `rows`, and where it `starts`.
    """
    padded = tf.pad(samples, [[0, 0], [0, -tf.shape(samples)[1] % _FRAME]])
    power = tf.math.reduce_variance(tf.reshape(padded, [tf.size(lengths), -1, _FRAME]), 2)
    power = tf.nn.avg_pool1d(power[..., None], _PAUSE_FRAMES, 1, "SAME")[..., 0]
    times, third = _FRAME * tf.range(tf.shape(power)[1]), lengths[:, None] // 3
    is_inner = (third <= times) & (times <= 2 * third)
    cuts = _FRAME * tf.argmin(tf.where(is_inner, power, math.inf), 1, tf.int32)

    def ByHalf(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.boolean_mask(tf.stack([first, second], 1), is_chosen), [-1])

    numbers = tf.range(tf.size(lengths))
    rows, starts, ends = ByHalf(numbers, numbers), ByHalf(0 * cuts, cuts), ByHalf(cuts, lengths)
    gathered = _Gather(samples, rows, starts, ends)
    return NestedMap(samples=gathered, lengths=ends - starts, rows=rows, starts=starts)


def _Gather(samples: tf.Tensor, rows: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """Returns the samples of each of `rows` from `starts` to `ends`, padded with zeros."""
    times = starts[:, None] + tf.range(tf.reduce_max(tf.concat([ends - starts, [1]], 0)))
    indices = tf.where(times < ends[:, None], 1 + rows[:, None] * tf.shape(samples)[1] + times, 0)
    return tf.gather(tf.pad(tf.reshape(samples, [-1]), [[1, 0]]), indices)


def _Group(pieces: NestedMap, p: SpeechSegmenter.Params, size: int) -> tf.Tensor:
    """Whether each piece opens a window. A window takes as many pieces as it may.

    The segmenter also cuts around faint voices, and Whisper does better with the context.
    """
    longest, count = min(round(p.longest_piece * RATE), size), tf.size(pieces.rows)
    opens_row = tf.not_equal(pieces.rows, tf.concat([[-1], pieces.rows], 0)[:-1])
    pauses = pieces.starts - tf.concat([[0], pieces.ends], 0)[:-1]
    must_open, numbers = opens_row | (pauses > round(p.longest_pause * RATE)), tf.range(count)

    def Next(first: tf.Tensor, marks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_beyond = must_open | (pieces.ends - tf.gather(pieces.starts, first) > longest)
        following = tf.reduce_min(tf.where(is_beyond & (numbers > first), numbers, count))
        return following, tf.ensure_shape(marks | tf.equal(numbers, first), marks.shape)

    start = tf.constant(0), tf.zeros_like(must_open)
    return tf.while_loop(lambda first, _: first < count, Next, start)[1]
