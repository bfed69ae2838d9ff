import math
from typing import get_args

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import activations, hyperparams

X = np.array([-3.0, -0.5, 0.0, 0.7, 2.0, 7.0])


def _Sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _TanhGelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FORMULAS = {
    "GELU": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "GELU_APPROXIMATE": _TanhGelu,
    "GELU_RAW": _TanhGelu,
    "LEAKY_RELU": lambda x: np.maximum(x, 0.2 * x),
    "NONE": lambda x: x,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "SIGMOID": _Sigmoid,
    "SOFTPLUS": lambda x: np.log1p(np.exp(x)),
    "SQUARED_RELU": lambda x: np.maximum(x, 0) ** 2,
    "SWISH": lambda x: x * _Sigmoid(x),
    "TANH": np.tanh,
}


@pytest.mark.parametrize("name", get_args(activations.Activation))
def test_follows_its_formula(name):
    actual = activations.GetFn(name)(tf.constant(X))
    np.testing.assert_allclose(actual, FORMULAS[name](X), atol=1e-7)
    assert activations.DimMultiplier(name) == 1


@pytest.mark.parametrize("name", get_args(activations.GatedActivation))
def test_the_second_half_gates_the_first(name):
    gate = {"GLU": "SIGMOID", "BILINEAR_GLU": "NONE"}.get(name, name.removesuffix("_GLU"))
    actual = activations.GetFn(name)(tf.constant(X))
    np.testing.assert_allclose(actual, X[:3] * FORMULAS[gate](X[3:]), atol=1e-7)
    assert activations.DimMultiplier(name) == 2


def test_an_unknown_name_suggests_the_nearest():
    assert not activations.IsSupported("SWHISH")
    with pytest.raises(hyperparams.ParamsError, match=r"'SWHISH'.*SWISH"):
        activations.GetFn("SWHISH")


def test_the_approximate_gelu_is_as_precise_as_float64():
    x = np.linspace(-3, 3, 13)
    actual = activations.GetFn("GELU_APPROXIMATE")(x)
    np.testing.assert_allclose(actual, _TanhGelu(x), rtol=0, atol=1e-14)
