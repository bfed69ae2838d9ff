"""PointPillars on KITTI's 3D object data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lingo import model_registry
from lingo.core.data import order
from lingo.core.model import optimizer, schedule
from lingo.core.model.model_params import SingleTaskModelParams
from lingo.core.params import origins
from lingo.errors import DataError
from lingo.tasks.car import grid_ranges, kitti_layout, scan_ranges
from lingo.tasks.car.augmentation import Augmentation
from lingo.tasks.car.kitti_input import KittiInput
from lingo.tasks.car.kitti_layout import Frame
from lingo.tasks.car.pillars import PointPillars

_RARE_SHARE = 0.05
"""A class with a smaller share of the commonest one's objects is weighted. KITTI has none."""
_MAX_WEIGHT = 10.0
_PILLARS_A_STEP = 8
"""The grid grows by this many pillars at a time, because the backbone halves it three times."""
_HEIGHT_STEP_METRES = 0.5


@model_registry.RegisterSingleTaskModel
class Pillars(SingleTaskModelParams):
    """PointPillars at its published size, for a GPU: --data_dir holds KITTI's training/."""

    STEPS = 160 * 3712 // 2
    """160 passes over the usual training split."""
    LEARNING_RATE = 1e-3
    MOST_OUTSIDE = (0.05, 0.05, 0.05)
    """The share of a class that may lie outside the grid along x, y and z. KITTI has up to 2%."""

    def Train(self) -> KittiInput.Params:
        return KittiInput.Params(split="train", batch_size=2)

    def Dev(self) -> KittiInput.Params:
        return self.Train().Set(split="dev")

    def Fit(self) -> KittiInput.Params:
        """The training frames as they are. They are scored only if none is held out."""
        return self.Train()

    def Task(self) -> PointPillars.Params:
        p = PointPillars.Params(name="detector")
        p.train.Set(max_steps=self.STEPS, learning_rate=self.LEARNING_RATE)
        p.train.clip_gradient_norm_to_value = 10.0
        p.train.optimizer = optimizer.AdamW.Params(weight_decay=0.01, beta2=0.99)
        p.train.lr_schedule = schedule.LinearRampupCosineSchedule.Params(
            warmup_init=0.1, warmup_steps=None, warmup_share=0.05, final_value=0.01
        )
        p.eval.decoder_samples_per_summary = 0  # So that the result files are all of one step.
        return p

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        if not p.input.data_dir:
            return
        catalogue = KittiInput.Catalogue(p.input)
        catalogue.inventory.problems.Raise()
        training = KittiInput.ExamplesFor(p.input)
        all_frames = [Frame(x.path, p.input.encoding, p.input.image_size) for x in training]
        yield from self._Classes(p, all_frames)
        yield "input.class_names", [kind.name for kind in p.task.classes]
        yield from self._Weights(p, all_frames)
        examples = catalogue.Set(p.input.split).Sample(kitti_layout.SAMPLE_SIZE)
        frames = [Frame(x.path, p.input.encoding, p.input.image_size) for x in examples]
        scans = [frame.Points() for frame in frames]
        yield "task.pillars.reads_percent", scan_ranges.CanReadPercent(scans)
        scales = scan_ranges.ReflectanceScales(p.task.pillars)
        for name, value in scan_ranges.Measure(scans, scales).items():
            yield f"task.training_scans.{name}", value
        if p.task.training_scans:  # Older runs have none, and keep their grid.
            ground = scan_ranges.OtherGround(p.task.training_scans)
            yield from self._Grid(p.task, ground, all_frames)
            yield from self._BoxLimit(p.task, all_frames)
            if ground is not None:
                for number, kind in enumerate(p.task.classes):
                    yield f"task.classes[{number}].z", round(ground + kind.size[2] / 2, 2)

    def _Classes(self, p: Any, frames: Sequence[Frame]) -> Iterator[tuple[str, Any]]:
        """Gives each added type its median box, and the thresholds of the class most like it."""
        kept, wanted = list(p.task.classes), p.task.more_classes
        is_open = wanted is None and origins.Assignment(self.Task(), "classes") is None
        if is_open and not kitti_layout.AreKittisOwn(frames):
            wanted = list(grid_ranges.BoxesByClass(frames, kitti_layout.Types(frames)))
            labelled = [kind for kind in kept if kind.name.lower() in map(str.lower, wanted)]
            # An override of a class names it by its index in the list, so then none may move.
            if wanted and kept == self.Task().classes:
                kept = labelled
        known = {kind.name.lower() for kind in p.task.classes}
        names = [name for name in wanted or () if name.lower() not in known]
        if not known or not (names or len(kept) < len(known)):
            return
        boxes, added = grid_ranges.BoxesByClass(frames, names), []
        for name in names:
            if name not in boxes:
                raise DataError(
                    f"task.more_classes has {name}, but no training frame in {p.input.data_dir} "
                    "has such an object in the camera's view. Spell it as the labels do."
                )
            z, *size = np.median(boxes[name][:, 2:6], axis=0).astype(float).round(2).tolist()
            gaps = [np.abs(np.log(np.divide(kind.size, size))).sum() for kind in p.task.classes]
            closest = p.task.classes[int(np.argmin(gaps))]
            added.append(closest.Copy().Set(name=name, size=tuple(size), z=z, weight=1.0))
        yield "task.classes", [*kept, *added]

    def _Weights(self, p: Any, frames: Sequence[Frame]) -> Iterator[tuple[str, Any]]:
        """Makes a rare class, with its frames repeated, count about as much as the commonest."""
        names = [kind.name for kind in p.task.classes]
        counts = np.array([[frame.labels.Are(name).sum() for name in names] for frame in frames])
        held = [set(np.flatnonzero(frame_counts)) for frame_counts in counts]
        in_a_pass = counts[order.WithRareClassesRepeated(held, p.input.rare_class_share)].sum(0)
        totals = counts.sum(0)
        for number, total in enumerate(totals):
            if 0 < total < _RARE_SHARE * totals.max() and p.task.classes[number].weight == 1:
                weight = min(in_a_pass.max() / in_a_pass[number], _MAX_WEIGHT)
                yield f"task.classes[{number}].weight", round(float(weight), 1)

    def _BoxLimit(self, p: Any, frames: Sequence[Frame]) -> Iterator[tuple[str, Any]]:
        """Makes room for twice as many detections of a class as the fullest frame has objects."""
        counts = (frame.labels.Are(kind.name).sum() for frame in frames for kind in p.classes)
        most = int(max(counts, default=0))
        if 2 * most > p.max_boxes_per_class:
            yield "task.max_boxes_per_class", 2 * most

    def _Grid(
        self, p: Any, ground: float | None, frames: Sequence[Frame]
    ) -> Iterator[tuple[str, Any]]:
        """Moves the grid to a ground that is not where KITTI's is, and widens it to the boxes."""
        spans = {key: p.pillars.Get(key) for key in grid_ranges.KEYS}
        if ground is not None:
            rise = ground - scan_ranges.KITTI_GROUND
            spans["z_range"] = tuple(round(z + rise, 2) for z in self.Task().pillars.z_range)
        boxes = grid_ranges.BoxesByClass(frames, [kind.name for kind in p.classes])
        steps = [_PILLARS_A_STEP * p.pillars.pillar_size] * 2 + [_HEIGHT_STEP_METRES]
        for axis, (key, span) in enumerate(spans.items()):
            origin = origins.Assignment(p.pillars, key)
            is_users_own = origin is not None and not origin.startswith(__file__)
            if p.widen_grid and not is_users_own:
                span = grid_ranges.Widened(span, axis, boxes, self.MOST_OUTSIDE[axis], steps[axis])
            if span != p.pillars.Get(key):
                yield f"task.pillars.{key}", span

    def HasDataset(self, input_params: KittiInput.Params) -> bool:
        p = input_params
        return (p.split == "dev") == (not p.data_dir or "dev" in KittiInput.Catalogue(p).splits)


@model_registry.RegisterSingleTaskModel
class PillarsTiny(Pillars):
    """A small PointPillars that fits a few of KITTI's frames in minutes on a CPU."""

    STEPS = 4000
    LEARNING_RATE = 5e-3
    MOST_OUTSIDE = (0.2, 0.05, 0.05)
    """This grid is short on purpose: a tenth of KITTI's cars lie beyond it."""

    def Train(self) -> KittiInput.Params:
        gentle = Augmentation.Params(paste={}, object_degrees=0.0, object_shift=0.0)
        return super().Train().Set(augment=gentle.Set(degrees=5.0, zoom=0.02, shift=0.1))

    def Task(self) -> PointPillars.Params:
        p = super().Task()
        p.pillars.Set(x_range=(0.0, 51.2), y_range=(-25.6, 25.6), pillar_size=0.4, output_dim=16)
        p.backbone.Set(stage_dims=[32, 64], stage_layers=[3, 3], upsampled_dim=32)
        p.pillars.bn_decay = p.backbone.bn_decay = 0.97
        # Anchors lie 0.8 m apart, so the nearest overlaps an object less than at full size.
        p.classes[0].Set(match_iou=0.5, background_iou=0.35)
        for kind in p.classes[1:]:
            kind.Set(match_iou=0.35, background_iou=0.2)
        return p
