"""A file's lines must come back the same however it was saved."""

import gzip
import itertools
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lingo.core import text_files
from lingo.core.data.readers.text import MAX_LINE_CHARS, ReadLines
from lingo.errors import DataError

QUICK = settings(max_examples=200, derandomize=True, deadline=None)
LINE = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff\x1a"), max_size=12)
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "corpus.txt"

    def Read(data, **options):
        path.write_bytes(data)
        return list(ReadLines(path, **options))

    return Read


@QUICK
@given(
    st.lists(LINE, max_size=20),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    st.sampled_from([None, *MARKED]),
    st.integers(32, 50),
    st.booleans(),
)
@example([""] * 40, "\r\n", None, 32, False)
def test_lines_survive_any_way_of_saving(read, lines, newline, mark, block, zipped):
    lines = ["a", *lines]
    text = "".join(line + newline for line in lines)
    data = f"\ufeff{text}".encode(mark) if mark else text.encode()
    with mock.patch.object(text_files, "_BLOCK_BYTES", block):  # Ends of blocks fall everywhere.
        assert read(gzip.compress(data) if zipped else data) == lines


@QUICK
@given(st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b"\xef\xbb\xbf"]), st.binary(max_size=60))
def test_any_bytes_are_read_or_refused(read, start, rest):
    try:
        assert not any("\n" in line or "\0" in line for line in read(start + rest))
    except DataError as error:
        assert "corpus.txt" in str(error)


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"", []),
        (b"\xef\xbb\xbf", []),
        (b"\n\nlast", ["", "", "last"]),
        (b"a\r\nb\nc\r\n\x1a", ["a", "b", "c"]),
        (b"a\rstill a\nb\n", ["a\rstill a", "b"]),
        ("a\u2028b\x0cc\x85d\n".encode(), ["a\u2028b\x0cc\x85d"]),
        ("\ufeffone\n\ufefftwo\n".encode(), ["one", "two"]),
        ("no mark\n".encode("utf-16-le"), ["no mark"]),
        ("no mark\n".encode("utf-16-be"), ["no mark"]),
    ],
)
def test_what_ends_a_line(read, data, lines):
    assert read(data) == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ok\r\n" * 50_000 + b"caf\xe9\n", r"line 50001: not UTF-8 text \(byte 0xE9\)"),
        ("a\nb\nc".encode("utf-16")[:-1], "line 3: not UTF-16-LE"),
        (b"fine text\nmore of it\n\0\0", "line 3: a NUL byte"),
        (gzip.compress(b"text\n" * 100)[:-6], "truncated gzip"),
        (b"PK\x03\x04", "a workbook"),
    ],
    ids=itertools.count(),
)
def test_a_fault_is_named_with_its_line(read, data, message):
    with pytest.raises(DataError, match=rf"corpus\.txt.*{message}"):
        read(data)


def test_a_stated_encoding(read):
    assert read("Привет\n".encode("cp1251"), encoding="cp1251") == ["Привет"]


def test_a_long_line_is_refused_before_its_end_is_read(read):
    assert read(b"abc\n", max_chars=3) == ["abc"]
    with pytest.raises(DataError, match="line 2: over the limit of 16,777,216 characters"):
        read(b"short\n" + b"x" * (MAX_LINE_CHARS + 200_000) + b"\xff")


def test_a_missing_file(tmp_path):
    with pytest.raises(DataError, match=r"Cannot read .*gone\.txt: No such file"):
        list(ReadLines(tmp_path / "gone.txt"))


def test_the_readers_need_no_tensorflow(pytestconfig):
    code = "import sys, lingo.core.data.readers.table; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath)
