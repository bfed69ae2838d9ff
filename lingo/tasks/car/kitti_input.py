"""Batches of scans and their boxes, from a folder in KITTI's layout."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core import progress_bar
from lingo.core.data import order
from lingo.core.data.catalogue import (
    CatalogueInput,
    Example,
    HoldOut,
    Inspection,
    Listing,
    Origin,
    Stack,
)
from lingo.core.data.catalogue.indexed_input import FileDigest
from lingo.core.params import Probability, Size
from lingo.tasks.car import kitti_files, kitti_layout
from lingo.tasks.car.augmentation import Augmentation, Scene
from lingo.tasks.car.kitti_layout import Frame

__all__ = ["KittiInput"]

FAR = 1e9
"""Pads a scan, since a detector ignores the points outside its range."""


class KittiInput(CatalogueInput):
    """One set of KITTI's labelled frames.

    A batch has `points` `[batch, points, 4]`, `boxes` `[batch, objects, 7]` in the scan's frame,
    their lower-case `types` `[batch, objects]`, which are empty in the padding, and the `scans`'
    paths `[batch]`. The position counts frames and fixes each one's augmentation, so a run resumes
    at once and exactly.
    """

    class Params(CatalogueInput.Params):
        batch_size: Size = 2
        dev_share: Probability = 0.0
        augment: Augmentation.Params | None = Augmentation.Params()
        """Changes each frame in training."""
        image_size: tuple[Size, Size] | None = None
        """The camera's width and height, for frames without an image. None takes it from `P2`."""
        class_names: list[str] = []
        """The types of object that the detector learns."""
        rare_class_share: Probability = 0.25
        """A class that is in a smaller share of the frames has them repeated, up to about this."""

        _IN_OLDER_RUNS = {"image_size": kitti_files.KITTI_IMAGE_SIZE, "rare_class_share": 0.0}

    NOUN = "frames"
    SHUFFLES_ONE_PASS = False

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self._augment: Augmentation | None = p.augment.Instantiate() if p.augment else None
        self._is_augmented = False

    @classmethod
    def Layout(cls, p: Any) -> str:
        return f"KITTI's {kitti_layout.LAYOUT}. Its makers give it to those who register"

    @classmethod
    def List(cls, listing: Listing) -> Iterator[tuple[Origin, Example]]:
        return kitti_layout.List(listing)

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        kitti_files.CountPoints(example.path)
        scan, labels = FileDigest(example.files[0]), Frame(example.path, params.encoding).labels
        identity = scan + ascii(labels.types.tolist()).encode() + labels.values.tobytes()
        return Inspection(scan, np.char.lower(labels.types).tolist(), identity)

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        return HoldOut(classes_of=lambda frames: (x.facts for x in frames))

    @functools.cached_property
    def frames(self) -> dict[str, Frame]:
        """The frames that this input reads, by name."""
        p = self.params
        return {x.name: Frame(x.path, p.encoding, p.image_size) for x in self.examples}

    def Describe(self) -> str:
        frames = progress_bar.Track(self.frames.values(), "Reading labels", len(self.frames))
        counts = collections.Counter(name for frame in frames for name in frame.objects[0])
        objects = ", ".join(f"{name}: {count:,}" for name, count in counts.most_common(10))
        wanted = {name.lower() for name in self.params.class_names}
        others = [str(name) for name, _ in counts.most_common() if name not in wanted]
        if not (wanted and others):
            return f"with {objects or 'no objects'}"
        return (
            f"with {objects}. These types are background, and are not detected: "
            f"{', '.join(others)}. To detect one, list it in task.more_classes, as in "
            f"task.more_classes:[{others[0]}]"
        )

    @functools.cached_property
    def _cutouts(self) -> dict[str, list[Scene]]:
        frames = progress_bar.Track(self.frames.values(), "Cutting out objects", len(self.frames))
        scenes = (Scene(frame.Points(), *frame.objects) for frame in frames)
        return self._augment.Cutouts(scenes) if self._augment else {}

    def TrainingPass(self) -> np.ndarray:
        wanted = {name.lower() for name in self.params.class_names}
        held = [wanted.intersection(self.frames[x.name].objects[0]) for x in self.examples]
        return order.WithRareClassesRepeated(held, self.params.rare_class_share)

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        self._is_augmented = bool(self._augment) and not (once or self.do_eval)
        if self._is_augmented:
            self._cutouts  # noqa: B018  Now, and not on the thread that loads.
        return super().Stream(position, once)

    def Spec(self) -> Mapping[str, tf.TensorSpec]:
        return {
            "points": tf.TensorSpec([None, 4]),
            "boxes": tf.TensorSpec([None, 7]),
            "types": tf.TensorSpec([None], tf.string),
            "scans": tf.TensorSpec([], tf.string),
        }

    def Load(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        frame = self.frames[example.name]
        scene = Scene(frame.Points(), *frame.objects)
        if self._augment and self._is_augmented and not once:
            random = np.random.default_rng([self._seed % 2**64, number])
            scene = self._augment.Apply(scene, self._cutouts, random)
        return {
            "points": scene.points,
            "boxes": scene.boxes,
            "types": scene.types,
            "scans": os.fsencode(frame.scan),
        }

    def Collate(self, loaded: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        fills = dict.fromkeys(loaded[0], 0.0) | {"points": FAR}
        return {name: Stack([x[name] for x in loaded], fill) for name, fill in fills.items()}

    def _ContentInFormat1(self) -> Iterator[bytes]:
        for name, frame in self.frames.items():
            yield ascii(
                [name, kitti_files.CountPoints(frame.scan), frame.labels.types.tolist()]
            ).encode()
            yield frame.labels.values.tobytes()
