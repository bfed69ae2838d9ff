"""Each clause passes sound layers of every kind, and catches a layer that is broken on purpose."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_layer, layer_contract, py_utils, test_utils, tshape
from lingo.core.layer_contract import Example, Floats, Given, Ids, Paddings, Steps
from lingo.core.py_utils import NestedMap, WeightInit, WeightParams


class RunningSum(base_layer.BaseLayer):
    """Sums `x w + b` over the unpadded frames so far. The layers below each break one part."""

    class Params(base_layer.BaseLayer.Params):
        dim: int = 4
        gain: object = 1.0

    def __init__(self, params):
        super().__init__(params)
        self.CreateVariable("w", WeightParams([params.dim, params.dim]))
        self.CreateVariable("b", WeightParams([params.dim], WeightInit.Constant(0.0)))

    def Project(self, theta, x):
        return tf.tensordot(x, theta.w, 1) + theta.b

    def Mask(self, paddings, x):
        return py_utils.ApplyPadding(paddings, x)

    def FProp(self, theta, inputs, paddings):
        frames = self.Mask(paddings, self.Project(theta, inputs) * float(self.params.gain))
        return tf.cumsum(frames, 1), tf.reduce_sum(frames, 1)

    def Step(self, theta, total, t, inputs, paddings):
        total += self.FProp(theta, inputs, paddings)[1]
        return total, total

    @classmethod
    def FPropMeta(cls, p, inputs, paddings):
        total = tshape.Shape([inputs[0], p.dim])
        return NestedMap(flops=2 * inputs.size * p.dim, out_shapes=(inputs, total))


def ExampleOf(cls, **settings):
    return Example(
        cls.Params(**settings),
        [Floats("batch", "time", 4), Paddings("batch", "time")],
        steps=Steps(start=lambda *_: 0.0, step=cls.Step),
    )


class ReadsAValueInPython(RunningSum):
    def Project(self, theta, x):
        return super().Project(theta, x) * (2 if tf.reduce_sum(theta.b) > 0 else 1)


class DrawsWithState(RunningSum):
    def Project(self, theta, x):
        return super().Project(theta, x if self.do_eval else tf.nn.dropout(x, 0.5))


class NeedsTheBatchSize(RunningSum):
    def Project(self, theta, x):
        return super().Project(theta, x) + tf.zeros([x.shape[0], 1, 1], x.dtype)


class CallsBackToPython(RunningSum):
    def Mask(self, paddings, x):
        same = tf.numpy_function(np.abs, [paddings], paddings.dtype)
        return super().Mask(tf.ensure_shape(same, paddings.shape), x)


class DrawsOtherNumbersUnderXla(RunningSum):
    def Project(self, theta, x):
        return super().Project(theta, x) + tf.random.stateless_normal([4], self.NextSeed())


class ReadsAWeightWhileBuilding(RunningSum):
    def __init__(self, params):
        super().__init__(params)
        self.first_bias = self.vars.b.numpy()


class ReadsItsOwnBias(RunningSum):
    def Project(self, theta, x):
        return super().Project(NestedMap(w=theta.w, b=self.theta.b), x)


class CountsItsCalls(RunningSum):
    def _CreateLayerVariables(self):
        self.CreateVariable("calls", WeightParams([], WeightInit.Constant(0.0)), trainable=False)

    def Project(self, theta, x):
        self.vars.calls.assign_add(1.0)
        return super().Project(theta, x)


class IgnoresPaddings(RunningSum):
    def Mask(self, paddings, x):
        return x


class MultipliesByTheMask(RunningSum):
    def Mask(self, paddings, x):
        return x * (1 - paddings[..., None])


class DividesByTheLength(RunningSum):
    def Mask(self, paddings, x):
        return super().Mask(paddings, x) / tf.reduce_sum(1 - paddings, 1)[:, None, None]


class AveragesPaddedFrames(RunningSum):
    def Project(self, theta, x):
        py_utils.UpdateMovingAverage(self.vars.b, tf.reduce_mean(x, [0, 1]), 0.9)
        return super().Project(theta, x)


class CentresOnTheBatch(RunningSum):
    def Project(self, theta, x):
        return super().Project(theta, x - tf.reduce_mean(x, 0))


class StepsWithoutTheBias(RunningSum):
    """Right for as long as the bias is zero, as it is at first."""

    def Step(self, theta, *args):
        return super().Step(NestedMap(w=theta.w, b=0 * theta.b), *args)


class MisstatesAShape(RunningSum):
    @classmethod
    def FPropMeta(cls, p, inputs, paddings):
        return NestedMap(flops=0, out_shapes=(inputs, paddings))


class StopsAGradient(RunningSum):
    def Project(self, theta, x):
        return super().Project(NestedMap(w=theta.w, b=tf.stop_gradient(theta.b)), x)


class CancelsLargeNumbers(RunningSum):
    def Project(self, theta, x):
        return (super().Project(theta, x) + 300) - 300


class Half:
    def __float__(self):
        return 0.5


BROKEN = [
    ("function", ReadsAValueInPython, "it raised OperatorNotAllowedInGraphError"),
    ("function", DrawsWithState, r"output\[0\] in training differs"),
    ("unknown_sizes", NeedsTheBatchSize, "it raised .*None"),
    ("xla", CallsBackToPython, "PyFunc"),
    ("xla", DrawsOtherNumbersUnderXla, r"under XLA, output\[0\] in evaluation differs"),
    ("session", ReadsAWeightWhileBuilding, "it raised NotImplementedError"),
    ("theta", ReadsItsOwnBias, "other values in the variables"),
    ("theta", CountsItsCalls, "changed layer/calls/var"),
    ("padding", IgnoresPaddings, r"1000.0 added to padded frames, output\[1\] differs"),
    ("padding", MultipliesByTheMask, "nan added to padded frames"),
    ("padding", DividesByTheLength, "every frame padded"),
    ("padding", AveragesPaddedFrames, r"update\[0\] differs"),
    ("batch", CentresOnTheBatch, "with each row run alone"),
    ("steps", StepsWithoutTheBias, r"step by step, output\[0\] differs"),
    ("meta", MisstatesAShape, r"\[3, 8\]\], but outputs are \[\[3, 8, 4\], \[3, 4\]\]"),
    ("gradients", StopsAGradient, "the gradient for layer/b/var gives a slope of 0,"),
    ("bfloat16", CancelsLargeNumbers, "is off by"),
    ("text", RunningSum, "gain"),
]


def test_a_sound_layer_passes_every_clause():
    outcomes = layer_contract.Check(ExampleOf(RunningSum, gain=0.5))
    assert {x.clause: x.status for x in outcomes} == dict.fromkeys(layer_contract.CLAUSES, "passed")


def test_every_clause_has_a_broken_layer():
    assert {clause for clause, _, _ in BROKEN} == set(layer_contract.CLAUSES)


@pytest.mark.parametrize(("clause", "cls", "seen"), BROKEN)
def test_catches(clause, cls, seen):
    example = ExampleOf(cls, gain=Half() if clause == "text" else 1.0)
    with pytest.raises(layer_contract.ContractError, match=seen) as caught:
        layer_contract.Check(example, [clause])
    assert str(caught.value).startswith(f"{cls.__name__} breaks the layer contract.\n- {clause}: ")


def test_one_error_lists_every_broken_clause():
    with pytest.raises(layer_contract.ContractError) as caught:
        layer_contract.Check(ExampleOf(DividesByTheLength), ["theta", "padding", "batch", "steps"])
    assert [x.clause for x in caught.value.failures] == ["padding", "steps"]


def test_a_clause_that_is_not_checked_says_why():
    example = Example(
        IgnoresPaddings.Params(),
        [Floats(2, 3, 4), None],
        call=lambda layer, *args: layer.FProp(*args),
        waive={"xla": "it is served on the host"},
    )
    outcomes = layer_contract.Run(
        example, ["unknown_sizes", "xla", "padding", "batch", "steps", "meta"]
    )
    assert list(map(str, outcomes)) == [
        "unknown_sizes: not applicable: no input has a named axis",
        "xla: waived: it is served on the host",
        "padding: not applicable: no input is Paddings",
        'batch: not applicable: no output has a "batch" axis',
        "steps: not applicable: the example has no steps",
        "meta: not applicable: the example calls something other than FProp, and has no meta",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"waive": {"paddings": "why"}}, "no clause 'paddings'. Did you mean padding?"),
        ({"waive": {"xla": " "}}, "waives xla without a reason"),
        ({"inputs": [Given([1, 2], "batch")]}, r"Given has shape \[2\], but its axes"),
        ({"call": lambda *_: None}, "returns no tensor"),
    ],
)
def test_refuses_a_malformed_example(changes, message):
    with pytest.raises(ValueError, match=message):
        layer_contract.Check(dataclasses.replace(ExampleOf(RunningSum), **changes))


@pytest.mark.parametrize("axes", [("time",), ("batch", 4), ("batch", "time", "source")])
def test_refuses_paddings_that_mark_no_frames(axes):
    with pytest.raises(ValueError, match='needs a "batch" axis'):
        Paddings(*axes)


class Fn(base_layer.BaseLayer):
    class Params(base_layer.BaseLayer.Params):
        fn: object = None

    def FProp(self, theta, *args, **kwargs):
        return self.params.fn(*args, **kwargs)


def Statuses(fn, inputs, clauses=("padding", "batch"), **options):
    outcomes = layer_contract.Run(Example(Fn.Params(fn=fn), inputs, **options), clauses)
    return [outcome.status for outcome in outcomes]


def test_finds_the_axes_of_outputs_even_if_sizes_coincide():
    inputs = [Floats("time", "batch", 3), Paddings("time", "batch", 1)]
    assert Statuses(lambda x, _: tf.transpose(x), inputs, sizes={"time": 3}) == ["passed"] * 2
    assert Statuses(lambda x, _: x[::-1], inputs) == ["failed", "passed"]
    assert Statuses(lambda x, _: x[:, ::-1], inputs) == ["failed", "failed"]
    assert Statuses(lambda x, _: tf.reshape(x, [-1, 3]), inputs) == ["failed", "failed"]


def test_a_strided_layer_names_its_new_paddings():
    inputs = [Floats("batch", "time"), Paddings("batch", "time")]

    def Stride(x_start, paddings_start):
        return lambda x, p: NestedMap(x=x[:, x_start::2], p=p[:, paddings_start::2])

    assert Statuses(Stride(0, 0), inputs, output_paddings="p") == ["passed", "passed"]
    assert Statuses(Stride(1, 0), inputs, output_paddings="p") == ["failed", "passed"]
    with pytest.raises(layer_contract.ContractError, match="Set the example's output_paddings"):
        layer_contract.Check(Example(Fn.Params(fn=Stride(0, 0)), inputs), ["padding"])


def test_ids_in_padded_frames_are_junk_too():
    kwargs = {"batch": NestedMap(ids=Ids("batch", "time", below=9), pad=Paddings("batch", "time"))}

    def Masked(batch):
        return tf.reduce_sum(py_utils.ApplyPadding(batch.pad, batch.ids))

    assert Statuses(Masked, [], ["padding"], kwargs=kwargs) == ["passed"]
    assert Statuses(lambda batch: tf.reduce_sum(batch.ids), [], ["padding"], kwargs=kwargs) == [
        "failed"
    ]


def test_padded_outputs_may_depend_on_the_batch():
    def Fill(x, paddings):
        return py_utils.ApplyPadding(paddings, x, tf.reduce_mean(paddings))

    assert Statuses(Fill, [Floats("batch", "time"), Paddings("batch", "time")]) == ["passed"] * 2


def test_a_cell_has_padded_rows():
    inputs = [NestedMap(m=Floats("batch", 2)), Paddings("batch", 1)]
    assert Statuses(lambda state, _: state, inputs) == ["passed", "passed"]
    assert Statuses(lambda state, _: tf.roll(state.m, 1, 0), inputs) == ["failed", "failed"]


def test_text_leaves_lambdas_aside():
    assert Statuses(lambda x: x, [Floats(2)], ["text"]) == ["passed"]


def test_an_accumulator_starts_afresh_in_each_clause():
    class Total(base_layer.Accumulator):
        def DefaultValue(self):
            return tf.constant(0.0)

    class Accumulates(base_layer.BaseLayer):
        def _CreateLayerVariables(self):
            self.RegisterAccumulator("total", Total())

        def FProp(self, theta, x):
            self.accumulators.total.SetValue(self.accumulators.total.GetValue() + x)
            return self.accumulators.total.GetValue()

    layer_contract.Check(Example(Accumulates.Params(), [Floats(2)]), ["function", "session"])


class WithinAGraphTest(test_utils.TestCase):
    def testTheContractHoldsInATestCase(self):
        layer_contract.Check(ExampleOf(RunningSum))
        self.assertFalse(tf.executing_eagerly())
