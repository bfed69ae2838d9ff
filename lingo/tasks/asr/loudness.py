"""Finds out whether transcripts depend on loudness, which evening out the level would erase."""

from __future__ import annotations

import numpy as np

from lingo.core.data.catalogue import Examples, class_cues
from lingo.tasks.asr.input_generator import ReadSamples

_CLEAR, _FAINT = 2.0, 1.5  # Distances between transcripts, in standard deviations.
_NOISE = 2.0  # In decibels. A smaller difference is none, however alike the recordings are.
_MIN_RECORDINGS = 3  # With fewer, a transcript's level is only that of its speaker.
_FRAMES_PER_SECOND = 40
_BANDS, _PARTS = 10, 3
_AUDIBLE = 0.01  # A smaller share of the power may be background noise, which betrays the level.


def TellsTranscriptsApart(utterances: Examples, rate: int) -> bool:
    """Whether two transcripts have recordings that differ clearly in level, and in little else."""
    samples = class_cues.SampleClasses(utterances, _MIN_RECORDINGS)
    if not samples:
        return False
    cues = [np.stack([_Cues(ReadSamples(x, rate), rate) for x in each]) for each in samples]
    distances, margin = class_cues.Distances(cues, _NOISE), class_cues.SmallSampleMargin(samples)
    by_level, by_others = distances[..., 0], distances[..., 1:].max(axis=2)
    # A word that only a quiet speaker says lies within the range of the others, who say all.
    low, high = np.transpose([np.percentile(each[:, 0], [5, 95]) for each in cues])
    are_apart = (high[:, None] < low) | (low[:, None] > high)
    differ_in_level = are_apart & (by_level >= _CLEAR + margin)
    return bool((differ_in_level & (by_others < _FAINT + margin / 2)).any())


def _Cues(samples: np.ndarray, rate: int) -> np.ndarray:
    """Returns `[level, duration, *shares]` in decibels.

    The shares are those of each mel band in the first, middle and last third of the audible frames.
    """
    size = rate // _FRAMES_PER_SECOND
    frames = np.pad(samples - samples.mean(), (0, -len(samples) % size)).reshape([-1, size])
    spectra = np.abs(np.fft.rfft(frames * np.hanning(size))) ** 2 + 1e-20
    mels = np.log1p(np.fft.rfftfreq(size, 1 / rate) / 700)
    bands = spectra @ np.eye(_BANDS)[np.minimum(mels / mels[-1] * _BANDS, _BANDS - 1).astype(int)]
    power = bands.sum(axis=1)
    loud = bands[power >= _AUDIBLE * power.max()]
    # Repeating each frame lets any number of them be split evenly.
    parts = np.stack([x.sum(axis=0) for x in np.split(loud.repeat(_PARTS, axis=0), _PARTS)])
    shapes = parts / parts.sum(axis=1, keepdims=True) + _AUDIBLE
    level = np.average(power, weights=power)
    duration = len(loud) ** 2  # Squared, so that twice as long is 6 dB.
    return np.asarray(10 * np.log10([level, duration, *shapes.ravel()]))
