import numpy as np
import pytest
import tensorflow as tf

from lingo.core.layers.bernoulli import Bernoulli


def Draw(seed, chance=0.5, draw=Bernoulli):
    return draw([100, 101], tf.constant(seed, tf.int64), chance).numpy()


@pytest.mark.parametrize("chance", [0, 0.1, 0.9, 1])
def test_the_share_of_trues(chance):
    assert Draw([1, 2], chance).mean() == pytest.approx(chance, abs=0.01 if 0 < chance < 1 else 0)


@pytest.mark.parametrize("seed", [[0, 2], [1, 3]])
def test_neighbouring_seeds_are_unrelated(seed):
    assert np.mean(Draw([1, 2]) == Draw(seed)) == pytest.approx(0.5, abs=0.02)


def test_xla_draws_the_same_from_a_seed_that_is_no_constant():
    seed = [5, -(2**62)]
    compiled = tf.function(Bernoulli, jit_compile=True, autograph=False)
    np.testing.assert_array_equal(Draw(seed, draw=compiled), Draw(seed))
