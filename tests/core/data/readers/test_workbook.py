"""A workbook's cells must come back as they are shown, or be refused with the cause."""

import datetime
import itertools
import re
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.core.data.readers.problems import Problems
from lingo.core.data.readers.table import Column, HasColumns, ReadHeaderless, ReadTable
from lingo.errors import DataError

COLUMNS = [Column("path", ("file",)), Column("label", may_be_blank=True)]
HEADER = ["path", "label"]
PETS = [("a.png", "cat"), ("b.png", "dog")]
SHEET = "xl/worksheets/sheet1.xml"
QUICK = settings(max_examples=30)
CELL = st.text("ab01 ,;\t\"'<&é猫\n", min_size=1, max_size=8).map(str.strip).filter(bool)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("workbook") / "list.xlsx"


def Book(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def Read(path, book=None):
    if book:
        book.save(path)
    return [tuple(row.cells.values()) for row in ReadTable(path, COLUMNS)]


def Rewrite(path, member, pattern, replacement):
    """Edits the XML, to get what other programs write and openpyxl does not."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    members[member], count = re.subn(pattern, replacement, members[member], count=1)
    assert count == 1
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def OneLabel(value, number_format):
    book = Book(pets=[HEADER, ["a.png", value]])
    book["pets"]["B2"].number_format = number_format
    return book


@QUICK
@given(st.lists(st.tuples(CELL, CELL), max_size=5), st.integers(0, 3), st.integers(0, 2))
def test_rows_survive_wherever_the_table_stands(path, rows, above, left):
    margin = [None] * left
    table = [[*margin, label, datetime.time(1), name] for name, label in rows]
    titles = [["Pets"], [], [" "]][:above]
    book = Book(pets=[*titles, [*margin, " Label", "seen", "FILE"], [], *table])
    assert Read(path, book) == rows


@QUICK
@given(st.integers(0, 10**6), st.integers(0, 255), st.booleans())
def test_a_damaged_workbook_is_read_rightly_or_refused(path, place, byte, is_cut):
    Book(pets=[HEADER, *PETS]).save(path)
    data = path.read_bytes()
    place %= len(data)
    path.write_bytes(data[:place] if is_cut else data[:place] + bytes([byte]) + data[place + 1 :])
    try:
        assert Read(path) == PETS
    except DataError as error:
        assert "list.xlsx" in str(error)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        ("007", "General", "007"),
        ("two_x000D_\nlines", "General", "two\nlines"),
        ("tile_x0012_y0034", "General", "tile_x0012_y0034"),
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345, "General", "123456789012345"),
        (7, "000", "007"),
        (-7, "000", "-007"),
        (1.5, "0.00", "1.50"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "yyyy\\-mm\\-dd", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 13, 5), "YYYY-MM-DD HH:MM:SS", "2024-02-01 13:05:00"),
    ],
)
def test_a_cell_is_the_text_that_it_shows(path, value, number_format, text):
    assert Read(path, OneLabel(value, number_format)) == [("a.png", text)]


@pytest.mark.parametrize(
    ("value", "number_format", "message"),
    [
        (datetime.date(2024, 2, 1), "d-mmm", "a date or a time"),
        (datetime.time(12, 30), "h:mm", "a date or a time"),
        (0.5, "0%", "0.5, but the format '0%' shows it otherwise"),
        (1.234, "0.00", "1.234, but the format"),
        (1.23456789012346e17, "General", "only 15 digits"),
        ("#N/A", "General", "the error #N/A"),
        ("=1+1", "General", "never calculated"),
    ],
)
def test_a_cell_with_no_certain_text_is_refused(path, value, number_format, message):
    with pytest.raises(DataError, match=rf"list\.xlsx, row 2: its label is .*{message}"):
        Read(path, OneLabel(value, number_format))


def test_a_formula_gives_its_stored_result(path):
    Book(pets=[HEADER, ["a", "=A1"], [], ["b", "=A2"], ["c", "=A3"], ["d"]]).save(path)
    for attributes, result in ((' t="str"', "cat"), ("", "0"), (' t="str"', "")):
        unsolved = r'(<c r="B\d")><f>(A\d)</f><v ?(/>|></v>)'
        Rewrite(path, SHEET, unsolved, rf"\1{attributes}><f>\2</f><v>{result}</v>")
    with pytest.raises(DataError, match=r"^\S+ row 4: .*never calculated"):
        Read(path)  # The zero is what a program stores in place of a result.
    Rewrite(path, "xl/workbook.xml", 'fullCalcOnLoad="1"', "")
    assert Read(path) == [("a", "cat"), ("b", "0"), ("c", ""), ("d", "")]


def test_a_merged_cell_counts_for_each_of_its_rows(path):
    book = Book(pets=[["Pets"], HEADER, ["a", "cat"], ["b"], ["c"], ["d", "dog"], ["e"]])
    for cells in ("A1:B1", "B3:B4", "B6:B7"):
        book["pets"].merge_cells(cells)
    assert Read(path, book) == [("a", "cat"), ("b", "cat"), ("c", ""), ("d", "dog"), ("e", "dog")]


def test_rows_beyond_the_stated_size_are_read(path):
    Book(pets=[HEADER, PETS[0], HEADER, PETS[1]]).save(path)
    Rewrite(path, SHEET, 'ref="A1:B4"', 'ref="A1:B2"')
    assert Read(path) == PETS


def test_the_one_visible_sheet_with_the_columns_is_read(path):
    book = Book(notes=[["About the pets"]], empty=[], train=[HEADER, *PETS], test=[HEADER])
    with pytest.raises(DataError, match="the sheets 'train' and 'test' could each be the table"):
        Read(path, book)
    book["test"].sheet_state = "hidden"
    assert Read(path, book) == PETS
    assert HasColumns(path, COLUMNS)
    assert not HasColumns(path, [Column("text")])


@pytest.mark.parametrize(
    ("tag", "where"),
    [('r="4" hidden="1"', "row 4"), ("hidden='true' r='4'", "row 4"), ('hidden="1"', "a row")],
)
def test_a_hidden_row_is_refused_unless_it_is_blank(path, tag, where):
    book = Book(pets=[HEADER, PETS[0], [" "], PETS[1]])
    book["pets"].row_dimensions[3].hidden = True
    assert Read(path, book) == PETS
    Rewrite(path, SHEET, '<row r="4"', f"<row {tag}")
    with pytest.raises(DataError, match=f"{where} is hidden or filtered out"):
        Read(path)


def test_a_workbook_without_a_header(path):
    Book(empty=[], pets=[*PETS, [], ["c.png"]]).save(path)
    problems = Problems()
    assert [tuple(row.cells.values()) for row in ReadHeaderless(path, HEADER, problems)] == PETS
    with pytest.raises(DataError, match="row 4: it has no label"):
        problems.Raise()
    with pytest.raises(DataError, match="sheet 'pets', row 1: no column is named path"):
        Read(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("list.xls", r"\.xls files are not read. Save it as \.xlsx"),
        ("list.ods", r"\.ods files are not read. Save it as \.xlsx"),
        ("list.xlsx", "is damaged, has a password or is not a workbook"),
        ("gone.xlsx", "Cannot read .*No such file"),
    ],
    ids=itertools.count(),
)
def test_other_files_are_refused_with_the_cure(tmp_path, name, message):
    if not name.startswith("gone"):
        (tmp_path / name).write_text("path,label\n")
    with pytest.raises(DataError, match=message):
        Read(tmp_path / name)
