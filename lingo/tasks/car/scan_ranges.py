"""What the training scans were like, and whether another scan is like them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from lingo.core.params import Params
from lingo.errors import DataError

REFLECTANCE_SCALES = (1.0, 255.0, 65535.0)
"""A scan's reflectance is taken to run to the first of these that its mean is not over."""
KITTI_GROUND = -1.7
"""The z of the road in KITTI's scans, for which the default grid and anchors are placed."""
_GROUND_LAYER_METRES = 0.2
_GROUND_TOLERANCE_METRES = 0.75
"""More than a slope moves the ground by, and less than a scanner's height above it."""
_DISTANCE_FACTOR = 8.0
_REFLECTANCE_FACTOR = 4.0
_MOST_REFLECTANCE_SPREAD = 50.0
"""Scans of one scanner differ by less. Those that are read on different scales differ by more."""


class ScanRanges(Params):
    """The lowest and highest value of each measure over the training scans, or else no bounds."""

    azimuth: tuple[float, float] = (-180.0, 180.0)
    """The direction of any point, in degrees to the left of straight ahead."""
    distance: tuple[float, float] = (0.0, math.inf)
    """The median distance of a scan's points from the scanner, in metres."""
    ground: tuple[float, float] = (-math.inf, math.inf)
    """The z of a scan's ground, in metres."""
    reflectance: tuple[float, float] = (-math.inf, math.inf)
    """The mean reflectance of a scan, as a share of its full scale."""
    has_reflectance: bool = False
    """Whether the reflectance differs from point to point in every scan."""


def Measure(scans: Iterable[np.ndarray]) -> dict[str, Any]:
    """The fields of `ScanRanges` for these `[points, 4]` scans. None of them if all are empty."""
    azimuths, distances, grounds, reflectances, means = [], [], [], [], []
    for points in filter(len, scans):
        azimuth = _Azimuths(points)
        azimuths += [azimuth.min(), azimuth.max()]
        distances.append(_Distance(points))
        grounds.append(_Ground(points))
        reflectances.append(_HasReflectance(points))
        means.append(float(f"{_Reflectance(points):.3g}"))
    if not distances:
        return {}
    measures = {"azimuth": azimuths, "distance": distances, "ground": grounds}
    ranges = {
        name: (math.floor(min(values) * 10) / 10, math.ceil(max(values) * 10) / 10)
        for name, values in measures.items()
    }
    return ranges | {"reflectance": (min(means), max(means)), "has_reflectance": all(reflectances)}


def OtherGround(seen: ScanRanges) -> float | None:
    """The z of the training scans' ground, unless it is about that of KITTI's."""
    ground = sum(seen.ground) / 2
    return ground if abs(ground - KITTI_GROUND) > _GROUND_TOLERANCE_METRES else None


def CheckOneScale(name: str, seen: ScanRanges) -> None:
    """Refuses training scans whose reflectance would be read on different scales."""
    low, high = seen.reflectance
    if 0 < low * _MOST_REFLECTANCE_SPREAD < high:
        raise DataError(
            f"The scans of {name} have mean reflectances from {low:g} to {high:g} of the scale "
            "that each seems to have: 1, 255 or 65,535. Divide them by the scanner's full scale."
        )


def CutToView(points: np.ndarray, seen: ScanRanges) -> np.ndarray:
    """The points that lie in a direction in which the training scans had some."""
    azimuths = _Azimuths(points)
    is_in_view = (azimuths >= seen.azimuth[0]) & (azimuths <= seen.azimuth[1])
    has_direction = points[:, :3].any(1)  # Many scanners put a lost return at the origin.
    return np.compress(is_in_view & has_direction, points, 0)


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
    mean, (darkest, brightest) = _Reflectance(points), seen.reflectance
    lower, upper = (
        sorted([x / _REFLECTANCE_FACTOR, x * _REFLECTANCE_FACTOR]) for x in (darkest, brightest)
    )
    if seen.has_reflectance and not lower[0] <= mean <= upper[1]:
        raise DataError(
            f"{name} has reflectances from {points[:, 3].min():.4g} to {points[:, 3].max():.4g}, "
            f"whose mean is read as {mean:.3g} of the full scale. The training scans had "
            f"{darkest:g} to {brightest:g}. Put them on the same scale, such as 0 to 1."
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


def _Reflectance(points: np.ndarray) -> float:
    mean = float(points[:, 3].mean())
    return mean / next((x for x in REFLECTANCE_SCALES if mean <= x), REFLECTANCE_SCALES[-1])


def _HasReflectance(points: np.ndarray) -> bool:
    return bool(np.ptp(points[:, 3]) > 0)
