"""Fits a detector's grid to the labelled boxes: it must take them in, and tell them apart."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from lingo.errors import DataError
from lingo.tasks.car.kitti_layout import Frame

KEYS = ("x_range", "y_range", "z_range")
_FARTHEST_METRES = 300.0
"""Scanners see nothing beyond this, and a grid that reached there might not fit in memory."""
_STRAY_SHARE = 0.01
_MAX_HIDDEN_SHARE, _FEWEST_HIDDEN = 0.2, 5
"""Of KITTI's pedestrians, who often walk side by side, a few percent share a cell of 0.8 m."""


def BoxesByClass(frames: Iterable[Frame], names: Sequence[str]) -> dict[str, np.ndarray]:
    """`[objects, 7]` of each class that has any in the camera's view, to which scans are cut."""
    types, boxes = [], []
    for frame in frames:
        own_types, own_boxes = frame.objects
        is_in_view = frame.calibration.IsInView(own_boxes[:, :3])
        types.append(own_types[is_in_view])
        boxes.append(own_boxes[is_in_view])
    all_types, all_boxes = np.concatenate(types), np.concatenate(boxes)
    return {
        name: class_boxes
        for name in names
        if len(class_boxes := all_boxes[all_types == name.lower()])
    }


def CountOutside(span: tuple[float, float], axis: int, boxes: np.ndarray) -> int:
    """How many of `[objects, 7]` boxes have their centre outside a range along an axis."""
    return int(np.count_nonzero((boxes[:, axis] < span[0]) | (boxes[:, axis] >= span[1])))


def CheckCellsPartObjects(frames: Sequence[Frame], names: Sequence[str], metres: float) -> None:
    """Refuses cells of anchors, `metres` wide, that often hold several objects of one class."""
    for name in names:
        centres = [boxes[types == name.lower(), :2] for types, boxes in (x.objects for x in frames)]
        total = sum(map(len, centres))
        hidden = total - sum(len(np.unique(x // metres, axis=0)) for x in centres)
        if hidden >= _FEWEST_HIDDEN and hidden > _MAX_HIDDEN_SHARE * total:
            raise DataError(
                f"{hidden:,} of {total:,} objects of the class {name} could not be found, since "
                f"each shares its anchor with another. The anchors lie {metres:g} m apart. Halve "
                "task.pillars.pillar_size."
            )


def Widened(
    span: tuple[float, float],
    axis: int,
    boxes: dict[str, np.ndarray],
    most_outside: float,
    step: float,
) -> tuple[float, float]:
    """The grid's range along an axis, widened for each class of which too much lies outside.

    Args:
        span: The range as it is.
        axis: 0 for x, 1 for y or 2 for z.
        boxes: The `[objects, 7]` boxes of each class.
        most_outside: The share of a class whose centres may lie outside.
        step: The range grows by whole multiples of this, to hold all but such a class's strays.
    """
    low, high = span
    for name, class_boxes in boxes.items():
        centres, num_outside = class_boxes[:, axis], CountOutside(span, axis, class_boxes)
        if num_outside <= most_outside * len(class_boxes):
            continue
        reach = (
            class_boxes[:, 5] / 2
            if axis == 2
            else np.hypot(class_boxes[:, 3], class_boxes[:, 4]) / 2
        )
        low = min(low, float(np.quantile(centres - reach, _STRAY_SHARE, method="lower")))
        high = max(high, float(np.quantile(centres + reach, 1 - _STRAY_SHARE, method="higher")))
        if (farthest := max(-low, high)) > _FARTHEST_METRES:
            raise DataError(
                f"{num_outside:,} of the {len(class_boxes):,} training boxes of the class {name} "
                f"lie outside task.pillars.{KEYS[axis]}, {span}, up to {farthest:,.0f} m from the "
                "scanner. Check that the labels are in metres, and the calibration. If they are "
                "right, set that range yourself."
            )
    return (
        round(span[0] - step * math.ceil((span[0] - low) / step), 4),
        round(span[1] + step * math.ceil((high - span[1]) / step), 4),
    )
