"""Prepares a scan for the network, in the same way for training, scoring and prediction."""

from __future__ import annotations

from typing import Any

import numpy as np

from lingo.tasks.volume import facts, geometry, intensities
from lingo.tasks.volume.cases import Scan

IGNORED = 255
"""The class of voxels that the loss leaves out: outside the volume or its mask, or unlabelled."""


def Image(scan: Scan, p: Any) -> tuple[np.ndarray, geometry.Frame]:
    """Normalised float32 `[x, y, z, channels]`, with 0 outside the mask, and the frame it is in.

    Args:
        scan: The case as it was read.
        p: The params of a `VolumeInput`.
    """
    box = TrimmedBox(scan, p) if p.trim_padding else geometry.WHOLE
    frame = geometry.Frame(scan.grid, p.spacing, box)
    mask = None if scan.mask is None else scan.mask[box]
    image = np.empty((*frame.shape, scan.image.shape[3]), np.float32)
    for channel in range(image.shape[3]):
        values = _Normalised(scan.image[box][..., channel], mask, channel, p)
        image[..., channel] = frame.FromFileGrid(values if mask is None else values * mask)
    return image, frame


def TrimmedBox(scan: Scan, p: Any) -> geometry.Box:
    """The part of a scan within its padding, and with `p.trim_air_to`, within its margin of air."""
    box = geometry.ContentBox(scan.image)
    if not p.trim_air_to:
        return box
    levels = [intensities.Levels.Of(channel) for channel in np.moveaxis(scan.image[box], 3, 0)]
    for modality, channel_levels in zip(p.modalities, levels, strict=False):
        if intensities.IsCt(modality) and not channel_levels.is_hounsfield:
            return box  # It has no air, so its darkest voxels are soft tissue.
    inner = facts.WithoutAir(scan.image, box, levels)
    # Something much smaller than the training cases is a bright spot, and what is round it tissue.
    return inner if (geometry.Frame(scan.grid, box=inner).extent >= p.trim_air_to).all() else box


def ScaleOf(channel: int, p: Any) -> dict[str, Any]:
    """How a channel is normalised: the `kind` of its scale, its `range`, and whether it `is_ct`."""
    modality = p.modalities[channel] if p.modalities else ""
    span = p.labelled_ranges[channel] if p.labelled_ranges else ()
    if p.intensity_window:
        kind, span = "windowed", p.intensity_window
    elif intensities.IsAbsolute(modality, p.quantitative):
        kind = "absolute"
    else:
        kind = "clipped" if p.clip_outliers else "standardised"
    is_ct = intensities.IsCt(modality) and bool(p.usual_levels)
    return {"kind": kind, "range": span, "is_ct": is_ct}


def _Normalised(values: np.ndarray, mask: np.ndarray | None, channel: int, p: Any) -> np.ndarray:
    """Scales one channel as `ScaleOf` says. Statistics come from within `mask`, if there is one."""
    scale = ScaleOf(channel, p)
    if scale["is_ct"]:
        values = intensities.Hounsfield(values, p.usual_levels[channel])
    if scale["kind"] == "windowed":
        return intensities.Windowed(values, scale["range"])
    if scale["kind"] == "absolute":
        return intensities.Absolute(values, scale["range"])
    region = values.ravel("K") if mask is None else values[mask]
    if scale["kind"] == "clipped":
        return intensities.ClippedAndStandardised(values, region)
    return intensities.Standardised(values, region, scale["range"])


def Classes(scan: Scan, p: Any) -> np.ndarray:
    """The uint8 index of each voxel's label among `p.label_values`, on the scan's own grid."""
    assert scan.labels is not None
    classes = np.zeros_like(scan.labels, np.uint8)
    for index, value in enumerate(p.label_values):
        classes[scan.labels == value] = index
    if p.ignore_label is not None:
        classes[scan.labels == p.ignore_label] = IGNORED
    return classes


def TrainingClasses(scan: Scan, frame: geometry.Frame, p: Any) -> np.ndarray:
    """The classes in `frame`, which are `IGNORED` outside the mask."""
    classes = Classes(scan, p)
    if scan.mask is not None:
        classes[~scan.mask] = IGNORED
    upright = frame.Turn(classes[frame.box])
    resampled = np.array(geometry.Resample(upright, frame.shape), order="C")
    if p.keep_thin_labels and np.less(frame.shape, upright.shape).any():
        _RestoreThinParts(resampled, upright)
    return resampled


def _RestoreThinParts(resampled: np.ndarray, original: np.ndarray) -> None:
    """Puts back each foreground voxel that fell between the new ones and left none of its kind."""
    foreground = np.nonzero((original != 0) & (original != IGNORED))
    classes = original[foreground]
    scales = np.divide(resampled.shape, original.shape)
    moved = [
        ((indices + 0.5) * scale).astype(int)
        for indices, scale in zip(foreground, scales, strict=True)
    ]
    padded, is_lost = np.pad(resampled, 1), np.ones(len(classes), bool)
    for step in np.ndindex(3, 3, 3):
        is_lost &= padded[tuple(map(np.add, moved, step))] != classes
    resampled[tuple(indices[is_lost] for indices in moved)] = classes[is_lost]
