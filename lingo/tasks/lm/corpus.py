"""Lists running text as passages, by which copies are found. It never holds a whole file."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lingo.core import text_files
from lingo.core.data.catalogue import Example, HoldOut, Listing, Origin, division
from lingo.core.data.catalogue.examples import Key, Normalized
from lingo.core.data.catalogue.listing import SPLIT
from lingo.core.data.readers import table
from lingo.errors import DataError

HOLD_OUT = HoldOut(most=1 << 20, beside_test=True, from_end=True)
"""A million characters give a steady score. The rest of a large corpus is for training."""
MIN_CHARS = 10

_SHORTEST, _LONGEST = 64, 1000  # Shorter lines recur in any text, so they do not show a copy.
_LINE_OR_PART = re.compile(
    rf".{{0,{_LONGEST}}}+\n"  # A line.
    rf"|.{{{_SHORTEST},{_LONGEST}}}?[.!?。](?= )"  # Or else some sentences,
    rf"|.{{1,{_LONGEST}}}(?= )|.{{1,{_LONGEST}}}"  # some words, or some characters.
)
_ABOUT_NAME = re.compile(r"(readme|licen[cs]e|copying|(sha\d*|md5)sums)(\.\w+)?", re.IGNORECASE)


def List(listing: Listing) -> Iterator[tuple[Origin, Example]]:
    """The passages of every text file, each named for its file."""
    encoding, present = listing.params.encoding, set(listing.files)

    @functools.cache
    def IsText(path: Path) -> bool:
        is_unpacked = path.suffix == ".gz" and path.with_suffix("") in present
        return not is_unpacked and listing.HoldsText(path)

    def IsCorpus(path: Path) -> bool:
        return not _ABOUT_NAME.fullmatch(path.name) and IsText(path)

    files = listing.Files(IsCorpus if any(map(IsCorpus, listing.files)) else IsText, joined=True)
    full = [
        (origin, path) for origin, path in files if any(map(str.strip, _Pieces(path, encoding)))
    ]
    filled = {origin.split for origin, _ in full}
    for origin, path in files:
        if not listing.is_format_1 and _HasSplitColumn(path, encoding):
            raise DataError(
                f"{path} is a table with a column split, but this model reads running text, and "
                "would train on every row. Save each set's text as train.txt, dev.txt or test.txt."
            )
        if origin.split not in filled:
            raise DataError(f"{path} is empty: it has no {origin.split} text. Add some.")
    cut = _CutInFormat1(listing, full) if listing.is_format_1 else -1
    for origin, path in full:
        name = listing.Name(path)
        for text in _Passages(_Lines(_Pieces(path, encoding))):
            parts = [text]
            if origin.split == "train":
                parts = [text[:cut], text[cut:]] if 0 < cut < len(text) else parts
                cut -= len(text)
            for part in parts:
                yield origin, Example(name, text=part)


def _HasSplitColumn(path: Path, encoding: str | None) -> bool:
    column = dataclasses.replace(SPLIT, optional=False)
    return table.IsTable(path) and table.HasColumns(path, [column], encoding=encoding)


def Content(passage: str) -> bytes:
    """What makes a passage a copy: its one long line if it has one, and else all of it."""
    last = passage[passage.rfind("\n", 0, -1) + 1 :]
    return Normalized(last if len(last) >= _SHORTEST else passage).encode()


def _Passages(lines: Iterable[str]) -> Iterator[str]:
    """A long line with the few short ones before it, or a run of short lines.

    The text itself decides where a run ends, so a copy is cut alike wherever it starts.
    """
    run = ""
    for line in lines:
        is_long = len(line) >= _SHORTEST
        if is_long and len(run) >= _SHORTEST:
            yield run
            run = ""
        run += line
        may_end = len(run) >= _SHORTEST and Key(line) % 2 == 0
        if is_long or may_end or len(run) >= _LONGEST:
            yield run
            run = ""
    if run:
        yield run


def _Lines(pieces: Iterable[str]) -> Iterator[str]:
    """Each line with its end. A very long one comes in parts, cut after a sentence or a word."""
    held = ""
    for piece in pieces:
        lines, held = _LINE_OR_PART.findall(held + piece), ""
        while lines and not lines[-1].endswith("\n") and len(held) <= _LONGEST + 1:
            held = lines.pop() + held  # Where it ends may depend on what comes next.
        yield from lines
    yield from _LINE_OR_PART.findall(held)


def _Pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """A file's text, with no empty lines at either end and with one last line feed."""
    feeds: int | None = None
    for piece in text_files.Pieces(path, encoding):
        if text := piece.rstrip("\n"):
            yield text.lstrip("\n") if feeds is None else "\n" * feeds + text
            feeds = len(piece) - len(text)
        elif feeds is not None:
            feeds += len(piece)
    yield "\n"


def _CutInFormat1(listing: Listing, files: list[tuple[Origin, Path]]) -> int:
    """Runs of format 1 held out from this character of the training text on, even in mid-word."""
    paths = [path for origin, path in files if origin.split == "train"]
    total = sum(len(piece) for path in paths for piece in _Pieces(path, listing.params.encoding))
    return division.CutOfText(total, listing.params.dev_share, HOLD_OUT)
