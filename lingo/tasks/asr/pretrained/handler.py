"""Transcribes recordings of any length for `--mode=predict`, with times and subtitles."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lingo.core import progress_bar
from lingo.core.model.predict_handler import OutputFile, RunSubgraph
from lingo.tasks.asr import audio, transcripts
from lingo.tasks.asr.handler import AudioHandler, CutAtPauses
from lingo.tasks.asr.pretrained import timing
from lingo.tasks.asr.pretrained.features import RATE
from lingo.tasks.asr.pretrained.tokenizer import WhisperTokenizer

READ_SECONDS = 600
"""A longer recording is read in blocks of this length, so memory does not grow with it."""
PART_SECONDS = 120
"""The most of one recording that is transcribed at once."""


class _LongRecording(NamedTuple):
    path: Path
    seconds: float


class _Window(NamedTuple):
    """The transcript of one window, its `size` in samples, and whether its language `is_sure`."""

    words: list[timing.Word]
    language: int
    is_sure: bool
    size: int
    log_prob: float
    truncated: bool


class TimedTranscripts(AudioHandler):
    """Gives each recording's `text` and `languages`, and its `pieces`, which are its subtitles.

    Args:
        tokens: The model's tokenizer.
        language: Its place among the tokenizer's languages, or `DETECT`.
        batch_size: How many recordings to transcribe at once.
        max_seconds: How much of one fits in memory, if that is less than `PART_SECONDS`.
    """

    output_files = "optional"

    def __init__(
        self, tokens: WhisperTokenizer, language: int, batch_size: int, max_seconds: float
    ) -> None:
        super().__init__(RATE, min(max_seconds, PART_SECONDS))
        self._tokens, self._language = tokens, language
        self.batch_size, self.batch_length = batch_size, 2 * self._longest

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        if (seconds := audio.Seconds(path)) > READ_SECONDS:
            return [(str(path), _LongRecording(path, seconds))]
        return super().Read(path)

    def Length(self, example: Any) -> int:
        is_long = isinstance(example, _LongRecording)
        return round(example.seconds * RATE) if is_long else len(example)

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        if max(map(self.Length, examples)) <= self._longest:
            found = self._Windows(examples, run, self._language)
        else:
            found = [self._WindowsOfLong(example, run) for example in examples]
        return map(self._Line, found)

    def _WindowsOfLong(self, example: Any, run: RunSubgraph) -> list[_Window]:
        """Transcribes part after part, and again those that were unsure of a minority language."""
        minutes = self.Length(example) / (60 * RATE)
        activity = f"Transcribing the parts of {minutes:,.0f} minutes of audio"
        found: dict[int, list[_Window]] = {}
        for start, part in progress_bar.Track(_Parts(example, self._longest), activity):
            (found[start],) = self._Windows([part], run, self._language, start)
        languages = _Languages(window for windows in found.values() for window in windows)
        if len(languages) > 1:
            activity = "Transcribing some parts again, in the language of the rest"
            for start, part in progress_bar.Track(_Parts(example, self._longest), activity):
                if any(x.language != languages[0] and not x.is_sure for x in found[start]):
                    (found[start],) = self._Windows([part], run, languages[0], start)
        return [window for windows in found.values() for window in windows]

    def _Windows(
        self, recordings: Sequence[np.ndarray], run: RunSubgraph, language: int, offset: int = 0
    ) -> list[list[_Window]]:
        """The windows of each recording. Their times count from `offset` samples before it."""
        samples, lengths = audio.Stack(recordings)
        found = run(
            "aligned", samples=samples, lengths=lengths, languages=[language] * len(lengths)
        )
        windows: list[list[_Window]] = [[] for _ in recordings]
        for number, row in enumerate(found["rows"]):
            window = {name: values[number] for name, values in found.items()}
            words = timing.Words(
                [self._tokens.spellings[token] for token in window["ids"][: window["lengths"]]],
                window["alignment"],
                recordings[row][window["starts"] : window["ends"]],
                (offset + int(window["starts"])) / RATE,
            )
            if words:
                language, size = int(window["languages"]), int(window["ends"] - window["starts"])
                log_prob, truncated = float(window["log_probs"]), not window["ended"]
                is_sure = bool(window["is_sure"])
                windows[row].append(_Window(words, language, is_sure, size, log_prob, truncated))
        return windows

    def _Line(self, windows: Sequence[_Window]) -> dict[str, Any]:
        """Returns what `predict` gives for one recording: its text, languages and subtitles."""
        cues = [cue for window in windows for cue in timing.Cues(window.words)]
        texts = ("".join(word.text for word in window.words) for window in windows)
        codes = [list(self._tokens.languages)[language] for language in _Languages(windows)]
        line = {
            "text": transcripts.Normalize(" ".join(texts)),
            "language": codes[0] if codes else "",
            "languages": codes,
            "log_prob": sum(window.log_prob for window in windows),
            "pieces": [cue._asdict() for cue in cues],
            "output": OutputFile(".srt", functools.partial(timing.WriteSrt, cues)),
            "vtt": OutputFile(".vtt", functools.partial(timing.WriteVtt, cues)),
        }
        return line | ({"truncated": True} if any(x.truncated for x in windows) else {})


def _Languages(windows: Iterable[_Window]) -> list[int]:
    """The windows' languages, from the most spoken to the least."""
    sizes: collections.Counter[int] = collections.Counter()
    for window in windows:
        sizes[window.language] += window.size
    return [language for language, _ in sizes.most_common()]


def _Parts(example: np.ndarray | _LongRecording, longest: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the start and samples of parts of at most `longest`, which are cut at pauses."""
    start, rest = 0, np.zeros(0, np.float32)
    for block in _Blocks(example) if isinstance(example, _LongRecording) else [example]:
        *parts, rest = CutAtPauses(np.concatenate([rest, block]), longest, RATE // 2)
        for part in parts:
            yield start, part
            start += len(part)
    yield start, rest


def _Blocks(recording: _LongRecording) -> Iterator[np.ndarray]:
    # The last block runs to the end, and takes along a remainder of less than a second.
    starts = range(0, int(recording.seconds), READ_SECONDS)
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        yield audio.Resample(*audio.Decode(recording.path, audio.Segment(start, end)), RATE)
