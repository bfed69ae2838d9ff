"""Reads the `dataset.json` of the Medical Segmentation Decathlon, and of nnU-Net v1 and v2."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lingo.core import text_files
from lingo.errors import DataError
from lingo.tasks.volume import nifti

NAME = "dataset.json"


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


def Above(file: Path, location: Path) -> Description | None:
    """The nearest description in a folder that holds the file, within the data's location."""
    root = location if location.is_dir() else location.parent
    for folder in [*(x for x in file.parents if x.is_relative_to(root)), root]:
        if (folder / NAME).is_file():
            return Read(folder / NAME)
    return None


def Read(path: Path) -> Description:
    """Reads a `dataset.json` as the Medical Segmentation Decathlon or nnU-Net writes it."""
    try:
        content = json.loads(text_files.ReadText(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}, is not JSON: {error.msg}.") from None
    try:
        return _Parse(path, content)
    except DataError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            f'{path} is not as the Decathlon or nnU-Net write it, as in {{"modality": {{"0": '
            '"CT"}, "labels": {"0": "background", "1": "liver"}}. Correct it, or move it away.'
        ) from None


def _Parse(path: Path, content: Any) -> Description:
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
