"""Repeat, SoftCond and Rematerialization, with bodies that draw, count and keep averages."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_layer, cluster_factory, layers, py_utils
from lingo.core import builder_layers as b
from lingo.core.base.updates import ApplyUpdates, CollectUpdates
from lingo.core.base_layer import InputError
from lingo.core.py_utils import NestedMap

FC = layers.FCLayer.Params(name="fc", input_dim=3, output_dim=3, activation="TANH")
NORM = layers.BatchNormLayer.Params(name="bn", dim=3, decay=0.5)
DROPOUT = layers.DropoutLayer.Params(keep_prob=0.5)
X = np.random.default_rng(0).standard_normal([6, 3], np.float32)

MODES = {
    "eager": lambda fn: fn,
    "function": lambda fn: tf.function(fn, autograph=False),
    "xla": lambda fn: tf.function(fn, autograph=False, jit_compile=True),
}
every_mode = pytest.mark.parametrize("compiled", MODES.values(), ids=MODES)


class Total(base_layer.Accumulator):
    def DefaultValue(self):
        return tf.zeros([])


class Summing(base_layer.BaseLayer):
    """Adds the sum of its inputs to an accumulator."""

    def __init__(self, params):
        super().__init__(params)
        self.RegisterAccumulator("total", Total())

    def FProp(self, theta, x):
        total = self.accumulators.total
        total.SetValue(total.GetValue() + tf.reduce_sum(x))
        return x


def Build(p):
    return p.Copy().Set(name="top").Instantiate()


def Remat(body):
    return b.RematerializationLayer.Params(body=body)


def Train(layer, compiled):
    """One step's forward and backward pass, and its updates."""

    def Step(x):
        with CollectUpdates() as updates:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer.FPropDefaultTheta(x)
            gradient = tape.gradient(y, x)
        ApplyUpdates(updates)
        return gradient

    compiled(Step)(tf.constant(X))


@pytest.mark.parametrize(
    "options", [{}, {"unroll": "always"}, {"per_layer_vars": True}], ids=lambda o: str([*o])
)
def test_repeat_applies_each_copy_in_turn(options):
    layer = Build(b.RepeatLayer.Params(body=FC, repeat=3, **options))
    w = layer.vars
    expected = X
    for matrix in [copy.w for copy in w.values()] if "body" not in w else tf.unstack(w.body.w):
        expected = np.tanh(expected @ matrix.numpy())
    np.testing.assert_allclose(layer.FPropDefaultTheta(X), expected, atol=1e-6)


@pytest.mark.parametrize(("unroll", "loops"), [("never", 2), ("eval_only", 1), ("always", 0)])
def test_repeat_loops_unless_unrolled(unroll, loops):
    layer, found = Build(b.RepeatLayer.Params(body=FC, repeat=2, unroll=unroll)), 0
    for do_eval in (False, True):
        with cluster_factory.SetEval(do_eval):
            graph = tf.function(lambda: layer.FPropDefaultTheta(X)).get_concrete_function().graph
        found += sum("While" in op.type for op in graph.get_operations())
    assert found == loops


def test_repeat_passes_maps_and_none():
    body = b.FnLayer.Params(fn=lambda m, none: (NestedMap(x=2 * m.x, n=m.n + 1), none))
    layer = Build(b.RepeatLayer.Params(body=body, repeat=3))
    m, none = tf.function(layer.FPropDefaultTheta)(NestedMap(x=X, n=tf.constant(0)), None)
    np.testing.assert_array_equal(m.x, 8 * X)
    assert (m.n, none) == (3, None)


def test_repeat_refuses_a_body_that_changes_the_shape():
    layer = Build(b.RepeatLayer.Params(body=FC.Copy().Set(output_dim=2), repeat=2))
    with pytest.raises(InputError, match=r"like \(float32\(6, 3\),\), but is \(float32\(6, 2\),\)"):
        layer.FPropDefaultTheta(X)


@every_mode
def test_each_repeat_has_its_own_mask_looped_or_not(compiled):
    def Masked(unroll):
        layer = Build(b.RepeatLayer.Params(body=DROPOUT, repeat=3, unroll=unroll))
        with py_utils.GlobalStepContext(1):
            return compiled(layer.FPropDefaultTheta)(tf.ones([4000])).numpy()

    assert np.mean(Masked("never") > 0) == pytest.approx(0.5**3, abs=0.03)
    np.testing.assert_array_equal(Masked("never"), Masked("always"))


@every_mode
@pytest.mark.parametrize("unroll", ["never", "always"])
def test_repeat_updates_each_copys_statistics(compiled, unroll):
    shift = b.FnLayer.Params(fn=lambda x: 3 * x + 2)
    inner = b.RepeatLayer.Params(body=b.SequentialLayer.Params(sub=[NORM, shift]), repeat=2)
    layer = Build(b.RepeatLayer.Params(body=Remat(inner), repeat=2, unroll=unroll))
    Train(layer, compiled)
    x, found = X, layer.vars.body.body.body.bn
    for at in np.ndindex(2, 2):
        np.testing.assert_allclose(found.moving_mean[at], x.mean(0) / 2, atol=1e-5)
        np.testing.assert_allclose(found.moving_variance[at], (1 + x.var(0)) / 2, rtol=1e-5)
        x = 3 * (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3) + 2


def test_soft_cond_keeps_statistics_unblended():
    layer = Build(b.SoftCondLayer.Params(body=NORM.Copy().Set(decay=0), num_experts=4, cond_dim=3))
    Train(layer, MODES["eager"])
    trained = layer.FPropDefaultTheta(X)
    with cluster_factory.SetEval(True):
        np.testing.assert_allclose(layer.FPropDefaultTheta(X), trained, atol=1e-5)


def test_soft_cond_finds_its_condition_in_a_map():
    body = b.GraphLayer.Params(input_endpoints=["i"], output_endpoints=["y"], sub=[("i.x->y", FC)])
    layer = Build(b.SoftCondLayer.Params(body=body, num_experts=2, cond_dim=3))
    shares = 1 / (1 + np.exp(-X.mean(0) @ layer.vars.w.numpy()))
    expected = np.tanh(X @ np.tensordot(shares, layer.vars.body.fc.w.numpy(), 1))
    y = layer.FPropDefaultTheta(NestedMap(padding=tf.zeros([6]), x=X))
    np.testing.assert_allclose(y, expected, atol=1e-6)
    with pytest.raises(InputError, match="must hold one tensor"):
        layer.FPropDefaultTheta(NestedMap(x=X, other=X))


@every_mode
@pytest.mark.parametrize(
    ("p", "calls"),
    [
        (Remat(Summing.Params()), 1),
        (b.RepeatLayer.Params(body=Remat(Summing.Params()), repeat=3), 3),
    ],
    ids=["remat", "repeat"],
)
def test_accumulators_count_each_call_once_and_have_gradients(compiled, p, calls):
    layer = Build(p)

    def Step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            layer.FPropDefaultTheta(x)
            (total,) = layer.GetAccumulatorValues().Flatten()
        return tape.gradient(total, x), layer.GetAccumulatorValues().Flatten()

    gradient, totals = compiled(Step)(tf.ones([5]))
    np.testing.assert_array_equal(totals, [5 * calls])
    np.testing.assert_array_equal(gradient, [calls] * 5)


@every_mode
@pytest.mark.parametrize("do_eval", [False, True])
def test_the_second_pass_has_the_first_ones_mask_and_mode(compiled, do_eval):
    layer = Build(Remat(DROPOUT))

    def Step(x):
        with tf.GradientTape() as tape, cluster_factory.SetEval(do_eval):
            tape.watch(x)
            y = layer.FPropDefaultTheta(x)
        with cluster_factory.SetEval(not do_eval):
            return y, tape.gradient(y, x)

    y, gradient = compiled(Step)(tf.ones([64]))
    assert set(y.numpy()) == ({1} if do_eval else {0, 2})
    np.testing.assert_array_equal(gradient, y)


@every_mode
def test_rematerialize_takes_any_nest_and_variables_that_it_closes_over(compiled):
    scale, table = tf.Variable(3.0), tf.Variable([1.0, 2, 4])

    def Lookup(m, none, label):
        return NestedMap(y=scale * tf.gather(m.table, m.ids) ** 2, ids=m.ids), none, label

    def Step():
        with tf.GradientTape() as tape:
            given = NestedMap(table=table, ids=tf.constant([2, 0]))
            m, *rest = b.Rematerialize(Lookup, given, None, "label")
        assert rest == [None, "label"]
        return [tf.convert_to_tensor(g) for g in tape.gradient(m.y, [scale, table])]

    of_scale, of_table = compiled(Step)()
    assert of_scale == 17
    np.testing.assert_array_equal(of_table, [6, 0, 24])


PEAK_MEMORY = """
import re
import tensorflow as tf
from lingo.core import builder_layers as b, layers

steps = [b.MapLayer.Params(fn=tf.sin), layers.DropoutLayer.Params(keep_prob=0.9)]
block = b.SequentialLayer.Params(sub=steps * 3)
x = tf.ones([2**21])
# Not ru_maxrss, which starts at the size of the parent process.
Peak = lambda: int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
tf.function(tf.sin)(x)
start = Peak()
for body in b.RematerializationLayer.Params(body=block), block:  # The peak can only rise.
    layer = b.SequentialLayer.Params(name="net", sub=[body] * 10).Instantiate()

    @tf.function(autograph=False)
    def Gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(layer.FPropDefaultTheta(x) ** 2)
        return tape.gradient(loss, x)

    Gradient(x)
    print(Peak() - start)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_rematerialization_at_least_halves_the_peak_memory():
    # Or glibc holds on to freed tensors, and the peak tells of its habits as much as of ours.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "1000000"}
    done = subprocess.run(
        [sys.executable, "-c", PEAK_MEMORY], env=env, capture_output=True, text=True, check=True
    )
    recomputed, kept = map(int, done.stdout.split())
    assert recomputed < kept / 2


def test_recomputed_ops_are_named_after_their_layer():
    layer = Build(Remat(FC))
    graph = MODES["function"](lambda: Train(layer, MODES["eager"])).get_concrete_function().graph
    products = [op.name for op in graph.get_operations() if op.type == "MatMul"]
    assert len(products) > 2 and all("top/fc/" in name for name in products)
