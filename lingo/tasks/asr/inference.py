"""How recognisers are served: their subgraphs, and their handler for audio files."""

from __future__ import annotations

import io
import wave
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.model import predict_handler
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.model.task import BaseTask
from lingo.errors import DataError
from lingo.tasks.asr import audio, transcripts

BATCH_SECONDS = 120
"""The most audio that is transcribed at once, with its padding, which bounds the memory."""
_PAUSES_PER_SECOND = 10


def Subgraphs(task: BaseTask) -> predict_handler.Subgraphs:
    """`samples`, for a batch of raw audio, and `default`, for one 16-bit WAV file."""
    placeholder, rate = tf.compat.v1.placeholder, task.speech.params.sample_rate
    with tf.name_scope("samples"):
        samples = placeholder(tf.float32, [None, None], "samples")
        lengths = placeholder(tf.int32, [None], "lengths")
        fetches = _Fetches(task, samples, lengths)
    with tf.name_scope("default"):
        wav = placeholder(tf.string, [], "wav")
        channels, its_rate = tf.audio.decode_wav(wav)
        message = f"This model takes audio at {rate} Hz. Resample it. Its rate is:"
        with tf.control_dependencies([tf.Assert(tf.equal(its_rate, rate), [message, its_rate])]):
            mono = _Mono(channels)
        one = _Fetches(task, mono[None], tf.shape(mono))
    return {
        "samples": (fetches, {"samples": samples, "lengths": lengths}),
        "default": ({name: values[0] for name, values in one.items()}, {"wav": wav}),
    }


def _Fetches(task: BaseTask, samples: tf.Tensor, lengths: tf.Tensor) -> dict[str, tf.Tensor]:
    """What `Transcribe` finds. Speech that the network could only guess at is refused."""
    found = task.Transcribe(task.theta, samples, lengths)
    fetches = dict(found, log_prob=found.log_probs)
    del fetches["log_probs"], fetches["is_too_long"]
    if not (segmenter := task.params.Get("segmenter")):
        return fetches
    message = (
        "it has speech that goes on without a pause for far longer than the "
        f"{segmenter.longest_piece:g} s of the longest training utterance. "
        "Leave a pause after each utterance, or train on longer ones."
    )
    fits = ~tf.reduce_any(found.is_too_long)
    return {name: shapes.Checked(values, fits, message) for name, values in fetches.items()}


def _Mono(channels: tf.Tensor) -> tf.Tensor:
    """The mean of `[time, channels]`, with inverted ones turned back, as `audio.Read` gives it."""
    centred = channels - tf.reduce_mean(channels, 0)
    energies = tf.reduce_sum(tf.square(centred), 0)
    loudest = tf.argmax(energies)
    products = tf.reduce_sum(centred * centred[:, loudest, None], 0)
    is_inverted = products < audio.INVERTED_BELOW * tf.sqrt(energies * energies[loudest])
    return tf.reduce_mean(tf.where(is_inverted, -channels, channels), 1)


def Example(rate: int, subgraph: str, size: int) -> dict[str, Any]:
    """Feeds of `size` made-up recordings: short rising tones in noise."""
    random = np.random.default_rng(size)
    times = [np.arange(rate * (row % 4 + 4) // 32) / rate for row in range(size)]
    tones = [0.2 * np.hanning(len(t)) * np.sin(20_000 * t * t) for t in times]
    rows = [tone + random.normal(0, 0.002, len(tone)) for tone in tones]
    if subgraph == "samples":
        return dict(zip(("samples", "lengths"), audio.Stack(rows), strict=True))
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((rows[-1] * audio.FULL_SCALE).astype(np.int16).tobytes())
    return {"wav": np.array(file.getvalue(), object)}


class AudioHandler(PredictHandler):
    """Gives each recording's `text`, and the times and texts of the `pieces` that it was cut into.

    Args:
        rate: The model's, in hertz.
        max_seconds: A longer recording goes to the model in parts.
        lowest_rate: A recording at a lower rate is refused.
        separator: What joins the texts of the parts.
    """

    suffixes = audio.SUFFIXES

    def __init__(
        self, rate: int, max_seconds: float, lowest_rate: int = 0, separator: str = " "
    ) -> None:
        self._rate, self._longest = rate, round(max_seconds * rate)
        self._lowest_rate, self._separator = lowest_rate, separator

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        samples, rate = audio.Decode(path)
        if rate < self._lowest_rate:
            raise DataError(
                f"{path}: at {rate:,} Hz it lacks the high frequencies that this model was trained "
                f"on. Record at {self._lowest_rate:,} Hz or more, or train on audio like it."
            )
        yield str(path), audio.Resample(samples, rate, self._rate)

    def ReadArray(self, array: np.ndarray, name: str) -> np.ndarray:
        if array.ndim != 1 or not array.size or array.dtype.kind != "f" or np.isnan(array).any():
            raise DataError(
                f"{name} is {array.dtype} {list(array.shape)}, but a recording is one channel of "
                f"floats from -1 to 1, at the model's {self._rate:,} Hz."
            )
        return array.astype(np.float32)

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        window = self._rate // _PAUSES_PER_SECOND
        recordings = [CutAtPauses(samples, self._longest, window) for samples in examples]
        found = iter(self._Transcribe([part for parts in recordings for part in parts], run))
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

    def _Transcribe(self, parts: list[np.ndarray], run: RunSubgraph) -> list[dict[str, Any]]:
        """The fetches for each part. Those of like length go to the model together."""
        waiting = sorted(range(len(parts)), key=lambda index: -len(parts[index]))
        found = {}
        while waiting:
            size = max(BATCH_SECONDS * self._rate // len(parts[waiting[0]]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            samples, lengths = audio.Stack([parts[index] for index in batch])
            fetches = run("samples", samples=samples, lengths=lengths)
            for row, index in enumerate(batch):
                found[index] = {name: values[row] for name, values in fetches.items()}
        return [found[index] for index in range(len(parts))]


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
