import gzip
import io
import os
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from lingo.core.data import arrays
from lingo.errors import DataError

CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}
VALUES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
HTML = b"\n<!DOCTYPE html><title>403 Forbidden</title>"

seeded = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
any_array = hnp.arrays(st.sampled_from(list(CODES)), hnp.array_shapes(min_side=0, max_side=4))


def IdxHeader(*shape, code=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)


def Idx(array):
    kind = array.dtype.str[1:]
    return IdxHeader(*array.shape, code=CODES[kind]) + array.astype(f">{kind}").tobytes()


def Npz(**named):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **named)
    return buffer.getvalue()


def NpzClaiming(shape, body, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive, archive.open("x.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        member.write(body)
    return buffer.getvalue()


def ReadX(path):
    return arrays.ReadNpz(path, ["x"])[0]


def AssertRefused(read, path, words):
    with pytest.raises(DataError, match=words) as caught:
        read(path)
    assert str(path) in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def prefix(path):
    tensors = {"text": tf.constant(["a"]), "x": VALUES, "y": np.float32([1.5])}
    tf.raw_ops.SaveV2(
        prefix=str(path),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    return path


@seeded
@given(array=any_array, zipped=st.booleans())
def test_idx_round_trips_in_native_byte_order(path, array, zipped):
    path.write_bytes(gzip.compress(Idx(array)) if zipped else Idx(array))
    np.testing.assert_array_equal(arrays.ReadIdx(path), array, strict=True)


def test_idx_is_big_endian_and_its_name_does_not_matter(tmp_path):
    path = tmp_path / "unpacked-by-a-browser.gz"
    path.write_bytes(bytes.fromhex("00000b01 00000002 0100 fffe"))
    assert arrays.ReadIdx(path).tolist() == [256, -2]


@seeded
@given(array=any_array, order=st.sampled_from("CF"), endian=st.sampled_from("<>"))
def test_npz_round_trips(path, array, order, endian):
    path.write_bytes(Npz(y=VALUES, x=array.astype(array.dtype.newbyteorder(endian), order)))
    x, y = arrays.ReadNpz(path, ["x", "y"])
    np.testing.assert_array_equal(x, array, strict=True)
    np.testing.assert_array_equal(y, VALUES, strict=True)


BAD_IDX = {
    "is empty": b"",
    "web page": HTML,
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "zip archive": Npz(x=VALUES),
    "not an IDX file": IdxHeader(1, code=0x07) + b"x",
    "within its header": Idx(VALUES)[:9],
    "has 23 of the 24 bytes": Idx(VALUES)[:-1],
    "longer than the 24 bytes": Idx(VALUES) + b"\0",
    "CRC": gzip.compress(Idx(VALUES))[:-8] + bytes(8),
    "limit of 1,073,741,824 bytes": IdxHeader(2**32 - 1, 28, 28),
    "over the limit": IdxHeader(0, 2**32 - 1, 2**32 - 1, 2**32 - 1),
    "no array has such a shape": IdxHeader(*[1] * 200) + b"x",
}
BAD_NPZ = {
    "is empty": b"",
    "web page": HTML,
    "not an .npz archive": Idx(VALUES),
    "lacks x; it holds 'images'": Npz(images=VALUES),
    "nothing is unpickled": Npz(x=np.array([{}])),
    "has 3 of the 4 bytes": NpzClaiming((4,), b"abc"),
    "longer than the 4 bytes": NpzClaiming((4,), b"abcde"),
    "over the limit": NpzClaiming((10**15,), b""),
    "no array has such a shape": NpzClaiming((-1,), b""),
    "oddly compressed": NpzClaiming((1,), b"a", zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("words", BAD_IDX)
def test_bad_idx_is_explained(path, words):
    path.write_bytes(BAD_IDX[words])
    AssertRefused(arrays.ReadIdx, path, words)


@pytest.mark.parametrize("words", BAD_NPZ)
def test_bad_npz_is_explained(path, words):
    path.write_bytes(BAD_NPZ[words])
    AssertRefused(ReadX, path, words)


@pytest.mark.parametrize("read", [arrays.ReadIdx, ReadX])
def test_what_cannot_be_opened_is_explained(path, read, monkeypatch):
    AssertRefused(read, path, "does not exist")
    AssertRefused(read, path.parent, "not a regular file")
    os.mkfifo(path)
    AssertRefused(read, path, "not a regular file")

    def Deny(*_):  # File modes do not stop root, who runs the tests in a container.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "open", Deny)
    AssertRefused(read, Path(__file__), "Permission denied")


SAMPLES = {
    "idx": (arrays.ReadIdx, Idx(VALUES)),
    "gzip": (arrays.ReadIdx, gzip.compress(Idx(VALUES), mtime=0)),
    "npz": (ReadX, Npz(x=VALUES)),
}


@pytest.mark.parametrize("form", SAMPLES)
def test_every_truncation_is_refused(path, form):
    read, content = SAMPLES[form]
    for length in range(len(content)):
        path.write_bytes(content[:length])
        AssertRefused(read, path, "again")


@pytest.mark.parametrize("form", ["gzip", "npz"])
def test_no_flipped_bit_changes_the_values_unnoticed(path, form):
    read, content = SAMPLES[form]
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(read(path), VALUES)
        except DataError as error:
            assert str(path) in str(error)


@seeded
@given(code=st.sampled_from(list(CODES.values())), rank=st.integers(0, 4), rest=st.binary())
def test_any_idx_header_is_read_exactly_or_refused(path, code, rank, rest):
    content = bytes([0, 0, code, rank]) + rest
    path.write_bytes(content)
    try:
        assert Idx(arrays.ReadIdx(path)) == content
    except DataError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("read", "make", "words"),
    [
        (arrays.ReadIdx, lambda zeros: gzip.compress(IdxHeader(4) + zeros, 1), "longer than"),
        (arrays.ReadIdx, lambda _: IdxHeader(arrays.MAX_BYTES), "truncated"),
        (ReadX, lambda zeros: NpzClaiming((4,), zeros), "longer than"),
        (
            lambda path: arrays.ReadNpz(path, ["x"], max_bytes=1000),
            lambda zeros: NpzClaiming((len(zeros),), zeros),
            "unpacks to .* limit of 1,000 bytes",
        ),
    ],
)
def test_bombs_and_false_claims_take_no_memory(path, read, make, words):
    path.write_bytes(make(bytes(20 << 20)))
    tracemalloc.start()
    try:
        AssertRefused(read, path, words)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00000-of-00001"])
def test_checkpoint_is_read_by_any_of_its_names(prefix, suffix):
    y, x = arrays.ReadCheckpoint(Path(f"{prefix}{suffix}"), ["y", "x"])
    np.testing.assert_array_equal(x, VALUES, strict=True)
    assert y.tolist() == [1.5]


def test_checkpoint_is_read_from_a_folder_whose_name_looks_like_a_pattern(prefix):
    folder = prefix.parent / "mnist [copy]"
    folder.mkdir()
    for file in prefix.parent.glob("data.*"):
        file.rename(folder / file.name)
    np.testing.assert_array_equal(arrays.ReadCheckpoint(folder / "data", ["x"])[0], VALUES)


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
@pytest.mark.parametrize("content", [None, b"", HTML, b"\1" * 200], ids=lambda c: repr(c)[:9])
def test_damaged_checkpoint_is_explained(prefix, suffix, content):
    file = Path(f"{prefix}{suffix}")
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    AssertRefused(lambda p: arrays.ReadCheckpoint(p, ["x"]), prefix, "again|does not exist")


def test_checkpoint_with_other_content_is_explained(prefix):
    AssertRefused(lambda p: arrays.ReadCheckpoint(p, ["z"]), prefix, "lacks z; it holds 'text'")
    AssertRefused(lambda p: arrays.ReadCheckpoint(p, ["text"]), prefix, "holds strings")
    AssertRefused(lambda p: arrays.ReadCheckpoint(p, ["x"], max_bytes=23), prefix, "limit of 23")
