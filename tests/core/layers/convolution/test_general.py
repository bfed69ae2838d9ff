import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from lingo.core import base_model, layers, tshape
from lingo.core.base import precision
from lingo.core.base.shapes import InputError
from lingo.core.layers import convolution_ops
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.params import ParamsError
from lingo.core.serving.graph_model import GraphModel
from lingo.core.serving.live_model import LiveModel

TOLERANCES = {tf.float16: 2e-3, tf.bfloat16: 1.6e-2, tf.float32: 1e-5, tf.float64: 1e-12}
CHANNELS_FIRST = {1: "NCW", 2: "NCHW", 3: "NCDHW"}
GEOMETRIES = [  # Input sizes, window, strides, dilations.
    ((9,), (3,), (1,), (1,)),
    ((9,), (2,), (3,), (1,)),
    ((10,), (4,), (2,), (2,)),
    ((7, 6), (3, 2), (2, 1), (1, 1)),
    ((7, 6), (2, 3), (1, 1), (3, 2)),
    ((8, 7), (3, 2), (3, 2), (2, 3)),
    ((5, 4), (1, 1), (2, 2), (2, 2)),
    ((4, 5, 3), (2, 3, 2), (1, 2, 2), (1, 1, 1)),
    ((5, 4, 4), (2, 2, 2), (2, 1, 1), (2, 2, 1)),
]


def Draw(*shape):
    """Eighths, which every float dtype holds exactly."""
    return np.random.default_rng(shape).integers(-8, 9, shape) / 8


def AssertClose(got, want, dtype):
    assert got.dtype == dtype
    atol = TOLERANCES[dtype] * np.abs(want).max()
    np.testing.assert_allclose(tf.cast(got, tf.float64), want, atol=atol, rtol=0)


def CheckEveryDtypeAndLayout(p, x, w, linear):
    """Holds the layer to the bilinear function `linear(x, w)`, plus a bias, with its gradients."""
    b = Draw(w.shape[-1])
    want = linear(x, w) + b
    upstream = Draw(*want.shape)
    # A gradient's product with a direction is the linear function's change along that direction.
    x_direction, w_direction = Draw(2, *x.shape)[1], Draw(2, *w.shape)[1]
    x_change, w_change = linear(x_direction, w), linear(x, w_direction)
    exact = None
    for dtype in reversed(TOLERANCES):
        for data_format, axis in [("NHWC", -1), (CHANNELS_FIRST[x.ndim - 2], 1)]:
            layer = p.Copy().Set(bias=True, dtype=dtype, data_format=data_format).Instantiate()
            layer.vars.w.assign(tf.cast(w, dtype))
            layer.vars.b.assign(tf.cast(b, dtype))
            inputs = tf.cast(np.moveaxis(x, -1, axis), dtype)
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                y = layer.FPropDefaultTheta(inputs)
            AssertClose(y, np.moveaxis(want, -1, axis), dtype)
            assert layer.OutShape(inputs.shape) == y.shape
            dy = tf.cast(np.moveaxis(upstream, -1, axis), dtype)
            dx, dw = tape.gradient(y, [inputs, layer.vars.w], dy)
            if exact is None:
                exact = dx.numpy(), dw.numpy()
                assert np.vdot(dx, x_direction) == pytest.approx(np.vdot(upstream, x_change))
                assert np.vdot(dw, w_direction) == pytest.approx(np.vdot(upstream, w_change))
            AssertClose(dx, np.moveaxis(exact[0], -1, axis), dtype)
            AssertClose(dw, exact[1], dtype)

    spec = tf.TensorSpec([None] * (x.ndim - 1) + [x.shape[-1]])
    layer = p.Instantiate()
    layer.vars.w.assign(w)
    traced = tf.function(layer.FPropDefaultTheta).get_concrete_function(spec)
    assert traced.output_shapes.as_list() == [None] * (x.ndim - 1) + [w.shape[-1]]
    AssertClose(traced(tf.cast(x, tf.float32)), want - b, tf.float32)


@pytest.mark.parametrize("padding", ["SAME", "VALID", "CAUSAL"])
@pytest.mark.parametrize(("sizes", "window", "strides", "dilations"), GEOMETRIES)
def test_convolution(convolve, sizes, window, strides, dilations, padding):
    x, w = Draw(2, *sizes, 2), Draw(*window, 2, 3)
    p = layers.ConvolutionLayer.Params(
        name="conv",
        filter_shape=w.shape,
        filter_stride=strides,
        dilations=dilations,
        padding=padding,
    )
    CheckEveryDtypeAndLayout(p, x, w, lambda x, w: convolve(x, w, strides, dilations, padding))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("sizes", "window", "strides", "dilations"), GEOMETRIES)
def test_transposed_convolution(sizes, window, strides, dilations, padding):
    overhang = np.maximum(np.subtract(window, 1) * dilations + 1 - strides, 0)
    kept = np.multiply(sizes, strides)

    def Spread(x, w):
        y = np.zeros([len(x), *(kept + overhang), w.shape[-1]])
        for at in np.ndindex(*sizes):
            for tap in np.ndindex(*window):
                y[:, *(np.multiply(at, strides) + np.multiply(tap, dilations))] += (
                    x[:, *at] @ w[tap]
                )
        return y if padding == "VALID" else y[:, *map(slice, overhang // 2, overhang // 2 + kept)]

    x, w = Draw(2, *sizes, 2), Draw(*window, 2, 3)
    p = layers.TransposedConvolutionLayer.Params(
        name="up", filter_shape=w.shape, filter_stride=strides, dilations=dilations, padding=padding
    )
    CheckEveryDtypeAndLayout(p, x, w, Spread)


@pytest.mark.parametrize("cls", [layers.ConvolutionLayer, layers.TransposedConvolutionLayer])
def test_strided_pointwise_gradient_is_right_every_time(cls):
    """With few channels, oneDNN's kernel for this gets about half of its runs wrong."""
    is_transposed = cls is layers.TransposedConvolutionLayer
    large, small = Draw(2, 10, 8, 3), Draw(2, 5, 4, 2)
    x, dy = (small, large) if is_transposed else (large, small)
    want = np.tensordot(large[:, ::2, ::2], small, [(0, 1, 2)] * 2)
    shape = (1, 1, x.shape[-1], dy.shape[-1])
    layer = cls.Params(name="conv", filter_shape=shape, filter_stride=2).Instantiate()
    for _ in range(30):
        with tf.GradientTape() as tape:
            y = layer.FPropDefaultTheta(x)
        dw = tape.gradient(y, layer.vars.w, tf.cast(dy, tf.float32))
        AssertClose(dw[0, 0], want.T if is_transposed else want, tf.float32)


@pytest.mark.slow
def test_holds_with_onednn_switched_the_other_way():
    """oneDNN replaces the CPU's kernels, and is chosen when TensorFlow loads."""
    flipped = {"TF_ENABLE_ONEDNN_OPTS": str(int(not _pywrap_util_port.IsMklEnabled()))}
    chosen = "(test_convolution or test_transposed_convolution) and SAME or pointwise"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    run = subprocess.run(command, env=os.environ | flipped, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.fixture
def kernel_batches(monkeypatch):
    """Takes the CPU for one with oneDNN and AVX2, and lists the batch that each kernel gets."""
    monkeypatch.setattr(convolution_ops, "_HasOneDnn", lambda: True)
    monkeypatch.setattr(precision, "CpuFlags", lambda: {"avx2"})
    monkeypatch.setattr(precision, "IsCpu", lambda device="": True)
    batches, kernel = [], tf.nn.convolution

    def Note(size):
        batches.append(int(size))
        return size

    def Recorded(x, *args):
        noted = tf.numpy_function(Note, [tf.shape(x)[0]], tf.int32)
        with tf.control_dependencies([noted]):
            return kernel(x, *args)

    monkeypatch.setattr(tf.nn, "convolution", Recorded)
    return batches


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(("batch", "expected"), [(1, 2), (2, 2), (3, 3)])
def test_onednn_never_gets_a_single_example(convolve, kernel_batches, is_static, batch, expected):
    x, w = Draw(batch, 5, 4, 2), Draw(3, 3, 2, 3)
    spec = tf.TensorSpec([batch if is_static else None, 5, 4, 2])

    @tf.function(input_signature=[spec], autograph=False)
    def Convolve(x):
        return convolution_ops.Convolve(x, tf.cast(w, tf.float32), [1, 1], [1, 1], "SAME")

    want = convolve(x, w, (1, 1), (1, 1), "SAME")
    AssertClose(Convolve(tf.cast(x, tf.float32)), want, tf.float32)
    assert kernel_batches == [expected]


@pytest.mark.parametrize(("to_predict", "expected"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("served_class", [LiveModel, GraphModel])
def test_an_export_has_no_spare_example(kernel_batches, served_class, to_predict, expected):
    class Task(base_model.BaseTask):
        def ServingFunctions(self):
            return {"smooth": ServingFunction(self.Smooth, {"x": tf.TensorSpec([None, 4, 1])})}

        def Smooth(self, x):
            return {"y": convolution_ops.Convolve(x, tf.ones([3, 1, 1]), [1], [1], "SAME")}

    params = base_model.SingleTaskModel.Params(Task.Params(name="net"))
    served = served_class(params, to_predict=to_predict)
    assert served.Run("smooth", {"x": np.ones([1, 4, 1])})["y"].ravel().tolist() == [2, 3, 3, 2]
    assert kernel_batches == [expected]


ONE_PICTURE = """
import tensorflow as tf
from lingo.core.layers import convolution_ops

@tf.function(input_signature=[tf.TensorSpec([None, 16, 16, 8])], autograph=False)
def Convolve(x):
    return convolution_ops.Convolve(x, tf.ones([3, 3, 8, 16]), [2, 2], [1, 1], "CENTERED")

Convolve(tf.ones([1, 16, 16, 8]))
"""


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in precision.CpuFlags(), reason="is about oneDNN's x86 kernels")
def test_onednn_does_not_take_its_reference_kernel_for_one_picture():
    settings = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_VERBOSE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", ONE_PICTURE]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    kernels = re.findall(r",convolution,([^,]+),", run.stdout)
    assert kernels and not [name for name in kernels if name.startswith("ref")], run.stderr


def test_one_step_serves_every_axis(convolve):
    x = Draw(1, 6, 5, 1)
    p = layers.ConvolutionLayer.Params(
        name="conv", filter_shape=(2, 2, 1, 2), filter_stride=2, dilations=3
    )
    layer = p.Instantiate()
    assert list(layer.vars) == ["w"]
    want = convolve(x, layer.vars.w.numpy(), (2, 2), (3, 3), "SAME")
    AssertClose(layer.FPropDefaultTheta(x), want, tf.float32)


def test_flops_count_two_for_each_product():
    sizes = {"filter_shape": (3, 3, 2, 7), "filter_stride": (2, 2)}
    p = layers.Conv2DLayerNoPadding.Params(**sizes)
    meta = p.cls.FPropMeta(p, tshape.Shape(["batch", 11, 13, 2]))
    assert meta.out_shapes == (tshape.Shape(["batch", 6, 7, 7]),)
    assert meta.flops == tshape.Shape(["batch", 6, 7, 2 * 3 * 3 * 2 * 7]).size
    p = layers.TransposedConvolutionLayer.Params(**sizes, data_format="NCHW")
    meta = p.cls.FPropMeta(p, tshape.Shape([1, 2, 4, 5]))
    assert meta.out_shapes == (tshape.Shape([1, 7, 8, 10]),)
    assert meta.flops == 4 * 5 * 2 * 3 * 3 * 2 * 7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "filter_shape is not set"),
        ({"filter_shape": (2, 3)}, "window of 1 to 3 sizes"),
        ({"filter_shape": (3, 2, 3), "filter_stride": (1, 1)}, r"filter_stride \(1, 1\) must"),
        ({"filter_shape": (3, 3, 2, 3), "dilations": (2,)}, r"dilations \(2,\) must"),
    ],
)
def test_bad_params(settings, message):
    with pytest.raises(ParamsError, match=message):
        layers.ConvolutionLayer.Params(name="conv", **settings).Instantiate()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([1, 5, 5, 2], r"conv.*\[batch, channels=2, height, width\], but has \[1, 5, 5, 2\]"),
        ([1, 2, 5], r"but has \[1, 2, 5\]"),
        ([1, 2, 2, 5], r"at least as large as the window, \[3, 3\]"),
    ],
)
def test_bad_inputs(shape, message):
    p = layers.Conv2DLayerNoPadding.Params(
        name="conv",
        filter_shape=(3, 3, 2, 4),
        filter_stride=(1, 1),
        padding="VALID",
        data_format="NCHW",
    )
    with pytest.raises(InputError, match=message):
        p.Instantiate().FPropDefaultTheta(tf.zeros(shape))
