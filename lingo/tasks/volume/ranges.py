"""The ranges of the scans that a run was trained on, and the refusal of scans far outside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lingo.core.params import Params, Probability
from lingo.errors import DataError
from lingo.tasks.volume import contrast, intensities, nifti
from lingo.tasks.volume.facts import ScanStatistics
from lingo.tasks.volume.intensities import Levels

__all__ = ["TrainingRanges"]

_Span = tuple[float, float]

_COARSER, _WIDER, _NARROWER = 3, 2, 3  # How many times beyond the range a scan may be.
_LARGER_VOXELS = 10  # By volume.
_HARMLESS_DEGREES = 5
_MORE_AIR = 0.1
_IMPLAUSIBLE_RATIO = 5
_HUGE = 1e38  # JSON has no infinity.
_OVERRULE = "To take it as it is, set input.seen:None."
_UNITS = "Check the voxel size and the units in its header."


class TrainingRanges(Params):
    """The lowest and highest values among the training cases. What is empty is not checked."""

    spacings: list[_Span] = []
    """The millimetres between voxels, along each upright axis."""
    extents: list[_Span] = []
    """The millimetres that a scan spans without its padding, along each upright axis."""
    dark_levels: list[_Span] = []
    """The 1st percentile of each channel."""
    bright_levels: list[_Span] = []
    """The 95th percentile of each channel."""
    tilts: list[_Span] = []
    """The degrees by which each upright axis leans toward each of the other two."""
    middles: list[_Span] = []
    """Where each channel's median tissue lies, from 0 at its dark level to 1 at its bright one."""
    layouts: list[list[float]] = []
    """Each channel's mean intensity in 4x4x4 blocks, if all the cases are alike in that."""
    air_share: Probability = 1.0
    """The most of a scan, without its padding, that is as dark as air."""
    oriented: bool = False
    """Whether training scans' headers tell left from right. If so, a new scan's must too."""


def Spans(rows: Any) -> list[_Span]:
    """The lowest and highest value of each column."""
    return [(float(f"{min(x):.4g}"), float(f"{max(x):.4g}")) for x in np.transpose(rows)]


def InHounsfieldUnits(statistics: ScanStatistics, p: Any) -> ScanStatistics:
    """The statistics that a scan has once its CT channels have lost any offset."""
    levels = list(statistics.levels)
    for index, (modality, usual) in enumerate(zip(p.modalities, p.usual_levels, strict=False)):
        if intensities.IsCt(modality):
            levels[index] = levels[index].Minus(levels[index].Offset(usual))
    return statistics._replace(levels=levels)


def CheckAmongCases(statistics: ScanStatistics, usual_spacing: Any, p: Any) -> None:
    """Refuses a labelled case whose header or units cannot be those of the others."""
    _CheckOrientation(statistics, p.seen)
    ratios = np.divide(statistics.spacing, usual_spacing)
    if (ratios > _IMPLAUSIBLE_RATIO).all() or (ratios < 1 / _IMPLAUSIBLE_RATIO).all():
        raise DataError(
            f"its voxels are {nifti.Dimensions(statistics.spacing)} mm, but most cases have "
            f"{nifti.Dimensions(usual_spacing)}. {_UNITS} {_OVERRULE}"
        )
    for index, (modality, (dark, bright)) in enumerate(
        zip(p.modalities, p.usual_levels, strict=False)
    ):
        channel = statistics.levels[index]
        spreads = sorted([channel.bright - channel.dark, bright - dark])
        lacks_air = intensities.IsCt(modality) and dark < -500 and channel.dark >= 0
        is_other_scale = lacks_air or 0 < _IMPLAUSIBLE_RATIO * spreads[0] < spreads[1]
        is_absolute = intensities.IsAbsolute(modality, p.quantitative)
        if is_absolute and is_other_scale and not _HasFatOrAir(modality, channel):
            raise _OtherScaleError(index, modality, channel, (dark, bright))


def Check(statistics: ScanStatistics, p: Any) -> None:
    """Refuses a scan that the input with params `p` cannot make like those it was trained on."""
    seen = p.seen
    _CheckOrientation(statistics, seen)
    if seen.extents:
        least, most = np.transpose(seen.extents)
        sizes = (
            f"it spans {nifti.Dimensions(statistics.extent)} mm, in voxels of "
            f"{nifti.Dimensions(statistics.spacing)}, but the training cases spanned "
            f"{nifti.Dimensions(least)} to {nifti.Dimensions(most)} mm. {_UNITS}"
        )
        # Nothing outside a mask is seen or labelled.
        if (statistics.extent > _WIDER * most).any() and not p.use_mask:
            raise DataError(f"{sizes} If they are right, crop it to the same region. {_OVERRULE}")
        if (statistics.extent < least / _NARROWER).any():
            raise DataError(f"{sizes} If they are right, give more of the scan. {_OVERRULE}")
    if seen.spacings:
        coarsest = np.transpose(seen.spacings)[1]
        ratios = statistics.spacing / coarsest
        if ratios.max() > _COARSER or ratios.prod() > _LARGER_VOXELS:
            raise DataError(
                f"its voxels are {nifti.Dimensions(statistics.spacing)} mm, but those of the "
                f"training cases were {nifti.Dimensions(coarsest)} at most. {_UNITS} If they are "
                f"right, train on such scans too. {_OVERRULE}"
            )
    if seen.tilts:
        lowest, highest = np.transpose(seen.tilts)
        beyond = np.maximum(lowest - statistics.tilts, statistics.tilts - highest).max()
        if beyond > _TiltAllowance(p):
            raise DataError(
                f"its affine tilts its axes {beyond:.0f} degrees further than that of any training "
                "case. Resample it to axes like theirs, or train on such scans too. If the body "
                "lies in its voxels as in theirs, set input.seen.tilts:[]."
            )
    channels = zip(
        p.modalities, statistics.levels, seen.dark_levels, seen.bright_levels, strict=False
    )
    for index, (modality, channel, darks, brights) in enumerate(channels):
        if intensities.IsAbsolute(modality, p.quantitative):
            if not _IsOnScale(modality, channel, darks, brights):
                raise _OtherScaleError(index, modality, channel, (darks[0], brights[1]))
        elif channel.is_hounsfield and darks[0] > -500:
            raise DataError(
                f"its channel {index} is in the Hounsfield units of CT, but no training case's "
                f"was. Use a model that was trained on CT. {_OVERRULE}"
            )
    if statistics.air_share > seen.air_share + _MORE_AIR:
        raise DataError(
            f"{statistics.air_share:.0%} of it is as dark as air, but at most "
            f"{seen.air_share:.0%} of any training case was. Crop it to the same region as those. "
            f"{_OVERRULE}"
        )
    _CheckContrast(statistics, seen)


def _CheckContrast(statistics: ScanStatistics, seen: TrainingRanges) -> None:
    swapped = contrast.SwappedChannels(statistics.middles, seen.middles)
    if swapped := swapped or contrast.SwappedLayouts(statistics.layouts, seen.layouts):
        raise DataError(
            f"its channels {swapped[0]} and {swapped[1]} each have the intensities that the other "
            f"had in training. Give them in the same order as then. {_OVERRULE}"
        )
    for index, (layout, usual) in enumerate(zip(statistics.layouts, seen.layouts, strict=False)):
        if contrast.IsOpposite(layout, usual):
            raise DataError(
                f"its channel {index} is bright where the training cases were dark. Give a scan of "
                f"the same contrast and region, and check its header's orientation. {_OVERRULE}"
            )


def SafeLimits(p: Any) -> dict[str, Any]:
    """`(lowest, highest)` of some measures. A scan within them all is taken as it is, by `Check`.

    They are for the client of an export, and are simpler and narrower than what `Check` accepts.
    The client checks the contrast apart, against `TrainingRanges.layouts`.
    """
    seen, limits = p.seen or TrainingRanges(), dict[str, Any]()
    if seen.extents:
        least, most = np.transpose(seen.extents)
        limits["extent"] = least / _NARROWER, most * _WIDER
    if seen.spacings:
        limits["spacing"] = 0, np.transpose(seen.spacings)[1] * _LARGER_VOXELS ** (1 / 3)
    if seen.tilts:
        lowest, highest = np.transpose(seen.tilts)
        limits["tilts"] = lowest - _TiltAllowance(p), highest + _TiltAllowance(p)
    limits["air_share"] = 0, seen.air_share + _MORE_AIR
    limits["is_oriented"] = int(seen.oriented), 1
    for index, modality in enumerate(p.modalities):
        limits |= {
            f"{name}_{index}": span for name, span in _SafeLevels(index, modality, p).items()
        }
    return {name: [np.asarray(x).tolist() for x in pair] for name, pair in limits.items()}


def _SafeLevels(channel: int, modality: str, p: Any) -> dict[str, _Span]:
    """Returns the limits of `SafeLimits` on one channel's dark and bright levels."""
    dark_limits, others = [-_HUGE, _HUGE], {}
    if p.seen and p.seen.dark_levels and p.seen.bright_levels:
        darks, brights = p.seen.dark_levels[channel], p.seen.bright_levels[channel]
        if intensities.IsAbsolute(modality, p.quantitative):
            room = (brights[1] - darks[0]) / 2
            dark_limits = [darks[0] - room, darks[1] + room]
            others["bright"] = brights[0] - room, brights[1] + room
            others["spread"] = (brights[0] - darks[1]) / _IMPLAUSIBLE_RATIO, _HUGE
        elif darks[0] > -500:
            dark_limits[0] = -900  # Below this it may be CT.
    if intensities.IsCt(modality) and p.usual_levels:  # Above this it may have an offset.
        usual_dark = p.usual_levels[channel][0]
        dark_limits[1] = min(dark_limits[1], max(-50, usual_dark + intensities.CT_OFFSET / 2))
    return {"dark": (dark_limits[0], dark_limits[1]), **others}


def _TiltAllowance(p: Any) -> float:
    """The degrees by which a scan may be tilted further than the training cases."""
    learnt = p.augment.degrees if p.augment and p.augment.warp_share else 0
    return float(max(learnt, _HARMLESS_DEGREES))


def _CheckOrientation(statistics: ScanStatistics, seen: TrainingRanges) -> None:
    if seen.oriented and not statistics.is_oriented:
        raise DataError(
            "its header does not tell left from right: it has neither a qform nor an sform, or "
            f"one is the mirror image of the other. Export it again. {_OVERRULE}"
        )


def _IsOnScale(modality: str, levels: Levels, darks: _Span, brights: _Span) -> bool:
    """Whether a channel's levels are close enough to the training cases' to share their units."""
    room = (brights[1] - darks[0]) / 2
    is_bright_right = brights[0] - room <= levels.bright <= brights[1] + room
    is_dark_right = darks[0] - room <= levels.dark <= darks[1] + room
    is_squeezed = _IMPLAUSIBLE_RATIO * (levels.bright - levels.dark) < brights[0] - darks[1]
    return is_bright_right and (
        _HasFatOrAir(modality, levels) or (is_dark_right and not is_squeezed)
    )


def _HasFatOrAir(modality: str, levels: Levels) -> bool:
    """Whether a channel is CT with the negative values of fat or air, so was not rescaled."""
    return intensities.IsCt(modality) and -1100 < levels.dark < -30


def _OtherScaleError(
    index: int, modality: str, levels: Levels, usual: Sequence[float]
) -> DataError:
    """Returns the error for a channel whose values are in other units than in training."""
    cure = f"If it is of another modality, leave it out. {_OVERRULE}"
    if not intensities.IsAbsolute(modality):
        cure = (
            "Give all the scans in one unit, such as SUV for PET. If only the contrast within a "
            "scan matters, train with input.quantitative:[]."
        )
    return DataError(
        f"most of its channel {index} lies from {levels.dark:.4g} to {levels.bright:.4g}, but in "
        f"the training cases from {usual[0]:.4g} to {usual[1]:.4g}. Absolute values matter in "
        f"{modality}, so export it without rescaling or windowing. {cure}"
    )
