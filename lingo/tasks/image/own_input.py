"""Input from a user's own labelled pictures."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from lingo.core import progress_bar
from lingo.core.base.layer import BaseLayer
from lingo.core.data import inline
from lingo.core.data.catalogue import ClassInput, Example, Inspection, Listing, Origin
from lingo.core.data.catalogue.indexed_input import FileDigest
from lingo.core.data.readers import Problems
from lingo.core.params import Count, NonNegative, ParamsError, Positive, Size, UnusedParams, origins
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime import tf_errors
from lingo.errors import DataError
from lingo.tasks.image import copies, decoding, depth, layouts, pictures
from lingo.tasks.image.augmentation import Augmentation
from lingo.tasks.image.cues import Cues

__all__ = ["PictureInput"]

_FEWER_PIXELS, _OTHER_LIGHT = 16, 1.5  # How many times beyond the training range a picture may be.
_LEVEL_SLACK = 4.0  # Of 255. Near black, a ratio of levels says little.


class PictureInput(ClassInput):
    """One set of the pictures in folders named for their classes, or listed in tables.

    A batch has `raw` (0 to 255) and `data` (-1 to 1) `[batch, *data_shape]`, and `label` and
    `sample_ids`, the pictures' names, `[batch]`.
    """

    class Params(ClassInput.Params):
        batch_size: Size = 64
        data_shape: tuple[Size, Size, Size] = (32, 32, 3)
        """The height and width to which pictures are scaled, and 1 (grey) or 3 channels."""
        keep_proportions: bool = False
        """Scales a picture to fit within that shape and pads it, in place of stretching it."""
        canvas: Size | None = None
        """Pads each picture to a square of this side before scaling it, so that its size shows."""
        dim_level: NonNegative = 0.0
        """A picture whose mean level, of 255, is below this is brightened to it, or as far as its
        brightest value allows."""
        value_range: tuple[float, float] | None = None
        """The values that are black and white in deep pictures: those of over 8 bits, or floats."""
        least_contrast: NonNegative = 0.0
        """The contrast of the faintest deep training picture, on a scale of 255. A picture with far
        less does not fit `value_range`, and is taken to have another bit depth."""
        aspect_ratios: tuple[Positive, Positive] | None = None
        """The least and most width over height in training. Serving refuses what is far beyond."""
        needs_colour: bool = False
        """Serving refuses grey pictures, since training had none."""
        flat_below: NonNegative = 0.0
        """Serving refuses a picture whose values vary by less than this, of 255, as blank."""
        least_pixels: Count = 0
        """Serving refuses a picture that has fewer pixels."""
        mean_levels: tuple[NonNegative, NonNegative] | None = None
        """Serving refuses a picture whose mean grey level, of 255, lies outside this range."""
        reading_version: Literal[1, 2] = 2
        """1 is for older runs. It keeps the top 8 bits of a deep picture, lays a GIF on black and
        all else on white, leaves WebP unturned and a deep TIFF uninverted, takes the first of a
        TIFF's pages and of an animation, applies no colour profile, and reads no columns of ids
        and no `is_valid`."""
        adapt_to_labels: bool = True
        """Lets the model choose a larger shape, padding and less augmentation, where the classes
        differ in what those would lose."""
        cache_megabytes: Count = 512
        """Decoded pictures stay in memory if all the sets together fit in this."""
        augment: BaseLayer.Params | None = Augmentation.Params()
        """Changes `raw` in training."""

        _IN_OLDER_RUNS = {
            "keep_proportions": False,
            "canvas": None,
            "dim_level": 0.0,
            "value_range": None,
            "least_contrast": 0.0,
            "aspect_ratios": None,
            "needs_colour": False,
            "flat_below": 0.0,
            "least_pixels": 0,
            "mean_levels": None,
            "reading_version": 1,
            "adapt_to_labels": False,
        }

        def _UnusedParams(self) -> UnusedParams:
            if self.least_contrast and not self.value_range:
                yield ["least_contrast"], "it is only for deep pictures. Set input.value_range."

    NOUN = "pictures"
    LISTING_PARAMS = ("reading_version",)

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.data_shape[2] not in (1, 3):
            raise ParamsError(f"data_shape is {p.data_shape}, but pictures have 1 or 3 channels.")
        if p.value_range and p.value_range[0] >= p.value_range[1]:
            raise ParamsError(f"value_range is {p.value_range}, but black must be below white.")
        names = (field.name for field in dataclasses.fields(decoding.Options))
        self._options = decoding.Options(**{name: p.Get(name) for name in names if name in p})
        if p.augment:
            self.CreateChild("augment", p.augment)

    @classmethod
    def Layout(cls, p: Any) -> str:
        return "pictures as train/<class>/<picture>, or train.csv with the columns path and label"

    @classmethod
    def List(cls, listing: Listing) -> Iterator[tuple[Origin, Example]]:
        return layouts.List(listing)

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        facts, pixels = pictures.Inspect(example.path, params.reading_version)
        # Decoders differ in their last bit, so a run knows a picture by its file's bytes.
        return Inspection(pixels, facts, FileDigest(example.files[0]))

    @classmethod
    def FindCopies(cls, examples: Iterable[Example]) -> Iterable[tuple[int, int]]:
        return copies.Find(list(examples))

    @functools.cached_property
    def _listed(self) -> list[Example]:
        return list(self.examples)

    def Describe(self) -> str:
        p = self.params
        counts = collections.Counter(example.label for example in self.examples)
        classes = [f"{name}: {counts[name]:,}" for name in p.class_names if name in counts]
        more = f" and {len(classes) - 10:,} more" if len(classes) > 10 else ""
        sizes = sorted({tuple(example.facts[:2]) for example in self.examples}, key=math.prod)
        extremes = dict.fromkeys(f"{width}x{height}" for height, width in (sizes[0], sizes[-1]))
        height, width, channels = p.data_shape
        values = " from the values {:g} to {:g}".format(*p.value_range) if p.value_range else ""
        return (
            f"{' to '.join(extremes)}, read as {width}x{height} "
            f"{'grey' if channels == 1 else 'colour'}{values}, in {len(counts):,} classes "
            f"({', '.join(classes[:10])}{more})"
        )

    def DecodePicture(self, encoded: tf.Tensor) -> tf.Tensor:
        """A picture file's bytes as one example's `raw`, for serving."""
        return decoding.Decode(encoded, self.params.data_shape, self._options)

    @property
    def _dtype(self) -> tf.DType:
        return tf.float32 if self.params.value_range else tf.uint8

    def _Decoder(self) -> Any:
        """Returns a function that takes an example's index and decodes its picture."""
        paths = tf.constant([os.fsencode(x.files[0]) for x in self.examples], tf.string)
        is_native = tf.constant([pictures.FactsOf(x).is_native for x in self.examples])
        # A labelled picture is scored even if it is unlike the others, since a mistake then shows.
        options = self._options.WithoutLimits()

        def Convert(path: bytes) -> bytes:
            return pictures.Read(Path(os.fsdecode(path)), options.reading_version)

        @tf.autograph.experimental.do_not_convert
        def Decode(index: tf.Tensor) -> tf.Tensor:
            path = tf.gather(paths, index)
            encoded = tf.cond(
                tf.gather(is_native, index),
                lambda: tf.io.read_file(path),
                lambda: tf.reshape(tf.numpy_function(Convert, [path], tf.string), []),
            )
            return decoding.Decode(encoded, self.params.data_shape, options)

        return Decode

    @property
    def _fits_in_memory(self) -> bool:
        p = self.params
        total = len(self.catalogue.inventory) * math.prod(p.data_shape) * self._dtype.size
        return bool(total <= p.cache_megabytes << 20)

    @functools.cached_property
    def pixels(self) -> tf.Tensor | None:
        """Every picture, if they fit in memory. The first call decodes each as training will."""
        p, examples = self.params, self._listed
        fits = self._fits_in_memory

        def DecodeAll() -> Iterator[dict[str, np.ndarray]]:
            indices = tf.data.Dataset.range(len(examples))
            decode = self._Decoder()
            decoded = indices.map(lambda i: (i, decode(i)), num_parallel_calls=tf.data.AUTOTUNE)
            decoded = inline.WithoutAutotuning(decoded.ignore_errors().batch(100))
            batches = decoded.as_numpy_iterator()
            is_sound, problems = np.zeros(len(examples), bool), Problems()
            for ids, batch in progress_bar.Track(batches, "Decoding pictures", len(examples), 100):
                is_sound[ids] = True
                yield {"pixels": batch} if fits else {}
            decode = tf.function(decode, autograph=False)
            for index in np.flatnonzero(~is_sound).tolist():
                example = examples[index]
                problems.Add(example.Fault(f"{example.path}: {_FaultOf(decode, index)}"))
            problems.Raise()

        with tf.init_scope(), tf.device("CPU"):
            key = [list(p.data_shape), repr(self._options), fits, tf.__version__]
            dtypes = {"pixels": self._dtype.as_numpy_dtype}
            flat = self.examples.Prepared(key, dtypes, DecodeAll)["pixels"]
            return tf.constant(flat.reshape([-1, *p.data_shape])) if fits else None

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        examples, pixels = self._listed, self.pixels if self._fits_in_memory else None
        labels = tf.constant([self.class_numbers[x.label] for x in examples])
        names = tf.constant([x.name.encode("utf-8", "backslashreplace") for x in examples])
        decode = self._Decoder() if pixels is None else None

        def Batch(end: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
            if decode:
                raw = tf.map_fn(decode, ids, fn_output_signature=self._dtype)
            else:
                raw = tf.gather(pixels, ids)
            batch = NestedMap(
                raw=raw, label=tf.gather(labels, ids), sample_ids=tf.gather(names, ids)
            )
            return end, batch

        threads = tf.data.AUTOTUNE if decode else None
        return self.Order(position, once).map(Batch, num_parallel_calls=threads).prefetch(2)

    def _PreprocessInputBatch(self, batch: NestedMap) -> NestedMap:
        batch.raw = tf.cast(batch.raw, tf.float32)
        changed = self.augment.FPropDefaultTheta(batch.raw) if self.params.augment else batch.raw
        batch.data = self._Preprocess(changed)
        return batch

    def _Preprocess(self, raw: tf.Tensor) -> tf.Tensor:
        """Makes a batch's `data` from its float32 `raw`."""
        return self._InRange(raw) / 127.5 - 1

    def _InRange(self, raw: tf.Tensor) -> tf.Tensor:
        """Brightens the pictures that are dim, and compresses the outliers of deep ones."""
        p = self.params
        if p.dim_level:
            mean, peak = (
                tf.maximum(reduce(raw, [-3, -2, -1], keepdims=True), 1)
                for reduce in (tf.reduce_mean, tf.reduce_max)
            )
            raw *= tf.maximum(tf.minimum(p.dim_level / mean, 255 / peak), 1)
        return depth.CompressOutliers(raw) if p.value_range else raw

    _SAMPLED_EVENLY_IN_FORMAT_1 = True

    def _ContentInFormat1(self) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for example in self.catalogue.Set(self.params.split).Tracked("Matching pictures"):
            digest.update(tf.fingerprint([pictures.BytesInFormat1(example.path)]).numpy().tobytes())
        yield digest.digest()
        yield ascii([self.params.class_names, [x.label for x in self.examples]]).encode()


def _FaultOf(decode: Callable[[tf.Tensor], tf.Tensor], index: int) -> str:
    """Returns the reason why the picture at `index` does not decode."""
    reason = None
    try:
        decode(tf.constant(index))
    except tf.errors.OpError as error:
        reason = tf_errors.BadInputMessage(error)
    return reason or "it is damaged or cut short."


def ProposeDepth(p: PictureInput.Params) -> Iterator[tuple[str, Any]]:
    """The values of black and white, if any picture is deep."""
    if deep := [x.levels for x in _TrainingFacts(p) if x.levels]:
        value_range, least_contrast = depth.RangeOf(deep)
        yield "input.value_range", value_range
        if p.value_range == value_range:
            yield "input.least_contrast", least_contrast


def RefuseLostSize(p: PictureInput.Params, cues: Cues) -> None:
    """Asks for `canvas` if scaling would lose all that is seen to tell two classes apart.

    No measurement can say whether a picture's size belongs to its subject or only to its source.
    """
    if p.canvas or origins.Assignment(p, "canvas") or p.reading_version == 1:
        return
    if pair := cues.ClassesToldOnlyBySize():
        sides = [max(x.height, x.width) for x in _TrainingFacts(p)]
        side = np.percentile(sides, 95, method="higher")  # A few may be far larger.
        raise DataError(
            f"The pictures of {pair[0]!r} are larger than those of {pair[1]!r}, and scaling them "
            "to one size would hide that. If a picture's size tells its class, as in crops from "
            f"one microscope, set input.canvas={side}. If it only tells where the picture came "
            "from, set input.canvas=None."
        )


def ProposeLimits(p: PictureInput.Params) -> Iterator[tuple[str, Any]]:
    """Proposes the limits beyond which serving refuses a picture. `data_shape` must be set."""
    height, width, channels = p.data_shape
    ratios = [width / height, *(x.aspect_ratio for x in _TrainingFacts(p))]
    yield "input.aspect_ratios", (float(f"{min(ratios):.3g}"), float(f"{max(ratios):.3g}"))
    yield "input.needs_colour", channels == 3 and all(x.has_colour for x in _TrainingFacts(p))
    black, white = p.value_range or (0, 255)
    spreads = (
        x.spread * 255 / (white - black) if x.levels else x.spread for x in _TrainingFacts(p)
    )
    yield "input.flat_below", pictures.FlatBelow(spreads)
    fewest = min(height * width, *(x.height * x.width for x in _TrainingFacts(p)))
    yield "input.least_pixels", fewest // _FEWER_PIXELS


def ProposeMeanLevels(p: PictureInput.Params) -> Iterator[tuple[str, Any]]:
    """Proposes the range of brightness to serve, for a network that has seen no other pictures."""
    if p.value_range:  # A deep picture's thumbnail is not on the scale of the others.
        return
    levels = []
    for facts in _TrainingFacts(p):
        greys = facts.greys
        levels.append(float(greys.mean()))
        if greys.min() >= pictures.NEARLY_WHITE:  # It may be transparent, and laid on black.
            levels.append(0.0)
    darkest = max(min(levels) / _OTHER_LIGHT - _LEVEL_SLACK, 0.0)
    brightest = min(max(levels) * _OTHER_LIGHT + _LEVEL_SLACK, 256.0)
    yield "input.mean_levels", (round(darkest, 1), round(brightest, 1))


def _TrainingFacts(p: PictureInput.Params) -> Iterator[pictures.Facts]:
    """Returns the facts of the training pictures, and of a dev set held out from them."""
    catalogue = PictureInput.Catalogue(p)
    drawn = catalogue.Set("dev") if catalogue.IsDrawn("dev") and "dev" in catalogue.splits else ()
    return map(pictures.FactsOf, itertools.chain(catalogue.Set(p.split), drawn))
