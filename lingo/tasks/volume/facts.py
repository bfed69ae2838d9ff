"""What is measured of each labelled case, once, to plan a run from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lingo.tasks.volume import contrast, geometry, intensities, nifti
from lingo.tasks.volume.intensities import Levels


class ScanStatistics(NamedTuple):
    """What can be measured of a scan without its labels. Lists of three are along upright axes."""

    spacing: list[float]
    extent: list[float]
    """In millimetres, without its padding."""
    levels: list[Levels]
    """The dark and bright levels of each channel."""
    is_oriented: bool
    """Whether its header tells left from right."""
    tilts: list[float]
    """The degrees by which each axis leans toward each of the other two."""
    air_share: float
    """The share of its voxels that are as dark as air."""
    has_air_margin: bool
    """Whether any of its outer slices holds only air and its noise."""
    layouts: list[list[float]]
    """Each channel's `contrast.Layout`."""
    middles: list[float]
    """Each channel's `contrast.Middle`."""

    @staticmethod
    def Of(image: np.ndarray, grid: nifti.Grid, box: geometry.Box) -> ScanStatistics:
        frame = geometry.Frame(grid, box=box)
        channels = np.moveaxis(frame.Turn(image[box]), 3, 0)
        levels = [Levels.Of(channel) for channel in channels]
        return ScanStatistics(
            spacing=frame.spacing.tolist(),
            extent=frame.extent.tolist(),
            levels=levels,
            is_oriented=grid.is_oriented,
            tilts=frame.tilts.tolist(),
            air_share=intensities.AirShare(image[box], levels),
            has_air_margin=WithoutAir(image, box, levels) != box,
            layouts=list(map(contrast.Layout, channels, levels)),
            middles=list(map(contrast.Middle, channels, levels)),
        )


class Structure(NamedTuple):
    """The voxels of one label in one case."""

    value: int
    ranges: list[list[float]]
    """For each channel, the 0.5 and 99.5 percentiles of their intensities."""
    thickness: list[float]
    """Along each upright axis, the mean length of their unbroken runs, in millimetres."""
    is_in_padding: bool
    """Whether any of them lies in an outer slice that holds just one value."""
    is_in_air_margin: bool
    """Whether any lies there, or in an outer slice that is otherwise air."""


class Facts(NamedTuple):
    """What is kept of a sound case."""

    shape: list[int]
    """Along upright axes, with its padding."""
    statistics: ScanStatistics
    moments: list[tuple[float, float]]
    """The mean and deviation by which each channel would be standardised."""
    label_values: list[int]
    structures: list[Structure]
    """One for each label but the background."""
    digest: str
    """A hash of its grid, image, labels and mask."""

    @property
    def channels(self) -> int:
        return len(self.moments)

    @staticmethod
    def FromJson(plain: Any) -> Facts:
        facts = Facts(*plain)
        statistics = ScanStatistics(*facts.statistics)
        levels = [Levels(*fields) for fields in statistics.levels]
        return facts._replace(
            statistics=statistics._replace(levels=levels),
            structures=[Structure(*fields) for fields in facts.structures],
        )

    @staticmethod
    def Of(
        image: np.ndarray,
        labels: np.ndarray,
        mask: np.ndarray | None,
        grid: nifti.Grid,
        label_values: list[int],
        digest: str,
    ) -> Facts:
        box, upright = geometry.ContentBox(image), geometry.Frame(grid)
        region = image[box].reshape(-1, image.shape[3]) if mask is None else image[mask]
        moments = [intensities.MeanAndDeviation(channel) for channel in region.T]
        is_foreground = labels != BackgroundFirst(label_values)[0]
        values, voxels = labels[is_foreground], image[is_foreground]
        statistics = ScanStatistics.Of(image, grid, box)
        run_starts = _RunStarts(labels, is_foreground)
        body = WithoutAir(image, box, statistics.levels)
        in_box, in_body = (labels[part][is_foreground[part]] for part in (box, body))
        structures = []
        for value in BackgroundFirst(label_values)[1:]:
            inside = voxels[values == value]
            runs = [np.count_nonzero(run_starts[axis] == value) for axis in upright.axes]
            structures.append(
                Structure(
                    value,
                    ranges=np.percentile(inside, [0.5, 99.5], axis=0).T.tolist(),
                    thickness=(len(inside) * upright.spacing / runs).tolist(),
                    is_in_padding=int(np.count_nonzero(in_box == value)) < len(inside),
                    is_in_air_margin=int(np.count_nonzero(in_body == value)) < len(inside),
                )
            )
        return Facts(list(upright.shape), statistics, moments, label_values, structures, digest)


def WithoutAir(image: np.ndarray, box: geometry.Box, levels: Sequence[Levels]) -> geometry.Box:
    """A box of `[x, y, z, channels]` without the outer slices that hold only air and its noise."""
    return geometry.WithoutOuterSlices(image, box, lambda x: intensities.IsAir(x, levels))


def BackgroundFirst(label_values: Any) -> list[int]:
    """Sorts label values, with 0 first, since that is the background wherever it occurs."""
    return sorted(label_values, key=lambda value: (value != 0, value))


def _RunStarts(labels: np.ndarray, is_foreground: np.ndarray) -> list[np.ndarray]:
    """Returns, for each axis, the label of each voxel that starts a run of foreground."""
    starts = []
    for axis in range(3):
        lines, is_start = np.moveaxis(labels, axis, 0), np.moveaxis(is_foreground, axis, 0).copy()
        is_start[1:] &= lines[1:] != lines[:-1]
        starts.append(lines[is_start])
    return starts
