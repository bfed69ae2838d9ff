"""Scores of whole volumes for each case and class, and slices that show the predicted classes."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lingo.core import extras, tables
from lingo.core.model.metrics import BaseMetric

_FIRST_CASES = 3
_TILE, _CAPTION = 200, 22
_TINT = 0.4
_COLOURS = 255 * np.array([colorsys.hsv_to_rgb((n - 1) * 0.382 % 1, 0.9, 1) for n in range(256)])


class Scores(NamedTuple):
    """How well one class was found in one case. NaN marks what is not defined."""

    dice: float
    sensitivity: float
    precision: float
    hausdorff95: float
    """In millimetres: the larger of the two 95th percentiles of distances between the surfaces."""


def Score(truth: np.ndarray, found: np.ndarray, spacing: np.ndarray) -> Scores:
    """Compares two bool `[x, y, z]`.

    A class that is in neither has no scores. If it is in only one, the distance is the volume's
    diagonal, so that missing it altogether cannot improve the mean.
    """
    actual, predicted, both = (int(np.count_nonzero(x)) for x in (truth, found, truth & found))
    if not actual and not predicted:
        return Scores(*[math.nan] * 4)
    distance = float(np.linalg.norm(truth.shape * spacing))
    if actual and predicted:
        distance = _Hausdorff95(truth, found, spacing)
    sensitivity = both / actual if actual else math.nan
    return Scores(2 * both / (actual + predicted), sensitivity, both / max(predicted, 1), distance)


def _Hausdorff95(first: np.ndarray, second: np.ndarray, spacing: np.ndarray) -> float:
    """Returns the larger of the two 95th percentiles of distance between two masks' surfaces."""
    ndimage = extras.Import("scipy.ndimage", "Scoring volumes")
    (box,) = ndimage.find_objects((first | second).view(np.uint8))
    surfaces = [solid[box] & ~ndimage.binary_erosion(solid[box]) for solid in (first, second)]

    def Directed(source: np.ndarray, target: np.ndarray) -> float:
        # Distances for every voxel would take five times the memory of these indices.
        nearest = ndimage.distance_transform_edt(
            ~target, spacing, return_distances=False, return_indices=True
        )
        steps = nearest[:, source].T - np.argwhere(source)
        return float(np.percentile(np.linalg.norm(steps * spacing, axis=1), 95))

    return max(Directed(*surfaces), Directed(*reversed(surfaces)))


def Mean(values: Sequence[float]) -> float:
    """Returns the mean of the values that are not NaN, or NaN if there are none."""
    defined = [value for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan


class CaseTable(BaseMetric):
    """Every case's scores. Its value is the mean over foreground classes of their mean Dice.

    Args:
        label_values: The value of each class. The first is the background's.
        label_names: The values that each name stands for. A name for several is a region, which is
            scored as a whole too.
    """

    def __init__(
        self, label_values: Sequence[int], label_names: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        named = label_names or {}
        self._labels = [str(value) for value in label_values[1:]]
        self.names = NameOfEach(named)
        self._classes = {label: [index] for index, label in enumerate(self._labels, 1)}
        for name, values in named.items():
            if len(values) > 1:
                self._classes.setdefault(name, list(map(label_values.index, values)))
        self._rows: dict[str, list[tuple[str, Scores]]] = {label: [] for label in self._classes}
        self.gallery = Gallery()

    def Update(
        self, name: str, truth: np.ndarray, found: np.ndarray, spacing: np.ndarray
    ) -> dict[str, Scores]:
        """Adds a case, from class indices `[x, y, z]`. Returns its scores by label or region."""
        for label, classes in self._classes.items():
            solids = np.isin(truth, classes, kind="sort"), np.isin(found, classes, kind="sort")
            self._rows[label].append((name, Score(*solids, spacing)))
        return {label: rows[-1][1] for label, rows in self._rows.items()}

    @property
    def last_dice(self) -> float:
        """The latest case's mean over the foreground classes."""
        return Mean([self._rows[label][-1][1].dice for label in self._labels])

    def Figure(self, measure: str, label: str | None = None) -> float:
        """A measure's mean over cases, for one label or region, or averaged over the labels."""
        if label is None:
            return Mean([self.Figure(measure, each) for each in self._labels])
        return Mean([getattr(scores, measure) for _, scores in self._rows[label]])

    @property
    def value(self) -> float:
        return self.Figure("dice")

    def Metrics(self) -> dict[str, BaseMetric]:
        """`dice` and the other means, and the same for each label, as in `dice_2`, `dice_liver`."""
        figures: dict[str, BaseMetric] = {
            measure if label is None else f"{measure}_{label}": _Figure(self, measure, label)
            for measure in Scores._fields
            for label in (None, *self._rows)
        }
        for label, name in self.names.items():
            figures.setdefault(f"dice_{name}", _Figure(self, "dice", label))
        return figures | {"dice": self}

    def Reports(self) -> dict[str, str | np.ndarray]:
        rows: list[list[object]] = [["case", "label", *Scores._fields, "name"]]
        for case in zip(*self._rows.values(), strict=True):
            for label, (name, scores) in zip(self._rows, case, strict=True):
                figures = ("" if math.isnan(x) else f"{x:.4f}" for x in scores)
                rows.append([name, label, *figures, self.names.get(label, "")])
        table = rows if self.names else [row[:-1] for row in rows]
        return {"cases.csv": tables.Csv(table), **self.gallery.Pictures()}


def NameOfEach(label_names: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """The name of each label that has one of its own, by its value as text.

    >>> NameOfEach({"kidney": [1, 2], "tumour": [2]})
    {'2': 'tumour'}
    """
    return {str(values[0]): name for name, values in label_names.items() if len(values) == 1}


class _Figure(BaseMetric):
    def __init__(self, table: CaseTable, measure: str, label: str | None) -> None:
        self._table, self._measure, self._label = table, measure, label

    @property
    def value(self) -> float:
        return self._table.Figure(self._measure, self._label)


class Gallery:
    """A row of slices for each of the first few cases, and one for the worst of the rest."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self._lowest = math.inf

    def Offer(
        self,
        name: str,
        dice: float,
        image: np.ndarray,
        truth: np.ndarray,
        found: np.ndarray,
        spacing: np.ndarray,
    ) -> None:
        """Adds a case's row if it is among the first, or the worst so far of the rest.

        `image` is one channel, and `truth` and `found` are class indices. All are `[x, y, z]` along
        upright axes.
        """
        caption = f"{ascii(name)[1:-1]}, Dice {dice:.3f}"
        if len(self._rows) >= _FIRST_CASES:
            if not dice < self._lowest:
                return
            self._lowest, caption = dice, f"{caption} (the lowest of the rest)"
        self._rows[_FIRST_CASES:] = [_Row(caption, image, truth, found, spacing)]

    def Pictures(self) -> dict[str, np.ndarray]:
        return {"overlay": np.concatenate(self._rows)} if self._rows else {}


def _Row(
    caption: str, image: np.ndarray, truth: np.ndarray, found: np.ndarray, spacing: np.ndarray
) -> np.ndarray:
    """Draws the slice with the most foreground across each axis, as true and as predicted."""
    row = Image.new("RGB", (6 * _TILE, _CAPTION + _TILE))
    draw, font = ImageDraw.Draw(row), ImageFont.load_default(13)
    draw.text((4, 4), caption, "white", font)
    scale = (_TILE - 4) / np.multiply(image.shape, spacing).max()
    foreground = (truth if truth.any() else found) > 0
    for axis in range(3):
        others = tuple(other for other in range(3) if other != axis)
        index = foreground.sum(axis=others).argmax() if foreground.any() else image.shape[axis] // 2
        values = image.take(index, axis)
        low, high = np.percentile(values, [0.5, 99.5])
        grey = 255 * np.clip((values - low) / ((high - low) or 1), 0, 1)[..., None]
        width, height = (max(1, round(image.shape[a] * spacing[a] * scale)) for a in others)
        for column, (title, volume) in enumerate(
            (("truth", truth), ("predicted", found)), 2 * axis
        ):
            classes = volume.take(index, axis)
            pixels = grey + _TINT * (classes > 0)[..., None] * (_COLOURS[classes] - grey)
            tile = Image.fromarray(np.rot90(pixels).astype(np.uint8))
            corner = (column * _TILE + 2, _CAPTION)
            row.paste(tile.resize((width, height), Image.Resampling.NEAREST), corner)
            draw.text((corner[0] + 3, _CAPTION + 2), title, "yellow", font)
    return np.asarray(row)
