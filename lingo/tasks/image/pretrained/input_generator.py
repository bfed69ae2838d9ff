"""Pictures as a published model takes them, or the cached outputs of its frozen layers."""

from __future__ import annotations

import functools
import os
from typing import Any

import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.data.catalogue import cache
from lingo.core.data.catalogue.frozen_features import FrozenFeatures
from lingo.core.params import Count, ParamsError, Positive, Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.image import resampling
from lingo.tasks.image.augmentation import Augmentation
from lingo.tasks.image.own_input import PictureInput

_NO_CHANGES = Augmentation.Params(shift=0.0, zoom=0.0, degrees=0.0, brightness=0.0)
_DECODING_THREADS = 4  # Each may hold a large photograph.


class PretrainedPictures(PictureInput):
    """A `PictureInput` that scales and normalises as transformers' image processors do.

    A batch's `data` always has three channels. After `UseFeatures`, a batch has `features` and the
    pictures' `paths` in place of `raw` and `data`.
    """

    class Params(PictureInput.Params):
        batch_size: Size = 16
        data_shape: tuple[Size, Size, Size] = (224, 224, 3)
        cache_megabytes: Count = 0  # Beside the encoder's work, decoding again costs little.
        augment: BaseLayer.Params | None = _NO_CHANGES
        resample: resampling.Filter = "bicubic"
        """The filter that pictures are scaled with."""
        shortest_side: Size | None = None
        """Scales a picture's shorter side to this, and crops its middle. None crops nothing."""
        mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
        """What is subtracted from red, green and blue, on a scale from 0 to 1."""
        std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
        """What they are then divided by."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if self.params.keep_proportions and self.params.shortest_side:
            raise ParamsError("set keep_proportions, which pads, or shortest_side, which crops.")
        self._features: cache.Rows | None = None

    @classmethod
    def Augments(cls, p: Params) -> bool:
        """Whether training changes the pictures, so that their features differ at each step."""
        return p.augment is not None and p.augment != _NO_CHANGES

    def _Preprocess(self, raw: tf.Tensor) -> tf.Tensor:
        p = self.params
        return (self._InRange(raw) / 255 - p.mean) / p.std

    def UseFeatures(self, frozen: FrozenFeatures) -> None:
        """Makes later streams give cached features in place of pictures, unless too large."""
        p = self.params

        def Pictures(start: int) -> tf.data.Dataset:
            indices = tf.data.Dataset.range(start, len(self.examples))
            decoded = indices.map(self._Decoder(), num_parallel_calls=_DECODING_THREADS)
            return decoded.map(lambda raw: self._Preprocess(tf.cast(raw, tf.float32)))

        key = [repr(self._options), p.data_shape, p.dim_level, p.mean, p.std]
        try:
            self._features = frozen.Of(self.examples, key, Pictures)
        except tf.errors.OpError:
            self.pixels  # noqa: B018  Reading it names each picture that does not decode.
            raise

    @functools.cached_property
    def _columns(self) -> NestedMap:
        """The fields of a batch besides `features`, for the whole set."""
        labels, names, paths = [], [], []
        for example in self.examples:
            labels.append(self.class_numbers[example.label])
            names.append(example.name.encode("utf-8", "backslashreplace"))
            paths.append(os.fsencode(example.files[0]))
        columns = {"label": labels, "sample_ids": names, "paths": paths}
        return NestedMap({name: tf.constant(values) for name, values in columns.items()})

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        if not (rows := self._features):
            return super().Stream(position, once)
        columns = self._columns

        @tf.autograph.experimental.do_not_convert
        def Batch(end: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, Any]:
            batch = columns.Transform(lambda column: tf.gather(column, indices))
            features = tf.numpy_function(rows.Read, [indices], tf.float32, stateful=False)
            batch.features = tf.ensure_shape(features, [indices.shape[0], *rows.shape[1:]])
            return end, batch

        return self.Order(position, once).map(Batch).prefetch(2)

    def _PreprocessInputBatch(self, batch: NestedMap) -> NestedMap:
        return batch if "features" in batch else super()._PreprocessInputBatch(batch)
