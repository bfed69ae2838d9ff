import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError
from lingo.core.py_utils import NestedMap


def _Sinusoids(positions, frequencies):
    angles = np.multiply.outer(positions, frequencies)
    return np.concatenate([np.sin(angles), np.cos(angles)], -1)


def _Build(cls=layers.PositionalEmbeddingLayer, **settings):
    return cls.Params(name="pos", embedding_dim=6).Set(**settings).Instantiate()


@pytest.mark.parametrize(
    ("settings", "frequencies"),
    [
        ({}, [1, 1e-2, 1e-4]),
        ({"min_timescale": 2, "max_timescale": 50}, [2, 0.4, 0.08]),
        ({"embedding_dim": 2}, [1]),
    ],
)
def test_gives_sines_then_cosines(settings, frequencies):
    actual = _Build(**settings).FPropDefaultTheta(5)
    np.testing.assert_allclose(actual, _Sinusoids(np.arange(5), frequencies), atol=1e-6)


def test_learns_its_amplitude_and_frequency():
    layer = _Build(trainable_scaling=True, trainable_scaling_init=3.0, frequency_scaling=True)
    assert [variable.numpy().tolist() for variable in layer.vars.Flatten()] == [[0], [0]]
    theta = NestedMap(scale=tf.constant([0.25]), freq_scale=tf.constant([0.5]))
    positions = np.array([[0, 4], [2, 1]])
    expected = 3.25 * _Sinusoids(positions * 1.5, [1, 1e-2, 1e-4])
    np.testing.assert_allclose(layer.FPropWithPosition(theta, positions), expected, atol=1e-5)


def test_tells_late_positions_apart_in_bfloat16():
    actual = _Build(fprop_dtype=tf.bfloat16).FPropDefaultTheta(1000)
    expected = _Sinusoids(np.arange(1000), [1, 1e-2, 1e-4])
    np.testing.assert_allclose(tf.cast(actual, tf.float32), expected, atol=4e-3)


@pytest.mark.parametrize("positions", [None, [[3, 0, 9]], [[3, 0, 9], [1, 2, 2]]])
def test_rotary_turns_each_pair_as_a_complex_number(positions):
    layer = _Build(layers.RotaryPositionalEmbeddingLayer, min_timescale=2, max_timescale=54)
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 6)).astype(np.float32)
    angles = np.array(positions or [[0, 1, 2]])[..., None, None] / np.array([2, 6, 18])
    turned = (x[..., :3] + 1j * x[..., 3:]) * np.exp(1j * angles)
    expected = np.concatenate([turned.real, turned.imag], -1)
    np.testing.assert_allclose(layer.FPropDefaultTheta(x, positions), expected, atol=1e-5)


def test_refuses_an_odd_width():
    with pytest.raises(ParamsError, match=r"pos .*embedding_dim must be even, but is 5"):
        _Build(embedding_dim=5)


def test_rotary_refuses_positions_of_another_length():
    layer = _Build(layers.RotaryPositionalEmbeddingLayer)
    with pytest.raises(InputError, match=r"pos .*time=3\], but has \[1, 2\]"):
        layer.FPropDefaultTheta(tf.ones([2, 3, 1, 6]), [[0, 1]])
