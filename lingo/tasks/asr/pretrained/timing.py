"""Finds when each word is said, from the attention that the decoder paid to the audio.

Whisper can also write times as tokens. But asking for those changes its text, and tuning on
transcripts without times makes it forget them.
"""

from __future__ import annotations

import codecs
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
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
