"""Finds the files of one kind in a user's folder, among whatever else lies there."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from lingo.errors import DataError

_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_MARKS_OF_A_RUN = ("control/params.txt", "control/lock")  # One that is starting has only the lock.


def Entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without hidden ones and those that file managers leave."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: entry.name)


def Find(folder: Path, is_wanted: Callable[[Path], bool]) -> tuple[list[Path], list[Path]]:
    """The wanted files in a folder and its subfolders, in order of name, and the others there."""
    found: list[Path] = []
    strays: list[Path] = []

    def Walk(here: Path, above: frozenset[Path]) -> None:
        if (real := here.resolve()) in above:  # A link to a folder that holds it.
            return
        if any(os.path.isfile(here / mark) for mark in _MARKS_OF_A_RUN):  # noqa: PTH113
            return  # With --data_dir=. it lies among the data, and its results are pictures too.
        for entry in Entries(here):
            path = here / entry.name
            if os.path.isdir(path) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                Walk(path, above | {real})
            else:
                (found if is_wanted(path) else strays).append(path)

    Walk(folder, frozenset(folder.resolve().parents))
    return found, strays
