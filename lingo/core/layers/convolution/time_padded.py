"""Convolutions of padded sequences: Lingvo's `conv_layers_with_time_padding` module."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit
from lingo.core.layers import spatial
from lingo.core.layers.convolution.framed import FramedConvolution
from lingo.core.params import ParamsError, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

__all__ = [
    "BaseConv2DLayerWithPadding",
    "CausalConv2DLayerWithPadding",
    "CausalDepthwiseConv2DLayer",
    "Conv2DLayerWithPadding",
    "DepthwiseConv2DLayer",
]


class BaseConv2DLayerWithPadding(FramedConvolution):
    """A convolution and its bias. Padded frames are read as 0; padded outputs are not zeroed."""

    class Params(FramedConvolution.Params):
        filter_stride: tuple[Size, Size] = (1, 1)
        bias_init: WeightInit = WeightInit.Constant(0.0)
        """How the bias starts."""

        def _UnusedParams(self) -> UnusedParams:
            if not self.bias:
                yield ["bias_init"], "the layer has no bias. Set its bias."

    _PADDING: spatial.Padding = "SAME"

    def __init__(self, params: Params) -> None:
        super().__init__(params, params.bias_init)

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Convolves `[batch, time, width, in_channels]`, which has `[batch, time]` paddings.

        Returns `[batch, out_time, out_width, output_channels]` and its paddings.
        """
        inputs, paddings = self._CheckFrames(inputs, paddings)
        outputs = self._AddBias(theta, self._Convolve(theta, inputs, self._PADDING))
        return outputs, self._OutPaddings(paddings)


class _CausalConvolution(BaseConv2DLayerWithPadding):
    """Sees no later frame, and so can also take a sequence in pieces."""

    _PADDING = "CAUSAL"

    def zero_state(self, batch_size: int | tf.Tensor, width: int = 1) -> NestedMap:
        """The state before a stream's first frame: `context`, the frames still in reach."""
        shape = [batch_size, self._NumContextFrames(), width, self.input_channels]
        return NestedMap(context=tf.zeros(shape, self.fprop_dtype))

    def StreamStep(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None, state0: NestedMap
    ) -> tuple[tf.Tensor, tf.Tensor | None, NestedMap]:
        """`FProp` on the next frames of a stream. Returns outputs, paddings and the next state.

        The number of frames must be a multiple of the time stride.
        """
        p = self.params
        if p.filter_shape[1] != 1:
            raise ParamsError(f"StreamStep needs a filter_shape of width 1, not {p.filter_shape}.")
        inputs, paddings = self._CheckFrames(inputs, paddings)
        batch, time, width, channels = inputs.shape
        if time is not None and time % p.filter_stride[0]:
            raise shapes.InputError(
                f"inputs has {time} frames, not a multiple of the stride, {p.filter_stride[0]}."
            )
        axes: list[shapes.Axis] = [
            ("batch", batch),
            self._NumContextFrames(),
            ("width", width),
            channels,
        ]
        context = self.CheckInput(state0.context, "state0.context", axes)
        frames = tf.concat([context, inputs], axis=1)
        outputs = self._AddBias(theta, self._Convolve(theta, frames, "VALID"))
        next_context = tf.ensure_shape(frames[:, shapes.GetShape(inputs)[1] :], context.shape)
        return outputs, self._OutPaddings(paddings), NestedMap(context=next_context)

    def _NumContextFrames(self) -> int:
        return (self.params.filter_shape[0] - 1) * self.params.dilation_rate[0]


class Conv2DLayerWithPadding(BaseConv2DLayerWithPadding):
    """A SAME convolution of a padded sequence, across all channels."""


class CausalConv2DLayerWithPadding(_CausalConvolution, Conv2DLayerWithPadding):
    """A `Conv2DLayerWithPadding` that sees no later frame, and can stream."""


class DepthwiseConv2DLayer(BaseConv2DLayerWithPadding):
    """A SAME convolution of a padded sequence, of each channel alone."""

    _IS_DEPTHWISE = True


class CausalDepthwiseConv2DLayer(_CausalConvolution, DepthwiseConv2DLayer):
    """A `DepthwiseConv2DLayer` that sees no later frame, and can stream."""
