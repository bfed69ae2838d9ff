"""Finds when each word is said, from the decoder's attention, and groups words into subtitles.

Whisper can also write times as tokens. But asking for those changes its text, and tuning on
transcripts without times makes it forget them.
"""

from __future__ import annotations

import codecs
import html
import itertools
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lingo.tasks.asr import transcripts
from lingo.tasks.asr.pretrained.features import POSITIONS_PER_SECOND, RATE

_SMOOTHING = 7  # In positions.
_SHORTEST_PAUSE = 15  # Likewise. Words have gaps within them that are nearly as long.
# A sound is less than `_RANGE` decibels below the window's loudest, and `_CONTRAST` decibels above
# its quietest.
_RANGE, _CONTRAST = 35, 6


_LINE_CHARS = 42
"""A subtitle has about two lines of this length at most."""
_LONGEST_SECONDS = 7.0

_LONG_PAUSE = 1.0  # In seconds. It always ends a subtitle.
_SHORTEST_SECONDS = 0.2  # Words that were placed in less time than this join their neighbours.
_SENTENCE_ENDS = tuple(".?!…\u3002\uff1f\uff01\u061f\u0964")
_CLAUSE_ENDS = tuple(",;:\u3001\uff0c\u060c")
_LONGEST_TITLE = len("Prof.")


class Word(NamedTuple):
    """A word with its punctuation and any space before it, and its times in seconds."""

    start: float
    end: float
    text: str


def Words(
    spellings: Sequence[bytes], alignment: np.ndarray, samples: np.ndarray, offset: float
) -> list[Word]:
    """The words of one window. In a script without spaces, each token is one.

    Args:
        spellings: The bytes of each token.
        alignment: `[tokens + 1, positions]` or larger, as `Transcriber.Alignment` gives it.
        samples: The window's audio.
        offset: The time at which that starts.
    """
    is_sound = _FindSound(samples)
    scores = alignment[: len(spellings) + 1, : len(is_sound)]
    padded = np.pad(scores, [[0, 0], [_SMOOTHING // 2] * 2], "edge")
    bounds = Boundaries(np.median(sliding_window_view(padded, _SMOOTHING, 1), 2))
    words = []
    for first, last, text in _GroupTokens(spellings):
        span = _Trim(bounds[first], bounds[last + 1], is_sound)
        start, end = (offset + min(x / POSITIONS_PER_SECOND, len(samples) / RATE) for x in span)
        words.append(Word(start, end, text))
    return words


def Boundaries(scores: np.ndarray) -> list[int]:
    """Divides the columns among the rows in order, for the greatest sum (dynamic time warping).

    >>> Boundaries(np.array([[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]))
    [0, 2, 3, 4]

    Returns:
        The first column of each row, and then the number of columns.
    """
    sums = np.pad(np.cumsum(scores, 1, dtype=np.float64), [[0, 0], [1, 0]])
    # best[n] is the greatest total of the rows so far, if they end at column n.
    best, scores_of_starts = sums[0], []
    for row in sums[1:]:
        scores_of_starts.append(best - row)
        best = row + np.maximum.accumulate(best - row)
    bounds = [scores.shape[1]]
    for start_scores in reversed(scores_of_starts):
        bounds.append(int(start_scores[: bounds[-1] + 1].argmax()))
    return [0, *reversed(bounds)]


def _GroupTokens(spellings: Sequence[bytes]) -> Iterator[tuple[int, int, str]]:
    """Each word's first token, its last one that is spoken, and its text."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    first, last, pending, word = 0, 0, 0, ""
    for number, spelling in enumerate(spellings):
        text = decoder.decode(spelling, final=number + 1 == len(spellings))
        if not text:  # The token holds only the start of a character.
            continue
        is_spoken = any(map(str.isalnum, text)) or unicodedata.category(text[0])[0] == "M"
        is_unspaced = text[0].isalpha() and len(transcripts.Words(word[-1:] + text[0])) > 1
        if any(map(str.isalnum, word)) and (text[0].isspace() or is_unspaced):
            yield first, last, word
            first, last, word = pending, number, ""
        last, pending, word = number if is_spoken else last, number + 1, word + text
    if word.strip():
        yield first, last, word


def _FindSound(samples: np.ndarray) -> np.ndarray:
    """Whether each of a window's positions is louder than its pauses."""
    step = RATE // POSITIONS_PER_SECOND
    frames = np.pad(samples, (0, -len(samples) % step), "edge").reshape(-1, step)
    levels = 10 * np.log10(frames.var(1, dtype=np.float64) + 1e-12)
    quiet, loud = np.percentile(levels, [5, 99])
    return np.asarray(levels > max(loud - _RANGE, min(quiet + _CONTRAST, loud - _CONTRAST)))


def _Trim(start: int, end: int, is_sound: np.ndarray) -> tuple[int, int]:
    """Returns the longest run of sound in a word's span, which also takes in pauses."""
    sounds = start + np.flatnonzero(is_sound[start:end])
    if not len(sounds):
        return start, min(end, start + _SHORTEST_PAUSE)
    cuts = [0, *(1 + np.flatnonzero(np.diff(sounds) > _SHORTEST_PAUSE)), len(sounds)]
    first, beyond = max(itertools.pairwise(cuts), key=lambda run: run[1] - run[0])
    return int(sounds[first]), int(sounds[beyond - 1]) + 1


class _Cue(NamedTuple):
    """One subtitle. Its times are in seconds."""

    start: float
    end: float
    text: str


def Cues(words: Sequence[Word]) -> Iterator[_Cue]:
    """Breaks after each sentence and at long pauses, and then wherever a subtitle is too long."""
    start, end = words[0].start, words[-1].end
    text = transcripts.Normalize("".join(word.text for word in words))
    is_too_long = len(text) > 2 * _LINE_CHARS or end - start > _LONGEST_SECONDS
    break_scores = {}
    for index, (before, after) in enumerate(itertools.pairwise(words), 1):
        pause, shorter = after.start - before.end, min(before.end - start, end - after.start)
        is_break = pause >= _LONG_PAUSE or _EndsSentence(before.text)
        if is_too_long or (is_break and shorter >= _SHORTEST_SECONDS):
            balance = min(index, len(words) - index) / len(words)
            ends_clause = before.text.endswith(_CLAUSE_ENDS)
            break_scores[index] = 2 * is_break + 0.5 * ends_clause + min(pause, 1.0) + 2 * balance
    if break_scores:
        index = max(break_scores, key=break_scores.__getitem__)
        yield from Cues(words[:index])
        yield from Cues(words[index:])
    else:
        yield _Cue(round(start, 2), round(end, 2), text)


def _EndsSentence(word: str) -> bool:
    word = word.strip().rstrip("\"'\u201d\u2019)")
    is_title = word.endswith(".") and word[0].isupper() and len(word) <= _LONGEST_TITLE
    return word.endswith(_SENTENCE_ENDS) and not is_title


def WriteSrt(cues: Sequence[_Cue], path: Path) -> None:
    blocks = (f"{n}\n{_Times(cue, ',')}\n{_Lines(cue)}\n\n" for n, cue in enumerate(cues, 1))
    path.write_text("".join(blocks), "utf-8")


def WriteVtt(cues: Sequence[_Cue], path: Path) -> None:
    blocks = (f"{_Times(cue, '.')}\n{html.escape(_Lines(cue), quote=False)}\n\n" for cue in cues)
    path.write_text("WEBVTT\n\n" + "".join(blocks), "utf-8")


def _Times(cue: _Cue, decimal_mark: str) -> str:
    def Clock(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        clock = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
        return f"{clock}{decimal_mark}{thousandths:03}"

    # Both formats need a subtitle to end after it starts.
    return f"{Clock(cue.start)} --> {Clock(max(cue.end, cue.start + 0.001))}"


def _Lines(cue: _Cue) -> str:
    """The text in one line, or in two of like length."""
    if len(cue.text) <= _LINE_CHARS:
        return cue.text
    first = textwrap.wrap(cue.text, len(cue.text) // 2 + 4, break_on_hyphens=False)[0]
    return f"{first}\n{cue.text[len(first) :].strip()}"
