"""Scores any classifier: accuracy, figures for each class, confusions and the worst mistakes."""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from lingo.core import tables
from lingo.core.model.metrics import AverageMetric, BaseMetric

__all__ = ["CreateMetrics", "Score"]

MAX_DRAWN = 40
"""With more classes than this, the matrix shows those that take part in the most mistakes."""
MAX_MISTAKES = 24
_FONT_SIZE, _GAP, _LABEL_CHARS, _TEXT_CHARS = 13, 8, 24, 300
_TILE, _TILES_IN_ROW = 192, 6
_RIGHT, _WRONG = np.array([8, 69, 148]), np.array([190, 30, 20])


def CreateMetrics(classes: Sequence[str | int], noun: str = "examples") -> dict[str, BaseMetric]:
    """`accuracy` and `macro_f1`, for a task's `CreateDecoderMetrics`.

    Args:
        classes: The name of each class, or its number if it has none.
        noun: What the reports call the examples.
    """
    return {"accuracy": AverageMetric(), "macro_f1": ConfusionMetric(classes, noun)}


def Score(
    metrics: Mapping[str, Any],
    keys: Sequence[Any] | np.ndarray,
    truths: np.ndarray,
    logits: np.ndarray,
    inputs: Sequence[Any] | np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> list[tuple[Any, dict[str, Any]]]:
    """Adds a batch to the metrics, and returns what a task's `PostProcessDecodeOut` returns.

    Args:
        metrics: What `CreateMetrics` made.
        keys: What the results call each example.
        truths: `[batch]`, the numbers of the right classes.
        logits: `[batch, classes]`.
        inputs: What to show of a mistake: texts, or pictures `[height, width, 1 or 3]` of 0 to 255.
        weights: `[batch]`, each example's weight in the accuracy. Those of weight 0 are left out.
    """
    confusion: ConfusionMetric = metrics["macro_f1"]
    weights = np.ones(len(truths)) if weights is None else weights
    losses = np.logaddexp.reduce(logits, axis=1, keepdims=True, dtype=np.float64) - logits
    predictions = []
    for row in np.flatnonzero(weights).tolist():
        truth, label = int(truths[row]), int(logits[row].argmax())
        loss = float(losses[row, truth])
        metrics["accuracy"].Update(label == truth, weights[row])
        confusion.Update([truth], [label])
        if label != truth:
            shown = None if inputs is None else inputs[row]
            confusion.AddMistake(Mistake(loss, _Text(keys[row]), truth, label, shown))
        prediction = {
            "label": confusion.classes[label],
            "probability": float(np.exp(-losses[row, label])),
            "truth": confusion.classes[truth],
            "loss": loss,
        }
        predictions.append((keys[row], prediction))
    return predictions


def MeanF1(right: np.ndarray, actual: np.ndarray, predicted: np.ndarray) -> float:
    """Returns the macro F1 of the classes that occur or are predicted.

    The arguments count, for each class, the true positives, the true examples and the predictions.
    """
    occurs = actual + predicted > 0
    return float(np.mean(2 * right[occurs] / (actual + predicted)[occurs])) if any(occurs) else 0.0


def ClassScores(names: Sequence[str], noun: str, *totals: np.ndarray) -> list[list[str]]:
    """A table of each class's precision, recall and F1, from the counts that `MeanF1` takes."""
    scores = [["class", "precision", "recall", "f1", noun]]
    for name, right, actual, predicted in zip(names, *totals, strict=True):
        ratios = (right, predicted), (right, actual), (2 * right, actual + predicted)
        scores.append([name, *(f"{a / b:.4f}" if b else "" for a, b in ratios), str(actual)])
    return scores


class Mistake(NamedTuple):
    """An example that was given the wrong class."""

    loss: float
    key: str
    truth: int
    prediction: int
    shown: Any
    """What a report shows of the example: its text, its picture, or None."""


class ConfusionMetric(BaseMetric):
    """Counts `(truth, prediction)` pairs. Its value is the mean F1 of the classes that occur."""

    def __init__(self, classes: Sequence[str | int], noun: str = "examples") -> None:
        self.classes = list(classes)
        self._names, self._noun = list(map(str, classes)), noun
        self._pairs: collections.Counter[tuple[int, int]] = collections.Counter()
        self._worst: list[Mistake] = []

    def Update(self, truths: Iterable[int], predictions: Iterable[int]) -> None:
        self._pairs.update(zip(map(int, truths), map(int, predictions), strict=True))

    def AddMistake(self, mistake: Mistake) -> None:
        """Keeps a mistake for the reports if its loss is among the highest."""
        self._worst = sorted([*self._worst, mistake], key=lambda x: -x.loss)[:MAX_MISTAKES]

    @property
    def value(self) -> float:
        return MeanF1(*self._Totals())

    def Reports(self) -> dict[str, str | np.ndarray]:
        names = self._names
        scores = ClassScores(names, self._noun, *self._Totals())
        pairs = [["truth", "prediction", self._noun]]
        pairs += [[names[t], names[p], str(count)] for (t, p), count in sorted(self._pairs.items())]
        shown = self._MostConfused()
        by_class = [["#", *scores[0]], *([str(index), *scores[index + 1]] for index in shown)]
        reports: dict[str, str | np.ndarray] = {
            "classes.csv": tables.Csv(scores),
            "confusion.csv": tables.Csv(pairs),
            "confusion": self._Draw(shown),
            "summary.md": _Markdown("Classes", by_class) + "\n" + self._ListMistakes(),
        }
        if self._worst and isinstance(self._worst[0].shown, np.ndarray):
            reports["mistakes"] = _DrawMistakes(self._worst, names)
        return reports

    def _Totals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each class's counts of true positives, true examples and predictions."""
        right, actual, predicted = np.zeros([3, len(self._names)], np.int64)
        for (truth, prediction), count in self._pairs.items():
            right[truth] += count * (truth == prediction)
            actual[truth] += count
            predicted[prediction] += count
        return right, actual, predicted

    def _MostConfused(self) -> list[int]:
        right, actual, predicted = self._Totals()
        by_mistakes = np.argsort(2 * right - actual - predicted, kind="stable")
        return sorted(by_mistakes[:MAX_DRAWN].tolist())

    def _ListMistakes(self) -> str:
        has_texts = any(isinstance(x.shown, (str, bytes)) for x in self._worst)
        rows = [["rank", "loss", "truth", "prediction", "key", *(["text"] if has_texts else [])]]
        for rank, x in enumerate(self._worst, 1):
            classes = self._names[x.truth], self._names[x.prediction]
            text = [_Text(x.shown)[:_TEXT_CHARS]] if has_texts else []
            rows.append([str(rank), f"{x.loss:.2f}", *classes, x.key, *text])
        return _Markdown("The worst mistakes", rows)

    def _Draw(self, shown: list[int]) -> np.ndarray:
        _, actual, _ = self._Totals()
        counts = np.array([[self._pairs[t, p] for p in shown] for t in shown])
        title = "Rows: true class. Columns: predicted."
        if len(shown) < len(self._names):
            title += f" The {len(shown)} most confused of {len(self._names):,} classes."
        labels = [_AsciiLabel(self._names[index], index) for index in shown]
        return _DrawMatrix(title, labels, counts, counts / np.maximum(actual[shown], 1)[:, None])


def _Text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _Markdown(title: str, rows: list[list[str]]) -> str:
    """A table under a heading. Its first row is the header, and no cell's text counts as markup."""

    def Line(cells: Iterable[str]) -> str:
        plain = (" ".join(x.split()).replace("&", "&amp;").replace("<", "&lt;") for x in cells)
        escaped = (re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", cell) for cell in plain)
        return f"| {' | '.join(escaped)} |\n"

    header, *body = rows
    return f"## {title}\n\n" + "".join(map(Line, [header, ["---"] * len(header), *body]))


def _AsciiLabel(name: str, index: int) -> str:
    """Returns a class name as short ASCII, since Pillow's own font has nothing else.

    A name that loses letters gets its index in front.
    """
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    text = "".join(c if " " <= c <= "~" else "?" for c in plain)
    if text == plain and len(text) <= _LABEL_CHARS:
        return text
    return f"#{index} {text[: _LABEL_CHARS - 4]}"


def _DrawMatrix(
    title: str, labels: list[str], counts: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Draws the confusion matrix, with each cell shaded by its share of the row."""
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


def _DrawMistakes(mistakes: Sequence[Mistake], names: Sequence[str]) -> np.ndarray:
    """Draws the misclassified pictures in rows, each with its rank, loss and two classes."""
    font = ImageFont.load_default(_FONT_SIZE)
    width, height = _TILE + 2 * _GAP, _TILE + 4 * _FONT_SIZE + 2 * _GAP
    columns, rows = min(len(mistakes), _TILES_IN_ROW), -(-len(mistakes) // _TILES_IN_ROW)
    sheet = Image.new("RGB", (columns * width, rows * height), "white")
    for index, mistake in enumerate(mistakes):
        pixels = np.broadcast_to(mistake.shown, (*mistake.shown.shape[:2], 3))
        picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        tile = Image.new("RGB", (width, height), "white")
        tile.paste(ImageOps.contain(picture, (_TILE, _TILE), Image.Resampling.BOX), (_GAP, _GAP))
        truth, prediction = (_AsciiLabel(names[i], i) for i in (mistake.truth, mistake.prediction))
        caption = f"{index + 1}. loss {mistake.loss:.2f}\ntrue: {truth}\npredicted: {prediction}"
        ImageDraw.Draw(tile).text((_GAP, _TILE + 1.5 * _GAP), caption, "black", font)
        sheet.paste(tile, (index % columns * width, index // columns * height))
    return np.asarray(sheet)
