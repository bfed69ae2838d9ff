import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError

TOLERANCES = {tf.float16: 1e-3, tf.bfloat16: 8e-3, tf.float32: 1e-6, tf.float64: 1e-12}


def Build(window, strides, **settings):
    p = layers.PoolingLayer.Params(name="pool", window_shape=window, window_stride=strides)
    return p.Set(**settings).Instantiate()


def Pool(x, window, strides, kind, padding):
    """The outputs, and the gradient of their sum."""
    sizes = np.array(x.shape[1:-1])
    out_sizes = (sizes - (window if padding == "VALID" else 1)) // strides + 1
    margin = np.maximum((out_sizes - 1) * strides + window - sizes, 0) // 2
    y, dx = np.zeros([len(x), *out_sizes, x.shape[-1]]), np.zeros_like(x)
    axes = tuple(range(1, x.ndim - 1))
    for out in np.ndindex(*out_sizes):
        start = np.multiply(out, strides) - margin
        box = (slice(None), *map(slice, np.maximum(start, 0), start + window))
        chosen = (
            x[box] == x[box].max(axes, keepdims=True) if kind == "MAX" else np.ones_like(x[box])
        )
        shares = chosen / chosen.sum(axes, keepdims=True)
        y[:, *out] = (shares * x[box]).sum(axes)
        dx[box] += shares
    return y, dx


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("kind", ["MAX", "AVG"])
@pytest.mark.parametrize(
    ("sizes", "window", "strides"),
    [((7,), (3,), (2,)), ((7, 6), (1, 3), (2, 1)), ((5, 4, 3), (3, 2, 2), (2, 2, 1))],
)
def test_every_rank_dtype_and_layout(sizes, window, strides, kind, padding):
    shape = (2, *sizes, 2)  # Distinct values, which even bfloat16 holds exactly.
    x = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape) / 128 - 1
    wanted = Pool(x, window, strides, kind, padding)
    for dtype, tolerance in TOLERANCES.items():
        for data_format, axis in [("NHWC", -1), ("NCHW", 1)]:
            layer = Build(
                window,
                strides,
                pooling_type=kind,
                padding_algorithm=padding,
                dtype=dtype,
                data_format=data_format,
            )
            inputs = tf.cast(np.moveaxis(x, -1, axis), dtype)
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                y = layer.FPropDefaultTheta(inputs)
            assert (y.dtype, y.shape) == (dtype, layer.OutShape(inputs.shape))
            for got, want in zip((y, tape.gradient(y, inputs)), wanted, strict=True):
                want = np.moveaxis(want, -1, axis)
                np.testing.assert_allclose(tf.cast(got, tf.float64), want, tolerance, tolerance)


@pytest.mark.parametrize(
    ("kind", "filler", "stride", "padding", "want", "want_paddings"),
    [
        ("MAX", np.nan, 1, "SAME", [-3, -2, -1, -1, 0, 0], [0, 0, 0, 0, 1, 1]),
        ("MAX", np.nan, 2, "SAME", [-2, 0, 0], [0, 1, 1]),
        ("AVG", 0, 1, "SAME", [-3.5, -3, -2, -1.5, 0, 0], [0, 0, 0, 0, 1, 1]),
        ("AVG", 100, 1, "SAME", [-3.5, -3, -2, -1.5, 0, 0], [0, 0, 0, 0, 1, 1]),
        ("AVG", np.nan, 1, "SAME", [-3.5, -3, -2, -1.5, 0, 0], [0, 0, 0, 0, 1, 1]),
        ("AVG", 0, 1, "VALID", [-3, -2, 0, 0], [0, 0, 1, 1]),
    ],
)
def test_padded_frames_are_left_out(kind, filler, stride, padding, want, want_paddings):
    x = np.reshape([-4.0, -3, -2, -1, filler, filler], [1, 6, 1, 1])
    layer = Build((3, 1), (stride, 1), pooling_type=kind, padding_algorithm=padding)
    y, paddings = layer.FPropDefaultTheta(x, [[0, 0, 0, 0, 1, 1]])
    np.testing.assert_allclose(np.ravel(y), want, rtol=1e-6)
    np.testing.assert_array_equal(paddings, [want_paddings])


def test_bad_params_and_inputs():
    with pytest.raises(ParamsError, match="window_shape is not set"):
        layers.PoolingLayer.Params().Instantiate()
    with pytest.raises(ParamsError, match=r"window_shape .* and window_stride .* same length"):
        Build((2, 2), (2,))
    with pytest.raises(InputError, match=r"pool.*\[batch, height, width, channels\]"):
        Build((2, 2), (2, 2)).FPropDefaultTheta(tf.zeros([1, 4, 4]))
    with pytest.raises(InputError, match=r"paddings must have shape \[batch=1, time=4\]"):
        Build((2,), (2,)).FPropDefaultTheta(tf.zeros([1, 4, 2]), tf.zeros([1, 3]))
