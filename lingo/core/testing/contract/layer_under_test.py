"""Builds an example's layer with random weights, draws its inputs, and runs it."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import random_streams, updates
from lingo.core.base.layer import BaseLayer
from lingo.core.devices import cluster_factory
from lingo.core.params.nested_map import NestedMap
from lingo.core.testing.contract.example import BATCH, Array, Example, Input, Paddings
from lingo.core.testing.contract.verdicts import ToArrays, Violation

Tensors = dict[str, Any]
"""Maps paths, such as `inputs[0].paddings` or `output[1]`, to tensors or arrays."""

Axes = tuple[str | None, ...]
"""For each axis of a tensor, the named axis that it goes with, if any."""

STEP = 7
"""The global step, which is fixed so that dropout draws the same masks in every run."""


def Leaves(tree: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields `(key, leaf)` for each leaf that is not None, in the order of `tf.nest.flatten`."""
    if isinstance(tree, Mapping):
        for name in sorted(tree):
            yield from Leaves(tree[name], f"{key}.{name}")
    elif isinstance(tree, (list, tuple)):
        for index, item in enumerate(tree):
            yield from Leaves(item, f"{key}[{index}]")
    elif tree is not None:
        yield key, tree


def Rng(purpose: str) -> np.random.Generator:
    """Returns a generator seeded by `purpose`, so that no clause passes or fails by chance."""
    return np.random.default_rng(zlib.crc32(purpose.encode()))


class LayerUnderTest:
    """An example's layer, inputs and expected outputs, which all the clauses share."""

    def __init__(self, example: Example) -> None:
        self.example = example
        self.params = example.params.Copy().Set(
            name=example.params.name or "layer", fprop_dtype=None
        )
        self._arguments = (list(example.inputs), dict(example.kwargs))
        leaves = [*Leaves(example.inputs, "inputs"), *Leaves(example.kwargs, "kwargs")]
        self.specs = {key: leaf for key, leaf in leaves if isinstance(leaf, Input)}
        self.inputs: dict[str, Array] = {
            key: spec.Draw([example.Size(axis) for axis in spec.axes], Rng(key))
            for key, spec in self.specs.items()
        }
        self.paddings = {k: spec for k, spec in self.specs.items() if isinstance(spec, Paddings)}
        named = {axis for spec in self.specs.values() for axis in spec.axes}
        self.named_axes = sorted(axis for axis in named if isinstance(axis, str))

    # Building.

    @functools.cached_property
    def layer(self) -> BaseLayer:
        """The layer, built eagerly, with random weights: zero biases would hide mistakes."""
        layer: BaseLayer = self.params.Instantiate()
        for weight in layer.Weights():
            weight.variable.assign(_Randomized(weight.variable, Rng(weight.name)))
        return layer

    @functools.cached_property
    def weights(self) -> dict[str, Array]:
        return {weight.name: weight.variable.numpy() for weight in self.layer.Weights()}

    def Rebuild(self, params: BaseLayer.Params) -> BaseLayer:
        """A layer from a variation of the params, with the same weights."""
        layer: BaseLayer = params.Instantiate()
        for weight in layer.Weights():
            weight.variable.assign(tf.cast(self.weights[weight.name], weight.variable.dtype))
        return layer

    # Running.

    def Arguments(
        self, inputs: Tensors, convert: Callable[[Any], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The example's arguments, with `convert(inputs[key])` for each of its `Input`s."""
        values = (convert(inputs[key]) for key in self.specs)
        args, kwargs = tf.nest.map_structure(
            lambda leaf: next(values) if isinstance(leaf, Input) else leaf, self._arguments
        )
        return args, kwargs

    def Apply(self, fn: Callable[..., Any], layer: BaseLayer, inputs: Tensors, *first: Any) -> Any:
        """`fn(layer, *first, *args, **kwargs)`, with floats in the layer's own dtype."""

        def Convert(value: Any) -> tf.Tensor:
            tensor = tf.convert_to_tensor(value)
            return tf.cast(tensor, layer.fprop_dtype) if tensor.dtype.is_floating else tensor

        args, kwargs = self.Arguments(inputs, Convert)
        return fn(layer, *first, *args, **kwargs)

    def Call(
        self,
        inputs: Tensors,
        *,
        do_eval: bool,
        layer: BaseLayer | None = None,
        theta: NestedMap | None = None,
    ) -> Tensors:
        """Calls the layer, and returns its outputs and its updates of moving averages by path.

        `inputs` may also hold the global step, under "step".
        """
        layer, call = layer or self.layer, self.example.call
        for accumulator in layer.accumulators.Flatten():
            accumulator.Reset()  # It may hold a tensor of the last clause's graph.
        with (
            cluster_factory.SetEval(do_eval),
            random_streams.GlobalStepContext(inputs.get("step", STEP)),
            updates.CollectUpdates() as asked,
        ):
            fn = getattr(type(layer), call) if isinstance(call, str) else call
            outputs = self.Apply(fn, layer, inputs, layer.theta if theta is None else theta)
        leaves = [*Leaves(outputs, "output"), *Leaves([u.value for u in asked], "update")]
        return {key: tf.convert_to_tensor(leaf) for key, leaf in leaves}

    def CallInBothModes(self, inputs: Tensors, **how: Any) -> Tensors:
        return {
            f"{key} in {mode}": tensor
            for mode, do_eval in (("evaluation", True), ("training", False))
            for key, tensor in self.Call(inputs, do_eval=do_eval, **how).items()
        }

    @functools.cached_property
    def expected(self) -> dict[str, Array]:
        """The eager outputs in both modes, to which the clauses compare others."""
        return ToArrays(self.CallInBothModes(self.inputs))

    @functools.cached_property
    def evaluated(self) -> dict[str, Array]:
        """The eager outputs in evaluation."""
        return ToArrays(self.Call(self.inputs, do_eval=True))

    # Axes.

    def Take(self, axis: str, indices: Sequence[int]) -> dict[str, Array]:
        """The inputs, with only these positions of a named axis."""
        return {
            key: _Take(x, self.specs[key].axes, axis, indices) for key, x in self.inputs.items()
        }

    @functools.cached_property
    def output_axes(self) -> dict[str, Axes]:
        """The named axes of each output, found by doubling each axis of the inputs in turn."""
        found: dict[str, list[str | None]] = {k: [None] * x.ndim for k, x in self.evaluated.items()}
        for name in self.named_axes:
            doubled = self.Take(name, [i // 2 for i in range(2 * self.example.Size(name))])
            for key, output in self.Call(doubled, do_eval=True).items():
                for axis in np.flatnonzero(np.not_equal(output.shape, self.evaluated[key].shape)):
                    if found[key][axis]:
                        raise Violation(
                            f"axis {axis} of {key} mixes {found[key][axis]} with {name}. Give the "
                            "example a `call` that reshapes it."
                        )
                    found[key][axis] = name
        return {key: tuple(axes) for key, axes in found.items()}

    def OutputKey(self, path: str) -> str:
        """The key of the output that an example names as `"[1]"` or `"state.m"`."""
        key = f"output{path}" if path.startswith(("[", ".")) else f"output.{path}"
        if key not in self.evaluated:
            raise Violation(f"the example names {key}, but there are {list(self.evaluated)}.")
        return key

    def Unpadded(self, outputs: Tensors) -> dict[str, Array]:
        """Returns `outputs` with zeros in the padded frames, which may hold any value."""
        masks: list[tuple[Array, Sequence[Any]]]
        masks = [(self.inputs[key], spec.axes) for key, spec in self.paddings.items()]
        if self.example.output_paddings:
            paddings_key = self.OutputKey(self.example.output_paddings)
            masks = [(self.evaluated[paddings_key], self.output_axes[paddings_key])]
        kept = ToArrays(outputs)
        for key, output in kept.items():
            if not self.example.output_paddings or key != paddings_key:
                is_padded = IsPadded(output.shape, self.output_axes.get(key, ()), masks)
                kept[key] = np.where(is_padded, np.zeros_like(output), output)
        return kept


def _Take(array: Array, axes: Sequence[Any], name: str, indices: Sequence[int]) -> Array:
    for position, axis in enumerate(axes):
        if axis == name:
            array = np.take(array, indices, position)
    return array


def IsPadded(
    shape: Sequence[int], axes: Sequence[Any], masks: Sequence[tuple[Array, Sequence[Any]]]
) -> Array:
    """Returns a mask of `shape` that is true in the frames that any `(paddings, axes)` pads."""
    padded, grid = np.zeros(shape, bool), np.indices(shape, sparse=True)
    for paddings, their_axes in masks:
        names = [axis for axis in their_axes if isinstance(axis, str)]
        if not set(names) <= set(axes):
            continue
        # Self-attention's probabilities have the same sequence twice.
        last = next((name for name in names if name != BATCH), BATCH)
        for position in (i for i, axis in enumerate(axes) if axis == last):
            where = {name: list(axes).index(name) for name in names} | {last: position}
            if any(shape[where[n]] != paddings.shape[list(their_axes).index(n)] for n in names):
                raise Violation(
                    f"an output of shape {list(shape)} has other frames than the paddings, "
                    f"{list(paddings.shape)}. Set the example's output_paddings."
                )
            padded |= paddings[tuple(grid[where[a]] if a in where else 0 for a in their_axes)] > 0
    return padded


def _Randomized(variable: tf.Variable, rng: np.random.Generator) -> Array:
    """Returns a random value for `variable`, of a scale that keeps the layer well behaved."""
    value: Array = np.asarray(variable.numpy())
    if not variable.dtype.is_floating or not value.size:
        return value
    if not variable.trainable:  # It may be a variance, so it only grows.
        drawn = value + rng.uniform(0.1, 0.5, value.shape)
    elif value.size > 1 and np.ptp(value) == 0:  # A bias or a scale stays near its start.
        drawn = value + rng.normal(0, 0.2, value.shape)
    else:
        drawn = rng.normal(0, max(math.prod(value.shape[:-1]), 4) ** -0.5, value.shape)
    return np.asarray(drawn, value.dtype)
