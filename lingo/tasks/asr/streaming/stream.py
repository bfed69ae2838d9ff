"""The client's side of a stream: it checks and resamples the audio, and keeps the text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lingo.core.model.predict_handler import RunSubgraph
from lingo.errors import DataError, UserError
from lingo.tasks.asr import audio, handler

__all__ = ["SpeechStream"]

_MAX_SECONDS_AT_ONCE = 10  # Longer audio goes to the model in parts, which bounds the memory.


class StreamSpec(NamedTuple):
    """What a client must know of a streaming model."""

    sample_rate: int
    lowest_rate: int
    state_size: int


class SpeechStream:
    """One recording, transcribed as it arrives. A task's `OpenStream` makes it."""

    def __init__(self, run: RunSubgraph, spec: StreamSpec, sample_rate: int) -> None:
        if sample_rate not in audio.RATES:
            raise UserError(f"sample_rate is in hertz, and cannot be {sample_rate!r}.")
        handler.CheckRate("The stream", sample_rate, spec.lowest_rate)
        self._run, self._spec, self._is_finished = run, spec, False
        self._resampler = audio.Resampler(int(sample_rate), spec.sample_rate)
        self._state, self._text = np.zeros(spec.state_size, np.float32), ""

    def Feed(self, samples: Any) -> str:
        """Takes any number of further samples, and returns all the text so far.

        Args:
            samples: One channel, as floats from -1 to 1, or as int16 or int32.

        Raises:
            DataError: If they are anything else. The stream is then as it was before.
        """
        if self._is_finished:
            raise UserError("This stream has finished. Open another for the next recording.")
        self._Send(self._resampler.Feed(self._AsFloats(samples)), is_last=False)
        return self._text.rstrip()

    def Finish(self) -> str:
        """Ends the recording, and returns its text with the words that were still to come."""
        if not self._is_finished:
            self._Send(self._resampler.Finish(), is_last=True)
            self._is_finished = True
        return self._text.rstrip()

    def _AsFloats(self, samples: Any) -> np.ndarray:
        if isinstance(samples, (bytes, bytearray)):
            raise DataError('A chunk is an array. For 16-bit bytes, use np.frombuffer(x, "<i2").')
        array = np.asarray(samples)
        if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
            raise DataError(
                f"A chunk has the shape {list(array.shape)}, but must be one channel, [samples]. "
                "Choose a channel, or take their mean."
            )
        if array.dtype.kind == "i" and array.itemsize in (2, 4):
            array = array / -float(np.iinfo(array.dtype).min)
        if array.dtype.kind != "f":
            raise DataError(f"A chunk is {array.dtype}, but must be floats, int16 or int32.")
        if not (peak := float(np.abs(array).max(initial=0))) <= audio.LOUDEST_FLOAT:
            raise DataError(f"A chunk has the sample {peak:g}, but floats must be from -1 to 1.")
        return array.astype(np.float32).ravel()

    def _Send(self, samples: np.ndarray, is_last: bool) -> None:
        """Runs the model on the samples, part by part, and updates the state and the text."""
        rate = self._spec.sample_rate
        size = _MAX_SECONDS_AT_ONCE * rate
        count = max(math.ceil(len(samples) / size), int(is_last))
        for number in range(count):
            fetches = self._run(
                "step",
                samples=samples[number * size : (number + 1) * size],
                sample_rate=np.int32(rate),
                is_last=is_last and number == count - 1,
                state=self._state,
            )
            self._state = fetches["next_state"]
            self._text += b"".join(fetches["texts"]).decode()


class StreamHandler(handler.AudioHandler):
    """Gives each recording's `text` for `--mode=predict`, by streaming it."""

    batch_size = 1

    def __init__(self, spec: StreamSpec, checks_speed: bool) -> None:
        super().__init__(
            spec.sample_rate, audio.MAX_SECONDS, spec.lowest_rate, checks_speed=checks_speed
        )
        self._spec = spec

    def _Lines(
        self, examples: Sequence[np.ndarray], run: RunSubgraph
    ) -> Iterator[Mapping[str, Any]]:
        for samples in examples:
            stream = SpeechStream(run, self._spec, self._spec.sample_rate)
            stream.Feed(samples)
            yield {"text": stream.Finish()}
