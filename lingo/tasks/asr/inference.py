"""How recognisers are served: their subgraphs, and their handler for audio files."""

from __future__ import annotations

import io
import wave
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from lingo.core.model import task as base_task
from lingo.core.serving.predict_handler import PredictHandler, RunSubgraph
from lingo.errors import DataError
from lingo.tasks.asr import audio, transcripts

if TYPE_CHECKING:
    from lingo.tasks.asr.model import AsrModel

_BATCH_SECONDS = 120  # With padding. It bounds the memory that attention takes.
_PAUSES_PER_SECOND = 10


def Subgraphs(task: AsrModel) -> base_task.Subgraphs:
    """`samples`, for a batch of raw audio, and `default`, for one 16-bit WAV file."""
    placeholder, rate = tf.compat.v1.placeholder, task.speech.params.sample_rate
    with tf.name_scope("samples"):
        samples = placeholder(tf.float32, [None, None], "samples")
        lengths = placeholder(tf.int32, [None], "lengths")
        found = task.Transcribe(task.theta, samples, lengths)
        fetches = {"text": found.text, "log_prob": found.log_probs}
    with tf.name_scope("default"):
        wav = placeholder(tf.string, [], "wav")
        channels, its_rate = tf.audio.decode_wav(wav)
        message = f"This model takes audio at {rate} Hz. Resample it. Its rate is:"
        with tf.control_dependencies([tf.Assert(tf.equal(its_rate, rate), [message, its_rate])]):
            mono = tf.reduce_mean(channels, 1)
        one = task.Transcribe(task.theta, mono[None], tf.shape(mono))
    return {
        "samples": (fetches, {"samples": samples, "lengths": lengths}),
        "default": ({"text": one.text[0], "log_prob": one.log_probs[0]}, {"wav": wav}),
    }


def Example(rate: int, subgraph: str, size: int) -> dict[str, Any]:
    """Feeds of `size` made-up recordings: rising tones in noise."""
    random = np.random.default_rng(size)
    times = [np.arange(rate * (row + 2) // 8) / rate for row in range(size)]
    rows = [0.2 * np.sin(5000 * t * t) + random.normal(0, 0.02, len(t)) for t in times]
    if subgraph == "samples":
        return dict(zip(("samples", "lengths"), audio.Stack(rows), strict=True))
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((rows[-1] * audio.FULL_SCALE).astype(np.int16).tobytes())
    return {"wav": np.array(file.getvalue(), object)}


class AudioHandler(PredictHandler):
    """Gives each recording's `text`. One that is longer than training's may be is cut at pauses."""

    suffixes = audio.SUFFIXES

    def __init__(self, rate: int, max_seconds: float) -> None:
        self._rate, self._longest = rate, round(max_seconds * rate)

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        yield str(path), audio.Read(path, self._rate)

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
        found = iter(self._Transcribe([piece for pieces in recordings for piece in pieces], run))
        for pieces in recordings:
            texts, log_probs = zip(*(next(found) for _ in pieces), strict=True)
            yield {"text": transcripts.Normalize(" ".join(texts)), "log_prob": sum(log_probs)}

    def _Transcribe(self, pieces: list[np.ndarray], run: RunSubgraph) -> list[tuple[str, float]]:
        waiting = sorted(range(len(pieces)), key=lambda index: -len(pieces[index]))
        found = {}
        while waiting:
            size = max(_BATCH_SECONDS * self._rate // len(pieces[waiting[0]]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            samples, lengths = audio.Stack([pieces[index] for index in batch])
            fetches = run("samples", samples=samples, lengths=lengths)
            for row, index in enumerate(batch):
                found[index] = fetches["text"][row].decode(), float(fetches["log_prob"][row])
        return [found[index] for index in range(len(pieces))]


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
