"""Proposes classes, spacing, patches and a step budget from the data."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lingo.errors import DataError
from lingo.tasks.volume import cases
from lingo.tasks.volume.input_generator import VolumeInput
from lingo.tasks.volume.unet import UNet

_PASSES, _STEPS = 16, (300, 5000)
_MOST_PATCHES_PER_VISIT = 32
_WINDOW_VOXELS = 64**3


def FromData(p: Any, patch_voxels: int, propose_steps: bool) -> Iterator[tuple[str, Any]]:
    """As `ProposeParams`: each value is in force in `p`, or the user's own is, before the next."""
    catalogue = VolumeInput.Catalogue(p.input)
    catalogue.inventory.problems.Raise()
    train = [cases.Facts(*example.facts) for example in VolumeInput.ExamplesFor(p.input)]
    examples = [example for split in catalogue.splits for example in catalogue.Set(split)]
    facts = [cases.Facts(*example.facts) for example in examples]

    counts = collections.Counter(own.channels for own in facts)
    yield "input.num_channels", max(counts, key=lambda channels: (counts[channels], channels))
    values = {value for own in facts for value in own.label_values}
    if not 2 <= len(values) <= cases.MAX_CLASSES:
        raise DataError(
            f"The labels in {p.input.data_dir} have {len(values):,} different value(s), "
            f"{sorted(values)[:10]}, but there must be 2 to {cases.MAX_CLASSES}."
        )
    yield "input.label_values", sorted(values, key=lambda value: (value != 0, value))
    yield "input.use_mask", any(cases.Case.FromFiles(x.name, x.files).mask for x in examples)
    spacing = np.median([own.spacing for own in train], axis=0)
    yield "input.spacing", tuple(float(f"{step:.5g}") for step in spacing)

    shapes = np.array(
        [np.multiply(own.shape, own.spacing) / p.input.spacing for own in train]
    ).round()
    typical, network = np.median(shapes, axis=0), p.task.network
    if issubclass(network.cls, UNet):
        yield "task.network.strides", Strides(typical, p.input.spacing, len(network.dims) - 1)
    multiples = network.cls.Multiples(network)
    yield "input.patch_shape", PatchShape(typical, p.input.spacing, multiples, patch_voxels)
    if network.cls.Margin(network):  # A larger window spends less of its work on the margin.
        covering = -(-shapes.max(axis=0) // multiples) * multiples
        largest = max(_WINDOW_VOXELS, math.prod(p.input.patch_shape))
        yield "task.window_shape", PatchShape(covering, p.input.spacing, multiples, largest)

    patches = np.maximum(shapes / p.input.patch_shape, 1).prod(axis=1)
    yield "input.patches_per_visit", min(int(np.median(patches)), _MOST_PATCHES_PER_VISIT)
    if propose_steps:
        steps = round(_PASSES * patches.sum() / p.input.batch_size, -2)
        yield "task.train.max_steps", int(np.clip(steps, *_STEPS))


def Strides(shape: Any, spacing: Sequence[float], count: int) -> list[tuple[int, ...]]:
    """Halves only the axes with the finest voxels, until all are alike, and none that is thin.

    >>> Strides([200, 200, 20], [1, 1, 5], 3)
    [(2, 2, 1), (2, 2, 1), (2, 2, 2)]
    """
    strides, coarseness = [], np.ones(3)
    for _ in range(count):
        steps = spacing * coarseness
        is_long = np.divide(shape, coarseness) >= 6
        stride = 1 + (is_long & (steps < 2 * steps[is_long].min(initial=np.inf)))
        strides.append(tuple(stride.tolist()))
        coarseness *= stride
    return strides


def PatchShape(
    shape: Any, spacing: Sequence[float], multiples: Sequence[int], most_voxels: int
) -> tuple[int, ...]:
    """About `shape`, in whole multiples, cut down along its longest side until it is small enough.

    >>> PatchShape([240, 240, 30], [1, 1, 4], [8, 8, 2], 64**3)
    (96, 104, 26)
    """
    size = np.maximum(np.rint(np.divide(shape, multiples)), 1).astype(int) * multiples
    while size.prod() > most_voxels and (can_shrink := size > multiples).any():
        axis = (size * spacing * can_shrink).argmax()
        size[axis] -= multiples[axis]
    return tuple(size.tolist())
