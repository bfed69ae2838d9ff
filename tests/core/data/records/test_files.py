"""Patterns and formats: which files are read, what they hold, and what is said of bad ones."""

import gzip
import shutil
import struct

import hypothesis
import hypothesis.strategies as st
import pytest
import tensorflow as tf
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from lingo.core.data.readers import text
from lingo.core.data.records import formats, source
from lingo.core.nested_map import NestedMap
from lingo.errors import DataError, UserError

TEN_BYTES = [f"{i:010d}".encode() for i in range(50)]  # So each takes 26 in a file.


def Names(pattern):
    return [path.name for part in source.ParsePattern(pattern) for path in part.Paths()]


def test_globs_shards_and_lists(tmp_path):
    shards = [f"s-0000{i}-of-00002.rec" for i in range(2)]
    for name in ["b", "a", ".hidden", "x,[1]", *shards]:
        (tmp_path / name).touch()
    (tmp_path / "c").mkdir()
    assert Names(f"text:{tmp_path}/?") == ["a", "b"]
    assert Names(f"text:{tmp_path}/*") == ["a", "b", *shards, "x,[1]"]
    assert Names(f"tfrecord:{tmp_path}/s@2.rec") == shards
    assert Names(f"text:{tmp_path}/b, {tmp_path}/a,text:{tmp_path}/b") == ["b", "a", "b"]
    assert Names(f"text:{tmp_path}/x,[1]") == ["x,[1]"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("text:{}/trian.txt", "No file matches .*trian.txt. Did you mean train"),
        ("text:{}", r"It is a folder: for the files in it, write .*\*"),
        ("text:{}/none/*", "There is no folder"),
        ("text:{0}/train.txt,{0}/dev*", r"No file matches .*dev\*"),
        ("text:{}/train@3", "lacks 3 of its 3 shards. The first is .*train-00000-of-00003"),
        ("text:gs://bucket/x", "Only local files"),
        ("{}/train.txt", "must be tfrecord: or text:"),
        ("text:", "needs a path"),
        ("text:{0}/train.txt,tfrecord:{0}/train.txt", "give each pattern a weight"),
        ("tfrecord:{}/train.txt", "not the start of a TFRecord file.*text:"),
        ("text:{}/empty", "has no lines"),
    ],
)
def test_a_bad_pattern_fails_at_once(tmp_path, make, pattern, message):
    (tmp_path / "train.txt").write_text("a line of some length\n")
    (tmp_path / "empty").touch()
    with pytest.raises(UserError, match=message):
        make(pattern.format(tmp_path)).Summary()


def test_gzip_is_known_by_content(tmp_path, write, make):
    looks_zipped = b"x" * 0x8B1F
    write("a.gz", [looks_zipped])
    write("b", [b"", b"\0"], "GZIP")
    write("c", [])
    joined = b"".join(write("d", [part], "GZIP").read_bytes() for part in "12")
    (tmp_path / "d").write_bytes(joined)
    records = make(f"tfrecord:{tmp_path}/*").Records(once=True)
    assert records == [looks_zipped, b"", b"\0", b"1", b"2"]


LINES = ["naïve 猫 🙂", "", " two\tcolumns ", "last"]
PLAIN = "\n".join(LINES)
SAVED = {
    "no last line end": PLAIN.encode(),
    "crlf": (PLAIN + "\n").replace("\n", "\r\n").encode(),
    "gzip": gzip.compress(PLAIN.encode()),
    "mark": PLAIN.encode("utf-8-sig"),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "utf-16": gzip.compress(PLAIN.replace("\n", "\r\n").encode("utf-16")),
    "gb18030": PLAIN.encode("gb18030"),
}


@pytest.mark.parametrize("way", SAVED)
def test_text_as_people_save_it(tmp_path, make, way):
    (tmp_path / "a").write_bytes(SAVED[way])
    (tmp_path / "b").write_bytes((PLAIN + "\n").encode())
    encoding = way if way in ("utf-16", "gb18030") else None
    generator = make(f"text:{tmp_path}/a", repeat_count=2, encoding=encoding)
    assert sorted(generator.Records()) == sorted(2 * [line.encode() for line in LINES])
    assert generator.Fingerprint() == make(f"text:{tmp_path}/b").Fingerprint()
    if encoding:
        with pytest.raises(DataError, match=r"line 1: not UTF-8 text.*--encoding"):
            make(f"text:{tmp_path}/a").Fingerprint()


@hypothesis.given(st.text("a\n\r\ufeff\x1a\x85é", max_size=8))
def test_any_text_is_read_as_the_text_reader_reads_it(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(content.encode())
    file = formats.FORMATS["text"].Survey(path)
    lines = list(text.ReadLines(path))
    assert file.count == len(lines)
    if not file.needs_python:
        assert [x.numpy().decode() for x in tf.data.TextLineDataset(str(path))] == lines


@hypothesis.given(st.integers(0, 5 * 26 - 1), st.integers(0, 8))
def test_any_flipped_bit_or_cut_is_placed(tmp_path_factory, at, bit):
    path = tmp_path_factory.getbasetemp() / "any.rec"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in TEN_BYTES[:5]:
            writer.write(record)
    data = bytearray(path.read_bytes())
    if bit == 8:
        hypothesis.assume(at % 26)
        del data[at:]
    else:
        data[at] ^= 1 << bit
    path.write_bytes(data)
    form = formats.FORMATS["tfrecord"]
    with pytest.raises(DataError, match=f"any.rec, record {at // 26 + 1} at byte {at // 26 * 26}:"):
        form.Verify(form.Survey(path))


def test_every_bad_file_is_named(tmp_path, write, make):
    write("a", TEN_BYTES)
    for name, compression in (("b", ""), ("c", "GZIP")):
        path = write(name, TEN_BYTES, compression)
        path.write_bytes(path.read_bytes()[:-5])
    length = struct.pack("<Q", formats.MAX_RECORD_BYTES + 1)
    (tmp_path / "d").write_bytes(length + struct.pack("<I", masked_crc32c(length)))
    with pytest.raises(DataError) as caught:
        make(f"tfrecord:{tmp_path}/*").Summary()
    b, c, d = str(caught.value).splitlines()
    assert f"{tmp_path}/b, record 50 at byte 1274: the file is truncated" in b
    assert c.startswith(f"{tmp_path}/c, record") and "gzip" in c
    assert d.startswith(f"{tmp_path}/d, record 1 at byte 0") and "over the limit" in d


def test_damage_beyond_the_check_is_placed_when_it_is_read(write, make, monkeypatch):
    monkeypatch.setattr(source, "VERIFIED_BYTES", 0)
    path = write("a", TEN_BYTES)
    path.write_bytes(path.read_bytes().replace(TEN_BYTES[40], TEN_BYTES[41]))
    generator = make(f"tfrecord:{path}")
    generator.Fingerprint()
    with pytest.raises(DataError, match="a, record 41 at byte 1040: fails its checksum"):
        generator.Read(20)


def test_a_file_that_shrinks_meanwhile_is_named(write, make):
    generator = make(f"tfrecord:{write('a', TEN_BYTES)}")
    generator.Summary()
    write("a", TEN_BYTES[:3])
    with pytest.raises(DataError, match="a has changed while it was being read"):
        generator.Read(20)


def test_a_record_that_the_processor_fails_on_is_placed(tmp_path, make):
    (tmp_path / "a").write_text("1\n" * 20)
    (tmp_path / "b").write_text("1\n2\nthree\n4\n")
    generator = make(
        f"text:{tmp_path}/*", processor=lambda line: (NestedMap(x=tf.strings.to_number(line)), 1)
    )
    for use in (generator.Summary, lambda: generator.Read(5)):
        with pytest.raises(
            DataError, match=r"b, line 3: the processor fails on it: String.*three$"
        ):
            use()


def test_the_fingerprint_follows_the_records_and_not_their_place(tmp_path, write, make):
    def Fingerprint(path):
        return make(f"tfrecord:{path}").Fingerprint()

    first = Fingerprint(write("a", TEN_BYTES))
    assert first == Fingerprint(shutil.move(tmp_path / "a", tmp_path / "moved"))
    assert first == Fingerprint(write("zipped", TEN_BYTES, "GZIP"))
    assert first != Fingerprint(write("edited", [*TEN_BYTES[:-1], b"x" * 10]))
