"""Finds the speech in recordings, and makes it like the training utterances, within the graph."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.params import NonNegative, Positive, Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr.high_pass import HighPass

__all__ = ["SpeechSegmenter"]

_FRAMES_PER_SECOND = 100
# These are numbers of frames.
_SMOOTHING = 5  # A frame's power is the mean over this many frames.
_SYLLABLE = 7  # What stays loud for less than this is a click.
_WORD = 13  # The shortest.
_GAP = 10  # The least between two sounds whose levels are judged apart.
_PAUSE = 21  # The least that shows the background noise.
_LONGER_THAN_A_VOWEL = 91
_REACH = 25  # So far from a syllable, a weak sound may be a consonant of the same word.
_MARGIN = 2  # Kept on each side of the speech.
_SECOND = _FRAMES_PER_SECOND + 1
_CONTEXT = 50  # The most of a pause that a piece takes along, to show its background noise.

_VOWEL_HERTZ = 1500  # A vowel's energy is centred below this, and a hiss's above.
_NUM_BANDS, _BINS_PER_BAND, _FIRST_BIN = 8, 4, 2  # A frame's bins are 100 Hz apart.
_LEVEL = 0.05  # The root mean square that speech is brought to.
# Fainter than any part of speech, it makes digital silence and a quiet room look alike.
_NOISE_FLOOR = np.random.RandomState(0).normal(0, _LEVEL / 1000, 4001).astype(np.float32)


class _Spans(NamedTuple):
    """Stretches of frames, each in one of a batch's rows."""

    rows: tf.Tensor
    starts: tf.Tensor
    ends: tf.Tensor


class _Frames(NamedTuple):
    """What is known of each frame of a batch, as `[batch, frames]`."""

    power: tf.Tensor
    is_speech: tf.Tensor
    is_vowel: tf.Tensor


class SpeechSegmenter(BaseLayer):
    """Trims the silence around speech, evens out its level, and cuts long recordings at pauses.

    Whatever rises above the steady background for the length of a syllable counts as speech here.
    It is for the network to tell a word from a bang. `samples` are `[batch, time]`, and `lengths`
    `[batch]`.
    """

    class Params(BaseLayer.Params):
        name: str = "segmenter"
        sample_rate: Size = 16000
        """The audio's sample rate, in hertz. The task sets it to its front end's."""
        lowest_hertz: NonNegative = 0.0
        """What lies below this frequency, such as mains hum, is filtered out first."""
        quietest_level: float = -40.0
        """The level of the quietest training speech, in decibels. A sound below it must stand
        further out from its background to count as speech, and one far below it never does."""
        fixed_level: float | None = None
        """Keeps differences in loudness: every recording gets the gain that speech of this level,
        in decibels, needs. None brings each to the same level."""
        speech_range: Positive = 30.0
        """A voice that is more decibels than this below its neighbours is a piece of its own."""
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
        samples = self._Filtered(samples, lengths)
        power, is_speech, _ = self._Analyse(samples, lengths)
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
        if (fixed_level := self.params.fixed_level) is None:
            # Each frame counts by its power, so that pauses and background noise count for little.
            level = self._Sum(tf.math.divide_no_nan(power, self._Sum(power)) * power)
        else:
            level = _Power(fixed_level)
        floor = tf.gather(_NOISE_FLOOR, tf.range(width) % len(_NOISE_FLOOR))
        speech = speech * (_LEVEL / tf.maximum(tf.sqrt(level), 1e-9)) + floor
        return speech * tf.sequence_mask(new_lengths, width, speech.dtype), new_lengths

    def Cut(self, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """Cuts recordings into pieces like the training utterances. Silence has no pieces.

        Returns:
            For each piece in order: its `samples` and `lengths`; the row that it is from, in
            `rows`; and the samples of that row at which its speech `starts` and `ends`.
        """
        p = self.params
        analysis = self._Analyse(self._Filtered(samples, lengths), lengths)
        is_far = _MaxAround(tf.cast(analysis.is_speech, tf.float32), _SECOND) < 1
        is_masked = is_far & self._RisesInABand(samples, lengths)
        analysis = analysis._replace(is_speech=analysis.is_speech | is_masked)
        # A silent row keeps its first frame until the end, since not every op takes empty inputs.
        is_silent = ~tf.reduce_any(analysis.is_speech, 1)
        is_spare = is_silent[:, None] & tf.equal(tf.range(tf.shape(analysis.power)[1]), 0)
        frame_indices = tf.cast(tf.where(analysis.is_speech | is_spare), tf.int32)
        # From here on there is one entry for each frame of speech, row after row.
        rows, frames = frame_indices[:, 0], frame_indices[:, 1]
        pauses = frames - _Previous(frames, 0) - 1
        is_first = tf.not_equal(rows, _Previous(rows, -1))
        is_first |= pauses > round(p.longest_pause * _FRAMES_PER_SECOND)
        is_faint = _VoiceShares(analysis, frame_indices, is_first, pauses) < _Power(-p.speech_range)
        is_first |= tf.math.logical_xor(is_faint, _Previous(is_faint, False))
        longest = max(round(p.longest_piece * _FRAMES_PER_SECOND), 1)
        power = tf.gather_nd(analysis.power, frame_indices)
        is_first = _SplitLongPieces(is_first, frames, pauses, power, longest)
        spans = _Spans(rows[is_first], frames[is_first], frames[_Next(is_first, True)] + 1)
        is_kept = ~tf.gather(is_silent, spans.rows)
        pieces = self._Pieces(samples, lengths, spans).Transform(
            lambda values: tf.boolean_mask(values, is_kept)
        )
        pieces.samples = pieces.samples[:, : tf.reduce_max(tf.pad(pieces.lengths, [[0, 1]]))]
        return pieces

    def Measure(self, samples: tf.Tensor) -> NestedMap:
        """Describes the speech in one recording, `[time]`, in the units of the params.

        Returns:
            Its `level`, the `range` from that down to its faintest voice, its longest `pause`,
            and its `length`, which is 0 if there is no speech.
        """
        lengths = tf.shape(samples)
        analysis = self._Analyse(self._Filtered(samples[None], lengths), lengths)
        frame_indices = tf.cast(tf.where(analysis.is_speech), tf.int32)
        frames = frame_indices[:, 1]
        pauses = frames - _Previous(frames, 0) - 1
        is_first = tf.equal(tf.range(tf.size(frames)), 0)
        return NestedMap(
            level=_Decibels(tf.reduce_max(_Sustained(analysis.power))),
            range=-_Decibels(
                tf.reduce_min(_VoiceShares(analysis, frame_indices, is_first, pauses))
            ),
            pause=tf.maximum(tf.reduce_max(pauses[1:]), 0) / _FRAMES_PER_SECOND,
            length=tf.reduce_sum(frames[-1:] + 1 - frames[:1]) / _FRAMES_PER_SECOND,
        )

    def _Pieces(self, samples: tf.Tensor, lengths: tf.Tensor, spans: _Spans) -> NestedMap:
        """Returns each span's samples and place. Neighbours share the pause between them."""
        opens_row = tf.not_equal(spans.rows, _Previous(spans.rows, -1))
        pauses = spans.starts - _Previous(spans.ends, 0)
        before = tf.where(opens_row, _CONTEXT, tf.minimum(pauses // 2, _CONTEXT))
        after = _Next(before, _CONTEXT)
        row_lengths = tf.gather(lengths, spans.rows)
        begin = tf.maximum(spans.starts - before, 0) * self._step
        end = tf.minimum((spans.ends + after) * self._step, row_lengths)
        width = tf.maximum(tf.reduce_max(end - begin), 1)
        return NestedMap(
            samples=_Slices(samples, end, begin, width, spans.rows),
            lengths=end - begin,
            rows=spans.rows,
            starts=spans.starts * self._step,
            ends=tf.minimum(spans.ends * self._step, row_lengths),
        )

    def _Sum(self, x: tf.Tensor) -> tf.Tensor:
        """Sums each row into `[batch, 1]`. In evaluation, rounding does not depend on the batch."""
        wide = tf.cast(x, tf.float64) if self.do_eval else x  # That is slow on accelerators.
        return tf.cast(tf.reduce_sum(wide, 1, keepdims=True), x.dtype)

    def _Filtered(self, samples: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        p = self.params
        if not p.lowest_hertz:
            return samples
        filtered = HighPass(self._Centred(samples, lengths), lengths, p.sample_rate, p.lowest_hertz)
        # Digital silence must stay exact, since it is told from a quiet room by that.
        framed = self._Framed(samples, lengths)
        is_silent = tf.equal(tf.reduce_max(framed, 2), tf.reduce_min(framed, 2))
        is_silent = tf.reshape(
            tf.tile(is_silent[..., None], [1, 1, self._step]), [tf.size(lengths), -1]
        )
        return tf.where(is_silent[:, : tf.shape(samples)[1]], 0.0, filtered)

    def _Centred(self, samples: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Subtracts each row's mean, and sets its padding to zero."""
        is_real = tf.sequence_mask(lengths, tf.shape(samples)[1], samples.dtype)
        mean = tf.math.divide_no_nan(self._Sum(samples * is_real), self._Sum(is_real))
        return (samples - mean) * is_real

    def _Framed(self, samples: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """The centred samples as `[batch, frames, step]`."""
        count = tf.maximum((tf.shape(samples)[1] + self._step - 1) // self._step, 1)
        spare = count * self._step - tf.shape(samples)[1]
        framed = tf.pad(self._Centred(samples, lengths), [[0, 0], [0, spare]])
        return tf.reshape(framed, [tf.shape(samples)[0], count, self._step])

    def _Analyse(self, samples: tf.Tensor, lengths: tf.Tensor) -> _Frames:
        """Finds the speech, by the same rule for a training utterance and a new recording."""
        p, framed = self.params, self._Framed(samples, lengths)
        is_real = tf.range(tf.shape(framed)[1]) * self._step < lengths[:, None]
        # The samples alone would give too much weight to rumble, and their slopes alone to hiss.
        spread = tf.math.reduce_std(framed, 2)
        slope = tf.math.reduce_std(framed[..., 1:] - framed[..., :-1], 2)
        frame_power = spread * slope
        power = tf.where(is_real, _MeanAround(frame_power, _SMOOTHING), 0)

        sustained = _Sustained(power)
        peak = tf.reduce_max(sustained, 1, keepdims=True)
        background = _Background(power, peak, frame_power > 0)
        quietest = _Power(p.quietest_level)
        inaudible = min(quietest * _Power(-40), _Power(-85))
        contrast = tf.where(peak < quietest, _Power(10), _Power(4))
        least = tf.maximum(tf.maximum(background * contrast, peak * _Power(-35)), inaudible)
        nearby = _MaxAround(sustained, 2 * _REACH + 1)
        is_near_syllable = (nearby > least) & (
            tf.minimum(frame_power, power) > nearby * _Power(-40)
        )
        # What lasts as long as a word may be one, however loud the rest is.
        lasting = _MaxAround(_MinAround(power, _WORD), 2 * _REACH + 1)
        is_near_word = lasting > tf.maximum(background * _Power(10), inaudible)
        is_audible = tf.minimum(frame_power, power) > tf.maximum(
            background * _Power(3), inaudible / 10
        )
        is_low = slope < spread * 2 * np.sin(np.pi * min(_VOWEL_HERTZ / p.sample_rate, 0.5))
        return _Frames(
            power=power,
            is_speech=is_audible & (is_near_syllable | is_near_word),
            is_vowel=_MinAround(tf.cast(is_low, power.dtype), _SMOOTHING) > 0,
        )

    def _RisesInABand(self, samples: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """`[batch, frames]`: where some band of frequencies swells and fades within two seconds.

        That shows speech under a hiss or a tone that is about as loud as it is.
        """
        framed, step = self._Framed(samples, lengths), self._step
        bins = _FIRST_BIN + np.arange(_NUM_BANDS * _BINS_PER_BAND)
        angles = 2 * np.pi * np.outer(np.arange(step), bins) / step
        waves = np.stack([np.cos(angles), np.sin(angles)], 2).reshape(step, -1)
        basis = waves * np.hanning(step)[:, None] / step
        energies = tf.square(tf.tensordot(framed, tf.constant(basis, framed.dtype), 1))
        batch, count = tf.shape(framed)[0], tf.shape(framed)[1]
        bands = tf.reduce_sum(
            tf.reshape(energies, [batch, count, _NUM_BANDS, 2 * _BINS_PER_BAND]), 3
        )
        bands = tf.reshape(tf.transpose(bands, [0, 2, 1]), [batch * _NUM_BANDS, count])

        is_recorded = tf.math.reduce_std(framed, 2) > 0
        is_real = is_recorded & (tf.range(count) * step < lengths[:, None])
        is_inner = _MinAround(tf.repeat(tf.cast(is_real, bands.dtype), _NUM_BANDS, 0), _WORD) > 0
        levels = tf.where(is_inner, _MeanAround(bands, _WORD), 1e30)
        levels = tf.pad(levels, [[0, 0], [_SECOND - 1] * 2], constant_values=1e30)
        lowest = -tf.nn.max_pool1d(-levels[..., None], _SECOND, 1, "VALID")[..., 0]
        floor = tf.maximum(lowest[:, : 1 - _SECOND], lowest[:, _SECOND - 1 :])  # Before and after.
        inaudible = _Power(self.params.quietest_level - 30)
        rises = _Sustained(_MeanAround(bands, _SMOOTHING)) > tf.maximum(
            floor * _Power(7), inaudible
        )
        in_any = tf.reduce_any(tf.reshape(rises, [batch, _NUM_BANDS, count]), 1)
        return is_real & (_MaxAround(tf.cast(in_any, tf.float32), 2 * _REACH + 1) > 0)


def _Background(power: tf.Tensor, peak: tf.Tensor, is_recorded: tf.Tensor) -> tf.Tensor:
    """`[batch, 1]`: the power that each row's steady noise stays below, or 0 if it shows none."""

    def QuietestSteady(width: int) -> tf.Tensor:
        highest = _MaxAround(power, width)
        is_steady = highest < _MinAround(power, width) * _Power(6)
        return tf.reduce_min(tf.where(is_steady, highest, 1e30), 1, keepdims=True)

    # A vowel is steady too, but it is loud, and it does not last long.
    brief, lasting = QuietestSteady(_PAUSE), QuietestSteady(_LONGER_THAN_A_VOWEL)
    found = tf.where(brief < peak * _Power(-10), brief, lasting)
    # So is a faint word, but something is fainter still. Zeros at the ends are only padding.
    marks = tf.cast(is_recorded, power.dtype)
    is_within = (tf.cumsum(marks, 1) > 0) & (tf.cumsum(marks, 1, reverse=True) > 0)
    fainter, as_faint = (
        tf.math.count_nonzero(is_within & (power <= limit), 1, keepdims=True)
        for limit in (found * _Power(-10), found)
    )
    return tf.where(10 * fainter < as_faint, found, 0)


def _PieceIndices(is_first: tf.Tensor) -> tf.Tensor:
    """For each frame of speech, the number of its piece."""
    return tf.cumsum(tf.cast(is_first, tf.int32)) - 1


def _MaxInPiece(values: tf.Tensor, is_first: tf.Tensor) -> tf.Tensor:
    """For each frame of speech, the greatest of the values in its piece."""
    return tf.gather(tf.math.segment_max(values, _PieceIndices(is_first)), _PieceIndices(is_first))


def _VoiceShares(
    analysis: _Frames, frame_indices: tf.Tensor, is_first: tf.Tensor, pauses: tf.Tensor
) -> tf.Tensor:
    """Returns, for each frame of speech, its voice's peak power over its piece's."""
    sustained = tf.gather_nd(_Sustained(analysis.power), frame_indices)
    vowels = tf.cast(tf.gather_nd(analysis.is_vowel, frame_indices), tf.float32)
    opens_sound = is_first | (pauses >= _GAP)
    order = tf.cumsum(tf.ones_like(sustained))
    sizes = _MaxInPiece(order, opens_sound) + _MaxInPiece(-order, opens_sound) + 1
    has_voice = (_MaxInPiece(vowels, opens_sound) > 0) & (sizes >= _WORD)
    # A sound with no voice, such as a word's last consonant, goes with the one before it.
    opens_sound = is_first | (opens_sound & has_voice)
    peaks = _MaxInPiece(sustained, opens_sound)
    is_voice = (_MaxInPiece(tf.cast(has_voice, tf.float32), opens_sound) > 0) & (peaks > 0)
    return tf.where(is_voice, peaks / _MaxInPiece(sustained, is_first), 1.0)


def _SplitLongPieces(
    is_first: tf.Tensor, frames: tf.Tensor, pauses: tf.Tensor, power: tf.Tensor, longest: int
) -> tf.Tensor:
    """Cuts each piece at its longest pause, or else its quietest frame, until none is too long."""
    quietness = 1 - tf.cast(power / tf.reduce_max(power), tf.float64)
    cut_scores = tf.cast(pauses, tf.float64) + quietness

    def Split(is_first: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        starts = tf.gather(frames[is_first], _PieceIndices(is_first))
        ends = tf.gather(frames[_Next(is_first, True)] + 1, _PieceIndices(is_first))
        # A cut near either end would leave a fragment.
        is_inner = tf.minimum(frames - starts, ends - frames + pauses) > longest // 8
        candidates = tf.where(is_inner & (ends - starts > longest), cut_scores, -1)
        is_best = (candidates >= 0) & tf.equal(candidates, _MaxInPiece(candidates, is_first))
        # Of equals, the first is taken.
        ranks = tf.where(is_best, tf.cast(ends - frames, tf.float32), 0.0)
        is_cut = is_best & tf.equal(ranks, _MaxInPiece(ranks, is_first))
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


def _Sustained(power: tf.Tensor) -> tf.Tensor:
    """The power that lasts for a syllable around each frame, which leaves out clicks."""
    return _MinAround(power, _SYLLABLE)


def _MaxAround(x: tf.Tensor, width: int) -> tf.Tensor:
    """The greatest in a window around each of `[batch, frames]`, with zeros beyond the ends."""
    padded = tf.pad(x, [[0, 0], [width // 2, width // 2]])
    return tf.nn.max_pool1d(padded[..., None], width, 1, "VALID")[..., 0]


def _MinAround(x: tf.Tensor, width: int) -> tf.Tensor:
    return -_MaxAround(-x, width)


def _MeanAround(x: tf.Tensor, width: int) -> tf.Tensor:
    padded = tf.pad(x, [[0, 0], [width // 2, width // 2]])
    return tf.add_n([padded[:, n : n + 1 - width or None] for n in range(width)]) / width


def _Power(decibels: float) -> float:
    return float(10 ** (decibels / 10))


def _Decibels(power: tf.Tensor) -> tf.Tensor:
    return 10 / np.log(10) * tf.math.log(power)


def _Previous(x: tf.Tensor, first: int) -> tf.Tensor:
    return tf.concat([[first], x], 0)[:-1]


def _Next(x: tf.Tensor, last: int) -> tf.Tensor:
    return tf.concat([x, [last]], 0)[1:]
