"""A detector's outputs as lists of objects, and its handler for scan files."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lingo.core.model.predict_handler import OutputFile, PredictHandler, RunSubgraph
from lingo.errors import DataError
from lingo.tasks.car import kitti_files, plots, scan_ranges
from lingo.tasks.car.kitti_files import Calibration
from lingo.tasks.car.kitti_layout import Frame

_log = logging.getLogger(__name__)


class Detections(NamedTuple):
    """What was found in one scan, in the scan's frame, best first."""

    types: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray

    def ToJson(self) -> list[dict[str, Any]]:
        return [
            {"label": str(name), "score": round(float(score), 4), "box": box.round(3).tolist()}
            for name, box, score in zip(self.types, self.boxes, self.scores, strict=True)
        ]


def Unbatch(outputs: Mapping[str, np.ndarray], names: Sequence[str]) -> Iterator[Detections]:
    """The slots in use, for each scan, of what `PointPillars.Detect` gave."""
    for boxes, scores, mask in zip(*(outputs[k] for k in ("boxes", "scores", "mask")), strict=True):
        labels, slots = np.nonzero(mask)
        order = np.argsort(-scores[labels, slots], kind="stable")
        used = labels[order], slots[order]
        yield Detections(np.array(names)[used[0]], boxes[used].astype(np.float64), scores[used])


class ScanHandler(PredictHandler):
    """Gives each scan's `detections`, and as files its KITTI result and a picture from above."""

    suffixes = (".bin",)
    batch_size = 1
    output_files = "optional"

    def __init__(
        self,
        names: Sequence[str],
        extent: plots.Extent,
        seen: scan_ranges.ScanRanges | None,
        reflectance_scales: Sequence[float],
        image_size: tuple[int, int] | None,
    ) -> None:
        self._names, self._extent = names, extent
        self._seen, self._scales, self._image_size = seen, reflectance_scales, image_size
        self._has_warned = False

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        frame = Frame(path, self.encoding, self._image_size)
        if frame.has_calibrations:
            points, calibration = frame.Points(), frame.calibration
        else:
            points, calibration = self._ReadWithoutCalibration(path), None
        if self._seen:
            scan_ranges.Check(str(path), points, self._seen, self._scales)
        yield str(path), (points, calibration)

    def ReadArray(self, array: np.ndarray, name: str) -> Any:
        if array.ndim != 2 or array.shape[1] != 4 or array.dtype.kind != "f":
            raise DataError(f"{name} is {list(array.shape)}, but a scan is float [points, 4].")
        points = array[np.isfinite(array).all(1)].astype(np.float32)
        if self._seen:
            points = scan_ranges.CutToView(points, self._seen)
            scan_ranges.Check(name, points, self._seen, self._scales)
        return points, None

    def _ReadWithoutCalibration(self, path: Path) -> np.ndarray:
        points = kitti_files.ReadScan(path)
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s has no calibration, since no folder calib/ lies beside its own. Such a scan "
                "gets no KITTI result file.",
                path,
            )
        return scan_ranges.CutToView(points, self._seen) if self._seen else points

    def OtherFiles(self, path: Path) -> Iterable[Path]:
        return Frame(path).Companions()  # They have the names that results get.

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        for points, calibration in examples:
            outputs = run("unchecked", points=points[None])
            (found,) = Unbatch(outputs, self._names)
            line = self._Fields(points, calibration, found)
            has_full_class = outputs["mask"].all(-1).any()
            yield line | ({"truncated": True} if has_full_class else {})

    def _Fields(
        self, points: np.ndarray, calibration: Calibration | None, found: Detections
    ) -> dict[str, Any]:
        """Returns a scan's detections and picture, and a KITTI result file if it is calibrated."""

        def Draw(path: Path) -> None:
            plots.DrawFromAbove(self._extent, points, *found).save(path, "PNG")

        fields = {"detections": found.ToJson(), "picture": OutputFile(".png", Draw)}
        if calibration:
            text = calibration.Results(*found).ToText()
            fields["output"] = OutputFile(".txt", lambda path: path.write_text(text, "utf-8"))
        return fields
