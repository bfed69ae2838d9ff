"""Finds the speech in recordings, and makes it like the training utterances, within the graph."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.params import NonNegative, Positive, Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr import acoustics
from lingo.tasks.asr.acoustics import FRAMES_PER_SECOND, MaxAround, MeanAround, MinAround, Power

__all__ = ["SpeechSegmenter"]

# These are numbers of frames.
_SMOOTHING = 5  # A frame's power is the mean of so many.
_WORD = 13  # The shortest, and also the shortest beep that is cut out of speech.
_GAP = 10  # The least between two sounds whose levels are judged apart.
_PAUSE = 21  # The least that shows the background noise.
_LONGER_THAN_A_VOWEL = 91
_REACH = 25  # So far from a syllable, a weak sound may be a consonant of the same word.
_MARGIN = 2  # Kept on each side of the speech.
_CONTEXT = 50  # The most of a pause that a piece takes along, to show its background noise.
_SENTENCE = 300  # Pieces that may be this long lose little when they are cut within speech.

_LENGTH_TOLERANCE = 1.2  # A slow speaker may take this many times as long as any in training.
_USUAL_LENGTH = 0.7  # Few training utterances last over this share of the longest.
_LEVEL = 0.05  # The root mean square that speech is brought to.
# Fainter than any part of speech, it makes digital silence and a quiet room look alike.
_NOISE_FLOOR = np.random.RandomState(0).normal(0, _LEVEL / 1000, 4001).astype(np.float32)


class _Spans(NamedTuple):
    """Stretches of frames, each in one of a batch's rows."""

    rows: tf.Tensor
    starts: tf.Tensor
    ends: tf.Tensor


class SpeechSegmenter(BaseLayer):
    """Trims the silence around speech, evens out its level, and cuts long recordings at pauses.

    Speech is what rises above the steady background for the length of a syllable, unless it is a
    beep or a bang. `samples` are `[batch, time]`, and `lengths` `[batch]`.
    """

    class Params(BaseLayer.Params):
        name: str = "segmenter"
        sample_rate: Size = 16000
        """Of the audio, in hertz. The task sets it to its front end's."""
        quietest_level: float = -40.0
        """That of the quietest training speech, in decibels. A sound below it must stand further
        out from its background to count as speech, and one far below it never does."""
        speech_range: Positive = 35.0
        """What is more decibels than this below an utterance's peak is no part of it."""
        longest_pause: NonNegative = 2.0
        """A recording is cut at each pause that lasts more seconds than this."""
        longest_piece: Positive = 30.0
        """Speech that lasts more seconds than this is cut at its shorter pauses too."""
        deepest_dip: Positive = 22.0
        """If `longest_piece` is under 3 s, speech whose level falls by more decibels than this
        between two syllables is taken for several utterances. Long speech may dip less."""
        drops_noises: bool = True
        """Leaves out the pieces that are beeps or bangs."""
        refuses_clipping: bool = True
        """Marks the pieces that are heavily clipped, which are then refused."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._step = round(self.params.sample_rate / FRAMES_PER_SECOND)
        self._longest = max(round(self.params.longest_piece * FRAMES_PER_SECOND), 1)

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
        power, is_speech = self._FindSpeech(self._Framed(samples, lengths), lengths)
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
            `rows`; the samples of that row at which its speech `starts` and `ends`; whether it
            `is_clipped`; and whether it `is_run_on`, which means that it has several utterances
            with no pause to cut at.
        """
        p = self.params
        framed = self._Framed(samples, lengths)
        analysis = acoustics.Analyse(framed)
        is_voice = analysis.is_voiced & ~analysis.is_tone
        power, is_speech = self._FindSpeech(framed, lengths, is_voice)
        # Clipping can make speech as steady as a hum, so a row with none is looked at as a whole.
        seems_silent = ~tf.reduce_any(is_speech, 1)
        is_real = tf.range(tf.shape(power)[1]) * self._step < tf.maximum(lengths, 1)[:, None]
        is_candidate = is_speech | (seems_silent[:, None] & is_real)
        spans, is_in_run = self._Divide(analysis, power, is_candidate, is_voice)
        pieces = self._Pieces(samples, lengths, spans)
        pieces.is_run_on = self._IsRunOn(analysis, spans, is_in_run)
        pieces.is_clipped = acoustics.IsClipped(pieces.samples) & p.refuses_clipping

        sounds = acoustics.Select(analysis, *spans)
        is_noise = acoustics.IsNoise(sounds)
        is_heard = ~tf.gather(seems_silent, spans.rows) & ~(is_noise & p.drops_noises)
        is_hidden_speech = ~is_noise & (pieces.is_clipped | acoustics.IsVoice(sounds))
        is_kept = is_heard | is_hidden_speech
        kept = pieces.Transform(lambda values: tf.boolean_mask(values, is_kept))
        kept.samples = kept.samples[:, : tf.reduce_max(tf.pad(kept.lengths, [[0, 1]]))]
        return kept

    def _Divide(
        self,
        analysis: acoustics.Frames,
        power: tf.Tensor,
        is_speech: tf.Tensor,
        is_voice: tf.Tensor,
    ) -> tuple[_Spans, tf.Tensor]:
        """Groups the frames of speech into spans, and says which were cut from a run of words."""
        p = self.params
        places = tf.cast(tf.where(is_speech), tf.int32)
        # From here on there is one entry for each frame of speech, row after row.
        rows, frames = places[:, 0], places[:, 1]
        opens_row = tf.not_equal(rows, _Previous(rows, -1))
        pauses = frames - _Previous(frames, 0) - 1
        is_first = opens_row | (pauses > round(p.longest_pause * FRAMES_PER_SECOND))
        is_first = _SplitOffFaintVoices(
            is_first,
            pauses,
            tf.gather_nd(_Sustained(power), places),
            tf.gather_nd(is_voice, places),
            Power(5 - p.speech_range),
        )
        if p.drops_noises:
            is_beep = tf.gather_nd(_FindBeeps(analysis.is_mechanical & is_speech), places)
            is_first |= tf.math.logical_xor(is_beep, _Previous(is_beep, False))

        def Spans(is_first: tf.Tensor) -> _Spans:
            return _Spans(rows[is_first], frames[is_first], frames[_Next(is_first, True)] + 1)

        if self._longest >= _SENTENCE:
            power = tf.gather_nd(power, places)
            is_first = _SplitLongPieces(is_first, frames, pauses, power, self._longest)
            is_in_run = tf.zeros_like(is_first)
        else:  # A run of words is cut at every clear pause.
            is_in_run = tf.gather(self._IsRunOn(analysis, Spans(is_first)), _Numbers(is_first))
            is_clear = pauses > round(p.longest_pause * FRAMES_PER_SECOND) // 2
            is_first |= is_in_run & is_clear
        return Spans(is_first), is_in_run[is_first]

    def Measure(self, samples: tf.Tensor) -> NestedMap:
        """Describes the speech in one recording, `[time]`, in the units of the params.

        Returns:
            Its `level`, its longest `pause`, its deepest `dip`, whether it `is_noise` or
            `is_clipped`, and its `length`, which is 0 if there is no speech. If trimming would cut
            off a faint voice, `lost_voice` is how far that is below the level, and else 0.
        """
        framed = self._Framed(samples[None], tf.shape(samples))
        power, is_speech = self._FindSpeech(framed, tf.shape(samples))
        frames = tf.cast(tf.where(is_speech[0])[:, 0], tf.int32)
        start, end = tf.reduce_sum(frames[:1]), tf.reduce_sum(frames[-1:] + 1)
        analysis = acoustics.Analyse(framed)
        speech = acoustics.Select(analysis, tf.constant([0]), start[None], end[None])
        _, is_any_speech = self._FindSpeech(framed, tf.shape(samples), analysis.is_voiced)
        places = tf.range(tf.shape(power)[1])
        is_lost = (is_any_speech & analysis.is_voiced)[0] & ((places < start) | (places >= end))
        levels = 10 * tf.math.log(_Sustained(power)[0]) / np.log(10)
        level, has_lost_word = tf.reduce_max(levels), tf.math.count_nonzero(is_lost) >= _WORD
        return NestedMap(
            level=level,
            lost_voice=tf.where(has_lost_word, level - tf.reduce_max(levels[is_lost]), 0.0),
            pause=tf.maximum(tf.reduce_max(frames[1:] - frames[:-1] - 1), 0) / FRAMES_PER_SECOND,
            dip=acoustics.DeepestDip(speech)[0],
            is_noise=acoustics.IsNoise(speech)[0],
            is_clipped=acoustics.IsClipped(samples[None])[0],
            length=(end - start) / FRAMES_PER_SECOND,
        )

    def _IsRunOn(
        self, analysis: acoustics.Frames, spans: _Spans, is_in_run: tf.Tensor | bool = False
    ) -> tf.Tensor:
        """Whether each span has more than one utterance, to judge by those of training.

        Less evidence is needed for a span that `is_in_run`: that was cut from a quick run of words.
        """
        lengths = spans.ends - spans.starts
        is_too_long = lengths > round(_LENGTH_TOLERANCE * self._longest)
        if self._longest >= _SENTENCE:
            return is_too_long
        dips = acoustics.DeepestDip(acoustics.Select(analysis, *spans))
        seconds = tf.cast(lengths, tf.float32) / FRAMES_PER_SECOND
        p = self.params
        limits = tf.where(is_in_run, 0.6 * p.deepest_dip, p.deepest_dip)
        return is_too_long | (WeightedDips(dips, seconds, p.longest_piece) > limits)

    def _Pieces(self, samples: tf.Tensor, lengths: tf.Tensor, spans: _Spans) -> NestedMap:
        """Each span's place, and its samples. Neighbours share the pause between them."""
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
        """Each row's, as `[batch, 1]`. In evaluation, its rounding does not depend on the batch."""
        wide = tf.cast(x, tf.float64) if self.do_eval else x  # That is slow on accelerators.
        return tf.cast(tf.reduce_sum(wide, 1, keepdims=True), x.dtype)

    def _Centred(self, samples: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Without each row's constant offset, and with zeros for padding."""
        is_real = tf.sequence_mask(lengths, tf.shape(samples)[1], samples.dtype)
        mean = tf.math.divide_no_nan(self._Sum(samples * is_real), self._Sum(is_real))
        return (samples - mean) * is_real

    def _Framed(self, samples: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """The centred samples as `[batch, frames, step]`."""
        count = tf.maximum((tf.shape(samples)[1] + self._step - 1) // self._step, 1)
        spare = count * self._step - tf.shape(samples)[1]
        framed = tf.pad(self._Centred(samples, lengths), [[0, 0], [0, spare]])
        return tf.reshape(framed, [tf.shape(samples)[0], count, self._step])

    def _FindSpeech(
        self, framed: tf.Tensor, lengths: tf.Tensor, is_voice: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The power of each frame, and whether it is speech. Both are `[batch, frames]`.

        A row is taken for one utterance, so what is far below its peak is not speech. For rows
        that may have many, pass the frames that sound like a voice, as `is_voice`.
        """
        is_real = tf.range(tf.shape(framed)[1]) * self._step < lengths[:, None]
        # The samples alone would give too much weight to rumble, and their slopes alone to hiss.
        slopes = framed[..., 1:] - framed[..., :-1]
        own = tf.math.reduce_std(framed, 2) * tf.math.reduce_std(slopes, 2)
        power = tf.where(is_real, MeanAround(own, _SMOOTHING), 0)

        sustained = _Sustained(power)
        peak = tf.reduce_max(sustained, 1, keepdims=True)
        background = _Background(power, peak, is_voice)
        quietest = Power(self.params.quietest_level)
        contrast = tf.where(peak < quietest, Power(10), Power(4))
        inaudible = min(quietest * Power(-40), Power(-85))
        drowned = peak * Power(-self.params.speech_range)
        least = tf.maximum(tf.maximum(background * contrast, drowned), inaudible)
        nearby = MaxAround(sustained, 2 * _REACH + 1)
        is_audible = tf.minimum(own, power) > background * Power(3)
        is_sound = is_audible & (tf.minimum(own, power) > nearby * Power(-40))
        is_near_syllable = nearby > least
        if is_voice is not None:
            # A faint word rises from what precedes it, whereas an echo only fades.
            trough = acoustics.Delayed(MinAround(power, _REACH), _REACH // 2)
            floor = tf.maximum(tf.maximum(background, trough) * Power(10), inaudible)
            rises = tf.cast(MinAround(power, _WORD) > floor, tf.float32)
            is_sound |= is_audible & (MaxAround(rises, _WORD) > 0)
            is_near_syllable |= MaxAround(rises, 2 * _REACH + 1) > 0
        return power, is_sound & is_near_syllable


def WeightedDips(dips: tf.Tensor, seconds: tf.Tensor, longest_piece: float) -> tf.Tensor:
    """Counts a dip for more in unusually long speech, which is less likely to be one utterance."""
    return dips * tf.maximum(seconds / (_USUAL_LENGTH * longest_piece), 1) ** 3


def _Background(power: tf.Tensor, peak: tf.Tensor, is_voice: tf.Tensor | None) -> tf.Tensor:
    """`[batch, 1]`: the power that each row's steady noise stays below, or 0 if it shows none."""

    def Quietest(values: tf.Tensor, is_candidate: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(tf.where(is_candidate, values, 1e30), 1, keepdims=True)

    def QuietestSteady(width: int, is_candidate: tf.Tensor | bool = True) -> tf.Tensor:
        highest = MaxAround(power, width)
        return Quietest(highest, (highest < MinAround(power, width) * Power(6)) & is_candidate)

    # A vowel is steady too, but it is loud, and it neither lasts long nor fills the recording.
    is_unvoiced = (
        True if is_voice is None else MeanAround(tf.cast(is_voice, tf.float32), _PAUSE) < 0.5
    )
    brief, lasting = QuietestSteady(_PAUSE, is_unvoiced), QuietestSteady(_LONGER_THAN_A_VOWEL)
    found = tf.where(brief < peak * Power(-10), brief, lasting)
    trough = Quietest(power, MinAround(power, _SMOOTHING) > 0)
    found = tf.where(tf.reduce_max(power, 1, keepdims=True) < trough * Power(4), peak, found)
    # Little of a recording can be fainter than its background, apart from zeros at its ends.
    is_within = (tf.cumsum(power, 1) > 0) & (tf.cumsum(power, 1, reverse=True) > 0)
    fainter = tf.math.count_nonzero(is_within & (power < found * Power(-6)), 1, keepdims=True)
    return tf.where(4 * fainter < tf.math.count_nonzero(is_within, 1, keepdims=True), found, 0)


def _FindBeeps(is_mechanical: tf.Tensor) -> tf.Tensor:
    """The frames of the long, steady tones, with the few at each end that show a click."""
    return MaxAround(MinAround(tf.cast(is_mechanical, tf.float32), _WORD), _WORD + 8) > 0


def _Numbers(is_first: tf.Tensor) -> tf.Tensor:
    """For each frame of speech, the number of its piece."""
    return tf.cumsum(tf.cast(is_first, tf.int32)) - 1


def _Greatest(values: tf.Tensor, is_first: tf.Tensor) -> tf.Tensor:
    """For each frame of speech, the greatest of the values in its piece."""
    return tf.gather(tf.math.segment_max(values, _Numbers(is_first)), _Numbers(is_first))


def _SplitOffFaintVoices(
    is_first: tf.Tensor, pauses: tf.Tensor, sustained: tf.Tensor, is_voice: tf.Tensor, share: float
) -> tf.Tensor:
    """Cuts around a voice with under this share of its piece's power. A piece has one level."""
    opens_sound = is_first | (pauses >= _GAP)
    order = tf.cumsum(tf.ones_like(sustained))
    sizes = _Greatest(order, opens_sound) + _Greatest(-order, opens_sound) + 1
    has_voice = (_Greatest(tf.cast(is_voice, tf.float32), opens_sound) > 0) & (sizes >= _WORD)
    # A sound with no voice, such as a word's last consonant, goes with the one before it.
    opens_sound = is_first | (opens_sound & has_voice)
    is_faint = _Greatest(sustained, opens_sound) < _Greatest(sustained, is_first) * share
    is_faint &= _Greatest(tf.cast(has_voice, tf.float32), opens_sound) > 0
    return is_first | tf.math.logical_xor(is_faint, _Previous(is_faint, False))


def _SplitLongPieces(
    is_first: tf.Tensor, frames: tf.Tensor, pauses: tf.Tensor, power: tf.Tensor, longest: int
) -> tf.Tensor:
    """Cuts each piece at its longest pause, or else its quietest frame, until none is too long."""
    quietness = 1 - tf.cast(power / tf.reduce_max(power), tf.float64)
    merits = tf.cast(pauses, tf.float64) + quietness

    def Split(is_first: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        starts = tf.gather(frames[is_first], _Numbers(is_first))
        ends = tf.gather(frames[_Next(is_first, True)] + 1, _Numbers(is_first))
        # A cut near either end would leave a fragment.
        is_inner = tf.minimum(frames - starts, ends - frames + pauses) > longest // 8
        own = tf.where(is_inner & (ends - starts > longest), merits, -1)
        is_best = (own >= 0) & tf.equal(own, _Greatest(own, is_first))
        # Of equals, the first is taken.
        ranks = tf.where(is_best, tf.cast(ends - frames, tf.float32), 0.0)
        is_cut = is_best & tf.equal(ranks, _Greatest(ranks, is_first))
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
    return MinAround(power, acoustics.SYLLABLE)


def _Previous(x: tf.Tensor, first: int) -> tf.Tensor:
    return tf.concat([[first], x], 0)[:-1]


def _Next(x: tf.Tensor, last: int) -> tf.Tensor:
    return tf.concat([x, [last]], 0)[1:]
