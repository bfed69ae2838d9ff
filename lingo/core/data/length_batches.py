"""Batches of examples of like length, which waste little on padding and resume at any position."""

from __future__ import annotations

import functools
import itertools

import numpy as np
import numpy.typing as npt
import tensorflow as tf

MAX_PADDING = 0.1


class LengthBatches:
    """Deals the indices of examples into batches. Every epoch has the same number of them.

    >>> batches = LengthBatches([50, 90, 51, 52], max_rows=2, max_tokens=1000, seed=0)
    >>> sorted(batches.Batch(number).tolist() for number in range(len(batches)))
    [[0, 2], [1], [3]]

    Args:
        lengths: The length of each example.
        max_rows: The most examples in a batch.
        max_tokens: The largest size of a padded batch, unless it has only one example.
        seed: Fixes the order.
        max_padding: Less than this share of any batch is padding.
        indices: The indices of an epoch's examples, if some are in it more than once.
    """

    def __init__(
        self,
        lengths: npt.ArrayLike,
        max_rows: int,
        max_tokens: int,
        seed: int,
        max_padding: float = MAX_PADDING,
        indices: np.ndarray | None = None,
    ) -> None:
        lengths = np.asarray(lengths)
        self._indices = np.arange(len(lengths)) if indices is None else indices
        self._lengths, self._seed = lengths[self._indices], seed
        self._Epoch = functools.lru_cache(maxsize=2)(self._OrderOfEpoch)
        self._bounds = [0]
        """Where each batch starts and ends among the examples in order of length."""
        rows = tokens = 0
        for index, length in enumerate(np.sort(self._lengths).tolist()):
            rows, tokens = rows + 1, tokens + length
            size = rows * length
            is_over = rows > max_rows or size > max_tokens or size - tokens >= max_padding * size
            if rows > 1 and is_over:
                self._bounds.append(index)
                rows, tokens = 1, length
        self._bounds.append(len(self._lengths))

    def __len__(self) -> int:
        """The batches in an epoch."""
        return len(self._bounds) - 1

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The rows and the padded length of each batch in an epoch."""
        lengths, pairs = np.sort(self._lengths).tolist(), itertools.pairwise(self._bounds)
        return [(end - start, lengths[end - 1]) for start, end in pairs if end > start]

    def Batch(self, number: int) -> np.ndarray:
        """Returns the indices of the examples in batch `number`, counting across epochs."""
        epoch, index = divmod(int(number), len(self))
        by_length, order = self._Epoch(epoch)
        return by_length[self._bounds[order[index]] : self._bounds[order[index] + 1]]

    def Order(self, position: int, once: bool) -> tf.data.Dataset:
        """What a `CatalogueInput.Order` returns. The position counts batches."""

        def Indices(number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            indices = tf.numpy_function(self.Batch, [number], tf.int64, stateful=False)
            return number + 1, tf.ensure_shape(indices, [None])

        numbers = tf.data.Dataset.range(position, len(self) if once else 2**62)
        return numbers.map(tf.autograph.experimental.do_not_convert(Indices))

    def _OrderOfEpoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The examples by length, with those of one length shuffled, and the order of batches."""
        # NumPy promises that this generator's numbers never change.
        random = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
        shuffled = random.permutation(len(self._lengths))
        by_length = shuffled[np.argsort(self._lengths[shuffled], kind="stable")]
        return self._indices[by_length].astype(np.int64), random.permutation(len(self))
