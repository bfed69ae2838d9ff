"""Labels a whole scan on its own grid, by blending the results of overlapping windows."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lingo.tasks.volume import geometry, preparation
from lingo.tasks.volume.cases import Scan

_log = logging.getLogger(__name__)
_LINE_SECONDS = 5


class Segmentation(NamedTuple):
    """A network's results for a scan."""

    classes: np.ndarray
    """uint8 `[x, y, z]` on the scan's grid."""
    blended: dict[str, np.ndarray]
    """`probs` and any feature maps, still in `frame`."""
    frame: geometry.Frame


class Labeller(NamedTuple):
    """How a scan is prepared and cut into windows."""

    input_params: Any
    """The params of a `VolumeInput`."""
    window_shape: tuple[int, int, int]
    window_overlap: float

    def Segment(
        self, name: str, scan: Scan, run: Callable[[np.ndarray], Mapping[str, Any]]
    ) -> Segmentation:
        """Slides `run`, which takes a batch of windows, over the prepared scan."""
        p = self.input_params
        image, frame = preparation.Image(scan, p)
        blended = Slide(
            image,
            lambda window: {key: np.asarray(x)[0] for key, x in run(window[None]).items()},
            self.window_shape,
            overlap=self.window_overlap,
            margin=p.margin,
            name=name,
        )
        del image
        if p.trim_padding and geometry.IsBlank(scan.image):  # It is all padding.
            blended["probs"][:] = np.arange(len(p.label_values)) == 0
        # Resampled probabilities give smoother borders than labels. One at a time saves memory.
        classes, best = np.zeros(scan.grid.shape, np.uint8), np.zeros(scan.grid.shape, np.float32)
        for index, channel in enumerate(np.moveaxis(blended["probs"], 3, 0)):
            probs = frame.ToFileGrid(channel)
            classes[probs > best] = index
            np.maximum(best, probs, out=best)
        if scan.mask is not None:
            classes[~scan.mask] = 0
        return Segmentation(classes, blended, frame)


def Slide(
    image: np.ndarray,
    function: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    shape: Sequence[int],
    *,
    overlap: float = 0.25,
    margin: int = 0,
    name: str = "Volume",
) -> dict[str, np.ndarray]:
    """Each of the function's results for the whole image, as float32 `[x, y, z, dim]`.

    Args:
        image: `[x, y, z, channels]` of any size. Beyond its edges it counts as 0.
        function: From `[*(shape + 2 * margin), channels]` to arrays `[*shape, dim]` by name.
        shape: The voxels that a window has results for.
        overlap: The least share of a window that the next one covers too.
        margin: How many more voxels the function takes on each side.
        name: For the lines that show progress.
    """
    size = image.shape[:3]
    axes = [_Windows(length, width, overlap) for length, width in zip(size, shape, strict=True)]
    totals: dict[str, np.ndarray] = {}
    count, spoke_at = math.prod(map(len, axes)), time.monotonic()
    for number, window in enumerate(itertools.product(*axes)):
        if time.monotonic() - spoke_at > _LINE_SECONDS:
            spoke_at = time.monotonic()
            _log.info("%s: %s of %s windows.", name, f"{number:,}", f"{count:,}")
        start, profiles = zip(*window, strict=True)
        results = function(
            geometry.Crop(image, np.subtract(start, margin), np.add(shape, 2 * margin))
        )
        there, here = geometry.Overlap(start, shape, size)
        weights = np.einsum("x,y,z->xyz", *profiles)[..., None]
        for key, values in results.items():
            if key not in totals:
                totals[key] = np.zeros((*size, values.shape[3]), np.float32)
            totals[key][there] += weights * values[here]
    return totals


def _Windows(length: int, width: int, overlap: float) -> list[tuple[int, np.ndarray]]:
    """Along one axis, each window's start and the weights of its voxels within the volume.

    Weights fall smoothly toward a window's ends, where it sees least. They add up to 1 along each
    axis, and so their products do over the volume.
    """
    if length <= width:
        return [((length - width) // 2, np.ones(length, np.float32))]
    steps = math.ceil((length - width) / max(1, math.floor(width * (1 - overlap))))
    starts = [step * (length - width) // steps for step in range(steps + 1)]
    bell, total = np.sin(np.pi * (np.arange(width) + 0.5) / width) ** 2, np.zeros(length)
    for start in starts:
        total[start : start + width] += bell
    return [(start, (bell / total[start : start + width]).astype(np.float32)) for start in starts]
