"""Input for a labelled data set that fits in memory."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from lingo.core.data import arrays, order
from lingo.core.data.generators.base import BaseInputGenerator
from lingo.core.params import Count, ParamsError, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError


class BaseTinyDatasetInput(BaseInputGenerator):
    """Shuffled batches from two arrays, which `_Load` reads from a checkpoint unless overridden.

    A batch has `raw` and `data` `[batch, *data_shape]` (before and after `_Preprocess`), and
    `label`, `weight`, `is_example` and `sample_ids` `[batch]`. A last batch that is short is filled
    with zeros, so `weight` is 0 and `is_example` false in those rows. The position counts examples,
    so a run can resume with another batch size.

    These are Lingvo's conventions for labelled images. `BaseArrayInput` takes any arrays.
    """

    class Params(BaseInputGenerator.Params):
        batch_size: Size = 0
        ckpt: str | None = None
        """The prefix of a TensorFlow checkpoint that holds the arrays."""
        data: str = "x_train"
        """The name of the array of examples."""
        data_dtype: tf.DType = tf.uint8
        """The dtype of the examples."""
        data_shape: tuple[Count, ...] = (0, 0, 0)
        """The shape of one example. A 0 stands for any size."""
        label: str = "y_train"
        """The name of the array of labels."""
        label_dtype: tf.DType = tf.uint8
        """A dtype that holds every label."""
        repeat: bool = True
        """Goes on for ever, shuffling anew for each epoch."""

    CHOOSING_PARAMS = (*BaseInputGenerator.CHOOSING_PARAMS, "data", "label")

    def _Load(self) -> tuple[np.ndarray, np.ndarray]:
        """The examples and their labels."""
        p = self.params
        if not p.ckpt:
            raise ParamsError(f"{self.path}: ckpt is not set. Set it to the data's checkpoint.")
        examples, labels = arrays.ReadCheckpoint(Path(p.ckpt), [p.data, p.label])
        return examples, labels

    def _Source(self) -> str:
        """Where `_Load` reads, for messages."""
        return self.params.ckpt or "memory"

    def _Preprocess(self, raw: tf.Tensor) -> tf.Tensor:
        """Makes a batch's `data` from its float32 `raw`."""
        return raw

    @functools.cached_property
    def _loaded(self) -> tuple[np.ndarray, np.ndarray]:
        """The examples and their labels, checked against the shape and dtypes in the params."""
        p = self.params
        examples, labels = map(np.asarray, self._Load())
        where = f"{p.data} in {self._Source()}"
        if labels.ndim != 1 or len(labels) != len(examples) or not len(labels):
            raise DataError(
                f"{where} has shape {examples.shape} and {p.label} has {labels.shape}. There must "
                "be one label for each example, and at least one."
            )
        if not tf.TensorShape([n or None for n in p.data_shape]).is_compatible_with(
            examples.shape[1:]
        ):
            raise DataError(
                f"The examples of {where} have shape {examples.shape[1:]}, but input.data_shape is "
                f"{p.data_shape}."
            )
        if examples.dtype != p.data_dtype.as_numpy_dtype:
            raise DataError(
                f"{where} is {examples.dtype}, not input.data_dtype={p.data_dtype.name}. Set that, "
                "or derive from BaseArrayInput, which takes any arrays."
            )
        if (labels != labels.astype(p.label_dtype.as_numpy_dtype)).any():
            raise DataError(
                f"{p.label} in {self._Source()} has labels from {labels.min()} to {labels.max()}, "
                f"which input.label_dtype={p.label_dtype.name} cannot hold."
            )
        return examples, labels

    @property
    def examples(self) -> np.ndarray:
        """`[count, *data_shape]`. The first use reads the data."""
        return self._loaded[0][: self.params.num_samples or None]

    @property
    def labels(self) -> np.ndarray:
        """The label of each example, `[count]`."""
        return self._loaded[1][: self.params.num_samples or None]

    def Fingerprint(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.examples).data)
        digest.update(self.labels.astype("<f8").tobytes())
        return f"{len(self.labels):,} examples, sha256 {digest.hexdigest()[:16]}"

    def Summary(self) -> str:
        used, total = len(self.labels), len(self._loaded[1])
        part = f"the first {used:,} (input.num_samples) of " if used < total else ""
        return f"{part}{total:,} examples from {self._Source()}"

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        p, count = self.params, len(self.labels)
        first_epoch = None if p.random_seed is None else order.LingvoOrder(count, p.random_seed)
        indices = order.ShuffledIndices(
            count, self._seed, position, repeat=p.repeat and not once, first_epoch=first_epoch
        )
        examples, labels = tf.constant(self.examples), tf.constant(self.labels)

        def Batch(number: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
            batch = NestedMap(
                raw=tf.cast(tf.gather(examples, ids), tf.float32),
                label=tf.cast(tf.gather(labels, ids), tf.float32),
                weight=tf.ones_like(ids, tf.float32),
                is_example=tf.ones_like(ids, tf.bool),
                sample_ids=ids,
            ).Transform(self._FillUp)
            batch.data = self._Preprocess(batch.raw)
            return position + number * p.batch_size + tf.size(ids, tf.int64), batch

        return indices.batch(p.batch_size).enumerate().map(Batch).prefetch(2)

    def _FillUp(self, rows: tf.Tensor) -> tf.Tensor:
        """Pads a short batch with rows of zeros."""
        size = self.params.batch_size
        filler = [[0, size - tf.shape(rows)[0]]] + [[0, 0]] * (rows.shape.rank - 1)
        return tf.ensure_shape(tf.pad(rows, filler), [size, *rows.shape[1:]])
