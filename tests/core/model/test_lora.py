"""Low-rank adaptation, against its formula in NumPy."""

import re

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_model, batch_major_attention, builder_layers, layers, optimizer
from lingo.core.model import lora
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime import checkpoint_folder, checkpointer, warm_start

X = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)


class Heads(base_model.BaseTask):
    """The loss is the sum of sin(x·w + b), for a `w` of three axes, and of a repeated layer."""

    def __init__(self, params):
        super().__init__(params)
        heads = batch_major_attention.MultiHeadedProjectionLayer.Params()
        self.CreateChild("heads", heads.Set(input_dim=6, num_heads=2, dim_per_head=4))
        body = layers.FCLayer.Params(name="fc", input_dim=6, output_dim=6, activation="TANH")
        self.CreateChild("repeat", builder_layers.RepeatLayer.Params(body=body, repeat=2))

    def FPropTower(self, theta, batch):
        outputs = self.heads.FProp(theta.heads, batch.x), self.repeat.FProp(theta.repeat, batch.x)
        return {"loss": (sum(tf.reduce_sum(tf.sin(y)) for y in outputs), 1)}, {}


def Params(**settings):
    p = Heads.Params(name="t")
    p.train.Set(learning_rate=0.01, optimizer=optimizer.SGD.Params())
    p.train.lora.Set(**{"rank": 2, "alpha": 3.0} | settings)
    return p


def Values(task):
    return {weight.name: weight.variable.numpy() for weight in task.Weights()}


@pytest.mark.parametrize("traced", [False, True])
def test_steps_follow_the_formula_and_change_only_the_adapters(traced):
    task = Params().Instantiate()
    step, first = lambda: task.TrainStep(NestedMap(x=tf.constant(X))), Values(task)
    step = tf.function(step, autograph=False) if traced else step
    w, a, b = (first[f"t/heads/w/{part}var"] for part in ("", "lora_a/", "lora_b/"))
    assert (a.shape, b.shape, b.any()) == ((6, 2), (2, 8), False)
    for _ in range(3):
        step()
        dw = 1.5 * X.T @ np.cos(X @ (w.reshape(6, 8) + 1.5 * a @ b))
        a, b = a - 0.01 * dw @ b.T, b - 0.01 * a.T @ dw
    last = Values(task)
    np.testing.assert_allclose(last["t/heads/w/lora_a/var"], a, atol=1e-6)
    np.testing.assert_allclose(last["t/heads/w/lora_b/var"], b, atol=1e-6)
    changed = {name: last[name].shape for name in last if (last[name] != first[name]).any()}
    assert sorted(changed.values()) == [(2, 2, 6), (2, 6, 2), (2, 8), (6, 2)]
    # A layer's own theta has the rule too, for tasks that call a child's FPropDefaultTheta.
    np.testing.assert_allclose(task.heads.theta.w, w + 1.5 * (a @ b).reshape(w.shape), atol=1e-6)

    served = Params().Set(is_inference=True).Instantiate()
    checkpointer.Assign({w.name: w.variable for w in served.Weights()}, "ckpt", last)
    assert Values(served).keys() == lora.Merged(last).keys()
    for got, expected in zip(served.theta.Flatten(), task.theta.Flatten(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_frozen_weights_have_no_optimiser_state():
    p = Params(pattern="heads", also_train="heads/b")
    p.train.optimizer = optimizer.Adam.Params()
    task = p.Instantiate()
    task.training.Prepare()
    slots = {name.partition("/var/")[0] for name in task.training.state if "/var/" in name}
    assert slots == {"t/heads/b", "t/heads/w/lora_a", "t/heads/w/lora_b"}


class Uses(base_model.BaseTask):
    """Looks up, projects into and out of heads, and recomputes. Each matrix has 42 entries."""

    def __init__(self, params):
        super().__init__(params)
        self.CreateChild("emb", layers.SimpleEmbeddingLayer.Params(vocab_size=6, embedding_dim=7))
        heads = batch_major_attention.MultiHeadedProjectionLayer.Params()
        heads.Set(input_dim=7, num_heads=2, dim_per_head=3)
        self.CreateChild("into", heads)
        self.CreateChild("out", heads.Copy().Set(is_output_projection=True))
        body = layers.FCLayer.Params(name="fc", input_dim=7, output_dim=6, activation="TANH")
        self.CreateChild("again", builder_layers.RematerializationLayer.Params(body=body))

    def FPropTower(self, theta, batch):
        x = self.into.FProp(theta.into, self.emb.FProp(theta.emb, batch.ids))
        x = self.again.FProp(theta.again, self.out.FProp(theta.out, x))
        return {"loss": (tf.reduce_sum(tf.sin(x)), 1)}, {}


@pytest.mark.parametrize("frozen_dtype", [None, "bfloat16"])
def test_thin_products_give_what_the_whole_matrices_do_and_make_none(frozen_dtype):
    p = Uses.Params(name="t")
    p.train.lora.Set(rank=2, frozen_dtype=frozen_dtype)
    task, rng = p.Instantiate(), np.random.default_rng(1)
    trained = [w.variable for w in task.unfrozen_weights if w.variable.trainable]
    for variable in trained:
        variable.assign(rng.normal(size=variable.shape) / 8)
    stored = {w.variable.dtype.name for w in task.Weights() if np.prod(w.variable.shape) == 42}
    assert stored == {frozen_dtype or "float32"}

    def LossAndGradients(change):
        with tf.GradientTape() as tape:
            theta = task.theta.Transform(change)
            loss, _ = task.FProp(theta, NestedMap(ids=tf.constant([3, 0, 5, 3, 1])))[0]["loss"]
        return [loss, *tape.gradient(loss, trained)]

    thin = tf.function(lambda: LossAndGradients(lambda w: w), autograph=False)
    for got, expected in zip(thin(), LossAndGradients(lambda w: w + 0), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)

    needed, pending = set(), [x.op for x in thin.get_concrete_function().outputs]
    while pending:
        needed.add(op := pending.pop())
        pending += {x.op for x in op.inputs} - needed
    whole = [op for op in needed if any(x.shape.num_elements() == 42 for x in op.outputs)]
    copies = [op for op in whole if not re.match("Read|Reshape|Identity|StopGrad", op.type)]
    assert {op.type for op in copies} == ({"Cast"} if frozen_dtype else set())
    assert all(op.control_inputs for op in copies)  # Each waits until its product is due.


def test_weights_that_are_trained_in_full_stay_wide():
    task = Params(frozen_dtype="bfloat16", also_train="heads").Instantiate()
    dtypes = {w.name: w.variable.dtype for w in task.Weights()}
    assert [name for name in dtypes if dtypes[name] != tf.float32] == ["t/repeat/fc/w/var"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pattern": "heads/b"}, "pattern 'heads/b' finds no matrix. The first are: t/heads/w/var"),
        ({"pattern": "("}, "pattern is not a regular expression"),
        ({"also_train": "tail"}, "also_train 'tail' finds no weight"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ParamsError, match=message):
        Params(**settings).Instantiate()


def test_a_warm_start_adds_adapters_or_merges_them(tmp_path):
    def Start(name, source, **settings):
        p = Params(**settings)
        p.train.Set(init_from_checkpoint_override=source, reset_trainer=bool(source))
        p.train.Set(ema_decay=0.5, optimizer=optimizer.Adam.Params())
        model = base_model.SingleTaskModel.Params(p).Instantiate()
        warm_start.WarmStart(model)
        before = model.GetTask().theta.heads.w.numpy()
        model.GetTask().TrainStep(NestedMap(x=tf.constant(X)))
        prefix = checkpointer.Checkpointer(tmp_path / name, model).Save()
        return prefix, before, model.GetTask()

    prefix, _, task = Start("plain", None, rank=0)
    for name, settings in {"low": {}, "rescaled": {"alpha": 9.0}, "full": {"rank": 0}}.items():
        trained = task.theta.heads.w.numpy()
        if name == "rescaled":  # Served, it has the weights that its evaluation had.
            served = base_model.SingleTaskModel.Params(task.params.Copy(), is_inference=True)
            served = served.Instantiate()
            checkpointer.Assign(
                served.NetworkVariables(), *checkpoint_folder.ReadFrom(prefix, "last")
            )
            averaged = task.MakeTheta(task.ema.Read).heads.w
            np.testing.assert_allclose(served.GetTask().theta.heads.w, averaged, atol=1e-6)
        prefix, before, task = Start(name, prefix, **settings)
        np.testing.assert_allclose(before, trained, atol=1e-6)
        assert ("t/heads/w/lora_a/var" in Values(task)) == (name != "full")
        assert np.abs(task.theta.heads.w - trained).max() > 1e-3
