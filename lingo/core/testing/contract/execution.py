"""The clauses that a layer's gradients are right, and that it computes the same however it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.base.layer import BaseLayer
from lingo.core.testing.contract.example import Array, Floats
from lingo.core.testing.contract.layer_under_test import STEP, LayerUnderTest, Rng, Tensors
from lingo.core.testing.contract.verdicts import AssertSame, NotApplicable, ToArrays, Violation

_DELTA = 1e-6
_TOLERANCE = 1e-6


def _Differentiate(
    subject: LayerUnderTest, layer: BaseLayer, inputs: Tensors, *, use_tape: bool = True
) -> tuple[Tensors, Tensors]:
    """The outputs in training, and the gradients of a random weighted sum of them."""
    inputs = {key: tf.convert_to_tensor(value) for key, value in inputs.items()}
    sources = _Sources(subject, layer, inputs)
    with tf.GradientTape() as tape:
        if use_tape:
            tape.watch(sources)
        outputs = subject.Call(inputs, do_eval=False, layer=layer)
        terms = [
            tf.reduce_sum(outputs[key] * tf.cast(_Cotangent(subject, key), outputs[key].dtype))
            for key in _FloatOutputs(outputs)
        ]
    if not terms or not sources:
        return outputs, {}
    gradient = tape.gradient if use_tape else tf.gradients
    found = gradient(terms, list(sources.values()))
    return outputs, {
        key: tf.zeros_like(source) if value is None else tf.convert_to_tensor(value)
        for (key, source), value in zip(sources.items(), found, strict=True)
    }


def Gradients(subject: LayerUnderTest) -> None:
    """In float64, symbolic gradients for the weights and inputs equal numeric ones."""
    layer = subject.Rebuild(subject.params.Copy().Set(dtype=tf.float64))
    inputs = {
        k: x.astype(np.float64) if x.dtype.kind == "f" else x for k, x in subject.inputs.items()
    }
    symbolic = ToArrays(_Differentiate(subject, layer, inputs)[1])
    if not symbolic:
        raise NotApplicable("no float output depends on a weight or on Floats")
    start = ToArrays(_Sources(subject, layer, inputs))

    def Outputs(moves: dict[str, Array]) -> dict[str, Array]:
        moved = {key: start[key] + move for key, move in moves.items()}
        theta = layer.MakeTheta(lambda w: tf.convert_to_tensor(moved.get(w.name, w.variable)))
        return ToArrays(subject.Call(inputs | moved, do_eval=False, layer=layer, theta=theta))

    def Mismatch(keys: Iterable[str]) -> str:
        """Describes how the symbolic and numeric slopes differ, or returns "" if they agree.

        Slopes are taken along one random direction, which needs two passes and no Jacobian.
        """
        direction = {key: Rng(f"move {key}").standard_normal(start[key].shape) for key in keys}
        above, below = (
            Outputs({k: sign * _DELTA * d for k, d in direction.items()}) for sign in (1, -1)
        )
        numeric = sum(
            np.sum((above[key] - below[key]) * _Cotangent(subject, key)) / (2 * _DELTA)
            for key in _FloatOutputs(above)
        )
        slopes = [np.sum(symbolic[key] * d) for key, d in direction.items()]
        if abs(numeric - sum(slopes)) <= _TOLERANCE * (1 + np.abs(slopes).sum()):
            return ""
        return f"gives a slope of {sum(slopes):.8g}, but finite differences give {numeric:.8g}"

    if overall := Mismatch(symbolic):
        culprits = (f"for {key} {found}" for key in symbolic if (found := Mismatch([key])))
        raise Violation(f"in training, the gradient {next(culprits, overall)}.")


def _Sources(subject: LayerUnderTest, layer: BaseLayer, inputs: Tensors) -> Tensors:
    """Returns the tensors to take gradients for: the `Floats` inputs and the trainable weights."""
    floats = {key: inputs[key] for key, spec in subject.specs.items() if isinstance(spec, Floats)}
    return floats | {w.name: w.variable for w in layer.Weights() if w.variable.trainable}


def _FloatOutputs(outputs: Tensors) -> list[str]:
    is_float = {key: tf.as_dtype(x.dtype).is_floating for key, x in outputs.items()}
    return [key for key in outputs if key.startswith("output") and is_float[key]]


def _Cotangent(subject: LayerUnderTest, key: str) -> Array:
    """Returns the fixed random weights of the output `key` in the sum that is differentiated."""
    shape = subject.expected[f"{key} in training"].shape
    return np.asarray(Rng(f"weigh {key}").standard_normal(shape, np.float32))


def Function(subject: LayerUnderTest) -> None:
    """In a `tf.function` without AutoGraph, the outputs are the eager ones."""
    AssertSame(_RunTraced(subject, subject.CallInBothModes), subject.expected, "in a tf.function")


def UnknownSizes(subject: LayerUnderTest) -> None:
    """Traced with no size for any named axis, outputs and gradients are the eager ones."""
    if not subject.named_axes:
        raise NotApplicable("no input has a named axis")
    actual = _RunTraced(
        subject, functools.partial(_OutputsAndGradients, subject), knows_sizes=False
    )
    when = f"in a tf.function with unknown {' and '.join(subject.named_axes)}"
    AssertSame(actual, _OutputsAndGradients(subject, subject.inputs), when)


def Xla(subject: LayerUnderTest) -> None:
    """Under XLA, outputs and gradients are the eager ones."""
    actual = _RunTraced(subject, functools.partial(_OutputsAndGradients, subject), jit_compile=True)
    AssertSame(actual, _OutputsAndGradients(subject, subject.inputs), "under XLA")


def Session(subject: LayerUnderTest) -> None:
    """Built in a `tf.Graph` and run in a session, outputs and `tf.gradients` are the eager ones."""
    expected, weights = _OutputsAndGradients(subject, subject.inputs), subject.weights
    seed = random_streams.GraphSeed()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.random.set_seed(seed)
        layer = subject.params.Instantiate()
        inputs = {k: tf.compat.v1.placeholder(x.dtype, x.shape) for k, x in subject.inputs.items()}
        fetches = _OutputsAndGradients(subject, inputs, layer, use_tape=False)
        session.run([w.variable.assign(weights[w.name]) for w in layer.Weights()])
        actual = session.run(fetches, {inputs[key]: x for key, x in subject.inputs.items()})
    AssertSame(actual, expected, "in a session")


def _OutputsAndGradients(
    subject: LayerUnderTest,
    inputs: Tensors,
    layer: BaseLayer | None = None,
    *,
    use_tape: bool = True,
) -> Tensors:
    """Returns the outputs in evaluation and in training, and the gradients, in one dict."""
    layer = layer or subject.layer
    evaluated = subject.Call(inputs, do_eval=True, layer=layer)
    trained, found = _Differentiate(subject, layer, inputs, use_tape=use_tape)
    return (
        {f"{key} in evaluation": tensor for key, tensor in evaluated.items()}
        | {f"{key} in training": tensor for key, tensor in trained.items()}
        | {f"the gradient for {key}": tensor for key, tensor in found.items()}
    )


def _RunTraced(
    subject: LayerUnderTest,
    fn: Callable[[Tensors], Tensors],
    *,
    knows_sizes: bool = True,
    jit_compile: bool = False,
) -> Any:
    """Runs `fn` on the example's inputs within a `tf.function`."""
    inputs = {key: tf.constant(value) for key, value in subject.inputs.items()}
    signature = {}
    for key, tensor in inputs.items():
        partial = [axis if isinstance(axis, int) else None for axis in subject.specs[key].axes]
        signature[key] = tf.TensorSpec(tensor.shape if knows_sizes else partial, tensor.dtype)
    # The step is an argument, as in training. Were it a constant, the random draws would be folded
    # before XLA saw them.
    inputs["step"], signature["step"] = tf.constant(STEP), tf.TensorSpec([], tf.int32)
    function = tf.function(lambda x: fn(x), autograph=False, jit_compile=jit_compile)
    return function.get_concrete_function(signature)(inputs)
