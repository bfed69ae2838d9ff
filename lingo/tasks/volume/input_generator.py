"""Batches of patches from labelled NIfTI volumes."""

from __future__ import annotations

import dataclasses
import json
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import tensorflow as tf

from lingo.core import extras
from lingo.core.data.catalogue import CatalogueInput, Example, HoldOut, Inspection, Listing, Origin
from lingo.core.params import Count, ParamsError, Positive, Probability, Range, Size
from lingo.errors import DataError
from lingo.tasks.volume import cases, geometry, layouts, nifti, patches, preparation
from lingo.tasks.volume.cases import Case, Facts
from lingo.tasks.volume.patches import Augmentation

__all__ = ["VolumeInput"]


class VolumeInput(CatalogueInput):
    """One set of the cases in a folder or table.

    A batch has a normalised `image` `[batch, *(patch_shape + 2 * margin), num_channels]`, and
    `classes` `[batch, *patch_shape]`: indices of `label_values`, or 255 outside the volume or its
    mask. A patch is a function of the seed and its number, so a run resumes at once.

    One pass, as evaluation makes, has a batch for each case: one unchanged patch, and in `case` the
    paths by which a decoder reads the whole of it, as JSON.
    """

    class Params(CatalogueInput.Params):
        batch_size: Size = 2
        test_every: Annotated[int, Range(at_least=2)] | None = None
        """If the data has no `test` set, every so many cases, in order of name, are that."""
        num_channels: Size = 1
        """How many channels each case has."""
        label_values: list[int] = [0, 1]
        """The number that stands for each class in the files. The first is the background's."""
        use_mask: bool = False
        """Each case has a region mask. Only what is inside is normalised, learnt and labelled."""
        spacing: tuple[Positive, Positive, Positive] = (1.0, 1.0, 1.0)
        """The millimetres between the voxels that the network sees, along upright (RAS) axes."""
        intensity_window: tuple[float, float] | None = None
        """Maps this range to -2 to 2, as suits CT. None standardises each volume's channels."""
        patch_shape: tuple[Size, Size, Size] = (32, 32, 32)
        """The voxels that a patch has labels for."""
        margin: Count = 0
        """How many more voxels of image the network needs on each side of those."""
        foreground_share: Probability = 0.5
        """The share of patches that are laid around a foreground class, each equally often."""
        augment: Augmentation | None = Augmentation()
        """The random changes to training patches."""
        patches_per_visit: Size = 1
        """How many patches a case gives each time that its turn comes."""
        pool_size: Size = 4
        """How many cases take turns to give theirs. These are always in memory."""
        cache_megabytes: Count = 512
        """More of the training cases stay in memory while they fit in this. It changes no patch."""

    NOUN = "cases"
    LISTING_PARAMS = ("test_every",)

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if not 2 <= len(set(p.label_values)) == len(p.label_values) <= cases.MAX_CLASSES:
            raise ParamsError(
                f"label_values needs 2 to {cases.MAX_CLASSES} different numbers, but has "
                f"{len(p.label_values)}: {p.label_values[:12]}."
            )
        if p.intensity_window and p.intensity_window[0] >= p.intensity_window[1]:
            raise ParamsError(f"intensity_window is {p.intensity_window}, but must be (low, high).")
        self._volumes: dict[Case, patches.Volume] = {}
        self._lock = threading.Lock()

    @classmethod
    def Layout(cls, p: Any) -> str:
        return layouts.LAYOUT

    @classmethod
    def List(cls, listing: Listing) -> Iterator[tuple[Origin, Example]]:
        return ((origin, case.ToExample()) for origin, case in layouts.List(listing))

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        return Case.FromFiles(example.name, example.files).Inspect()

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        return HoldOut(beside_test=True)  # The trainer keeps the checkpoint that does best on dev.

    def Check(self, example: Example) -> None:
        extras.Import("scipy.ndimage", "Rotating and scoring volumes")  # Now, and not in mid-run.
        p, facts = self.params, Facts(*example.facts)
        case = self.AsUsed(Case.FromFiles(example.name, example.files))
        case.CheckChannels(facts.channels, p.num_channels)
        case.CheckLabels(facts.label_values, p.label_values)
        with case.Naming():
            geometry.ShapeAt(facts.shape, facts.spacing, p.spacing)

    def AsUsed(self, case: Case) -> Case:
        """A case with its mask if the model takes one, and otherwise without."""
        if not self.params.use_mask:
            return dataclasses.replace(case, mask=None)
        if not case.mask:
            raise DataError(
                f"Case {case.name}: {case.images[0]} has no mask, but input.use_mask is set. Put "
                "one in masks/ beside images/, or in a table's column mask."
            )
        return case

    def Describe(self) -> str:
        p, facts = self.params, [Facts(*example.facts) for example in self.examples]
        shapes = sorted((own.shape for own in facts), key=math.prod)
        extremes = dict.fromkeys(map(nifti.Dimensions, (shapes[0], shapes[-1])))
        labels = sorted({value for own in facts for value in own.label_values})
        return (
            f"of {' to '.join(extremes)} voxels, {p.num_channels} channel(s), labels {labels}; "
            f"patches of {nifti.Dimensions(p.patch_shape)} at {nifti.Dimensions(p.spacing)} mm"
        )

    def Order(self, position: int, once: bool) -> tf.data.Dataset:
        p, count = self.params, len(self.examples)
        if once:
            return tf.data.Dataset.range(position, count).map(lambda n: (n + 1, n[None]))

        def Visited(number: int) -> int:
            """The case that the `number`th training patch comes from."""
            pool = number // (p.pool_size * p.patches_per_visit)
            epoch, index = divmod(pool * p.pool_size + number % p.pool_size, count)
            return int(np.random.default_rng([self._seed, 1, epoch]).permutation(count)[index])

        def Indices(first: int) -> np.ndarray:
            return np.array(list(map(Visited, range(first, first + p.batch_size))), np.int64)

        def Batch(first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            indices = tf.numpy_function(Indices, [first], tf.int64, stateful=False)
            return first + p.batch_size, tf.ensure_shape(indices, [p.batch_size])

        return tf.data.Dataset.counter(position, p.batch_size).map(Batch)

    def Spec(self) -> Mapping[str, tf.TensorSpec]:
        p = self.params
        return {
            "image": tf.TensorSpec([*(n + 2 * p.margin for n in p.patch_shape), p.num_channels]),
            "classes": tf.TensorSpec(p.patch_shape, tf.int32),
            "case": tf.TensorSpec([], tf.string),
        }

    def Load(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        p, case = self.params, Case.FromFiles(example.name, example.files)
        volume = self._Read(case) if once else self._Held(case)
        random = np.random.default_rng([0 if once else self._seed, 0, number])
        augment = None if once else p.augment
        image, classes = volume.Patch(p.patch_shape, p.margin, p.foreground_share, augment, random)
        return {"image": image, "classes": classes, "case": json.dumps([case.name, example.files])}

    def _Held(self, case: Case) -> patches.Volume:
        """A training case, from memory if it was used lately."""
        p, held = self.params, self._volumes
        with self._lock:  # After a Seek, the earlier stream may still be cutting a batch.
            held[case] = held.pop(case) if case in held else self._Read(case)
            total = sum(volume.nbytes for volume in held.values())
            while len(held) > p.pool_size and total > p.cache_megabytes << 20:
                total -= held.pop(next(iter(held))).nbytes
            return held[case]

    def _Read(self, case: Case) -> patches.Volume:
        p, scan = self.params, self.AsUsed(case).Read()
        frame = geometry.Frame(scan.grid, p.spacing)
        classes = preparation.Classes(scan, p.label_values)
        if scan.mask is not None:
            classes[~scan.mask] = preparation.IGNORED
        image = preparation.Image(scan, frame, p.intensity_window)
        return patches.Volume(image, np.ascontiguousarray(frame.Enter(classes)), frame.spacing)

    def _ContentInFormat1(self) -> Iterator[bytes]:
        return (bytes.fromhex(Facts(*example.facts).digest) for example in self.examples)
