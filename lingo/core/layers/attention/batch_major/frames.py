"""Layers without weights that drop or zero the frames of `[batch, time, ...]`."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.params import Count, ParamsError, Size
from lingo.core.params.nested_map import NestedMap


class PaddingLayer(BaseLayer):
    """Zeroes the padded frames."""

    def FProp(self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor) -> tf.Tensor:
        """Zeroes the padded frames of `[batch, time, ...]`. `paddings` is `[batch, time]`."""
        return tensors.ApplyPadding(paddings, inputs)

    @classmethod
    def FPropMeta(cls, p: BaseLayer.Params, inputs: Shape, paddings: Shape) -> NestedMap:
        return NestedMap(flops=2 * inputs.size, out_shapes=(inputs,))


class StrideLayer(BaseLayer):
    """Keeps every `stride`-th frame, beginning with the first."""

    class Params(BaseLayer.Params):
        stride: Count = 0
        """The step between those that are kept. 0 keeps the first frame alone."""
        first_n: Size | None = None
        """Reads only this many frames at the start of the input, and drops the rest."""
        axis: Size = 1
        """The axis of time."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if not params.stride and params.first_n not in (None, 1):
            raise ParamsError(f"a stride of 0 keeps one frame, but first_n is {params.first_n}.")

    def FProp(self, theta: NestedMap, x: tf.Tensor) -> tf.Tensor:
        """Subsamples `[batch, time, ...]` inputs along `axis`."""
        p = self.params
        kept = slice(None, p.first_n, p.stride) if p.stride else slice(1)
        return tf.convert_to_tensor(x)[(*[slice(None)] * p.axis, kept)]

    @classmethod
    def FPropMeta(cls, p: Params, x: Shape) -> NestedMap:
        time = x[p.axis]
        if p.first_n:
            time = min(time, p.first_n) if isinstance(time, int) else p.first_n
        kept = (time + p.stride - 1) // p.stride if p.stride else 1
        return NestedMap(flops=1, out_shapes=(Shape([*x[: p.axis], kept, *x[p.axis + 1 :]]),))
