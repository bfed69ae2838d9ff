import numpy as np
import pytest
import tensorflow as tf

from lingo.core import conv_layers_with_time_padding as convs
from lingo.core.base.initializers import WeightInit
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError

X = np.random.default_rng(0).normal(size=(2, 8, 3, 2))
PADDINGS = (np.arange(8) >= [[8], [5]]).astype(float)
CAUSAL = [convs.CausalConv2DLayerWithPadding, convs.CausalDepthwiseConv2DLayer]


def Build(cls, **settings):
    p = cls.Params(name="conv", dtype=tf.float64, filter_shape=(3, 1, 2, 2), bias=True)
    return p.Set(bias_init=WeightInit.Constant(0.5), **settings).Instantiate()


@pytest.mark.parametrize("cls", [convs.Conv2DLayerWithPadding, convs.DepthwiseConv2DLayer, *CAUSAL])
def test_reads_padded_frames_as_zero(convolve, cls):
    layer = Build(cls, filter_shape=(4, 2, 2, 3), filter_stride=(2, 1))
    is_padded = PADDINGS[:, :, None, None]
    y, paddings = layer.FPropDefaultTheta(np.where(is_padded, np.nan, X), PADDINGS)
    kind = "CAUSAL" if cls in CAUSAL else "SAME", "Depthwise" in cls.__name__
    want = convolve(np.where(is_padded, 0, X), layer.vars.w.numpy(), (2, 1), (1, 1), *kind)
    np.testing.assert_allclose(y, want + 0.5, atol=1e-12)
    np.testing.assert_array_equal(paddings, [[0, 0, 0, 0], [0, 0, 1, 1]])


@pytest.mark.parametrize("cls", CAUSAL)
@pytest.mark.parametrize(
    ("frames", "settings"),
    [
        (1, {"dilation_rate": (2, 1)}),
        (4, {"filter_stride": (2, 2)}),
        (2, {"filter_shape": (1, 1, 2, 2)}),
    ],
)
def test_streaming_gives_the_full_pass(cls, frames, settings):
    layer = Build(cls, **settings)
    state, pieces = layer.zero_state(2, width=3), []
    for t in range(0, 8, frames):
        chunk = X[:, t : t + frames], PADDINGS[:, t : t + frames]
        *piece, state = layer.StreamStep(layer.theta, *chunk, state)
        pieces.append(piece)
    for got, want in zip(
        zip(*pieces, strict=True), layer.FPropDefaultTheta(X, PADDINGS), strict=True
    ):
        np.testing.assert_allclose(np.concatenate(got, 1), want, atol=1e-12)


@pytest.mark.parametrize(
    ("settings", "width", "error", "message"),
    [
        ({"filter_shape": (3, 2, 2, 2)}, 3, ParamsError, "filter_shape of width 1"),
        ({"filter_stride": (3, 1)}, 3, InputError, "8 frames, not a multiple of the stride, 3"),
        ({}, 1, InputError, "state0.context must have shape .*width=3"),
    ],
)
def test_streaming_refuses_what_it_cannot_continue(settings, width, error, message):
    layer = Build(CAUSAL[0], **settings)
    with pytest.raises(error, match=message):
        layer.StreamStep(layer.theta, X, PADDINGS, layer.zero_state(2, width))
