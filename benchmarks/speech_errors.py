"""Counts a recogniser's mistakes when its recordings are altered, joined, unknown or not speech.

    python benchmarks/speech_errors.py RUN TABLE

RUN has a small, fixed vocabulary. TABLE is a CSV file with the columns `path` and `text`, of single
words whose recordings the run was not trained on. Some should be words that it does not know.

It prints one line of JSON for each condition. An input is `right` if its text is exact, with
`<unk>` for an unknown word. It is `marked` if its text has `<unk>` and its other words were spoken,
in that order. Any other text is `wrong`. An input may also be `refused`.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np

import lingo
from lingo.errors import UserError
from lingo.tasks.asr import audio
from lingo.tasks.asr.vocabulary import UNKNOWN

RATE = 8000
WORDS_IN_A_ROW = 5
NUM_SOUNDS = 50

rng = np.random.default_rng(0)


def Gain(decibels):
    return 10 ** (decibels / 20)


def WithPeak(samples, peak):
    return samples * peak / np.abs(samples).max()


def Padded(samples):
    """Adds a second of zeros on each side."""
    return np.pad(samples - samples.mean(), RATE)


def InNoise(samples, noise, decibels):
    """Pads the speech, and adds `noise(seconds)` at this level relative to it."""
    speech = WithPeak(samples, 0.02)
    padded = Padded(speech)
    added = noise(np.arange(len(padded)) / RATE)
    return padded + added * Gain(decibels) * speech.std() / added.std()


def Hiss(seconds):
    return rng.normal(size=len(seconds))


def Hum(seconds):
    return np.sin(2 * np.pi * 60 * seconds + 1)


def Buzz(seconds):
    return np.sign(Hum(seconds))


def Bang():
    seconds = np.arange(int(0.3 * RATE)) / RATE
    return WithPeak(Hiss(seconds) * np.exp(-seconds / rng.uniform(0.02, 0.08)), 0.9)


def Bell():
    seconds = np.arange(RATE) / RATE
    pitches = rng.uniform(300, 3000, (3, 1))
    return WithPeak(np.sin(2 * np.pi * pitches * seconds).sum(0) * np.exp(-4 * seconds), 0.5)


ALTERATIONS = {
    "unchanged": lambda x: x,
    "20 dB quieter, and padded": lambda x: Padded(x) * Gain(-20),
    "in hiss 20 dB below": lambda x: InNoise(x, Hiss, -20),
    "in hiss 10 dB below": lambda x: InNoise(x, Hiss, -10),
    "in hum 20 dB above": lambda x: InNoise(x, Hum, 20),
    "in buzz 10 dB below": lambda x: InNoise(x, Buzz, -10),
    "clipped by 20 dB": lambda x: np.clip(WithPeak(x, Gain(20)), -1, 1),
    "on an offset of 50 times the peak": lambda x: WithPeak(x, 0.01) + 0.5,
    "0.3 s after a bang that is 40 dB louder": lambda x: np.concatenate(
        [Bang(), np.zeros(int(0.3 * RATE)), WithPeak(x, 0.009)]
    ),
    "at twice its speed": lambda x: audio.Resample(x, 2 * RATE, RATE),
    "at 22,050 Hz, but said to be at 16,000": lambda x: audio.Resample(x, RATE, 11025),
}


def Joined(utterances, pause_seconds):
    """Joins utterances, each at the same peak and followed by a pause."""
    pause = (0, int(pause_seconds * RATE))
    samples = [np.pad(WithPeak(x - x.mean(), 0.5), pause) for x, _ in utterances]
    return np.concatenate(samples), " ".join(text for _, text in utterances)


def Between(unknown, known):
    """Puts each unknown word between two known ones, with gaps of 0.15 s."""
    for word in unknown:
        before, after = (known[index] for index in rng.integers(len(known), size=2))
        yield Joined([before, word, after], 0.15)


def Conditions(known, unknown):
    """Yields each condition's name, and its recordings with their right texts."""
    for name, alter in ALTERATIONS.items():
        yield name, [(alter(samples), text) for samples, text in known]
    for name, pause in (("with pauses of 0.6 s", 0.6), ("with no pauses", 0)):
        rows = np.array_split(rng.permutation(len(known)), len(known) // WORDS_IN_A_ROW)
        yield f"five at a time, {name}", [Joined([known[n] for n in row], pause) for row in rows]
    yield "an unknown word", unknown
    yield "an unknown word between two known ones", list(Between(unknown, known))
    seconds = np.arange(30 * RATE) / RATE
    steady = [np.zeros_like(seconds), *(0.1 * noise(seconds) for noise in (Hiss, Hum, Buzz))]
    yield "30 s each of zeros, hiss, hum and buzz", [(samples, "") for samples in steady]
    sounds = [Padded(sound()) for sound in (Bang, Bell) for _ in range(NUM_SOUNDS)]
    yield "bangs and bells", [(samples, "") for samples in sounds]


def Verdict(run, samples, spoken):
    try:
        [line] = run.Predict(arrays=[np.float32(samples)])
    except UserError:
        return "refused"
    if line["text"] == spoken:
        return "right"
    words, remaining = line["text"].split(), iter(spoken.split())
    were_spoken = all(word in remaining for word in words if word != UNKNOWN)
    return "marked" if UNKNOWN in words and were_spoken else "wrong"


def Count(run, recordings):
    verdicts = [Verdict(run, *recording) for recording in recordings]
    return {name: verdicts.count(name) for name in ("right", "marked", "refused", "wrong")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logdir")
    parser.add_argument("table", type=Path)
    args = parser.parse_args()
    run = lingo.Load(args.logdir)
    known, unknown = [], []
    with args.table.open(encoding="utf-8") as table:
        for row in csv.DictReader(table):
            samples = audio.Read(args.table.parent / row["path"], RATE)
            if row["text"] in run.task.params.known_words:
                known.append((samples, row["text"]))
            else:
                unknown.append((samples, UNKNOWN))
    for name, recordings in Conditions(known, unknown):
        print(json.dumps({"condition": name, **Count(run, recordings)}), flush=True)


if __name__ == "__main__":
    main()
