import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers
from lingo.core.base import compilation
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 2, 4))
WEIGHTS = RNG.uniform(size=(5, 2))
IDS = RNG.integers(6, size=(5, 2))
PROBABILITIES = RNG.dirichlet(np.ones(6), size=(5, 2))
LABELS = [
    ({"class_ids": IDS}, np.eye(6)[IDS]),
    ({"class_ids": IDS[..., None]}, np.eye(6)[IDS]),
    ({"class_probabilities": PROBABILITIES}, PROBABILITIES),
]


def _Build(cls=layers.SimpleFullSoftmax, **settings):
    """The layer in float64, and a theta of random NumPy weights."""
    p = cls.Params(name="softmax", dtype=tf.float64, input_dim=4, num_classes=6)
    layer, rng = p.Set(**settings).Instantiate(), np.random.default_rng(1)
    return layer, layer.theta.Transform(lambda weight: rng.normal(size=weight.shape))


def _LogProbs(theta):
    logits = X @ theta.weight_0 + theta.bias_0
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize(("labels", "targets"), LABELS)
@pytest.mark.parametrize("chunk_size", [0, 3])
def test_reports_the_cross_entropy(labels, targets, chunk_size):
    layer, theta = _Build(chunk_size=chunk_size)
    xent = -(targets * _LogProbs(theta)).sum(-1)
    expected = {
        "logits": X @ theta.weight_0 + theta.bias_0,
        "log_probs": _LogProbs(theta),
        "per_example_argmax": _LogProbs(theta).argmax(-1),
        "per_example_xent": xent,
        "per_example_weight": WEIGHTS,
        "total_xent": (xent * WEIGHTS).sum(),
        "total_weight": WEIGHTS.sum(),
        "avg_xent": np.average(xent, weights=WEIGHTS),
    }
    actual = layer.FProp(theta, X, WEIGHTS[..., None], **labels)
    assert set(actual) == set(expected)
    for key, value in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (value.shape, value.dtype), key
        np.testing.assert_allclose(actual[key], value, err_msg=key)


def test_with_chunks_the_gradient_never_needs_all_the_logits():
    def Trace(chunk_size):
        layer, _ = _Build(chunk_size=chunk_size)

        def Grad():
            with tf.GradientTape() as tape:
                loss = layer.XentLoss(X, WEIGHTS, IDS).avg_xent
            return tape.gradient(loss, layer.vars.weight_0)

        needed = tf.function(Grad, autograph=False).get_concrete_function().outputs[0]
        pending, seen = [needed.op], set()
        while pending:
            if (op := pending.pop()) not in seen:
                seen.add(op)
                pending += [tensor.op for tensor in op.inputs]
        return [tensor.shape for op in seen for tensor in op.outputs if tensor.shape.rank]

    assert [10, 6] in Trace(0)
    assert [10, 6] not in Trace(5)


@pytest.mark.parametrize("chunk_size", [0, 3])
@pytest.mark.parametrize("fusing", [False, True])
def test_skipping_unweighted_examples_keeps_the_loss_and_its_gradients(chunk_size, fusing):
    layer, theta = _Build(chunk_size=chunk_size, skip_unweighted=True)
    theta = theta.Transform(tf.constant)

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.float64)], autograph=False)
    def Run(weights):
        # If a logit were computed for one of those that do not count, the gradients would be NaN.
        x = tf.where(weights[..., None] > 0, X, np.nan)
        with tf.GradientTape() as tape, compilation.Fusing(fusing):
            tape.watch([x, theta])
            outputs = layer.FProp(theta, x, weights, IDS)
        gradients = tape.gradient(outputs.total_xent, [x, theta.weight_0])
        return outputs.per_example_xent, outputs.per_example_argmax, *gradients

    log_probs = _LogProbs(theta.Transform(np.array))
    for weights in (WEIGHTS * (WEIGHTS > 0.3), WEIGHTS * 0):
        xent, argmax, dx, dw = Run(weights)
        dlogits = (np.exp(log_probs) - np.eye(6)[IDS]) * weights[..., None]
        np.testing.assert_allclose(xent, -(np.eye(6)[IDS] * log_probs).sum(-1) * (weights > 0))
        np.testing.assert_array_equal(argmax, log_probs.argmax(-1) * (weights > 0))
        np.testing.assert_allclose(dx, dlogits @ theta.weight_0.numpy().T)
        np.testing.assert_allclose(dw, np.einsum("abi,abj->ij", X, dlogits))


def test_an_example_of_weight_zero_counts_for_nothing():
    layer, theta = _Build()
    junk, weights = np.stack([X[0, 0], np.full(4, np.nan)]), np.array([1.0, 0.0])
    actual = layer.FProp(theta, junk, weights, [2, 0]).avg_xent
    np.testing.assert_allclose(actual, -_LogProbs(theta)[0, 0, 2])
    assert layer.FProp(theta, junk, weights * 0, [2, 0]).avg_xent == 0


def test_scores_logits_that_it_is_given():
    layer, theta = _Build()
    xent, argmax = layer.XentLossFromLogits(theta, np.log(PROBABILITIES), None, IDS)
    np.testing.assert_allclose(xent, -np.log((PROBABILITIES * np.eye(6)[IDS]).sum(-1)))
    np.testing.assert_array_equal(argmax, PROBABILITIES.argmax(-1))


def test_joins_a_list_of_inputs():
    layer, theta = _Build(use_bias=False)
    for parts in [X], [X[..., :1], X[..., 1:]]:
        np.testing.assert_allclose(layer.Logits(theta, parts), X @ theta.weight_0)


@pytest.mark.parametrize("class_major", [False, True])
def test_shards_hold_consecutive_classes(class_major):
    layer, theta = _Build(num_shards=2, use_num_classes_major_weight=class_major, bias_init=-1.0)
    w = np.hstack([w.T if class_major else w for w in (theta.weight_0, theta.weight_1)])
    np.testing.assert_allclose(layer.Logits(theta, X), X @ w + [*theta.bias_0, *theta.bias_1])
    np.testing.assert_allclose(layer.EmbLookup(theta, IDS), w.T[IDS])
    np.testing.assert_array_equal(layer.vars.bias_1, [-1] * 3)


def test_clips_the_logits_and_then_caps_them():
    layer, theta = _Build(logits_abs_max=2.0, logits_soft_max=1.5, use_bias=False)
    expected = 1.5 * np.tanh(np.clip(X @ theta.weight_0, -2, 2) / 1.5)
    np.testing.assert_allclose(layer.Logits(theta, X), expected)


def test_the_loss_stays_float32_in_half_precision():
    layer, _ = _Build(dtype=tf.float32, fprop_dtype=tf.bfloat16)
    outputs = layer.XentLoss(tf.ones([301, 4]), tf.ones([301]), tf.zeros([301], tf.int32))
    assert (outputs.logits.dtype, outputs.avg_xent.dtype) == (tf.bfloat16, tf.float32)
    assert outputs.total_weight == 301


@pytest.mark.parametrize(("labels", "targets"), LABELS[1:])
@pytest.mark.parametrize(("alpha", "gamma"), [(None, None), (None, 0.5), ([1, 2, 3, 0, 1, 2], 2)])
def test_focal_loss_damps_likely_classes(labels, targets, alpha, gamma):
    layer, theta = _Build(layers.FocalFullSoftmax, focal_loss_alpha=alpha, focal_loss_gamma=gamma)
    factors = np.array(alpha or 1) * (1 - np.exp(_LogProbs(theta))) ** (gamma or 0)
    actual = layer.FProp(theta, X, WEIGHTS, **labels).per_example_xent
    np.testing.assert_allclose(actual, -(factors * targets * _LogProbs(theta)).sum(-1))


def test_focal_loss_has_a_gradient_where_a_class_is_certain():
    layer, theta = _Build(layers.FocalFullSoftmax, focal_loss_gamma=0.5)
    logits = tf.Variable([[200.0, 0, 0, 0, 0, 0]])
    with tf.GradientTape() as tape:
        xent, _ = layer.XentLossFromLogits(theta, logits, None, [0])
    np.testing.assert_allclose(tape.gradient(xent, logits), np.zeros([1, 6]), atol=1e-9)


@pytest.mark.parametrize(
    "sizes", [{}, {"input_dim": 0, "num_classes": 0, "embedding_dim": 4, "vocab_size": 6}]
)
def test_a_shared_softmax_embeds_with_its_weights(sizes):
    layer, theta = _Build(layers.SharedSoftmaxLayer, scale_sqrt_depth=True, chunk_size=4, **sizes)
    own = theta.softmax
    np.testing.assert_allclose(layer.EmbLookup(theta, IDS), 2 * own.weight_0.T[IDS])
    logits = layer.Logits(theta, X)
    np.testing.assert_allclose(logits, X @ own.weight_0 + own.bias_0)
    xent = -(np.eye(6)[IDS] * _LogProbs(own)).sum(-1)
    np.testing.assert_allclose(layer.FProp(theta, X, WEIGHTS, IDS).per_example_xent, xent)
    np.testing.assert_allclose(layer.XentLossFromLogits(theta, logits, None, IDS)[0], xent)
    assert layer.softmax.params.chunk_size == 4
    assert layer.vars.softmax.weight_0.name == "softmax/weight_0/var:0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_shards": 4}, r"num_shards \(4\) must divide num_classes \(6\)"),
        ({"cls": layers.FocalFullSoftmax, "focal_loss_alpha": [1]}, "focal_loss_alpha has 1"),
        ({"cls": layers.SharedSoftmaxLayer, "vocab_size": 5}, "is 6, but vocab_size is 5"),
        ({"cls": layers.SharedSoftmaxLayer, "input_dim": 0}, "input_dim is not set"),
    ],
)
def test_refuses_params_that_do_not_fit(settings, message):
    with pytest.raises(ParamsError, match=f"softmax .*{message}"):
        _Build(**settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, WEIGHTS), "pass class_ids or class_probabilities"),
        ((X[..., 1:], WEIGHTS, IDS), "inputs must have shape"),
        ((X, WEIGHTS.T, IDS), "class_weights must have shape"),
        ((X, WEIGHTS, IDS[:, 0]), "class_ids must have shape"),
        ((X, WEIGHTS, WEIGHTS), "class_ids must be int32 or int64"),
        ((X, WEIGHTS, None, PROBABILITIES[..., 1:]), "class_probabilities .*num_classes=6"),
    ],
)
def test_refuses_inputs_that_do_not_fit(arguments, message):
    layer, theta = _Build()
    with pytest.raises(InputError, match=f"softmax .*{message}"):
        layer.FProp(theta, *arguments)


@pytest.mark.parametrize(("token", "first"), [(None, [0.8, 0.1, 0.1]), (2, [0.4, 0.3, 0.3])])
def test_the_smoother_shares_the_uncertainty_among_the_other_classes(token, first):
    p = layers.UniformLabelSmoother.Params(num_classes=3, uncertainty=0.2, uncertainty_larger=0.6)
    layer = p.Set(token_id_uncertainty_larger=token).Instantiate()
    actual = layer.FPropDefaultTheta([[0.0, 0.0]], [[0, 2]], [[2, 1]])
    np.testing.assert_allclose(actual, [[first, [0.1, 0.1, 0.8]]], atol=1e-7)


def test_the_smoother_needs_other_classes():
    with pytest.raises(ParamsError, match="num_classes must be at least 2"):
        layers.UniformLabelSmoother.Params(num_classes=1).Instantiate()
