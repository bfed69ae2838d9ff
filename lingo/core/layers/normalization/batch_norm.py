"""Batch normalisation."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from lingo.core.base import shapes, tensors, updates
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.devices import replicas
from lingo.core.layers import spatial
from lingo.core.params import ParamsError, Positive, Probability, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

_EPSILON = 1e-3
_FLOPS_PER_ELEMENT = 10

Moments = tuple[tf.Tensor, tf.Tensor]
"""The mean and the biased variance of each channel."""


class BatchNormLayer(BaseLayer):
    """Normalises each channel over the batch and all other axes, skipping padded positions.

    Training uses the batch's mean and biased variance, and moves `moving_mean` and
    `moving_variance` toward them with each training step. Evaluation uses the moving ones. The
    result is multiplied by `1 + gamma` and shifted by `beta`. Epsilon is 1e-3, and statistics are
    float32 under half precision.
    """

    class Params(BaseLayer.Params):
        dim: Size = 0
        """The number of channels."""
        decay: Probability = 0.999
        """How much of the moving statistics each step keeps."""
        data_format: spatial.DataFormat = "NHWC"
        """NHWC for channels last, NCHW for channels on axis 1, at any rank."""
        use_moving_avg_in_training: bool = False
        """Normalises by the moving statistics in training too, and has no `beta` or `gamma`."""
        freeze_bn_stats: bool = False
        """Normalises by the moving statistics in training too, and leaves them as they are."""
        gamma_zero_init: bool = False
        """Multiplies by `gamma` itself, which starts at 0, so a residual branch starts silent."""
        gamma_one_init: bool = False
        """Multiplies by `gamma` itself, which starts at 1."""
        set_padded_output_to_zero: bool = True
        """Zeroes the output at padded positions."""
        use_fused_batch_norm_for_eval: bool = False
        """Applies the moving statistics with the fused kernel, as training does the batch's."""
        enable_cross_replica_sum_on_tpu: bool = True
        """Takes the statistics over all replicas' rows, on any kind of device."""

        def _UnusedParams(self) -> UnusedParams:
            if self.freeze_bn_stats:
                yield ["decay"], "the moving statistics are frozen. Turn freeze_bn_stats off."
            if self.use_moving_avg_in_training:
                keys = [key for key in ("gamma_zero_init", "gamma_one_init") if self.Get(key)]
                yield keys, "the layer has no gamma. Turn use_moving_avg_in_training off."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.gamma_zero_init and p.gamma_one_init:
            raise ParamsError("set gamma_zero_init or gamma_one_init, not both.")

        def Create(name: str, value: float, trainable: bool) -> None:
            # In half precision, a step of 1 - decay would be lost to rounding.
            dtype = p.dtype if trainable or p.dtype.size >= 4 else tf.float32
            self.CreateVariable(
                name, WeightParams([p.dim], WeightInit.Constant(value), dtype), trainable
            )

        if not p.use_moving_avg_in_training:
            Create("beta", 0.0, trainable=True)
            Create("gamma", float(p.gamma_one_init), trainable=True)
        Create("moving_mean", 0.0, trainable=False)
        Create("moving_variance", 1.0, trainable=False)

    @property
    def epsilon(self) -> float:
        return _EPSILON

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Normalises `[batch, ..., dim]`, or `[batch, dim, ...]` with channels first.

        `paddings` has the shape of `inputs`, with 1 for the channels and for any axis along which
        it is the same: `[batch, time, 1, 1]`. Trailing axes of size 1 may be left out.
        """
        p = self.params
        axes = spatial.Arrange(p.data_format, "batch", [...], "dim")
        inputs = self.CheckInput(inputs, "inputs", axes)
        if paddings is not None:
            paddings = self._CheckedPaddings(paddings, inputs)
            # Otherwise a NaN in a padded frame would reach the gradients.
            if p.set_padded_output_to_zero:
                inputs = tensors.ApplyPadding(paddings, inputs)

        moving = tensors.Widen(theta.moving_mean), tensors.Widen(theta.moving_variance)
        can_fuse = inputs.dtype != tf.float64
        if self.do_eval or p.freeze_bn_stats or p.use_moving_avg_in_training:
            if can_fuse and p.use_fused_batch_norm_for_eval:
                outputs, _ = self._NormalizeFused(theta, inputs, moving)
            else:
                outputs = self._Normalize(theta, inputs, moving)
            if not (self.do_eval or p.freeze_bn_stats):
                self._Update(self._Moments(inputs, paddings))
        elif can_fuse and paddings is None and not self._SpansReplicas():
            outputs, moments = self._NormalizeFused(theta, inputs, None)
            self._Update(moments)
        else:
            moments = self._Moments(inputs, paddings)
            outputs = self._Normalize(theta, inputs, moments)
            self._Update(moments)

        if paddings is not None and p.set_padded_output_to_zero:
            outputs = tensors.ApplyPadding(paddings, outputs)
        return outputs

    def _CheckedPaddings(self, paddings: Any, inputs: tf.Tensor) -> tf.Tensor:
        """Returns `paddings` expanded to the rank of `inputs`, and checks that it broadcasts."""
        paddings = self.CheckPaddings(paddings, "paddings", [...])
        while paddings.shape.rank < inputs.shape.rank:
            paddings = paddings[..., None]
        batch, sizes, _ = spatial.SplitShape(self.params.data_format, inputs.shape)
        full = spatial.Arrange(self.params.data_format, batch, sizes, 1)
        given = paddings.shape.as_list()
        if len(given) > len(full) or any(
            None not in (size, full_size) and size not in (1, full_size)
            for size, full_size in zip(given, full, strict=True)
        ):
            raise shapes.InputError(f"paddings must broadcast to {full}, but has shape {given}.")
        return paddings

    def _Moments(self, inputs: tf.Tensor, paddings: tf.Tensor | None) -> Moments:
        """Returns each channel's mean and biased variance over the unpadded positions."""
        x = tensors.Widen(inputs)
        batch, others, _ = spatial.SplitShape(self.params.data_format, range(x.shape.rank))
        axes = [batch, *others]
        is_spanning = self._SpansReplicas()
        if paddings is None and not is_spanning:
            mean, variance = tf.nn.moments(x, axes)
            return mean, variance
        if paddings is None:
            paddings = tf.zeros([1] * x.shape.rank, x.dtype)
        # The number of positions that each entry of `paddings` is broadcast to.
        repeats = tf.size(x) // tf.maximum(tf.size(paddings) * self.params.dim, 1)
        count = tf.reduce_sum(1 - tf.cast(paddings, x.dtype)) * tf.cast(repeats, x.dtype)
        total = tf.reduce_sum(tensors.ApplyPadding(paddings, x), axes)
        if is_spanning:
            both = replicas.Sum(tf.concat([total, [count]], 0))
            total, count = both[:-1], both[-1]
        count = tf.maximum(count, 1)
        mean = total / count
        deviations = tensors.ApplyPadding(paddings, x - self._PerChannel(mean, x))
        squares = tf.reduce_sum(tf.square(deviations), axes)
        return mean, (replicas.Sum(squares) if is_spanning else squares) / count

    def _SpansReplicas(self) -> bool:
        """Whether to sum the statistics over replicas. Raises ParamsError if it cannot."""
        if not (self.params.enable_cross_replica_sum_on_tpu and replicas.HasPeers()):
            return False
        if not replicas.CanSum():
            raise ParamsError(
                "batch norm within a loop, a pipeline or jit_compile cannot take its statistics "
                "over all the replicas. Use one replica or another norm, or turn jit_compile off. "
                "With enable_cross_replica_sum_on_tpu=False each replica takes its own statistics, "
                "and the result depends on their number."
            )
        return True

    def _ScaleAndShift(self, theta: NestedMap, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        p = self.params
        if p.use_moving_avg_in_training:
            return tf.ones([p.dim], dtype), tf.zeros([p.dim], dtype)
        gamma, beta = tf.cast(theta.gamma, dtype), tf.cast(theta.beta, dtype)
        return gamma if p.gamma_zero_init or p.gamma_one_init else 1 + gamma, beta

    def _Normalize(self, theta: NestedMap, inputs: tf.Tensor, moments: Moments) -> tf.Tensor:
        x = tensors.Widen(inputs)
        mean, variance = (tf.cast(moment, x.dtype) for moment in moments)
        scale, shift = self._ScaleAndShift(theta, x.dtype)
        scale = scale * tf.math.rsqrt(variance + self.epsilon)  # A variable has no *=.
        outputs = x * self._PerChannel(scale, x) + self._PerChannel(shift - mean * scale, x)
        return tf.cast(outputs, inputs.dtype)

    def _NormalizeFused(
        self, theta: NestedMap, inputs: tf.Tensor, moments: Moments | None
    ) -> tuple[tf.Tensor, Moments]:
        """Normalises with the fused kernel, and returns the outputs and the moments it used.

        If `moments` is None, it uses those of the batch.
        """
        p = self.params
        shape = shapes.GetShape(inputs)
        batch, sizes, _ = spatial.SplitShape(p.data_format, shape)
        image_shape = spatial.Arrange(p.data_format, batch, [math.prod(sizes), 1], p.dim)
        is_image = len(shape) == len(image_shape)
        x = spatial.ToKernelDtype(inputs)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            x if is_image else tf.reshape(x, image_shape),
            *self._ScaleAndShift(theta, tf.float32),
            *(tf.cast(moment, tf.float32) for moment in moments or ()),
            epsilon=self.epsilon,
            data_format="NCHW" if spatial.IsChannelsFirst(p.data_format) else "NHWC",
            is_training=moments is None,
        )
        outputs = tf.cast(outputs if is_image else tf.reshape(outputs, shape), inputs.dtype)
        if moments is None:
            # The kernel normalises by the biased variance but reports the unbiased one, and NaN
            # for a batch too small to have one.
            count = tf.cast(batch * math.prod(sizes), tf.float32)
            moments = (
                tf.where(count > 0, mean, 0),
                tf.where(count > 1, variance * (1 - 1 / count), 0),
            )
        return outputs, moments

    def _PerChannel(self, vector: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """A `[dim]` vector, shaped to broadcast against `x`."""
        if spatial.IsChannelsFirst(self.params.data_format):
            return tf.reshape(vector, [self.params.dim] + [1] * (x.shape.rank - 2))
        return vector

    def _Update(self, moments: Moments) -> None:
        mean, variance = moments
        updates.UpdateMovingAverage(self.vars.moving_mean, mean, self.params.decay)
        updates.UpdateMovingAverage(self.vars.moving_variance, variance, self.params.decay)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:
        return NestedMap(flops=inputs.size * _FLOPS_PER_ELEMENT, out_shapes=(inputs,))


class BatchNormLayerNoPadding(BatchNormLayer):
    """A `BatchNormLayer` for pictures, with a faster decay and an epsilon of your choice."""

    class Params(BatchNormLayer.Params):
        decay: Probability = 0.997
        epsilon: Positive = _EPSILON
        """Added to the variance."""

    @property
    def epsilon(self) -> float:
        return self.params.epsilon
