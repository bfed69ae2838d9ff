"""A user's pictures as one whole: its sets and classes, and the check before training."""

from __future__ import annotations

import collections
import functools
import logging
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from lingo.core.data.readers import splits
from lingo.core.data.readers.problems import Problems
from lingo.errors import DataError, Suggest
from lingo.tasks.image import layouts, pictures
from lingo.tasks.image.picture_set import PictureSet, Shape

_log = logging.getLogger(__name__)
_SAMPLE = 300
_SMALLEST_SIDE = 8


class Collection:
    """The examples of every set. Making it reads only names."""

    def __init__(self, location: Path, dev_share: float, split_seed: int) -> None:
        self.location = location
        self._listing = layouts.List(location)
        self.sets = dict(self._listing.sets)
        self.sources = {split: str(source) for split, source in self._listing.sources.items()}
        self.classes = sorted({x.label for x in self.sets[splits.TRAIN]}, key=_NaturalOrder)
        if len(self.classes) < 2:
            self._listing.problems.Raise()
            raise DataError(
                f"{self.sources[splits.TRAIN]} has one class, {self.classes[0]!r}, and a "
                "classifier needs two. --data_dir must hold train/, or a folder for each class."
            )
        if len(self.sets) == 1 and dev_share:
            self._HoldOut(dev_share, split_seed)
        self._checked: tuple[tuple[Shape, int], dict[str, PictureSet]] | None = None

    def _HoldOut(self, share: float, seed: int) -> None:
        pairs = [(splits.Draw(x.name, seed), x) for x in self.sets[splits.TRAIN]]
        # However few the pictures, each class keeps one to train on, and one is held out.
        highest = dict(sorted((x.label, draw) for draw, x in pairs))
        spare = sorted(draw for draw, x in pairs if draw != highest[x.label])
        if held := {draw for draw in spare if draw < share} or set(spare[:1]):
            self.sets[splits.TRAIN] = [x for draw, x in pairs if draw not in held]
            self.sets[splits.DEV] = [x for draw, x in pairs if draw in held]
            self.sources[splits.DEV] = f"{self.sources[splits.TRAIN]} (held out by input.dev_share)"

    def ProposeShape(self, side: int) -> Shape:
        """The median picture's shape, scaled down to the area of a square of this side."""
        examples, sizes, is_grey = self.sets[splits.TRAIN], [], True
        for example in examples[:: math.ceil(len(examples) / _SAMPLE)]:
            try:
                header, is_turned = (
                    pictures.ReadHeader(example.path),
                    pictures.IsTurned(example.path),
                )
            except DataError:
                continue  # The check names it, with all the others.
            sizes.append(
                (header.width, header.height) if is_turned else (header.height, header.width)
            )
            is_grey &= header.is_grey
        height, width = map(statistics.median_low, zip(*sizes or [(side, side)], strict=True))
        scale = min(1, side / math.sqrt(height * width))
        height, width = (max(round(x * scale), _SMALLEST_SIDE) for x in (height, width))
        return height, width, 1 if is_grey else 3

    def Checked(self, shape: Shape, cache_bytes: int) -> dict[str, PictureSet]:
        """Each set, once every picture has been decoded. Raises DataError with all the faults."""
        if self._checked is None or self._checked[0] != (shape, cache_bytes):
            for reason, paths in self._listing.passed_over.items():
                _log.warning("Passing over %s (%s).", Some([str(p) for p in paths], 3), reason)
            problems = self._listing.problems.Copy()
            self._CheckClasses(problems)
            keep = sum(map(len, self.sets.values())) * math.prod(shape) <= cache_bytes
            checked = {k: PictureSet(v, shape, problems, keep=keep) for k, v in self.sets.items()}
            problems.Raise()
            self._checked = (shape, cache_bytes), checked
        return self._checked[1]

    def _CheckClasses(self, problems: Problems) -> None:
        known = set(self.classes)
        for examples in self.sets.values():
            for label, example in {x.label: x for x in examples if x.label not in known}.items():
                fault = f"{example.path}: its class {label!r} has no pictures to train on."
                problems.Add(example.Fault(fault + Suggest(label, known)))
        spellings = collections.defaultdict(list)
        for label in self.classes:
            spellings[label.strip().casefold()].append(label)
        if alike := [" and ".join(map(repr, x)) for x in spellings.values() if len(x) > 1]:
            _log.warning("These count as different classes: %s.", Some(alike, 3))


Open = functools.lru_cache(maxsize=2)(Collection)
"""The collection at a location, which the inputs of all its sets share."""


def Some(items: Sequence[str], limit: int) -> str:
    """The first few, and how many more there are.

    >>> Some(["a", "b", "c"], 2)
    'a, b and 1 more'
    """
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def _NaturalOrder(label: str) -> tuple[list[str], str]:
    """Puts 9 before 10, so that classes which are numbers keep them as their indices."""
    return [
        part.rjust(20, "0") if part.isdigit() else part for part in re.split(r"(\d+)", label)
    ], label
