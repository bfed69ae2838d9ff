"""Splits CSV and its relatives into cells, and finds the header and the separator."""

from __future__ import annotations

import _csv
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from lingo.core.data.readers import columns, text
from lingo.errors import DataError

MAX_LINES_ABOVE_HEADER = 100
_SEPARATORS = ",\t;|"
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)

Lines = Callable[[], Iterator[str]]
"""Starts a pass over a file."""


@dataclasses.dataclass(frozen=True)
class Header:
    """A table's row of names, and what it shows of the rows below it."""

    line: int
    names: list[str]
    separator: str
    is_quoted: bool


def FindHeader(lines: Iterable[str], wanted: Sequence[columns.Column]) -> Header:
    """The first line that names all the wanted columns, or else the one that comes nearest."""
    separators, headers = _SEPARATORS, []
    for number, line in enumerate(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1), 1):
        if declared := _DECLARATION.fullmatch(line.strip(" ")):
            separators = declared[1] if declared[1] not in '"\r' else separators
        elif line.strip(f'{separators} "'):
            readings = [Header(number, _Cells(line, s), s, '"' in line) for s in separators]
            best = min(
                readings, key=lambda h: (len(columns.Missing(wanted, h.names)), -len(h.names))
            )
            if not columns.Missing(wanted, best.names):
                return best
            headers.append(dataclasses.replace(best, names=best.names[:1000]))
    nothing = Header(1, [], separators[0], False)
    return min(headers, key=lambda h: len(columns.Missing(wanted, h.names)), default=nothing)


def Records(path: Path, lines: Lines, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header, with the line on which the row starts."""
    # Spreadsheets quote the cells of a TSV file. Corpora do not, and their text has quotes in it.
    if header.separator == "\t" and not header.is_quoted and not _IsWellQuoted(path, lines, header):
        below = itertools.islice(enumerate(lines(), 1), header.line, None)
        return ((number, line.split("\t")) for number, line in below)
    return _QuotedRecords(path, lines, header)


class _AmbiguousQuoteError(DataError):
    """A quoted cell holds what looks like further rows."""


def _IsWellQuoted(path: Path, lines: Lines, header: Header) -> bool:
    try:
        for _ in _QuotedRecords(path, lines, header):
            pass
    except _AmbiguousQuoteError:
        raise
    except DataError:
        return False  # If the cause was not a quote, the next pass meets it again.
    return True


def _QuotedRecords(path: Path, lines: Lines, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line number and the cells of each record, obeying quotes strictly."""
    below = itertools.islice(lines(), header.line, None)
    reader = _Reader((f"{line}\n" for line in below), header.separator, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            end = header.line + reader.line_num
            if end > number and any(_HoldsRows(cell, header) for cell in cells):
                raise _AmbiguousQuoteError(
                    f"{path}, line {number}: a quote opens here and closes on line {end}, so this "
                    'is one row or several. Write a quote within a quoted cell as "".'
                )
            yield number, cells
            number = end + 1
    except csv.Error as error:
        if "new-line" in str(error):
            cause = (
                "a carriage return stands within a row. Save the file with one kind of line end."
            )
        else:
            cause = (
                "a quote is never closed, or text follows it. Put the whole cell in quotes, and "
                'write a quote within it as "".'
            )
        raise DataError(f"{path}, line {number}: {cause}") from None


def _HoldsRows(cell: str, header: Header) -> bool:
    """Whether a quoted cell of a TSV file seems to hold rows, because its lines have tabs.

    The first line has none if the quote opens in the last column, and the last line has none if
    the quote closes in the first.
    """
    has_tab = ["\t" in line.lstrip("\t") for line in cell.split("\n")]
    if header.separator != "\t" or len(has_tab) < 2:
        return False
    return all(has_tab[1:]) or all(has_tab[:-1])


def _Cells(line: str, separator: str) -> list[str]:
    return next(_Reader([line[:100_000].replace("\r", " ")], separator, strict=False))


def _Reader(lines: Iterable[str], separator: str, *, strict: bool) -> _csv.Reader:
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE_CHARS))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
