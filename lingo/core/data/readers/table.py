"""The one reader of tables: CSV, TSV, JSON Lines or a workbook, as people save them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from lingo.core.data.readers import columns, delimited, text, workbook
from lingo.core.data.readers.columns import Column
from lingo.core.data.readers.problems import Problems
from lingo.errors import DataError

__all__ = ["Column", "HasColumns", "IsTable", "ReadHeaderless", "ReadTable", "Row"]

_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Numbers stay as they are written, and pairs show a key that is given twice.
_JSON_DECODER = json.JSONDecoder(
    object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=lambda _: None
)

_Records = Iterator[tuple[int, dict[str, str]]]


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """One row's cells by column name, as text without the spaces around it."""

    table: Path
    line: int
    """The line on which it starts, or in a workbook its row number."""
    cells: Mapping[str, str]
    """It lacks the optional columns that the table lacks."""

    @property
    def where(self) -> str:
        unit = "row" if workbook.IsWorkbook(self.table) else "line"
        return f"{self.table}, {unit} {self.line}"

    def File(self, column: str) -> Path:
        """The file that a cell names, relative to the table. Raises DataError if there is none."""
        cell = self.cells[column]
        # Windows writes backslashes, and macOS stores accents apart from their letters.
        spellings = [cell, cell.replace("\\", "/")]
        spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
        for spelling in dict.fromkeys(spellings):
            if os.path.isfile(path := self.table.parent / spelling):  # noqa: PTH113  Never raises.
                return path
        raise DataError(
            f"{self.where}: there is no file {cell[:300]!r}. Paths start from the table's folder."
        )


def IsTable(path: Path) -> bool:
    """Whether a file's name is that of a table, even of a kind that `ReadTable` refuses."""
    if workbook.IsWorkbook(path):
        return not path.name.startswith("~$")  # Excel keeps such a file beside an open workbook.
    return bool(re.search(r"\.(csv|tsv|jsonl|ndjson)(\.gz)?$", path.name, re.IGNORECASE))


def ReadTable(
    path: Path,
    wanted: Sequence[Column],
    problems: Problems | None = None,
    *,
    encoding: str | None = None,
) -> Iterator[Row]:
    """Streams the rows of a table. Columns that are not wanted are ignored.

    Args:
        path: A workbook, or a text file whose content tells its format, gzipped or not.
        wanted: The columns to read. The header is the first line that names them.
        problems: Takes the bad rows. Without it they are raised together, after the last row.
        encoding: What `--encoding` names. None means UTF-8. A workbook needs none.

    Raises:
        DataError: The table as a whole cannot be read, or could be read in two ways.
    """
    faults = Problems() if problems is None else problems
    lines = _Lines(path, encoding)
    if workbook.IsWorkbook(path):
        records = workbook.Read(path, wanted, faults)
    elif _IsJsonLines(path, _CheckedFirstLine(path, lines)):
        records = _JsonRecords(path, lines(), wanted, faults)
    else:
        records = _DelimitedRecords(path, lines, wanted, faults)
    needed = [column.name for column in wanted if not column.may_be_blank]
    yield from _CompleteRows(path, records, needed, faults)
    if problems is None:
        faults.Raise()


def HasColumns(path: Path, wanted: Sequence[Column], *, encoding: str | None = None) -> bool:
    """Whether a file has a header that names all the wanted columns that are not optional.

    Only its start is read. In JSON Lines, the keys of an object stand for the header.

    Raises:
        DataError: The file cannot be read, or is not text in that encoding.
    """
    lines = _Lines(path, encoding)
    if workbook.IsWorkbook(path):
        return workbook.HasColumns(path, wanted)
    if _IsJsonLines(path, _FirstLine(lines)):
        top = itertools.islice(lines(), delimited.MAX_LINES_ABOVE_HEADER)
        return any(_JsonRecords(path, top, wanted, Problems()))
    return not columns.Missing(wanted, delimited.FindHeader(lines(), wanted).names)


def ReadHeaderless(
    path: Path, names: Sequence[str], problems: Problems, *, encoding: str | None = None
) -> Iterator[Row]:
    """Streams a table without a header: lines with tabs between their cells, or a workbook.

    Args:
        path: The file.
        names: What to call the first cells of a row, none of which may be blank. Further cells
            are ignored, but a line may not have more than the first line has.
        problems: Takes the bad rows.
        encoding: What `--encoding` names. None means UTF-8.
    """
    lines = _Lines(path, encoding)
    if workbook.IsWorkbook(path):
        records = workbook.ReadHeaderless(path, names, problems)
    elif _IsJsonLines(path, _CheckedFirstLine(path, lines)):
        raise DataError(f"{path} is JSON Lines. Give each object the keys {' and '.join(names)}.")
    else:
        records = _TabbedRecords(path, lines, names, problems)
    yield from _CompleteRows(path, records, names, problems)


def _Lines(path: Path, encoding: str | None) -> delimited.Lines:
    if path.exists() and not path.is_file():  # A pipe could not be read twice.
        raise DataError(f"{path} is not a regular file, which a table must be.")
    return functools.partial(text.ReadLines, path, encoding=encoding)


def _FirstLine(lines: delimited.Lines) -> str:
    """The first line that is not blank, or "" if there is none."""
    return next((line for line in lines() if line.strip()), "")


def _IsJsonLines(path: Path, first_line: str) -> bool:
    is_named_so = path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    return is_named_so or bool(re.match(r'\s*\{\s*"', first_line))


def _CheckedFirstLine(path: Path, lines: delimited.Lines) -> str:
    """The first line that is not blank. Raises DataError if it shows that the file has no rows."""
    first = _FirstLine(lines)
    if not first:
        raise DataError(f"{path} is empty.")
    if re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", first):
        raise DataError(f"{path} is one JSON document. Save it as JSON Lines: an object a line.")
    return first


def _CompleteRows(
    path: Path, records: _Records, needed: Sequence[str], problems: Problems
) -> Iterator[Row]:
    """The rows in which no needed cell is blank. The others are problems."""
    for line, cells in records:
        row = Row(path, line, cells)
        if "" in cells.values() and (blank := [name for name in needed if cells.get(name) == ""]):
            problems.Add(f"{row.where}: it has no {' and no '.join(blank)}.")
        else:
            yield row


def _TabbedRecords(
    path: Path, lines: delimited.Lines, names: Sequence[str], problems: Problems
) -> _Records:
    no_header = delimited.Header(line=0, names=[], separator="\t", is_quoted=False)
    width = 0
    for line, record in delimited.Records(path, lines, no_header):
        cells = _Trimmed(record)
        if not cells:
            continue
        width = width or max(len(cells), len(names))
        if len(cells) < len(names):
            problems.Add(f"{path}, line {line}: it needs {', a tab and '.join(names)}.")
        elif len(cells) > width:
            problems.Add(f"{path}, line {line}: it has more tabs than the first line.")
        else:
            yield line, dict(zip(names, cells, strict=False))


def _DelimitedRecords(
    path: Path, lines: delimited.Lines, wanted: Sequence[Column], problems: Problems
) -> _Records:
    header = delimited.FindHeader(lines(), wanted)
    indices = columns.Locate(wanted, header.names, f"{path}, line {header.line}")
    names = _Trimmed(header.names)
    for line, record in delimited.Records(path, lines, header):
        cells = _Trimmed(record)
        if len(cells) > len(names):
            problems.Add(
                f"{path}, line {line}: it has {len(cells)} cells, but the header names "
                f"{len(names)}. Put a cell that holds {header.separator!r} in quotes."
            )
        elif cells and cells != names:  # Tables that were joined repeat their header.
            cells += [""] * (len(names) - len(cells))
            yield line, {name: cells[index] for name, index in indices.items()}


def _Trimmed(record: list[str]) -> list[str]:
    """Without spaces around the cells, or the empty cells that spreadsheets leave at the end."""
    cells = list(map(str.strip, record))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _JsonRecords(
    path: Path, lines: Iterable[str], wanted: Sequence[Column], problems: Problems
) -> _Records:
    locate = functools.lru_cache(64)(functools.partial(columns.Locate, wanted, where=""))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            pairs = _JSON_DECODER.decode(line)
            if not isinstance(pairs, tuple):
                raise DataError(": it is not a JSON object.")
            indices = locate(tuple(key for key, _ in pairs))
            yield number, {name: _JsonCell(*pairs[index]) for name, index in indices.items()}
        except DataError as error:
            problems.Add(f"{path}, line {number}{error}")
        except json.JSONDecodeError as error:
            problems.Add(f"{path}, line {number}: not JSON at column {error.colno}: {error.msg}.")
        except RecursionError:
            problems.Add(f"{path}, line {number}: it is nested too deeply.")


def _JsonCell(key: str, value: object) -> str:
    if isinstance(value, (list, tuple)):
        raise DataError(f": {key} must be text or a number, not a list or an object.")
    if isinstance(value, bool):
        return str(value).lower()
    cell = "" if value is None else str(value).strip()
    if not cell.isascii() and _LONE_SURROGATE.search(cell):
        raise DataError(f": {key} has an escape for half a character. The text was cut; mend it.")
    return cell
