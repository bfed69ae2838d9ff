"""The Waymo Open Dataset's AP and APH (Sun et al., 2020)."""

from __future__ import annotations

import itertools
import logging

import numpy as np

from lingo.core import extras
from lingo.tasks.car import geometry, matching
from lingo.tasks.car.ap_metric import APMetrics, Columns
from lingo.tasks.car.waymo.waymo_metadata import WaymoMetadata

__all__ = ["WaymoAPMetrics"]

_log = logging.getLogger(__name__)
_MAX_RECALL_STEP = 0.05
_MIN_POINTS_FOR_LEVEL_1 = 6


class WaymoAPMetrics(APMetrics):
    """At each score cutoff, objects and detections are paired for the greatest total IoU.

    An object's difficulty is its level, 1 or 2. Where it is 0, the level is 2 for five points or
    fewer. At `LEVEL_1` an object of level 2 is never missed, but is a hit if it is found. The
    scalars are `ap` and `ap_ha_weighted`, which is APH. The curves `pr` and `pr_ha_weighted` have
    a row for each cutoff, from 0 to 1.
    """

    METADATA = WaymoMetadata
    MAIN_DIFFICULTY = "LEVEL_2"

    _has_warned = False

    def _Evaluate(
        self,
        objects: Columns,
        detections: Columns,
        pairs: matching.Pairs,
        classid: int,
        difficulty: str | None,
    ) -> tuple[dict[str, float], Columns]:
        if not self._has_warned and (detections["scores"] > 1).any():
            self._has_warned = True
            _log.warning(
                "Waymo's score cutoffs end at 1, so all the scores above 1 count as equal."
            )
        steps = self.metadata.NumberOfPrecisionRecallPoints()
        cutoffs = (np.arange(steps + 1) / steps).astype(np.float32)
        # How many cutoffs each detection passes. In float32, a score of 0.3 passes that of 0.3.
        passed = np.searchsorted(cutoffs, detections["scores"].astype(np.float32), "right")
        is_class, is_own = objects["labels"] == classid, detections["labels"] == classid
        is_close = pairs.iou >= self._MinIoU(classid)
        pairs = pairs.Select(is_class[pairs.objects] & is_own[pairs.detections] & is_close)
        formed, starts, ends = _Match(pairs, passed)
        pairs = pairs.Select(formed)

        def Total(weights: np.ndarray) -> np.ndarray:
            """At each cutoff, the sum over the pairs that are formed there."""
            changes = (np.bincount(at, weights, steps + 2) for at in (starts, ends))
            return np.cumsum(np.subtract(*changes))[:-1]

        is_sparse = objects["num_points"] < _MIN_POINTS_FOR_LEVEL_1
        levels = np.where(objects["difficulties"] > 0, objects["difficulties"], 1 + is_sparse)
        level = self.metadata.DifficultyLevels()[difficulty] if difficulty else np.inf
        is_wanted = is_class & objects["is_in_bins"] & (levels <= level)
        can_be_wrong, is_hit = (
            is_own & detections["is_in_bins"],
            objects["is_in_bins"][pairs.objects],
        )
        hits = Total(is_hit)
        missed = is_wanted.sum() - Total(is_wanted[pairs.objects])
        offered = np.cumsum(np.bincount(passed[can_be_wrong], minlength=steps + 2)[::-1])[-2::-1]
        wrong = offered - Total(can_be_wrong[pairs.detections])
        errors = objects["boxes"][pairs.objects, 6] - detections["boxes"][pairs.detections, 6]
        accuracy = Total(is_hit * (1 - abs(geometry.WrapAngleRad(errors)) / np.pi))

        recall = hits / np.maximum(hits + missed, 1)
        pr, weighted = (
            np.stack([np.where(hits > 0, right / np.maximum(hits + wrong, 1), 1), recall], 1)
            for right in (hits, accuracy)
        )
        scalars = {"ap": _Area(pr), "ap_ha_weighted": _Area(weighted)}
        scalars |= {"recall": float(recall.max()), "objects": int(is_wanted.sum())}
        return scalars, {"pr": pr, "pr_ha_weighted": weighted}


def _Match(pairs: matching.Pairs, passed: np.ndarray) -> tuple[np.ndarray, ...]:
    """The Hungarian matching at every cutoff.

    Returns:
        The indices of pairs, and for each the first cutoff of a stretch in which it is formed and
        the first after that.
    """
    scipy = extras.Import("scipy", "Waymo's metric")
    _, rows = np.unique(pairs.objects, return_inverse=True)
    _, columns = np.unique(pairs.detections, return_inverse=True)
    size, ends = len(rows), passed[pairs.detections]
    # Boxes that compete with each other are few, and each such group is matched by itself.
    links = scipy.sparse.coo_matrix((np.ones(size), (rows, size + columns)), (2 * size + 1,) * 2)
    groups = scipy.sparse.csgraph.connected_components(links, directed=False)[1][rows]
    is_alone = np.bincount(groups)[groups] == 1
    alone, contested = np.flatnonzero(is_alone), np.flatnonzero(~is_alone)
    stretches = [np.stack([alone, np.zeros_like(alone), ends[alone]])]
    contested = contested[np.argsort(groups[contested], kind="stable")]
    for group in np.split(contested, np.flatnonzero(np.diff(groups[contested])) + 1):
        i, j = (np.unique(side[group], return_inverse=True)[1] for side in (rows, columns))
        for start, end in itertools.pairwise(np.union1d(0, ends[group])):
            gains = np.zeros((i.max() + 1, j.max() + 1))
            gains[i, j] = pairs.iou[group] * (ends[group] >= end)
            is_chosen = np.zeros(gains.shape, bool)
            is_chosen[scipy.optimize.linear_sum_assignment(gains, maximize=True)] = True
            formed = group[(is_chosen & (gains > 0))[i, j]]
            stretches.append(np.stack(np.broadcast_arrays(formed, start, end)))
    return tuple(np.concatenate(stretches, 1))


def _Area(curve: np.ndarray) -> float:
    """The area under `[points, 2]` of precision and recall, each at its best further on.

    Neighbours are joined by a straight line, but over at most 0.05 of recall: for the rest of a
    wider gap, the lower precision stands.
    """
    recalls, indices = np.unique(np.append(curve[:, 1], 0), return_inverse=True)
    best = np.zeros(len(recalls))
    np.maximum.at(best, indices[:-1], curve[:, 0] * (curve[:, 1] > 0))
    best = np.maximum.accumulate(best[::-1])[::-1]
    gaps = np.diff(recalls)
    sloped = gaps - _MAX_RECALL_STEP * np.maximum(np.ceil((gaps - 1e-6) / _MAX_RECALL_STEP) - 1, 0)
    return float(gaps @ best[1:] + sloped @ -np.diff(best) / 2)
