"""Word and character error rates of a corpus, and its errors in alignment. No TensorFlow."""

from __future__ import annotations

import collections
import itertools
import unicodedata
from collections.abc import Iterable
from typing import Any

from lingo.core import extras
from lingo.tasks.asr import transcripts

_KINDS = ("substitutions", "insertions", "deletions")
FIGURES = (
    *("wer", "errors", "words", *_KINDS),
    *("cer", "char_errors", "chars", *(f"char_{kind}" for kind in _KINDS)),
)
"""The keys of `Scorer.Figures()`."""


class Scorer:
    """Adds up the edit distances of utterances. Case and punctuation count, and so do spaces.

    In a script that is written without spaces, each character counts as a word and spaces do not
    count, so that both rates are the character error rate.

    >>> scorer = Scorer()
    >>> scorer.Add("u1", "the cat sat down", "the hat sat")
    >>> scorer.Figures()["wer"]
    0.5
    >>> print(scorer.Alignments().strip())
    u1
    REF: the cat sat down
    HYP: the hat sat ****
             S       D
    """

    def __init__(self) -> None:
        self._jiwer = extras.Import("jiwer", "Scoring transcripts")
        self._counts: collections.Counter[str] = collections.Counter()
        self._wrong: list[tuple[str, str]] = []

    def Add(self, key: str, reference: str, hypothesis: str) -> None:
        """Scores one utterance. Either text may be empty."""
        spaced = [" ".join(transcripts.Words(text)) for text in (reference, hypothesis)]
        letters = [transcripts.Characters(text) for text in (reference, hypothesis)]
        words, chars = self._jiwer.process_words(*spaced), self._jiwer.process_characters(*letters)
        self._counts.update(words=len(spaced[0].split()), chars=len(letters[0]))
        for (prefix, found), kind in itertools.product((("", words), ("char_", chars)), _KINDS):
            self._counts[f"{prefix}{kind}"] += getattr(found, kind)
            self._counts[f"{prefix}errors"] += getattr(found, kind)
        if spaced[0] != spaced[1]:
            aligned = _Align(words.references[0], words.hypotheses[0], words.alignments[0])
            self._wrong.append((key, aligned))

    def Figures(self) -> dict[str, float]:
        """The counts, and the rates as fractions. With no reference word, a rate is the errors."""
        counts = self._counts
        return {name: counts[name] for name in FIGURES} | {
            "wer": counts["errors"] / max(counts["words"], 1),
            "cer": counts["char_errors"] / max(counts["chars"], 1),
        }

    def Alignments(self) -> str:
        """Each utterance that has errors, in order of id, with its words one above the other."""
        return "".join(f"{key}\n{aligned}\n\n" for key, aligned in sorted(self._wrong))


def _Align(reference: list[str], hypothesis: list[str], chunks: Iterable[Any]) -> str:
    """Returns three aligned lines: the reference, the hypothesis, and S, I or D at each error."""
    columns = [["REF:", "HYP:", "    "]]
    for chunk in chunks:
        said = reference[chunk.ref_start_idx : chunk.ref_end_idx]
        heard = hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx]
        mark = "" if chunk.type == "equal" else chunk.type[0].upper()
        for above, below in itertools.zip_longest(said, heard, fillvalue=""):
            gap = "*" * max(_Width(above), _Width(below))
            cells = (above or gap, below or gap, mark)
            columns.append([cell + " " * (len(gap) - _Width(cell)) for cell in cells])
    return "\n".join(" ".join(row).rstrip() for row in zip(*columns, strict=True))


def _Width(word: str) -> int:
    """The columns that it takes in a terminal, where a Chinese character takes two."""
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in word)
