"""Takes arrays from a file's own axes and spacing to those of a network, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lingo.errors import DataError
from lingo.tasks.volume import nifti

_UPRIGHT = np.array([[0, 1], [1, 1], [2, 1]])


class Frame:
    """A file's grid, turned so that its axes run to the right, front and top (RAS), and resampled.

    Turning only swaps and reverses axes, so it loses nothing.

    Args:
        grid: The file's.
        spacing: The millimetres between the new voxels. None keeps the file's.
    """

    def __init__(self, grid: nifti.Grid, spacing: Sequence[float] | None = None) -> None:
        self._orientations = nifti.Nibabel().orientations
        self._turn = self._orientations.io_orientation(grid.affine)
        self._turn_back = self._orientations.ornt_transform(_UPRIGHT, self._turn)
        self._grid = grid
        axes = np.argsort(self._turn[:, 0])
        shape, own = np.take(grid.shape, axes), grid.spacing[axes]
        self.shape = ShapeAt(shape, own, own if spacing is None else spacing)
        self.spacing: np.ndarray = shape * own / self.shape

    def Enter(self, voxels: np.ndarray) -> np.ndarray:
        """`[x, y, z, ...]` of the file, in this frame. Whole numbers take their nearest's value."""
        return Resample(self._orientations.apply_orientation(voxels, self._turn), self.shape)

    def Leave(self, voxels: np.ndarray) -> np.ndarray:
        """`[x, y, z, ...]` in this frame, on the file's grid."""
        turned = self._orientations.apply_orientation(voxels, self._turn_back)
        return Resample(turned, self._grid.shape, antialias=False)  # Or thin parts would fade.


def ShapeAt(shape: Any, spacing: Any, new_spacing: Any) -> tuple[int, ...]:
    """The shape of a volume at another spacing. Raises DataError if that is too large."""
    sizes = np.multiply(shape, spacing) / new_spacing
    new_shape = tuple(max(1, round(size)) for size in sizes.tolist())
    if math.prod(new_shape) > nifti.MAX_VALUES:
        raise DataError(
            f"its voxels of {nifti.Dimensions(spacing)} mm would become "
            f"{nifti.Dimensions(new_shape)} at input.spacing. Check its units, or crop it."
        )
    return new_shape


def Resample(voxels: np.ndarray, shape: Sequence[int], antialias: bool = True) -> np.ndarray:
    """The same extent in another number of voxels. Floats are interpolated linearly.

    >>> Resample(np.array([0.0, 4.0]), [4]).tolist(), Resample(np.array([0, 4]), [4]).tolist()
    ([0.0, 1.0, 3.0, 4.0], [0, 0, 4, 4])
    """
    for axis in np.argsort(np.divide(shape, voxels.shape[: len(shape)])):  # Shrinking comes first.
        old, new = voxels.shape[axis], shape[axis]
        if old == new:
            continue
        centres = (np.arange(new) + 0.5) * old / new
        if voxels.dtype.kind == "f":
            reach = max(1, old / new) if antialias else 1
            distances = np.abs(centres[:, None] - np.arange(old) - 0.5) / reach
            weights = np.maximum(1 - distances, 0).astype(voxels.dtype)
            weights /= weights.sum(axis=1, keepdims=True)
            voxels = np.moveaxis(np.tensordot(weights, voxels, (1, int(axis))), 0, axis)
        else:
            voxels = voxels.take(centres.astype(int), axis)
    return voxels


def Overlap(
    start: Sequence[int], shape: Sequence[int], bounds: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The part of a box that lies within a volume: as slices of the volume, and of the box."""
    low = np.clip(start, 0, bounds[:3])
    high = np.clip(np.add(start, shape), 0, bounds[:3])
    return tuple(map(slice, low, high)), tuple(map(slice, low - start, high - start))


def Crop(voxels: np.ndarray, start: Any, shape: Any, fill: int = 0) -> np.ndarray:
    """A box of `[x, y, z, ...]`, with `fill` where it reaches outside."""
    box = np.full((*shape, *voxels.shape[3:]), fill, voxels.dtype)
    source, target = Overlap(start, shape, voxels.shape)
    box[target] = voxels[source]
    return box
