"""Initial weights are those of the first run of a stateful `tf.random` op with Lingvo's seeds."""

import hashlib
import math

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_layer, hyperparams
from lingo.core.py_utils import WeightInit, WeightParams

SCALE = 0.7


class Holder(base_layer.BaseLayer):
    class Params(base_layer.BaseLayer.Params):
        shape: list[int] = [3, 4]

    def _CreateLayerVariables(self):
        self.CreateVariable("w", WeightParams(self.params.shape))


class Stacked(base_layer.BaseLayer):
    def _CreateLayerVariables(self):
        self.CreateChild("body", Holder.Params(), stack=5)


@pytest.fixture(autouse=True)
def _graph_seed():
    tf.random.set_seed(11)
    yield
    tf.random.set_seed(None)


def Initial(init, **settings):
    return (
        Holder.Params(name="layer", params_init=init).Set(**settings).Instantiate().vars.w.numpy()
    )


def Stateful(draw, graph_seed=11):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.random.set_seed(graph_seed)
        return session.run(draw())


def Symmetric(shape, **options):
    return tf.random.uniform(shape, -1, 1, **options)


# The shape [2, 3, 4, 5] has a fan-in of 24 and a fan-out of 30.
METHODS = {
    "Gaussian": (tf.random.normal, 1),
    "GaussianSqrtDim": (tf.random.normal, 1 / 2),
    "GaussianSqrtFanIn": (tf.random.normal, 1 / 24),
    "GaussianSqrtFanOut": (tf.random.normal, 1 / 30),
    "TruncatedGaussian": (tf.random.truncated_normal, 1),
    "TruncatedGaussianSqrtDim": (tf.random.truncated_normal, 1 / 2),
    "TruncatedGaussianSqrtFanIn": (tf.random.truncated_normal, 1 / 24),
    "TruncatedGaussianSqrtFanOut": (tf.random.truncated_normal, 1 / 30),
    "Uniform": (Symmetric, 1),
    "UniformPositive": (tf.random.uniform, 1),
    "UniformSqrtDim": (Symmetric, 1 / 2),
    "UniformUnitScaling": (Symmetric, 3 / 24),
    "Xavier": (Symmetric, 6 / 54),
    "GeoMeanXavier": (Symmetric, 3 / math.sqrt(24 * 30)),
}


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("method", METHODS)
def test_method(method, dtype):
    draw, square = METHODS[method]
    expected = Stateful(lambda: draw([2, 3, 4, 5], dtype=dtype, seed=3)) * SCALE * square**0.5
    actual = Initial(getattr(WeightInit, method)(SCALE, seed=3), shape=[2, 3, 4, 5], dtype=dtype)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(("method", "square"), [("Xavier", 6 / 10), ("UniformUnitScaling", 3)])
def test_a_vector(method, square):
    expected = Stateful(lambda: Symmetric([5], seed=3)) * square**0.5
    actual = Initial(getattr(WeightInit, method)(seed=3), shape=[5])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


NAME_SEED = int(hashlib.md5(b"layer/w").hexdigest(), 16) % (2**31 - 1)


@pytest.mark.parametrize(
    ("own", "layers", "used"),
    [(3, 9, 3), (0, 9, 0), (2**31 + 5, None, 2**31 + 5), (None, 9, 9), (None, None, NAME_SEED)],
)
def test_the_seed_is_the_initialisers_then_the_layers_then_the_names(own, layers, used):
    expected = Stateful(lambda: tf.random.normal([3, 4], seed=used))
    np.testing.assert_array_equal(
        Initial(WeightInit.Gaussian(1, own), random_seed=layers), expected
    )


def test_with_no_graph_seed_only_the_initialisers_own_seed_counts():
    tf.random.set_seed(None)
    first, second = (Initial(WeightInit.Gaussian(), random_seed=9) for _ in range(2))
    assert (first != second).all()
    expected = Stateful(lambda: tf.random.normal([3, 4], seed=3), graph_seed=None)
    np.testing.assert_array_equal(Initial(WeightInit.Gaussian(seed=3)), expected)


@pytest.mark.parametrize("graph_seed", [0, 11, 87654321])  # The last is that of every TestCase.
def test_a_graph_gets_the_seeded_weights_whatever_was_built_before(graph_seed):
    expected = Stateful(lambda: tf.random.normal([3, 4], seed=NAME_SEED), graph_seed)

    def Build():
        tf.random.normal([2])
        w = Holder.Params(name="layer", params_init=WeightInit.Gaussian()).Instantiate().vars.w
        w.initializer.run()
        return w

    np.testing.assert_array_equal(Stateful(Build, graph_seed), expected)


def test_a_stack_is_one_draw_whose_fans_ignore_the_new_axis():
    layer = Stacked.Params(name="stack", params_init=WeightInit.Xavier(seed=3)).Instantiate()
    expected = Stateful(lambda: Symmetric([5, 3, 4], seed=3)) * (6 / 7) ** 0.5
    np.testing.assert_allclose(layer.vars.body.w, expected, atol=1e-6)


def test_integers_start_constant():
    assert Initial(WeightInit.Constant(2), dtype=tf.int32, shape=[2]).tolist() == [2, 2]
    with pytest.raises(hyperparams.ParamsError, match="layer/w is int32"):
        Initial(WeightInit.Gaussian(), dtype=tf.int32)


def test_identity_is_a_scaled_diagonal():
    layer = Holder.Params(name="holder", params_init=WeightInit.Identity(SCALE)).Instantiate()
    np.testing.assert_allclose(layer.vars.w, SCALE * np.eye(3, 4), rtol=1e-6)
