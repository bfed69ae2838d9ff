"""Changes to training audio that imitate other recordings, and made-up sounds. No TensorFlow."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from lingo.tasks.asr import audio

NARROW_RATES = (8000, 11025)
"""The sample rates of telephones and of old recordings."""
WRONG_SPEEDS = (1.4, 1.5, 2.0, 2.75, 3.0, 5.5)
"""About the ratios between the usual sample rates."""

_SIGNAL_TO_NOISE = (8.0, 45.0)  # In decibels.
_MAX_OVERDRIVE = 45.0  # In decibels. Little but the signs of the samples is left then.
# In seconds. Words that run together overlap at their faint ends.
_TIGHT_GAPS, _LOOSE_GAPS, _CLEAR_GAPS = (-0.1, 0.0), (0.0, 0.25), (0.08, 0.25)
_FRAMES_PER_SECOND = 50
_SPLICE_SHARES, _SPLICE_SECONDS = (0.2, 0.75), 0.03

_EVENT_SECONDS = (0.08, 1.5)
_TABLE_SIZE = 1024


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


def AtWrongSpeed(samples: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """Plays speech far too fast or too slowly, as a wrong rate in a file's header does.

    Of slowed speech it keeps the loudest part, so that the result is never longer.
    """
    other = round(rate * random.choice(WRONG_SPEEDS))
    if random.integers(3):
        return audio.Resample(samples, other, rate)
    return LoudestPart(audio.Resample(samples, rate, other), len(samples))


def LoudestPart(samples: np.ndarray, length: int) -> np.ndarray:
    """Returns at most `length` samples around the peak."""
    start = max(int(np.abs(samples).argmax()) - length // 2, 0)
    return samples[start : start + length]


def Splice(
    first: np.ndarray, second: np.ndarray, rate: int, random: np.random.Generator
) -> np.ndarray:
    """Fades from the start of one word into the end of another, near the middle of their energy."""
    first, second = first - first.mean(), second - second.mean()
    second = second * (np.abs(first).max() / (np.abs(second).max() or 1))
    share = random.uniform(*_SPLICE_SHARES)
    sums = (np.cumsum(np.square(word)) for word in (first, second))
    end, start = (int(np.searchsorted(x, share * x[-1])) for x in sums)
    overlap = min(round(_SPLICE_SECONDS * rate), end, len(second) - start)
    fade = np.linspace(0, 1, overlap)
    middle = first[end - overlap : end] * (1 - fade) + second[start : start + overlap] * fade
    parts = [first[: end - overlap], middle, second[start + overlap :]]
    return np.concatenate(parts, dtype=np.float32)[: max(len(first), len(second))]


def Join(
    parts: Sequence[np.ndarray], rate: int, random: np.random.Generator, apart: Collection[int] = ()
) -> np.ndarray:
    """Joins utterances into one, with anything from no gap between them to a pause.

    A gap is measured between their sounds. Their silent ends overlap, so nothing is cut away.
    The parts with the indices `apart` always have a gap on both sides.
    """
    starts, end = [], 0
    for index, part in enumerate(parts):
        first, last = _SoundSpan(part, rate)
        gaps = _TIGHT_GAPS if random.integers(2) else _LOOSE_GAPS
        if index in apart or index - 1 in apart:
            gaps = _CLEAR_GAPS
        gap = round(rate * random.uniform(*gaps))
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


def NonSpeech(length: int, rate: int, random: np.random.Generator) -> np.ndarray:
    """`[length]` samples whose standard deviation is about 1.

    A sound is a steady noise, or a row of events. An event's source, colour and envelope are drawn
    independently, so that among them are bangs, bells, beeps, sirens, chords, coughs and hum.
    """
    sound, start = np.zeros(length), 0
    if length > 1 and not random.integers(6):
        sound = _Coloured(random.normal(size=length), rate, random)
        return np.asarray(sound / sound.std())
    while start < length:
        size = round(rate * _LogUniform(random, *_EVENT_SECONDS))
        if not random.integers(3):  # Otherwise most sounds of a word's length would be cut short.
            size = min(length - start, round(rate * _EVENT_SECONDS[1]))
        time = np.arange(size) / rate
        event = _Event(time, rate, random)
        if not random.integers(3):
            event += _LogUniform(random, 0.1, 1) * _Event(time, rate, random)
        sound[start : start + size] += _LogUniform(random, 0.3, 1) * event[: length - start]
        start += max(round(size * random.uniform(0.6, 1.5)), 1)
    return np.asarray(sound / (sound.std() or 1))


def Coughs(length: int, rate: int, random: np.random.Generator) -> np.ndarray:
    """As `NonSpeech`, but one or two coughs, which of all the sounds are the most like a word."""
    count = random.integers(1, 3)
    times = [np.arange(len(part)) / rate for part in np.array_split(np.zeros(length), count)]
    return np.concatenate([_Cough(time, rate, random, bool(random.integers(3))) for time in times])


def _Event(time: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    if not random.integers(6):
        return _Cough(time, rate, random)
    make = (_Noise, _Noise, _Partials, _Notes, _Notes)[random.integers(5)]
    event = _Coloured(make(time, rate, random), rate, random) * _Envelope(time, random)
    return np.asarray(event / (event.std() or 1))


def _Cough(
    time: np.ndarray, rate: int, random: np.random.Generator, has_pitch: bool = False
) -> np.ndarray:
    """A burst of air and a fading breath, perhaps with a rough voice at its end, from a mouth."""
    seconds, length = time[-1] + 1e-3, len(time)
    burst = np.exp(-time / _LogUniform(random, 0.015, 0.08))
    breath = random.uniform(0.1, 0.5) * np.exp(-random.uniform(1, 5) * time / seconds)
    if has_pitch:
        periods = np.floor(random.uniform(100, 400) * _Bent(time, random))
        pulses = np.diff(periods, prepend=0) > 0
    else:
        pulses = random.uniform(size=length) < random.uniform(100, 400) / rate
    voice = random.uniform(0, 4) * pulses * np.sin(np.pi * (time / seconds) ** 2) ** 2
    source = random.normal(size=length) * (burst + breath) + voice
    hertz = np.fft.rfftfreq(2 * length, 1 / rate)
    formants = random.uniform([300, 1000, 2000], [900, 2000, 3400])
    gains = sum(1 / (1 + 1j * (hertz - x) / random.uniform(40, 200)) for x in formants)
    cough = np.fft.irfft(np.fft.rfft(source, 2 * length) * gains)[:length]
    return np.asarray(cough / (cough.std() or 1))


def _Noise(time: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """A hiss, or the rattle of irregular pulses."""
    noise = random.normal(size=len(time))
    if not random.integers(4):
        noise *= random.uniform(size=len(time)) < _LogUniform(random, 20, 500) / rate
    return noise


def _Partials(time: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """Pure tones that are no harmonics of each other, and may each die away, as a bell's do."""
    count = random.integers(1, 8)
    hertz = np.exp(random.uniform(np.log(60), np.log(0.47 * rate), [count, 1]))
    decays = random.uniform(0, 25, [count, 1]) * random.integers(2)
    tones = np.sin(2 * np.pi * hertz * _Bent(time, random)) * np.exp(-decays * time)
    return np.asarray((random.uniform(0.2, 1, [count, 1]) * tones).sum(axis=0))


def _Notes(time: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """A note or a chord of an instrument."""
    root, bent = _LogUniform(random, 50, 1000), _Bent(time, random)
    semitones = [0, *random.integers(1, 17, random.integers(4))]
    chord = np.zeros(len(time))
    for hertz in root * 2 ** (np.array(semitones) / 12):
        numbers = np.arange(1, min(rate / 2 / hertz, 60) + 1)
        harmonics = random.uniform(size=len(numbers)) / numbers ** random.uniform(0, 3)
        period = np.fft.irfft([0, *harmonics], _TABLE_SIZE)
        chord += period[(hertz * bent * _TABLE_SIZE).astype(int) % _TABLE_SIZE]
    return chord


def _Bent(time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The time, warped so that a pitch stays, glides or has a vibrato."""
    kind = random.integers(4)
    if kind == 0:
        return np.asarray(time + random.uniform(-0.4, 0.8) * time**2 / (time[-1] or 1))
    if kind == 1:
        speed = 2 * np.pi * random.uniform(2, 9)
        return np.asarray(time + _LogUniform(random, 0.005, 0.2) * np.sin(speed * time) / speed)
    return time


def _Coloured(sound: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """Through a filter with a slope and up to four resonances."""
    size = 1 << len(sound).bit_length()
    hertz = np.fft.rfftfreq(size, 1 / rate)
    gains = np.full(len(hertz), _LogUniform(random, 0.01, 0.3))
    for _ in range(random.integers(5)):
        centre, width = _LogUniform(random, 200, rate / 2), _LogUniform(random, 15, 400)
        gains += random.uniform(0.2, 1) / np.hypot(1, (hertz - centre) / width)
    gains *= (1 + hertz / 300) ** random.uniform(-2, 1)
    return np.fft.irfft(np.fft.rfft(sound, size) * gains)[: len(sound)]


def _Envelope(time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draws a loudness curve: it rises at once or slowly, holds or dies away, and may waver."""
    seconds = time[-1] + 1e-3
    attack, release = (seconds * _LogUniform(random, 0.002, 0.6) for _ in range(2))
    envelope = np.minimum(time / attack, 1) * np.minimum((seconds - time) / release, 1)
    if random.integers(3):
        envelope *= np.exp(-random.uniform(0, 8) * time / seconds)
    if not random.integers(4):
        envelope *= 1 + random.uniform() * np.sin(2 * np.pi * _LogUniform(random, 3, 60) * time)
    return np.asarray(envelope)


def _LogUniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** random.uniform())
