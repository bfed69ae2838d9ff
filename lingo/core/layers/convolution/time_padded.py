"""Convolutions of padded sequences: Lingvo's `conv_layers_with_time_padding` module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit
from lingo.core.base.tshape import Shape
from lingo.core.layers import spatial
from lingo.core.layers.convolution.framed import FramedConvolution
from lingo.core.layers.convolution.padded_layers import ConvBatchNormLayer, PaddingLayer
from lingo.core.layers.dropout import DropoutLayer, DropoutRate
from lingo.core.layers.pooling import GlobalPoolingLayer
from lingo.core.params import ParamsError, Positive, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

__all__ = [
    "BaseConv2DLayerWithPadding",
    "CausalConv2DLayerWithPadding",
    "CausalDepthwiseConv2DLayer",
    "CausalNormalizedDepthwiseConv2DLayer",
    "ComputeConvOutputPadding",
    "ComputeConvOutputShape",
    "Conv2DLayerWithPadding",
    "ConvBatchNormLayer",
    "DepthwiseConv2DLayer",
    "GlobalPoolingLayer",
    "NormalizedDepthwiseConv2DLayer",
    "PaddingLayer",
]


def ComputeConvOutputShape(
    in_shape: Sequence[Any] | tf.Tensor,
    t_stride: int,
    f_stride: int,
    outc: int | None = None,
    padding: Literal["SAME", "VALID"] = "SAME",
) -> list[Any]:
    """`[batch, time, width, channels]` after these strides. `outc` replaces the channels.

    SAME rounds the sizes up and VALID down, whatever the window. None is an unknown size.
    """
    batch, *sizes, channels = (in_shape[axis] for axis in range(4))
    strided = [
        None if size is None else (size + (stride - 1) * (padding == "SAME")) // stride
        for size, stride in zip(sizes, (t_stride, f_stride), strict=True)
    ]
    return [batch, *strided, channels if outc is None else outc]


def ComputeConvOutputPadding(
    paddings: tf.Tensor,
    window: int,
    stride: int,
    padding_algorithm: Literal["SAME", "VALID"] = "SAME",
    v2_padding: bool = False,
) -> tf.Tensor:
    """The `[batch, time]` paddings after a convolution or pooling along time.

    An output frame is padded if any frame in its window is. Without `v2_padding`, the frames that
    would fill the last stride count as padded, and a stride of 1 changes nothing. With it and SAME,
    an output frame is padded if the frame at its centre is.
    """
    paddings = tf.convert_to_tensor(paddings)
    if v2_padding:
        if padding_algorithm == "SAME":
            return paddings[:, ::stride]
    elif stride == 1:
        return paddings
    elif padding_algorithm == "VALID":
        missing = -shapes.GetShape(paddings)[1] % stride
        paddings = tf.pad(paddings, [[0, 0], [0, missing]], constant_values=1)
    return spatial.OutPaddings(paddings, window, stride, padding_algorithm)


class BaseConv2DLayerWithPadding(FramedConvolution):
    """A convolution and its bias. Padded frames are read as 0; padded outputs are not zeroed."""

    class Params(FramedConvolution.Params):
        filter_stride: tuple[Size, Size] = (1, 1)
        bias_init: WeightInit = WeightInit.Constant(0.0)
        """How the bias starts."""
        v2_padding: bool = False
        """Centres output i on frame i·stride, and takes its padding from that frame.

        With a stride, a sequence's outputs then do not depend on the length of its batch.
        """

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
        padding = self._PADDING
        if self.params.v2_padding and padding == "SAME":
            padding = "CENTERED"
        outputs = self._AddBias(theta, self._Convolve(theta, inputs, padding))
        return outputs, self._OutPaddings(paddings)

    def _OutPaddings(self, paddings: tf.Tensor | None) -> tf.Tensor | None:
        if paddings is None or not self.params.v2_padding:
            return super()._OutPaddings(paddings)
        return paddings[:, :: self.params.filter_stride[0]]


class _CausalConvolution(BaseConv2DLayerWithPadding):
    """The base of convolutions that see no later frame, and so can stream."""

    _PADDING = "CAUSAL"

    def zero_state(self, batch_size: int | tf.Tensor, width: int = 1) -> NestedMap:
        """Returns a stream's initial state, whose `context` holds the last input frames."""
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


class NormalizedDepthwiseConv2DLayer(DepthwiseConv2DLayer):
    """A lightweight convolution: each filter is a softmax over time (Wu et al., 2019).

    `filter_shape` is `(time, 1, heads, outputs)`. Channel i has the filters of head i mod `heads`.
    """

    class Params(DepthwiseConv2DLayer.Params):
        weight_tiling_factor: Size = 1
        """How many channels share each head's filters."""
        temperature: Positive = 1.0
        """Divides the weights before the softmax."""
        dropconnect_prob: DropoutRate = 0.0
        """Dropout on the filters' taps."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.filter_shape[1] != 1 or params.weight_norm:
            raise ParamsError("it needs a filter_shape of width 1, and no weight_norm.")
        self.CreateChild("dropconnect", DropoutLayer.Params(keep_prob=1 - params.dropconnect_prob))

    @property
    def input_channels(self) -> int:
        return self.params.filter_shape[2] * self.params.weight_tiling_factor

    @classmethod
    def OutputChannels(cls, p: Params) -> int:  # type: ignore[override]
        return super().OutputChannels(p) * p.weight_tiling_factor

    def _Convolve(self, theta: NestedMap, inputs: tf.Tensor, padding: spatial.Padding) -> tf.Tensor:
        p = self.params
        taps = self.dropconnect.FProp(theta.dropconnect, tf.nn.softmax(theta.w / p.temperature, 0))
        filters = tf.tile(taps, [1, 1, p.weight_tiling_factor, 1])
        return super()._Convolve(NestedMap(theta, w=filters), inputs, padding)

    @classmethod
    def FPropMeta(  # type: ignore[override]
        cls, p: Params, inputs: Shape, paddings: Shape | None = None
    ) -> NestedMap:
        out_shapes = super().FPropMeta(p, inputs, paddings).out_shapes
        flops = 5 * p.filter_shape[0] * out_shapes[0].size  # Lingvo's estimate.
        return NestedMap(flops=flops, out_shapes=out_shapes)


class CausalNormalizedDepthwiseConv2DLayer(_CausalConvolution, NormalizedDepthwiseConv2DLayer):
    """A `NormalizedDepthwiseConv2DLayer` that sees no later frame, and can stream."""
