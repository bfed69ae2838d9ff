"""Group normalisation."""

from __future__ import annotations

import math
from typing import Annotated

import tensorflow as tf

from lingo.core.base import initializers, shapes, tensors
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.params import ParamsError, Positive, Range, Size
from lingo.core.params.nested_map import NestedMap

_FLOPS_PER_ELEMENT = 10


class GroupNormLayer(BaseLayer):
    """Normalises each example over groups of adjacent channels and all axes but the batch.

    The result is multiplied by `1 + gamma` and shifted by `beta`. Padded frames are left out of the
    statistics, but are not zeroed in the output.
    """

    class Params(BaseLayer.Params):
        dim: Size = 0
        """The number of channels."""
        num_groups: Size = 32
        """How many groups to make, unless `min_group_size` allows only fewer."""
        min_group_size: Size = 1
        """The fewest channels in a group."""
        cumulative: bool = False
        """Normalises each frame by the statistics up to it, so that the layer can stream."""
        input_rank: Annotated[int, Range(at_least=3)] = 4
        """3 for `[batch, time, dim]`, 4 for `[batch, time, frequency, dim]`, 5 for volumes."""
        epsilon: Positive = 1e-3
        """Added to the variance."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.dim % self.group_size or (p.dim > p.num_groups and p.dim % p.num_groups):
            raise ParamsError(
                f"dim ({p.dim}) does not split evenly into num_groups ({p.num_groups}) groups of "
                f"at least min_group_size ({p.min_group_size})."
            )
        weight = WeightParams(
            [1] * (p.input_rank - 1) + [p.dim],
            WeightInit.Constant(0.0),
            collections=[initializers.SKIP_LP_REGULARIZATION],
        )
        self.CreateVariable("beta", weight)
        self.CreateVariable("gamma", weight)

    @property
    def group_size(self) -> int:
        p = self.params
        return max(p.dim // p.num_groups, min(p.min_group_size, p.dim))

    @property
    def num_groups(self) -> int:
        return self.params.dim // self.group_size

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        """Normalises `[batch, time, ..., dim]`. Also returns any `[batch, time]` paddings."""
        outputs, paddings, _ = self._Normalize(theta, inputs, paddings, self.zero_state(1))
        return outputs if paddings is None else (outputs, paddings)

    def zero_state(self, batch_size: int | tf.Tensor) -> NestedMap:
        """The state before a stream's first frame: running totals, for each group."""
        if not self.params.cumulative:
            return NestedMap()
        dtype = tf.float64 if self.fprop_dtype == tf.float64 else tf.float32
        totals = tf.zeros([batch_size, self.num_groups], dtype)
        return NestedMap(cached_sum=totals, cached_count=totals, cached_var=totals)

    def StreamStep(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor, state0: NestedMap
    ) -> tuple[tf.Tensor, tf.Tensor, NestedMap]:
        """`FProp` on the next frames of a stream. Returns outputs, paddings and the next state."""
        if not self.params.cumulative:
            raise ParamsError("StreamStep needs cumulative=True.")
        return self._Normalize(theta, inputs, paddings, state0)

    def _Normalize(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None, state: NestedMap
    ) -> tuple[tf.Tensor, tf.Tensor | None, NestedMap]:
        """Returns the normalised inputs, the paddings and the next state.

        Only a `cumulative` norm uses `state`, which holds the running totals of earlier frames.
        """
        p = self.params
        inner_axes = ["any"] * (p.input_rank - 3)
        inputs = self.CheckInput(inputs, "inputs", ["batch", "time", *inner_axes, "dim"])
        if paddings is not None:
            frames = [("batch", inputs.shape[0]), ("time", inputs.shape[1])]
            paddings = self.CheckPaddings(paddings, "paddings", frames)

        shape = shapes.GetShape(inputs)
        batch, time, width = shape[0], shape[1], math.prod(shape[2:-1])
        x = tf.reshape(
            tensors.Widen(inputs), [batch, time, width, self.num_groups, self.group_size]
        )

        def Total(per_frame: tf.Tensor, key: str) -> tf.Tensor:
            """Sums `[batch, time, groups]` over all frames, or up to each one."""
            if p.cumulative:
                return tf.cumsum(per_frame, axis=1) + state[key][:, None]
            return tf.reduce_sum(per_frame, axis=1, keepdims=True)

        def Unpadded(values: tf.Tensor) -> tf.Tensor:
            return values if paddings is None else tensors.ApplyPadding(paddings, values)

        per_group = tf.cast(width * self.group_size, x.dtype)
        counts = Total(Unpadded(tf.fill([batch, time, 1], per_group)), "cached_count")
        divisor = tf.maximum(counts, 1)
        sums = Total(Unpadded(tf.reduce_sum(x, [2, 4])), "cached_sum")
        deviations = x - (sums / divisor)[:, :, None, :, None]
        squares = Total(tf.reduce_sum(tf.square(Unpadded(deviations)), [2, 4]), "cached_var")
        x = deviations * tf.math.rsqrt(squares / divisor + p.epsilon)[:, :, None, :, None]

        gamma, beta = tf.cast(theta.gamma, x.dtype), tf.cast(theta.beta, x.dtype)
        outputs = tf.cast(tf.reshape(x, shape) * (1 + gamma) + beta, inputs.dtype)
        if p.cumulative:
            totals = NestedMap(cached_sum=sums, cached_count=counts, cached_var=squares)
            state = totals.Transform(lambda total: total[:, -1])
        return outputs, paddings, state

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:
        out_shapes = (inputs,) if paddings is None else (inputs, paddings)
        return NestedMap(flops=inputs.size * _FLOPS_PER_ELEMENT, out_shapes=out_shapes)
