"""Finds the speech in recordings, and makes it like the training utterances, within the graph."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.params import NonNegative, Positive, Size
from lingo.core.params.nested_map import NestedMap

__all__ = ["SpeechSegmenter"]

_FRAMES_PER_SECOND = 100
# These are numbers of frames.
_SMOOTHING = 5  # A frame's power is the mean of so many.
_SYLLABLE = 7  # What stays loud for less than this is a click.
_PAUSE = 21  # The least that shows the background noise.
_LONGER_THAN_A_VOWEL = 91
_REACH = 25  # So far from a syllable, a weak sound may be a consonant of the same word.
_MARGIN = 2  # Kept on each side of the speech.
_CONTEXT = 50  # The most of a pause that a piece takes along, to show its background noise.
_SENTENCE = 300  # Pieces that may be this long lose little when they are cut within speech.

_LENGTH_TOLERANCE = 1.5  # A slow speaker may take this many times as long as any in training.
_LEVEL = 0.05  # The root mean square that speech is brought to.
# Fainter than any part of speech, it makes digital silence and a quiet room look alike.
_NOISE_FLOOR = np.random.RandomState(0).normal(0, _LEVEL / 1000, 4001).astype(np.float32)


def _Power(decibels: float) -> float:
    return float(10 ** (decibels / 10))


class SpeechSegmenter(BaseLayer):
    """Trims the silence around speech, evens out its level, and cuts long recordings at pauses.

    It goes by loudness alone: speech is what rises above the steady background for the length of
    a syllable. `samples` are `[batch, time]`, and `lengths` `[batch]`.
    """

    class Params(BaseLayer.Params):
        name: str = "segmenter"
        sample_rate: Size = 16000
        """Of the audio, in hertz. The task sets it to its front end's."""
        quietest_level: float = -40.0
        """That of the quietest training speech, in decibels. A sound below it must stand further
        out from its background to count as speech, and one far below it never does."""
        longest_pause: NonNegative = 2.0
        """A recording is cut at each pause that lasts more seconds than this."""
        longest_piece: Positive = 30.0
        """Speech that lasts more seconds than this is cut at its shorter pauses too."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._step = round(self.params.sample_rate / _FRAMES_PER_SECOND)

    def FProp(
        self,
        theta: NestedMap,
        samples: tf.Tensor,
        lengths: tf.Tensor,
        min_lengths: tf.Tensor | int = 0,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's speech at a fixed level, without the silence around it, and its length.

        A row without speech stays whole. None becomes shorter than its `min_lengths`.
        """
        power, is_speech = self._FindSpeech(samples, lengths)
        frames = tf.range(tf.shape(power)[1])
        is_kept = tf.where(
            tf.reduce_any(is_speech, 1, keepdims=True),
            is_speech,
            frames * self._step < lengths[:, None],
        )
        first = tf.reduce_min(tf.where(is_kept, frames, tf.size(frames)), 1)
        last = tf.reduce_max(tf.where(is_kept, frames, 0), 1)
        new_lengths = tf.maximum((last + 1 - first + 2 * _MARGIN) * self._step, min_lengths)
        width = (tf.size(frames) + 2 * _MARGIN) * self._step
        speech = _Slices(
            self._Centred(samples, lengths), lengths, (first - _MARGIN) * self._step, width=width
        )
        # Each frame counts by its power, so that pauses and background noise count for little.
        weights = tf.math.divide_no_nan(power, self._Sum(power))
        level = tf.sqrt(self._Sum(weights * power))
        floor = tf.gather(_NOISE_FLOOR, tf.range(width) % len(_NOISE_FLOOR))
        speech = speech * (_LEVEL / tf.maximum(level, 1e-9)) + floor
        return speech * tf.sequence_mask(new_lengths, width, speech.dtype), new_lengths

    def Cut(self, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """Cuts recordings into pieces like the training utterances. Silence has no pieces.

        Returns:
            For each piece in order: its `samples` and `lengths`; the row that it is from, in
            `rows`; the seconds at which its speech `starts` and `ends`; and whether it
            `is_too_long`, for want of a pause.
        """
        p = self.params
        longest = max(round(p.longest_piece * _FRAMES_PER_SECOND), 1)
        power, is_speech = self._FindSpeech(samples, lengths, has_many=True)
        # From here on there is one entry for each frame of speech, row after row.
        places = tf.cast(tf.where(is_speech), tf.int32)
        rows, frames, power = places[:, 0], places[:, 1], tf.gather_nd(power, places)
        opens_row = tf.not_equal(rows, _Previous(rows, -1))
        pauses = frames - _Previous(frames, 0) - 1
        longest_pause = round(p.longest_pause * _FRAMES_PER_SECOND)
        is_first = opens_row | (pauses > longest_pause)
        limits = tf.fill(tf.shape(frames), round(_LENGTH_TOLERANCE * longest))
        if longest >= _SENTENCE:
            is_first = _SplitLongPieces(is_first, frames, pauses, power, longest)
        else:  # Two words may fit in a piece, so a run of them is cut at every clear pause.
            _, starts, ends = _Pieces(is_first, frames)
            is_first |= (ends - starts > longest) & (pauses > longest_pause // 2)
            limits = tf.where(ends - starts > limits, longest, limits)

        is_last = _Next(is_first, True)
        rows, starts, ends = rows[is_first], frames[is_first], frames[is_last] + 1
        # Neighbours share the pause between them.
        before = tf.where(opens_row, _CONTEXT, tf.minimum(pauses // 2, _CONTEXT))
        after = _Next(before, _CONTEXT)
        row_lengths = tf.gather(lengths, rows)
        begin = tf.maximum(starts - before[is_first], 0) * self._step
        end = tf.minimum((ends + after[is_last]) * self._step, row_lengths)
        width = tf.maximum(tf.reduce_max(end - begin), 0)
        return NestedMap(
            samples=_Slices(samples, end, begin, width, rows),
            lengths=end - begin,
            rows=rows,
            starts=self._Seconds(starts * self._step),
            ends=self._Seconds(tf.minimum(ends * self._step, row_lengths)),
            is_too_long=ends - starts > limits[is_first],
        )

    def Measure(self, samples: tf.Tensor) -> tf.Tensor:
        """For one recording, its speech's level, longest pause and length, in the params' units.

        The length is 0 if it has no speech.
        """
        power, is_speech = self._FindSpeech(samples[None], tf.shape(samples))
        frames = tf.cast(tf.where(is_speech[0])[:, 0], tf.float32)
        level = 10 * tf.math.log(tf.reduce_max(_Sustained(power))) / np.log(10)
        pause = tf.maximum(tf.reduce_max(frames[1:] - frames[:-1] - 1), 0)
        length = tf.reduce_sum(frames[-1:] + 1 - frames[:1])
        return tf.stack([level, pause / _FRAMES_PER_SECOND, length / _FRAMES_PER_SECOND])

    def _Seconds(self, samples: tf.Tensor) -> tf.Tensor:
        return tf.cast(samples, tf.float32) / self.params.sample_rate

    def _Sum(self, x: tf.Tensor) -> tf.Tensor:
        """Each row's, as `[batch, 1]`. In evaluation, its rounding does not depend on the batch."""
        wide = tf.cast(x, tf.float64) if self.do_eval else x  # That is slow on accelerators.
        return tf.cast(tf.reduce_sum(wide, 1, keepdims=True), x.dtype)

    def _Centred(self, samples: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Without each row's constant offset, and with zeros for padding."""
        is_real = tf.sequence_mask(lengths, tf.shape(samples)[1], samples.dtype)
        mean = tf.math.divide_no_nan(self._Sum(samples * is_real), self._Sum(is_real))
        return (samples - mean) * is_real

    def _FindSpeech(
        self, samples: tf.Tensor, lengths: tf.Tensor, has_many: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The power of each frame, and whether it is speech. Both are `[batch, frames]`.

        If a row `has_many` utterances, a loud one or a bang hides no other at a training level.
        """
        count = tf.maximum(-(-tf.shape(samples)[1] // self._step), 1)
        spare = count * self._step - tf.shape(samples)[1]
        framed = tf.pad(self._Centred(samples, lengths), [[0, 0], [0, spare]])
        framed = tf.reshape(framed, [tf.shape(samples)[0], count, self._step])
        is_real = tf.range(count) * self._step < lengths[:, None]
        # The samples alone would give too much weight to rumble, and their slopes alone to hiss.
        slopes = framed[..., 1:] - framed[..., :-1]
        own = tf.math.reduce_std(framed, 2) * tf.math.reduce_std(slopes, 2)
        power = tf.where(is_real, tf.add_n(_Shifts(own, _SMOOTHING)) / _SMOOTHING, 0)

        sustained = _Sustained(power)
        peak = tf.reduce_max(sustained, 1, keepdims=True)
        background = _Background(power, peak)
        quietest = _Power(self.params.quietest_level)
        contrast = tf.where(peak < quietest, _Power(10), _Power(4))
        inaudible = min(quietest * _Power(-40), _Power(-85))
        drowned = peak * _Power(-35)
        if has_many:
            echo = _MaxAround(sustained, 2 * _CONTEXT + 1) * _Power(-35)
            drowned = tf.minimum(drowned, tf.maximum(echo, quietest))
        least = tf.maximum(tf.maximum(background * contrast, drowned), inaudible)
        nearby = _MaxAround(sustained, 2 * _REACH + 1)
        is_sound = tf.minimum(own, power) > tf.maximum(background * _Power(3), nearby * _Power(-40))
        return power, is_sound & (nearby > least)


def _Background(power: tf.Tensor, peak: tf.Tensor) -> tf.Tensor:
    """`[batch, 1]`: the power that each row's steady noise stays below, or 0 if it shows none."""

    def Quietest(values: tf.Tensor, is_candidate: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(tf.where(is_candidate, values, np.inf), 1, keepdims=True)

    def QuietestSteady(width: int) -> tf.Tensor:
        highest = _MaxAround(power, width)
        return Quietest(highest, highest < _MinAround(power, width) * _Power(6))

    # A vowel is steady too, but it is loud, and it neither lasts long nor fills the recording.
    brief, lasting = QuietestSteady(_PAUSE), QuietestSteady(_LONGER_THAN_A_VOWEL)
    found = tf.where(brief < peak * _Power(-10), brief, lasting)
    trough = Quietest(power, _MinAround(power, _SMOOTHING) > 0)
    found = tf.where(tf.reduce_max(power, 1, keepdims=True) < trough * _Power(4), peak, found)
    # Little of a recording can be fainter than its background, apart from zeros at its ends.
    is_within = (tf.cumsum(power, 1) > 0) & (tf.cumsum(power, 1, reverse=True) > 0)
    fainter = tf.math.count_nonzero(is_within & (power < found * _Power(-6)), 1, keepdims=True)
    return tf.where(4 * fainter < tf.math.count_nonzero(is_within, 1, keepdims=True), found, 0)


def _Pieces(is_first: tf.Tensor, frames: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For each frame of speech, the number of its piece, and where that starts and ends."""
    pieces = tf.cumsum(tf.cast(is_first, tf.int32)) - 1
    starts, ends = frames[is_first], frames[_Next(is_first, True)] + 1
    return pieces, tf.gather(starts, pieces), tf.gather(ends, pieces)


def _SplitLongPieces(
    is_first: tf.Tensor, frames: tf.Tensor, pauses: tf.Tensor, power: tf.Tensor, longest: int
) -> tf.Tensor:
    """Cuts each piece at its longest pause, or else its quietest frame, until none is too long."""
    quietness = 1 - tf.cast(power / tf.reduce_max(power), tf.float64)
    merits = tf.cast(pauses, tf.float64) + quietness

    def Split(is_first: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pieces, starts, ends = _Pieces(is_first, frames)
        # A cut near either end would leave a fragment.
        is_inner = tf.minimum(frames - starts, ends - frames + pauses) > longest // 8
        own = tf.where(is_inner & (ends - starts > longest), merits, -1)
        is_best = (own >= 0) & tf.equal(own, tf.gather(tf.math.segment_max(own, pieces), pieces))
        # Of equals, the first is taken.
        indices = tf.range(tf.size(frames))
        chosen = tf.math.segment_min(tf.where(is_best, indices, tf.size(frames)), pieces)
        is_cut = tf.equal(indices, tf.gather(chosen, pieces))
        return tf.ensure_shape(is_first | is_cut, is_first.shape), tf.reduce_any(is_cut)

    return tf.while_loop(lambda _, has_cut: has_cut, Split, (is_first, tf.constant(True)))[0]


def _Slices(
    samples: tf.Tensor,
    ends: tf.Tensor,
    starts: tf.Tensor,
    width: tf.Tensor,
    rows: tf.Tensor | None = None,
) -> tf.Tensor:
    """`width` samples of each of `rows`, from `starts`. Before 0 and from `ends` on, they are 0."""
    rows = tf.range(tf.size(starts)) if rows is None else rows
    times = starts[:, None] + tf.range(width)
    is_real = (times >= 0) & (times < ends[:, None])
    flat = tf.pad(tf.reshape(samples, [-1]), [[1, 0]])
    return tf.gather(flat, tf.where(is_real, 1 + rows[:, None] * tf.shape(samples)[1] + times, 0))


def _Shifts(x: tf.Tensor, width: int) -> list[tf.Tensor]:
    """`[batch, frames]` at each offset within a window, with zeros beyond its ends."""
    padded = tf.pad(x, [[0, 0], [width // 2, width // 2]])
    return [padded[:, offset : offset + tf.shape(x)[1]] for offset in range(width)]


def _MaxAround(x: tf.Tensor, width: int) -> tf.Tensor:
    """The greatest in a window around each of `[batch, frames]`, with zeros beyond the ends."""
    padded = tf.pad(x, [[0, 0], [width // 2, width // 2]])
    return tf.nn.max_pool1d(padded[..., None], width, 1, "VALID")[..., 0]


def _MinAround(x: tf.Tensor, width: int) -> tf.Tensor:
    return -_MaxAround(-x, width)


def _Sustained(power: tf.Tensor) -> tf.Tensor:
    """The power that lasts for a syllable around each frame, which leaves out clicks."""
    return _MinAround(power, _SYLLABLE)


def _Previous(x: tf.Tensor, first: int) -> tf.Tensor:
    return tf.concat([[first], x], 0)[:-1]


def _Next(x: tf.Tensor, last: int) -> tf.Tensor:
    return tf.concat([x, [last]], 0)[1:]
