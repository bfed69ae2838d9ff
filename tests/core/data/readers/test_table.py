"""A table's rows must come back the same however it was saved, or be refused with the cause."""

import csv
import gzip
import io
import itertools
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.core.data.readers.problems import Problems
from lingo.core.data.readers.table import Column, HasColumns, IsTable, ReadHeaderless, ReadTable
from lingo.errors import DataError

COLUMNS = [Column("path", ("file", "file_name")), Column("label", ("class",))]
QUICK = settings(max_examples=200, derandomize=True, deadline=None)
CELL = st.text("ab1 ,;|\"'\\#é猫\n", min_size=1, max_size=8).map(str.strip).filter(bool)
ROWS = st.lists(st.tuples(CELL, CELL), max_size=5)
PETS = [("a.png", "cat"), ("b.png", "dog")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "list.csv"

    def Read(data, columns=COLUMNS, encoding=None):
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return list(ReadTable(path, columns, encoding=encoding))

    return Read


def _Cells(rows):
    return [tuple(row.cells.values()) for row in rows]


@QUICK
@given(
    ROWS,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gb18030"]),
    st.sampled_from([[], [["Pets, 2024"], []]]),
)
def test_rows_survive_any_way_of_saving(read, rows, separator, quoting, newline, encoding, title):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=newline)
    writer.writerows([*title, ["", " Class ", "File Name"]])
    writer.writerows([index, label, path] for index, (path, label) in enumerate(rows))
    named = None if encoding.startswith("utf-8") else encoding
    assert _Cells(read(text.getvalue().encode(encoding), encoding=named)) == rows


@QUICK
@given(ROWS.filter(bool), st.booleans())
def test_json_lines(read, rows, is_ascii):
    objects = [{"Label": label, "path": path, "box": [1]} for path, label in rows]
    assert _Cells(read("\n\n".join(json.dumps(x, ensure_ascii=is_ascii) for x in objects))) == rows


@QUICK
@given(
    st.sampled_from(["", "path,label\n", "path\tlabel\n", '{"path":', "sep="]),
    st.text('ab,\t;"\r\n{}[]: \\', max_size=30),
)
def test_any_text_is_read_or_refused(read, start, rest):
    try:
        assert all(path and label for path, label in _Cells(read(start + rest)))
    except DataError as error:
        assert "list.csv" in str(error)


@pytest.mark.parametrize(
    "data",
    [
        "sep=:\npath:label\na.png:cat\nb.png:dog",
        "Pets;;\n;;\npath;label;\na.png;cat;\n;;\n  \nb.png;dog;;\n",
        'path , label\r a.png , "cat"\rb.png,dog\r',
        "path,label,note\na.png,cat\n\ufeffpath,label,note\nb.png,dog,old\n",
        "file,path,label\nx,a.png,cat\ny,b.png,dog\n",
        "[Pets]\n# of 2024\npath,label\na.png,cat\nb.png,dog\n",
        gzip.compress(b"path,label\na.png,cat\nb.png,dog\n"),
    ],
    ids=itertools.count(),
)
def test_ordinary_files(read, data):
    assert _Cells(read(data)) == PETS


def test_rows_keep_their_lines(read):
    rows = read('Title\npath,label\n\na,"two\nlines"\nb,c\n')
    assert [row.line for row in rows] == [4, 6]


def test_a_corpus_keeps_its_quotes(read):
    rows = [("a", '"Go," he said.'), ("b", '"Gone"'), ("c", '"never closed')]
    assert _Cells(read("path\tlabel\n" + "\n".join(map("\t".join, rows)))) == rows


def test_numbers_stay_as_written(read):
    assert _Cells(read('{"path": 1.50, "label": 0}\n{"path": "007", "label": false}')) == [
        ("1.50", "0"),
        ("007", "false"),
    ]


def test_optional_and_blank_columns(read):
    columns = [Column("id"), Column("text", may_be_blank=True), Column("split", optional=True)]
    assert read("id,text\n1,\n", columns)[0].cells == {"id": "1", "text": ""}


def test_a_cell_may_be_a_whole_document(read):
    assert _Cells(read("path,label\na," + "x" * 500_000)) == [("a", "x" * 500_000)]


@pytest.mark.parametrize(("word", "encoding"), [("Größe", "cp1252"), ("książka", "cp1250")])
def test_another_encoding_is_read_only_when_it_is_named(read, word, encoding):
    data = f"path;label\na;{word}\n".encode(encoding)
    assert _Cells(read(data, encoding=encoding)) == [("a", word)]
    with pytest.raises(DataError, match=r"list\.csv, line 2: not UTF-8.*--encoding"):
        read(data)


def test_a_table_is_streamed(tmp_path):
    (path := tmp_path / "list.csv").write_text("path,label\n" + f"{'a' * 400},cat\n" * 10_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in ReadTable(path, COLUMNS)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_which_names_are_tables():
    tables = ["a.csv", "a.TSV.gz", "a.jsonl", "a.xlsx", "a.XLSX", "a.xls", "a.ods"]
    others = ["a.txt", "a.json", "~$a.xlsx", "xlsx"]
    assert [name for name in tables + others if IsTable(Path(name))] == tables


@pytest.mark.parametrize(
    ("text", "has_columns"),
    [
        ("Pets\n\nLabel;File\n", True),
        ('\n{"label": "cat", "path": "a.png"}\n', True),
        ("a.png\tcat\n", False),
        ("path,name\n", False),
        ('{"path": "a.png"}\n{"path": "b.png", "label": "dog"}', True),
        ('{"path": "a.png"}\n', False),
        ('{"path" is a word\n', False),
        ("", False),
    ],
    ids=itertools.count(),
)
def test_whether_a_file_has_the_columns(tmp_path, text, has_columns):
    (path := tmp_path / "list.txt").write_text(text, "utf-16")
    wanted = [*COLUMNS, Column("split", optional=True)]
    assert HasColumns(path, wanted, encoding="utf-16") == has_columns
    with pytest.raises(DataError, match="--encoding=utf-16"):
        HasColumns(path, wanted)


def test_a_table_without_a_header(tmp_path):
    lines = ['"Go," I said.\tIdź\tCC-BY', "", "a\tb\t\t", "alone", "\tb", "a\tb\tc\td", "c\td"]
    (path := tmp_path / "pairs.tsv").write_text("\n".join(lines), "cp1250")
    problems = Problems()
    rows = list(ReadHeaderless(path, ["source", "target"], problems, encoding="cp1250"))
    assert _Cells(rows) == [('"Go," I said.', "Idź"), ("a", "b"), ("", "b"), ("c", "d")]
    assert [row.line for row in rows] == [1, 3, 5, 7]
    with pytest.raises(DataError, match="2 faults") as caught:
        problems.Raise()
    caught.match("(?s)line 4: it needs source, a tab and target.*6: .*more tabs")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\n \n", "is empty"),
        ("a.png,cat\nb.png,dog\n", r"line 1: no column is named path \(or file.*'a.png', 'cat'"),
        ("Pets\npath,lable\n", "line 2: no column is named label.*'lable'"),
        ("path,label,Label\n", r"columns 2 \('label'\) and 3 \('Label'\) could each be the label"),
        ("file,file name,label\n", "could each be the path"),
        ('path,label\na,"cat\nb,dog\n', "line 2: a quote is never closed"),
        ('path\tlabel\na\t"Go\nb\tnow"\n', "line 2: a quote opens here and closes on line 3"),
        ('path\tlabel\n"Go\ta\nb\tc\n5"\td\n', "line 2: a quote opens here and closes on line 4"),
        ("path,label\na,b\rc,d\ne,f\n", "line 2: a carriage return"),
        ('[{"path": "a", "label": "b"},', "its array is never closed"),
        ('[\n{"path": "a", "label": "b"},\n{"path": }]', "line 3: not JSON"),
        ('[\n{"path": "a",\n"label": "b"},\n{"path": "c"}]', "line 4: no column is named label"),
        ('{"path": "a", "label": "b", "label": "c"}', "line 1: .*could each be the label"),
        ('{"path": ' + "[" * 100_000, "line 1: it is nested too deeply"),
        (r'{"path": "a", "label": "cut \ud83d"}', "line 1: label has an escape for half"),
        ("path,label\na,кошка\n".encode("cp1251"), "line 2: not UTF-8"),
        ("path,label\na,é\n".encode() + b"b,\xe9\n", "line 3: not UTF-8"),
    ],
    ids=itertools.count(),
)
def test_what_is_ambiguous_is_refused(read, data, message):
    with pytest.raises(DataError, match=rf"list\.csv.*{message}"):
        read(data)


@pytest.mark.parametrize(
    ("data", "faults"),
    [
        ("path,label\na,big,cat\nb,dog\nc\n,dog\n", {2: "3 cells", 4: "no label", 5: "no path"}),
        (
            '{"path":"a","label":null}\n{"path":"a"}\n7\n{"path"\n{"path":"a","label":[1]}',
            {1: "no label", 2: "named label", 3: "an? JSON object", 4: "not JSON", 5: "a list"},
        ),
    ],
    ids=["csv", "json"],
)
def test_every_bad_row_is_named(read, data, faults):
    with pytest.raises(DataError, match=f"has {len(faults)} faults") as caught:
        read(data)
    for line, cause in faults.items():
        caught.match(f"line {line}: .*{cause}")


def test_a_flood_of_faults_is_cut_short(read):
    with pytest.raises(DataError, match=r"(?s)has 1,000 faults.*line 201: [^\n]*\n  and 800 more"):
        read("path,label\n" + "a\n" * 1000)


def test_paths_start_from_the_table(tmp_path):
    (tmp_path / "pics").mkdir()
    (picture := tmp_path / "pics" / "cafe\u0301.png").touch()
    cells = ["pics/cafe\u0301.png", ".\\pics\\caf\u00e9.png", picture, "pics", "x" * 5000]
    text = "path,label\n" + "".join(f"{cell},x\n" for cell in cells)
    (tmp_path / "list.csv").write_text(text, "utf-8")
    rows = list(ReadTable(tmp_path / "list.csv", COLUMNS))
    assert all(row.File("path").samefile(picture) for row in rows[:3])
    for row in rows[3:]:
        with pytest.raises(DataError, match=f"line {row.line}: there is no file"):
            row.File("path")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.xlsx"])
def test_indentation_is_kept_in_any_format(tmp_path, name):
    path, header, cells = tmp_path / name, ["code", "label"], ["    x = 1\n    y = 2\n", " a "]
    if name == "a.xlsx":
        book = openpyxl.Workbook()
        book.active.append(header)
        book.active.append(cells)
        book.save(path)
    elif name == "a.jsonl":
        path.write_text(json.dumps(dict(zip(header, cells, strict=True))))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if name == "a.csv" else "\t").writerows([header, cells])
    rows = ReadTable(path, [Column("code", keeps_spaces=True), Column("label")])
    assert _Cells(rows) == [(cells[0], "a")]


def test_a_missing_value_in_a_table_of_one_column_is_not_a_blank_line(read):
    assert _Cells(read("text\na\n\nb\n", [Column("text")])) == [("a",), ("b",)]
    with pytest.raises(DataError, match="line 3: it has no text"):
        read('text\r\na\r\n""\r\nb\r\n', [Column("text")])


def test_a_path_may_be_a_string(tmp_path):
    (tmp_path / "a.csv").write_text("path,label\na.png,cat\n")
    assert _Cells(ReadTable(str(tmp_path / "a.csv"), COLUMNS)) == PETS[:1]


def test_an_unclear_column_is_refused_with_the_param_that_chooses_it(read):
    column = Column("text", ("message", "comment"), param="input.text_column")
    with pytest.raises(DataError, match=r"name 'text' to only one.*input\.text_column"):
        read("message,comment\na,b\n", [column])
