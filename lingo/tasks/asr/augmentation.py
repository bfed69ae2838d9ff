"""Changes to training audio that imitate other ways of recording it. No TensorFlow."""

from __future__ import annotations

import numpy as np

from lingo.tasks.asr import audio

NARROW_RATES = (8000, 11025)
"""Those of telephones and of old recordings."""

_SIGNAL_TO_NOISE = (20.0, 45.0)  # In decibels.


def Narrow(samples: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """What is left of the samples in a recording at a lower rate, if there is one."""
    if not (lower := [narrow for narrow in NARROW_RATES if narrow < rate]):
        return samples
    narrow = lower[random.integers(len(lower))]
    return audio.Resample(audio.Resample(samples, rate, narrow), narrow, rate)[: len(samples)]


def AddNoise(samples: np.ndarray, most_extra: int, random: np.random.Generator) -> np.ndarray:
    """The samples in white or reddish noise, which goes on for a while before and after them."""
    extra = random.integers(most_extra + 1)
    before = random.integers(extra + 1)
    white = random.normal(size=len(samples) + extra)
    noise = np.convolve(white, random.uniform(0, 0.95) ** np.arange(32))[: len(white)]
    noise *= (
        samples.std() / np.sqrt(np.mean(noise**2)) / 10 ** (random.uniform(*_SIGNAL_TO_NOISE) / 20)
    )
    return np.asarray(np.pad(samples, (before, extra - before), "mean") + noise, np.float32)
