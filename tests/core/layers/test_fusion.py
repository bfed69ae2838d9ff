"""Fused kernels give the outputs and gradients of the plain ops, which are tested against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import (
    batch_major_attention,
    builder_layers,
    layers,
    recurrent,
    rnn_cell,
    rnn_layers,
)
from lingo.core.base import compilation, precision, random_streams
from lingo.core.layers.bernoulli import Bernoulli
from lingo.core.layers.softmax.cross_entropy import SparseCrossEntropy
from lingo.core.py_utils import NestedMap
from lingo.errors import UserError

RNG = np.random.default_rng(0)


def Normal(*shape):
    return tf.constant(RNG.normal(size=shape), tf.float32)


def Traced(layer, run, inputs, fuse):
    """`run(theta, inputs)` and the gradients of a projection of it, as a graph."""

    @tf.function(autograph=False)
    def Step(inputs):
        with compilation.Fusing(fuse), tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = [tf.cast(x, tf.float32) for x in tf.nest.flatten(run(layer.theta, inputs))]
            loss = sum(
                tf.reduce_sum(x * tf.random.stateless_normal(x.shape, [1, 2])) for x in outputs
            )
        return outputs + tape.gradient(loss, tf.nest.flatten(inputs) + layer.vars.Flatten())

    return Step.get_concrete_function(inputs)


def HasKernels(function):
    return any(f.attr["_XlaMustCompile"].b for f in function.graph.as_graph_def().library.function)


def AssertFusedEqualsPlain(params, run, inputs, tolerance=2e-5):
    layer = params.Set(name="layer").Instantiate()
    for variable in layer.vars.Flatten():
        variable.assign(0.2 * Normal(*variable.shape))
    fused, plain = (
        Traced(layer, lambda theta, x: run(layer, theta, x), inputs, fuse) for fuse in (True, False)
    )
    assert HasKernels(fused) and not HasKernels(plain)
    for got, want in zip(fused(inputs), plain(inputs), strict=True):
        assert np.isfinite(want).all() and np.abs(want).max() > 0
        np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max())


@pytest.mark.parametrize("cls", [layers.LayerNorm, layers.RMSNorm])
def test_norm(cls):
    AssertFusedEqualsPlain(cls.Params(input_dim=64), cls.FProp, 3 + Normal(4, 64, 64))


def test_cross_entropy_also_of_large_logits():
    ids, weights = RNG.integers(256, size=(8, 8)), RNG.random((8, 8))
    AssertFusedEqualsPlain(
        layers.SimpleFullSoftmax.Params(input_dim=8, num_classes=256),
        lambda layer, theta, x: layer.FProp(theta, x, weights, ids).per_example_xent,
        Normal(8, 8, 8) * tf.constant([1.0] * 7 + [300.0])[:, None],
    )


@pytest.mark.parametrize("bad", [-1, 256])
def test_cross_entropy_refuses_a_class_out_of_range(bad):
    layer = layers.SimpleFullSoftmax.Params(name="s", input_dim=8, num_classes=256).Instantiate()
    x, ids = Normal(64, 8), tf.fill([64], bad)
    step = Traced(layer, lambda theta, x: layer.FProp(theta, x, tf.ones(64), ids).avg_xent, x, True)
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(x)


@pytest.mark.parametrize("options", [{}, {"atten_extra_logit": 0.5, "num_kv_heads": 2}])
def test_attention(options):
    paddings = 1 - tf.sequence_mask([32, 20, 5, 1], 32, tf.float32)
    AssertFusedEqualsPlain(
        batch_major_attention.MultiHeadedAttention.Params(
            input_dim=8, hidden_dim=8, num_heads=4, use_bias=False, **options
        ),
        lambda layer, theta, x: layer.FProp(theta, x, x, x, paddings, causal=True),
        Normal(4, 32, 8),
    )


def test_attention_where_a_row_sees_no_key():
    paddings = 1 - tf.sequence_mask([32, 20, 5, 0], 32, tf.float32)
    AssertFusedEqualsPlain(
        batch_major_attention.MultiHeadedAttention.Params(
            input_dim=8, hidden_dim=8, num_heads=4, use_bias=False
        ),
        lambda layer, theta, x: layer.FProp(theta, x, x, x, paddings),
        Normal(4, 32, 8),
    )


def test_attention_in_bfloat16():
    AssertFusedEqualsPlain(
        batch_major_attention.MultiHeadedAttention.Params(
            input_dim=8, hidden_dim=8, num_heads=4, use_bias=False, fprop_dtype=tf.bfloat16
        ),
        lambda layer, theta, x: layer.FProp(theta, x, x, x, None, causal=True),
        Normal(4, 32, 8),
        tolerance=2**-5,
    )


def test_cross_entropy_in_bfloat16():
    ids = RNG.integers(256, size=128)
    AssertFusedEqualsPlain(
        layers.SimpleFullSoftmax.Params(input_dim=8, num_classes=256, fprop_dtype=tf.bfloat16),
        lambda layer, theta, x: layer.FProp(theta, x, tf.ones(128), ids).per_example_xent,
        Normal(128, 8),
        tolerance=2**-6,
    )


@pytest.mark.parametrize(
    ("params", "shape"),
    [
        (layers.FCLayer.Params(input_dim=2, output_dim=8, activation="NONE"), [4096, 2]),
        (builder_layers.BiasLayer.Params(dims=8), [4096, 8]),
        (
            layers.Conv2DLayer.Params(
                filter_shape=(1, 1, 2, 8),
                filter_stride=(1, 1),
                bias=True,
                batch_norm=False,
                activation="NONE",
            ),
            [16, 16, 16, 2],
        ),
    ],
)
@pytest.mark.parametrize("fuse", [False, True])
def test_the_gradient_of_a_bias_in_bfloat16_counts_every_row(params, shape, fuse):
    layer = params.Copy().Set(name="layer", fprop_dtype=tf.bfloat16).Instantiate()

    @tf.function(autograph=False)
    def Gradient(x):
        with compilation.Fusing(fuse), tf.GradientTape() as tape:
            outputs = tf.nest.flatten(layer.FPropDefaultTheta(x))[0]
        return tape.gradient(outputs, layer.vars.b)

    np.testing.assert_array_equal(Gradient(Normal(*shape)), np.full(8, 4096))


def test_the_gradient_of_a_tied_embedding_in_bfloat16_counts_every_token():
    p = layers.SimpleFullSoftmax.Params(input_dim=2, num_classes=3, fprop_dtype=tf.bfloat16)
    layer = p.Set(name="layer").Instantiate()
    with tf.GradientTape() as tape:
        rows = layer.EmbLookup(layer.theta, tf.ones([64, 64], tf.int32))
    np.testing.assert_array_equal(tape.gradient(rows, layer.vars.weight_0), [[0, 4096, 0]] * 2)


def test_the_gradient_of_a_recurrent_weight_in_bfloat16_counts_every_step():
    def Add(theta, state, inputs):
        return NestedMap(y=theta.w * inputs.x), NestedMap()

    @tf.function(autograph=False)
    def Gradient(w):
        inputs = NestedMap(x=tf.ones([1024], w.dtype))
        with tf.GradientTape() as tape:
            tape.watch(w)
            states, _ = recurrent.Recurrent(NestedMap(w=w), NestedMap(y=w * 0), inputs, Add)
        return tape.gradient(states.y, w)

    assert float(Gradient(tf.ones([], tf.bfloat16))) == 1024


def test_lstm_with_masks_of_unknown_shape():
    cell = rnn_cell.LSTMCellSimple.Params(num_input_nodes=5, num_output_nodes=32)
    segments = tf.Variable(np.cumsum(RNG.random((12, 16, 1)) < 0.3, axis=0), shape=[None, None, 1])
    AssertFusedEqualsPlain(
        rnn_layers.FRNN.Params(cell=cell, packed_input=True),
        lambda layer, theta, x: layer.FProp(theta, x, None, None, segments),
        Normal(12, 16, 5),
    )


@pytest.mark.parametrize(("shape", "chance"), [([3, 5467], 0.9), ([1 << 14], 0.01)])
def test_a_fused_mask_has_the_bits_of_tensorflows_own_generator(shape, chance):
    def Masks(seed):
        with compilation.Fusing():
            return Bernoulli(tf.constant(shape), seed, chance)

    fused = tf.function(Masks).get_concrete_function(tf.TensorSpec([2], tf.int64))
    assert HasKernels(fused)
    for seed in tf.constant([[0, 0], [-1, 2**32 - 1], *RNG.integers(-(2**63), 2**63, (4, 2))]):
        np.testing.assert_array_equal(fused(seed), Bernoulli(tf.constant(shape), seed, chance))


@pytest.mark.parametrize(
    ("options", "masked", "batch"),
    [
        ({}, False, 16),
        ({"forget_gate_bias": 1.0, "cell_value_cap": 0.4, "output_nonlinearity": False}, True, 16),
        ({"couple_input_forget_gates": True, "enable_lstm_bias": False}, True, 51),  # Three loops.
    ],
)
def test_lstm(options, masked, batch):
    time, width = 12, 32
    padded = RNG.random((time, batch, 1)) < 0.3
    padded[[0, -2, -1]] = True  # Steps that the plain loop skips.
    segments = np.cumsum(RNG.random((time, batch, 1)) < 0.3, axis=0)
    cell = rnn_cell.LSTMCellSimple.Params(num_input_nodes=5, num_output_nodes=width, **options)

    def Run(layer, theta, inputs):
        if not masked:
            return layer.FProp(theta, inputs.x, None, inputs.state0)
        x = tf.where(padded, np.nan, inputs.x)
        return layer.FProp(theta, x, padded, inputs.state0, segments)

    state0 = NestedMap(c=Normal(batch, width), m=Normal(batch, width))
    inputs = NestedMap(x=Normal(time, batch, 5), state0=state0)
    AssertFusedEqualsPlain(rnn_layers.FRNN.Params(cell=cell, packed_input=masked), Run, inputs)


def test_lstm_in_bfloat16():
    cell = rnn_cell.LSTMCellSimple.Params(num_input_nodes=5, num_output_nodes=32)
    AssertFusedEqualsPlain(
        rnn_layers.FRNN.Params(cell=cell, fprop_dtype=tf.bfloat16),
        lambda layer, theta, x: layer.FProp(theta, x, None),
        Normal(8, 16, 5),
        tolerance=2**-5,  # A few roundings of bfloat16's 8 bits.
    )


def Repeat(body):
    return builder_layers.RepeatLayer.Params(name="repeat", body=body, repeat=2)


def Remat(body):
    return builder_layers.RematerializationLayer.Params(name="remat", body=body)


def NormAndLstm():
    cell = rnn_cell.LSTMCellSimple.Params(num_input_nodes=64, num_output_nodes=64)
    return builder_layers.SequentialLayer.Params(
        name="body",
        sub=[
            layers.LayerNorm.Params(input_dim=64),
            builder_layers.FnLayer.Params(fn=lambda x: (x, None)),
            rnn_layers.FRNN.Params(cell=cell),
            builder_layers.FirstNLayer.Params(n=1),
        ],
    )


@pytest.mark.parametrize("wrap", [Repeat, lambda body: Repeat(Remat(body))])
def test_kernels_within_a_loop_and_recomputed(wrap):
    AssertFusedEqualsPlain(
        wrap(NormAndLstm()), lambda layer, theta, x: layer.FProp(theta, x), Normal(4, 64, 64)
    )


def test_a_fused_loop_leaves_later_masks_as_they_were():
    def Run(layer, theta, x):
        with random_streams.GlobalStepContext(3):
            return layer.FProp(theta, x)

    p = NormAndLstm()
    p.sub = [*p.sub, Repeat(layers.DropoutLayer.Params(keep_prob=0.5))]
    AssertFusedEqualsPlain(p, Run, Normal(4, 64, 64))


def test_cross_entropy_with_smoothing():
    ids = RNG.integers(256, size=128)
    AssertFusedEqualsPlain(
        layers.SimpleFullSoftmax.Params(input_dim=8, num_classes=256),
        lambda layer, theta, x: SparseCrossEntropy(layer.Logits(theta, x), ids, smoothing=0.3),
        Normal(128, 8),
    )


def test_the_gradient_of_cross_entropy_in_a_session():
    logits, ids = RNG.normal(size=(64, 256)).astype(np.float32), RNG.integers(256, size=64)
    with tf.Graph().as_default(), tf.compat.v1.Session() as sess, compilation.Fusing():
        x = tf.constant(logits)
        assert compilation.ShouldFuse(x)
        [gradient] = sess.run(tf.gradients(SparseCrossEntropy(x, ids), x))
    probs = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(gradient, probs - np.eye(256)[ids], atol=1e-6)


def test_cross_entropy_in_chunks():
    ids, weights = RNG.integers(256, size=190), RNG.random(190)
    AssertFusedEqualsPlain(
        layers.SimpleFullSoftmax.Params(input_dim=8, num_classes=256, chunk_size=64),
        lambda layer, theta, x: layer.FProp(theta, x, weights, ids).per_example_xent,
        Normal(190, 8),
    )


def test_a_gradient_of_a_gradient_is_refused_unless_it_is_stopped():
    layer = NormAndLstm().Instantiate()

    def Penalty(between):
        def Run(theta, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer.FProp(theta, x)
            return layer.FProp(theta, x + between(tape.gradient(y, x)))

        return Traced(layer, Run, Normal(4, 64, 64), fuse=True)

    assert HasKernels(Penalty(tf.stop_gradient))
    with pytest.raises(UserError, match="fuse_kernels"):
        Penalty(tf.identity)


def test_what_is_small_or_of_unknown_shape_is_not_fused():
    layer = layers.LayerNorm.Params(name="ln", input_dim=64).Instantiate()

    def Run(x):
        with compilation.Fusing():
            return layer.FPropDefaultTheta(x)

    for shape, is_fused in (([1024, 64], True), ([4, 64], False), ([None, 64], False)):
        assert HasKernels(tf.function(Run).get_concrete_function(tf.TensorSpec(shape))) == is_fused


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("rows", [512, 1024])
def test_a_projection_to_a_multiple_of_1024_avoids_the_slow_product(rows, has_bias):
    layer = layers.ProjectionLayer.Params(
        name="wide", input_dim=32, output_dim=1024, has_bias=has_bias, activation="NONE"
    ).Instantiate()
    x = Normal(rows, 32)
    step = Traced(layer, layer.FProp, x, fuse=True)
    products = [op for op in step.graph.get_operations() if op.type == "MatMul"]
    assert products and not any(op.get_attr("transpose_b") for op in products)

    w, dy = layer.vars.w.numpy(), tf.random.stateless_normal([rows, 1024], [1, 2]).numpy()
    dbias = [dy.sum(0)] if has_bias else []
    expected = [x.numpy() @ w, dy @ w.T, *dbias, x.numpy().T @ dy]
    for got, want in zip(step(x), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5 * np.abs(want).max())


@pytest.mark.parametrize(("flags", "is_padded"), [({"avx2"}, True), ({"avx512f"}, False)])
@pytest.mark.parametrize("dims", [(32, 1024), (1024, 32), (1024, 1024)])
def test_a_weight_gradient_pads_aligned_rows_apart(monkeypatch, dims, flags, is_padded):
    monkeypatch.setattr(precision, "CpuFlags", lambda: flags)
    layer = layers.ProjectionLayer.Params(
        name="wide", input_dim=dims[0], output_dim=dims[1], activation="NONE"
    ).Instantiate()
    x = Normal(1024, dims[0])
    step = Traced(layer, layer.FProp, x, fuse=True)
    assert any(op.type == "Pad" for op in step.graph.get_operations()) == is_padded

    w, dy = layer.vars.w.numpy(), tf.random.stateless_normal([1024, dims[1]], [1, 2]).numpy()
    for got, want in zip(step(x), [x.numpy() @ w, dy @ w.T, x.numpy().T @ dy], strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5 * np.abs(want).max())


@pytest.mark.parametrize("rows", [512, 1024])
def test_a_penalty_on_a_wide_projections_gradient_reaches_its_weights(rows):
    p = layers.ProjectionLayer.Params(name="wide", input_dim=32, output_dim=1024, activation="NONE")
    layer = p.Instantiate()

    @tf.function(autograph=False)
    def Step(x):
        with compilation.Fusing(), tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = layer.FProp(layer.theta, x)
            penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return outer.gradient(penalty, layer.vars.w)

    # Each row of the inner gradient is the sums of the rows of `w`.
    expected = np.broadcast_to(2 * rows * layer.vars.w.numpy().sum(1, keepdims=True), [32, 1024])
    np.testing.assert_allclose(Step(Normal(rows, 32)), expected, atol=1e-4 * np.abs(expected).max())
