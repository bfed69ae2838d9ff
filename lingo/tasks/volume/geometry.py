"""Takes arrays from a file's own axes and spacing to those of a network, and back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lingo.errors import DataError
from lingo.tasks.volume import nifti

Box = tuple[slice, ...]

WHOLE: Box = (slice(None),) * 3
_FLAT = 0.01  # Padding varies by no more than this share of a scan's range.
_UPRIGHT = np.array([[0, 1], [1, 1], [2, 1]])


class Frame:
    """A file's grid, turned so that its axes run to the right, front and top (RAS), and resampled.

    Turning only swaps and reverses axes, so it loses nothing.

    Args:
        grid: The file's grid.
        spacing: The millimetres between the new voxels. None keeps the file's.
        box: The part of the file that the frame covers.
    """

    def __init__(
        self, grid: nifti.Grid, spacing: Sequence[float] | None = None, box: Box = WHOLE
    ) -> None:
        self._orientations = nifti.Nibabel().orientations
        self._turn = self._orientations.io_orientation(grid.affine)
        self._turn_back = self._orientations.ornt_transform(_UPRIGHT, self._turn)
        self._grid, self.box = grid, box
        self._box_shape = [len(range(n)[part]) for n, part in zip(grid.shape, box, strict=True)]
        self.axes: np.ndarray = np.argsort(self._turn[:, 0])
        """The file's axis for each upright one."""
        shape, file_spacing = np.take(self._box_shape, self.axes), grid.spacing[self.axes]
        self.shape = ShapeAt(shape, file_spacing, file_spacing if spacing is None else spacing)
        self.extent: np.ndarray = shape * file_spacing
        """The length of each axis, in millimetres."""
        self.spacing: np.ndarray = self.extent / self.shape

    @property
    def tilts(self) -> np.ndarray:
        """The degrees by which each upright axis of the grid leans toward each of the other two."""
        directions = (self._grid.affine[:3, :3] / self._grid.spacing * self._turn[:, 1]).T
        return np.asarray(np.degrees(np.arcsin(directions[self.axes][~np.eye(3, dtype=bool)])))

    def Turn(self, voxels: np.ndarray) -> np.ndarray:
        """Reorders and flips `[x, y, z, ...]` from the file's axes to upright ones."""
        return np.asarray(self._orientations.apply_orientation(voxels, self._turn))

    def FromFileGrid(self, voxels: np.ndarray) -> np.ndarray:
        """Turns and resamples the box's `[x, y, z, ...]` into this frame.

        Floats are interpolated, and integers take the value of the nearest voxel.
        """
        return Resample(self.Turn(voxels), self.shape)

    def ToFileGrid(self, voxels: np.ndarray, fill: Any = 0) -> np.ndarray:
        """Brings `[x, y, z, ...]` back to the file's grid, with `fill` outside the box."""
        turned = self._orientations.apply_orientation(voxels, self._turn_back)
        inside = Resample(turned, self._box_shape, antialias=False)  # Or thin parts would fade.
        if inside.shape[:3] == self._grid.shape:
            return inside
        whole = np.full((*self._grid.shape, *inside.shape[3:]), fill, inside.dtype)
        whole[self.box] = inside
        return whole


def ContentBox(image: np.ndarray) -> Box:
    """Returns the box within an image's padding: the outer slices that are nearly uniform.

    Resampling by splines leaves faint ripples in what was a margin of one value.
    """
    box = _Trimmed(image, tuple(slice(0, size) for size in image.shape[:3]), 0.0)
    low, high = np.percentile(image[box][::2, ::2, ::2], [1, 99], axis=(0, 1, 2))
    return _Trimmed(image, box, _FLAT * (high - low))


def _Trimmed(image: np.ndarray, box: Box, tolerance: np.ndarray | float) -> Box:
    """The box without the outer slices in which no channel varies by more than its tolerance."""
    while True:  # Padding of one value may surround that of another.
        inner = []
        for axis, part in enumerate(box):
            others = tuple(other for other in range(3) if other != axis)
            varied = np.flatnonzero((np.ptp(image[box], others) > tolerance).any(axis=1))
            first, last = (part.start + varied[[0, -1]]).tolist() if len(varied) else (0, 0)
            inner.append(slice(first, last + 1) if len(varied) else part)
        if tuple(inner) == box or IsBlank(image[tuple(inner)]):
            return box
        box = tuple(inner)


def WithoutOuterSlices(image: np.ndarray, box: Box, is_empty: Callable[[np.ndarray], bool]) -> Box:
    """A box of `[x, y, z, channels]` without its empty outer slices, unless it has no others."""
    inner = []
    for axis, part in enumerate(box):
        slices = np.moveaxis(image[box], axis, 0)
        before, after = (
            sum(1 for _ in itertools.takewhile(is_empty, slices[::step])) for step in (1, -1)
        )
        if before == len(slices):
            return box
        inner.append(slice(part.start + before, part.stop - after))
    return tuple(inner)


def IsBlank(image: np.ndarray) -> bool:
    """Whether each channel of `[x, y, z, channels]` holds just one value."""
    return bool((image.min((0, 1, 2)) == image.max((0, 1, 2))).all())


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
    """Resamples a volume to `shape`. Floats are interpolated, and integers take the nearest.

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
