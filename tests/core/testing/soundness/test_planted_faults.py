"""Each check passes a sound model, and names the layer of a fault that is planted for it."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import (
    base_input_generator,
    base_layer,
    base_model,
    layers,
    py_utils,
    rnn_cell,
    rnn_layers,
)
from lingo.core.testing import soundness


class Input(base_input_generator.BaseInputGenerator):
    class Params(base_input_generator.BaseInputGenerator.Params):
        fault: str = ""
        start: int = 0

    def Dataset(self):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(8, 5, 2 if self.params.fault == "narrow" else 3)).astype(np.float32)
        paddings = np.float32(np.arange(5) >= np.array([5, 2, 3, 4] * 2)[:, None])
        x = x * (1 - paddings[..., None]) / (np.nan if self.params.fault == "nan" else 1)
        rows = {"x": x, "paddings": paddings, "y": rng.normal(size=8).astype(np.float32)}
        if self.params.fault == "lengths":
            rows["lengths"] = np.int32(5 - rows.pop("paddings").sum(1))
            rows["a_tags"] = np.int32(1 - paddings)
        if self.params.fault == "mask":
            rows["padding_mask"] = rows.pop("paddings") == 0
        stream = tf.data.Dataset.from_tensor_slices(rows).repeat().skip(self.params.start)
        return stream.batch(4, drop_remainder=True)


class Part(base_layer.BaseLayer):
    """A scaled running sum."""

    class Params(base_layer.BaseLayer.Params):
        fault: str = ""

    def __init__(self, params):
        super().__init__(params)
        self.CreateVariable("w", py_utils.WeightParams([3]))
        if params.fault == "own variable":
            self.calls = tf.Variable(0.0)

    def FProp(self, theta, x):
        fault, y = self.params.fault, tf.cumsum(x, 1) * theta.w
        trains = not self.do_eval
        if fault == "cut off":
            return tf.stop_gradient(y)
        if fault == "noisy" or (fault == "stateful" and trains):
            return y + tf.random.normal(tf.shape(y))
        if fault == "dropout":
            return tf.nn.experimental.stateless_dropout(y, 0.5, self.NextSeed())
        if fault == "centred" or (fault == "centred in training" and trains):
            return y - tf.reduce_mean(y, 0)
        if fault == "norm without paddings" and trains:
            return y - tf.reduce_mean(y, [0, 1])
        if fault == "fixed size":
            return tf.reshape(y, [4, -1, 3]) + tf.zeros([4, 5, 3])
        if fault == "looks ahead":
            return y + tf.reduce_sum(x, 1, keepdims=True)
        if fault == "stride":  # The shortest row is a whole stride of 3 shorter than its batch.
            return y + tf.cast(tf.shape(y)[1] % 3, tf.float32)
        if fault == "own variable" and trains:
            return y * self.calls.assign_add(1.0)
        if fault == "gradient by rows":
            return y + (y - tf.stop_gradient(y)) * tf.cast(tf.shape(y)[0], tf.float32)
        if fault == "python":
            return tf.ensure_shape(tf.numpy_function(np.copy, [y], tf.float32), y.shape)
        return y * 2 if fault == "served apart" and self.params.is_inference else y

    def FPropByStep(self, theta, x):
        total, steps = 0, []
        for frame in tf.unstack(x, axis=1):
            total = frame + (0 if self.params.fault == "forgets" else total)
            steps.append(total * theta.w)
        return tf.stack(steps, 1), self.FProp(theta, x)


class Task(base_model.BaseTask):
    class Params(base_model.BaseTask.Params):
        name: str = "task"
        fault: str = ""

    def __init__(self, params):
        super().__init__(params)
        self.CreateChild("before", layers.FCLayer.Params(input_dim=3, output_dim=3))
        self.CreateChild("part", Part.Params(fault=params.fault))
        self.CreateChild("drop", layers.DropoutLayer.Params(keep_prob=0.9))
        self.CreateChild("after", layers.FCLayer.Params(input_dim=3, output_dim=1))

    def _Frames(self, theta, x):
        x = self.part.FProp(theta.part, self.before.FProp(theta.before, x))
        return self.after.FProp(theta.after, self.drop.FProp(theta.drop, x))[..., 0]

    def ComputePredictions(self, theta, batch):
        frames, real = self._Frames(theta, batch.x), 1 - batch.paddings
        if self.params.fault == "mean of all":
            return tf.reduce_mean(frames * real, 1)
        return tf.reduce_sum(frames * real, 1) / tf.reduce_sum(real, 1)

    def ComputeLoss(self, theta, predictions, batch):
        errors = (predictions - batch.y) ** 2
        weight = 1 if self.params.fault == "no weight" else tf.size(errors)
        return {"loss": (tf.reduce_mean(errors), weight)}, {}

    def Inference(self):
        x = tf.compat.v1.placeholder(tf.float32, [None, None, 3])
        return {"default": ({"frames": self._Frames(self.theta, x)}, {"x": x})}


def ModelUnderTest(fault):
    task = Task.Params(fault=fault, params_init=py_utils.WeightInit.UniformPositive(1.0))
    task.train.learning_rate = 0 if fault == "no rate" else 0.01
    p = base_model.SingleTaskModel.Params(task)
    p.input = Input.Params(fault="nan" if fault == "nan" else "")
    return soundness.ModelUnderTest(
        p, lambda p: p.Instantiate(), lambda: {"Dev": Input.Params(fault=fault)}
    )


def test_a_sound_model_passes_every_check():
    verdicts = list(soundness.Run(ModelUnderTest("")))
    assert [x.status for x in verdicts] == ["PASS"] * 11, "\n".join(map(str, verdicts))


FAULTS = [
    ("data", "nan", "task/input", "x of batch 0 is not finite"),
    ("datasets", "narrow", "task/before", "Dev: "),
    ("gradients", "cut off", "task/part", "nor do 2 other weights"),
    ("learning", "no rate", "task/loss", "Check the learning rate"),
    ("determinism", "noisy", "task/part", "evaluated again"),
    ("determinism", "dropout", "task/part", "at another step"),
    ("batch", "centred", "task/part", "each row alone"),
    ("padding", "looks ahead", "task/part", "junk in the frames that paddings leaves out"),
    ("padding", "mean of all", "task", "cut off"),
    ("padding", "stride", "task", "cut off"),
    ("padding", "norm without paddings", "task/part", "in training, with junk"),
    ("steps", "forgets", "task/part", "step by step"),
    ("resume", "stateful", "task/part", "NextSeed"),
    ("resume", "own variable", "task/part", "calls is in no checkpoint"),
    ("devices", "centred in training", "task/part", "on a part of the batch"),
    ("devices", "no weight", "task", "its denominator"),
    ("export", "served apart", "task/part", "with is_inference"),
    ("export", "python", "task/part", "calls Python"),
]


@pytest.mark.parametrize(("check", "fault", "path", "seen"), FAULTS, ids=[x[1] for x in FAULTS])
def test_a_planted_fault(check, fault, path, seen):
    verdict = soundness.Judge(ModelUnderTest(fault), check)
    assert str(verdict).splitlines()[0] == f"FAIL {check}: {path}", verdict
    assert seen in verdict.detail


class Recurrent(Task):
    def __init__(self, params):
        super().__init__(params)
        cell = rnn_cell.LSTMCellSimple.Params(num_input_nodes=3, num_output_nodes=3)
        self.CreateChild("rnn", rnn_layers.FRNN.Params(cell=cell))

    def ComputePredictions(self, theta, batch):
        x, paddings = tf.transpose(batch.x, [1, 0, 2]), tf.transpose(batch.paddings)[..., None]
        return self.rnn.FProp(theta.rnn, x, paddings)[1].m[:, 0]


def test_the_padded_frames_that_an_rnn_skips_are_no_fault():
    p = base_model.SingleTaskModel.Params(Recurrent.Params())
    p.input = Input.Params(start=1)
    assert (
        soundness.Judge(soundness.ModelUnderTest(p, lambda p: p.Instantiate()), "batch").status
        == "PASS"
    )


class Normalised(Task):
    def __init__(self, params):
        super().__init__(params)
        self.CreateChild("norm", layers.BatchNormLayer.Params(dim=3, gamma_one_init=True))

    def ComputePredictions(self, theta, batch):
        x = self.part.FProp(theta.part, self.before.FProp(theta.before, batch.x))
        return tf.reduce_mean(self.norm.FProp(theta.norm, x), [1, 2])


@pytest.mark.parametrize(
    ("error", "fault", "status", "seen"),
    [
        (4e-4, "", "PASS", "held fixed"),
        (4e-4, "gradient by rows", "FAIL", "grad_norm differs"),
        (0.05, "", "FAIL", "differs"),
    ],
)
def test_batch_norms_rounding_is_no_fault_and_hides_none(monkeypatch, error, fault, status, seen):
    kernel = tf.compat.v1.nn.fused_batch_norm

    def Rounding(*args, **kwargs):  # One device uses this kernel, and replicas do not.
        outputs, *moments = kernel(*args, **kwargs)
        return outputs * (1 + error), *moments

    monkeypatch.setattr(tf.compat.v1.nn, "fused_batch_norm", Rounding)
    task = Normalised.Params(fault=fault, params_init=py_utils.WeightInit.UniformPositive(1.0))
    p = base_model.SingleTaskModel.Params(task, input=Input.Params())
    verdict = soundness.Judge(soundness.ModelUnderTest(p, lambda p: p.Instantiate()), "devices")
    assert verdict.status == status and seen in verdict.detail, verdict


class ByLengths(Task):
    def ComputePredictions(self, theta, batch):
        if "lengths" in batch:
            batch = py_utils.NestedMap(batch, padding_mask=batch.a_tags > -1)
            batch.padding_mask &= tf.sequence_mask(batch.lengths, batch.x.shape[1])
        paddings = 1 - tf.cast(batch.padding_mask, tf.float32)
        return super().ComputePredictions(theta, py_utils.NestedMap(batch, paddings=paddings))

    def FPropByStep(self, theta, batch):
        whole = self._Frames(theta, batch.x)
        last = batch.x[:, -1:] if self.params.fault == "last frame alone" else batch.x
        return self._Frames(theta, last)[:, -1], whole[:, -1]


@pytest.mark.parametrize(
    ("check", "fault", "line"),
    [
        ("padding", "", "PASS padding"),
        ("padding", "looks ahead", "FAIL padding: task/part\n"),
        ("padding", "mean of all", "FAIL padding: task\n"),
        ("steps", "", "PASS steps"),
        ("steps", "last frame alone", "FAIL steps: task\n"),
    ],
)
def test_lengths_in_place_of_paddings_and_a_task_that_steps(check, fault, line):
    task = ByLengths.Params(fault=fault, params_init=py_utils.WeightInit.UniformPositive(1.0))
    p = base_model.SingleTaskModel.Params(task, input=Input.Params(fault="lengths"))
    verdict = soundness.Judge(soundness.ModelUnderTest(p, lambda p: p.Instantiate()), check)
    assert str(verdict).startswith(line), verdict


def test_a_mask_may_mark_the_real_frames():
    p = base_model.SingleTaskModel.Params(ByLengths.Params(), input=Input.Params(fault="mask"))
    verdict = soundness.Judge(soundness.ModelUnderTest(p, lambda p: p.Instantiate()), "padding")
    assert verdict.status == "PASS" and "not tried" not in verdict.detail


def test_a_fixed_batch_size_is_one_failure():
    subject = ModelUnderTest("fixed size")
    names = ("datasets", "gradients", "determinism", "batch", "padding", "devices")
    verdicts = {name: soundness.Judge(subject, name) for name in names}
    assert [x.status for x in verdicts.values()] == [*["PASS"] * 3, "FAIL", "PASS", "SKIP"]
    assert str(verdicts["batch"]).startswith("FAIL batch: task/part\n  it takes only batches of 4")
    assert "Fewer were not tried for paddings" in verdicts["padding"].detail


def test_every_check_has_one():
    assert {check for check, *_ in FAULTS} == set(soundness.CHECKS)
