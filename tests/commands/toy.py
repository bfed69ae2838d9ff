"""A user's file: tiny models whose runs take a moment, and the faults that tests stage in them."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from lingo import model_registry
from lingo.core import (
    base_input_generator,
    base_layer,
    base_model,
    base_model_params,
    gpipe,
    hooks,
    hyperparams,
    layers,
    metrics,
    schedule,
)
from lingo.core.nested_map import NestedMap

EVENTS = []
"""What each Spy has heard."""
FAULTS = {}
"""`{step: [error, ...]}`: what that step raises, once each, after it has changed the weights."""


def Data(count):
    """Example i has the label i % 3, and four numbers that hint at it."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(count).normal(size=(count, 4))
    return (np.eye(4)[labels] + 0.5 * noise).astype(np.float32), labels.astype(np.uint8)


class Input(base_input_generator.BaseTinyDatasetInput):
    class Params(base_input_generator.BaseTinyDatasetInput.Params):
        count: int = 22
        batch_size: int = 4
        data_dtype: tf.DType = tf.float32
        data_shape: tuple[int, ...] = (4,)

    def _Load(self):
        return Data(self.params.count)

    @contextlib.contextmanager
    def ExplainingErrors(self):
        yield
        if not self.do_eval and (errors := FAULTS.get(Spy.step + 1)):
            raise errors.pop(0)


class DatasetInput(base_input_generator.BaseInputGenerator):
    """Ten examples in batches of 4, 4 and 2, `epochs` times over."""

    class Params(base_input_generator.BaseInputGenerator.Params):
        epochs: int = 1

    def Dataset(self):
        data, labels = Data(10)
        rows = {"data": data, "label": labels, "sample_ids": np.arange(10)}
        return tf.data.Dataset.from_tensor_slices(rows).batch(4).repeat(self.params.epochs)


class LingvoInput(base_input_generator.BaseInputGenerator):
    """The same batches, made as Lingvo's users make them."""

    def _InputBatch(self):
        data, labels = Data(10)
        rows = tf.data.Dataset.from_tensor_slices((data, labels, np.arange(10))).batch(4)
        rows = rows if self.do_eval else rows.repeat()
        data, label, ids = tf.compat.v1.data.make_one_shot_iterator(rows).get_next()
        return NestedMap(data=data, label=label, sample_ids=ids)


class Trap(base_layer.BaseLayer):
    """The identity, but for one example, whose value or gradient it makes NaN."""

    class Params(base_layer.BaseLayer.Params):
        example: int = -1
        backward: bool = False
        asserts: bool = False

    def FProp(self, theta, x, ids):
        poison = tf.where(ids == self.params.example, np.nan, 1.0)[:, None]
        poison = tf.cast(poison, x.dtype)
        if self.params.asserts:
            return tf.debugging.check_numerics(x * poison, "a poisoned example")
        if self.params.backward:
            return tf.custom_gradient(lambda x: (tf.identity(x), lambda grad: grad * poison))(x)
        return x * poison


class Task(base_model.BaseTask):
    class Params(base_model.BaseTask.Params):
        name: str = "toy"
        hidden: int = 5
        classes: int = 3
        body: layers.FCLayer.Params = layers.FCLayer.Params(input_dim=4, activation="TANH")
        drop: layers.DropoutLayer.Params = layers.DropoutLayer.Params()
        trap: Trap.Params = Trap.Params()

    def __init__(self, params):
        super().__init__(params)
        p = self.params
        self.CreateChild("body", p.body.Copy().Set(output_dim=p.hidden))
        self.CreateChild("drop", p.drop)
        self.CreateChild("trap", p.trap)
        head = layers.FCLayer.Params(input_dim=p.hidden, output_dim=p.classes, activation="NONE")
        self.CreateChild("head", head)

    def ComputePredictions(self, theta, batch):
        x = self.drop.FProp(theta.drop, self.body.FProp(theta.body, batch.data))
        return self.head.FProp(theta.head, self.trap.FProp(theta.trap, x, batch.sample_ids))

    def ComputeLoss(self, theta, logits, batch):
        labels = tf.cast(batch.label, tf.int32)
        xent = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(logits, tf.float32))
        weight, ids = batch.get("weight", tf.ones_like(xent)), tf.cast(batch.sample_ids, tf.float32)
        total = tf.reduce_sum(weight)
        means = {"loss": xent, "id": ids, "step_seen": tf.cast(self.global_step, tf.float32)}
        return {k: (tf.reduce_sum(v * weight) / total, total) for k, v in means.items()}, {}


class Accuracy(metrics.AverageMetric):
    def Reports(self):
        return {"accuracy.txt": f"{self.value}", "grey": np.full((2, 3, 1), 128, np.uint8)}


class DecodingTask(Task):
    def DecodeWithTheta(self, theta, batch):
        guess = tf.argmax(self.ComputePredictions(theta, batch), axis=-1)
        return NestedMap(guess=guess, ids=batch.sample_ids, weight=batch.weight)

    def CreateDecoderMetrics(self):
        return {"accuracy": Accuracy()}

    def PostProcessDecodeOut(self, out, scores):
        pairs = [(i, g) for i, g, w in zip(out.ids, out.guess, out.weight, strict=True) if w]
        for example, guess in pairs:
            scores["accuracy"].Update(guess == example % 3)
        return pairs


class Spy(hooks.Hook):
    """Notes each event in EVENTS, and does there what a test has put in ACTIONS."""

    ACTIONS = {}
    step = 0

    def _Note(self, event, session):
        Spy.step = session.step
        EVENTS.append((event, session.step))
        if os.environ.get("TOY_PAUSE") == f"{event} {session.step}":
            _Pause()
        self.ACTIONS.pop((event, session.step), lambda session: None)(session)

    def GraphCreated(self, session):
        self._Note("GraphCreated", session)

    def SessionStarted(self, session):
        self._Note("SessionStarted", session)

    def IterationStarted(self, session):
        self._Note("IterationStarted", session)

    def IterationFinished(self, session):
        self._Note("IterationFinished", session)

    def SessionFinished(self, session):
        self._Note("SessionFinished", session)


class Nudge(hooks.Hook):
    """Moves a weight by a share of the sum of all losses so far, so its state must be resumed."""

    class Params(hooks.Hook.Params):
        share: float = 1e-3

    def IterationFinished(self, session):
        self.total += session.metrics["loss"]
        session.metrics["total"] = self.total
        bias = session.model.tasks[0].body.vars.b
        bias.assign(bias + self.params.share * self.total)

    def GetState(self):
        return {"total": self.total, "limit": np.inf}

    def SetState(self, state):
        self.total = float(state.get("total", 0))


def _Pause():
    """Tells the test where the process stands, and waits for a line from it."""
    os.write(2, b"paused\n")
    sys.stdin.readline()


def _PauseBeforeRename(event, args):
    if event == "os.rename" and os.environ["TOY_PAUSE"] == f"rename {Path(args[1]).name}":
        _Pause()


if "TOY_PAUSE" in os.environ:
    sys.addaudithook(_PauseBeforeRename)


@model_registry.RegisterSingleTaskModel
class Plain(base_model_params.SingleTaskModelParams):
    """Two dense layers."""

    TASK = Task

    def Train(self):
        return Input.Params()

    def Test(self):
        return Input.Params(count=10, repeat=False)

    def Task(self):
        p = self.TASK.Params()
        p.train.Set(max_steps=6, learning_rate=0.05, save_interval_steps=2, hooks=[Spy.Params()])
        return p


class PipelinedTask(Task):
    def __init__(self, params):
        super().__init__(params)
        cell = layers.FCLayer.Params(input_dim=3, output_dim=3, activation="TANH")
        cells = [cell.Copy().Set(name=name) for name in ("first", "second")]
        self.CreateChild("pipe", gpipe.PipeliningLayer.Params(cell_tpl=cells, num_micro_batches=2))

    def ComputePredictions(self, theta, batch):
        return self.pipe.FProp(theta.pipe, super().ComputePredictions(theta, batch))


@model_registry.RegisterSingleTaskModel
class Pipelined(Plain):
    TASK = PipelinedTask


@model_registry.RegisterSingleTaskModel
class Decoding(Plain):
    TASK = DecodingTask


@model_registry.RegisterSingleTaskModel
class Everything(Plain):
    """All that a resume could lose. It stops early, at step 10: its metric is best at step 2."""

    def Dev(self):
        return Input.Params(count=7, repeat=False)

    def Task(self):
        p = super().Task()
        p.body.batch_norm = True
        p.drop.keep_prob = 0.7
        p.train.Set(max_steps=30, ema_decay=0.9, vn_std=0.01, vn_start_step=1)
        p.train.Set(accumulation_steps=2, eval_interval_steps=2, summary_interval_steps=1)
        p.train.Set(
            save_interval_steps=3, lr_schedule=schedule.CosineSchedule.Params(total_steps=30)
        )
        p.train.hooks.append(Nudge.Params())
        p.train.early_stop.window = 7
        p.train.early_stop.metric_history.Set(metric="step_seen", minimize=True)
        return p


@model_registry.RegisterSingleTaskModel
class Proposing(Plain):
    """Derives params from its data, which has no Dev set."""

    def Dev(self):
        return Input.Params(count=0)

    def HasDataset(self, input_params):
        return input_params.count > 0

    def ProposeParams(self, p):
        yield "input.batch_size", 11
        yield "train.max_steps", p.input.count // p.input.batch_size


@model_registry.RegisterSingleTaskModel
class OwnDataset(Plain):
    def Train(self):
        return DatasetInput.Params(epochs=2)

    def Test(self):
        return DatasetInput.Params()


@model_registry.RegisterSingleTaskModel
class LingvoStyle(Plain):
    def Train(self):
        return LingvoInput.Params()

    def Test(self):
        return LingvoInput.Params()


@model_registry.RegisterMultiTaskModel
class TwoTasks(base_model_params.MultiTaskModelParams):
    def Train(self):
        return self._Inputs(a=Input.Params(), b=Input.Params(count=13))

    def Test(self):
        return self._Inputs(a=Input.Params(count=10), b=Input.Params(count=5))

    def Model(self):
        p = base_model.MultiTaskModel.Params(shared_layers=["body"])
        for name in "ab":
            task = Task.Params()
            task.drop.keep_prob = 0.7
            task.train.learning_rate = 0.05
            p.task_params.Define(name, task, "")
            p.task_probs.Define(name, 0.5, "")
        p.train.Set(max_steps=12, ema_decay=0.9)
        return p

    def _Inputs(self, **inputs):
        p = hyperparams.Params()
        for name, params in inputs.items():
            p.Define(name, params, "")
        return p
