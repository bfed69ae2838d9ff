"""Mixes sources by weight, such that where each one stands is known without reading."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from lingo.core.data import order

BLOCK = 1024
"""Each run of about this many records has every source's share of them, to within one."""


def Mix(
    sources: Sequence[Callable[[tf.Tensor], tf.data.Dataset]],
    weights: Sequence[float],
    seed: int,
    first_block: tf.Tensor,
    blocks: int,
) -> tf.data.Dataset:
    """Some blocks of the endless mixture.

    Args:
        sources: Each gives its endless elements, less as many as it is told to leave out.
        weights: In proportion to each source's share.
        seed: Fixes the order within the blocks.
        first_block: The number of the block to start with.
        blocks: How many to give.
    """
    shares = BLOCK * np.array(weights, np.float64) / sum(weights)

    def UsedBefore(block: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.floor(tf.cast(block, tf.float64) * shares), tf.int64)

    def Choices(block: tf.Tensor) -> tf.data.Dataset:
        counts = UsedBefore(block + 1) - UsedBefore(block)
        choices = tf.repeat(tf.range(len(sources), dtype=tf.int64), counts)
        shuffled = tf.gather(choices, order.Permutation(tf.size(choices), seed, block))
        return tf.data.Dataset.from_tensor_slices(shuffled)

    starts = tf.unstack(UsedBefore(first_block))
    return tf.data.Dataset.choose_from_datasets(
        [source(start) for source, start in zip(sources, starts, strict=True)],
        tf.data.Dataset.range(first_block, first_block + blocks).flat_map(Choices),
    )
