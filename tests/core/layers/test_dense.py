import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers
from lingo.core.base.shapes import InputError
from lingo.core.base.tshape import Shape
from lingo.core.layers.dense import Project
from lingo.core.params import ParamsError

X = np.random.default_rng(0).normal(size=(2, 3, 4))
PADDINGS = np.array([[0.0, 0, 0], [0, 1, 1]])[..., None]


def _Build(cls, **settings):
    """The layer in float64, and a theta of random NumPy weights."""
    layer = cls.Params(name="net", dtype=tf.float64, input_dim=4).Set(**settings).Instantiate()
    rng = np.random.default_rng(1)
    return layer, layer.theta.Transform(lambda weight: rng.normal(size=weight.shape))


def _BatchNorm(x, theta):
    frames = x[PADDINGS[..., 0] == 0]
    return (x - frames.mean(0)) / np.sqrt(frames.var(0) + 1e-3) * (1 + theta.gamma) + theta.beta


@pytest.mark.parametrize("leading", [(), (2,), (0, 3), (2, 1, 3)])
def test_project_takes_any_rank(leading):
    rng = np.random.default_rng(0)
    x, w, b = (rng.normal(size=shape) for shape in [(*leading, 4), (4, 5), (5,)])
    np.testing.assert_allclose(Project(x, w), x @ w)
    np.testing.assert_allclose(Project(x, w.T, b, transpose=True), x @ w + b)


def test_fc_is_an_affine_map_and_relu():
    layer, theta = _Build(layers.FCLayer, output_dim=5, bias_init=0.25)
    np.testing.assert_allclose(layer.FProp(theta, X), np.maximum(X @ theta.w + theta.b, 0))
    np.testing.assert_array_equal(layer.vars.b, [0.25] * 5)


def test_a_projection_normalises_before_its_activation_and_zeroes_padding():
    layer, theta = _Build(
        layers.ProjectionLayer, output_dim=5, batch_norm=True, activation="SIGMOID"
    )
    expected = (1 - PADDINGS) / (1 + np.exp(-_BatchNorm(X @ theta.w, theta.bn)))
    np.testing.assert_allclose(layer.FProp(theta, X, PADDINGS), expected)
    assert {"net/w/var", "net/gamma/var"} < {weight.name for weight in layer.Weights()}


def test_affine_last_puts_the_product_last():
    layer, theta = _Build(
        layers.FCLayer, output_dim=5, batch_norm=True, activation="TANH", affine_last=True
    )
    expected = (np.tanh(_BatchNorm(X, theta.bn)) @ theta.w + theta.b) * (1 - PADDINGS)
    np.testing.assert_allclose(layer.FProp(theta, X, PADDINGS), expected)


def test_bn_params_reach_the_batch_norm():
    layer, _ = _Build(layers.FCLayer, output_dim=5, batch_norm=True, **{"bn_params.decay": 0.5})
    assert (layer.bn.params.decay, layer.bn.params.dim) == (0.5, 5)


def test_weight_norm_sets_the_length_of_each_column():
    layer, theta = _Build(layers.ProjectionLayer, output_dim=5, weight_norm=True, activation="NONE")
    w = theta.w / np.linalg.norm(theta.w, axis=0) * (1 + theta.g)
    np.testing.assert_allclose(layer.FProp(theta, X), X @ w)


def test_a_gated_activation_doubles_the_weights_and_not_the_outputs():
    layer, theta = _Build(layers.FCLayer, output_dim=3, activation="BILINEAR_GLU")
    y = X @ theta.w + theta.b
    np.testing.assert_allclose(layer.FProp(theta, X), y[..., :3] * y[..., 3:])


def test_a_net_takes_an_option_for_each_layer():
    layer, theta = _Build(
        layers.FeedForwardNet,
        hidden_layer_dims=[5, 2],
        activation=["TANH", "NONE"],
        batch_norm=[True, False],
        weight_norm=[False, True],
    )
    first, second = theta.fc
    hidden = np.tanh(_BatchNorm(X @ first.w, first.bn)) * (1 - PADDINGS)
    w = second.w / np.linalg.norm(second.w, axis=0) * (1 + second.g)
    actual = layer.FPropAllLayers(theta, X, PADDINGS)
    for got, wanted in zip(
        actual, [X, hidden, (hidden @ w + second.b) * (1 - PADDINGS)], strict=True
    ):
        np.testing.assert_allclose(got, wanted)
    assert "b" not in first
    assert layer.vars.fc[1].w.name == "net/net_1/w/var:0"


def test_skip_connections_add_or_join_the_inputs():
    layer, theta = _Build(
        layers.FeedForwardNet,
        hidden_layer_dims=[2, 6],
        activation="NONE",
        has_bias=False,
        skip_connections=["DenseNet", "ResNet"],
    )
    joined = np.concatenate([X, X @ theta.fc[0].w], -1)
    np.testing.assert_allclose(layer.FProp(theta, X), joined + joined @ theta.fc[1].w)
    assert layer.output_dim == 6


def test_a_net_uses_its_templates():
    layer, _ = _Build(
        layers.FeedForwardNet,
        hidden_layer_dims=[3, 400],
        activation="NONE",
        projection=layers.ProjectionLayer.Params(bias_init=2.0),
        dropout=[layers.DropoutLayer.Params(), layers.DropoutLayer.Params(keep_prob=0.5)],
    )
    _, hidden, outputs = layer.FPropAllLayers(layer.theta, np.zeros([5, 4]))
    np.testing.assert_array_equal(hidden, np.full([5, 3], 2))
    assert 0.4 < np.mean(outputs.numpy() == 0) < 0.6


@pytest.mark.parametrize(
    ("p", "flops"),
    [
        (layers.ProjectionLayer.Params(output_dim=3), 231),
        (layers.ProjectionLayer.Params(output_dim=3, weight_norm=True), 273),
        (layers.ProjectionLayer.Params(output_dim=3, batch_norm=True), 441),
        (layers.FCLayer.Params(output_dim=3, activation="GLU"), 531),
        (layers.FeedForwardNet.Params(hidden_layer_dims=[3, 2]), 334),
    ],
)
def test_counts_flops_as_lingvo_does(p, flops):
    assert p.cls.FPropMeta(p.Set(input_dim=5), Shape([7, 5])).flops == flops


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (layers.FCLayer, {}, "output_dim is not set"),
        (
            layers.FCLayer,
            {"output_dim": 2, "activation": "GLU", "affine_last": True},
            "affine_last",
        ),
        (layers.FeedForwardNet, {"hidden_layer_dims": [2], "activation": []}, "activation has 0"),
        (layers.FeedForwardNet, {"hidden_layer_dims": [2], "skip_connections": "ResNet"}, "4, but"),
    ],
)
def test_refuses_params_that_do_not_fit(cls, settings, message):
    with pytest.raises(ParamsError, match=f"net .*{message}"):
        _Build(cls, **settings)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X[..., :3]], r"input_dim=4\], but has \[2, 3, 3\]"),
        ([X.astype(np.float32)], "must be float64, but is float32"),
        ([X, PADDINGS[..., 0]], r"paddings must have shape .* but has \[2, 3\]"),
        ([X, PADDINGS[:1]], r"paddings must have shape .* but has \[1, 3, 1\]"),
    ],
)
def test_refuses_inputs_that_do_not_fit(inputs, message):
    layer, theta = _Build(layers.FCLayer, output_dim=2)
    with pytest.raises(InputError, match=f"net .*{message}"):
        layer.FProp(theta, *map(tf.constant, inputs))
