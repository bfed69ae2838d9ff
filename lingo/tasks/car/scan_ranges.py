"""What the training scans were like, and whether another scan is like them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from lingo.core.params import Params
from lingo.errors import DataError

_GROUND_LAYER_METRES = 0.2
_GROUND_TOLERANCE_METRES = 0.75
"""More than a slope moves the ground by, and less than a scanner's height above it."""
_DISTANCE_FACTOR = 8.0


class ScanRanges(Params):
    """The lowest and highest value of each measure over the training scans, or else no bounds."""

    azimuth: tuple[float, float] = (-180.0, 180.0)
    """The direction of any point, in degrees to the left of straight ahead."""
    distance: tuple[float, float] = (0.0, math.inf)
    """The median distance of a scan's points from the scanner, in metres."""
    ground: tuple[float, float] = (-math.inf, math.inf)
    """The z of a scan's ground, in metres."""
    has_reflectance: bool = False
    """Whether the reflectance differs from point to point in every scan."""


def Measure(scans: Iterable[np.ndarray]) -> dict[str, Any]:
    """The fields of `ScanRanges` for these `[points, 4]` scans. None of them if all are empty."""
    azimuths, distances, grounds, reflectances = [], [], [], []
    for points in filter(len, scans):
        azimuth = _Azimuths(points)
        azimuths += [azimuth.min(), azimuth.max()]
        distances.append(_Distance(points))
        grounds.append(_Ground(points))
        reflectances.append(_HasReflectance(points))
    if not distances:
        return {}
    measures = {"azimuth": azimuths, "distance": distances, "ground": grounds}
    ranges = {
        name: (math.floor(min(values) * 10) / 10, math.ceil(max(values) * 10) / 10)
        for name, values in measures.items()
    }
    return ranges | {"has_reflectance": all(reflectances)}


def CutToView(points: np.ndarray, seen: ScanRanges) -> np.ndarray:
    """The points that lie in a direction in which the training scans had some."""
    azimuths = _Azimuths(points)
    return np.compress((azimuths >= seen.azimuth[0]) & (azimuths <= seen.azimuth[1]), points, 0)


def Check(name: str, points: np.ndarray, seen: ScanRanges) -> None:
    """Refuses a scan, cut to the view, whose units, axes or origin are not the training scans'."""
    if not len(points):
        raise DataError(
            f"{name} has no point in the view that the model was trained on. Turn it so that x is "
            "forward, y left and z up, and check its calibration."
        )
    distance, (nearest, farthest) = _Distance(points), seen.distance
    if not nearest / _DISTANCE_FACTOR <= distance <= farthest * _DISTANCE_FACTOR:
        raise DataError(
            f"{name} has its points about {distance:.3g} from the scanner, and the training scans "
            f"had theirs at {nearest:g} to {farthest:g} m. Give x, y and z in metres from the "
            "scanner."
        )
    ground, (lowest, highest) = _Ground(points), seen.ground
    if not lowest - _GROUND_TOLERANCE_METRES <= ground <= highest + _GROUND_TOLERANCE_METRES:
        raise DataError(
            f"{name} has its ground at z = {ground:.1f}, and the training scans had it at "
            f"{lowest:g} to {highest:g} m. If it is in metres with z up, add "
            f"{(lowest + highest) / 2 - ground:.1f} to z."
        )
    if seen.has_reflectance and not _HasReflectance(points):
        raise DataError(
            f"{name} has the same reflectance at every point, and the model was trained on "
            "measured ones. Save the scanner's intensities as the fourth number, or train on scans "
            "without them."
        )


def _Azimuths(points: np.ndarray) -> np.ndarray:
    return np.asarray(np.degrees(np.arctan2(points[:, 1], points[:, 0])))


def _Distance(points: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(points[:, :3], axis=1)))


def _Ground(points: np.ndarray) -> float:
    """The height of the thin layer that has the most points, among the lower half of them."""
    heights = points[:, 2]
    layers = np.round(heights[heights <= np.median(heights)] / _GROUND_LAYER_METRES)
    values, counts = np.unique(layers, return_counts=True)
    return round(float(values[counts.argmax()]) * _GROUND_LAYER_METRES, 1)


def _HasReflectance(points: np.ndarray) -> bool:
    return bool(np.ptp(points[:, 3]) > 0)
