import numpy as np
import pytest
import tensorflow as tf

from lingo.core import bn_layers, layers
from lingo.core.base.shapes import InputError
from lingo.core.conformer_layer import LConvLayer
from lingo.core.params import ParamsError

X = np.random.default_rng(0).normal(size=(2, 6, 4))
PADDINGS = np.arange(6) >= [[6], [4]]


def Build(**settings):
    p = LConvLayer.Params(name="lconv", input_dim=4, kernel_size=3, dtype=tf.float64)
    layer, rng = p.Set(**settings).Instantiate(), np.random.default_rng(1)
    for weight in layer.vars.Filter(lambda v: v.trainable).Flatten():
        weight.assign(rng.normal(size=list(weight.shape)))
    return layer


def Standardize(x, real, axes, epsilon):
    options = {"axis": axes, "keepdims": True, "where": real}
    return (x - x.mean(**options)) / np.sqrt(x.var(**options) + epsilon)


def LayerNorm(x, w):
    return Standardize(x, True, -1, 1e-6) * (1 + w.scale) + w.bias


def BatchNorm(x, w):
    return Standardize(x, ~PADDINGS[..., None], (0, 1), 1e-3) * (1 + w.gamma) + w.beta


def OneGroupNorm(x, w):
    return (
        Standardize(x, ~PADDINGS[..., None], (1, 2), 1e-3) * (1 + w.gamma.ravel()) + w.beta.ravel()
    )


def Sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("settings", "norm"),
    [
        ({}, BatchNorm),
        ({"is_causal": True, "glu_activation": "TANH", "conv_activation": "TANH"}, BatchNorm),
        ({"split_act_gated_linear_start": True}, BatchNorm),
        ({"conv_norm_layer_tpl": layers.LayerNorm.Params()}, LayerNorm),
        ({"conv_norm_layer_tpl": bn_layers.GroupNormLayer.Params(num_groups=1)}, OneGroupNorm),
        (
            {"conv_norm_layer_tpl": bn_layers.GroupNormLayer.Params(num_groups=1, input_rank=3)},
            OneGroupNorm,
        ),
    ],
)
def test_follows_the_formula(settings, norm):
    layer = Build(**settings)
    p, w = layer.params, layer.vars.Transform(lambda v: v.numpy())
    x = LayerNorm(X, w.ln)
    if p.split_act_gated_linear_start:
        gates, values = (x @ fc.w + fc.b for fc in (w.linear_start_gated, w.linear_start_act))
    else:
        gates, values = np.split(x @ w.linear_start.w + w.linear_start.b, 2, -1)
    x = Sigmoid(gates) * (np.tanh(values) if p.glu_activation == "TANH" else values)
    x = np.pad(x * ~PADDINGS[..., None], [(0, 0), (2, 0) if p.is_causal else (1, 1), (0, 0)])
    x = norm(sum(x[:, k : k + 6] * w.depthwise_conv1d.w[k].ravel() for k in range(3)), w.norm)
    x = np.tanh(x) if p.conv_activation == "TANH" else x * Sigmoid(x)
    want = X + x @ w.linear_end.w + w.linear_end.b
    y, paddings = layer.FPropDefaultTheta(X, PADDINGS)
    np.testing.assert_allclose(y[~PADDINGS], want[~PADDINGS], atol=1e-10)
    np.testing.assert_array_equal(paddings, PADDINGS)


def test_dropout_spares_the_skip_connection():
    branch = Build().FPropDefaultTheta(X, None)[0] - X
    dropped = Build(dropout_prob=0.5).FPropDefaultTheta(X, None)[0] - X
    assert set(np.round(dropped / branch, 6).flat) == {0, 2}


def test_templates_reach_the_children():
    layer = Build(
        ln_tpl=layers.LayerNorm.Params(epsilon=0.5),
        linear_start_tpl=layers.FCLayer.Params(has_bias=False),
        linear_end_tpl=layers.FCLayer.Params(activation="TANH"),
        dropout_tpl=layers.DeterministicDropoutLayer.Params(),
        **{"depthwise_conv_tpl.bias": True},
    )
    assert layer.ln.params.epsilon == 0.5
    assert "b" not in layer.vars.linear_start
    assert "b" in layer.vars.depthwise_conv1d
    assert layer.linear_end.params.activation == "TANH"
    assert isinstance(layer.dropout, layers.DeterministicDropoutLayer)


def test_batch_norm_streams_in_evaluation_alone():
    layer = Build(is_causal=True, is_eval=True)
    first, _, state = layer.StreamStep(layer.theta, X[:, :1], PADDINGS[:, :1], layer.zero_state(2))
    rest, _, _ = layer.StreamStep(layer.theta, X[:, 1:], PADDINGS[:, 1:], state)
    want, _ = layer.FPropDefaultTheta(X, PADDINGS)
    np.testing.assert_allclose(np.concatenate([first, rest], 1), want, atol=1e-12)
    layer = Build(is_causal=True)
    with pytest.raises(ParamsError, match="only in evaluation"):
        layer.StreamStep(layer.theta, X, PADDINGS, layer.zero_state(2))


def test_bad_params_and_inputs():
    with pytest.raises(ParamsError, match="kernel_size is not set"):
        LConvLayer.CommonParams(input_dim=4).Set(name="lconv").Instantiate()
    with pytest.raises(ParamsError, match="streaming needs is_causal=True"):
        Build().zero_state(2)
    with pytest.raises(InputError, match=r"lconv.*input_dim=4\], but has \[2, 6, 3\]"):
        Build().FPropDefaultTheta(X[..., :3], PADDINGS)
