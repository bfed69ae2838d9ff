"""Counts a recogniser's word errors when its recordings are altered, joined or not speech at all.

    python benchmarks/speech_errors.py RUN TABLE [OTHER_SPEECH...]

TABLE is a CSV file with the columns `path` and `text`, whose recordings the run was not trained on.
OTHER_SPEECH is recordings of words that the run does not know. It prints one line of JSON for each
condition, with the words spoken, the errors, and how many `<unk>` were written.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import lingo
from lingo.tasks.asr import audio
from lingo.tasks.asr.scoring import Scorer

RATE = 8000
WORDS_IN_A_ROW = 10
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
    "at twice its speed": lambda x: audio.Resample(x, 2 * RATE, RATE),
    "0.3 s after a bang that is 40 dB louder": lambda x: np.concatenate(
        [Bang(), np.zeros(int(0.3 * RATE)), WithPeak(x, 0.009)]
    ),
}


def Joined(utterances, pause_seconds):
    """Joins utterances at random, each at the same peak and followed by a pause."""
    order = rng.permutation(len(utterances))
    pause = (0, int(pause_seconds * RATE))
    for start in range(0, len(order), WORDS_IN_A_ROW):
        row = [utterances[index] for index in order[start : start + WORDS_IN_A_ROW]]
        samples = [np.pad(WithPeak(x - x.mean(), 0.5), pause) for x, _ in row]
        yield np.concatenate(samples), " ".join(text for _, text in row)


def Conditions(utterances, other_speech):
    """Yields each condition's name, and its recordings with the known words that are in them."""
    for name, alter in ALTERATIONS.items():
        yield name, [(alter(samples), text) for samples, text in utterances]
    yield "ten at a time, with pauses of 0.6 s", list(Joined(utterances, 0.6))
    yield "ten at a time, with no pauses", list(Joined(utterances, 0))
    seconds = np.arange(30 * RATE) / RATE
    steady = [np.zeros_like(seconds), *(0.1 * noise(seconds) for noise in (Hiss, Hum, Buzz))]
    yield "30 s each of zeros, hiss, hum and buzz", [(samples, "") for samples in steady]
    sounds = [Padded(sound()) for sound in (Bang, Bell) for _ in range(NUM_SOUNDS)]
    yield "bangs and bells", [(samples, "") for samples in sounds]
    if other_speech:
        yield "other speech", [(samples, "") for samples in other_speech]


def CountErrors(run, recordings):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.wav") for number in range(len(recordings))]
        for path, (samples, _) in zip(paths, recordings, strict=True):
            soundfile.write(path, samples, RATE, "FLOAT")
        written = [line["text"] for line in run.Predict(paths)]
    scorer = Scorer()
    for path, (_, spoken), text in zip(paths, recordings, written, strict=True):
        scorer.Add(path.name, spoken, text)
    figures = scorer.Figures()
    unknown = sum(text.count("<unk>") for text in written)
    return {"words": figures["words"], "errors": figures["errors"], "unk": unknown}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logdir")
    parser.add_argument("table", type=Path)
    parser.add_argument("other_speech", nargs="*", type=Path)
    args = parser.parse_args()
    with args.table.open(encoding="utf-8") as table:
        utterances = [
            (audio.Read(args.table.parent / row["path"], RATE), row["text"])
            for row in csv.DictReader(table)
        ]
    other_speech = [audio.Read(path, RATE) for path in args.other_speech]
    run = lingo.Load(args.logdir)
    for name, recordings in Conditions(utterances, other_speech):
        print(json.dumps({"condition": name, **CountErrors(run, recordings)}), flush=True)


if __name__ == "__main__":
    main()
