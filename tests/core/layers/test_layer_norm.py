import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers
from lingo.core.base.shapes import InputError
from lingo.core.py_utils import NestedMap

RNG = np.random.default_rng(0)
X, SCALE, BIAS = (RNG.normal(size=shape).astype(np.float32) for shape in [(2, 3, 4), 4, 4])
CENTERED = X - X.mean(-1, keepdims=True)


def _Unit(x, epsilon=1e-6):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + epsilon)


def _Build(cls=layers.LayerNorm, **settings):
    return cls.Params(name="ln", input_dim=4, **settings).Instantiate()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, _Unit(CENTERED) * (1 + SCALE) + BIAS),
        ({"epsilon": 0.5, "bias": False}, _Unit(CENTERED, 0.5) * (1 + SCALE)),
        ({"center": False, "direct_scale": True}, _Unit(X) * SCALE + BIAS),
        ({"cls": layers.RMSNorm}, _Unit(X) * SCALE),
    ],
)
def test_follows_its_formula(settings, expected):
    actual = _Build(**settings).FProp(NestedMap(scale=SCALE, bias=BIAS), X)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("direct_scale", [False, True])
def test_starts_without_scaling_or_shifting(direct_scale):
    actual = _Build(direct_scale=direct_scale).FPropDefaultTheta(X)
    np.testing.assert_allclose(actual, _Unit(CENTERED), atol=1e-5)


@pytest.mark.parametrize("trainable", [False, True])
def test_its_weights_are_never_regularised(trainable):
    weights = _Build(trainable_scale_and_bias=trainable).Weights()
    assert [(w.variable.trainable, w.regularized) for w in weights] == [(trainable, False)] * 2


def test_squares_that_overflow_float16_do_no_harm():
    actual = _Build(fprop_dtype=tf.float16).FPropDefaultTheta(X * 1000)
    assert actual.dtype == tf.float16
    np.testing.assert_allclose(actual, _Unit(CENTERED), atol=5e-3)


def test_refuses_another_width():
    with pytest.raises(InputError, match=r"ln .*input_dim=4\], but has \[2, 1\]"):
        _Build().FPropDefaultTheta(tf.ones([2, 1]))
