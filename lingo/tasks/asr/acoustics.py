"""Measures that tell a voice from other sounds, and a clean word from a damaged or a double one.

They work within the graph, on frames of 10 ms. No level or scale changes them. The thresholds were
chosen on the spoken digits' training set, on LibriSpeech, and on synthetic beeps and bangs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from lingo.tasks.asr import frontend

FRAMES_PER_SECOND = 100
SYLLABLE = 7
"""In frames. What stays loud for less than this is a click."""

_WINDOW = 4  # In frames. It is long enough to resolve the harmonics of a deep voice.
# These are in hertz.
_BIN_WIDTH = FRAMES_PER_SECOND // _WINDOW
_LOWEST, _HIGHEST = 75, 3600
_CLEAR_HARMONICS = 1325  # Above this, a gliding pitch smears them.
_PITCHES = 1 / np.linspace(1 / 500, 1 / 63, 112)
_VOWEL_BAND = (300, 2575)

_BANDS = 12
_VOICED = 0.49  # Noise rarely matches the harmonics of any pitch better than this.
_LEAST_CHANGE = 1.3  # In decibels. The shape of a noise's spectrum varies by less.
_LEAST_FORMANT = 5  # In decibels. A vowel's second peak stands out by more.
_STEADY = 0.92  # A voice's fine spectrum rarely has this correlation with that 30 ms away.
_MECHANICAL = 0.98
_NARROW = 10  # So few bins hold two pure tones.
_MOSTLY = 0.85


class Frames(NamedTuple):
    """What `Analyse` finds. Each is `[batch, frames]`, and `bands` has a further axis."""

    power: tf.Tensor
    vowel_power: tf.Tensor
    """That of the frequencies in which vowels are strong and consonants weak."""
    bands: tf.Tensor
    """The shares of the power in a few wide bands."""
    is_voiced: tf.Tensor
    """Whether it has the harmonics of a voice's pitch."""
    is_tone: tf.Tensor
    """Whether it is steady or narrow in frequency. A few frames of a word may be."""
    is_mechanical: tf.Tensor
    """Whether it is steadier than a voice stays for long."""


def Power(decibels: float) -> float:
    return float(10 ** (decibels / 10))


def MaxAround(x: tf.Tensor, width: int) -> tf.Tensor:
    """The greatest in a window around each of `[batch, frames]`, with zeros beyond the ends."""
    padded = tf.pad(x, [[0, 0], [width // 2, width // 2]])
    return tf.nn.max_pool1d(padded[..., None], width, 1, "VALID")[..., 0]


def MinAround(x: tf.Tensor, width: int) -> tf.Tensor:
    return -MaxAround(-x, width)


def MeanAround(x: tf.Tensor, width: int) -> tf.Tensor:
    """The mean in a window around each of `[batch, frames, ...]`, with zeros beyond the ends."""
    return tf.add_n(_Shifts(x, width)) / width


def _Shifts(x: tf.Tensor, width: int) -> list[tf.Tensor]:
    """`[batch, frames, ...]` at each offset within a window, with zeros beyond its ends."""
    padded = tf.pad(x, [[0, 0], [width // 2, (width - 1) // 2]] + [[0, 0]] * (len(x.shape) - 2))
    return [padded[:, n : n + 1 - width or None] for n in range(width)]


def Delayed(x: tf.Tensor, frames: int) -> tf.Tensor:
    """What each of `[batch, frames, ...]` was so many frames before. At the start that is 0."""
    return tf.pad(x, [[0, 0], [frames, 0]] + [[0, 0]] * (len(x.shape) - 2))[:, :-frames]


def Analyse(framed: tf.Tensor) -> Frames:
    """Describes each frame of `[batch, frames, samples]`."""
    size = _WINDOW * framed.shape[2]
    windows = tf.concat(_Shifts(framed, _WINDOW), 2)
    energies = frontend.Energies(windows * np.hanning(size).astype(np.float32), size)
    bins = np.arange(_LOWEST // _BIN_WIDTH, min(_HIGHEST // _BIN_WIDTH, size // 2) + 1)
    energies, hertz = energies[..., bins[0] : bins[-1] + 1], bins * _BIN_WIDTH
    power = tf.reduce_sum(energies, 2)

    # The fine spectrum is what is left without the formants: harmonics, or the peaks of tones.
    is_near = np.abs(hertz[:, None] - hertz) < 8 * _BIN_WIDTH
    fine = _Times(tf.sqrt(tf.sqrt(energies)), np.eye(len(bins)) - is_near / is_near.sum(0))
    low = hertz[hertz < _CLEAR_HARMONICS]
    combs = np.cos(2 * np.pi * low[:, None] / _PITCHES) / np.sqrt(len(low) / 2)
    matches = MeanAround(_Times(_Unit(fine[..., : len(low)]), combs), 5)
    likeness = tf.reduce_sum(_Unit(fine) * Delayed(_Unit(fine), 3), 2)
    likeness = tf.maximum(likeness, tf.pad(likeness, [[0, 0], [0, 3]])[:, 3:])
    is_strong = energies > tf.reduce_max(energies, 2, keepdims=True) * Power(-30)
    is_narrow = tf.reduce_sum(tf.cast(is_strong, tf.float32), 2) <= _NARROW

    is_in_band = (hertz >= _VOWEL_BAND[0]) & (hertz < _VOWEL_BAND[1])
    return Frames(
        power=power,
        vowel_power=tf.reduce_sum(energies * is_in_band.astype(np.float32), 2),
        bands=tf.math.divide_no_nan(_Times(energies, _Bands(hertz)), power[..., None]),
        is_voiced=tf.reduce_max(matches, 2) > _VOICED,
        is_tone=(likeness > _STEADY) | is_narrow,
        is_mechanical=likeness > _MECHANICAL,
    )


def Select(frames: Frames, rows: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> Frames:
    """A span of frames from each of `rows`. The shorter spans are filled up with no power."""
    count = tf.shape(frames.power)[1]
    times = starts[:, None] + tf.range(tf.maximum(tf.reduce_max(ends - starts), 1))
    places = rows[:, None] * count + tf.minimum(times, count - 1)
    found = Frames(*(tf.gather(tf.reshape(x, [-1, *x.shape[2:]]), places) for x in frames))
    is_real = tf.cast(times < ends[:, None], tf.float32)
    return found._replace(
        power=found.power * is_real,
        vowel_power=found.vowel_power * is_real,
        bands=found.bands * is_real[..., None],
    )


def IsNoise(frames: Frames) -> tf.Tensor:
    """`[batch]`: whether a row is a beep, a bang or a burst of noise."""
    loud = _Loud(frames)
    # The faint ends of a tone have wide spectra, so frames count by their amplitude.
    is_tone = _Mean(tf.cast(frames.is_tone, tf.float32), loud * tf.sqrt(frames.power)) > _MOSTLY
    # To lack a pitch is not enough: so do whispers, creaky voices and very short vowels.
    has_pitch = tf.reduce_any(frames.is_voiced & (loud > 0), 1)
    is_featureless = ~_Changes(frames) & ~_HasFormants(frames)
    return is_tone | (~has_pitch & (is_featureless | _IsImpact(frames)))


def IsVoice(frames: Frames) -> tf.Tensor:
    """`[batch]`: whether a row is surely speech, with a pitch and a spectrum that changes."""
    voiced = tf.cast(frames.is_voiced & ~frames.is_tone, tf.float32) * _Loud(frames)
    return (tf.reduce_sum(voiced, 1) >= SYLLABLE) & _Changes(frames)


def _Loud(frames: Frames) -> tf.Tensor:
    """1 for the frames within 25 dB of their row's peak, and 0 for the others."""
    peak = tf.reduce_max(frames.power, 1, keepdims=True)
    return tf.cast(frames.power > peak * Power(-25), tf.float32)


def _Changes(frames: Frames) -> tf.Tensor:
    """Whether a row's spectrum changes its shape while it is loud."""
    loud = _Loud(frames)
    shape = _Decibels(MeanAround(frames.bands, SYLLABLE) + Power(-20))
    shape -= tf.reduce_mean(shape, 2, keepdims=True)
    deviations = shape - _Mean(shape, loud[..., None])[:, None]
    return _Mean(tf.reduce_mean(tf.square(deviations), 2), loud) > _LEAST_CHANGE**2


def _HasFormants(frames: Frames) -> tf.Tensor:
    """Whether a row's mean spectrum has more than one peak."""
    usual = _Mean(frames.bands, (_Loud(frames) * tf.sqrt(frames.power))[..., None])
    usual = _Decibels(usual / _Bands(np.arange(_LOWEST, _HIGHEST + 1, _BIN_WIDTH)).sum(0) + 1e-9)
    # A spectrum with one peak rises only from its first band up to that peak.
    rises = tf.reduce_sum(tf.nn.relu(usual[:, 1:] - usual[:, :-1]), 1)
    other_peaks = rises - (tf.reduce_max(usual, 1) - usual[:, 0])
    return other_peaks > _LEAST_FORMANT


def _IsImpact(frames: Frames) -> tf.Tensor:
    """Whether a row is at its loudest at once, and has its energy near its start."""
    loud = _Loud(frames)
    ages = tf.cumsum(loud, 1, exclusive=True)  # How many loud frames precede each.
    is_peak = frames.power >= tf.reduce_max(frames.power, 1, keepdims=True)
    is_sudden = tf.reduce_any(is_peak & (ages <= 2), 1)
    return is_sudden & (_Mean(ages, loud * frames.power) < 0.16 * tf.reduce_sum(loud, 1))


def DeepestDip(frames: Frames) -> tf.Tensor:
    """`[batch]`: by how many decibels, up to 60, the sound falls between two loud syllables."""
    sustained = MinAround(frames.vowel_power, SYLLABLE)
    # The syllables are looked for within 0.4 s on each side. A longer gap is a pause.
    reach = 20
    nearby = MaxAround(tf.pad(sustained, [[0, 0], [reach, reach]]), 2 * reach + 1)
    sides = tf.minimum(nearby[:, : -2 * reach], nearby[:, 2 * reach :])
    is_between = sides > tf.reduce_max(sustained, 1, keepdims=True) * Power(-15)
    ratios = tf.where(is_between, tf.math.divide_no_nan(frames.vowel_power, sides), 1.0)
    return -_Decibels(tf.maximum(tf.reduce_min(ratios, 1), Power(-60)))


def IsClipped(samples: tf.Tensor) -> tf.Tensor:
    """`[batch]`: whether many of a row's samples, `[batch, time]`, are at its highest level."""
    x = tf.math.divide_no_nan(tf.abs(samples), tf.reduce_max(tf.abs(samples), 1, keepdims=True))
    at_peak = _Mean(tf.cast(x > 0.98, tf.float32), tf.cast(x > 0.2, tf.float32))
    # Resampling and lossy codecs put ripples on the flat tops, which stay near their mean height.
    squares = tf.square(x)
    top = tf.sqrt(_Mean(squares, tf.square(tf.square(squares))))[:, None]
    is_near = tf.abs(x - top) < 0.1 * top
    near_top = _Mean(tf.cast(is_near, tf.float32), tf.cast(x > 0.2 * top, tf.float32))
    return (at_peak > 0.06) | (near_top > 0.15)


def _Bands(hertz: np.ndarray) -> np.ndarray:
    """`[bins, bands]`: triangular filters, evenly spaced on the mel scale."""
    mels = np.log1p(hertz / 700)
    edges, width = np.linspace(mels[0], mels[-1], _BANDS + 2, retstep=True)
    return np.asarray(np.maximum(1 - np.abs(mels[:, None] - edges[1:-1]) / width, 0))


def _Times(x: tf.Tensor, matrix: np.ndarray) -> tf.Tensor:
    return frontend.Filter(x, tf.constant(matrix, tf.float32))


def _Unit(x: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(x, tf.sqrt(tf.reduce_sum(tf.square(x), 2, keepdims=True)))


def _Mean(x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(tf.reduce_sum(x * weights, 1), tf.reduce_sum(weights, 1))


def _Decibels(power: tf.Tensor) -> tf.Tensor:
    return 10 / np.log(10) * tf.math.log(power)
