"""Reads whole arrays from IDX files, NumPy archives and TensorFlow checkpoints.

These files come from users, so nothing in them is trusted: a size is checked before memory is
taken for it, nothing is unpickled, and every fault is a `DataError` that names the file.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import math
import re
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from lingo.core import text_files
from lingo.errors import DataError

# The most that one array may unpack to. Twice EMNIST's largest file, yet reached within seconds.
MAX_BYTES = 1 << 30

_CHUNK_BYTES = 1 << 20
_MAX_RANK = 32
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK"
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPY_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_CHECKPOINT_SUFFIX = re.compile(r"\.(index|data-\d+-of-\d+)$")
_CURE = "Download or copy it again."

_Stream = IO[bytes] | io.BufferedIOBase


def ReadIdx(path: Path, *, max_bytes: int = MAX_BYTES) -> np.ndarray:
    """Returns the array in an IDX file, MNIST's format, in this machine's byte order.

    Whether the file is gzipped is told from its content, as browsers unpack without renaming.
    """
    with _Open(path) as (file, head):
        stream = gzip.GzipFile(fileobj=file) if head.startswith(_GZIP_MAGIC) else file
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES or not magic[3]:
            if magic.startswith(_ZIP_MAGIC):
                raise DataError(f"{path} is a zip archive, not an IDX file. Unpack it first.")
            raise DataError(f"{path} is not an IDX file: it starts with {magic!r}. {_CURE}")
        rank = magic[3]
        sizes = stream.read(4 * rank)
        if len(sizes) < 4 * rank:
            raise DataError(f"{path} is truncated within its header. {_CURE}")
        shape = struct.unpack(f">{rank}I", sizes)
        return _ReadValues(stream, shape, np.dtype(_IDX_DTYPES[magic[2]]), str(path), max_bytes)


def ReadNpz(path: Path, names: Sequence[str], *, max_bytes: int = MAX_BYTES) -> list[np.ndarray]:
    """Returns the named arrays of an archive written by `np.savez` or `np.savez_compressed`."""
    with _Open(path) as (file, head):
        if not head.startswith(_ZIP_MAGIC):
            raise DataError(f"{path} is not an .npz archive: it starts with {head[:4]!r}. {_CURE}")
        with zipfile.ZipFile(file) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            _CheckNames(path, names, members)
            return [
                _ReadMember(archive, members[name], f"{name} in {path}", max_bytes)
                for name in names
            ]


def ReadCheckpoint(
    prefix: Path, names: Sequence[str], *, max_bytes: int = MAX_BYTES
) -> list[np.ndarray]:
    """Returns the named tensors of a checkpoint, given its prefix or any one of its files."""
    prefix = CheckpointPrefix(prefix)
    with _Open(Path(f"{prefix}.index")):
        pass  # Says why an index cannot be read more plainly than TensorFlow, and sooner.

    import tensorflow as tf  # Takes seconds, which readers of the other formats need not pay.

    try:
        with WithoutWildcards(prefix) as literal:
            reader = tf.train.load_checkpoint(literal)
            shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
            _CheckNames(prefix, names, shapes)
            for name in names:
                if dtypes[name] == tf.string:
                    raise DataError(f"{name} in {prefix} holds strings. Save it as numbers.")
                _CheckSize(shapes[name], dtypes[name].size, f"{name} in {prefix}", max_bytes)
            return [np.asarray(reader.get_tensor(name)) for name in names]
    except (tf.errors.OpError, RuntimeError, IndexError) as error:
        raise DataError(
            f"The checkpoint {prefix} is damaged or incomplete ({_FirstLine(error)}).\n"
            "Copy its .index and .data-* files again."
        ) from error


def CheckpointPrefix(path: Path) -> Path:
    """Returns the prefix that TensorFlow knows a checkpoint by.

    >>> CheckpointPrefix(Path("mnist.data-00000-of-00001")).name
    'mnist'
    """
    return Path(_CHECKPOINT_SUFFIX.sub("", str(path)))


@contextlib.contextmanager
def WithoutWildcards(prefix: Path) -> Iterator[str]:
    """Yields a name for `prefix` that TensorFlow, which takes it for a pattern, will find."""
    prefix = prefix.absolute()
    if not re.search(r"[][*?\\]", prefix.parent.as_posix()):
        yield str(prefix)
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "folder")
        link.symlink_to(prefix.parent)
        yield str(link / prefix.name)


@contextlib.contextmanager
def _Open(path: Path) -> Iterator[tuple[IO[bytes], bytes]]:
    """Yields the file and its first bytes, and turns failures to read it into `DataError`s."""
    try:
        # Checked first, because opening a named pipe would wait for ever.
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is not a regular file. Give the path of the data file.")
        with path.open("rb") as file:
            head = file.read(64)
            _RefuseFailedDownload(path, head)
            file.seek(0)
            yield file, head
    except FileNotFoundError as error:
        raise DataError(f"{path} does not exist. Check the path, or download it.") from error
    except EOFError as error:
        raise DataError(f"{path} is truncated. {_CURE}") from error
    except (
        gzip.BadGzipFile,
        zipfile.BadZipFile,
        zlib.error,
        NotImplementedError,  # How zipfile answers a version or flag that it does not know.
        UnicodeDecodeError,
    ) as error:
        raise DataError(f"{path} is truncated or damaged ({_FirstLine(error)}). {_CURE}") from error
    except OSError as error:
        reason = error.strerror or error
        raise DataError(f"Cannot read {path}: {reason}. Check it and its permissions.") from error


def _RefuseFailedDownload(path: Path, head: bytes) -> None:
    """Refuses an empty file, a web page or a Git LFS pointer, as a failed download leaves."""
    if not head:
        raise DataError(f"{path} is empty. {_CURE}")
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise DataError(
            f"{path} is a web page, not data: a server probably answered with an error. {_CURE}"
        )
    text_files.RefuseLfsPointer(path, head)


def _CheckNames(path: Path, wanted: Sequence[str], present: Collection[str]) -> None:
    if missing := [name for name in wanted if name not in present]:
        shown = ", ".join(map(repr, sorted(present)[:8])) + (", ..." if len(present) > 8 else "")
        raise DataError(
            f"{path} lacks {', '.join(missing)}; it holds {shown or 'nothing'}. "
            "Check that it is the right file."
        )


def _CheckSize(shape: Sequence[int], item_bytes: int, what: str, max_bytes: int) -> None:
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
        raise DataError(f"{what} has a damaged header: no array has such a shape. {_CURE}")
    # An empty axis must not hide absurd ones beside it, which NumPy would refuse.
    if math.prod(size or 1 for size in shape) * item_bytes > max_bytes:
        raise DataError(
            f"{what} claims the shape {list(shape)}, which is over the limit of {max_bytes:,} "
            "bytes for one array. If it is not damaged, split it."
        )


def _ReadMember(
    archive: zipfile.ZipFile, info: zipfile.ZipInfo, what: str, max_bytes: int
) -> np.ndarray:
    """Reads one `.npy` file of an archive. `what` names it in messages."""
    # zipfile unpacks the other methods without bound, and NumPy never writes them.
    encrypted = info.flag_bits & 1
    if encrypted or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(f"{what} is encrypted or oddly compressed. Save it with np.savez.")
    if info.file_size > max_bytes + _CHUNK_BYTES:  # Leaves room for the header.
        raise DataError(
            f"{what} unpacks to {info.file_size:,} bytes, which is over the limit of "
            f"{max_bytes:,} bytes for one array. If it is not damaged, split it."
        )
    with archive.open(info) as stream:
        try:
            read_header = _NPY_HEADER_READERS[np.lib.format.read_magic(stream)]
            shape, fortran_order, dtype = read_header(stream)
        except (KeyError, SyntaxError, TypeError, ValueError, tokenize.TokenError) as error:
            raise DataError(f"{what} is not a NumPy array, or is damaged. {_CURE}") from error
        if dtype.kind not in "biufc":
            raise DataError(
                f"{what} holds {dtype} values, and only numbers are read (nothing is unpickled). "
                "Save it as a numeric array."
            )
        if fortran_order:
            return _ReadValues(stream, shape[::-1], dtype, what, max_bytes).T
        return _ReadValues(stream, shape, dtype, what, max_bytes)


def _ReadValues(
    stream: _Stream, shape: Sequence[int], dtype: np.dtype[Any], what: str, max_bytes: int
) -> np.ndarray:
    """Reads the rest of `stream`, which must be exactly one array."""
    _CheckSize(shape, dtype.itemsize, what, max_bytes)
    expected = math.prod(shape) * dtype.itemsize
    # Memory grows with what is there, not with what is claimed. Asking for one byte more finds
    # a surplus without unpacking it, and makes gzip and zipfile verify their checksums.
    data = bytearray()
    while chunk := stream.read(min(_CHUNK_BYTES, expected + 1 - len(data))):
        data += chunk
    if len(data) != expected:
        fault = "longer than" if len(data) > expected else f"truncated: it has {len(data):,} of"
        raise DataError(
            f"{what} is {fault} the {expected:,} bytes that its shape {list(shape)} needs. {_CURE}"
        )
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _FirstLine(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
