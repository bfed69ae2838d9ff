"""Says which class or token each row of a weight stands for, so that it can be loaded by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal, TypeAlias

import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.layers.convolution.general import ConvolutionLayer
from lingo.core.layers.dense import ProjectionLayer
from lingo.core.layers.embedding import EmbeddingLayer, SimpleEmbeddingLayer
from lingo.core.layers.softmax.full import SimpleFullSoftmax
from lingo.core.layers.softmax.single_shard import SharedSoftmaxLayer

__all__ = ["NamedAxis", "Of"]

Kind: TypeAlias = Literal["classes", "tokens"]

UNUSED = "<unused>"
"""The name of the spare rows in a table that is larger than its vocabulary."""


@dataclasses.dataclass(frozen=True)
class NamedAxis:
    """The axis of one weight that is indexed by classes or tokens.

    Attributes:
        kind: What the names are names of.
        weight: The weight's name in a checkpoint.
        axis: The axis, or None if the layer is of a class whose layout lingo does not know. Such a
            weight cannot be rearranged, so it is loaded only for the same names in the same order.
        names: A name for each index along the axis, which is called a row whichever axis it is. If
            a name has several rows, its first matches its first in a checkpoint, and so on.
        shards: The weights that make up one table with this one, itself included.
    """

    kind: Kind
    weight: str
    axis: int | None
    names: list[str]
    shards: list[str]


def Of(layer: BaseLayer, kind: Kind, names: Sequence[str]) -> list[NamedAxis]:
    """The named axes of an embedding or output layer that has an id or an output for each name."""
    if isinstance(layer, SharedSoftmaxLayer):
        layer = layer.softmax
    weight_names = {weight.variable.ref(): weight.name for weight in layer.Weights()}
    variables = layer.vars

    def Table(
        shards: Sequence[tf.Variable], axis: int | None, interleaved: bool = False
    ) -> list[NamedAxis]:
        """Each shard has a block of consecutive rows, or else every nth row."""
        weights, count = [weight_names[shard.ref()] for shard in shards], len(shards)
        size = len(names) if axis is None else shards[0].shape[axis]
        padded = Padded(names, size * count)
        parts = [
            padded[i::count] if interleaved else padded[i * size : (i + 1) * size]
            for i in range(count)
        ]
        return [
            NamedAxis(kind, weight, axis, part, weights)
            for weight, part in zip(weights, parts, strict=True)
        ]

    if isinstance(layer, SimpleFullSoftmax):
        p = layer.params
        matrices = [variables[f"weight_{i}"] for i in range(p.num_shards)]
        axes = Table(matrices, 0 if p.use_num_classes_major_weight else 1)
        if p.use_bias:
            axes += Table([variables[f"bias_{i}"] for i in range(p.num_shards)], 0)
        return axes
    if isinstance(layer, EmbeddingLayer):
        return Table(variables.wm, 0, interleaved=True)
    if isinstance(layer, SimpleEmbeddingLayer):
        return Table([variables.wm], 0)

    axes = []
    is_linear = isinstance(layer, (ProjectionLayer, ConvolutionLayer))
    for variable in {variable.ref(): variable for variable in variables.Flatten()}.values():
        shape = variable.shape.as_list()
        if is_linear and shape[-1:] == [len(names)]:
            axes += Table([variable], len(shape) - 1)
        elif len(names) in shape:
            axes += Table([variable], None)
    return axes


def Padded(names: Sequence[str], size: int) -> list[str]:
    """The names of the rows of a table of this size.

    >>> Padded(["a", "b"], 3)
    ['a', 'b', '<unused>']
    """
    return [*names[:size], *[UNUSED] * (size - len(names))]
