"""Writes files safely against a crash, and tells lingo's files from the user's. No TensorFlow."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from lingo.core import locks
from lingo.core.runtime import tf_errors
from lingo.errors import RunError

_NO_SYNC = (errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)

MANIFEST_NAME = ".lingo-manifest"


@contextlib.contextmanager
def Writing(path: Path, *other_errors: type[Exception]) -> Iterator[None]:
    """Turns a failure of the disk into an error that names `path` and the cure.

    It also raises at once if this process has lost the lock on its run's folder.
    """
    failures: tuple[type[Exception], ...] = (OSError, *other_errors)
    try:
        locks.CheckHeld()
        yield
    except failures as error:
        raise RunError(
            f"Cannot write {path}: {tf_errors.Reason(error)}\nEarlier checkpoints are whole. "
            "Make room or mend the folder, and run the same command again."
        ) from None


def Sync(path: Path) -> None:
    """Waits until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such call for a folder: their server keeps its list.
        if not (path.is_dir() and error.errno in _NO_SYNC):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _Staged(path: Path) -> Iterator[Path]:
    """A file that takes the place of `path` once the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # Two jobs may write it.
    try:
        yield partial
        Sync(partial)
        locks.CheckHeld()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def Replacing(path: Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` once the block ends without an error."""
    with _Staged(path) as partial, partial.open("w", encoding="utf-8") as file:
        yield file


def WriteBytes(path: Path, content: bytes) -> None:
    with Writing(path), _Staged(path) as partial:
        partial.write_bytes(content)


def WriteText(path: Path, text: str) -> None:
    with Writing(path), Replacing(path) as file:
        file.write(text)


class Manifests:
    """Reads and extends the hidden file in each folder that lists what lingo wrote there.

    Each line has a file's name and its SHA-256 as JSON. Lines are only ever added, so several
    processes can write to one folder, and a crash damages no earlier line.
    """

    def __init__(self) -> None:
        self._entries_by_folder: dict[Path, set[tuple[str, str]]] = {}

    def IsForeign(self, path: Path) -> bool:
        """Whether something is at `path` that lingo did not write, or that has changed since."""
        if not os.path.lexists(path):
            return False
        if path.is_symlink() or not path.is_file():
            return True
        entries = self._Entries(path.parent)
        return not entries or (path.name, _Digest(path)) not in entries

    def Names(self, folder: Path) -> set[str]:
        """The names of all the files that lingo has written in a folder."""
        return {name for name, _ in self._Entries(folder)}

    def Add(self, path: Path, staged: Path | None = None) -> None:
        """Lists `path`. If the file is yet to be moved there, `staged` is where it is now."""
        name, digest = path.name, _Digest(staged or path)
        entries = self._Entries(path.parent)
        if (name, digest) in entries:
            return
        with path.with_name(MANIFEST_NAME).open("a", encoding="utf-8") as file:
            # The line break comes first, since a crash may have cut the last line short.
            file.write("\n" + json.dumps({"name": name, "sha256": digest}))
        entries.add((name, digest))

    def _Entries(self, folder: Path) -> set[tuple[str, str]]:
        if folder not in self._entries_by_folder:
            self._entries_by_folder[folder] = _ReadManifest(folder / MANIFEST_NAME)
        return self._entries_by_folder[folder]


def _ReadManifest(manifest: Path) -> set[tuple[str, str]]:
    """Returns the `(name, sha256)` pairs that a manifest lists, or none if it is missing."""
    entries: set[tuple[str, str]] = set()
    if not manifest.is_file():
        return entries
    for line in manifest.read_bytes().splitlines():
        try:
            fields = json.loads(line)
            entries.add((fields["name"], fields["sha256"]))
        except (ValueError, KeyError, TypeError):
            continue  # A damaged line's file counts as the user's, which is safe.
    return entries


def _Digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
