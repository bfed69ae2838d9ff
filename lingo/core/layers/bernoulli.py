"""Random masks and numbers that are the same with and without XLA."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.devices import sharding


def Bernoulli(shape: tf.Tensor, seed: tf.Tensor, chance: float) -> tf.Tensor:
    """Booleans of this shape, each true with this chance. `seed` is a layer's `NextSeed()`.

    `tf.random.stateless_uniform` will not do: XLA derives another key from the seed, and makes
    other floats of the same bits. The bits themselves, from a given key and counter, agree.
    """
    if chance >= 1:
        return tf.ones(shape, tf.bool)
    return _Bits(shape, seed) < int(chance * 2**32) - 2**31


def Uniform(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """float32 in [0, 1): the first draw of `tf.random.uniform` under `[graph seed, op seed]`."""
    return tf.cast(tf.bitwise.bitwise_and(_Bits(shape, seed), 2**23 - 1), tf.float32) * 2.0**-23


def _Bits(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, dtype=tf.int32, **random_streams.Philox(seed)
    )
    # On a mesh, each device would draw its piece from a seed of its own.
    return sharding.Split(bits, [-1] * bits.shape.rank) if sharding.IsOnMesh() else bits
