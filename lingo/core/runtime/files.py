"""Writing files so that a crash leaves either the old content or the new."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from lingo.core.runtime import tf_errors
from lingo.errors import RunError


@contextlib.contextmanager
def Writing(path: Path, *other_errors: type[Exception]) -> Iterator[None]:
    """Turns a failure of the disk into an error that names `path` and the cure."""
    failures: tuple[type[Exception], ...] = (OSError, *other_errors)
    try:
        yield
    except failures as error:
        raise RunError(
            f"Cannot write {path}: {tf_errors.Reason(error)}\nEarlier checkpoints are whole. "
            "Make room or mend the folder, and run the same command again."
        ) from None


def Sync(path: Path) -> None:
    """Waits until a file, or a folder's list of files, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder, and needs no such call.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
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
