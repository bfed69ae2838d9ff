"""Reads a tree of folders as classes within sets, or as sets within classes."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lingo.core.data.readers import marks
from lingo.core.data.readers.marks import TRAIN
from lingo.errors import DataError

_Names = tuple[str, ...]
"""A folder, as the names that lead to it from the data's folder."""


class Place(NamedTuple):
    """What the folders above a file say about it."""

    split: str | None
    label: str
    source: str


class _Reading(NamedTuple):
    split: str | None
    of_set: _Names
    of_class: _Names


def ClassName(name: str) -> str:
    """The same text for a class on every system, even where its folder's name is not Unicode."""
    return unicodedata.normalize("NFC", name.encode("utf-8", "backslashreplace").decode())


def Read(root: Path, folders: Sequence[_Names]) -> dict[_Names, Place]:
    """The place of each folder that lies in a class: `[set/]class/...` or `class/set/`."""
    shared = marks.CountShared([names[:-1] for names in folders if names])
    if not any(marks.InName(name) for names in folders for name in names[shared:-1]):
        shared = 0  # No set's folder lies below those that all share, so one of these may be it.
    # A folder at the top that has a mark and holds files is a class, or a set without labels.
    unclear = [names for names in folders if len(names) == 1 and marks.InName(names[0])]
    readings = {x: _ReadOne(root, x, shared) for x in folders if x and x not in unclear}
    splits = {reading.split for reading in readings.values()} - {None}
    for names in () if splits else unclear:
        if marks.InName(names[0]) != {TRAIN}:
            raise DataError(
                f"{root / names[0]} could be a class, or a set without labels. Put the classes in "
                "a folder train/, as train/<class>/*, with any other set beside it."
            )
        readings[names] = _Reading(None, (), names)
    for split in splits:
        own = [root.joinpath(*x.of_set) for x in readings.values() if x.split == split]
        marks.RefuseRivals(own, f"the {split} set")
    if TRAIN in splits:  # What has no mark is then passed over.
        readings = {names: x for names, x in readings.items() if x.split}
    wrappers = marks.CountShared([x.of_class[:-1] for x in readings.values()])  # As `images/`.
    _RefuseWrappers(root, [x.of_class[wrappers:] for x in readings.values()])
    return {
        names: Place(x.split, ClassName(x.of_class[wrappers]), str(root.joinpath(*x.of_set)))
        for names, x in readings.items()
    }


def _ReadOne(root: Path, names: _Names, shared: int) -> _Reading:
    at = next((i for i in range(shared, len(names)) if marks.InName(names[i])), None)
    if at is None:
        return _Reading(None, (), names)
    inner = names[at + 1 :]
    if len(inner) > 1 and marks.InName(inner[0]) == marks.InName(names[at]):
        inner = inner[1:]  # An archive was unpacked into a folder of its own name.
    split = marks.Of([names[at], *inner[1:]], root.joinpath(*names))
    if inner:
        return _Reading(split, names[: at + 1], inner)
    # `vehicle/train/` may be a kind of vehicle, so it does not set aside `vehicle/car/`.
    return _Reading(None if split == TRAIN else split, names[: at + 1], names[:at])


def _RefuseWrappers(root: Path, classes: Sequence[_Names]) -> None:
    """A class may have subfolders, but not ones that are just as likely to be the classes."""
    inner: dict[str, set[str]] = {names[0]: set() for names in classes}
    for names in classes:
        inner[names[0]].update(names[1:2])
    is_numbered = marks.AreShards(map(Path, inner)) and not any(map(str.isdigit, inner))
    for name, own in inner.items():
        holds_classes = len(own & inner.keys()) > 1
        is_one_of_batches = is_numbered and len(own) > 1 and all(x == own for x in inner.values())
        if holds_classes or is_one_of_batches:
            raise DataError(
                f"In {root}, {name} could be a class, or a folder of the classes "
                f"{', '.join(sorted(own)[:5])}. Give each class one folder, and none within it "
                "that is named as a class, or list the files in a table."
            )
