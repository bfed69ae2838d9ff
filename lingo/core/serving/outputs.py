"""Writes results and exports whole before they replace old ones, and spares the user's files."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from lingo.core import locks
from lingo.core.runtime import files
from lingo.core.runtime.files import Manifests
from lingo.errors import UserError

_PREFIX = ".partial-"
_LOCK = ".lock"
_AT_FDCWD = -100
_SWAP = 2  # Linux's RENAME_EXCHANGE, and macOS's RENAME_SWAP.


class OutputWriter:
    """Writes one command's result files. It needs no TensorFlow.

    Args:
        flag: The flag with which the user chose the place, such as `--output_dir`.
    """

    def __init__(self, flag: str) -> None:
        self._flag = flag
        self._manifests = Manifests()
        self._cleared_folders: set[Path] = set()

    def IsForeign(self, path: Path) -> bool:
        """Whether writing `path` would replace something of the user's."""
        return self._manifests.IsForeign(path)

    def RefuseForeign(self, paths: Iterable[Path]) -> None:
        """Raises a UserError if any of these paths holds something of the user's."""
        foreign = [path for path in dict.fromkeys(paths) if self.IsForeign(path)]
        if not foreign:
            return
        others = f" The same goes for {len(foreign) - 1:,} more." if len(foreign) > 1 else ""
        raise UserError(
            f"{self._flag} would overwrite {foreign[0]}, which lingo did not write, or which has "
            f"changed since.{others}\nChoose another {self._flag}, or move what is there away."
        )

    def Write(self, writers: Mapping[Path, Callable[[Path], object]]) -> None:
        """Writes all these files or none. Each function writes its file to the path it is given."""
        self.RefuseForeign(writers)
        for folder in {path.parent for path in writers} - self._cleared_folders:
            ClearLeftovers(folder)
            self._cleared_folders.add(folder)
        with Staging() as stage:
            for path, write in writers.items():
                with files.Writing(path):
                    staged = stage(path)
                    write(staged)
                    self._manifests.Add(path, staged)


@contextlib.contextmanager
def Staging() -> Iterator[Callable[[Path], Path]]:
    """Yields a function that maps a target path to a temporary path to write to.

    If the block ends without an error, everything that was staged is moved to its target.
    """
    moves: list[tuple[Path, Path]] = []
    with contextlib.ExitStack() as cleanup:

        def Stage(target: Path) -> Path:
            with files.Writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                staging_dir = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=target.parent))
            cleanup.callback(shutil.rmtree, staging_dir, ignore_errors=True)
            with files.Writing(target):  # The lock tells ClearLeftovers that the folder is in use.
                locks.Flock(cleanup.enter_context((staging_dir / _LOCK).open("ab")), fcntl.LOCK_EX)
            moves.append((staging_dir / target.name, target))  # A writer may read the suffix.
            return staging_dir / target.name

        yield Stage
        for staged, target in moves:
            with files.Writing(target):
                for path in [*staged.rglob("*"), staged]:
                    files.Sync(path)
                _Replace(staged, target)


def ClearLeftovers(folder: Path) -> None:
    """Deletes what killed processes had staged in `folder`, and spares what live ones have."""
    for staging_dir in folder.glob(f"{_PREFIX}*"):
        if staging_dir.is_dir() and not staging_dir.is_symlink():
            with contextlib.suppress(OSError), (staging_dir / _LOCK).open("ab") as file:
                if locks.Flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(staging_dir)


def _Replace(staged: Path, target: Path) -> None:
    if not (staged.is_dir() and target.exists()):
        staged.replace(target)
    # Without a swap the folder is missing for an instant, but is never partly written.
    elif not _Swap(staged, target):
        target.replace(staged.with_name(f"{staged.name}.earlier"))
        staged.replace(target)


def _Swap(a: Path, b: Path) -> bool:
    """Exchanges two folders in one step, if the system and the file system can."""
    first, second = os.fsencode(a), os.fsencode(b)
    system = None if sys.platform == "win32" else ctypes.CDLL(None)
    if swap := getattr(system, "renameat2", None):
        return bool(swap(_AT_FDCWD, first, _AT_FDCWD, second, _SWAP) == 0)
    if swap := getattr(system, "renamex_np", None):
        return bool(swap(first, second, _SWAP) == 0)
    return False
