"""Tells a scan of another contrast from the training scans, whatever its intensity scale.

An MRI has no units, so only the pattern of its intensities can show that it is T2 in place of T1,
or that two of its channels have changed places.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from lingo.tasks.volume import geometry
from lingo.tasks.volume.intensities import Levels

_LAYOUT_SHAPE = (4, 4, 4)
_ALIKE, _OPPOSITE = 0.3, -0.5  # Correlations. Those of the Decathlon's hippocampi are over 0.5.
_MIDDLE_SLACK = 0.1


def Layout(upright: np.ndarray, levels: Levels) -> list[float]:
    """A channel's intensity in a few coarse blocks, with mean 0 and deviation 1 unless flat."""
    clipped = upright.clip(levels.dark, levels.bright)
    blocks = geometry.Resample(clipped, _LAYOUT_SHAPE).ravel().astype(float)
    standardised = (blocks - blocks.mean()) / (blocks.std() or 1)
    return [round(float(block), 2) for block in standardised]


def UsualLayout(layouts: Sequence[list[float]]) -> list[float]:
    """The mean of the cases' layouts, or [] unless each case is like the others."""
    if len(layouts) < 2:
        return []
    total = np.sum(layouts, axis=0)
    are_alike = all(_Correlation(layout, total - layout) > _ALIKE for layout in layouts)
    return (total / len(layouts)).round(2).tolist() if are_alike else []


def IsOpposite(layout: list[float], usual: list[float]) -> bool:
    """Whether a channel is bright where the usual layout is dark, and dark where that is bright."""
    return bool(usual) and _Correlation(layout, np.array(usual)) <= _OPPOSITE


def Middle(values: np.ndarray, levels: Levels) -> float:
    """Where a channel's median tissue lies, from 0 at its dark level to 1 at its bright one."""
    spread = levels.bright - levels.dark
    tissue = values[values > levels.dark + spread / 10]
    return float(np.median(tissue) - levels.dark) / spread if spread else 0.0


def SwappedChannels(
    middles: Sequence[float], spans: Sequence[tuple[float, float]]
) -> tuple[int, int] | None:
    """Two channels whose middles each lie in the other's training range, and not in their own."""

    def Fits(channel: int, place: int) -> bool:
        low, high = spans[place]
        return low - _MIDDLE_SLACK <= middles[channel] <= high + _MIDDLE_SLACK

    for one, other in itertools.combinations(range(len(spans)), 2):
        if Fits(one, other) and Fits(other, one) and not (Fits(one, one) or Fits(other, other)):
            return one, other
    return None


def SwappedLayouts(
    layouts: Sequence[list[float]], usual: Sequence[list[float]]
) -> tuple[int, int] | None:
    """Two channels whose layouts are each much more like the other's usual one than their own."""

    def IsLikelier(channel: int, place: int) -> bool:
        there, here = (_Correlation(layouts[channel], np.array(usual[x])) for x in (place, channel))
        return there > max(here, 0) + _ALIKE

    known = [index for index, layout in enumerate(usual) if layout]
    for one, other in itertools.combinations(known, 2):
        if IsLikelier(one, other) and IsLikelier(other, one):
            return one, other
    return None


def _Correlation(layout: list[float], other: np.ndarray) -> float:
    """The correlation of two layouts, whose means are 0. It is 0 if either is flat."""
    return float(np.dot(layout, other) / (np.linalg.norm(layout) * np.linalg.norm(other) or 1))
