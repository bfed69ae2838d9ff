"""Finds out what tells a set's classes apart, so that no default throws it away.

A cue is one number for each picture, such as its brightness or the place of what it shows. It
tells two classes apart if their means differ by several standard deviations.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from lingo.core.data.catalogue import Examples
from lingo.tasks.image import pictures

_FEWEST_IN_CLASS, _MOST_IN_CLASS, _MOST_CLASSES, _MOST_IN_ALL = 8, 40, 150, 1200
_CLEAR, _SAFE, _FAINT = 3.0, 4.0, 1.5  # Distances between classes, in standard deviations.
_TINY = 1e-3

# Two angles, since lines that straddle the end of one's range do not straddle the other's.
_NAMES = ("mean", "peak", "x", "y", "radius", "angle", "other_angle")
_DETAIL = ("horizontal_detail", "vertical_detail", "sharpest_edge")
_COLOURS = ("red", "green", "blue")

Shape = tuple[int, int]


class Cues:
    """The cues of a fair sample of each class.

    Args:
        examples: The training pictures.
        value_range: The values of black and white in those that are deep.
    """

    def __init__(self, examples: Examples, value_range: tuple[float, float] | None) -> None:
        members = collections.defaultdict(list)
        for index, example in enumerate(examples):
            members[example.label].append(index)
        classes = [own for _, own in sorted(members.items()) if len(own) >= _FEWEST_IN_CLASS]
        classes = classes[:_MOST_CLASSES] if len(classes) > 1 else []
        size = min(_MOST_IN_CLASS, _MOST_IN_ALL // max(len(classes), 1))
        self._samples = [examples.Take(own).Sample(size) for own in classes]
        self._examples, self._value_range = examples, value_range

    def NeedProportions(self) -> bool:
        """Whether the ratio of a picture's width to its height tells classes apart."""
        ratios = [
            np.log([[pictures.FactsOf(x).aspect_ratio] for x in sample]) for sample in self._samples
        ]
        # Ratios within a few percent of each other count as the same.
        return bool(ratios) and bool((_Distances(ratios, noise=0.03) >= _CLEAR).any())

    def SmallestShape(self, shapes: Sequence[Shape]) -> Shape:
        """The first of some growing shapes that loses no fine detail that tells classes apart."""
        if len(shapes) == 1 or not self._samples:
            return shapes[0]
        distances = [_Distances(cues) for cues in self._Measured(shapes)]
        detail = slice(len(_NAMES), len(_NAMES) + len(_DETAIL))
        is_told_by_detail = distances[-1][..., detail].max(axis=2) >= _SAFE
        for shape, own in zip(shapes, distances, strict=True):
            is_lost = (own.max(axis=2) < _CLEAR) & (own[..., detail].max(axis=2) < _FAINT)
            if not (is_told_by_detail & is_lost).any():
                return shape
        return shapes[-1]

    def HarmfulChanges(self, shape: Shape, augment: Any) -> list[str]:
        """The params of an `Augmentation` whose changes would make one class look like another."""
        if not self._samples:
            return []
        (cues,) = self._Measured([shape])
        changes: Mapping[str, tuple[float, tuple[str, ...]]] = {
            "brightness": (augment.brightness, ("mean", "peak")),
            "shift": (augment.shift, ("x", "y")),
            "zoom": (math.log1p(augment.zoom), ("radius",)),
            "degrees": (math.radians(augment.degrees), ("angle", "other_angle")),
        }
        harmful = []
        for param, (largest, names) in changes.items():
            own = [x[:, [_NAMES.index(name) for name in names]] for x in cues]
            before, after = _Distances(own), _Distances(own, noise=largest / math.sqrt(3))
            if ((before >= _CLEAR) & (after < np.minimum(_SAFE, 0.7 * before))).any():
                harmful.append(param)
        if "shift" in harmful:  # Zooming and turning move all that is not in the middle.
            harmful += ["zoom", "degrees"]
        return sorted(set(harmful))

    def _Measured(self, shapes: Sequence[Shape]) -> list[list[np.ndarray]]:
        """For each shape and each class, `[pictures, cues]`."""

        def Measure() -> Iterator[dict[str, np.ndarray]]:
            for example in (x for sample in self._samples for x in sample):
                channels = pictures.Preview(example.path, shapes[-1], self._value_range)
                yield {"cues": np.concatenate([_CuesOf(channels, shape) for shape in shapes])}

        key = ["cues", shapes, self._value_range]
        flat = self._examples.Prepared(key, {"cues": np.float64}, Measure)["cues"]
        cues = flat.reshape([-1, len(shapes), len(_NAMES + _DETAIL + _COLOURS)])
        ends = np.cumsum([len(sample) for sample in self._samples])[:-1]
        return [np.split(cues[:, index], ends) for index in range(len(shapes))]


def _CuesOf(channels: Sequence[Image.Image], shape: Shape) -> np.ndarray:
    """One picture's cues at this shape: `_NAMES`, `_DETAIL` and `_COLOURS`, in that order."""
    colour = np.array([x.resize(shape[::-1], Image.Resampling.BILINEAR) for x in channels])
    if min(shape) > 4:
        colour = colour[:, 1:-1, 1:-1]  # Scaling leaves traces of fine detail along the edges.
    grey = colour.mean(axis=0)
    levels = np.log(np.maximum([grey.mean(), grey.max()], 1))

    # The subject is what differs most from the background.
    difference = np.abs(colour - np.median(colour, axis=(1, 2), keepdims=True)).max(axis=0)
    subject = np.maximum(difference - difference.max() / 2, 0) + _TINY / grey.size
    rows, columns = np.indices(grey.shape)
    places = (columns + 1j * rows).ravel()
    centre = np.average(places, weights=subject.ravel())
    radius = np.sqrt(np.average(np.abs(places - centre) ** 2, weights=subject.ravel()) + _TINY)

    down, right = np.gradient(grey)
    direction = np.sum((right + 1j * down) ** 2)
    angles = np.angle([direction, -direction]) / 2
    across, along = np.abs(np.diff(grey, axis=1)), np.abs(np.diff(grey, axis=0))
    detail = np.log1p([across.mean(), along.mean(), max(across.max(), along.max())])
    place = [centre.real / shape[1], centre.imag / shape[0], np.log(radius)]
    return np.concatenate([levels, place, angles, detail, colour.mean(axis=(1, 2)) / 255])


def _Distances(classes: Sequence[np.ndarray], noise: float = _TINY) -> np.ndarray:
    """`[classes, classes, cues]`, in standard deviations, if each cue had this much noise too."""
    means = np.stack([cues.mean(axis=0) for cues in classes])
    variances = np.stack([cues.var(axis=0, ddof=1) for cues in classes]) + noise**2 + _TINY**2
    return np.asarray(
        np.abs(means[:, None] - means) / np.sqrt((variances[:, None] + variances) / 2)
    )
