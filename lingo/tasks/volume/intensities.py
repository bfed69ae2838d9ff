"""Measures the intensities of a scan's channel, and brings them to the scale of a network."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CT_OFFSET = 1024
"""Scanners store Hounsfield units plus this, and some converters leave it in."""

_AIR = -1024
_PADDING = -1500  # Scanners fill what lies outside their circle with -2000, -2048 or -3024.
_CT = re.compile(r"(?<![a-z])(ce|nc)?cta?(?![a-z])", re.IGNORECASE)
_OTHER_ABSOLUTE = re.compile(r"(?<![a-z])(suv|nonorm)(?![a-z])", re.IGNORECASE)
_QUANTITATIVE = re.compile(r"(?<![a-z])(pet|pt|fdg|psma|adc|quantitative)(?![a-z])", re.IGNORECASE)
_LINEAR_DEVIATIONS = 4.0


def IsCt(modality: str) -> bool:
    """Whether a channel of this name is in Hounsfield units.

    >>> [IsCt(name) for name in ("CT", "ct_venous", "SPECT", "T1ce")]
    [True, True, False, False]
    """
    return bool(_CT.search(modality))


def IsAbsolute(modality: str, quantitative: Sequence[str] = ()) -> bool:
    """Whether a value means the same in every scan, as in CT and the `quantitative` modalities."""
    return IsCt(modality) or bool(_OTHER_ABSOLUTE.search(modality)) or modality in quantitative


def IsQuantitative(modality: str) -> bool:
    """Whether a channel of this name is an ADC map, or PET in any unit.

    >>> [IsQuantitative(name) for name in ("FDG-PET", "PT", "ADC", "T2")]
    [True, True, True, False]
    """
    return bool(_QUANTITATIVE.search(modality))


class Levels(NamedTuple):
    """How dark and how bright a channel is, without a CT scanner's padding."""

    dark: float
    """The 1st percentile."""
    bright: float
    """The 95th percentile."""
    is_hounsfield: bool
    """Whether it has both air and soft tissue at their Hounsfield units."""

    @staticmethod
    def Of(values: np.ndarray) -> Levels:
        below = values[values <= _PADDING]
        is_padded = 0 < below.size < values.size and np.mean(below == np.median(below)) > 0.5
        inside = values[values > _PADDING] if is_padded else values
        dark, bright = np.percentile(inside, [1, 95]).tolist()
        has_soft_tissue = np.mean((inside > -200) & (inside < 300)) > 0.05
        return Levels(dark, bright, bool(-1100 < dark < -900 and has_soft_tissue))

    def Offset(self, usual: Sequence[float]) -> int:
        """Returns `CT_OFFSET` if this CT scan seems to have that offset added, and otherwise 0.

        `usual` holds the dark and bright levels of the training scans, in Hounsfield units.
        """
        gaps = np.subtract((self.dark, self.bright), usual)
        lacks_negatives = self.dark > -50  # Fat is at -100.
        return CT_OFFSET if lacks_negatives and (gaps > CT_OFFSET / 2).all() else 0

    def Minus(self, offset: float) -> Levels:
        return Levels(self.dark - offset, self.bright - offset, self.is_hounsfield)


def AirShare(voxels: np.ndarray, levels: Sequence[Levels]) -> float:
    """The share of `[..., channels]` that is in the darkest third of every channel's levels."""
    return float((voxels <= [x.dark + (x.bright - x.dark) / 3 for x in levels]).all(axis=-1).mean())


def IsAir(plane: np.ndarray, levels: Sequence[Levels]) -> bool:
    """Whether a slice, `[u, v, channels]`, is dark but for specks, or is dim and mere noise."""
    if AirShare(plane, levels) >= 0.98:
        return True
    is_dim = plane.mean(axis=(0, 1), dtype=float) <= [(x.dark + x.bright) / 2 for x in levels]
    if not is_dim.all() or min(plane.shape[:2]) < 2:
        return False
    # Independent neighbours differ by twice the variance. In tissue they are much more alike.
    steps = [np.diff(plane, axis=axis).var(axis=(0, 1), dtype=float) for axis in (0, 1)]
    return bool(np.all(steps >= 1.6 * plane.var(axis=(0, 1), dtype=float)))


def MeanAndDeviation(values: np.ndarray) -> tuple[float, float]:
    """Returns the mean and deviation of the tissue, unswayed by air or a bright lesion."""
    low, tenth, high = np.percentile(values, [0.1, 10, 90]).tolist()
    # Resampling by splines leaves a few slightly negative voxels beside air that is at 0.
    if -high / 3 < low < min(2 * tenth, 0):
        low = 0.0
    is_tissue = values > low + 0.1 * (high - low)
    tissue = values[is_tissue] if is_tissue.any() else values
    tissue = tissue.clip(*np.percentile(tissue, [5, 95]).tolist())
    mean = float(tissue.mean(dtype=float))
    # Tissue that is nearly uniform must not put the air hundreds of deviations away.
    deviation = max(float(tissue.std(dtype=float)), (mean - low) / _LINEAR_DEVIATIONS)
    return mean, deviation or float(values.std(dtype=float)) or 1.0


def Standardised(values: np.ndarray, region: np.ndarray, labelled: Sequence[float]) -> np.ndarray:
    """Standardises `values` by the mean and deviation of the tissue among the voxels `region`.

    Results far from 0 are compressed. The scale stays linear for at least 4 deviations each way,
    and over `labelled`, the range of the labelled structures in deviations.
    """
    mean, deviation = MeanAndDeviation(region)
    return _Compressed((values - mean) / deviation, max([_LINEAR_DEVIATIONS, *map(abs, labelled)]))


def Absolute(values: np.ndarray, labelled: Sequence[float]) -> np.ndarray:
    """Maps `labelled`, the range of the labelled structures' intensities, to -2 to 2.

    The map is the same for every scan. Values outside the range are compressed, not clipped.
    """
    low, high = labelled
    return _Compressed((values - (low + high) / 2) / ((high - low) / 4 or 1.0), 2.0)


def Hounsfield(values: np.ndarray, usual: Sequence[float]) -> np.ndarray:
    """Returns CT in Hounsfield units, without any offset and with the scanner's padding as air.

    `usual` is as in `Levels.Offset`.
    """
    return np.asarray(np.maximum(values - Levels.Of(values).Offset(usual), _AIR))


def _Compressed(values: np.ndarray, limit: float) -> np.ndarray:
    """Makes values beyond `limit` grow as their logarithm, in place of clipping them.

    It changes `values` in place.
    """
    is_beyond = np.abs(values) > limit
    beyond = values[is_beyond]
    values[is_beyond] = np.sign(beyond) * limit * (1 + np.log(np.abs(beyond) / limit))
    return values


def Windowed(values: np.ndarray, window: Sequence[float]) -> np.ndarray:
    """Clips to the window, and maps that to -2 to 2."""
    return Absolute(values.clip(window[0], window[1]), window)


def ClippedAndStandardised(values: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Clips to the region's 0.1 and 99.9 percentiles, and gives it mean 0 and deviation 1."""
    low, high = np.percentile(region, [0.1, 99.9]).tolist()
    if low == high:  # The outliers are all that there is to see.
        low, high = float(region.min()), float(region.max())
    region = region.clip(low, high)
    mean, deviation = float(region.mean(dtype=float)), float(region.std(dtype=float)) or 1.0
    return np.asarray((values.clip(low, high) - mean) / deviation)
