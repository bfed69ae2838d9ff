"""Mixed precision, loss scaling and XLA in the training step."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_input_generator, base_layer, base_model, layers, optimizer
from lingo.core.model import training
from lingo.core.runtime.checkpointer import Checkpointer
from tests.slow import SlowExcept

RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 4)).astype(np.float32)
LABELS = np.argmax(X[:, :3], axis=1).astype(np.int32)


class Input(base_input_generator.BaseInputGenerator):
    def Dataset(self):
        return tf.data.Dataset.from_tensor_slices({"x": X, "y": LABELS}).batch(32).repeat()


class Total(base_layer.Accumulator):
    def DefaultValue(self):
        return tf.constant(0.0)


class Block(base_layer.BaseLayer):
    """Has all that must get out of a compiled block: statistics, masks and an accumulator."""

    class Params(base_layer.BaseLayer.Params):
        keep_prob: float = 1.0

    def __init__(self, params):
        super().__init__(params)
        self.CreateChild("fc", layers.FCLayer.Params(input_dim=4, output_dim=8, has_bias=False))
        self.CreateChild("bn", layers.BatchNormLayer.Params(dim=8, decay=0.5))
        self.CreateChild("drop", layers.DropoutLayer.Params(keep_prob=params.keep_prob))
        self.RegisterAccumulator("total", Total())

    def FProp(self, theta, x):
        x = self.drop.FProp(theta.drop, self.bn.FProp(theta.bn, self.fc.FProp(theta.fc, x)))
        total = self.accumulators.total
        total.SetValue(total.GetValue() + tf.reduce_mean(tf.cast(x, tf.float32) ** 2))
        return x


class Task(base_model.BaseTask):
    class Params(base_model.BaseTask.Params):
        block: Block.Params = Block.Params()
        factor: float = 1.0
        penalty: float = 0.0

    def __init__(self, params):
        super().__init__(params)
        self.CreateChild("block", params.block)
        self.CreateChild("softmax", layers.SimpleFullSoftmax.Params(input_dim=8, num_classes=3))

    def ComputePredictions(self, theta, batch):
        return self.block.FProp(theta.block, batch.x)

    def ComputeLoss(self, theta, x, batch):
        xent = self.softmax.FProp(theta.softmax, x, tf.ones([tf.shape(x)[0]]), batch.y).avg_xent
        total = self.block.accumulators.total.GetValue()
        loss = xent * self.params.factor + total * self.params.penalty
        return {"loss": (loss, 32), "total": (total, 1), "bits": (8.0 * x.dtype.size, 1)}, {}


class Run:
    def __init__(self, **settings):
        tf.random.set_seed(0)
        p = Task.Params(name="task", input=Input.Params())
        p.train.Set(optimizer=optimizer.SGD.Params(), learning_rate=0.5)
        p.Set(**{key.replace("__", "."): value for key, value in settings.items()})
        self.model = base_model.SingleTaskModel.Params(task=p).Instantiate()
        self.model.PrepareTraining()
        self.state = self.model.TrainerVariables()
        step = tf.function(self.model.GetTask().TrainStep, autograph=False)
        self.traced = step.get_concrete_function()

    def Step(self):
        return {name: value.numpy() for name, (value, _) in self.traced().items()}

    def Weights(self):
        return np.concatenate([np.ravel(v) for v in self.model.NetworkVariables().values()])

    def Scale(self):
        return float(self.state["loss_scale"]), int(self.state["loss_scale_good_steps"])


@pytest.mark.parametrize(("dtype", "epsilon"), [(tf.bfloat16, 2**-7), (tf.float16, 2**-10)])
def test_mixed_precision_keeps_float32_and_trains_close_to_it(dtype, epsilon):
    wide, narrow = Run(), Run(fprop_dtype=dtype)
    if dtype == tf.float16:
        narrow.state["loss_scale"].assign(2.0**10)  # So that no step is skipped.
    expected, found = ([run.Step() for _ in range(20)] for run in (wide, narrow))
    assert (found[0]["bits"], found[0]["loss"].dtype) == (16, np.float32)
    assert {v.dtype for v in narrow.model.NetworkVariables().values()} == {tf.float32}
    assert ("loss_scale" in narrow.state) == (dtype == tf.float16)
    losses = [[metrics["loss"] for metrics in steps] for steps in (found, expected)]
    np.testing.assert_allclose(*losses, atol=8 * epsilon)
    assert losses[0][-1] < losses[0][0] / 2
    variance = narrow.model.GetTask().block.bn.vars.moving_variance
    assert np.any(variance != tf.cast(tf.cast(variance, dtype), tf.float32))


def test_tiny_gradients_survive_float16():
    def Change(scale=None, **settings):
        run = Run(factor=1e-7, train__learning_rate=1e6, **settings)
        if scale:
            run.state["loss_scale"].assign(scale)
        weight = run.model.GetTask().block.fc.vars.w
        before = weight.numpy()
        run.Step()
        return weight.numpy() - before

    expected = Change()
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(Change(fprop_dtype=tf.float16), expected, atol=2e-4)
    assert not Change(scale=1.0, fprop_dtype=tf.float16).any()


@pytest.mark.parametrize("settings", [{}, {"jit_compile": True, "train__accumulation_steps": 2}])
def test_an_overflow_skips_the_update_and_halves_the_scale(settings):
    run = Run(fprop_dtype=tf.float16, **settings)
    run.state["loss_scale"].assign(2.0**24)
    run.state["loss_scale_good_steps"].assign(5)
    before, metrics = run.Weights(), run.Step()
    assert (metrics["has_nan_or_inf"], metrics["loss_scale"]) == (0, 2**24)
    assert (run.Scale(), int(run.model.global_step)) == ((2**23, 0), 1)
    np.testing.assert_array_equal(run.Weights(), before)
    for _ in range(12):
        run.Step()
    assert run.Scale()[1] > 0
    assert np.isfinite(run.Weights()).all()
    assert (run.Weights() != before).any()


def test_the_scale_grows_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(training, "_STEPS_TO_GROW", 2)
    run = Run(fprop_dtype=tf.float16, factor=1e-6)
    run.state["loss_scale"].assign(2.0**22)
    assert [np.log2(run.Step()["loss_scale"]) for _ in range(7)] == [22, 22, 23, 23, 24, 24, 24]


def test_the_scale_grows_in_a_session_too(monkeypatch):
    monkeypatch.setattr(training, "_STEPS_TO_GROW", 1)
    with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
        scale = training.LossScale()
        sess.run(tf.compat.v1.global_variables_initializer())
        sess.run(scale.Update(overflowed=False))
        assert sess.run(scale.value) == 2**16


def test_a_loss_that_is_not_finite_is_no_overflow():
    run = Run(fprop_dtype=tf.float16)
    weight = run.model.GetTask().block.bn.vars.beta
    weight.assign(np.full(8, np.nan, np.float32))
    assert run.Step()["has_nan_or_inf"] == 1
    assert (run.Scale(), int(run.model.global_step)) == ((2**15, 0), 0)


def test_gradients_that_overflow_at_any_scale_are_reported():
    run = Run(fprop_dtype=tf.float16, factor=1e12)
    assert [run.Step()["has_nan_or_inf"] for _ in range(16)] == [0] * 15 + [1]
    assert run.Scale() == (1, 0)


def test_the_scale_resumes(tmp_path):
    first, second = Run(fprop_dtype=tf.float16), Run(fprop_dtype=tf.float16)
    first.state["loss_scale"].assign(64.0)
    first.Step()
    Checkpointer(tmp_path, first.model).Save()
    Checkpointer(tmp_path, second.model).Restore()
    assert second.Scale() == (64, 1)


def _CompiledCalls(run):
    ops = run.traced.graph.get_operations()
    return [op.name for op in ops if op.node_def.attr["_XlaMustCompile"].b]


@pytest.mark.parametrize("accumulation_steps", SlowExcept([1, 2], 1))
@pytest.mark.parametrize(("where", "calls"), [("jit_compile", 1), ("block__jit_compile", 2)])
def test_xla_takes_the_same_steps(where, calls, accumulation_steps):
    settings = {"block__keep_prob": 0.6, "penalty": 0.1}
    settings["train__accumulation_steps"] = accumulation_steps
    plain, compiled = Run(**settings), Run(**settings, **{where: True})
    assert not _CompiledCalls(plain)
    assert len(_CompiledCalls(compiled)) == calls  # A block has one for each direction.
    for _ in range(3):
        expected = plain.Step()
        assert expected["total"] > 0
        assert compiled.Step() == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(compiled.Weights(), plain.Weights(), atol=1e-5)
