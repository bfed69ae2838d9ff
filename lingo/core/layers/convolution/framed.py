"""The base of Lingvo's 2D convolutions, whose height is time and may be padded."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import tensorflow as tf

from lingo.core.base import precision, tensors
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import Axis
from lingo.core.base.tshape import Shape
from lingo.core.layers import convolution_ops, spatial
from lingo.core.params import Size
from lingo.core.params.nested_map import NestedMap


class FramedConvolution(BaseLayer):
    """The weights, shapes and linear part of a convolution of `[batch, time, width, channels]`."""

    class Params(BaseLayer.Params):
        filter_shape: tuple[Size, Size, Size, Size] = (0, 0, 0, 0)
        """`(time, width, in_channels, out_channels)`. In a depthwise layer the last is the number
        of outputs for each input channel."""
        filter_stride: tuple[Size, Size] = (0, 0)
        """The step between windows, along time and width."""
        dilation_rate: tuple[Size, Size] = (1, 1)
        """The step between a window's taps, along time and width."""
        weight_norm: bool = False
        """Scales each output channel's filter to the length `1 + g`."""
        bias: bool = False
        """Adds `b` to each output channel."""

    _IS_DEPTHWISE: ClassVar[bool] = False

    def __init__(self, params: Params, bias_init: WeightInit | None = None) -> None:
        super().__init__(params)
        p, zero = self.params, WeightInit.Constant(0.0)
        self.CreateVariable("w", WeightParams(p.filter_shape))
        if p.weight_norm:
            self.CreateVariable("g", WeightParams(self.filter_output_shape, zero))
        if p.bias:
            self.CreateVariable("b", WeightParams([self.output_channels], bias_init or zero))

    @property
    def input_channels(self) -> int:
        return self.params.filter_shape[2]

    @property
    def output_channels(self) -> int:
        return self.OutputChannels(self.params)

    @property
    def filter_output_shape(self) -> list[int]:
        """The axes of the filter that index the output channels."""
        return list(self.params.filter_shape[self._NumSummedAxes() :])

    def OutShape(self, in_shape: Iterable[int | None]) -> list[int | None]:
        """The shape of the outputs for inputs of this one. None is an unknown size."""
        return self.OutputShape(self.params, in_shape)

    @classmethod
    def _NumSummedAxes(cls) -> int:
        """How many leading axes of the filter one output sums over. The rest index channels."""
        return 2 if cls._IS_DEPTHWISE else 3

    @classmethod
    def OutputChannels(cls, p: Params) -> int:
        """Returns the number of output channels, without building the layer."""
        return math.prod(p.filter_shape[cls._NumSummedAxes() :])

    @classmethod
    def OutputShape(cls, params: Params, in_shape: Iterable[Any]) -> list[Any]:
        """Returns the shape of the outputs, as `OutShape` does, without building the layer."""
        batch, *sizes, _ = in_shape
        out_sizes = spatial.OutSizes(sizes, params.filter_shape[:2], params.filter_stride, "SAME")
        return [batch, *out_sizes, cls.OutputChannels(params)]

    def _CheckFrames(
        self, inputs: tf.Tensor, paddings: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Checks the inputs and paddings, and returns them with the padded frames zeroed."""
        axes: list[Axis] = ["batch", "time", "width", ("channels", self.input_channels)]
        inputs = self.CheckInput(inputs, "inputs", axes)
        if paddings is None:
            return inputs, None
        frames = [("batch", inputs.shape[0]), ("time", inputs.shape[1])]
        paddings = self.CheckPaddings(paddings, "paddings", frames)
        return tensors.ApplyPadding(paddings, inputs), paddings

    def _Convolve(self, theta: NestedMap, inputs: tf.Tensor, padding: spatial.Padding) -> tf.Tensor:
        p, filters = self.params, theta.w
        if p.weight_norm:
            directions = tf.math.l2_normalize(
                tensors.Widen(filters), [*range(self._NumSummedAxes())]
            )
            filters = directions * (1 + tensors.Widen(theta.g))
        return convolution_ops.Convolve(
            inputs, filters, p.filter_stride, p.dilation_rate, padding, depthwise=self._IS_DEPTHWISE
        )

    def _AddBias(self, theta: NestedMap, outputs: tf.Tensor) -> tf.Tensor:
        return precision.AddBias(outputs, theta.b) if self.params.bias else outputs

    def _OutPaddings(self, paddings: tf.Tensor | None) -> tf.Tensor | None:
        stride = self.params.filter_stride[0]
        return None if paddings is None else spatial.OutPaddings(paddings, stride, stride)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:
        outputs = Shape(cls.OutputShape(p, inputs))
        flops = outputs.size * (2 * math.prod(p.filter_shape[: cls._NumSummedAxes()]) + p.bias)
        return NestedMap(
            flops=flops, out_shapes=(outputs, None if paddings is None else outputs[:2])
        )
