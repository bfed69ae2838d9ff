"""Finds the pictures that are resized or recompressed copies of each other.

Tiny thumbnails find the candidates, which are then compared at a larger size. Pictures of different
classes never count as copies, since their small difference may be what the labels depend on.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from lingo.core import progress_bar
from lingo.core.data.catalogue import Example
from lingo.tasks.image import pictures

_MAX_DISTANCE = 4.0  # Between thumbnails, as a root mean square in levels of 255.
_SHARE_OF_CLASS = 0.25  # Copies lie much closer together than the pictures of their class do.
_MIN_FOR_SPREAD = 5
# A picture may have copies up to this share of its class, kept between these two numbers. More than
# that look alike for another reason, such as a fixed camera.
_SHARE_OF_COPIES, _FEW_COPIES, _MAX_COPIES = 0.25, 12, 50
_BLOCK = 256
_COMPARED_SIDE = 64
_MAX_MEAN_ERROR, _MAX_LOCAL_ERROR = 0.15, 0.8  # In standard deviations of the picture's levels.


def Find(examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
    """Yields the indices of each pair of examples that show the same picture."""
    facts = list(map(pictures.FactsOf, examples))
    classes = collections.defaultdict(list)
    for index, example in enumerate(examples):
        if facts[index].thumbnail:
            classes[example.label].append(index)
    candidates = []
    for members in classes.values():
        thumbnails = np.array([facts[index].greys for index in members], np.float32)
        candidates += [(members[a], members[b]) for a, b in _NearPairs(thumbnails)]

    @functools.lru_cache(maxsize=2 * _MAX_COPIES)
    def Grey(index: int) -> Image.Image:
        return pictures.Grey(examples[index].path, 2 * _COMPARED_SIDE)

    for a, b in progress_bar.Track(candidates, "Looking for copies", len(candidates)):
        # Lossless files of one size hold the very pixels that they were given.
        may_differ = facts[a][:2] != facts[b][:2] or facts[a].is_lossy or facts[b].is_lossy
        if may_differ and _AreSamePicture(Grey(a), Grey(b)):
            yield a, b


def _NearPairs(thumbnails: np.ndarray) -> list[tuple[int, int]]:
    """The pairs among one class's `[pictures, pixels]` that are unusually close."""
    limit, size = _MAX_DISTANCE, thumbnails.shape[1]
    if len(thumbnails) >= _MIN_FOR_SPREAD:
        limit = min(limit, _SHARE_OF_CLASS * float(np.sqrt(thumbnails.var(axis=0).mean())))
    # Only those of about the same mean can be close, so each is compared with few others.
    order = np.argsort(thumbnails.mean(axis=1), kind="stable")
    rows = thumbnails[order] - 128
    means, squares = rows.mean(axis=1), np.square(rows).sum(axis=1)
    most = np.clip(_SHARE_OF_COPIES * len(rows), _FEW_COPIES, _MAX_COPIES)
    neighbours = {}
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        low, high = np.searchsorted(means, [means[start] - limit, means[block][-1] + limit])
        distances = squares[block, None] + squares[low:high] - 2 * rows[block] @ rows[low:high].T
        for row, is_near in enumerate(distances < size * limit**2, start):
            if 1 < np.count_nonzero(is_near) <= most:
                neighbours[row] = (low + np.flatnonzero(is_near)).tolist()
    return [
        (int(order[row]), int(order[other]))
        for row, others in neighbours.items()
        for other in others
        if other > row and other in neighbours
    ]


def _AreSamePicture(first: Image.Image, second: Image.Image) -> bool:
    """Whether two pictures agree everywhere, in the detail that scaling and compression keep."""
    # Resizing loses the finest detail, in which alone two tiny pictures may differ.
    size = np.minimum(first.size, second.size) // (1 if first.size == second.size else 2)
    width, height = np.clip(size, 1, _COMPARED_SIDE).tolist()
    scaled = (x.resize((width, height), Image.Resampling.BICUBIC) for x in (first, second))
    a, b = (np.asarray(x, np.float32) for x in scaled)
    errors, contrast = np.abs(a - b), min(a.std(), b.std())
    is_close = np.sqrt(np.square(errors).mean()) < _MAX_MEAN_ERROR * contrast
    return bool(is_close and errors.max() < _MAX_LOCAL_ERROR * contrast)
