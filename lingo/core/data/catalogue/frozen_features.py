"""Computes the outputs of a network's frozen layers once for each example, and caches them."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from lingo.core import progress_bar
from lingo.core.base import precision
from lingo.core.base.layer import BaseLayer
from lingo.core.data import inline
from lingo.core.data.catalogue import cache
from lingo.core.data.catalogue.examples import Examples
from lingo.core.devices import cluster_factory

BATCH_SIZE = 4
"""Every run uses this size, because a batch's size may change the last bits of a sum."""
MAX_BYTES = cache.MAX_BYTES // 4
"""A set with larger features than this does not get them stored."""


class FrozenFeatures:
    """Runs some frozen layers over sets of examples, so that training need not at every step.

    The features are the same to the last bit whether they are computed now, were found in the
    cache, or were begun by a process that was killed.

    Args:
        layers: The layers that `compute` runs. Their params and weights are part of the cache key.
        compute: Takes a batch of inputs, and gives features `[batch, ...]` of a fixed shape.
        spec: The shape and dtype of one example's input.
    """

    def __init__(
        self,
        layers: Sequence[BaseLayer],
        compute: Callable[[tf.Tensor], tf.Tensor],
        spec: tf.TensorSpec,
    ) -> None:
        self._layers = layers

        def Compute(inputs: tf.Tensor) -> tf.Tensor:
            with cluster_factory.SetEval(True):
                return tf.cast(compute(inputs), tf.float32)

        batch = tf.TensorSpec([BATCH_SIZE, *spec.shape], spec.dtype)
        self._compute = tf.function(Compute, autograph=False).get_concrete_function(batch)
        self._shape = tuple(self._compute.structured_outputs.shape[1:])

    def Of(
        self, examples: Examples, key: object, inputs: Callable[[int], tf.data.Dataset]
    ) -> cache.Rows | None:
        """Returns a row of features for each example, or None if they are too large to cache.

        They are computed with the layers' weights as they are now.

        Args:
            examples: The set.
            key: Plain values that say how an example becomes an input.
            inputs: Gives the input of each example in order, from the one at this index on.
        """
        if len(examples) * math.prod(self._shape) * tf.float32.size > MAX_BYTES:
            return None

        def Batches(start: int) -> Iterator[np.ndarray]:
            stream = inline.WithoutAutotuning(inputs(start).batch(BATCH_SIZE).prefetch(2))
            batches, left = stream.as_numpy_iterator(), len(examples) - start
            for batch in progress_bar.Track(batches, "Computing features", left, BATCH_SIZE):
                filled = np.resize(batch, [BATCH_SIZE, *batch.shape[1:]])
                yield self._compute(tf.constant(filled)).numpy()[: len(batch)]

        whole_key = ["features", examples.digest, key, self._Digest(), _KernelSettings()]
        return cache.Rows(whole_key, (len(examples), *self._shape), Batches)

    def _Digest(self) -> str:
        digest = hashlib.sha256()
        for layer in self._layers:
            digest.update(layer.params.ToText().encode())
            for weight in layer.Weights():
                value = tf.reshape(weight.variable, [1, -1])
                digest.update(tf.fingerprint(value).numpy().tobytes())
        return digest.hexdigest()


def _KernelSettings() -> list[object]:
    """Returns the settings that choose TensorFlow's kernels, and so affect the rounding."""
    return [tf.__version__, precision.IsCpu(), os.environ.get("TF_ENABLE_ONEDNN_OPTS")]
