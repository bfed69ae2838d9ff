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
from lingo.errors import DataError, UserError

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
        assert read(gzip.compress(data) if zipped else data, encoding=mark) == lines


@QUICK
@given(
    st.lists(LINE, min_size=1, max_size=5),
    st.sampled_from(["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]),
    st.sampled_from([None, "cp1252", "latin-1"]),
)
def test_wide_text_is_read_only_when_it_is_named(read, lines, encoding, other):
    data = "".join(f"a{line}\n" for line in lines).encode(encoding)
    assert read(data, encoding=encoding) == [f"a{line}" for line in lines]
    with pytest.raises(text_files.EncodingError, match=r"corpus\.txt, line \d.*--encoding"):
        read(data, encoding=other)


@QUICK
@given(
    st.lists(st.text("aż猫", max_size=9), max_size=30),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(
        [
            ("utf-8", "utf-8", b"\xb9"),
            ("utf-8-sig", "utf-8", b"\xe7\x8c"),
            ("utf-16", "utf-16-be", b"\xdc\x00"),
            ("gb18030", "gb18030", b"\xff"),
        ]
    ),
    st.integers(32, 50),
)
def test_a_bad_byte_is_named_with_its_line(read, lines, newline, case, block):
    named, saved_as, bad = case
    data = ("\ufeff" + "".join(line + newline for line in ["a", *lines])).encode(saved_as)
    with (
        mock.patch.object(text_files, "_BLOCK_BYTES", block),
        pytest.raises(text_files.EncodingError, match=f"line {len(lines) + 2}: .*0x{bad[0]:X}"),
    ):
        read(data + bad + "tail".encode(saved_as), encoding=named)


@QUICK
@given(
    st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b"\xef\xbb\xbf"]),
    st.binary(max_size=60),
    st.sampled_from([None, "utf-16", "utf-16-le", "utf-32", "cp1252", "shift_jis", "iso2022_jp"]),
)
def test_any_bytes_are_read_or_refused(read, start, rest, encoding):
    try:
        lines = read(start + rest, encoding=encoding)
        assert not any("\n" in line or "\0" in line for line in lines)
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
    ],
)
def test_what_ends_a_line(read, data, lines):
    assert read(data) == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ok\r\n" * 50_000 + b"caf\xe9\n", r"line 50001: not UTF-8 text \(byte 0xE9\)"),
        ("a\nksiążka".encode("cp1250"), "line 2: not UTF-8 text.*with --encoding"),
        ("a\nb".encode("utf-16"), r"line 1: not UTF-8 text.*--encoding=utf-16\."),
        ("a\nb".encode("utf-32"), r"line 1: not UTF-8 text.*--encoding=utf-32\."),
        ("café\n".encode("utf-16-le"), "line 1: a NUL byte.*--encoding=utf-16-le"),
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


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ("książka".encode("utf-8-sig"), "cp1250", "mark of UTF-8. --encoding is for every file"),
        ("\ufeffbook".encode("utf-16-le"), "utf-16-be", "mark of UTF-16.*--encoding=utf-16"),
        (b"book", "utf-16", "lacks the byte-order mark.*--encoding=utf-16-le"),
    ],
    ids=itertools.count(),
)
def test_a_stated_encoding_must_agree_with_the_mark(read, data, encoding, message):
    with pytest.raises(text_files.EncodingError, match=rf"corpus\.txt, line 1: .*{message}"):
        read(data, encoding=encoding)


@pytest.mark.parametrize("name", ["", "ansi", "base64", "rot13", "unicode_escape", "undefined"])
def test_only_encodings_of_text_are_taken(read, name):
    with pytest.raises(UserError, match="not an encoding of text"):
        read(b"text", encoding=name)


def test_the_flag_is_not_offered_for_a_file_that_it_does_not_reach(tmp_path):
    (path := tmp_path / "params.txt").write_text("train.max_steps:1", "utf-16")
    with pytest.raises(DataError, match=r"params\.txt, line 1: .*UTF-16\. Save it as UTF-8\.$"):
        text_files.ReadText(path)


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
