"""The one reader of text: a file's lines, streamed, whatever its line ends."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from lingo.core import text_files
from lingo.core.data.readers.problems import Problems
from lingo.errors import DataError

_T = TypeVar("_T")

MAX_LINE_CHARS = 1 << 24
"""Five times the length of War and Peace, so that a whole document fits on a line."""
_TEXT_NAME = re.compile(r".*\.(txt|text|md|tokens|raw)", re.IGNORECASE)


def HoldsText(path: Path, encoding: str | None) -> bool:
    """Whether a file is text. One named like text counts, so that its faults are reported."""
    if _TEXT_NAME.fullmatch(text_files.PlainName(path.name)):
        return True
    try:
        return path.is_file() and bool(next(text_files.Pieces(path, encoding), ""))
    except text_files.EncodingError:
        with path.open("rb") as file:
            head = file.read(4096)
        # Text in another encoding has no control bytes, unless that is UTF-16.
        is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return is_wide or not re.search(rb"[\x00-\x08]", head)
    except DataError:
        return False


def ReadLines(
    path: Path | str, *, encoding: str | None = None, max_chars: int = MAX_LINE_CHARS
) -> Iterator[str]:
    """Every line of a file without its line end, blank ones too: the nth is the file's line n.

    Args:
        path: A text file, gzipped or not.
        encoding: What `--encoding` names. None means UTF-8.
        max_chars: A longer line is refused before the rest of it is read.

    Raises:
        DataError: Names the file, and the line if one is at fault.
    """
    count, unfinished = 0, ""
    for piece in text_files.Pieces(Path(path), encoding):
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


def ReadExamples(
    path: Path,
    parse: Callable[[str, str], _T],
    noun: str,
    *,
    encoding: str | None = None,
    keep_blank: bool = False,
) -> Iterator[tuple[str, _T]]:
    """`("<path>:<number>", parse(line, where))` for each line, as a `PredictHandler` reads.

    The lines that `parse` refuses with a DataError are named together, after all the others.
    """
    problems, has_text = Problems(), False
    for number, line in enumerate(ReadLines(path, encoding=encoding), 1):
        has_text |= bool(line.strip())
        if keep_blank or line.strip():
            try:
                yield f"{path}:{number}", parse(line, f"{path}, line {number}")
            except DataError as error:
                problems.Add(error)
    if not has_text:
        problems.Add(f"{path} is empty. Give it one {noun} a line.")
    problems.Raise()
