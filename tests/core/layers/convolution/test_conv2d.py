import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers
from lingo.core.base import updates
from lingo.core.base.shapes import InputError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 7, 5, 2))
PADDINGS = np.array([[0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 1, 1]], float)
BOTH_KINDS = pytest.mark.parametrize("depthwise", [False, True])


def Build(depthwise=False, **settings):
    cls = layers.DepthwiseConv2DLayer if depthwise else layers.Conv2DLayer
    p = cls.Params(name="conv", dtype=tf.float64, filter_shape=(3, 2, 2, 3), filter_stride=(1, 1))
    layer = p.Set(**settings).Instantiate()
    for weight in layer.vars.Filter(lambda v: v.trainable).Flatten():
        weight.assign(np.random.default_rng(list(weight.shape)).normal(size=list(weight.shape)))
    return layer, layer.vars.Transform(lambda v: v.numpy())


def Zeroed(x, paddings):
    return x * (1 - paddings)[:, :, None, None]


def BatchNorm(x, paddings, bn):
    real = x[paddings == 0]
    return (x - real.mean((0, 1))) / np.sqrt(real.var((0, 1)) + 1e-3) * (1 + bn.gamma) + bn.beta


@BOTH_KINDS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("strides", "dilations"),
    [((1, 1), (1, 1)), ((2, 2), (1, 1)), ((3, 1), (1, 1)), ((2, 2), (2, 3))],
)
def test_linear_part(convolve, depthwise, causal, strides, dilations):
    layer, w = Build(
        depthwise,
        filter_stride=strides,
        dilation_rate=dilations,
        causal_convolution=causal,
        batch_norm=False,
        bias=True,
        activation="NONE",
    )
    y, paddings = layer.FPropDefaultTheta(X)
    want = convolve(X, w.w, strides, dilations, "CAUSAL" if causal else "SAME", depthwise) + w.b
    np.testing.assert_allclose(y, want, atol=1e-12)
    assert paddings is None
    assert layer.OutShape([None, None, 5, 2]) == [None, None, *want.shape[2:]]


@BOTH_KINDS
def test_batch_norm_and_activation_skip_padded_frames(convolve, depthwise):
    layer, w = Build(depthwise, filter_stride=(2, 2), activation="TANH")
    junk = np.where(PADDINGS[:, :, None, None], np.nan, X)
    y, paddings = layer.FPropDefaultTheta(junk, PADDINGS)
    want_paddings = np.array([[0, 0, 0, 1], [0, 1, 1, 1]])  # A half-filled stride is padded.
    linear = convolve(Zeroed(X, PADDINGS), w.w, (2, 2), (1, 1), "SAME", depthwise)
    want = Zeroed(np.tanh(BatchNorm(linear, want_paddings, w.bn)), want_paddings)
    np.testing.assert_array_equal(paddings, want_paddings)
    np.testing.assert_allclose(y, want, atol=1e-12)


def test_conv_last_normalises_the_inputs(convolve):
    layer, w = Build(conv_last=True)
    activated = Zeroed(np.maximum(BatchNorm(X, PADDINGS, w.bn), 0), PADDINGS)
    want = Zeroed(convolve(activated, w.w, (1, 1), (1, 1), "SAME"), PADDINGS)
    np.testing.assert_allclose(layer.FPropDefaultTheta(X, PADDINGS)[0], want, atol=1e-12)


@BOTH_KINDS
def test_weight_norm(convolve, depthwise):
    layer, w = Build(depthwise, weight_norm=True, batch_norm=False, activation="NONE")
    lengths = np.sqrt(np.square(w.w).sum((0, 1) if depthwise else (0, 1, 2)))
    assert w.g.shape == lengths.shape
    want = convolve(X, w.w / lengths * (1 + w.g), (1, 1), (1, 1), "SAME", depthwise)
    np.testing.assert_allclose(layer.FPropDefaultTheta(X)[0], want, atol=1e-12)


def test_batch_norm_shares_the_scope_and_takes_the_decay():
    layer, _ = Build(bn_decay=0.5)
    with updates.CollectUpdates() as asked:
        layer.FPropDefaultTheta(X)
    assert {(u.variable.name, u.decay) for u in asked} == {
        ("conv/moving_mean/var:0", 0.5),
        ("conv/moving_variance/var:0", 0.5),
    }


def test_bad_inputs():
    layer, _ = Build()
    with pytest.raises(InputError, match=r"conv.*channels=2\], but has \[2, 7, 5, 1\]"):
        layer.FPropDefaultTheta(X[..., :1])
    with pytest.raises(InputError, match=r"paddings must have shape \[batch=2, time=7\]"):
        layer.FPropDefaultTheta(X, PADDINGS.T)
