"""The one reader of text: a file's lines, streamed, whatever its encoding and line ends."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from lingo.core import text_files
from lingo.errors import DataError

__all__ = ["MAX_LINE_CHARS", "ReadLines"]

MAX_LINE_CHARS = 1 << 24
"""Five times the length of War and Peace, so that a whole document fits on a line."""


def ReadLines(
    path: Path, *, encoding: str | None = None, max_chars: int = MAX_LINE_CHARS
) -> Iterator[str]:
    """Every line of a file without its line end, blank ones too: the nth is the file's line n.

    Args:
        path: UTF-8, UTF-16 or UTF-32 text, gzipped or not.
        encoding: Another encoding, if the file is known to have it.
        max_chars: A longer line is refused before the rest of it is read.

    Raises:
        DataError: Names the file, and the line if one is at fault.
    """
    count, unfinished = 0, ""
    for piece in text_files.Pieces(path, encoding):
        first, *lines = piece.split("\n")
        lines.insert(0, unfinished + first)
        if max(map(len, lines)) > max_chars:
            number = count + next(i for i, line in enumerate(lines, 1) if len(line) > max_chars)
            raise DataError(
                f"{path}, line {number}: over the limit of {max_chars:,} characters a line. "
                "Break it into lines."
            )
        unfinished = lines.pop()
        count += len(lines)
        yield from lines
    if unfinished:
        yield unfinished
