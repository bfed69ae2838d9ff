"""Random changes to a scan and its boxes, as in PointPillars (Lang et al., 2019)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lingo.core.params import Count, InstantiableParams, NonNegative, Probability
from lingo.tasks.car import geometry, scan_ranges

__all__ = ["Augmentation"]

_MIN_POINTS = 5
"""An object with fewer is not worth pasting."""


class Scene(NamedTuple):
    """A scan, or a part of one, with its objects."""

    points: np.ndarray
    """`[points, 4]`."""
    types: np.ndarray
    """`[objects]`, in lower case."""
    boxes: np.ndarray
    """`[objects, 7]`."""


class Augmentation:
    """Pastes in objects from other scans, nudges each object, then moves the whole scene."""

    class Params(InstantiableParams):
        paste: dict[str, Count] = {"Car": 15, "Cyclist": 8}
        """How many objects of each type to draw. Those that would hit another are left out."""
        object_degrees: NonNegative = 9.0
        """The most that an object turns about its centre."""
        object_shift: NonNegative = 0.25
        """The deviation, in metres, of its move along the ground."""
        flip: bool = True
        """Mirrors half of the scenes, left to right."""
        degrees: NonNegative = 45.0
        """The most that the scene turns about the scanner."""
        pitch: NonNegative = scan_ranges.PITCH_TOLERANCE_DEGREES
        """The most degrees that it tilts forwards or back, as it does when a car brakes."""
        roll: NonNegative = scan_ranges.ROLL_TOLERANCE_DEGREES
        """The most degrees that it tilts to a side."""
        zoom: Probability = 0.05
        """The most that it grows or shrinks."""
        shift: NonNegative = 0.2
        """The deviation, in metres, of its move along each axis."""

        _IN_OLDER_RUNS = {"pitch": 0.0, "roll": 0.0}

    def __init__(self, params: Params) -> None:
        params.Validate()
        self.params = params

    def Cutouts(self, scenes: Iterable[Scene]) -> dict[str, list[Scene]]:
        """The objects to paste from, by type. It reads no scene if nothing is to be pasted."""
        found: dict[str, list[Scene]] = {k.lower(): [] for k, n in self.params.paste.items() if n}
        if not found:
            return found
        for points, types, boxes in scenes:
            for i in np.flatnonzero(np.isin(types, list(found))):
                inside = points[_Within(points, boxes[i])]
                if len(inside) >= _MIN_POINTS:
                    found[types[i]].append(Scene(inside, types[i : i + 1], boxes[i : i + 1]))
        return found

    def Apply(
        self, scene: Scene, cutouts: Mapping[str, Sequence[Scene]], random: np.random.Generator
    ) -> Scene:
        """A changed copy of the scene."""
        return self._Move(self._Nudge(self._Paste(scene, cutouts, random), random), random)

    def _Paste(
        self, scene: Scene, cutouts: Mapping[str, Sequence[Scene]], random: np.random.Generator
    ) -> Scene:
        """Adds objects from other scans where they hit no other, in place of the points there."""
        parts = [scene]
        for name, count in self.params.paste.items():
            if choices := cutouts.get(name.lower()):
                drawn = random.choice(len(choices), min(count, len(choices)), replace=False)
                parts += [choices[i] for i in drawn]
        boxes = np.concatenate([part.boxes for part in parts])
        hits = geometry.IoUBev(boxes[:, None], boxes) > 0
        is_placed = np.arange(len(boxes)) < len(scene.boxes)
        is_clear, pasted = np.ones(len(scene.points), bool), []
        for i, part in enumerate(parts[1:], len(scene.boxes)):
            if not hits[i, is_placed].any():
                is_placed[i] = True
                is_clear[_Within(scene.points, boxes[i])] = False
                pasted.append(part.points)
        types = np.concatenate([part.types for part in parts])
        points = np.concatenate([scene.points[is_clear], *pasted])
        return Scene(points, types[is_placed], boxes[is_placed])

    def _Nudge(self, scene: Scene, random: np.random.Generator) -> Scene:
        """Turns and shifts each object a little, with its points, unless it would hit another."""
        p, (points, types, boxes) = self.params, scene
        if not (p.object_degrees or p.object_shift):
            return scene
        moved = boxes.copy()
        moved[:, :2] += random.normal(0, p.object_shift, (len(boxes), 2))
        moved[:, 6] += math.radians(p.object_degrees) * random.uniform(-1, 1, len(boxes))
        # One that would hit another, where that is or where it might go, stays where it is.
        hits = (geometry.IoUBev(moved[:, None], np.stack([boxes, moved])[:, None]) > 0).any(0)
        is_free = ~(hits & ~np.eye(len(boxes), dtype=bool)).any(1)
        points = points.copy()
        for old, new in zip(boxes[is_free], moved[is_free], strict=True):
            inside = _Within(scene.points, old)
            motion = _Motion(new[6] - old[6], new[:3])
            points[inside, :3] = geometry.TransformPoints(
                scene.points[inside, :3] - old[:3], motion
            )
        return Scene(points, types, np.where(is_free[:, None], moved, boxes))

    def _Move(self, scene: Scene, random: np.random.Generator) -> Scene:
        """Turns, tilts, scales, shifts and perhaps mirrors the whole scene."""
        p = self.params
        angle, scale = random.uniform(-1, 1, 2) * (math.radians(p.degrees), p.zoom) + (0, 1)
        motion = _Motion(angle, random.normal(0, p.shift, 3))
        motion[:3, :3] *= (scale, -scale if p.flip and random.random() < 0.5 else scale, scale)
        pitch, roll = np.radians([p.pitch, p.roll]) * random.uniform(-1, 1, 2)
        motion = _Tilt(pitch, roll) @ motion
        points, boxes = scene.points.copy(), geometry.TransformBBoxes3D(scene.boxes, motion)
        points[:, :3] = geometry.TransformPoints(points[:, :3], motion)
        boxes[:, 3:6] *= scale
        return Scene(points, scene.types, boxes)


def _Within(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The indices of the points in a box. Most are ruled out by one cheap test."""
    near = np.flatnonzero(abs(points[:, 0] - box[0]) <= box[3] + box[4])
    return np.compress(geometry.IsWithinBBox3D(points[near, :3], box[None])[:, 0], near)


def _Motion(angle: float, shift: np.ndarray) -> np.ndarray:
    """The `[4, 4]` matrix of a turn about the z axis, and then a shift."""
    matrix = np.eye(4)
    matrix[:2, :2] = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    matrix[:3, 3] = shift
    return matrix


def _Tilt(pitch: float, roll: float) -> np.ndarray:
    """The `[4, 4]` matrix that makes the ground rise by these angles along x and along y."""
    along_x, along_y = np.eye(4), np.eye(4)
    along_x[np.ix_([0, 2], [0, 2])] = _Motion(pitch, np.zeros(3))[:2, :2]
    along_y[1:3, 1:3] = _Motion(roll, np.zeros(3))[:2, :2]
    return along_x @ along_y
