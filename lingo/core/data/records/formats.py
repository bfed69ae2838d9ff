"""The formats of record files. Python checks a file once; TensorFlow then reads it at speed."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import gzip
import inspect
import io
import itertools
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from lingo.core.data.readers import text
from lingo.errors import DataError

MAX_RECORD_BYTES = 1 << 30
"""Half of what a protocol buffer can hold."""

_FRAME_BYTES = 16  # A record's length and that length's checksum before it, its own after it.
_BLOCK_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class RecordFile:
    """What checking a file found."""

    path: Path
    count: int
    digest: int
    """A checksum of the records, whichever way they are compressed or encoded."""
    compression: str
    """The file's compression, as TensorFlow names it."""
    needs_python: bool = False
    """Whether TensorFlow's own reader would misread it."""


class Format(abc.ABC):
    """One type of file, as a pattern's prefix names it."""

    UNIT: str
    """What its records are called."""

    def WithEncoding(self, encoding: str | None) -> Format:
        """The format that reads files in this encoding, which only text has."""
        return self

    @abc.abstractmethod
    def Survey(self, path: Path) -> RecordFile:
        """Counts a file's records. Raises DataError if it is truncated or of another format."""

    def Verify(self, file: RecordFile) -> None:  # noqa: B027 (Not every format has checksums.)
        """Raises DataError for damage that only the records' checksums show."""

    @abc.abstractmethod
    def Read(self, path: tf.Tensor, compression: tf.Tensor, in_python: bool) -> tf.data.Dataset:
        """A file's records, as strings."""

    @abc.abstractmethod
    def Place(self, path: Path, index: int) -> str:
        """Where a record is, for a message."""


class _TfRecord(Format):
    UNIT = "records"

    def Survey(self, path: Path) -> RecordFile:
        count = digest = 0
        for checksum, _ in _Frames(path):
            count, digest = count + 1, zlib.crc32(checksum, digest)
        return RecordFile(path, count, digest, _Compression(path))

    def Verify(self, file: RecordFile) -> None:
        # The only reader that needs neither a graph nor eager execution, less its deprecation note.
        read = inspect.unwrap(tf.compat.v1.io.tf_record_iterator)
        index = 0
        try:
            for _ in read(os.fsencode(file.path), file.compression):
                index += 1
        except tf.errors.DataLossError:
            raise _Damaged(self.Place(file.path, index), "fails its checksum") from None

    def Read(self, path: tf.Tensor, compression: tf.Tensor, in_python: bool) -> tf.data.Dataset:
        records = tf.raw_ops.TFRecordDataset(
            filenames=path, compression_type=compression, buffer_size=1 << 18
        )
        return tf.data.experimental.from_variant(records, tf.TensorSpec([], tf.string))

    def Place(self, path: Path, index: int) -> str:
        offset = max((end for _, end in itertools.islice(_Frames(path), index)), default=0)
        return _RecordPlace(path, index, offset)


@dataclasses.dataclass(frozen=True)
class _Text(Format):
    UNIT = "lines"

    encoding: str | None = None

    def WithEncoding(self, encoding: str | None) -> Format:
        return _Text(encoding)

    def Survey(self, path: Path) -> RecordFile:
        count = digest = 0
        for lines in _LineBlocks(path, self.encoding):
            count, digest = count + len(lines), zlib.crc32(b"\n".join([*lines, b""]), digest)
        # TensorFlow splits bytes at line feeds, and drops every carriage return.
        theirs, last = 0, b"\n"
        with _Opened(path) as file:
            while block := file.read(_BLOCK_BYTES):
                block = block.replace(b"\r", b"")
                theirs, last = zlib.crc32(block, theirs), block[-1:] or last
        theirs = theirs if last == b"\n" else zlib.crc32(b"\n", theirs)
        return RecordFile(path, count, digest, _Compression(path), needs_python=theirs != digest)

    def Read(self, path: tf.Tensor, compression: tf.Tensor, in_python: bool) -> tf.data.Dataset:
        if not in_python:
            return tf.data.TextLineDataset(path, compression)

        def Blocks(name: bytes) -> Iterator[np.ndarray]:
            blocks = _LineBlocks(Path(os.fsdecode(name)), self.encoding)
            return (np.array(lines, object) for lines in blocks)

        spec = tf.TensorSpec([None], tf.string)
        return tf.data.Dataset.from_generator(Blocks, args=[path], output_signature=spec).unbatch()

    def Place(self, path: Path, index: int) -> str:
        return f"{path}, line {index + 1}"


FORMATS: dict[str, Format] = {"tfrecord": _TfRecord(), "text": _Text()}


def _LineBlocks(path: Path, encoding: str | None) -> Iterator[list[bytes]]:
    lines = map(str.encode, text.ReadLines(path, encoding=encoding))
    while block := list(itertools.islice(lines, 256)):
        yield block


def _Frames(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each record's stored checksum and the offset of its end, without reading its data."""
    index = offset = 0
    try:
        with _Opened(path) as file:
            header = file.read(12)
            if header and not _IsHeader(header):
                raise DataError(
                    f"{_RecordPlace(path, 0, 0)}: not the start of a TFRecord file. It is damaged "
                    "or of another format. For lines of text, start the pattern with text:."
                )
            while header:
                length = int.from_bytes(header[:8], "little")
                if len(header) < 12 or length > MAX_RECORD_BYTES:
                    raise _BadFrame(_RecordPlace(path, index, offset), header)
                file.seek(length, os.SEEK_CUR)
                tail = file.read(_FRAME_BYTES)
                # A wrong length would otherwise be blamed on whatever it points at.
                if len(tail) < 4 or not _IsHeader(header):
                    raise _BadFrame(_RecordPlace(path, index, offset), header)
                index, offset, header = index + 1, offset + length + _FRAME_BYTES, tail[4:]
                yield tail[:4], offset
    except (gzip.BadGzipFile, EOFError, zlib.error):
        place = _RecordPlace(path, index, offset)
        raise _Damaged(place, "the gzip stream breaks off here or soon after") from None


def _BadFrame(place: str, header: bytes) -> DataError:
    """Returns the error for a record whose header is damaged, too large or cut short."""
    if len(header) == 12 and not _IsHeader(header):
        return _Damaged(place, "its length fails its checksum")
    if len(header) == 12 and (length := int.from_bytes(header[:8], "little")) > MAX_RECORD_BYTES:
        return DataError(
            f"{place}: {length:,} bytes are over the limit of {MAX_RECORD_BYTES:,} a record. "
            "Split the example."
        )
    return _Damaged(place, "the file is truncated")


def _Damaged(place: str, fault: str) -> DataError:
    return DataError(f"{place}: {fault}. Copy or write the file again, or leave it out.")


def _RecordPlace(path: Path, index: int, offset: int) -> str:
    return f"{path}, record {index + 1} at byte {offset}"


@functools.lru_cache(1 << 12)  # Lengths recur.
def _IsHeader(header: bytes) -> bool:
    """Whether 12 bytes are a length and its masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in header[:8]:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return header[8:] == struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def _CrcOfByte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    return crc


_CRC_TABLE = list(map(_CrcOfByte, range(256)))


def _Compression(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(12)
    # A first record of 35,615 bytes starts with gzip's two magic ones.
    return "GZIP" if head.startswith(b"\x1f\x8b") and not _IsHeader(head) else ""


@contextlib.contextmanager
def _Opened(path: Path) -> Iterator[io.BufferedReader]:
    with (gzip.open if _Compression(path) else io.FileIO)(path) as raw:
        yield io.BufferedReader(raw, 1 << 16)
