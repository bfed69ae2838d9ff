"""The one reader of tables: CSV, TSV or JSON Lines, as people and spreadsheets save them."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lingo.core import text_files
from lingo.core.data.readers import columns, delimited, text
from lingo.core.data.readers.columns import Column
from lingo.core.data.readers.problems import Problems
from lingo.errors import DataError

__all__ = ["Column", "IsTable", "ReadTable", "Row"]

_log = logging.getLogger(__name__)
_Records = Iterator[tuple[int, dict[str, str]]]


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """One row's cells by column name, as text without the spaces around it."""

    table: Path
    line: int
    cells: Mapping[str, str]
    """It lacks the optional columns that the table lacks."""

    @property
    def where(self) -> str:
        return f"{self.table}, line {self.line}"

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
    """Whether a file's name is that of a table."""
    return bool(re.search(r"\.(csv|tsv|jsonl|ndjson)(\.gz)?$", path.name, re.IGNORECASE))


def ReadTable(
    path: Path, wanted: Sequence[Column], problems: Problems | None = None
) -> Iterator[Row]:
    """Streams the rows of a table. Its content tells its format, and other columns are ignored.

    Args:
        path: The file, gzipped or not.
        wanted: The columns to read. The header is the first line that names them.
        problems: Takes the bad rows. Without it they are raised together, after the last row.

    Raises:
        DataError: The table as a whole cannot be read, or could be read in two ways.
    """
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is not a regular file, which a table must be.")
    lines = functools.partial(text.ReadLines, path, encoding=_LegacyEncoding(path))
    first = next((line for line in lines() if line.strip()), None)
    if first is None:
        raise DataError(f"{path} is empty.")
    if re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", first):
        raise DataError(f"{path} is one JSON document. Save it as JSON Lines: an object a line.")
    is_json = re.match(r'\s*\{\s*"', first) or path.name.lower().endswith((".jsonl", ".ndjson"))
    read = _JsonRecords if is_json else _DelimitedRecords
    faults = Problems() if problems is None else problems
    needed = [column.name for column in wanted if not column.may_be_blank]
    for line, cells in read(path, lines, wanted, faults):
        row = Row(path, line, cells)
        if blank := [name for name in needed if cells.get(name) == ""]:
            faults.Add(f"{row.where}: it has no {' and no '.join(blank)}.")
        else:
            yield row
    if problems is None:
        faults.Raise()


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
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _JsonRecords(
    path: Path, lines: delimited.Lines, wanted: Sequence[Column], problems: Problems
) -> _Records:
    # Numbers stay as they are written, and pairs show a key that is given twice.
    decoder = json.JSONDecoder(
        object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=lambda _: None
    )
    locate = functools.lru_cache(64)(functools.partial(columns.Locate, wanted, where=""))
    for number, line in enumerate(lines(), 1):
        if not line.strip():
            continue
        try:
            pairs = decoder.decode(line)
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
    return "" if value is None else str(value).strip()


def _LegacyEncoding(path: Path) -> str | None:
    """Windows-1252, as Excel saves plain "CSV", if the file reads as that and not as Unicode."""
    try:
        for _ in text_files.Pieces(path):
            pass
    except text_files.EncodingError:
        if text_files.Detect(path).has_mark or not (sample := _WesternSample(path)):
            raise
        _log.warning(
            "%s is not UTF-8, so it is read as Windows-1252, which gives %r. If that is wrong, "
            "save it as UTF-8.",
            path,
            sample,
        )
        return "cp1252"
    return None


# Other scripts come out as long runs of accented letters, and UTF-8 as a lead and a trail byte.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]"
)


def _WesternSample(path: Path) -> str | None:
    """A word with an accent, if the whole file looks like Western European text."""
    sample = None
    for line in text.ReadLines(path, encoding="latin-1"):
        if not line.isascii():
            data = line.encode("latin-1")
            if _NOT_WESTERN.search(data):
                return None
            sample = sample or re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", data.decode("cp1252"))[0]
    return sample
