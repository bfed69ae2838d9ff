"""KITTI's whole table of scores, from the labels and results of some frames. No TensorFlow."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from lingo.tasks.car import kitti_protocol, matching
from lingo.tasks.car.kitti_files import Objects
from lingo.tasks.car.kitti_protocol import DIFFICULTIES, MIN_IOU, NEIGHBOURS, RECALLS
from lingo.tasks.car.matching import Boxes, View

_log = logging.getLogger(__name__)
_ORIENTATIONS: dict[View, str] = {"2d": "aos", "bev": "bev_ahs", "3d": "3d_ahs"}
_NO_ALPHA = -10
_OTHER_MIN_IOU = 0.5
_TYPES = (*MIN_IOU, "Van", "Truck", "Person_sitting", "Tram", "Misc", "DontCare")


@dataclasses.dataclass
class Scores:
    """The curves of each class, with its name in lower case."""

    min_ious: Mapping[str, float]
    """By class, as it is spelt, the IoU that a match must be over."""
    curves: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """By `class/measure`, `[3, 41]`: easy, moderate and hard at each recall."""
    objects: dict[str, int] = dataclasses.field(default_factory=dict)
    """By `class/difficulty`, how many count."""
    detections: dict[str, int] = dataclasses.field(default_factory=dict)
    """By class."""

    def Figures(self) -> dict[str, float]:
        """Percentages, by keys such as `car/3d/moderate/r40`."""
        return {
            f"{key}/{difficulty}/{points}": 100 * mean
            for key, curves in self.curves.items()
            for difficulty, curve in zip(DIFFICULTIES, curves, strict=True)
            for points, mean in kitti_protocol.Averages(curve).items()
        }

    def Table(self) -> str:
        """The figures, for people."""
        figures, lines = self.Figures(), []
        columns = list(itertools.product(["r11", "r40"], DIFFICULTIES))
        for name, min_iou in self.min_ious.items():
            lower_name = name.lower()
            counts = ", ".join(f"{self.objects[f'{lower_name}/{d}']:,} {d}" for d in DIFFICULTIES)
            lines.append(
                f"{name}, IoU {min_iou}: {counts}; {self.detections[lower_name]:,} detections"
            )
            if self.detections[lower_name]:
                lines.append(" " * 10 + "".join(f"{f'{r.upper()} {d}':>14}" for r, d in columns))
                for key in (key for key in self.curves if key.startswith(f"{lower_name}/")):
                    cells = "".join(f"{figures[f'{key}/{d}/{r}']:14.3f}" for r, d in columns)
                    lines.append(f"  {key.rpartition('/')[2]:8}{cells}")
            lines.append("")
        return "\n".join(lines)

    def CurveFiles(self) -> dict[str, str]:
        """Text by file name: a row for each recall, with the values for the three difficulties."""
        return {
            f"{key.replace('/', '_')}.txt": "".join(
                " ".join(f"{x:.6f}" for x in row) + "\n"
                for row in zip(RECALLS, *curves, strict=True)
            )
            for key, curves in self.curves.items()
            if self.detections[key.rpartition("/")[0]]
        }


def OwnClasses(labels: Sequence[Objects], results: Sequence[Objects]) -> list[str]:
    """The labelled types that KITTI does not have or that were detected, in lower case."""
    truth = Objects.Join(labels)
    detected = set(Objects.Join(results).types.tolist())
    is_scored = (~truth.Are(*_TYPES) | truth.Are(*detected)) & ~truth.Are("DontCare")
    return sorted({name.lower() for name in truth.types[is_scored].tolist()})


def Score(
    labels: Sequence[Objects], results: Sequence[Objects], classes: Sequence[str] = ()
) -> Scores:
    """Scores each frame's results against its labels. A class without detections scores 0.

    KITTI's three classes are always scored. Any other among `classes` needs an IoU of over 0.5.
    """
    others = [name for name in classes if name.lower() not in map(str.lower, MIN_IOU)]
    min_ious = MIN_IOU | dict.fromkeys(others, _OTHER_MIN_IOU)
    truth, found = Objects.Join(labels), Objects.Join(results)
    frames, found_frames = (
        np.repeat(np.arange(len(labels)), [len(part) for part in parts])
        for parts in (labels, results)
    )
    levels, is_region = kitti_protocol.Levels(truth), truth.Are("DontCare")
    has_alpha = not (found.alpha == _NO_ALPHA).any()
    scores, precisions, similarities = Scores(min_ious), {}, {}
    for view, orientation in _ORIENTATIONS.items():
        a, b = (x.image_boxes if view == "2d" else x.boxes for x in (truth, found))
        angles = (truth.alpha, found.alpha) if view == "2d" else (a[:, 6], b[:, 6])
        pairs = matching.Overlapping(Boxes(frames, a), Boxes(found_frames, b), view)
        for name, min_iou in min_ious.items():
            lower_name, is_class, is_of_class = name.lower(), truth.Are(name), found.Are(name)
            takes_part = truth.Are(name, *NEIGHBOURS.get(name, ()))
            close = pairs.Select(takes_part[pairs.objects] & (pairs.iou > min_iou))
            is_excused = np.zeros(len(found), bool)
            is_excused[pairs.detections[is_region[pairs.objects] & (pairs.cover > min_iou)]] = True
            curves = []
            for difficulty, limits in DIFFICULTIES.items():
                is_wanted = is_class & (levels >= limits.level)
                is_small = found.heights_in_pixels < limits.min_height
                problem = kitti_protocol.MatchingProblem(
                    close, frames, is_wanted, found.scores, is_of_class, is_small, is_excused
                )
                curves.append(kitti_protocol.Evaluate(problem, *angles))
                scores.objects[f"{lower_name}/{difficulty}"] = int(is_wanted.sum())
            scores.detections[lower_name] = int(is_of_class.sum())
            precisions[f"{lower_name}/{view}"] = np.array([curve.precision for curve in curves])
            if has_alpha or view != "2d":
                similarities[f"{lower_name}/{orientation}"] = np.array(
                    [c.similarity for c in curves]
                )
    measures = (precisions | similarities).items()
    for lower_name in scores.detections:
        scores.curves |= {key: value for key, value in measures if key.startswith(f"{lower_name}/")}
    _Warn(scores, found)
    return scores


def _Warn(scores: Scores, found: Objects) -> None:
    """Warns of too few labelled objects, and of detections that cannot count in the scores."""
    counts = {k: n for k, n in scores.objects.items() if scores.detections[k.rpartition("/")[0]]}
    if warning := kitti_protocol.FewObjectsWarning(counts):
        _log.warning("%s", warning)
    if empty := [key for key, count in counts.items() if not count]:
        _log.warning(
            "No labelled object counts for %s, so their AP means nothing.", ", ".join(empty)
        )
    lowest = min(limits.min_height for limits in DIFFICULTIES.values())
    for name in scores.min_ious:
        if len(heights := found.heights_in_pixels[found.Are(name)]) and heights.max() < lowest:
            _log.warning(
                "Every %s detection is under %s pixels high, so none counts, not even in 3D. "
                "KITTI needs each one's left, top, right and bottom in the image.",
                name,
                lowest,
            )
    if unknown := sorted(set(found.types[~found.Are(*_TYPES, *scores.min_ious)].tolist())):
        _log.warning(
            "Detections of the types %s are not scored. KITTI's classes are %s.",
            ", ".join(unknown[:10]),
            ", ".join(MIN_IOU),
        )
