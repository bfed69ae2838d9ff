"""KITTI's folders: which frames there are, and which of them are trained on and scored."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from lingo.core.data.catalogue import Example, Listing, Origin
from lingo.errors import DataError
from lingo.tasks.car import geometry, kitti_files
from lingo.tasks.car.kitti_files import Calibration, Objects

FEWEST_TO_SPLIT = 50
"""Lists of which most frames have no scan are set aside if they leave fewer frames to train on."""
LAYOUT = "training/velodyne/*.bin, training/calib/*.txt and training/label_2/*.txt"
SAMPLE_SIZE = 100
"""Enough frames to show what a set is like."""
_MAX_EMPTY_BOX_SHARE = 0.75
"""Far and hidden objects are labelled too, so some boxes are rightly empty."""
_MAX_UNSEEN_BOX_SHARE = 0.01
"""About 0.03% of KITTI's own boxes have no corner in the image, and 4.5% have no centre in it."""
_MAX_MISFIT_SHARE, _FEWEST_TO_JUDGE = 0.75, 10
"""Of the boxes that have points to judge them by. Under a tenth of KITTI's own are misfits."""
_VEHICLE_LENGTH = 3.0
_TOO_HIGH = (
    "have more points beneath them than in their upper half. A label's x, y and z must be the "
    "middle of the box's bottom, and not its centre."
)
_TURNED = (
    "would hold more points if turned by a right angle. A rotation_y of 0 must point to the "
    "camera's right, and the width must come before the length."
)
_KITTI_FOCAL_LENGTHS = (707, 722)
"""In pixels. Its camera was calibrated anew on each day of recording."""
_KITTI_TYPES = {
    *("car", "van", "truck", "tram", "pedestrian", "person_sitting", "cyclist", "misc", "dontcare")
}


@dataclasses.dataclass(frozen=True)
class Frame:
    """A scan, with the files of the same name in the folders beside its own."""

    scan: Path
    encoding: str | None = None
    image_size: tuple[int, int] | None = None
    """The camera's width and height, for a frame that has no image to read them from."""

    @property
    def name(self) -> str:
        return self.scan.stem

    @property
    def has_calibrations(self) -> bool:
        """Whether it lies in KITTI's layout, and so should have a calibration."""
        return self._Folder("calib").is_dir()

    @functools.cached_property
    def calibration(self) -> Calibration:
        calibration = kitti_files.ReadCalibration(
            self._Needed("calib", "calibration"), self.encoding
        )
        if path := self._Find("image_2", ".png"):
            try:
                with Image.open(path) as image:
                    return dataclasses.replace(calibration, image_size=image.size)
            except (OSError, Image.DecompressionBombError):
                raise DataError(f"{path} is damaged. Only its size is used: remove it.") from None
        return dataclasses.replace(
            calibration, image_size=self.image_size or calibration.image_size
        )

    @functools.cached_property
    def labels(self) -> Objects:
        return kitti_files.ReadObjects(self._Needed("label_2", "labels"), encoding=self.encoding)

    @functools.cached_property
    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower-case types, and `[objects, 7]` boxes in the scan's frame, of all with a box."""
        solid = self.labels[(self.labels.boxes[:, 3:6] > 0).all(1) & ~self.labels.Are("DontCare")]
        return np.char.lower(solid.types), self.calibration.ScanBoxes(solid)

    def Points(self) -> np.ndarray:
        """`[points, 4]`: the part of the scan that the camera sees."""
        points = kitti_files.ReadScan(self.scan)
        return np.compress(self.calibration.IsInView(points[:, :3]), points, axis=0)

    def Companions(self) -> list[Path]:
        """Returns the paths of its calibration, labels and image, as far as they exist."""
        kinds = (("calib", ".txt"), ("label_2", ".txt"), ("image_2", ".png"))
        return [path for kind in kinds if (path := self._Find(*kind))]

    def _Folder(self, name: str) -> Path:
        here = self.scan.parent
        return (here.resolve() if here.name in ("", "..") else here).parent / name

    def _Find(self, folder: str, suffix: str) -> Path | None:
        paths = (self._Folder(folder) / f"{self.name}{end}" for end in (suffix, suffix.upper()))
        return next((path for path in paths if path.exists()), None)

    def _Needed(self, folder: str, what: str) -> Path:
        if path := self._Find(folder, ".txt"):
            return path
        raise DataError(
            f"{self.scan} has no {what}: there is no {self._Folder(folder) / self.name}.txt. Add "
            "that file, or remove the scan."
        )


def Types(frames: Sequence[Frame]) -> list[str]:
    """The types of the labelled objects in order, each as it is first spelt."""
    spellings: dict[str, str] = {}
    for name in (name for frame in frames for name in frame.labels.types.tolist()):
        spellings.setdefault(name.lower(), name)
    return [spellings[name] for name in sorted(spellings)]


def AreKittisOwn(frames: Sequence[Frame]) -> bool:
    """Whether frames are from KITTI's benchmark, and not just in its layout.

    Other data often borrows KITTI's calibration or its types, but seldom its DontCare regions too.
    """
    types = {name.lower() for name in Types(frames)}
    low, high = _KITTI_FOCAL_LENGTHS
    has_camera = all(low < frame.calibration.focal_length < high for frame in frames)
    return has_camera and "dontcare" in types and types <= _KITTI_TYPES


def CheckLabelsAreInView(frames: Sequence[Frame]) -> None:
    """Refuses frames with more than a few boxes outside the view to which their scans are cut."""
    unseen: list[str] = []
    for frame in frames:
        corners = geometry.BBoxCorners(frame.objects[1])
        is_in_view = frame.calibration.IsInView(corners.reshape(-1, 3)).reshape(-1, 8)
        unseen += [frame.name for box in is_in_view if not box.any()]
    total = sum(len(frame.objects[1]) for frame in frames)
    if len(unseen) > max(1, _MAX_UNSEEN_BOX_SHARE * total):
        raise DataError(
            f"{len(unseen):,} of the {total:,} labelled boxes in {len(frames):,} frames of "
            f"{frames[0].scan.parent} lie outside the camera's view, first in frame {unseen[0]}. "
            "Scans are cut to that view, as in KITTI, so those objects could be neither learnt nor "
            "found. If the labels go all round the scanner, keep only those that the camera sees. "
            "Otherwise check P2, and the size of the images or input.image_size."
        )


def CheckLabelsMeetPoints(frames: Sequence[Frame]) -> None:
    """Refuses frames whose labelled boxes mostly lie where their scans have no point."""
    is_empty = np.concatenate(
        [~geometry.IsWithinBBox3D(f.Points()[:, :3], f.objects[1]).any(0) for f in frames]
    )
    if is_empty.sum() > _MAX_EMPTY_BOX_SHARE * len(is_empty):
        raise DataError(
            f"{is_empty.sum():,} of the {len(is_empty):,} labelled boxes in {len(frames):,} frames "
            f"of {frames[0].scan.parent} hold no point. Scans and labels must both be in metres, "
            "and Tr_velo_to_cam must lead from the scan's axes to the labels'."
        )


def CheckBoxesFitPoints(frames: Sequence[Frame]) -> None:
    """Refuses frames whose boxes would mostly fit their points better if lowered or turned."""
    counts, is_vehicle = [], []
    for frame in frames:
        points, boxes = frame.Points()[:, :3], frame.objects[1]
        upper = _Layer(boxes, 0.5, 1.0)  # It is clear of the ground.
        variants = (upper, _Layer(boxes, -0.4, -0.1), upper[:, [0, 1, 2, 4, 3, 5, 6]])
        counts.append([geometry.IsWithinBBox3D(points, x).sum(0) for x in variants])
        is_vehicle.append(boxes[:, 3:5].max(1) > _VEHICLE_LENGTH)
    in_upper, beneath, if_turned = np.concatenate(counts, axis=1)
    vehicles = np.concatenate(is_vehicle)
    gains = {_TOO_HIGH: beneath - in_upper, _TURNED: (if_turned - in_upper)[vehicles]}
    for fault, gain in gains.items():
        misfits, judged = np.sum(gain > 0), np.count_nonzero(gain)
        if judged >= _FEWEST_TO_JUDGE and misfits > _MAX_MISFIT_SHARE * judged:
            raise DataError(
                f"{misfits:,} of {judged:,} labelled boxes in {frames[0].scan.parent} {fault}"
            )


def _Layer(boxes: np.ndarray, bottom: float, top: float) -> np.ndarray:
    """The part of each box between two shares of its height, where 0 is its floor."""
    layers = boxes.copy()
    layers[:, 2] += boxes[:, 5] * (bottom + top - 1) / 2
    layers[:, 5] *= top - bottom
    return layers


def List(listing: Listing) -> Iterator[tuple[Origin, Example]]:
    """The frames of `train`, and of `dev` if any are listed. One may be in both."""
    roots = (listing.location / "training", listing.location)
    places = (root / name for name in ("velodyne", "velodyne_reduced") for root in roots)
    folder = next((place for place in places if place.is_dir()), None)
    scans = kitti_files.FilesByName(folder, ".bin") if folder else {}
    if not scans:
        return
    for split, names in _Split(listing, list(scans)).items():
        for name in names:
            frame = Frame(scans[name], listing.params.encoding)
            with listing.CollectingFaults():
                frame.calibration  # noqa: B018  Reading it is the check.
            yield Origin(split, str(listing.location)), Example(name, (str(frame.scan),))


def _Split(listing: Listing, names: list[str]) -> dict[str, list[str]]:
    """Divides the frames by train.txt and val.txt. A missing list means all the other frames."""
    root, notes = listing.location, listing.notes
    listed: dict[str, set[str]] = {}
    gaps, num_wanted = [], 0
    for split, file in (("train", "train.txt"), ("dev", "val.txt")):
        if path := next((p for p in (root / file, root / "ImageSets" / file) if p.is_file()), None):
            wanted = _ReadList(path, set(names), listing.params.encoding)
            num_wanted += len(wanted)
            listed[split] = wanted.intersection(names)
            if len(listed[split]) < len(wanted):
                count = len(listed[split])
                gaps.append(f"{path} names {len(wanted):,} frames, of which {count:,} have a scan.")
    tests = [path for path in (root / "test.txt", root / "ImageSets/test.txt") if path.is_file()]
    if tests and "train" not in listed and not listing.is_format_1:
        raise DataError(
            f"{tests[0]} is not read, so its frames could be trained on. List the training frames "
            "in train.txt, and those to score in val.txt."
        )
    train = listed.get("train", set(names) - listed.get("dev", set()))
    dev = listed.get("dev", set(names) - train)
    is_sample = 2 * sum(map(len, listed.values())) < num_wanted
    if is_sample and len(train) < FEWEST_TO_SPLIT:
        notes.append(f"{' '.join(gaps)} That is too few to split, so the lists are set aside.")
        train, dev = set(names), set()
    elif gaps:
        notes.append(f"{' '.join(gaps)} The others are left out.")
    if not train:
        raise DataError(f"The lists in {root} leave no frame to train on. Name some in train.txt.")
    if not dev:
        notes.append(
            "No frame is held out by a list. Without a dev set, the training frames are scored as "
            "`fit`, which shows whether the model learns, not how well it detects. To hold some "
            f"out, list them in {root / 'val.txt'}."
        )
    return {"train": sorted(train), "dev": sorted(dev)}


def _ReadList(path: Path, known: set[str], encoding: str | None) -> set[str]:
    names = set()
    for where, words in kitti_files.Words(path, encoding):
        if len(words) > 1:
            raise DataError(f"{where}: it must be one frame's name, such as 000042.")
        # A spreadsheet drops the zeros in front.
        names.add(words[0] if words[0] in known else words[0].zfill(6))
    return names
