"""The base of the benchmarks' average precisions: it collects frames, and breaks scores down."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from lingo.core import left_out, tables
from lingo.core.model.metrics import BaseMetric
from lingo.core.params import InstantiableParams, ParamsError
from lingo.errors import DataError, UserError
from lingo.tasks.car import breakdown_metric, matching, plots
from lingo.tasks.car.breakdown_metric import ByDistance, ByNumPoints, ByRotation
from lingo.tasks.car.evaluation_metadata import EvaluationMetadata

__all__ = ["APMetrics"]
left_out.ExplainIn(__name__)

Columns: TypeAlias = dict[str, np.ndarray]
"""Arrays with a row for each object, or for each detection."""


class APMetrics(BaseMetric):
    """Average precision over the frames given to `Update`. A subclass is one benchmark's rules."""

    class Params(InstantiableParams):
        metadata: Any = None
        """An `EvaluationMetadata`, which may be given first without its name. None is the
        benchmark's own."""
        box_type: Literal["3d", "bev"] = "3d"
        """Whether overlap is of volumes, or of areas seen from above."""
        breakdown_metrics: list[str] = ["difficulty", "distance", "num_points", "rotation"]
        """The breakdowns that `Reports` writes and plots: `num_points` only if they are known."""

        def __init__(self, metadata: EvaluationMetadata | None = None, /, **settings: Any) -> None:
            super().__init__(**{"metadata": metadata, **settings})

    METADATA: type[EvaluationMetadata]
    MAIN_DIFFICULTY: str
    """The difficulty by which the benchmark ranks detectors."""

    def __init__(self, params: Params) -> None:
        self.params = params.Copy()
        self.metadata = params.metadata or self.METADATA()
        if not isinstance(self.metadata, self.METADATA):
            raise ParamsError(f"metadata must be a {self.METADATA.__name__}, not {self.metadata}.")
        for name in params.breakdown_metrics:
            breakdown_metric.ByName(name)
        self._frames: dict[Any, tuple[Columns, Columns]] = {}

    def Update(self, str_id: Any, result: Mapping[str, Any]) -> None:
        """Adds a frame. One with the same id is replaced, so that none counts twice.

        Args:
            str_id: The frame's name.
            result: For `n` objects, `groundtruth_bboxes` `[n, 7]` and `groundtruth_labels`,
                `groundtruth_difficulties` and, if they are known, `groundtruth_num_points` `[n]`.
                For the detections, as `DecodeWithNMS` gives them for one frame,
                `detection_boxes` `[classes, slots, 7]` and `detection_scores` `[classes, slots]`.
                The slots in use are those in `detection_mask`, or without it those that score
                above 0. KITTI also reads `detection_heights_in_pixels`, without which no detection
                is too small. A field that is None counts as absent.
        """

        def Field(
            name: str, shape: tuple[int | None, ...], default: np.ndarray | None = None
        ) -> np.ndarray:
            """Returns `result[name]`, or else `default`. In `shape`, None fits any size."""
            if result.get(name) is None:
                if default is None:
                    raise DataError(f"The result for the frame {str_id!r} has no {name}.")
                return default
            array = np.asarray(result[name], np.float64)
            if not array.size and 0 in shape:
                array = array.reshape([size or 0 for size in shape])
            fits = (n in (None, size) for n, size in zip(shape, array.shape, strict=True))
            if array.ndim != len(shape) or not all(fits) or not np.isfinite(array).all():
                raise DataError(
                    f"{name} of the frame {str_id!r} must be finite numbers of shape {shape}, but "
                    f"has shape {array.shape} and {np.count_nonzero(~np.isfinite(array))} values "
                    "that are not finite."
                )
            return array

        labels = Field("groundtruth_labels", (None,))
        unknown = np.full(labels.shape, np.nan)
        objects = {
            "labels": labels,
            "boxes": Field("groundtruth_bboxes", (len(labels), 7)),
            "difficulties": Field("groundtruth_difficulties", labels.shape),
            "num_points": Field("groundtruth_num_points", labels.shape, unknown),
        }
        scores = Field("detection_scores", (self.metadata.NumClasses(), None))
        used = np.nonzero(Field("detection_mask", scores.shape, scores > 0))
        tall = np.full(scores.shape, np.inf)
        detections = {
            "labels": used[0],
            "boxes": Field("detection_boxes", (*scores.shape, 7))[used],
            "scores": scores[used],
            "heights": Field("detection_heights_in_pixels", scores.shape, tall)[used],
        }
        self._frames[str_id] = (objects, detections)
        self.__dict__.pop("_joined", None)

    def _ComputeFinalMetrics(
        self,
        classids: Sequence[int] | None = None,
        difficulty: str | None = None,
        distance: int | None = None,
        num_points: int | None = None,
        rotation: int | None = None,
    ) -> dict[str, list[dict[str, Any]]]:
        """Scores some classes, on all objects or on those in some bins.

        Finding an object outside the bins is neither right nor wrong, and a false detection counts
        only within them.

        Args:
            classids: Labels. None is all that the benchmark scores.
            difficulty: One of the metadata's. None counts every object.
            distance: The number of a bin of `breakdown_metric.ByDistance`, or None for all.
            num_points: The same for `ByNumPoints`.
            rotation: The same for `ByRotation`.

        Returns:
            `scalars` and `curves`, each with a dict for each class. The scalars are fractions, `ap`
            and `recall` among them, and the count `objects`. A curve, such as `pr`, is float32
            `[NumberOfPrecisionRecallPoints() + 1, 2]`: precision, then recall.
        """
        known, levels = self.metadata.EvalClassIndices(), self.metadata.DifficultyLevels()
        classids = known if classids is None else classids
        if not set(classids) <= set(known):
            raise UserError(f"classids {list(classids)} must be among those scored: {known}.")
        if difficulty is not None and difficulty not in levels:
            raise UserError(f"difficulty {difficulty!r} is none of {', '.join(levels)}.")
        if num_points is not None and not self._has_num_points:
            raise UserError("To score by num_points, give groundtruth_num_points in every Update.")
        objects, detections, pairs = self._joined
        objects, detections = dict(objects), dict(detections)
        kinds = [kind(self.metadata) for kind in (ByDistance, ByNumPoints, ByRotation)]
        for side in (objects, detections):
            side["is_in_bins"] = np.ones(len(side["labels"]), bool)
            for kind, index in zip(kinds, (distance, num_points, rotation), strict=True):
                if index is not None:
                    side["is_in_bins"] &= kind.Holds(index, side)
        scored = [self._Evaluate(objects, detections, pairs, i, difficulty) for i in classids]
        return {
            "scalars": [scalars for scalars, _ in scored],
            "curves": [
                {k: v.astype(np.float32) for k, v in curves.items()} for _, curves in scored
            ],
        }

    @property
    def value(self) -> float:
        """The mean AP in percent, at the main difficulty, of the classes that have objects."""
        scalars = self._ComputeFinalMetrics(difficulty=self.MAIN_DIFFICULTY)["scalars"]
        return 100 * float(np.mean([s["ap"] for s in scalars if s["objects"]] or 0))

    def Breakdown(self, name: str) -> dict[str, Columns]:
        """For each class, each scalar as an array over the bins, at the main difficulty."""
        bins = breakdown_metric.ByName(name)(self.metadata).Bins()
        choices: list[dict[str, Any]] = [
            {"difficulty": self.MAIN_DIFFICULTY, name: b} for b in bins
        ]
        rows = [self._ComputeFinalMetrics(**choice)["scalars"] for choice in choices]
        return {
            class_name: {key: np.array([row[i][key] for row in rows]) for key in rows[0][i]}
            for i, class_name in enumerate(self._scored_names)
        }

    def Reports(self) -> dict[str, str | np.ndarray]:
        """A plot of the curves, and for each breakdown a table and a plot."""
        levels = self.metadata.DifficultyLevels()
        curves = {d: self._ComputeFinalMetrics(difficulty=d)["curves"] for d in levels}
        panels = {
            f"{name}, {self.params.box_type}": {d: curves[d][i]["pr"] for d in levels}
            for i, name in enumerate(self._scored_names)
        }
        reports: dict[str, str | np.ndarray] = {"curves": np.array(plots.PrecisionRecall(panels))}
        for name in self.params.breakdown_metrics:
            if name == ByNumPoints.NAME and not self._has_num_points:
                continue
            kind, classes = breakdown_metric.ByName(name)(self.metadata), self.Breakdown(name)
            labels = list(kind.Bins().values())
            lines = [["class", name, *next(iter(classes.values()))]]
            for class_name, columns in classes.items():
                for label, *row in zip(labels, *columns.values(), strict=True):
                    lines.append([class_name, label, *(f"{x:.7g}" for x in row)])
            reports[f"by_{name}.csv"] = tables.Csv(lines)
            reports[f"by_{name}"] = np.array(plots.Breakdown(kind.TITLE, labels, classes))
        return reports

    @abc.abstractmethod
    def _Evaluate(
        self,
        objects: Columns,
        detections: Columns,
        pairs: matching.Pairs,
        classid: int,
        difficulty: str | None,
    ) -> tuple[dict[str, float], Columns]:
        """One class's scalars and curves, from all the boxes and the pairs that overlap."""

    def _MinIoU(self, classid: int) -> float:
        return self.metadata.IoUThresholds()[self.metadata.ClassNames()[classid]]

    @property
    def _has_num_points(self) -> bool:
        return not np.isnan(self._joined[0]["num_points"]).any()

    @property
    def _scored_names(self) -> list[str]:
        return [self.metadata.ClassNames()[i] for i in self.metadata.EvalClassIndices()]

    @functools.cached_property
    def _joined(self) -> tuple[Columns, Columns, matching.Pairs]:
        """The objects and the detections of all frames, and the pairs that overlap."""
        frames = list(self._frames.values())
        objects = _Join([x for x, _ in frames], ["labels", "difficulties", "num_points"])
        detections = _Join([x for _, x in frames], ["labels", "scores", "heights"])
        a, b = (matching.Boxes(x["frames"], x["boxes"]) for x in (objects, detections))
        return objects, detections, matching.Overlapping(a, b, self.params.box_type)


def _Join(frames: list[Columns], keys: list[str]) -> Columns:
    """Concatenates the frames' `boxes` and `keys`, and adds `frames`, each row's frame number."""
    no_rows = {"boxes": np.zeros((0, 7))} | dict.fromkeys(keys, np.zeros(0))
    joined = {key: np.concatenate([no_rows[key], *(x[key] for x in frames)]) for key in no_rows}
    counts = [len(frame["boxes"]) for frame in frames]
    return joined | {"frames": np.repeat(np.arange(len(frames)), counts)}
