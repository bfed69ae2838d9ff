"""Which classes are taken for which: scores for each class, and a picture of the matrix."""

from __future__ import annotations

import collections
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lingo.core import tables
from lingo.core.model.metrics import BaseMetric

MAX_DRAWN = 40
"""With more classes than this, the picture shows those that take part in the most mistakes."""
_FONT_SIZE, _GAP, _LABEL_CHARS = 13, 8, 24
_RIGHT, _WRONG = np.array([8, 69, 148]), np.array([190, 30, 20])


class ConfusionMetric(BaseMetric):
    """Counts `(truth, prediction)` pairs. Its value is the mean F1 of the classes that occur."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._names = list(class_names)
        self._pairs: collections.Counter[tuple[int, int]] = collections.Counter()

    def Update(self, truths: Iterable[int], predictions: Iterable[int]) -> None:
        self._pairs.update(zip(map(int, truths), map(int, predictions), strict=True))

    @property
    def value(self) -> float:
        right, actual, predicted = self._Totals()
        occurs = actual + predicted > 0
        return (
            float(np.mean(2 * right[occurs] / (actual + predicted)[occurs])) if self._pairs else 0.0
        )

    def Reports(self) -> dict[str, str | np.ndarray]:
        names = self._names
        scores = [["class", "precision", "recall", "f1", "pictures"]]
        for name, right, actual, predicted in zip(names, *self._Totals(), strict=True):
            ratios = (right, predicted), (right, actual), (2 * right, actual + predicted)
            scores.append([name, *(f"{a / b:.4f}" if b else "" for a, b in ratios), str(actual)])
        pairs = [["truth", "prediction", "pictures"]]
        pairs += [[names[t], names[p], str(count)] for (t, p), count in sorted(self._pairs.items())]
        return {
            "classes.csv": tables.Csv(scores),
            "confusion.csv": tables.Csv(pairs),
            "confusion": self._Draw(),
        }

    def _Totals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each class: how often it was rightly predicted, the truth, and predicted."""
        right, actual, predicted = np.zeros([3, len(self._names)], np.int64)
        for (truth, prediction), count in self._pairs.items():
            right[truth] += count * (truth == prediction)
            actual[truth] += count
            predicted[prediction] += count
        return right, actual, predicted

    def _Draw(self) -> np.ndarray:
        right, actual, predicted = self._Totals()
        shown = sorted(
            np.argsort(2 * right - actual - predicted, kind="stable")[:MAX_DRAWN].tolist()
        )
        counts = np.array([[self._pairs[t, p] for p in shown] for t in shown])
        title = "Rows: true class. Columns: predicted."
        if len(shown) < len(self._names):
            title += f" The {len(shown)} most confused of {len(self._names):,} classes."
        labels = [_Drawable(self._names[index], index) for index in shown]
        return _Grid(title, labels, counts, counts / np.maximum(actual[shown], 1)[:, None])


def _Drawable(name: str, index: int) -> str:
    """Pillow's own font has only ASCII, so a name in another script goes by its index as well."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    text = "".join(c if " " <= c <= "~" else "?" for c in plain)
    if text == plain and len(text) <= _LABEL_CHARS:
        return text
    return f"#{index} {text[: _LABEL_CHARS - 4]}"


def _Grid(title: str, labels: list[str], counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Cells with their counts, blue on the diagonal and red off it, by their share of the row."""
    font = ImageFont.load_default(_FONT_SIZE)
    cell = max(32, int(font.getlength(str(counts.max()))) + _GAP)
    margin = int(max(map(font.getlength, labels))) + 2 * _GAP
    top, side = 2 * _GAP + _FONT_SIZE, margin + cell * len(labels)
    width = max(side, int(font.getlength(title)) + _GAP) + _GAP
    image = Image.new("RGB", (width, top + side + _GAP), "white")
    draw = ImageDraw.Draw(image)
    draw.text((_GAP, _GAP), title, "black", font)

    def Strip(anchor: str, x: int) -> Image.Image:
        strip = Image.new("RGB", (margin, cell * len(labels)), "white")
        for row, label in enumerate(labels):
            ImageDraw.Draw(strip).text((x, (row + 0.5) * cell), label, "black", font, anchor)
        return strip

    image.paste(Strip("rm", margin - _GAP), (0, top + margin))
    image.paste(Strip("lm", _GAP).transpose(Image.Transpose.ROTATE_90), (margin, top))
    for (row, column), count in np.ndenumerate(counts):
        depth = np.sqrt(shares[row, column])  # So that rare mistakes show too.
        colour = 255 + depth * ((_RIGHT if row == column else _WRONG) - 255)
        x, y = margin + column * cell, top + margin + row * cell
        draw.rectangle((x, y, x + cell, y + cell), tuple(map(int, colour)), "lightgrey")
        if count:
            ink = "white" if depth > 0.6 else "black"
            draw.text((x + cell / 2, y + cell / 2), str(count), ink, font, "mm")
    return np.asarray(image)
