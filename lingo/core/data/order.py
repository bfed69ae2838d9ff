"""The order in which the examples of an indexed data set are read."""

from __future__ import annotations

import numpy as np
import tensorflow as tf


def LingvoOrder(count: int, seed: int) -> np.ndarray:
    """The shuffle that Lingvo makes from `p.random_seed`, on which its golden values rest.

    >>> LingvoOrder(10000, 73234288)[:4].tolist()
    [4115, 6231, 5140, 6024]
    """
    draws = np.random.RandomState(seed % 2**32).randint(0, 2**32, count, dtype=np.uint32)
    order = list(range(count))
    for i, draw in zip(range(count - 1, 0, -1), draws.tolist(), strict=False):
        order[i], order[draw % i] = order[draw % i], order[i]
    return np.array(order[::-1], np.int64)


def ShuffledIndices(
    count: int, seed: int, position: int, *, repeat: bool, first_epoch: np.ndarray | None = None
) -> tf.data.Dataset:
    """Indices below `count`, shuffled anew for each epoch, from the `position`th on.

    An epoch's order is a function of the seed and its number, so any position is as near as 0.
    """

    def Epoch(number: tf.Tensor) -> tf.data.Dataset:
        key = tf.stack([tf.constant(seed, tf.int64), number])
        noise = tf.random.stateless_uniform([count], key, dtype=tf.float64, alg="philox")
        order = tf.cast(tf.argsort(noise, stable=True), tf.int64)
        if first_epoch is not None:
            order = tf.where(tf.equal(number, 0), first_epoch, order)
        return tf.data.Dataset.from_tensor_slices(order[tf.maximum(position - number * count, 0) :])

    epochs = tf.data.Dataset.range(position // count, 2**62 // count if repeat else 1)
    return epochs.flat_map(Epoch)
