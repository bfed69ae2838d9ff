"""Input from a user's own labelled pictures."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core import progress_bar
from lingo.core.base.layer import BaseLayer
from lingo.core.data.catalogue import CatalogueInput, Example, Inspection, Listing, Origin
from lingo.core.data.catalogue.class_folders import ClassName
from lingo.core.data.catalogue.indexed_input import FileDigest
from lingo.core.data.readers import Column, Problems, marks
from lingo.core.params import Count, ParamsError, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError, Suggest
from lingo.tasks.image import decoding, pictures
from lingo.tasks.image.augmentation import Augmentation

__all__ = ["PictureInput"]

_PATH_NAMES = ("file", "filename", "filepath", "image", "image_path", "image_file", "image_name")
_COLUMNS = (
    Column("path", (*_PATH_NAMES, "img")),
    Column("label", ("class", "class_name", "category", "labels", "target")),
)


class PictureInput(CatalogueInput):
    """One set of the pictures in folders named for their classes, or listed in tables.

    A batch has `raw` (0 to 255) and `data` (-1 to 1) `[batch, *data_shape]`, and `label` and
    `sample_ids`, the pictures' names, `[batch]`.
    """

    class Params(CatalogueInput.Params):
        batch_size: Size = 64
        class_names: list[str] = []
        """The label of each of the softmax's outputs."""
        data_shape: tuple[Size, Size, Size] = (32, 32, 3)
        """The height and width to which pictures are stretched, and 1 (grey) or 3 channels."""
        cache_megabytes: Count = 512
        """Decoded pictures stay in memory if all the sets together fit in this."""
        augment: BaseLayer.Params | None = Augmentation.Params()
        """Changes `raw` in training."""

    NOUN = "pictures"
    HAS_CLASSES = True

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.data_shape[2] not in (1, 3):
            raise ParamsError(f"data_shape is {p.data_shape}, but pictures have 1 or 3 channels.")
        if p.augment:
            self.CreateChild("augment", p.augment)

    @classmethod
    def Layout(cls, p: Any) -> str:
        return "pictures as train/<class>/<picture>, or train.csv with the columns path and label"

    @classmethod
    def List(cls, listing: Listing) -> Iterator[tuple[Origin, Example]]:
        if not {None, "train"} & set(listing.Tables(_COLUMNS, lists=pictures.IsPicture).values()):
            for origin, path, label in listing.ClassFolders(pictures.IsPicture):
                yield origin, Example(listing.Name(path), (str(path),), label=label)
        first_rows: dict[str, tuple[str, str]] = {}
        for origin, row in listing.Rows(_COLUMNS, lists=pictures.IsPicture):
            with listing.CollectingFaults():
                path, label = row.File("path"), ClassName(row.cells["label"])
                name = Path(os.path.normpath(listing.Name(path))).as_posix()
                first_label, first_row = first_rows.setdefault(name, (label, row.where))
                if label != first_label:  # A picture may be listed twice, to weigh more.
                    raise DataError(
                        f"{row.where}: {name} is labelled {label!r}, but {first_label!r} at "
                        f"{first_row}. A picture has one class."
                    )
                yield origin, Example(name, (str(path),), label=label)
        # Beside a training table, a held-out set may be a folder for each class.
        classes = {label for label, _ in first_rows.values()}
        for path in listing.Unused() if classes and not listing.is_format_1 else ():
            name, label = listing.Name(path), ClassName(path.parent.name)
            if label in classes and listing.IsHeldOut(path.parent) and pictures.IsPicture(path):
                split = marks.Of(name.split("/")[:-2], path)
                assert split
                yield Origin(split, str(path.parents[1])), Example(name, (str(path),), label=label)

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        header, pixels = pictures.Inspect(example.path)
        # Decoders differ in their last bit, so a run knows a picture by its file's bytes.
        return Inspection(pixels, dataclasses.astuple(header), FileDigest(example.files[0]))

    @functools.cached_property
    def _class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.params.class_names)}

    def Check(self, example: Example) -> None:
        if example.label not in self._class_numbers:
            raise DataError(
                f"{example.path}: its class {example.label!r} is not among input.class_names, the "
                f"classes that there are pictures to train on."
                f"{Suggest(example.label, self._class_numbers)}"
            )

    @functools.cached_property
    def _listed(self) -> list[Example]:
        return list(self.examples)

    def Describe(self) -> str:
        p = self.params
        counts = collections.Counter(example.label for example in self._listed)
        classes = [f"{name}: {counts[name]:,}" for name in p.class_names if name in counts]
        more = f" and {len(classes) - 10:,} more" if len(classes) > 10 else ""
        sizes = sorted({tuple(example.facts[:2]) for example in self._listed}, key=math.prod)
        extremes = dict.fromkeys(f"{width}x{height}" for height, width in (sizes[0], sizes[-1]))
        height, width, channels = p.data_shape
        return (
            f"{' to '.join(extremes)}, read as {width}x{height} "
            f"{'grey' if channels == 1 else 'colour'}, in {len(counts):,} classes "
            f"({', '.join(classes[:10])}{more})"
        )

    @functools.cached_property
    def pixels(self) -> tf.Tensor | None:
        """Every picture, if they fit in memory. The first call decodes each as training will."""
        p, examples = self.params, self._listed
        total = len(self.catalogue.inventory) * math.prod(p.data_shape)
        fits = total <= p.cache_megabytes << 20

        def DecodeAll() -> Iterator[dict[str, np.ndarray]]:
            indices = tf.data.Dataset.range(len(examples))
            decode = _Decoder(examples, p.data_shape)
            decoded = indices.map(lambda i: (i, decode(i)), num_parallel_calls=tf.data.AUTOTUNE)
            batches = decoded.ignore_errors().batch(100).as_numpy_iterator()
            is_sound, problems = np.zeros(len(examples), bool), Problems()
            for ids, batch in progress_bar.Track(batches, "Decoding pictures", len(examples), 100):
                is_sound[ids] = True
                yield {"pixels": batch} if fits else {}
            for example in self.examples.Take(np.flatnonzero(~is_sound)):
                problems.Add(example.Fault(f"{example.path}: it is damaged or cut short."))
            problems.Raise()

        with tf.init_scope(), tf.device("CPU"):
            key = [list(p.data_shape), fits, tf.__version__]
            flat = self.examples.Prepared(key, {"pixels": np.uint8}, DecodeAll)["pixels"]
            return tf.constant(flat.reshape([-1, *p.data_shape])) if fits else None

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        examples, pixels = self._listed, self.pixels
        labels = tf.constant([self._class_numbers[x.label] for x in examples])
        names = tf.constant([x.name.encode("utf-8", "backslashreplace") for x in examples])
        decode = _Decoder(examples, self.params.data_shape) if pixels is None else None

        def Batch(end: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
            if decode:
                raw = tf.map_fn(decode, ids, fn_output_signature=tf.uint8)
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
        return raw / 127.5 - 1

    _SAMPLED_EVENLY_IN_FORMAT_1 = True

    def _ContentInFormat1(self) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for example in self.catalogue.Set(self.params.split).Tracked("Matching pictures"):
            digest.update(tf.fingerprint([pictures.Read(example.path)]).numpy().tobytes())
        yield digest.digest()
        yield ascii([self.params.class_names, [x.label for x in self.examples]]).encode()


def _Decoder(examples: Sequence[Example], shape: Sequence[int]) -> Callable[[tf.Tensor], tf.Tensor]:
    """A function of an example's index, which gives its uint8 pixels."""
    paths = tf.constant([os.fsencode(example.files[0]) for example in examples], tf.string)
    is_native = tf.constant([pictures.Header(*example.facts).is_native for example in examples])

    def Convert(path: bytes) -> bytes:
        return pictures.Read(Path(os.fsdecode(path)))

    def Decode(index: tf.Tensor) -> tf.Tensor:
        path = tf.gather(paths, index)
        encoded = tf.cond(
            tf.gather(is_native, index),
            lambda: tf.io.read_file(path),
            lambda: tf.reshape(tf.numpy_function(Convert, [path], tf.string), []),
        )
        return decoding.Decode(encoded, shape)

    return Decode
