"""Changes to training audio that imitate other ways of speaking and recording. No TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lingo.tasks.asr import audio

NARROW_RATES = (8000, 11025)
"""The sample rates of telephones and of old recordings."""

_SIGNAL_TO_NOISE = (8.0, 45.0)  # In decibels.
_MAX_OVERDRIVE = 45.0  # In decibels. Little but the signs of the samples is left then.
# In seconds. Words that run together overlap at their faint ends.
_TIGHT_GAPS, _LOOSE_GAPS = (-0.1, 0.0), (0.0, 0.25)
_FRAMES_PER_SECOND = 50


def Narrow(samples: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """Limits the bandwidth to that of a random lower rate in `NARROW_RATES`, if there is one."""
    if not (lower := [narrow for narrow in NARROW_RATES if narrow < rate]):
        return samples
    narrow = lower[random.integers(len(lower))]
    return audio.Resample(audio.Resample(samples, rate, narrow), narrow, rate)[: len(samples)]


def Clip(samples: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Clips the samples as too high a gain would, and restores their level."""
    limit = np.abs(samples).max() / 10 ** (random.uniform(0, _MAX_OVERDRIVE) / 20)
    clipped = samples.clip(-limit, limit)
    return np.asarray(clipped * (samples.std() / (clipped.std() or 1)), np.float32)


def Join(parts: Sequence[np.ndarray], rate: int, random: np.random.Generator) -> np.ndarray:
    """Joins utterances into one, with anything from no gap between them to a pause.

    A gap is measured between their sounds. Their silent ends overlap, so nothing is cut away.
    """
    starts, end = [], 0
    for part in parts:
        first, last = _SoundSpan(part, rate)
        gap = round(rate * random.uniform(*(_TIGHT_GAPS if random.integers(2) else _LOOSE_GAPS)))
        starts.append(end + max(gap, (first - last) // 4) - first)
        end = starts[-1] + last
    placed = [(start - min(starts), part) for start, part in zip(starts, parts, strict=True)]
    joined = np.zeros(max(start + len(part) for start, part in placed), np.float32)
    for start, part in placed:
        joined[start : start + len(part)] += part - part.mean()
    return joined


def _SoundSpan(samples: np.ndarray, rate: int) -> tuple[int, int]:
    """The start and the end of what stands out from the quietest moment of a recording."""
    step = rate // _FRAMES_PER_SECOND
    if len(samples) < step:
        return 0, len(samples)
    power = samples[: len(samples) // step * step].reshape([-1, step]).var(1)
    least = np.clip(4 * np.quantile(power, 0.1), power.max() * 1e-6, power.max() / 100)
    loud = np.flatnonzero(power >= least)
    return int(loud[0]) * step, (int(loud[-1]) + 1) * step


def AddNoise(samples: np.ndarray, most_extra: int, random: np.random.Generator) -> np.ndarray:
    """Adds white or reddish noise, which lengthens the recording by up to `most_extra` samples."""
    extra = random.integers(most_extra + 1)
    before = random.integers(extra + 1)
    white = random.normal(size=len(samples) + extra)
    noise = np.convolve(white, random.uniform(0, 0.95) ** np.arange(32))[: len(white)]
    noise *= (
        samples.std() / np.sqrt(np.mean(noise**2)) / 10 ** (random.uniform(*_SIGNAL_TO_NOISE) / 20)
    )
    return np.asarray(np.pad(samples, (before, extra - before), "mean") + noise, np.float32)
