"""Groups timed words into subtitles, and writes them as SubRip or WebVTT files."""

from __future__ import annotations

import html
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lingo.tasks.asr import transcripts
from lingo.tasks.asr.pretrained.timing import Word

LINE_CHARS = 42
"""A subtitle has about two lines of this length at most."""
LONGEST_SECONDS = 7.0

_LONG_PAUSE = 1.0  # In seconds. It always ends a subtitle.
_SHORTEST_SECONDS = 0.2  # Words that were placed in less time than this join their neighbours.
_SENTENCE_ENDS = tuple(".?!…\u3002\uff1f\uff01\u061f\u0964")
_CLAUSE_ENDS = tuple(",;:\u3001\uff0c\u060c")
_LONGEST_TITLE = len("Prof.")


class Cue(NamedTuple):
    """One subtitle. Its times are in seconds."""

    start: float
    end: float
    text: str


def Cues(words: Sequence[Word]) -> Iterator[Cue]:
    """Breaks after each sentence and at long pauses, and then wherever a subtitle is too long."""
    start, end = words[0].start, words[-1].end
    text = transcripts.Normalize("".join(word.text for word in words))
    is_too_long = len(text) > 2 * LINE_CHARS or end - start > LONGEST_SECONDS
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
        yield Cue(round(start, 2), round(end, 2), text)


def _EndsSentence(word: str) -> bool:
    word = word.strip().rstrip("\"'\u201d\u2019)")
    is_title = word.endswith(".") and word[0].isupper() and len(word) <= _LONGEST_TITLE
    return word.endswith(_SENTENCE_ENDS) and not is_title


def WriteSrt(cues: Sequence[Cue], path: Path) -> None:
    blocks = (f"{n}\n{_Times(cue, ',')}\n{_Lines(cue)}\n\n" for n, cue in enumerate(cues, 1))
    path.write_text("".join(blocks), "utf-8")


def WriteVtt(cues: Sequence[Cue], path: Path) -> None:
    blocks = (f"{_Times(cue, '.')}\n{html.escape(_Lines(cue), quote=False)}\n\n" for cue in cues)
    path.write_text("WEBVTT\n\n" + "".join(blocks), "utf-8")


def _Times(cue: Cue, decimal_mark: str) -> str:
    def Clock(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        clock = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
        return f"{clock}{decimal_mark}{thousandths:03}"

    # Both formats need a subtitle to end after it starts.
    return f"{Clock(cue.start)} --> {Clock(max(cue.end, cue.start + 0.001))}"


def _Lines(cue: Cue) -> str:
    """The text in one line, or in two of like length."""
    if len(cue.text) <= LINE_CHARS:
        return cue.text
    first = textwrap.wrap(cue.text, len(cue.text) // 2 + 4, break_on_hyphens=False)[0]
    return f"{first}\n{cue.text[len(first) :].strip()}"
