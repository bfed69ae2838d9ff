"""The layouts of a user's labelled pictures: a folder for each class, or tables."""

from __future__ import annotations

import collections
import functools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from lingo.core.data.catalogue import Example, Listing, Origin
from lingo.core.data.catalogue.class_folders import ClassName
from lingo.core.data.readers import Column, Row, marks
from lingo.errors import DataError
from lingo.tasks.image import pictures

_PATH_NAMES = ("file", "filename", "filepath", "image", "image_path", "image_file", "image_name")
_ID_NAMES = ("fname", "image_id", "img_id", "id", "id_code", "name")
_LABEL_NAMES = ("class", "class_name", "category", "labels", "target")
_COLUMNS = (
    Column("path", (*_PATH_NAMES, "img"), fallbacks=_ID_NAMES),
    Column("label", _LABEL_NAMES, fallbacks=("label_name", "class_id", "label_id", "category_id")),
    Column("is_valid", optional=True),  # As fastai marks its dev set.
)
_COLUMNS_IN_VERSION_1 = (Column("path", (*_PATH_NAMES, "img")), Column("label", _LABEL_NAMES))
_PART = re.compile(r".*(?<![a-z])(images|imgs|photos|pictures|batch|shard)(?![a-z]).*\d", re.I)
_MASK_MARK = re.compile(r"(?<=/)masks?/|[_-]mask(_\d+)?$")


def List(listing: Listing) -> Iterator[tuple[Origin, Example]]:
    """Yields each picture with its class. A training table takes precedence over folders."""
    columns = _COLUMNS_IN_VERSION_1 if listing.params.reading_version == 1 else _COLUMNS
    if not {None, "train"} & set(listing.Tables(columns, lists=pictures.IsPicture).values()):
        found = list(listing.ClassFolders(pictures.IsPicture))
        if not listing.is_format_1:
            _RefuseParts(listing, {label for _, _, label in found})
            _RefuseMasks(listing, [path for _, path, _ in found])
        for origin, path, label in found:
            yield origin, Example(listing.Name(path), (str(path),), label=label)
    finder = _PictureFinder(listing)
    first_rows: dict[str, tuple[str, str]] = {}
    for origin, row in listing.Rows(columns, lists=pictures.IsPicture):
        with listing.CollectingFaults():
            path, label = finder.Find(row), ClassName(row.cells["label"])
            if origin.split == marks.TRAIN and _IsForValidation(row):
                origin = origin._replace(split=marks.DEV)
            name = Path(os.path.normpath(listing.Name(path))).as_posix()
            first_label, first_row = first_rows.setdefault(name, (label, row.where))
            if label != first_label:  # A picture may be listed twice, to weigh more.
                raise DataError(
                    f"{row.where}: {name} is labelled {label!r}, but {first_label!r} at "
                    f"{first_row}. A picture has one class."
                )
            yield origin, Example(name, (str(path),), label=label)
    # Beside a training table, a held-out set may be a folder for each class.
    classes = {label for label, _ in first_rows.values()}
    if not classes or listing.is_format_1:
        return
    for path in listing.Unused():
        name, label = listing.Name(path), ClassName(path.parent.name)
        if label in classes and listing.IsHeldOut(path.parent) and pictures.IsPicture(path):
            split = marks.Of(name.split("/")[:-2], path)
            assert split
            yield Origin(split, str(path.parents[1])), Example(name, (str(path),), label=label)


def _RefuseParts(listing: Listing, classes: Collection[str]) -> None:
    """Refuses class folders that are named as the parts of a download, such as `images_001`."""
    if classes and all(map(_PART.fullmatch, classes)):
        raise DataError(
            f"The folders in {listing.location}, such as {min(classes)}, seem to be parts of the "
            "data and not classes. List the pictures in train.csv, with the columns path and "
            "label. That also serves if they are classes."
        )


def _RefuseMasks(listing: Listing, paths: Collection[Path]) -> None:
    """Refuses `1_mask.png` beside `1.png`, and `masks/1.png` beside `images/1.png`."""
    names = {path: "/" + listing.Name(path).lower().rpartition(".")[0] for path in paths}
    by_name = {name.replace("/images/", "/"): path for path, name in names.items()}
    for path, name in names.items():
        unmarked, marks_found = _MASK_MARK.subn("", name.replace("/images/", "/"))
        if marks_found and unmarked in by_name:
            raise DataError(
                f"{path} seems to be the mask of {by_name[unmarked]}, and would be learnt as a "
                "picture of its own. Move the masks away, or list the pictures in a table."
            )


class _PictureFinder:
    """Finds the picture that a row names. A contest's table omits the folder or the suffix."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        paths = collections.defaultdict(list)
        for path in self._listing.files:
            for name in {path.name, path.stem}:
                paths[name].append(path)
        return paths

    def Find(self, row: Row) -> Path:
        cell = row.cells["path"]
        try:
            return row.File("path")
        except DataError:
            name = Path(cell.replace("\\", "/"))
            found = [
                path
                for path in self._by_name.get(name.name, ())
                if path.parts[-len(name.parts) : -1] == name.parts[:-1] and self._MayList(row, path)
            ]
            if not found:
                raise
        if len(found) > 1:
            raise DataError(
                f"{row.where}: {cell!r} could be {found[0]} or {found[1]}. Give its path from the "
                "table's folder."
            )
        return found[0]

    def _MayList(self, row: Row, path: Path) -> bool:
        """Whether a row may mean this picture. It must not be in another set, as names recur."""
        row_sets = marks.InName(row.cells.get("split", self._listing.Name(row.table))) or {
            marks.TRAIN
        }
        folders = self._listing.Name(path).rpartition("/")[0]
        is_in_other_set = self._listing.IsHeldOut(path) and not marks.InName(folders) & row_sets
        is_in_training = marks.TRAIN in marks.InName(folders) and marks.TEST in row_sets
        return pictures.IsPicture(path) and not is_in_other_set and not is_in_training


def _IsForValidation(row: Row) -> bool:
    cell = row.cells.get("is_valid", "false")
    if cell.casefold() not in ("true", "1", "false", "0"):
        raise DataError(f"{row.where}: is_valid is {cell!r}, but must be true or false.")
    return cell.casefold() in ("true", "1")
