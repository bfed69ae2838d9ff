"""What the training scans were like, and whether another scan is like them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lingo.core.params import Count, Params, Probability
from lingo.errors import DataError

PERCENT = 100.0
_EIGHT_BITS = 255.0
KITTI_GROUND = -1.7
"""The z of the road in KITTI's scans, for which the default grid and anchors are placed."""
GROUND_LAYER_METRES = 0.2
_GROUND_TOLERANCE_METRES = 0.75
"""More than a slope moves the ground by, and less than a scanner's height above it."""
TILTS = [tilt for x in sorted(range(-12, 13), key=abs) for tilt in ((x, 0), (0, x))]
"""The pitches and rolls at which a scan's ground is sought. In a tie, the flattest counts."""
PITCH_TOLERANCE_DEGREES = 1.0  # Each degree moves a car at 40 m up or down by half its height.
ROLL_TOLERANCE_DEGREES = 3.0
STEEP_SHARE = 0.1
_DIP_TOLERANCE_DEGREES = 1.0  # KITTI's scans dip by 12 degrees, and without ground by 2 to 10.
_AMPLE_GROUND_SHARE = 0.15  # KITTI's scans have 0.2 to 0.6.
_SPARSER = 3.0
_DISTANCE_FACTOR = 8.0
_REFLECTANCE_FACTOR = 4.0
_MAX_REFLECTANCE_SPREAD = 50.0
"""Scans of one scanner differ by less. Those that are read on different scales differ by more."""


class ScanRanges(Params):
    """The lowest and highest value of each measure over the training scans, or else no bounds."""

    azimuth: tuple[float, float] = (-180.0, 180.0)
    """The direction of any point, in degrees to the left of straight ahead."""
    distance: tuple[float, float] = (0.0, math.inf)
    """The median distance of a scan's points from the scanner, in metres."""
    ground: tuple[float, float] = (-math.inf, math.inf)
    """The z of a scan's ground, in metres."""
    pitch: tuple[float, float] = (-90.0, 90.0)
    """The degrees by which a scan's ground rises along x, or 0 if it is steeper along y."""
    roll: tuple[float, float] = (-90.0, 90.0)
    """The same along y."""
    least_ground_share: Probability = 0.0
    """The lowest share of any scan's points that lie on its ground."""
    least_dip: float = -90.0
    """The degrees below the horizon of a scan's steepest tenth of points, which hit the ground."""
    fewest_points: Count = 0
    """The number of points in the sparsest scan."""
    reflectance: tuple[float, float] = (-math.inf, math.inf)
    """The mean reflectance of a scan, as a share of its full scale."""
    peak_reflectance: tuple[float, float] = (-math.inf, math.inf)
    """The highest reflectance of a scan, as a share of its full scale."""
    has_reflectance: bool = False
    """Whether the reflectance differs from point to point in every scan."""


class _Plane(NamedTuple):
    """The thin layer, level or sloping, that holds the most of a scan's points."""

    pitch: float
    roll: float
    share: float


def ReflectanceScales(p: Any) -> list[float]:
    """The full scales that a `PillarEncoder` with these params tells apart, from the lowest."""
    if not p.scales_reflectance:
        return [1.0]
    if p.reads_percent:
        return [1.0, PERCENT, _EIGHT_BITS, 65535.0]
    return [1.0, _EIGHT_BITS, 65535.0]


def FullScale(reflectances: np.ndarray, scales: Sequence[float]) -> float:
    """Infers the value that stands for full reflectance in a scan, such as 1 or 255.

    It is the first of `scales` that the scan's mean does not exceed, or else the last. The scale
    `PERCENT` is chosen only if the scan's peak does not exceed it either.
    """
    mean, peak = reflectances.mean(), reflectances.max()
    return next((x for x in scales if (peak if x == PERCENT else mean) <= x), scales[-1])


def CanReadPercent(scans: Iterable[np.ndarray]) -> bool:
    """Whether a scan like these may safely be read as percent if no reflectance is over 100.

    It may not if any of these is on the scale of 255, or is so dim that it would stay under 100 on
    that scale. A dim 8-bit scan could then be mistaken for one in percent.
    """
    for points in filter(len, scans):
        scale = FullScale(points[:, 3], [1.0, PERCENT, _EIGHT_BITS, 65535.0])
        if scale == _EIGHT_BITS or points[:, 3].max() / scale <= PERCENT / _EIGHT_BITS:
            return False
    return True


def Measure(scans: Iterable[np.ndarray], scales: Sequence[float]) -> dict[str, Any]:
    """Returns the fields of `ScanRanges` for `[points, 4]` scans, or {} if all are empty."""
    azimuths, distances, grounds, has_reflectance, means, peaks = [], [], [], [], [], []
    planes, counts, dips = [], [], []
    for points in filter(len, scans):
        planes.append(_GroundPlane(points))
        counts.append(len(points))
        dips.append(_Dip(points))
        azimuth, shares = _Azimuths(points), points[:, 3] / FullScale(points[:, 3], scales)
        azimuths += [azimuth.min(), azimuth.max()]
        distances.append(_Distance(points))
        grounds.append(_Ground(points))
        has_reflectance.append(_HasReflectance(points))
        means.append(float(f"{shares.mean():.3g}"))
        peaks.append(float(f"{shares.max():.3g}"))
    if not distances:
        return {}
    pitches, rolls, ground_shares = zip(*planes, strict=True)
    measures = {"azimuth": azimuths, "distance": distances, "ground": grounds}
    measures |= {"pitch": list(pitches), "roll": list(rolls)}
    ranges = {
        name: (math.floor(min(values) * 10) / 10, math.ceil(max(values) * 10) / 10)
        for name, values in measures.items()
    }
    return ranges | {
        "reflectance": (min(means), max(means)),
        "peak_reflectance": (min(peaks), max(peaks)),
        "has_reflectance": all(has_reflectance),
        "fewest_points": min(counts),
        "least_ground_share": math.floor(100 * min(ground_shares)) / 100,
        "least_dip": round(min(dips), 1),
    }


def Limits(seen: ScanRanges) -> dict[str, tuple[float, float]]:
    """Returns the range that each measure of a new scan must lie in, by its name."""
    (darkest, brightest), (lowest_peak, highest_peak) = seen.reflectance, seen.peak_reflectance
    return {
        "distance": (seen.distance[0] / _DISTANCE_FACTOR, seen.distance[1] * _DISTANCE_FACTOR),
        "ground": (
            seen.ground[0] - _GROUND_TOLERANCE_METRES,
            seen.ground[1] + _GROUND_TOLERANCE_METRES,
        ),
        "pitch": (
            seen.pitch[0] - PITCH_TOLERANCE_DEGREES,
            seen.pitch[1] + PITCH_TOLERANCE_DEGREES,
        ),
        "roll": (seen.roll[0] - ROLL_TOLERANCE_DEGREES, seen.roll[1] + ROLL_TOLERANCE_DEGREES),
        "ground_share": (min(seen.least_ground_share / 2, _AMPLE_GROUND_SHARE), math.inf),
        "dip": (seen.least_dip - _DIP_TOLERANCE_DEGREES, math.inf),
        "points": (seen.fewest_points / _SPARSER, math.inf),
        "reflectance": (
            min(darkest / _REFLECTANCE_FACTOR, darkest * _REFLECTANCE_FACTOR),
            max(brightest / _REFLECTANCE_FACTOR, brightest * _REFLECTANCE_FACTOR),
        ),
        # A scan that fills just half of the scale that it is read on may well have another scale.
        "peak_reflectance": (min(0.8 * lowest_peak, 0.51), 1.5 * max(highest_peak, 1.0)),
    }


def OtherGround(seen: ScanRanges) -> float | None:
    """The z of the training scans' ground, unless it is about that of KITTI's."""
    ground = sum(seen.ground) / 2
    return ground if abs(ground - KITTI_GROUND) > _GROUND_TOLERANCE_METRES else None


def CheckOneScale(name: str, seen: ScanRanges) -> None:
    """Refuses training scans whose reflectance would be read on different scales."""
    low, high = seen.reflectance
    if 0 < low * _MAX_REFLECTANCE_SPREAD < high:
        raise DataError(
            f"The scans of {name} have mean reflectances from {low:g} to {high:g} of the scale "
            "that each seems to have. Divide them by the scanner's full scale."
        )


def CutToView(points: np.ndarray, seen: ScanRanges) -> np.ndarray:
    """The points that lie in a direction in which the training scans had some."""
    azimuths = _Azimuths(points)
    is_in_view = (azimuths >= seen.azimuth[0]) & (azimuths <= seen.azimuth[1])
    has_direction = points[:, :3].any(1)  # Many scanners put a lost return at the origin.
    return np.compress(is_in_view & has_direction, points, 0)


def Check(name: str, points: np.ndarray, seen: ScanRanges, scales: Sequence[float]) -> None:
    """Refuses a scan, cut to the view, whose units, axes or density are not the training scans'."""
    if not len(points):
        raise DataError(
            f"{name} has no point in the view that the model was trained on. Turn it so that x is "
            "forward, y left and z up, and check its calibration."
        )
    limits = Limits(seen)
    distance, (nearest, farthest) = _Distance(points), seen.distance
    if not limits["distance"][0] <= distance <= limits["distance"][1]:
        raise DataError(
            f"{name} has its points about {distance:.3g} from the scanner, and the training scans "
            f"had theirs at {nearest:g} to {farthest:g} m. Give x, y and z in metres from the "
            "scanner."
        )
    if len(points) < limits["points"][0]:
        raise DataError(
            f"{name} has {len(points):,} points in view, and the training scans had about "
            f"{seen.fewest_points:,} or more. Give all of it, or train on this scanner's scans too."
        )
    _CheckPlane(name, points, seen)
    ground, (lowest, highest) = _Ground(points), seen.ground
    if not limits["ground"][0] <= ground <= limits["ground"][1]:
        raise DataError(
            f"{name} has its ground at z = {ground:.1f}, and the training scans had it at "
            f"{lowest:g} to {highest:g} m. If it has its ground, and is in metres with z up, add "
            f"{(lowest + highest) / 2 - ground:.1f} to z."
        )
    if seen.has_reflectance:
        _CheckReflectance(name, points, seen, scales)


def _CheckPlane(name: str, points: np.ndarray, seen: ScanRanges) -> None:
    plane, dip, limits = _GroundPlane(points), _Dip(points), Limits(seen)
    if plane.share < limits["ground_share"][0]:
        raise DataError(
            f"{name} shows no ground: at most {plane.share:.0%} of its points lie in one layer "
            f"that is about level, and in the training scans {seen.least_ground_share:.0%} or more "
            "did. Level it with z up and keep its ground points, or train on such scans too."
        )
    if dip < limits["dip"][0] and plane.share < seen.least_ground_share:
        raise DataError(
            f"{name} shows no ground near the scanner: its steepest points lie {dip:.0f} degrees "
            f"below the horizon, and in the training scans {seen.least_dip:.0f} or more. Level it "
            "round the scanner and keep its ground points, or train on such scans too."
        )
    for axis, measure, degrees in (("x", "pitch", plane.pitch), ("y", "roll", plane.roll)):
        if not limits[measure][0] <= degrees <= limits[measure][1]:
            raise DataError(
                f"{name} has its ground rise by {degrees:g} degrees along {axis}, and the training "
                f"scans had {_Span(seen.Get(measure))}. Level it, or train on such scans too."
            )


def _CheckReflectance(
    name: str, points: np.ndarray, seen: ScanRanges, scales: Sequence[float]
) -> None:
    if not _HasReflectance(points):
        raise DataError(
            f"{name} has the same reflectance at every point, and the model was trained on "
            "measured ones. Save the scanner's intensities as the fourth number, or train on scans "
            "without them."
        )
    values, limits = points[:, 3], Limits(seen)
    scale, (lowest_peak, highest_peak) = FullScale(values, scales), limits["peak_reflectance"]
    mean, peak = values.mean() / scale, values.max() / scale
    is_mean_right = limits["reflectance"][0] <= mean <= limits["reflectance"][1]
    is_peak_right = peak <= highest_peak and (scale == 1 or peak >= lowest_peak)
    if not (is_mean_right and is_peak_right):
        raise DataError(
            f"{name} has reflectances from {values.min():.4g} to {values.max():.4g}. On a scale of "
            f"{scale:g} their mean is {mean:.3g} and their peak {peak:.3g}, but the training scans "
            f"had {_Span(seen.reflectance)} and {_Span(seen.peak_reflectance)}. Put them on the "
            "same scale, such as 0 to 1."
        )


def _Span(span: tuple[float, float]) -> str:
    return f"{span[0]:g} to {span[1]:g}"


def _Azimuths(points: np.ndarray) -> np.ndarray:
    return np.asarray(np.degrees(np.arctan2(points[:, 1], points[:, 0])))


def _Distance(points: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(points[:, :3], axis=1)))


def _Dip(points: np.ndarray) -> float:
    dips = np.degrees(np.arctan2(-points[:, 2], np.hypot(points[:, 0], points[:, 1])))
    return float(np.quantile(dips, 1 - STEEP_SHARE))


def _Ground(points: np.ndarray) -> float:
    """The height of the thin layer that has the most points, among the lower half of them."""
    heights = points[:, 2]
    layers = np.round(heights[heights <= np.median(heights)] / GROUND_LAYER_METRES)
    values, counts = np.unique(layers, return_counts=True)
    return round(float(values[counts.argmax()]) * GROUND_LAYER_METRES, 1)


def _GroundPlane(points: np.ndarray) -> _Plane:
    def Fullest(tilt: tuple[int, int]) -> _Plane:
        heights = points[:, 2] - points[:, :2] @ np.tan(np.radians(tilt))
        _, counts = np.unique(np.round(heights / GROUND_LAYER_METRES), return_counts=True)
        return _Plane(*tilt, share=float(counts.max() / len(points)))

    return max(map(Fullest, TILTS), key=lambda plane: plane.share)


def _HasReflectance(points: np.ndarray) -> bool:
    return bool(np.ptp(points[:, 3]) > 0)
