"""Finds out what tells a set's classes apart, so that no default throws it away.

A cue is one number for each picture, such as its brightness or the place of what it shows. It
tells two classes apart if their means differ by several standard deviations.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from lingo.core.data.catalogue import Examples, class_cues
from lingo.core.data.catalogue.class_cues import Distances
from lingo.tasks.image import pictures

_CLEAR, _SAFE, _FAINT = 3.0, 4.0, 1.5  # Distances between classes, in standard deviations.
_TINY = 1e-3
_GENTLE_BRIGHTNESS = 0.1
_DIM_PERCENTILE = 10
_PHOTOGRAPH_SIDE = 512  # From this on, a picture's size is taken to be its camera's.
_SIZE_NOISE = 0.05  # Sizes within a few percent of each other count as the same.
_COMPARED_SHAPE = (32, 32)

_LIGHT = ("mean", "peak")
# Two angles, since lines that straddle the end of one's range do not straddle the other's.
_LIGHT_AND_PLACE = (*_LIGHT, "x", "y", "radius", "angle", "other_angle")
_DETAIL = ("horizontal", "vertical", "falling_diagonal", "rising_diagonal", "sharpest_edge")
_COLOURS = ("red", "green", "blue")
_GENERAL = _LIGHT_AND_PLACE + _DETAIL + _COLOURS

# As shares of the side: the rim often leaves the frame in augmentation, and the middle seldom does.
_RIM, _MARGIN_OF_MIDDLE = 0.08, 0.15
_LEVELS = ("lightest", "darkest", "mean", "spread")
_WITH_BORDER = tuple(f"{region}_{name}" for region in ("whole", "rim") for name in _LEVELS)
_MIDDLE = tuple(f"middle_{name}" for name in _LEVELS)
_ALL = _GENERAL + _WITH_BORDER + _MIDDLE

Shape = tuple[int, int]


class Cues:
    """The cues of a fair sample of each class.

    Args:
        examples: The training pictures.
        value_range: The values of black and white in those that are deep.
    """

    def __init__(self, examples: Examples, value_range: tuple[float, float] | None) -> None:
        self._samples = class_cues.SampleClasses(examples)
        self._margin = class_cues.SmallSampleMargin(self._samples)
        self._examples, self._value_range = examples, value_range

    def NeedProportions(self) -> bool:
        """Whether the ratio of a picture's width to its height tells classes apart."""
        return bool(self._samples and self._DifferInRatio().any())

    def _DifferInRatio(self) -> np.ndarray:
        """`[classes, classes]`: whether that ratio tells two classes apart."""
        ratios = [
            np.log([[pictures.FactsOf(x).aspect_ratio] for x in sample]) for sample in self._samples
        ]
        # Ratios within a few percent of each other count as the same.
        return np.asarray(Distances(ratios, noise=0.03)[..., 0] >= _CLEAR + self._margin)

    def ClassesToldOnlyBySize(self) -> tuple[str, str] | None:
        """Returns two classes, the larger first, that only their pictures' size tells apart."""
        if not self._samples:
            return None
        sizes = [np.log([pictures.FactsOf(x)[:2] for x in sample]) for sample in self._samples]
        sides = [size.mean(axis=1, keepdims=True) for size in sizes]
        usual = np.exp([side.mean() for side in sides])
        differ = Distances(sides, _SIZE_NOISE)[..., 0] >= _CLEAR + self._margin
        differ &= (usual[:, None] > usual) & (usual[:, None] < _PHOTOGRAPH_SIDE)
        if not differ.any():
            return None
        # Scaling blurs the smaller pictures more, so their detail says nothing of their subject.
        (cues,) = self._Measured([_COMPARED_SHAPE])
        others = Distances(_Select(cues, _LIGHT_AND_PLACE + _COLOURS), _SIZE_NOISE).max(axis=2)
        for larger, smaller in np.argwhere(differ & (others < _CLEAR) & ~self._DifferInRatio()):
            return self._samples[larger][0].label, self._samples[smaller][0].label
        return None

    def DimLevel(self, shape: Shape) -> float:
        """Returns the mean level, of 255, that few pictures fall below, or 0 if light is a cue."""
        if not self._samples:
            return 0.0
        (cues,) = self._Measured([shape])
        if (Distances(_Select(cues, _LIGHT)).max(axis=2) >= _CLEAR + self._margin).any():
            return 0.0
        levels = np.exp(np.concatenate(_Select(cues, ["mean"])))
        return round(float(np.percentile(levels, _DIM_PERCENTILE)), 1)

    def SmallestShape(self, shapes: Sequence[Shape]) -> Shape:
        """Returns the first of some growing shapes that keeps the detail that the classes need."""
        if len(shapes) == 1 or not self._samples:
            return shapes[0]
        distances = [Distances(_Select(cues, _GENERAL)) for cues in self._Measured(shapes)]
        detail = slice(len(_LIGHT_AND_PLACE), len(_LIGHT_AND_PLACE) + len(_DETAIL))
        is_told_by_detail = distances[-1][..., detail].max(axis=2) >= _SAFE + self._margin
        for shape, at_shape in zip(shapes, distances, strict=True):
            is_lost = (at_shape.max(axis=2) < _CLEAR) & (at_shape[..., detail].max(axis=2) < _FAINT)
            if not (is_told_by_detail & is_lost).any():
                return shape
        return shapes[-1]

    def HarmfulChanges(self, shape: Shape, augment: Any) -> dict[str, float | bool]:
        """Returns settings that turn off, or down, each change that would confuse classes."""
        if not self._samples:
            return {}
        (cues,) = self._Measured([shape])
        changes: Mapping[str, tuple[float, tuple[str, ...]]] = {
            "brightness": (augment.brightness, _LIGHT),
            "shift": (augment.shift, ("x", "y")),
            "zoom": (math.log1p(augment.zoom), ("radius",)),
            "degrees": (math.radians(augment.degrees), ("angle", "other_angle")),
        }

        def IsHarmful(largest: float, names: Sequence[str]) -> bool:
            affected = _Select(cues, names)
            after = Distances(affected, noise=largest / math.sqrt(3))
            return self._ConfusesClasses(Distances(affected), after)

        harmful = [param for param, change in changes.items() if IsHarmful(*change)]
        if "shift" in harmful or self._NeedBorder(cues):
            # Zooming and turning also move all that is not in the middle.
            harmful += ["shift", "zoom", "degrees"]
        settings: dict[str, float | bool] = dict.fromkeys(sorted(harmful), 0.0)
        if "brightness" in harmful and not IsHarmful(_GENTLE_BRIGHTNESS, _LIGHT):
            settings["brightness"] = _GENTLE_BRIGHTNESS
        if augment.flip and self._NeedDiagonals(cues):
            settings["flip"] = False
        return settings

    def _NeedBorder(self, cues: Sequence[np.ndarray]) -> bool:
        """Whether classes differ near the border, and much less in the middle."""
        with_border, middle = (
            Distances(_Select(cues, names), noise=0.03).max(axis=2, keepdims=True)
            for names in (_WITH_BORDER, _MIDDLE)
        )
        return self._ConfusesClasses(with_border, middle)

    def _NeedDiagonals(self, cues: Sequence[np.ndarray]) -> bool:
        """Whether classes differ in which diagonal their detail follows. Mirroring swaps them."""
        slants = [np.diff(x) for x in _Select(cues, ("falling_diagonal", "rising_diagonal"))]
        return self._ConfusesClasses(Distances(slants), Distances([np.abs(x) for x in slants]))

    def _ConfusesClasses(self, before: np.ndarray, after: np.ndarray) -> bool:
        """Whether a change brings distinct classes close, given `Distances` before and after."""
        were_distinct = before >= _CLEAR + self._margin[..., None]
        return bool((were_distinct & (after < np.minimum(_SAFE, 0.7 * before))).any())

    def _Measured(self, shapes: Sequence[Shape]) -> list[list[np.ndarray]]:
        """Returns the cues for each shape and each class, as `[pictures, cues]`."""

        def Measure() -> Iterator[dict[str, np.ndarray]]:
            for example in (x for sample in self._samples for x in sample):
                channels = pictures.Preview(example.path, shapes[-1], self._value_range)
                yield {"cues": np.concatenate([_CuesOf(channels, shape) for shape in shapes])}

        key = ["cues", _ALL, shapes, self._value_range]
        flat = self._examples.Prepared(key, {"cues": np.float64}, Measure)["cues"]
        cues = flat.reshape([-1, len(shapes), len(_ALL)])
        ends = np.cumsum([len(sample) for sample in self._samples])[:-1]
        return [np.split(cues[:, index], ends) for index in range(len(shapes))]


def _Select(classes: Sequence[np.ndarray], names: Sequence[str]) -> list[np.ndarray]:
    """The named columns of each class's `[pictures, cues]`."""
    return [cues[:, [_ALL.index(name) for name in names]] for cues in classes]


def _CuesOf(channels: Sequence[Image.Image], shape: Shape) -> np.ndarray:
    """One picture's cues at this shape, in the order of `_ALL`."""
    colour = np.array([x.resize(shape[::-1], Image.Resampling.BILINEAR) for x in channels])
    regions = [colour.reshape([3, -1]), colour[:, ~_Inside(shape, _RIM)]]
    regions.append(colour[:, _Inside(shape, _MARGIN_OF_MIDDLE)])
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
    falling, rising = np.abs(grey[1:, 1:] - grey[:-1, :-1]), np.abs(grey[1:, :-1] - grey[:-1, 1:])
    steps = [x.mean() for x in (across, along, falling, rising)]
    detail = np.log1p([*steps, max(across.max(), along.max())])
    place = [centre.real / shape[1], centre.imag / shape[0], np.log(radius)]
    tint = colour.mean(axis=(1, 2)) / 255
    return np.concatenate([levels, place, angles, detail, tint, *map(_LevelsOf, regions)])


def _Inside(shape: Shape, margin: float) -> np.ndarray:
    """A mask of the pixels that lie within a margin, which is a share of each side."""
    top, left = (round(margin * side) for side in shape)
    mask = np.zeros(shape, bool)
    mask[top : shape[0] - top, left : shape[1] - left] = True
    return mask


def _LevelsOf(pixels: np.ndarray) -> np.ndarray:
    """Returns the `_LEVELS` of a region's `[channels, pixels]`, extremes from the median."""
    if not pixels.size:  # A tiny picture has no rim.
        return np.zeros(len(_LEVELS))
    offsets = pixels - np.median(pixels, axis=1, keepdims=True)
    levels = [offsets.max(), -offsets.min(), max(pixels.mean(), 0), offsets.std()]
    return np.asarray(np.log1p(levels))
