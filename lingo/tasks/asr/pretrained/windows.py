"""Puts the speech of recordings of any length into windows that Whisper can hear whole."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr.pretrained.features import RATE
from lingo.tasks.asr.segmenter import SpeechSegmenter

_CONTEXT = RATE // 2  # The most of a pause that a window takes along on each side.


def Cut(segmenter: SpeechSegmenter, samples: tf.Tensor, lengths: tf.Tensor, size: int) -> NestedMap:
    """Cuts `[batch, time]` samples at pauses into windows of at most `size`. Silence has none.

    A recording that fits in one window stays whole, as other programs give it to Whisper.

    Returns:
        For each window in order: its `samples`; the row that it is from, in `rows`; and the
        samples of that row at which it `starts` and `ends`.
    """
    pieces = segmenter.Cut(samples, lengths)
    is_first = _Group(pieces, segmenter.params, size)
    is_last = tf.concat([is_first, [True]], 0)[1:]
    rows, starts, ends = pieces.rows[is_first], pieces.starts[is_first], pieces.ends[is_last]
    row_lengths = tf.gather(lengths, rows)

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

    width = tf.reduce_max(tf.concat([ends - starts, [1]], 0))
    times = starts[:, None] + tf.range(tf.minimum(width, size))
    places = tf.where(times < ends[:, None], 1 + rows[:, None] * tf.shape(samples)[1] + times, 0)
    gathered = tf.gather(tf.pad(tf.reshape(samples, [-1]), [[1, 0]]), places)
    return NestedMap(samples=gathered, rows=rows, starts=starts, ends=ends)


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
