"""The one reader of tables: CSV, TSV, JSON or a workbook, as people save them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from lingo.core import text_files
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
_START_OF_VALUE = re.compile(r"[^\s,\[\]]")
_TRANSLATION = "translation"

_T = TypeVar("_T")
_Pairs = Sequence[tuple[str, object]]
_Records = Iterator[tuple[int, dict[str, str]]]


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """One row's cells by column name, as text without the spaces around it by default."""

    table: Path
    line: int
    """The line on which it starts, or in a workbook its row number."""
    cells: Mapping[str, str]
    """The text of each cell, by column name. Optional columns that the table lacks are left out."""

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
    return text_files.PlainName(path.name).lower().endswith((".csv", ".tsv", ".jsonl", ".ndjson"))


def IsTextOrTable(path: Path) -> bool:
    """Whether a file's name is that of plain text, JSON or a table, compressed or not."""
    return IsTable(path) or text_files.PlainName(path.name).lower().endswith((".txt", ".json"))


def HoldsRows(path: Path, *, encoding: str | None = None) -> bool:
    """Whether a file is a table or JSON, by its name or its start, and so is not running text."""
    if IsTable(path) or text_files.PlainName(path.name).lower().endswith(".json"):
        return True
    return path.is_file() and bool(re.match(r'\s*(\[\s*)?\{\s*"', _Start(path, encoding)))


def ReadTable(
    path: Path | str,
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
    path = Path(path)
    faults = Problems() if problems is None else problems
    lines = _Lines(path, encoding)
    if workbook.IsWorkbook(path):
        records = workbook.Read(path, wanted, faults)
    elif objects := _JsonObjects(path, encoding):
        records = _JsonRecords(path, objects, wanted, faults)
    else:
        records = _DelimitedRecords(path, lines, wanted, faults)
    needed = [column.name for column in wanted if not column.may_be_blank]
    yield from _CompleteRows(path, records, needed, faults)
    if problems is None:
        faults.Raise()


def HasColumns(path: Path, wanted: Sequence[Column], *, encoding: str | None = None) -> bool:
    """Whether a file has a header that names all the wanted columns that are not optional.

    Only its start is read. In JSON, the keys of an object stand for the header.

    Raises:
        DataError: The file cannot be read, or is not text in that encoding.
    """
    lines = _Lines(path, encoding)
    if workbook.IsWorkbook(path):
        return workbook.HasColumns(path, wanted)
    if _Start(path, encoding) and (objects := _JsonObjects(path, encoding)):
        top = itertools.islice(objects, delimited.MAX_LINES_ABOVE_HEADER)
        return any(_JsonRecords(path, top, wanted, Problems()))
    return not columns.Missing(wanted, delimited.FindHeader(lines(), wanted).names)


def ColumnNames(path: Path, *, encoding: str | None = None) -> list[str]:
    """The cells of a text table's first line, or the keys of its first object. A workbook has none.

    Raises:
        DataError: It is JSON, but there is no object at its start.
    """
    if workbook.IsWorkbook(path):
        return []
    if not (objects := _JsonObjects(path, encoding)):
        return _Trimmed(delimited.FindHeader(_Lines(path, encoding)(), []).names)
    return [key for key, _ in _Flattened(_FirstObjects(path, objects)[0])]


def Languages(path: Path, *, encoding: str | None = None) -> list[str]:
    """The keys within Hugging Face's `translation` in the first objects of JSON, if any."""
    if workbook.IsWorkbook(path) or not (objects := _JsonObjects(path, encoding)):
        return []
    nested = (dict(pairs).get(_TRANSLATION) for pairs in _FirstObjects(path, objects))
    return list(dict.fromkeys(key for x in nested if isinstance(x, tuple) for key, _ in x))


def ReadExamples(
    path: Path, column: Column, parse: Callable[[str, str], _T], *, encoding: str | None = None
) -> Iterator[tuple[str, _T]]:
    """As `text.ReadExamples`, for the cells of one column."""
    return ReadRowExamples(
        path, [column], lambda row: parse(row.cells[column.name], row.where), encoding=encoding
    )


def ReadRowExamples(
    path: Path, wanted: Sequence[Column], parse: Callable[[Row], _T], *, encoding: str | None = None
) -> Iterator[tuple[str, _T]]:
    """Yields `("<path>:<line>", parse(row))` for each row, then reports all the bad rows."""
    problems, row = Problems(), None
    for row in ReadTable(path, wanted, problems, encoding=encoding):
        try:
            yield f"{path}:{row.line}", parse(row)
        except DataError as error:
            problems.Add(error)
    problems.Raise()
    if row is None:
        raise DataError(f"{path} has no rows. Give it one for each {wanted[0].name}.")


def ReadHeaderless(
    path: Path, names: Sequence[str], problems: Problems, *, encoding: str | None = None
) -> Iterator[Row]:
    """Streams a table without a header: lines with tabs between their cells, or a workbook.

    Args:
        path: The file.
        names: What to call the first cells of a row. Between tabs they may be blank, as in
            published corpora. Further cells are ignored, but no line may have more than the first.
        problems: Takes the bad rows.
        encoding: What `--encoding` names. None means UTF-8.
    """
    lines = _Lines(path, encoding)
    if workbook.IsWorkbook(path):
        records = workbook.ReadHeaderless(path, names, problems)
        yield from _CompleteRows(path, records, names, problems)
    elif _JsonObjects(path, encoding):
        raise DataError(f"{path} is JSON Lines. Give each object the keys {' and '.join(names)}.")
    else:
        for line, cells in _TabbedRecords(path, lines, names, problems):
            yield Row(path, line, cells)


def _Lines(path: Path, encoding: str | None) -> delimited.Lines:
    if path.exists() and not path.is_file():  # A pipe could not be read twice.
        raise DataError(f"{path} is not a regular file, which a table must be.")
    return functools.partial(text.ReadLines, path, encoding=encoding)


def _Start(path: Path, encoding: str | None) -> str:
    """Some text from a file's first character that is not a space, or "" if there is none."""
    return next(filter(None, map(str.lstrip, text_files.Pieces(path, encoding))), "")


def _JsonObjects(path: Path, encoding: str | None) -> Iterator[tuple[int, str]] | None:
    """The line and the text of each object of a JSON file. None for a file of another kind."""
    if not (start := _Start(path, encoding)):
        raise DataError(f"{path} is empty.")
    if re.match(r"\[\s*(\{|\]|$)|\[\s*\n|\{\s*\n", start):
        return _ObjectsOfDocument(path, "".join(text_files.Pieces(path, encoding)))
    is_named_so = re.search(r"\.(jsonl?|ndjson)$", text_files.PlainName(path.name).lower())
    if not is_named_so and not re.match(r'\{\s*"', start):
        return None
    lines = enumerate(text.ReadLines(path, encoding=encoding), 1)
    return ((number, line) for number, line in lines if line.strip())


def _ObjectsOfDocument(path: Path, document: str) -> Iterator[tuple[int, str]]:
    """Yields the line and text of each object in an array, or in indented JSON."""
    line, previous, end = 1, 0, 0
    while found := _START_OF_VALUE.search(document, end):
        start = found.start()
        line, previous = line + document.count("\n", previous, start), start
        try:
            _, end = _JSON_DECODER.raw_decode(document, start)
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {error.lineno}: not JSON: {error.msg}.") from None
        except RecursionError:
            raise DataError(f"{path}, line {line}: it is nested too deeply.") from None
        yield line, document[start:end]
    if re.match(r"\s*\[", document) and "]" not in document[end:]:
        raise DataError(f"{path} is cut short: its array is never closed.")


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
    """Yields the rows of a tab-separated file with no header, whose columns are `names`."""
    no_header = delimited.Header(line=0, names=[], separator="\t", is_quoted=False)
    width = 0
    for line, record in delimited.Records(path, lines, no_header):
        cells = _Trimmed(record)
        if not cells:
            continue
        width = width or max(len(cells), len(names))
        if len(record) < len(names):
            problems.Add(f"{path}, line {line}: it needs {', a tab and '.join(names)}.")
        elif len(cells) > width:
            problems.Add(f"{path}, line {line}: it has more tabs than the first line.")
        else:
            yield line, dict(zip(names, map(str.strip, record), strict=False))


def _DelimitedRecords(
    path: Path, lines: delimited.Lines, wanted: Sequence[Column], problems: Problems
) -> _Records:
    """Yields the wanted cells of each row of a CSV or TSV file, with the row's line number."""
    header = delimited.FindHeader(lines(), wanted)
    if len(header.names) == 1 and ".tsv" in path.name.lower():  # The header shows no separator.
        header = dataclasses.replace(header, separator="\t")
    indices = columns.Locate(wanted, header.names, f"{path}, line {header.line}")
    names = _Trimmed(header.names)
    spaced = [indices[x.name] for x in wanted if x.keeps_spaces and x.name in indices]
    # In a table of one column, pandas writes a missing value as "". That is a row, and not a gap.
    missing = {n for n, x in enumerate(lines(), 1) if x == '""'} if len(names) == 1 else set()
    for line, record in delimited.Records(path, lines, header):
        cells = _Trimmed(record)
        if len(cells) > len(names):
            problems.Add(
                f"{path}, line {line}: it has {len(cells)} cells, but the header names "
                f"{len(names)}. Put a cell that holds {header.separator!r} in quotes."
            )
        elif (cells or line in missing) and cells != names:  # Joined tables repeat their header.
            cells += [""] * (len(names) - len(cells))
            for index in spaced:
                if cells[index]:
                    cells[index] = record[index]
            yield line, {name: cells[index] for name, index in indices.items()}


def _Trimmed(record: list[str]) -> list[str]:
    """Strips each cell, and drops the empty cells that spreadsheets leave at the end."""
    cells = list(map(str.strip, record))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _JsonRecords(
    path: Path, objects: Iterable[tuple[int, str]], wanted: Sequence[Column], problems: Problems
) -> _Records:
    """Yields the wanted cells of each JSON object, from `(line number, JSON text)` pairs."""
    locate = functools.lru_cache(64)(functools.partial(columns.Locate, wanted, where=""))
    spaced = {column.name for column in wanted if column.keeps_spaces}
    nested = {column.name for column in wanted if column.holds_json}
    for number, source in objects:
        try:
            pairs = _Flattened(_JsonPairs(source))
            indices = locate(tuple(key for key, _ in pairs))
            cells = {}
            for name, index in indices.items():
                key, value = pairs[index]
                if name in nested and isinstance(value, (list, tuple)):
                    cells[name] = json.dumps(json.loads(source, parse_int=str)[key])
                else:
                    cells[name] = _JsonCell(key, value, name in spaced)
            yield number, cells
        except DataError as error:
            problems.Add(f"{path}, line {number}{error}")


def _FirstObjects(path: Path, objects: Iterable[tuple[int, str]]) -> list[_Pairs]:
    """The sound objects at the start of a file. Reading its rows will name the others."""
    sound, faults = [], []
    for number, source in itertools.islice(objects, delimited.MAX_LINES_ABOVE_HEADER):
        try:
            sound.append(_JsonPairs(source))
        except DataError as error:
            faults.append(f"{path}, line {number}{error}")
    if not sound:
        fault = faults[0] if faults else f"{path} has no rows."
        raise DataError(f"{fault} It must be an array of objects, or have one on each line.")
    return sound


def _JsonPairs(source: str) -> _Pairs:
    """An object's keys and values."""
    try:
        pairs = _JSON_DECODER.decode(source)
    except json.JSONDecodeError as error:
        raise DataError(f": not JSON at column {error.colno}: {error.msg}.") from None
    except RecursionError:
        raise DataError(": it is nested too deeply.") from None
    if not isinstance(pairs, tuple):
        raise DataError(": it is not a JSON object.")
    return pairs


def _Flattened(pairs: _Pairs) -> _Pairs:
    """Replaces Hugging Face's nested `translation` by a key for each language."""
    flat: list[tuple[str, object]] = []
    for key, value in pairs:
        flat += value if key == _TRANSLATION and isinstance(value, tuple) else [(key, value)]
    return flat


def _JsonCell(key: str, value: object, keeps_spaces: bool) -> str:
    """Returns a JSON value as a cell's text. A null is "", and a list or object is refused."""
    if isinstance(value, (list, tuple)):
        raise DataError(f": {key} must be text or a number, not a list or an object.")
    if isinstance(value, bool):
        return str(value).lower()
    cell = "" if value is None else str(value)
    if not keeps_spaces:
        cell = cell.strip()
    if not cell.isascii() and _LONE_SURROGATE.search(cell):
        raise DataError(f": {key} has an escape for half a character. The text was cut; mend it.")
    return cell
