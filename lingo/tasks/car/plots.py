"""Plots a detector's scores with matplotlib, and draws a scan from above. No TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lingo.core import extras
from lingo.tasks.car import geometry
from lingo.tasks.car.kitti_protocol import DIFFICULTIES, RECALLS
from lingo.tasks.car.kitti_scores import Scores

_PANEL_INCHES = (3.8, 3.0)

Extent: TypeAlias = tuple[tuple[float, float], tuple[float, float]]
"""The ranges of x and y, in metres."""

SURE_SCORE = 0.3
"""A detection that scores less is drawn faintly, and without its name."""
_LONGEST_SIDE = 900
_RING_METRES = 10
_TRUTH, _FOUND, _FAINT, _RINGS = (70, 220, 110), (255, 130, 50), (110, 60, 25), (45, 45, 60)


def Require() -> None:
    """Raises the error that plotting would, if matplotlib is missing."""
    _Import("matplotlib")


def PrecisionRecall(panels: Mapping[str, Mapping[str, np.ndarray]]) -> Image.Image:
    """A panel for each title, with its named `[points, 2]` curves of precision and recall."""
    figure, grid = _Panels(len(panels))
    for axes, (title, curves) in zip(grid, panels.items(), strict=True):
        for name, curve in curves.items():
            axes.plot(curve[:, 1], curve[:, 0], label=name)
        axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.03))
        axes.legend(loc="lower left")
    return _Render(figure)


def KittiCurves(scores: Scores) -> Image.Image:
    """The three views of each class that has detections."""
    names = [name for name, count in scores.detections.items() if count] or ["car"]
    return PrecisionRecall(
        {
            f"{name}, {view}": {
                difficulty: np.stack([curve, RECALLS], 1)
                for difficulty, curve in zip(
                    DIFFICULTIES, scores.curves[f"{name}/{view}"], strict=True
                )
            }
            for name in names
            for view in ("2d", "bev", "3d")
        }
    )


def Breakdown(
    quantity: str, bins: Sequence[str], classes: Mapping[str, Mapping[str, np.ndarray]]
) -> Image.Image:
    """A panel for each class: its `ap` and `recall` in each bin, over bars of its `objects`."""
    figure, grid = _Panels(len(classes))
    for axes, (name, columns) in zip(grid, classes.items(), strict=True):
        positions, counts = np.arange(len(bins)), axes.twinx()
        counts.bar(positions, columns["objects"], color="0.5", alpha=0.25)
        counts.set(ylabel="objects (bars)", ylim=(0, max(1.05 * columns["objects"].max(), 1)))
        counts.yaxis.get_major_locator().set_params(integer=True)
        for key, label in (("ap", "AP"), ("recall", "recall")):
            percent = np.where(columns["objects"] > 0, 100 * columns[key], np.nan)
            axes.plot(positions, percent, "o-", label=label, markersize=4)
        axes.set(title=name, xlabel=quantity, ylabel="%", ylim=(0, 103))
        axes.set_xticks(positions, bins, rotation=90 if len(bins) > 4 else 0, fontsize=7)
        axes.legend(fontsize=8)
    return _Render(figure)


def _Import(module: str) -> Any:
    return extras.Import(module, "Plotting a detector's scores")


def _Panels(count: int) -> tuple[Any, list[Any]]:
    """Returns a new figure and its axes, without pyplot, so that no window opens."""
    rows, columns = -(-count // 3), min(count, 3)
    size = (columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1])
    figure = _Import("matplotlib.figure").Figure(size, dpi=100, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _Render(figure: Any) -> Image.Image:
    canvas = _Import("matplotlib.backends.backend_agg").FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def DrawFromAbove(
    extent: Extent,
    points: np.ndarray,
    types: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    truth: np.ndarray | None = None,
) -> Image.Image:
    """Detections in orange and `truth` in green, with ahead at the top. A line marks each front."""
    (near, far), (right, left) = extent
    scale = _LONGEST_SIDE / max(far - near, left - right)
    size = math.ceil((left - right) * scale), math.ceil((far - near) * scale)
    image = Image.new("RGB", size)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)

    def Pixels(places: np.ndarray) -> np.ndarray:
        return np.stack([(left - places[..., 1]) * scale, (far - places[..., 0]) * scale], -1)

    def Outline(box: np.ndarray, colour: tuple[int, int, int], width: int) -> np.ndarray:
        corners = Pixels(geometry.BBoxCorners2D(box))
        path = [corners.mean(0), (corners[0] + corners[3]) / 2, *corners, corners[0]]
        draw.line([(x, y) for x, y in path], colour, width)
        return corners

    scanner = Pixels(np.zeros(2))
    for metres in range(_RING_METRES, int(far + max(left, -right)), _RING_METRES):
        draw.ellipse([*(scanner - metres * scale), *(scanner + metres * scale)], outline=_RINGS)
        draw.text((scanner[0] + 3, scanner[1] - metres * scale), f"{metres} m", "grey", font)

    pixels, spots = np.array(image), Pixels(points.astype(np.float64))
    is_shown = ((spots >= 0) & (spots < size)).all(1)
    columns, rows = spots[is_shown].astype(int).T
    shades = np.interp(points[is_shown, 2], (-1.7, -0.7), (110, 255))  # The road is darker.
    np.maximum.at(pixels, (rows, columns), shades.astype(np.uint8)[:, None])
    image.paste(Image.fromarray(pixels))

    is_sure = scores >= SURE_SCORE
    for box in boxes[~is_sure]:
        Outline(box, _FAINT, 1)
    if truth is not None:
        for box in truth:
            Outline(box, _TRUTH, 3)
    for name, box, score in zip(types[is_sure], boxes[is_sure], scores[is_sure], strict=True):
        corners = Outline(box, _FOUND, 1)
        beside = corners[:, 0].max() + 4, corners[:, 1].mean()
        draw.text(beside, f"{name} {score:.2f}", _FOUND, font, "lm")
    draw.text((8, 8), "detected", _FOUND, font)
    if truth is not None:
        draw.text((8, 24), "labelled", _TRUTH, font)
    return image
