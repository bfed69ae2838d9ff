"""A cache on disk for arrays that are slow to compute. They are mapped into memory."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import numpy.typing as npt

from lingo.errors import RunError

Arrays = dict[str, np.ndarray]

MAX_BYTES = 20 << 30
MAX_DAYS = 30
_DAY = 24 * 3600
_COUNTS = "counts.json"
_COMMIT_SECONDS = 5.0


def UserFolder() -> Path:
    """Returns the folder in which lingo keeps whatever it can fetch or compute again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lingo"


def Stamp(paths: Iterable[str]) -> str:
    """A digest that changes whenever one of the files is changed, replaced or removed."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path) + b"\0")
        with contextlib.suppress(OSError):  # The check of the file says what is wrong with it.
            s = os.stat(path)  # noqa: PTH116  Making a Path would take longer than the call.
            digest.update(b"%d %d %d %d\0" % (s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino))
    return digest.hexdigest()


def Fetch(
    key: object,
    dtypes: Mapping[str, npt.DTypeLike],
    produce: Callable[[], Iterable[Mapping[str, npt.ArrayLike]]],
    is_valid: Callable[[Arrays], bool] = lambda _: True,
) -> Arrays:
    """Returns the flat, read-only arrays cached under a key, producing them if need be.

    Args:
        key: Plain values that say all that the arrays depend on, apart from lingo's own code.
        dtypes: The dtype of each array, by name.
        produce: Yields values to append to the arrays, by name, so they need not fit in memory.
        is_valid: Whether arrays may be reused. New arrays that fail it are returned but not cached.
    """
    entry = _Entry(key)
    root = entry.parent
    with contextlib.suppress(OSError, ValueError, KeyError):  # It is absent or damaged.
        if is_valid(arrays := _Open(entry, dtypes)):
            os.utime(entry / _COUNTS)
            return arrays
    _Prune(root)
    with _Writing(root):
        partial = Path(tempfile.mkdtemp(dir=root))
    try:
        _Write(partial, dtypes, produce())
        if is_valid(arrays := _Open(partial, dtypes)):
            shutil.rmtree(entry, ignore_errors=True)
            with contextlib.suppress(OSError):  # Another process has just kept the same.
                partial.rename(entry)
        return arrays
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class Rows:
    """A float32 table that is cached under a key. If filling it is interrupted, that resumes.

    Rows are read from the file and not mapped, so reading many of them takes no lasting memory.

    Args:
        key: As for `Fetch`.
        shape: That of the whole table.
        produce: Yields blocks of rows from a given row on, which is 0 or the end of a block.
    """

    def __init__(
        self, key: object, shape: tuple[int, ...], produce: Callable[[int], Iterable[np.ndarray]]
    ) -> None:
        self.shape, self._entry = shape, _Entry([key, shape])
        self._row_bytes = math.prod(shape[1:]) * np.float32().itemsize
        self._lock = threading.Lock()
        with _Writing(self._entry.parent):
            self._entry.mkdir(exist_ok=True)
            (self._entry / "rows").touch()
            self._file = (self._entry / "rows").open("r+b")
        weakref.finalize(self, self._file.close)
        if (done := self._CountKept()) < shape[0]:
            _Prune(self._entry.parent)
            self._Fill(done, produce(done))

    def Read(self, indices: np.ndarray) -> np.ndarray:
        """The rows at these indices."""
        rows = np.empty([len(indices), *self.shape[1:]], np.float32)
        with self._lock:
            for row, index in zip(rows, indices.tolist(), strict=True):
                self._file.seek(index * self._row_bytes)
                if self._file.readinto(row.data) < self._row_bytes:
                    raise RunError(f"{self._entry} was cut short while in use. Run again.")
        return rows

    def _CountKept(self) -> int:
        """Returns how many rows are already safely on disk."""
        with contextlib.suppress(OSError, ValueError):  # It is absent or damaged.
            done = int((self._entry / _COUNTS).read_text("utf-8"))
            if 0 <= done * self._row_bytes <= self._file.seek(0, os.SEEK_END):
                return done
        return 0

    def _Fill(self, done: int, blocks: Iterable[np.ndarray]) -> None:
        """Writes the rows after the first `done`.

        Another process may be doing the same. That is harmless, since it writes the same bytes to
        the same places.
        """
        self._file.seek(done * self._row_bytes)
        due = time.monotonic() + _COMMIT_SECONDS
        for block in blocks:
            done += len(block)
            with _Writing(self._entry.parent):
                self._file.write(np.asarray(block, np.float32).tobytes())
                if done == self.shape[0] or time.monotonic() >= due:
                    self._Commit(done)
                    due = time.monotonic() + _COMMIT_SECONDS

    def _Commit(self, done: int) -> None:
        """Syncs the rows and then records their count, so that it is right after a power cut."""
        self._file.flush()
        os.fsync(self._file.fileno())
        partial = self._entry / f"{_COUNTS}.{os.getpid()}"
        partial.write_text(str(done), "utf-8")
        partial.replace(self._entry / _COUNTS)


def _Entry(key: object) -> Path:
    return _Root() / hashlib.sha256(ascii([key, _CodeStamp()]).encode()).hexdigest()[:32]


def _Write(
    entry: Path, dtypes: Mapping[str, npt.DTypeLike], parts: Iterable[Mapping[str, npt.ArrayLike]]
) -> None:
    """Appends each part's arrays to one file per name, and writes the file of counts last."""
    counts = dict.fromkeys(dtypes, 0)
    for part in parts:
        for name, values in part.items():
            array = np.asarray(values, dtypes[name])
            counts[name] += array.size
            with _Writing(entry.parent), (entry / name).open("ab") as file:
                file.write(array.tobytes())
    with _Writing(entry.parent):
        for name in dtypes:  # A power cut must not leave an entry that looks whole and is not.
            with (entry / name).open("ab") as file:
                os.fsync(file.fileno())
        (entry / _COUNTS).write_text(json.dumps(counts), "utf-8")


def _Open(entry: Path, dtypes: Mapping[str, npt.DTypeLike]) -> Arrays:
    counts = json.loads((entry / _COUNTS).read_text("utf-8"))
    return {
        name: np.asarray(np.memmap(entry / name, dtype, "r", shape=counts[name]))
        if counts[name]
        else np.zeros(0, dtype)
        for name, dtype in dtypes.items()
    }


def _Root() -> Path:
    """Returns the cache's folder. Only its owner may read it, since it holds the user's data."""
    root = UserFolder() / "catalogue"
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root if os.access(root, os.W_OK) else Path(_Scratch().name)


@functools.cache
def _Scratch() -> tempfile.TemporaryDirectory[str]:
    """Returns a folder that serves as this process's cache, if the real one is read-only."""
    return tempfile.TemporaryDirectory(prefix="lingo-", ignore_cleanup_errors=True)


@functools.cache
def _CodeStamp() -> str:
    """Returns a digest that changes with lingo's source files, to invalidate the cache."""
    package = Path(__file__).parents[3]
    return Stamp(sorted(map(str, package.rglob("*.py"))))


def _Prune(root: Path) -> None:
    """Removes the entries that were used longest ago, but none that was used today."""
    entries = []
    for entry in root.iterdir():
        with contextlib.suppress(OSError):  # Another process is removing it.
            stats = [path.stat() for path in (entry, *entry.iterdir())]
            age = time.time() - max(stat.st_mtime for stat in stats)
            entries.append((age, sum(stat.st_size for stat in stats), entry))
    total = 0
    for age, size, entry in sorted(entries):
        total += size
        if age > MAX_DAYS * _DAY or (total > MAX_BYTES and age > _DAY):
            shutil.rmtree(entry, ignore_errors=True)


@contextlib.contextmanager
def _Writing(root: Path) -> Iterator[None]:
    """Turns a failure to write into the cache into a RunError that names the cure."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write the checked data to {root}: {error.strerror}. Make room, or name "
            "another folder in XDG_CACHE_HOME."
        ) from None
