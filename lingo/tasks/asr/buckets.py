"""Batches of utterances of like length, in an order that a seed and a position fix."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np


class Buckets:
    """Deals the indices of examples into batches. Every epoch has the same number of them.

    >>> buckets = Buckets([5, 90, 7, 8], bounds=[10, 100], limits=[2, 2], seed=0)
    >>> sorted(batch.tolist() for batch in buckets.OnePass())
    [[0, 2], [1], [3]]

    Args:
        lengths: The length of each example, which must not be above the last bound.
        bounds: The greatest length of each bucket.
        limits: The most examples in a batch of each.
        seed: Fixes the order of training.
    """

    def __init__(
        self, lengths: Sequence[float], bounds: Sequence[int], limits: Sequence[int], seed: int
    ) -> None:
        order = np.argsort(lengths, kind="stable")
        members = np.split(order, np.searchsorted(np.asarray(lengths)[order], bounds[:-1], "right"))
        self._buckets = [(x, limit) for x, limit in zip(members, limits, strict=True) if len(x)]
        self._seed = seed
        self._Epoch = functools.lru_cache(maxsize=2)(self._BatchesOfEpoch)
        self.batches_per_epoch = sum(-(-len(x) // limit) for x, limit in self._buckets)

    def Batch(self, position: int) -> np.ndarray:
        """Returns the indices in training's batch number `position`, counting across epochs."""
        epoch, index = divmod(position, self.batches_per_epoch)
        return self._Epoch(epoch)[index]

    def OnePass(self) -> list[np.ndarray]:
        """Returns batches of each example once, shuffled so that the first are a fair sample."""
        batches = [x[i : i + n] for x, n in self._buckets for i in range(0, len(x), n)]
        return [batches[i] for i in np.random.RandomState(0).permutation(len(batches))]

    def _BatchesOfEpoch(self, epoch: int) -> list[np.ndarray]:
        # NumPy promises that this generator's numbers never change.
        random = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
        batches = []
        for members, limit in self._buckets:
            # The batches are of nearly equal size, so that a bucket's last is not tiny.
            batches += np.array_split(random.permutation(members), -(-len(members) // limit))
        return [batches[i] for i in random.permutation(len(batches))]
