"""What decoding a set of KITTI's frames yields: result files, scores, breakdowns and pictures."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lingo.core import json_text
from lingo.core.model.metrics import AverageMetric, BaseMetric, DerivedMetric
from lingo.tasks.car import geometry, kitti_protocol, kitti_scores, plots
from lingo.tasks.car.kitti_ap_metric import KITTIAPMetrics
from lingo.tasks.car.kitti_files import Objects
from lingo.tasks.car.kitti_layout import Frame
from lingo.tasks.car.prediction import Detections

MAIN_METRIC = "mean_ap"
_FOUND_IOU = 0.5


class KittiReport(BaseMetric):
    """A metric whose value is the mean 3D AP of the detector's classes, moderate and at 40 recalls.

    It leaves out a class with no object that counts, and is NaN if that is so for all of them.

    Args:
        names: The classes that the detector knows.
        extent: What the pictures show.
        num_pictures: How many frames, from the first, are drawn.
        read_frame: Gives the frame of a scan's path.
    """

    def __init__(
        self,
        names: Sequence[str],
        extent: plots.Extent,
        num_pictures: int,
        read_frame: Callable[[Path], Frame] = Frame,
    ) -> None:
        self._read_frame = read_frame
        self._names = [name.lower() for name in names]
        self._extent, self._num_pictures = extent, num_pictures
        self._frames: dict[str, tuple[Objects, Objects]] = {}
        self._pictures: dict[str, np.ndarray] = {}
        self._shares = {
            f"{name}/{share}": AverageMetric()
            for name in self._names
            for share in ("recall", "precision")
        }
        self._breakdowns = KITTIAPMetrics(KITTIAPMetrics.Params())
        self._breakdowns.warns = False  # The table does.

    def Metrics(self) -> dict[str, BaseMetric]:
        """Returns this metric, and the figures that go with it in a run's result."""
        keys = [f"{name}/{view}/moderate/r40" for name in self._names for view in ("bev", "3d")]
        figures = {key: DerivedMetric(functools.partial(self._Figure, key)) for key in keys}
        recalls = {
            f"{name}/recall": DerivedMetric(functools.partial(self._Recall, name))
            for name in self._names
        }
        return {MAIN_METRIC: self, **figures, **self._shares, **recalls}

    def Update(self, scan: bytes, found: Detections) -> str:
        """Adds what was found in the scan with this path. Returns the frame's name."""
        frame = self._read_frame(Path(os.fsdecode(scan)))
        points, results = frame.Points(), frame.calibration.Results(*found)
        self._frames[frame.name] = (frame.labels, results)
        self.__dict__.pop("_scores", None)
        self._UpdateRecallAndPrecision(frame.labels, results)
        self._UpdateBreakdowns(frame, points, results)
        if len(self._pictures) < self._num_pictures:
            types, boxes = frame.objects
            image = plots.DrawFromAbove(
                self._extent, points, *found, boxes[np.isin(types, self._names)]
            )
            self._pictures[f"frame/{frame.name}"] = np.array(image)
        return frame.name

    @property
    def value(self) -> float:
        names = [name for name in self._names if self._scores.objects[f"{name}/moderate"]]
        return float(np.mean([self._Figure(f"{name}/3d/moderate/r40") for name in names] or np.nan))

    def Reports(self) -> dict[str, str | np.ndarray]:
        return {
            **{f"data/{name}.txt": results.ToText() for name, (_, results) in self._frames.items()},
            "scores.txt": self._scores.Table(),
            "scores.json": json_text.ToJson(self._scores.Figures(), indent=1) + "\n",
            **self._breakdowns.Reports(),
            "curves": np.array(plots.KittiCurves(self._scores)),
            **self._pictures,
        }

    @functools.cached_property
    def _scores(self) -> kitti_scores.Scores:
        labels = [labels for labels, _ in self._frames.values()]
        results = [results for _, results in self._frames.values()]
        return kitti_scores.Score(labels, results, self._names)

    def _Figure(self, key: str) -> float:
        """An AP, or NaN if no labelled object of its class counts."""
        counted = self._scores.objects[f"{key.rsplit('/', 3)[0]}/moderate"]
        return self._scores.Figures()[key] if counted else np.nan

    def _Recall(self, name: str) -> float:
        recall = self._shares[f"{name}/recall"]
        return recall.value if recall.total_weight else np.nan

    def _UpdateRecallAndPrecision(self, labels: Objects, results: Objects) -> None:
        """Adds to recall and precision at one threshold, which unlike AP suit a few frames."""
        is_plain = kitti_protocol.Levels(labels) >= kitti_protocol.DIFFICULTIES["moderate"].level
        is_plain |= labels.heights_in_pixels == 0  # With no image box, it has no difficulty.
        for name in self._names:
            sure = results[results.Are(name) & (results.scores >= plots.SURE_SCORE)]
            is_class = labels.Are(name)
            meets = geometry.IoUBev(labels.boxes[is_class, None], sure.boxes) >= _FOUND_IOU
            for is_found in meets.any(1)[is_plain[is_class]]:
                self._shares[f"{name}/recall"].Update(is_found)
            if len(sure):  # A second detection of one object is wrong.
                right = min(meets.any(0).sum(), meets.any(1).sum())
                self._shares[f"{name}/precision"].Update(right / len(sure), len(sure))

    def _UpdateBreakdowns(self, frame: Frame, points: np.ndarray, results: Objects) -> None:
        names, labels = self._breakdowns.metadata.ClassNames(), frame.labels
        is_within = geometry.IsWithinBBox3D(points[:, :3], frame.calibration.ScanBoxes(labels))
        mask = np.array([results.Are(name) for name in names])
        result = {
            "groundtruth_labels": np.argmax([labels.Are(name) for name in names], 0),
            "groundtruth_bboxes": labels.boxes,
            "groundtruth_difficulties": kitti_protocol.Levels(labels),
            "groundtruth_num_points": is_within.sum(0),
            "detection_mask": mask,
            "detection_boxes": mask[..., None] * results.boxes,
            "detection_scores": mask * results.scores,
            "detection_heights_in_pixels": mask * results.heights_in_pixels,
        }
        self._breakdowns.Update(frame.name, result)
