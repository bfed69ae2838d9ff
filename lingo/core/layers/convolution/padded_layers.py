"""Layers that stand between the convolutions of a padded sequence, and pass on its paddings."""

from __future__ import annotations

from typing import Annotated, Literal

import tensorflow as tf

from lingo.core.base import tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers.combinators import linear
from lingo.core.layers.normalization import BatchNormLayer
from lingo.core.params import REQUIRED, ParamsError, Range
from lingo.core.params.nested_map import NestedMap


class BiasLayer(linear.BiasLayer):
    """A bias for each channel."""

    def FProp(  # type: ignore[override]
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Adds the bias to `[batch, time, width, dims]`. Returns the outputs and the paddings."""
        return super().FProp(theta, inputs), paddings

    @classmethod
    def FPropMeta(  # type: ignore[override]
        cls, p: linear.BiasLayer.Params, inputs: Shape, paddings: Shape
    ) -> NestedMap:
        return NestedMap(flops=inputs.size, out_shapes=(inputs, paddings))


class ConvBatchNormLayer(BatchNormLayer):
    """A `BatchNormLayer` that returns the paddings too."""

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Normalises `[batch, time, width, dim]`. Returns the outputs and the paddings."""
        return super().FProp(theta, inputs, paddings), paddings

    @classmethod
    def FPropMeta(
        cls, p: BatchNormLayer.Params, inputs: Shape, paddings: Shape | None = None
    ) -> NestedMap:
        return NestedMap(flops=super().FPropMeta(p, inputs).flops, out_shapes=(inputs, paddings))


class PaddingLayer(BaseLayer):
    """Zeroes the padded frames."""

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Zeroes padded frames of `[batch, time, width, channels]`. Also returns the paddings."""
        return tensors.ApplyPadding(paddings, inputs), paddings

    @classmethod
    def FPropMeta(cls, p: BaseLayer.Params, inputs: Shape, paddings: Shape) -> NestedMap:
        return NestedMap(flops=inputs.size, out_shapes=(inputs, paddings))


class CausalPoolingLayer(BaseLayer):
    """The mean or maximum of each frame and those before it. Padded frames are left out."""

    class Params(BaseLayer.Params):
        pooling_type: Literal["AVG", "MAX"] = "AVG"
        """What to take of the frames."""
        left_context: Annotated[int, Range(at_least=-1)] = REQUIRED
        """How many frames to take it of, counting the current one. For the mean, -1 is all."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.left_context == 0 or (params.left_context < 0 and params.pooling_type == "MAX"):
            raise ParamsError("left_context must be at least 1, or -1 for a cumulative AVG.")

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Pools `[batch, time, width, channels]` over time. Also returns the paddings."""
        x = self.CheckInput(inputs, "inputs", ["batch", "time", "width", "channels"])
        frames = [("batch", x.shape[0]), ("time", x.shape[1])]
        paddings = self.CheckPaddings(paddings, "paddings", frames)
        if self.params.pooling_type == "MAX":
            least = x.dtype.min
            pooled = tf.reduce_max(
                self._Shifted(tensors.ApplyPadding(paddings, x, least), least), 0
            )
        else:
            counts = self._Sum(1 - paddings[:, :, None, None])
            pooled = self._Sum(tensors.ApplyPadding(paddings, x)) / tf.maximum(counts, 1)
        return tensors.ApplyPadding(paddings, tf.cast(pooled, x.dtype)), paddings

    def _Sum(self, x: tf.Tensor) -> tf.Tensor:
        if self.params.left_context < 0:
            return tf.cumsum(tensors.Widen(x), axis=1)
        return tf.reduce_sum(self._Shifted(tensors.Widen(x), 0), 0)

    def _Shifted(self, x: tf.Tensor, outside: float) -> tf.Tensor:
        """Stacks `x` at each delay, as `[left_context, batch, time, ...]`.

        The frames before the start have the value `outside`.
        """
        size, time = self.params.left_context, tf.shape(x)[1]
        longer = tf.pad(x, [[0, 0], [size - 1, 0], [0, 0], [0, 0]], constant_values=outside)
        return tf.stack([tf.ensure_shape(longer[:, i : i + time], x.shape) for i in range(size)])

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape) -> NestedMap:
        return NestedMap(flops=inputs.size * abs(p.left_context), out_shapes=(inputs, paddings))
