"""The order in which examples are read: a function of a seed and a position."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence, Set

import numpy as np
import tensorflow as tf

from lingo.errors import DataError

_STRETCH = 2**36  # A position is this times a stretch's number, plus the batches read from it.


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


def Permutation(count: int | tf.Tensor, seed: int, number: tf.Tensor) -> tf.Tensor:
    """The `number`th of a seed's shuffles of the indices below `count`."""
    key = tf.stack([tf.constant(seed, tf.int64), number])
    noise = tf.random.stateless_uniform([count], key, dtype=tf.float64, alg="philox")
    return tf.cast(tf.argsort(noise, stable=True), tf.int64)


def WithRareClassesRepeated(classes: Sequence[Set[Hashable]], share: float) -> np.ndarray:
    """The index of each example, repeated so that each class is in about this share of them.

    `classes` has those that each example holds. The share is of their number without repeats.

    >>> WithRareClassesRepeated([{"car"}, {"car", "tram"}, set(), {"car"}], 0.5).tolist()
    [0, 1, 1, 2, 3]
    """
    counts = collections.Counter(name for example_classes in classes for name in example_classes)
    rarest = np.array(
        [
            min(map(counts.__getitem__, example_classes), default=len(classes))
            for example_classes in classes
        ]
    )
    repeats = np.maximum(np.rint(share * len(classes) / rarest), 1)
    return np.repeat(np.arange(len(classes)), repeats.astype(int))


def Shuffle(
    dataset: tf.data.Dataset, buffer_size: int | tf.Tensor, seed: int, number: tf.Tensor
) -> tf.data.Dataset:
    """As `dataset.shuffle`, whose order would also depend on TensorFlow's global seed."""
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer_size,
        seed=seed,
        seed2=number + 1,  # Two zeros would ask for a random seed.
        reshuffle_each_iteration=False,
        **dataset._flat_structure,  # No public name says how ragged and sparse tensors travel.
    )
    return tf.data.experimental.from_variant(shuffled, dataset.element_spec)


def Stretches(
    batches: Callable[[tf.Tensor], tf.data.Dataset],
    position: int,
    count: int | None,
    splits: int = 1,
) -> tf.data.Dataset:
    """`(position after it, batch)` from `batches(0)`, `batches(1)` and so on, from `position`.

    A stretch is one of these datasets, such as an epoch. There are `count` stretches, or with None
    no end. They are independent, so resuming replays only the one that `position` lies in.

    A batch for several `splits` counts as that many, so that a position means the same for any
    number. `batches` should then leave out the `Lead` at the start of each stretch.
    """
    first, used = divmod(position, _STRETCH)

    def Stretch(number: tf.Tensor) -> tf.data.Dataset:
        start = number * _STRETCH + Lead(position, number, splits)
        positions = tf.data.Dataset.range(start + splits, start + _STRETCH // 2, splits)
        numbered = tf.data.Dataset.zip(positions, batches(number))
        return numbered.skip(tf.cast(tf.equal(number, first), tf.int64) * (used // splits))

    return tf.data.Dataset.range(first, count or 2**63 // _STRETCH).flat_map(Stretch)


def Lead(position: int, number: tf.Tensor, splits: int) -> tf.Tensor:
    """How many one-split batches of a stretch to leave out, for a batch to start at `position`."""
    first, used = divmod(position, _STRETCH)
    return tf.cast(tf.equal(number, first), tf.int64) * (used % splits)


def RequireAny(probe: tf.data.Dataset, stream: tf.data.Dataset, fault: str) -> tf.data.Dataset:
    """Returns `stream`, but fails with the message `fault` if `probe` is empty.

    An endless stream of no data would otherwise search for ever.
    """
    if tf.executing_eagerly():
        if not list(probe.take(1)):
            raise DataError(fault)
        return stream

    def Checked(_: tf.Tensor) -> tf.data.Dataset:
        found = probe.take(1).reduce(False, lambda *_: True)
        with tf.control_dependencies([tf.Assert(found, [fault])]):
            return stream.skip(tf.identity(tf.constant(0, tf.int64)))

    return tf.data.Dataset.range(1).flat_map(Checked)


def ShuffledIndices(
    count: int, seed: int, position: int, *, repeat: bool, first_epoch: np.ndarray | None = None
) -> tf.data.Dataset:
    """Indices below `count`, shuffled anew for each epoch, from the `position`th on.

    An epoch's order is a function of the seed and its number, so any position is as near as 0.
    """

    @tf.autograph.experimental.do_not_convert
    def Epoch(number: tf.Tensor) -> tf.data.Dataset:
        order = Permutation(count, seed, number)
        if first_epoch is not None:
            order = tf.where(tf.equal(number, 0), first_epoch, order)
        return tf.data.Dataset.from_tensor_slices(order[tf.maximum(position - number * count, 0) :])

    epochs = tf.data.Dataset.range(position // count, 2**62 // count if repeat else 1)
    return epochs.flat_map(Epoch)
