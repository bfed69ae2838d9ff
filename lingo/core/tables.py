"""Tables as aligned text, and as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

_FORMULA_START = re.compile(r"[\t\r]|\s*[=+@-]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def Table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> Iterator[str]:
    """Aligned lines. The first `left` columns are text, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        cells = zip(row, widths, strict=True)
        aligned = (c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in enumerate(cells))
        yield "  ".join(aligned).rstrip()


def Csv(rows: Iterable[Iterable[object]]) -> str:
    """The text of a CSV file, in which no cell is a formula or breaks its row.

    A cell that a spreadsheet would run as a formula gets an apostrophe in front, which marks it as
    text. The bytes of a file's name that are not UTF-8 are written as escapes.

    >>> print(Csv([["=SUM(A1)", -0.5, "a, b"]]), end="")
    '=SUM(A1),-0.5,"a, b"
    """
    lines = []
    for row in rows:
        line = io.StringIO()
        # Python quotes a carriage return only if the line's ending has one.
        csv.writer(line, lineterminator="\r\n").writerow(_AsText(str(cell)) for cell in row)
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines).encode("utf-8", "backslashreplace").decode()


def _AsText(cell: str) -> str:
    if _FORMULA_START.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
