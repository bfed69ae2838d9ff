"""Refuses a `--logdir` in which lingo's files would mix with the user's. Needs no TensorFlow."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from lingo.core.data.readers import folders, marks
from lingo.errors import UserError

_HARMLESS_NAMES = ("*.log", "*.out", "*.err", "log.txt", "stdout*", "stderr*", "*.toml")
"""What starting a job leaves in its folder: the logs of shells and schedulers, and its config."""
_CURE = "Give --logdir a new or empty folder of its own, such as runs/first."


def CheckIsApartFromData(logdir: Path, data_dir: Path | None, *, is_new: bool) -> None:
    """Refuses a folder that is the data's, or a new one that holds the data or would be part of it.

    A run may lie among the data, as with `--data_dir=.`, because the readers pass over it.
    """
    if data_dir is None:
        return
    folder, data = logdir.resolve(), data_dir.resolve()
    if folder == data:
        other_cure = "" if is_new else " To go on with the run that is there, leave out --data_dir."
        raise UserError(f"--logdir and --data_dir are both {logdir}.\n{_CURE}{other_cure}")
    if is_new and folder in data.parents:
        raise UserError(f"--logdir={logdir} holds --data_dir={data_dir}.\n{_CURE}")
    if is_new and folder.parent == data and (splits := marks.InName(folder.name)):
        raise UserError(
            f"--logdir={logdir} would be read as the {min(splits)} set of "
            f"--data_dir={data_dir}.\n{_CURE}"
        )


def CheckHoldsNoForeignFiles(logdir: Path, own_patterns: Sequence[str]) -> None:
    """Refuses a folder with files in it, other than harmless ones and those of `own_patterns`."""
    if not logdir.is_dir():
        return
    for path in _Files(logdir):
        relative = path.relative_to(logdir).as_posix()
        if any(fnmatch(relative, pattern) for pattern in own_patterns) or _IsHarmless(path):
            continue
        raise UserError(f"--logdir={logdir} holds other files, such as {relative}.\n{_CURE}")


def _Files(folder: Path) -> Iterator[Path]:
    """The files and links below a folder, but for hidden ones and those of file managers."""
    for entry in folders.Entries(folder):
        if not entry.is_dir(follow_symlinks=False):
            yield Path(entry)
        else:
            yield from _Files(Path(entry))


def _IsHarmless(path: Path) -> bool:
    """Whether a path has a harmless name, is an empty file, or receives this command's output."""
    if any(fnmatch(path.name.lower(), pattern) for pattern in _HARMLESS_NAMES):
        return True
    if not path.is_file():
        return False
    status = path.stat()
    for descriptor in (1, 2):  # The shell may have sent this command's output there.
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return status.st_size == 0  # `| tee FILE` leaves an empty file until something is printed.
