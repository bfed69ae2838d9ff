"""Batches of patches from labelled NIfTI volumes."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import tensorflow as tf

from lingo.core import extras
from lingo.core.data import order
from lingo.core.data.catalogue import CatalogueInput, Example, HoldOut, Inspection, Listing, Origin
from lingo.core.params import Count, ParamsError, Positive, Probability, Range, Size, UnusedParams
from lingo.errors import DataError
from lingo.tasks.volume import cases, geometry, intensities, layouts, nifti, patches, preparation
from lingo.tasks.volume.cases import Case
from lingo.tasks.volume.facts import Facts
from lingo.tasks.volume.patches import Augmentation
from lingo.tasks.volume.ranges import TrainingRanges

__all__ = ["VolumeInput"]

_SIDE = re.compile(r"(?<![a-z])(left|right|l|r)(?![a-z])|(?<=[a-z])(?-i:Left|Right)", re.IGNORECASE)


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
        """If the data has no `test` set, every nth training case in order of name makes one, for
        this n."""
        use_dataset_json: bool = True
        """Takes label names, modalities and validation cases from the data's `dataset.json`."""
        num_channels: Size = 1
        """How many channels each case has."""
        label_values: list[int] = [0, 1]
        """The number that stands for each class in the files. The first is the background's."""
        label_names: dict[str, list[int]] = {}
        """The label values that each name stands for. Several make a region, scored as a whole."""
        ignore_label: int | None = None
        """The value of voxels that nobody labelled. They count in neither loss nor scores."""
        use_mask: bool = False
        """Each case has a region mask. Only what is inside is normalised, learnt and labelled."""
        spacing: tuple[Positive, Positive, Positive] = (1.0, 1.0, 1.0)
        """The millimetres between the voxels that the network sees, along upright (RAS) axes."""
        keep_thin_labels: bool = True
        """Neither the proposed spacing nor resampling to it erases a small or thin label."""
        trim_padding: bool = True
        """Cuts off a scan's outer slices that hold just one value. They are background."""
        trim_air_to: tuple[Positive, Positive, Positive] | None = None
        """Also cuts off outer slices of dark noise, if what is left spans these millimetres."""
        modalities: list[str] = []
        """Each channel's kind. `CT`, `SUV` and `noNorm` keep their absolute values."""
        quantitative: list[str] = []
        """Others among `modalities` that keep their absolute values, such as PET or ADC."""
        usual_levels: list[tuple[float, float]] = []
        """Each channel's median 1st and 95th percentile. CT that is 1024 above them loses that."""
        labelled_ranges: list[tuple[float, float]] = []
        """Each channel's intensities under the labels: absolute, or in standard deviations."""
        intensity_window: tuple[float, float] | None = None
        """Clips every channel to this range and maps it to -2 to 2, in place of the usual scale."""
        clip_outliers: bool = False
        """Standardises by all of a scan's voxels, clipped to their 0.1 and 99.9 percentiles."""
        seen: TrainingRanges | None = TrainingRanges()
        """The ranges of the training cases. A scan far outside them is refused, unless None."""
        patch_shape: tuple[Size, Size, Size] = (32, 32, 32)
        """The voxels that a patch has labels for."""
        margin: Count = 0
        """How many more voxels of image the network needs on each side of those."""
        foreground_share: Probability = 0.5
        """The share of patches that are laid around a foreground class, each equally often."""
        rare_class_share: Probability = 0.25
        """A class that is in a smaller share of the cases has them repeated, up to about this."""
        augment: Augmentation | None = Augmentation()
        """The random changes to training patches."""
        patches_per_visit: Size = 1
        """How many patches a case gives each time that its turn comes."""
        pool_size: Size = 4
        """How many cases take turns to give theirs. These are always in memory."""
        cache_megabytes: Count = 512
        """More of the training cases stay in memory while they fit in this. It changes no patch."""

        _IN_OLDER_RUNS = {
            "use_dataset_json": False,
            "keep_thin_labels": False,
            "trim_padding": False,
            "modalities": [],
            "quantitative": [],
            "usual_levels": [],
            "labelled_ranges": [],
            "clip_outliers": True,
            "seen": None,
            "rare_class_share": 0.0,
        }

        def _UnusedParams(self) -> UnusedParams:
            if self.intensity_window and self.clip_outliers:
                yield ["clip_outliers"], "input.intensity_window takes its place. Make that None."
            if self.trim_air_to and not self.trim_padding:
                yield ["trim_air_to"], "nothing is trimmed. Set input.trim_padding."

    NOUN = "cases"
    LISTING_PARAMS = ("test_every", "use_dataset_json")

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        has_repeats = len(set(p.label_values)) != len(p.label_values)
        if has_repeats or not 2 <= len(p.label_values) <= cases.MAX_CLASSES:
            raise ParamsError(
                f"label_values needs 2 to {cases.MAX_CLASSES} different numbers, but has "
                f"{len(p.label_values)}: {p.label_values[:12]}."
            )
        if p.intensity_window and p.intensity_window[0] >= p.intensity_window[1]:
            raise ParamsError(f"intensity_window is {p.intensity_window}, but must be (low, high).")
        self._CheckNames()
        self._CheckChannelParams()
        self._volumes: dict[Case, patches.Volume] = {}
        self._lock = threading.Lock()

    def _CheckNames(self) -> None:
        p = self.params
        if p.ignore_label in p.label_values:
            raise ParamsError(f"ignore_label, {p.ignore_label}, must not be among label_values.")
        for name, values in p.label_names.items():
            if not values or not set(values) <= set(p.label_values[1:]):
                raise ParamsError(
                    f"label_names: {name!r} stands for {values}, but the foreground's "
                    f"label_values are {p.label_values[1:]}."
                )
            if _SIDE.search(name) and p.augment and 0 in p.augment.flip_axes:
                raise ParamsError(
                    f"augment.flip_axes has 0, which mirrors left and right, but the label "
                    f"{name!r} is on one side. Leave 0 out."
                )

    def _CheckChannelParams(self) -> None:
        p = self.params
        for name in ("modalities", "usual_levels", "labelled_ranges"):
            if len(p.Get(name)) not in (0, p.num_channels):
                raise ParamsError(
                    f"{name} is {p.Get(name)}, but needs an entry for each of the "
                    f"{p.num_channels} channel(s)."
                )
        if not set(p.quantitative) <= set(p.modalities):
            raise ParamsError(
                f"quantitative is {p.quantitative}, but may only name modalities, which are "
                f"{p.modalities}."
            )
        is_absolute = any(intensities.IsAbsolute(name, p.quantitative) for name in p.modalities)
        if is_absolute and not (p.labelled_ranges or p.intensity_window):
            raise ParamsError(f"The modalities {p.modalities} need labelled_ranges.")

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
        # The trainer keeps the checkpoint that does best on dev, so a test set cannot stand in.
        return HoldOut(
            beside_test=True,
            classes_of=lambda cases: (Facts.FromJson(x.facts).label_values for x in cases),
            fewest_to_score=3,  # Dice on healthy cases alone cannot choose a checkpoint.
        )

    def Check(self, example: Example) -> None:
        extras.Import("scipy.ndimage", "Rotating and scoring volumes")  # Now, and not in mid-run.
        p, facts = self.params, Facts.FromJson(example.facts)
        case = self.AsUsed(Case.FromFiles(example.name, example.files))
        case.CheckChannels(facts.channels, p.num_channels)
        case.CheckLabels([x for x in facts.label_values if x != p.ignore_label], p.label_values)
        with case.Naming():
            geometry.ShapeAt(facts.shape, facts.statistics.spacing, p.spacing)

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
        p, facts = self.params, [Facts.FromJson(example.facts) for example in self.examples]
        shapes = sorted((case.shape for case in facts), key=math.prod)
        extremes = dict.fromkeys(map(nifti.Dimensions, (shapes[0], shapes[-1])))
        labels = sorted({value for case in facts for value in case.label_values})
        kinds = f" ({', '.join(p.modalities)})" if any(p.modalities) else ""
        names = f" ({', '.join(p.label_names)})" if p.label_names else ""
        return (
            f"of {' to '.join(extremes)} voxels, {p.num_channels} channel(s){kinds}, "
            f"labels {labels}{names}; "
            f"patches of {nifti.Dimensions(p.patch_shape)} at {nifti.Dimensions(p.spacing)} mm"
        )

    def Order(self, position: int, once: bool) -> tf.data.Dataset:
        p, count = self.params, len(self.examples)
        if once:
            return tf.data.Dataset.range(position, count).map(lambda n: (n + 1, n[None]))
        turns = self.TrainingPass()

        def Visited(number: int) -> int:
            """The case that the `number`th training patch comes from."""
            pool = number // (p.pool_size * p.patches_per_visit)
            epoch, index = divmod(pool * p.pool_size + number % p.pool_size, len(turns))
            return int(np.random.default_rng([self._seed, 1, epoch]).permutation(turns)[index])

        def Indices(first: int) -> np.ndarray:
            return np.array(list(map(Visited, range(first, first + p.batch_size))), np.int64)

        def Batch(first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            indices = tf.numpy_function(Indices, [first], tf.int64, stateful=False)
            return first + p.batch_size, tf.ensure_shape(indices, [p.batch_size])

        return tf.data.Dataset.counter(position, p.batch_size).map(Batch)

    def TrainingPass(self) -> np.ndarray:
        p = self.params
        foreground = set(p.label_values[1:])
        held = [foreground & set(Facts.FromJson(x.facts).label_values) for x in self.examples]
        return order.WithRareClassesRepeated(held, p.rare_class_share)

    @property
    def batches_per_epoch(self) -> int:
        p = self.params
        pools = math.ceil(len(self.TrainingPass()) / p.pool_size)
        return math.ceil(pools * p.pool_size * p.patches_per_visit / p.batch_size)

    def Spec(self) -> Mapping[str, tf.TensorSpec]:
        p = self.params
        return {
            "image": tf.TensorSpec([*(n + 2 * p.margin for n in p.patch_shape), p.num_channels]),
            "classes": tf.TensorSpec(p.patch_shape, tf.int32),
            "case": tf.TensorSpec([], tf.string),
        }

    def Load(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        p, case = self.params, Case.FromFiles(example.name, example.files)
        volume = self._Read(case) if once else self._ReadCached(case)
        random = np.random.default_rng([0 if once else self._seed, 0, number])
        augment = None if once else p.augment
        image, classes = volume.Patch(p.patch_shape, p.margin, p.foreground_share, augment, random)
        return {"image": image, "classes": classes, "case": json.dumps([case.name, example.files])}

    def _ReadCached(self, case: Case) -> patches.Volume:
        """Returns a prepared training case, through a cache of those used most recently."""
        p, cached = self.params, self._volumes
        with self._lock:  # After a Seek, the earlier stream may still be cutting a batch.
            cached[case] = cached.pop(case) if case in cached else self._Read(case)
            total = sum(volume.nbytes for volume in cached.values())
            while len(cached) > p.pool_size and total > p.cache_megabytes << 20:
                total -= cached.pop(next(iter(cached))).nbytes
            return cached[case]

    def _Read(self, case: Case) -> patches.Volume:
        p, scan = self.params, self.AsUsed(case).Read()
        image, frame = preparation.Image(scan, p)
        return patches.Volume(image, preparation.TrainingClasses(scan, frame, p), frame.spacing)

    def _ContentInFormat1(self) -> Iterator[bytes]:
        return (bytes.fromhex(Facts.FromJson(example.facts).digest) for example in self.examples)
