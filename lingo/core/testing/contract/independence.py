"""The clauses on what a layer's outputs must not depend on."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.devices import cluster_factory
from lingo.core.testing.contract.example import BATCH, Array
from lingo.core.testing.contract.layer_under_test import STEP, IsPadded, LayerUnderTest
from lingo.core.testing.contract.verdicts import AssertSame, NotApplicable, ToArrays, Violation


def Theta(subject: LayerUnderTest) -> None:
    """The layer reads its weights only through `theta`, and changes no variable."""
    if not subject.weights:
        raise NotApplicable("the layer has no weights")
    layer = subject.Rebuild(subject.params)
    theta = layer.MakeTheta(lambda weight: tf.identity(weight.variable))
    for weight in layer.Weights():
        if weight.variable.dtype.is_numeric:
            weight.variable.assign(weight.variable * 2 + 1)
    before = {weight.name: weight.variable.numpy() for weight in layer.Weights()}
    actual = subject.CallInBothModes(subject.inputs, layer=layer, theta=theta)
    after = {weight.name: weight.variable.numpy() for weight in layer.Weights()}
    if changed := [name for name in before if not np.array_equal(before[name], after[name])]:
        raise Violation(f"the call changed {', '.join(changed)}. Use UpdateMovingAverage.")
    AssertSame(actual, subject.expected, "with the same theta but other values in the variables")


def Padding(subject: LayerUnderTest) -> None:
    """Junk in padded frames, even NaN, changes no other output. A row of padding gives no NaN."""
    if not subject.paddings:
        raise NotApplicable("no input is Paddings")
    masks = [(subject.inputs[key], spec.axes) for key, spec in subject.paddings.items()]

    def WithJunk(key: str, filler: float) -> Array:
        spec, value = subject.specs[key], subject.inputs[key]
        return np.where(IsPadded(value.shape, spec.axes, masks), spec.Junk(value, filler), value)

    emptied = subject.inputs | {key: np.ones_like(subject.inputs[key]) for key in subject.paddings}
    for mode, do_eval in (("evaluation", True), ("training", False)):
        expected = subject.Unpadded(subject.Call(subject.inputs, do_eval=do_eval))
        # A maximum or a comparison can swallow NaN, and still let a large number through.
        for filler in (1000.0, np.nan):
            junk = {key: WithJunk(key, filler) for key in subject.inputs}
            actual = subject.Unpadded(subject.Call(junk, do_eval=do_eval))
            AssertSame(actual, expected, f"in {mode}, with {filler} added to padded frames")
        for key, output in ToArrays(subject.Call(emptied, do_eval=do_eval)).items():
            if output.dtype.kind == "f" and np.isnan(output).any():
                raise Violation(f"in {mode}, with every frame padded, {key} holds NaN.")


def Batch(subject: LayerUnderTest) -> None:
    """In evaluation, an example's outputs are the same alone as in a batch."""
    batched = {key: axes for key, axes in subject.output_axes.items() if BATCH in axes}
    if not batched:
        raise NotApplicable('no output has a "batch" axis')
    rows = range(subject.example.Size(BATCH))
    alone = [subject.Call(subject.Take(BATCH, [row]), do_eval=True) for row in rows]
    joined = {
        key: np.concatenate([outputs[key] for outputs in alone], axes.index(BATCH))
        for key, axes in batched.items()
    }
    _AssertSameUnpadded(subject, joined, "with each row run alone")


def Steps(subject: LayerUnderTest) -> None:
    """In evaluation, a few frames at a time give what the full pass gives."""
    steps, layer = subject.example.steps, subject.layer
    if steps is None:
        raise NotApplicable("the example has no steps")
    key = subject.OutputKey(steps.output) if steps.output else next(iter(subject.evaluated))
    full, axes = subject.evaluated[key], subject.output_axes[key]
    if steps.axis not in axes:
        raise Violation(f"{key} has no {steps.axis} axis to step along. Set Steps.output.")
    length, position, pieces = subject.example.Size(steps.axis), axes.index(steps.axis), []
    with cluster_factory.SetEval(True), random_streams.GlobalStepContext(STEP):
        theta = layer.theta
        state = subject.Apply(steps.start, layer, subject.inputs, theta)
        for t in range(0, length, steps.frames):
            frames = subject.Take(steps.axis, range(t, min(t + steps.frames, length)))
            piece, state = subject.Apply(steps.step, layer, frames, theta, state, t)
            pieces.append(
                piece if len(piece.shape) == full.ndim else np.expand_dims(piece, position)
            )
    _AssertSameUnpadded(subject, {key: np.concatenate(pieces, position)}, "step by step")


def _AssertSameUnpadded(subject: LayerUnderTest, actual: dict[str, Array], when: str) -> None:
    expected = {key: subject.evaluated[key] for key in actual}
    if all(actual[key].shape == expected[key].shape for key in actual):
        actual, expected = subject.Unpadded(actual), subject.Unpadded(expected)
    AssertSame(actual, expected, when)
