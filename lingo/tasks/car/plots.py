"""Plots of a detector's scores. They need matplotlib, and no TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from lingo.core import extras
from lingo.tasks.car.kitti_protocol import DIFFICULTIES, RECALLS
from lingo.tasks.car.kitti_scores import Scores

_PANEL_INCHES = (3.8, 3.0)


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
