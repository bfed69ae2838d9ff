import threading

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import (
    base_layer,
    batch_major_attention,
    builder_layers,
    cluster_factory,
    gpipe,
    layers,
    optimizer,
    py_utils,
    tshape,
)
from lingo.core.base import updates
from lingo.core.py_utils import NestedMap
from tests.slow import SlowExcept

RNG = np.random.default_rng(0)


class Counter(base_layer.Accumulator):
    def DefaultValue(self):
        return tf.constant(0.0)


class CountedConv(base_layer.BaseLayer):
    def __init__(self, params):
        super().__init__(params)
        conv = layers.Conv2DLayer.Params(filter_shape=(3, 3, 1, 1), filter_stride=(1, 1))
        self.CreateChild("conv", conv.Set(batch_norm=False))
        self.RegisterAccumulator("calls", Counter())

    def FProp(self, theta, x):
        self.accumulators.calls.SetValue(self.accumulators.calls.GetValue() + 1)
        return self.conv.FProp(theta.conv, x)[0]

    @classmethod
    def FPropMeta(cls, p, x):
        return NestedMap(flops=1, out_shapes=(x,))


def Convolutions(splits, is_automatic):
    convs = [CountedConv.Params(name=f"layer_{i}") for i in range(16)]
    if is_automatic:
        sequence = builder_layers.SequentialLayer.Params(name="all", sub=convs)
        return gpipe.PartitionSequentialLayers(sequence, splits, tshape.Shape([16, 8, 8, 1]))
    size = 16 // splits
    cells = [
        gpipe.FeatureExtractionLayer.Params(
            name=f"split_{i}", sub=convs[i * size :][:size], num_act_inputs=1, num_act_outputs=1
        )
        for i in range(splits)
    ]
    cells[0].sub.append(gpipe.FetchLayer.Params(name="fetch"))
    cells[0].Set(act_fetch_layers=["fetch"], num_act_inputs=0)
    return cells


@pytest.mark.parametrize("is_automatic", [False, True])
@pytest.mark.parametrize("splits", SlowExcept([1, 2, 4], 2))
def test_the_golden_gradient_norm_and_counts(splits, is_automatic):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.random.set_seed(1245)
        inputs = tf.random.uniform([16, 8, 8, 1], seed=12345)
        net = gpipe.PipeliningLayer.Params(
            name="pipeline",
            num_micro_batches=8,
            cell_tpl=Convolutions(splits, is_automatic),
            params_init=py_utils.WeightInit.Constant(0.1),
        ).Instantiate()
        outputs = net.FPropDefaultTheta(inputs)
        if not is_automatic:
            outputs, fetched = outputs
            assert fetched.shape == (16, 8, 8, 1)
        norm = tf.linalg.global_norm(tf.gradients(tf.reduce_mean(outputs), net.vars.Flatten()))
        session.run(tf.compat.v1.global_variables_initializer())
        norm, counts = session.run([norm, net.GetAccumulatorValues().Flatten()])
    assert norm == pytest.approx(0.268087, abs=1e-6)
    assert counts == [8 if splits > 1 else 1] * 16


def Pipeline(*cells, **options):
    return gpipe.PipeliningLayer.Params(name="p", cell_tpl=list(cells), **options).Instantiate()


def Fn(fn):
    return builder_layers.FnLayer.Params(fn=fn)


def Rows(x):
    """Each row becomes the number of rows that it came with."""
    return tf.fill(tf.shape(x), tf.shape(x)[0])


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"num_micro_batches": 3}, [3, 3, 3, 2, 2, 2, 2]),
        ({"num_micro_batches": 9}, [1] * 7),
        ({"micro_batch_size": 4}, [4, 4, 4, 4, 3, 3, 3]),
    ],
)
def test_a_batch_need_not_divide(options, sizes):
    net = Pipeline(Fn(tf.identity), Fn(Rows), **options)
    assert net.FPropDefaultTheta(tf.zeros(7)).numpy().tolist() == sizes


def test_a_batch_of_unknown_size():
    net = Pipeline(Fn(tf.identity), Fn(Rows), num_micro_batches=2)
    run = tf.function(net.FPropDefaultTheta, input_signature=[tf.TensorSpec([None])])
    assert run(tf.zeros(3)).numpy().tolist() == [2, 2, 1]


class Scaled(base_layer.BaseLayer):
    def FProp(self, theta, inputs, scale):
        return NestedMap(inputs, x=tf.cumsum(inputs.x) * scale)


def test_nested_maps_with_time_first_and_keywords():
    x = RNG.normal(size=(3, 4))
    cells = [Scaled.Params(), Scaled.Params()]
    net = Pipeline(*cells, num_micro_batches=2, batch_dim=1, nested_map_fprop=True)
    inputs = NestedMap(x=x, ids=tf.ones([3, 4], tf.int32), mask=None)
    outputs = net.FPropDefaultTheta(inputs, scale=tf.constant(2, tf.float64))
    np.testing.assert_allclose(outputs.x, 4 * x.cumsum(0).cumsum(0))
    assert outputs.ids.shape == (3, 4) and outputs.mask is None
    with pytest.raises(ValueError, match="must be one NestedMap"):
        net.FPropDefaultTheta(x)


@pytest.mark.parametrize(
    ("last", "options", "rows", "message"),
    [
        (tf.add, {"micro_batch_size": 1, "num_micro_batches": 8}, 16, "not the batch size, 16"),
        (tf.add, {}, 4, r"one batch size along axis 0, but have \[4, 16\]"),
        (lambda x, y: tf.reduce_sum(x), {}, 16, "take the mean after the pipeline"),
    ],
)
def test_bad_batches(last, options, rows, message):
    net = Pipeline(Fn(lambda *xs: xs), Fn(last), **options)
    with pytest.raises(ValueError, match=message):
        net.FPropDefaultTheta(tf.zeros(16), tf.zeros(rows))


def test_each_micro_batch_has_its_own_dropout_in_both_passes_and_its_own_statistics():
    norm = layers.BatchNormLayer.Params(dim=1)
    net = Pipeline(layers.DropoutLayer.Params(keep_prob=0.5), Fn(tf.identity), num_micro_batches=2)
    normed = Pipeline(Fn(tf.identity), norm, num_micro_batches=2)

    @tf.function
    def Step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = net.FPropDefaultTheta(x)
        with updates.CollectUpdates() as asked:
            normed.FPropDefaultTheta(tf.constant([[1.0], [3.0], [10.0], [20.0]]))
        return y, tape.gradient(y, x), [u.value[0] for u in asked if "mean" in u.variable.name]

    y, gradient, means = Step(tf.ones([2, 64]))
    np.testing.assert_array_equal(y, gradient)
    assert np.any(y[0] != y[1])
    assert means == [2, 15]


def test_stages_overlap_in_both_passes():
    """The first stage's second micro-batch and the second stage's first wait for each other."""
    meeting = threading.Barrier(2, timeout=60)

    def Stage(row, is_backward):
        def Wait(x):
            if x[0] == row:
                meeting.wait()
            return x

        def Call(x):
            return tf.ensure_shape(tf.numpy_function(Wait, [x], x.dtype, stateful=False), x.shape)

        if is_backward:
            return Fn(tf.custom_gradient(lambda x: (tf.identity(x), Call)))
        return Fn(Call)

    rows = tf.constant([0.0, 1.0])
    with cluster_factory.ForTestingWorker(cpus=2, split_size=2):
        forward = Pipeline(Stage(1, False), Stage(0, False), num_micro_batches=2)
        np.testing.assert_array_equal(tf.function(forward.FPropDefaultTheta)(rows), rows)
        backward = Pipeline(Stage(1, True), Stage(0, True), num_micro_batches=2)

        @tf.function
        def Gradient(x):
            return tf.gradients(backward.FPropDefaultTheta(x), x, rows)[0]

        np.testing.assert_array_equal(Gradient(rows), rows)


def Stack(**options):
    return batch_major_attention.StackedTransformerLayers.Params(
        name="stack", num_layers=3, mdl_dim=4, hidden_dim=8, num_atten_heads=2, **options
    )


def test_a_pipelined_transformer_is_the_plain_one_on_other_devices():
    x = tf.constant(RNG.normal(size=(4, 3, 4)), tf.float32)
    paddings = 1 - tf.sequence_mask([3, 2, 3, 1], 3, tf.float32)

    def Step(stack):
        with tf.GradientTape() as tape:
            y, _, each = stack.FPropDefaultTheta(x, paddings, collect_per_layer_output=True)
            loss = tf.reduce_sum(y * x)
        return [y, *each, *tape.gradient(loss, stack.vars.Flatten())]

    plain = Stack().Instantiate()
    with cluster_factory.ForTestingWorker(cpus=2, split_size=2):
        piped = Stack(num_stages=2, num_micro_batches=2).Instantiate()
        adam = optimizer.Adam.Params().Instantiate()
        adam.Prepare(piped.Weights())
        step = tf.function(Step, autograph=False).get_concrete_function(piped)
    for got, want in zip(step(piped), Step(plain), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert [w.name for w in piped.Weights()] == [w.name for w in plain.Weights()]
    for layer, device in zip(piped.x_layers, ["CPU:0", "CPU:0", "CPU:1"], strict=True):
        for weight in layer.Weights():
            assert weight.variable.device.endswith(device)
            assert adam.state[f"{weight.name}/Adam"].device.endswith(device)
    calls = [op for op in step.graph.get_operations() if "PartitionedCall" in op.type]
    devices = [op.device[-5:] for op in calls]
    assert devices.count("CPU:0") == devices.count("CPU:1") == 6  # Forward, again and backward.


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_stages": 4}, "num_layers only 3"), ({"num_micro_batches": 2}, "Set num_stages")],
)
def test_bad_stacks(options, message):
    with pytest.raises(ValueError, match=message):
        Stack(**options).Instantiate()
