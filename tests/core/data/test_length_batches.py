"""Batches of like length, on lengths of many kinds."""

import numpy as np
import pytest

from lingo.core.data.length_batches import LengthBatches


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_every_example_once_with_little_padding(seed):
    rng = np.random.default_rng(seed)
    lengths = 1 + rng.lognormal(4, rng.uniform(0, 1.5), rng.integers(1, 400)).astype(int)
    batches = LengthBatches(lengths, max_rows=8, max_tokens=1000, seed=seed)
    for epoch in (0, 7):
        found = [batches.Batch(epoch * len(batches) + i) for i in range(len(batches))]
        assert sorted(np.concatenate(found)) == list(range(len(lengths)))
        for batch in found:
            size = len(batch) * lengths[batch].max()
            assert lengths[batch].sum() > 0.9 * size
            assert len(batch) == 1 or (len(batch) <= 8 and size <= 1000)


def test_batches_are_full_and_shuffled_anew_and_resume_anywhere():
    def Read(position, once):
        order = LengthBatches(100 + np.arange(64) % 4, 8, 1000, seed=3).Order(position, once)
        return [(int(end), indices.numpy().tolist()) for end, indices in order.take(20)]

    whole = Read(0, once=False)
    assert Read(11, once=False)[:9] == whole[11:] and Read(0, once=True) == whole[:8]
    assert {len(indices) for _, indices in whole} == {8}
    assert {frozenset(x) for _, x in whole[:8]} != {frozenset(x) for _, x in whole[8:16]}
