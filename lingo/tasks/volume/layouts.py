"""Lists the cases in a user's folder or tables, and reads its `dataset.json`. Opens no volume."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lingo.core import text_files
from lingo.core.data.catalogue import Listing, Origin
from lingo.core.data.readers import folders, table
from lingo.core.data.readers.problems import Problems
from lingo.errors import DataError
from lingo.tasks.volume import nifti
from lingo.tasks.volume.cases import Case

_DATASET_JSON = "dataset.json"

Cases = Iterator[tuple[Origin, Case]]

LAYOUT = (
    "labelled NIfTI volumes (.nii or .nii.gz) in imagesTr/ and labelsTr/, or in images/ and "
    "labels/, or a train.csv with the columns image and label"
)
_KIND = re.compile(r"(images|labels|masks)[-_]?(.*)", re.IGNORECASE)
_DECATHLON_SETS = {"tr": "train", "ts": "test"}
_CHANNEL = re.compile(r"(.+)_(00\d\d)")
_IMAGES = [
    table.Column("image", ("images", "image_path", "path", "file", "volume", "scan")),
    *(table.Column(f"image{n}", optional=True, may_be_blank=True) for n in range(1, 33)),
]
_MASK = table.Column("mask", ("roi",), optional=True, may_be_blank=True)
_NAME = table.Column("case", ("id", "name"), optional=True, may_be_blank=True)
_LABEL = table.Column("label", ("labels", "label_path", "seg", "segmentation"))


class Description(NamedTuple):
    """What a `dataset.json` says."""

    path: Path
    labels: dict[str, list[int]]
    """The label values that each name stands for. One of nnU-Net's regions has several."""
    ignore_label: int | None
    modalities: list[str]
    held_out: dict[str, str]
    """The set of each case that it lists for validation or testing, by its label file's name."""
    image_names: dict[str, str]
    """The name of the image that it lists with each label file."""

    def NamesOf(self, found: Sequence[int]) -> dict[str, list[int]]:
        """Returns the values of each named label among those `found`, without the background.

        The first of `found` is the background. Raises DataError for a value that has no name.
        """
        declared = {value for values in self.labels.values() for value in values} | {0}
        if set(found) == {0, 255} and declared == {0, 1}:  # A mask that was saved as a picture.
            return {name: [255] for name, values in self.labels.items() if values == [1]}
        if self.labels and (unknown := sorted(set(found) - declared)):
            raise DataError(
                f"The label files hold {unknown[:10]}, which {self.path} does not name. Add them "
                "to its labels, or correct the files."
            )
        names = {name: sorted(set(named) & set(found[1:])) for name, named in self.labels.items()}
        return {name: values for name, values in names.items() if values}


def DescriptionAbove(file: Path, location: Path) -> Description | None:
    """The nearest description in a folder that holds the file, within the data's location."""
    root = location if location.is_dir() else location.parent
    for folder in [*(x for x in file.parents if x.is_relative_to(root)), root]:
        if (folder / _DATASET_JSON).is_file():
            return _ReadDescription(folder / _DATASET_JSON)
    return None


def _ReadDescription(path: Path) -> Description:
    """Reads a `dataset.json` as the Medical Segmentation Decathlon or nnU-Net writes it."""
    try:
        content = json.loads(text_files.ReadText(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}, is not JSON: {error.msg}.") from None
    try:
        return _ParseDescription(path, content)
    except DataError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            f'{path} is not as the Decathlon or nnU-Net write it, as in {{"modality": {{"0": '
            '"CT"}, "labels": {"0": "background", "1": "liver"}}. Correct it, or move it away.'
        ) from None


def _ParseDescription(path: Path, content: Any) -> Description:
    if (ending := content.get("file_ending", ".nii")).lower() not in nifti.SUFFIXES:
        raise DataError(f"{path} has the file_ending {ending}. Convert the files to .nii.gz.")
    labels: dict[str, list[int]] = {}
    for key, value in content.get("labels", {}).items():
        if isinstance(value, str) and key.lstrip("-").isdigit():  # nnU-Net v2 turned these round.
            labels.setdefault(value, []).append(int(key))
        else:
            labels[key] = list(map(int, value if isinstance(value, list) else [value]))
    (ignore_label,) = labels.pop("ignore", [None])
    channels = content.get("channel_names") or content.get("modality") or {}
    modalities = [channels] if isinstance(channels, str) else _InOrder(channels)
    held_out, image_names = {}, {}
    for key, split in (("training", None), ("test", "test"), ("validation", "dev")):
        for case in content.get(key) or []:
            if isinstance(case, dict) and isinstance(case.get("label"), str):
                name = _Name(case["label"])
                if split:
                    held_out[name] = split
                if isinstance(case.get("image"), str):
                    image_names[name] = _Name(case["image"])
    return Description(path, labels, ignore_label, modalities, held_out, image_names)


def _Name(file: str) -> str:
    return nifti.Stem(Path(file)) or file


def _InOrder(channels: Any) -> list[str]:
    if isinstance(channels, list):
        return list(map(str, channels))
    return [str(channels[number]) for number in sorted(channels, key=int)]


def List(listing: Listing) -> Cases:
    """The labelled cases, in order of name."""
    columns = [*_IMAGES, _LABEL, _MASK, _NAME]
    has_table = {None, "train"} & set(listing.Tables(columns, lists=_IsVolume).values())
    descriptions = [path for path in listing.files if path.name == _DATASET_JSON]
    held_out: dict[str, str] = {}
    image_names: dict[str, str] = {}
    if listing.params.use_dataset_json and not has_table:
        listing.Use(descriptions)
        for description in map(_ReadDescription, descriptions):
            held_out |= description.held_out
            image_names |= description.image_names
    has_validation = "dev" in held_out.values()
    found = [] if has_table else list(_FromFolders(listing, has_validation, image_names))
    # A set that has a folder of its own may number its cases as the training set does.
    marked = {(origin.split, _LabelName(case)) for origin, case in found}
    for index, (origin, case) in enumerate(found):
        split = held_out.get(_LabelName(case))
        if origin.split == "train" and split and (split, _LabelName(case)) not in marked:
            found[index] = origin._replace(split=split), case
    for origin, row in listing.Rows(columns, lists=_IsVolume):
        with listing.CollectingFaults():
            found.append((origin, _FromRow(row)))
            listing.Use(found[-1][1].files)
    every = 0 if any(x.split == "test" for x, _ in found) else listing.params.test_every
    count = 0
    for origin, case in sorted(found, key=lambda pair: pair[1].name):
        count += origin.split == "train"
        is_test = every and origin.split == "train" and count % every == 0
        yield origin._replace(split="test") if is_test else origin, case


def Unlabelled(path: Path, num_channels: int, encoding: str | None = None) -> Iterator[Case]:
    """The cases in a table, or the one of which this file is the image or a channel."""
    if table.IsTable(path):
        problems = Problems()
        for row in table.ReadTable(path, [*_IMAGES, _MASK, _NAME], problems, encoding=encoding):
            try:
                yield _FromRow(row)
            except DataError as error:
                problems.Add(error)
        problems.Raise()
        return
    case = Case(nifti.Stem(path) or path.stem, (path,))
    if name := ChannelOf(path):
        siblings = [x for x in map(Path, folders.Entries(path.parent)) if ChannelOf(x) == name]
        is_only_channel = len(siblings) == 1 and ChannelOf(path, 0)
        if is_only_channel or nifti.CountChannels(path) < num_channels:
            case = _FromChannels(name, siblings)
    folder = path.absolute().parent
    if match := re.fullmatch("images(.*)", folder.name, re.IGNORECASE):
        beside = {entry.name.lower(): Path(entry) for entry in folders.Entries(folder.parent)}
        mask_dir = beside.get(f"masks{match[1].lower()}")
        masks = _ByName(
            map(Path, folders.Entries(mask_dir) if mask_dir and mask_dir.is_dir() else []),
            Problems(),
        )
        case = dataclasses.replace(case, mask=masks.get(case.name) or masks.get(name or ""))
    yield case


def IsLaterChannel(path: Path, num_channels: int) -> bool:
    """Whether a file is read as a part of another's case."""
    if not (name := ChannelOf(path)) or ChannelOf(path, 0):
        return False
    try:
        first = path.with_name(f"{name}_0000{path.name[len(name) + 5 :]}")
        return nifti.CountChannels(first) < num_channels
    except DataError:
        return False


def ChannelOf(path: Path, number: int | None = None) -> str | None:
    """The case of which a file is a channel (or this channel), if it is named as nnU-Net's are.

    >>> ChannelOf(Path("brain_0002.nii.gz")), ChannelOf(Path("brain_002.nii.gz"))
    ('brain', None)
    """
    match = _CHANNEL.fullmatch(nifti.Stem(path) or "")
    return match[1] if match and number in (None, int(match[2])) else None


def _IsVolume(path: Path) -> bool:
    return bool(nifti.Stem(path))


def _LabelName(case: Case) -> str:
    return (case.label and nifti.Stem(case.label)) or ""


def _FromRow(row: table.Row) -> Case:
    first = row.File("image")
    relative = Path(os.path.relpath(first, row.table.parent))
    name = row.cells.get("case") or (relative.parent / (nifti.Stem(first) or first.stem)).as_posix()
    channels = [column.name for column in _IMAGES if column.name in row.cells]
    if blank := [column for column in channels if not row.cells[column]]:
        raise DataError(f"Case {name}: {row.where} lacks the channel {blank[0]}.")
    label, mask = (row.File(key) if row.cells.get(key) else None for key in ("label", "mask"))
    return Case(name, tuple(map(row.File, channels)), label, mask)


def _FromFolders(listing: Listing, has_validation: bool, image_names: dict[str, str]) -> Cases:
    """Pairs each folder of images with the labels and masks whose paths are otherwise alike."""
    places: dict[tuple[str, ...], dict[str, list[Path]]] = {}
    sets = _DECATHLON_SETS | ({"va": "dev"} if has_validation else {})
    for path in filter(_IsVolume, listing.files):
        names = listing.Name(path).split("/")[:-1]
        for index, name in reversed(list(enumerate(names))):
            if kind := _KIND.fullmatch(name):
                ending = sets.get(kind[2].lower(), kind[2].lower())
                place = (*names[:index], ending, *names[index + 1 :])
                places.setdefault(place, {}).setdefault(kind[1].lower(), []).append(path)
                break
    labelled = {k: v for k, v in places.items() if "images" in v and "labels" in v}
    # Each place is marked as if it were one folder, such as `fold/train`.
    as_paths = {listing.location.joinpath(*place, "*"): place for place in labelled}
    splits = {as_paths[path]: split for path, split in listing.Sets(as_paths).items()}
    for split in set(splits.values()):
        rivals = [labelled[place]["images"][0].parent for place in splits if splits[place] == split]
        if len(rivals) > 1:
            raise DataError(
                f"{rivals[0]} and {rivals[1]} could each be the {split} set. Join them, or give "
                "the folder of one as --data_dir."
            )
    for place, split in splits.items():
        images, labels, masks = (
            _ByName(labelled[place].get(kind, []), listing.problems)
            for kind in ("images", "labels", "masks")
        )
        listing.Use([*images.values(), *labels.values(), *masks.values()])
        for name in sorted(labels.keys() & image_names.keys() - images.keys()):
            if image_names[name] in images.keys() - labels.keys():
                labels[image_names[name]] = labels.pop(name)
        image_dir, label_dir = (labelled[place][kind][0].parent for kind in ("images", "labels"))
        channels = collections.defaultdict(list)
        for name, path in images.items():
            channels[name if name in labels else ChannelOf(path) or name].append(path)
        for name in sorted(labels.keys() - channels.keys()):
            listing.problems.Add(f"Case {name}: {labels[name]} has no image in {image_dir}.")
        for name, paths in channels.items():
            with listing.CollectingFaults():
                if name not in labels:
                    raise DataError(f"Case {name}: {paths[0]} has no label in {label_dir}.")
                case = Case(name, (images[name],)) if name in images else _FromChannels(name, paths)
                case = dataclasses.replace(case, label=labels[name], mask=masks.get(name))
                yield Origin(split, str(image_dir)), case
    unlabelled = {
        path for place in places if "test" in place for path in places[place].get("images", [])
    }
    listing.RefuseUnlisted(lambda path: _IsVolume(path) and path not in unlabelled)


def _FromChannels(name: str, paths: list[Path]) -> Case:
    for number, path in enumerate(paths):
        if not ChannelOf(path, number):
            raise DataError(f"Case {name}: it has {path}, but no channel {name}_{number:04d}.")
    return Case(name, tuple(paths))


def _ByName(paths: Iterable[Path], problems: Problems) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if (name := nifti.Stem(path)) and found.setdefault(name, path) != path:
            problems.Add(f"Case {name}: it could be {found[name]} or {path}. Remove one.")
    return found
