"""Reads recordings and WAV files for a served recogniser, and makes a line of each transcript."""

from __future__ import annotations

import io
import math
import wave
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.errors import DataError
from lingo.tasks.asr import audio, augmentation, transcripts, vocabulary

BATCH_SECONDS = 120
"""The most audio that is transcribed at once, with its padding, which bounds the memory."""
_PAUSES_PER_SECOND = 10
_RETRIED_SECONDS = 4
_SURE = math.log(0.9)  # For each word.

SAMPLES = {"samples": tf.TensorSpec([None, None]), "lengths": tf.TensorSpec([None], tf.int32)}
"""The feeds of a batch of recordings."""


class AudioHandler(PredictHandler):
    """Gives each recording's `text`, and the times and texts of the `pieces` that it was cut into.

    Args:
        rate: The model's, in hertz.
        max_seconds: A longer recording goes to the model in parts.
        lowest_rate: A recording at a lower rate is refused.
        separator: What joins the texts of the parts.
        as_in_format_1: Resamples as `audio.Resample` does for the runs of that format.
        checks_speed: Refuses a recording that has no text, but has some at another speed.
    """

    suffixes = audio.SUFFIXES

    def __init__(
        self,
        rate: int,
        max_seconds: float,
        lowest_rate: int = 0,
        separator: str = " ",
        as_in_format_1: bool = False,
        checks_speed: bool = False,
    ) -> None:
        self._as_in_format_1, self._checks_speed = as_in_format_1, checks_speed
        self._rate, self._longest = rate, round(max_seconds * rate)
        self._lowest_rate, self._separator = lowest_rate, separator
        self.batch_length: int = BATCH_SECONDS * rate

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        samples, rate = audio.Decode(path)
        CheckRate(str(path), rate, self._lowest_rate)
        yield str(path), audio.Resample(samples, rate, self._rate, self._as_in_format_1)

    def ReadArray(self, array: np.ndarray, name: str) -> np.ndarray:
        is_sound = array.dtype.kind == "f" and array.size and np.isfinite(array).all()
        if array.ndim != 1 or not is_sound:
            raise DataError(
                f"{name} is {array.dtype} {list(array.shape)}, but a recording is one channel of "
                f"floats from -1 to 1, at the model's {self._rate:,} Hz."
            )
        return audio.AtFullScale(array.astype(np.float32))

    def Length(self, example: Any) -> int:
        return len(example)

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        for samples, line in zip(examples, self._Lines(examples, run), strict=True):
            if self._checks_speed and not line["text"] and np.ptp(samples):
                self._RefuseWrongSpeed(samples, run)
            yield line

    def _RefuseWrongSpeed(self, samples: np.ndarray, run: RunSubgraph) -> None:
        """Tries a recording's loudest part at the speeds that a wrong sample rate would give."""
        part = augmentation.LoudestPart(samples, _RETRIED_SECONDS * self._rate)
        speeds = [x for speed in augmentation.WRONG_SPEEDS for x in (speed, 1 / speed)]
        rates = [int(round(self._rate / speed, -1)) for speed in speeds]
        retimed = [audio.Resample(part, self._rate, x) for x in rates]
        for speed, line in zip(speeds, self._Lines(retimed, run), strict=True):
            words = transcripts.Words(line["text"])
            # A stream gives no `log_prob`, since it has already marked each word that it doubts.
            is_sure = line.get("log_prob", 0) >= _SURE * len(words)
            if words and is_sure and vocabulary.UNKNOWN not in words:
                raise DataError(
                    f"no speech is heard in it, but at {speed:.2g} times its speed it says "
                    f"{line['text']!r}. Check the sample rate that it is said to have."
                )

    def _Lines(
        self, examples: Sequence[np.ndarray], run: RunSubgraph
    ) -> Iterator[Mapping[str, Any]]:
        window = self._rate // _PAUSES_PER_SECOND
        recordings = [CutAtPauses(samples, self._longest, window) for samples in examples]
        found = self._Transcribe([part for parts in recordings for part in parts], run)
        for parts in recordings:
            results = [next(found) for _ in parts]
            offsets = np.cumsum([0, *map(len, parts[:-1])]) / self._rate
            pieces = [x for pair in zip(results, offsets, strict=True) for x in _Pieces(*pair)]
            line = {
                "text": self._separator.join(piece["text"] for piece in pieces),
                "log_prob": sum(float(result["log_prob"]) for result in results),
                "pieces": pieces,
            }
            yield line | ({"truncated": True} if any(x["truncated"] for x in results) else {})

    def _Transcribe(self, parts: list[np.ndarray], run: RunSubgraph) -> Iterator[dict[str, Any]]:
        """Yields the fetches for each part. A long recording's parts take several batches."""
        size = max(self.batch_length // max(map(len, parts)), 1)
        for start in range(0, len(parts), size):
            samples, lengths = audio.Stack(parts[start : start + size])
            fetches = run("samples", samples=samples, lengths=lengths)
            for row in range(len(lengths)):
                yield {name: values[row] for name, values in fetches.items()}


def CheckRate(name: str, rate: int, lowest_rate: int) -> None:
    """Refuses audio at a lower rate than training had."""
    if rate < lowest_rate:
        raise DataError(
            f"{name}: at {rate:,} Hz it lacks the high frequencies that this model was trained "
            f"on. Record at {lowest_rate:,} Hz or more, or train on audio like it."
        )


def _Pieces(fetches: Mapping[str, Any], offset: float) -> Iterator[dict[str, Any]]:
    """The pieces that have text, of a part that starts `offset` seconds into its recording."""
    for index in range(fetches["num_pieces"]):
        if text := transcripts.Normalize(fetches["piece_texts"][index].decode()):
            start, end = (offset + fetches[key][index] for key in ("piece_starts", "piece_ends"))
            yield {"start": round(float(start), 2), "end": round(float(end), 2), "text": text}


def CutAtPauses(samples: np.ndarray, longest: int, window: int) -> list[np.ndarray]:
    """Pieces of at most `longest` samples, each cut in the quietest window of its latter half."""
    pieces, window = [], max(min(window, longest // 2), 1)
    while len(samples) > longest:
        start = longest - max(longest // 2 // window, 1) * window
        energies = np.square(samples[start:longest]).reshape(-1, window).sum(axis=1)
        cut = start + int(energies.argmin()) * window + (window + 1) // 2
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]


def DecodeWav(wav: tf.Tensor, rate: int) -> tf.Tensor:
    """The samples of a 16-bit WAV file at this rate, in one channel, as `audio.Read` gives them."""
    channels, its_rate = tf.audio.decode_wav(wav)
    message = f"This model takes audio at {rate} Hz. Resample it. Its rate is:"
    with tf.control_dependencies([tf.Assert(tf.equal(its_rate, rate), [message, its_rate])]):
        centred = channels - tf.reduce_mean(channels, 0)
    energies = tf.reduce_sum(tf.square(centred), 0)
    loudest = tf.argmax(energies)
    products = tf.reduce_sum(centred * centred[:, loudest, None], 0)
    is_inverted = products < audio.INVERTED_BELOW * tf.sqrt(energies * energies[loudest])
    return tf.reduce_mean(tf.where(is_inverted, -channels, channels), 1)


def ExampleSamples(rate: int, size: int) -> dict[str, Any]:
    """Feeds of `size` made-up recordings: short, vowel-like sounds of rising pitch, in noise."""
    random, rows = np.random.default_rng(size), []
    for row in range(size):
        time = np.arange(rate * (row % 4 + 4) // 32) / rate
        phase = 2 * np.pi * (120 + 60 * time) * time
        harmonics = sum(np.sin(n * phase) / n for n in range(1, 20))
        rows.append(0.2 * np.hanning(len(time)) * harmonics + random.normal(0, 0.002, len(time)))
    return dict(zip(SAMPLES, audio.Stack(rows), strict=True))


def ExampleWav(rate: int, size: int) -> dict[str, Any]:
    """The last of `ExampleSamples` as a file."""
    samples, lengths = ExampleSamples(rate, size).values()
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples[-1, : lengths[-1]] * audio.FULL_SCALE).astype("<i2").tobytes())
    return {"wav": np.array(file.getvalue(), object)}
