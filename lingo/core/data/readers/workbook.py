"""Reads a table from an Excel workbook, a row at a time, with each cell as the text that it shows.

A cell whose text is not certain, such as a date or a percentage, is a fault of its row.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lingo.core.data.readers import columns, delimited, marks
from lingo.core.data.readers.problems import Problems
from lingo.errors import DataError

_SUFFIXES = (".xlsx", ".xlsm")
# The other spreadsheets count as tables too, so that they are refused and not passed over.
_UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods")
_ISO_DATE_FORMATS = {"yyyy-mm-dd": "%Y-%m-%d", "yyyy-mm-dd hh:mm:ss": "%Y-%m-%d %H:%M:%S"}
_PLAIN_NUMBER_FORMAT = re.compile(r"0+(?:\.(0+))?")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_HIDDEN_ROW = re.compile(rb"""<(?:\w+:)?row\b[^>]*\shidden=["'](?:1|true)["'][^>]*>""")
_ROW_NUMBER = re.compile(rb"""\sr=["'](\d+)["']""")
_BLOCK_BYTES, _LONGEST_TAG = 1 << 20, 1000

Records = Iterator[tuple[int, dict[str, str]]]
"""The number of each row, and its cells by column name."""


def IsWorkbook(path: Path) -> bool:
    """Whether a file's name is that of a spreadsheet of any kind."""
    return path.name.lower().endswith(_SUFFIXES + _UNREAD_SUFFIXES)


def HasColumns(path: Path, wanted: Sequence[columns.Column]) -> bool:
    """Whether a visible sheet has a header that names the wanted columns."""
    with _Opened(path) as book:
        return any(not columns.Missing(wanted, h.names) for h in _Headers(path, book, wanted))


def Read(path: Path, wanted: Sequence[columns.Column], problems: Problems) -> Records:
    """The rows below the header, in the one visible sheet that has the wanted columns."""
    with _Opened(path) as book:
        headers = _Headers(path, book, wanted)
        complete = [header for header in headers if not columns.Missing(wanted, header.names)]
        # A sheet that is named for a set is data, whatever its columns are called.
        _RefuseSeveral(path, [x for x in headers if x in complete or marks.InName(x.sheet.title)])
        header = min(headers, key=lambda header: len(columns.Missing(wanted, header.names)))
        where = f"{path}, sheet {header.sheet.title!r}, row {header.row}"
        indices = columns.Locate(wanted, header.names, where)
        names = {name: header.names[index] for name, index in indices.items()}
        spaced = {column.name for column in wanted if column.keeps_spaces}
        records = _Records(path, header.sheet, indices, header.row + 1, problems, spaced)
        for number, cells in records:
            if cells != names:  # Tables that were joined repeat their header.
                yield number, cells


def ReadHeaderless(path: Path, names: Sequence[str], problems: Problems) -> Records:
    """The first cells of every row, under these names, in the one visible sheet that has any."""
    with _Opened(path) as book:
        tops = _Headers(path, book, [])
        _RefuseSeveral(path, tops)
        indices = {name: index for index, name in enumerate(names)}
        yield from _Records(path, tops[0].sheet, indices, 1, problems)


@dataclasses.dataclass(frozen=True)
class _Header:
    sheet: Any
    row: int
    names: list[str]


def _Headers(path: Path, book: Any, wanted: Sequence[columns.Column]) -> list[_Header]:
    """For each visible sheet that is not empty, the first of its rows that lacks fewest columns."""
    headers = []
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        candidates = []
        rows = _FilledRows(path, sheet)
        for number, cells in itertools.islice(rows, delimited.MAX_LINES_ABOVE_HEADER + 1):
            names = ["" if cell.value is None else str(cell.value).strip() for cell in cells]
            candidates.append(_Header(sheet, number, names))
        if candidates:
            headers.append(min(candidates, key=lambda h: len(columns.Missing(wanted, h.names))))
    if not headers:
        raise DataError(f"{path} is empty.")
    return headers


def _RefuseSeveral(path: Path, headers: Sequence[_Header]) -> None:
    if len(headers) > 1:
        titles = " and ".join(repr(header.sheet.title) for header in headers)
        raise DataError(
            f"{path}: the sheets {titles} could each be the table. Save each as a file of its "
            "own, or hide those that are not to be read."
        )


def _Records(
    path: Path,
    sheet: Any,
    indices: Mapping[str, int],
    first_row: int,
    problems: Problems,
    spaced: Collection[str] = (),
) -> Records:
    """Yields the number and the cells of each row from `first_row` on.

    A cell that is merged downward counts in each row that it covers. Hidden rows are refused.
    Only the columns in `spaced` keep the spaces around their text.
    """
    merged_down_to, hidden = _MergedCellsAndHiddenRows(path, sheet)
    merged: dict[int, tuple[int, Any]] = {}  # By column: the last row of a merged cell, and it.
    with contextlib.closing(_FormulaResults(path, sheet.title)) as results:
        for number, cells in _FilledRows(path, sheet):
            if number < first_row:
                continue
            if number in hidden or None in hidden:
                where = f"row {number}" if number in hidden else "a row"
                raise DataError(
                    f"{path}: {where} is hidden or filtered out, so it may or may not be meant to "
                    "count. Show all the rows, and delete those that are not to be read."
                )
            record, faults = {}, []
            for name, index in indices.items():
                cell = cells[index] if index < len(cells) else None
                if (number, index) in merged_down_to:
                    merged[index] = merged_down_to[number, index], cell
                elif index in merged and number <= merged[index][0]:
                    cell = merged[index][1]
                try:
                    text = "" if cell is None else _Text(cell, results)
                    record[name] = text if name in spaced and text.strip() else text.strip()
                except _UnclearCell as fault:
                    faults.append(f"{path}, row {number}: its {name} {fault}")
            for message in faults:
                problems.Add(message)
            if not faults:
                yield number, record


class _UnclearCell(Exception):
    """The message ends a sentence that starts with the cell's name."""


def _Text(cell: Any, results: _FormulaResults) -> str:
    """What a cell shows."""
    if cell.data_type == "f":
        cell = results.Find(cell)
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        raise _UnclearCell(f"is the error {value}. Mend the cell.")
    if isinstance(value, str):
        # openpyxl leaves the format's escapes for a carriage return and an underscore.
        return value.replace("_x000D_", "").replace("_x005F_", "_")
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, (int, float)):
        return _NumberText(value, cell.number_format)
    iso_format = _ISO_DATE_FORMATS.get(cell.number_format.lower().replace("\\", ""))
    if iso_format and isinstance(value, datetime.date):
        return value.strftime(iso_format)
    raise _UnclearCell(
        f"is a date or a time ({value}), whose text depends on the computer that shows it. "
        "Format the column as Text and type it again, or save the sheet as CSV UTF-8."
    )


def _NumberText(value: float, number_format: str) -> str:
    """A number as it is shown, if the format neither rounds it nor adds to it.

    >>> _NumberText(3.0, "General"), _NumberText(7, "000"), _NumberText(1.5, "0.00")
    ('3', '007', '1.50')
    """
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15.
    if abs(value) >= 1e15:
        raise _UnclearCell(
            f"is the number {digits}, of which a spreadsheet keeps only 15 digits. Format the "
            "column as Text, and type it again."
        )
    if number_format.lower() in ("general", "@"):
        return digits
    if plain := _PLAIN_NUMBER_FORMAT.fullmatch(number_format):
        width, decimals = len(number_format) + (value < 0), len(plain[1] or "")
        shown = f"{value:0{width}.{decimals}f}"
        if float(shown) == float(digits):
            return shown
    raise _UnclearCell(
        f"is the number {digits}, but the format {number_format!r} shows it otherwise. Format the "
        "column as General for the number, or save the sheet as CSV UTF-8 for what is shown."
    )


class _FormulaResults:
    """Looks up the stored results of a sheet's formulas, which must be asked for in order.

    openpyxl gives either the formulas or their results, so the first formula opens the file again.
    """

    def __init__(self, path: Path, title: str) -> None:
        self._path, self._title = path, title
        self._stack = contextlib.ExitStack()
        self._rows: Iterator[tuple[int, Sequence[Any]]] | None = None
        self._number = 0
        self._latest: dict[int, Any] = {}  # By column: the last result that was asked for.
        self._cells: Sequence[Any] = ()
        self._was_never_calculated = False

    def Find(self, formula: Any) -> Any:
        """The cell with the formula's result in its place."""
        if self._rows is None:
            book = self._stack.enter_context(_Opened(self._path, results=True))
            self._rows = _Rows(self._path, book[self._title])
            with _Reading(self._path), zipfile.ZipFile(self._path) as archive:
                self._was_never_calculated = b'fullCalcOnLoad="1"' in archive.read(
                    "xl/workbook.xml"
                )
        while self._number < formula.row:
            self._number, self._cells = next(self._rows)
        if self._number == formula.row:  # If not, it is a merged cell that is asked for again.
            self._latest[formula.column] = self._cells[formula.column - 1]
        cell = self._latest[formula.column]
        # Programs that write workbooks do not calculate. They store no result, or a zero.
        is_missing = cell.value is None and cell.data_type == "n"
        if is_missing or (self._was_never_calculated and cell.value == 0):
            raise _UnclearCell(
                "is a formula that was never calculated. Open the workbook in a spreadsheet, "
                "recalculate it and save it."
            )
        return cell

    def close(self) -> None:
        self._stack.close()


def _MergedCellsAndHiddenRows(
    path: Path, sheet: Any
) -> tuple[dict[tuple[int, int], int], set[int | None]]:
    """Searches a sheet's XML for what a streamed sheet does not tell.

    Returns:
        A map from the row number and column index at which each merged cell starts to its last row,
        and the numbers of the hidden rows, with None for one that does not state its number.
    """
    from openpyxl.utils import range_boundaries

    last_rows, hidden, tail = {}, set(), b""
    with _Reading(path), sheet._get_source() as source:
        while block := source.read(_BLOCK_BYTES):
            if b"mergeCell" in (text := tail + block):
                for cell_range in _MERGED_RANGE.findall(text):
                    column, row, _, last_row = range_boundaries(cell_range.decode())
                    last_rows[row, column - 1] = last_row
            if b"hidden" in text:
                numbers = map(_ROW_NUMBER.search, _HIDDEN_ROW.findall(text))
                hidden |= {int(number[1]) if number else None for number in numbers}
            tail = block[-_LONGEST_TAG:]
    return last_rows, hidden


def _FilledRows(path: Path, sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
    """The rows that are not blank."""
    for number, cells in _Rows(path, sheet):
        if any(cell.value is not None and str(cell.value).strip() for cell in cells):
            yield number, cells


def _Rows(path: Path, sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
    """Yields each row of the sheet with its number, counted from 1."""
    sheet.reset_dimensions()  # Some programs state too small a size, which would drop rows.
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        with _Reading(path):
            batch = list(itertools.islice(rows, 256))
        if not batch:
            return
        yield from batch


@contextlib.contextmanager
def _Opened(path: Path, *, results: bool = False) -> Iterator[Any]:
    """The workbook, to be streamed. With `results`, formulas are replaced by their results."""
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise DataError(
            f"{path}: {path.suffix} files are not read. Save it as .xlsx, or as CSV in UTF-8."
        )
    import openpyxl  # It takes a fifth of a second, which other tables need not pay.

    with _Reading(path):
        book = openpyxl.load_workbook(path, read_only=True, data_only=results, keep_links=False)
    with contextlib.closing(book):
        yield book


@contextlib.contextmanager
def _Reading(path: Path) -> Iterator[None]:
    """Silences openpyxl's warnings about styles, and turns any of its errors into DataError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        raise DataError(
            f"{path} is damaged, has a password or is not a workbook ({error}). Open it in a "
            "spreadsheet, and save it as .xlsx without a password, or as CSV in UTF-8."
        ) from None
