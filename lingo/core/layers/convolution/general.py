"""Plain convolutions, which take no paddings: 1D, 2D or 3D, in either layout."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import precision
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers import convolution_ops, spatial
from lingo.core.params import REQUIRED, ParamsError, Size
from lingo.core.params.nested_map import NestedMap


class _PlainConvolution(BaseLayer):
    """The weights, checks and layout that a convolution and its transpose have in common."""

    class Params(BaseLayer.Params):
        filter_shape: tuple[Size, ...] = REQUIRED
        """`(*window, in_channels, out_channels)`, with a window of one, two or three axes."""
        filter_stride: Size | tuple[Size, ...] = 1
        """The step between windows: one for all axes, or one for each."""
        dilations: Size | tuple[Size, ...] = 1
        """The step between a window's taps: one for all axes, or one for each."""
        bias: bool = False
        """Adds `b` to each output channel."""
        data_format: spatial.DataFormat = "NHWC"
        """NHWC for channels last, NCHW for channels on axis 1. Weights are the same in both."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self._strides, self._dilations = _StridesAndDilations(p)
        self.CreateVariable("w", WeightParams(p.filter_shape))
        if p.bias:
            self.CreateVariable("b", WeightParams(p.filter_shape[-1:], WeightInit.Constant(0.0)))

    def FProp(self, theta: NestedMap, inputs: tf.Tensor) -> tf.Tensor:
        """Convolves `[batch, *sizes, in_channels]` to `[batch, *out_sizes, out_channels]`.

        With NCHW, the channels are on axis 1 in both.
        """
        p = self.params
        axes = spatial.InputAxes(p.data_format, len(self._strides), p.filter_shape[-2])
        inputs = spatial.ToChannelsLast(self.CheckInput(inputs, "inputs", axes), p.data_format)
        outputs = self._Convolve(inputs, theta.w)
        if p.bias:
            outputs = precision.AddBias(outputs, theta.b)
        return spatial.FromChannelsLast(outputs, p.data_format)

    def OutShape(self, in_shape: Iterable[int | None]) -> list[int | None]:
        """The shape of the outputs for inputs of this one. None is an unknown size."""
        return self._OutShape(self.params, in_shape)

    @classmethod
    def _OutShape(cls, p: Params, in_shape: Iterable[Any]) -> list[Any]:
        batch, sizes, _ = spatial.SplitShape(p.data_format, in_shape)
        strides, dilations = _StridesAndDilations(p)
        out_sizes = cls._OutSizes(p, sizes, spatial.Spans(p.filter_shape[:-2], dilations), strides)
        return spatial.Arrange(p.data_format, batch, out_sizes, p.filter_shape[-1])

    def _Convolve(self, inputs: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    @classmethod
    def _OutSizes(
        cls, p: Any, sizes: Sequence[Any], spans: Sequence[int], strides: Sequence[int]
    ) -> list[Any]:
        raise NotImplementedError


class ConvolutionLayer(_PlainConvolution):
    """A 1D, 2D or 3D convolution, by the length of `filter_shape`.

    Every layout, float dtype, stride and dilation works on every device, with gradients.

    >>> p = ConvolutionLayer.Params(name="conv", filter_shape=(3, 3, 3, 1, 8), filter_stride=2)
    >>> p.Instantiate().OutShape([None, 16, 16, 9, 1])
    [None, 8, 8, 5, 8]
    """

    class Params(_PlainConvolution.Params):
        padding: Literal["SAME", "VALID", "CAUSAL"] = "SAME"
        """SAME gives `ceil(size / stride)` outputs, and VALID only those of whole windows. CAUSAL
        is SAME, but no output sees a later position on the first spatial axis."""

    def _Convolve(self, inputs: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
        return convolution_ops.Convolve(
            inputs, filters, self._strides, self._dilations, self.params.padding
        )

    @classmethod
    def _OutSizes(
        cls, p: Params, sizes: Sequence[Any], spans: Sequence[int], strides: Sequence[int]
    ) -> list[Any]:
        return spatial.OutSizes(sizes, spans, strides, p.padding)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape) -> NestedMap:
        outputs = Shape(cls._OutShape(p, inputs))
        flops = outputs.size * (2 * math.prod(p.filter_shape[:-1]) + p.bias)
        return NestedMap(flops=flops, out_shapes=(outputs,))


class TransposedConvolutionLayer(_PlainConvolution):
    """A 1D, 2D or 3D transposed convolution, which enlarges its input by `filter_stride`.

    Each input position adds its own multiple of the filter to the output. `filter_shape` ends in
    this layer's input and output channels, in that order.

    >>> p = TransposedConvolutionLayer.Params(name="up", filter_shape=(2, 2, 8, 4), filter_stride=2)
    >>> p.Instantiate().OutShape([None, 5, 7, 8])
    [None, 10, 14, 4]
    """

    class Params(_PlainConvolution.Params):
        padding: Literal["SAME", "VALID"] = "SAME"
        """SAME gives `size * stride` outputs. VALID also keeps the filter's overhang."""

    def _Convolve(self, inputs: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
        padding = self.params.padding
        return convolution_ops.ConvolveTransposed(
            inputs, filters, self._strides, self._dilations, padding
        )

    @classmethod
    def _OutSizes(
        cls, p: Params, sizes: Sequence[Any], spans: Sequence[int], strides: Sequence[int]
    ) -> list[Any]:
        return convolution_ops.TransposedSizes(sizes, spans, strides, p.padding)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape) -> NestedMap:
        outputs = Shape(cls._OutShape(p, inputs))
        taps = math.prod(p.filter_shape[:-2]) * p.filter_shape[-1]
        return NestedMap(
            flops=2 * inputs.size * taps + int(p.bias) * outputs.size, out_shapes=(outputs,)
        )


class Conv2DLayerNoPadding(ConvolutionLayer):
    """`ConvolutionLayer` in 2D, under Lingvo's name. "No padding" means no `paddings` argument."""

    class Params(ConvolutionLayer.Params):
        filter_shape: tuple[Size, Size, Size, Size] = (0, 0, 0, 0)
        """`(height, width, in_channels, out_channels)`."""
        filter_stride: tuple[Size, Size] = (0, 0)
        """The step between windows, down and across."""
        dilations: tuple[Size, Size] = (1, 1)
        """The step between a window's taps, down and across."""


def _StridesAndDilations(p: _PlainConvolution.Params) -> tuple[Sequence[int], Sequence[int]]:
    """The stride and the dilation of each spatial axis."""
    num_axes = len(p.filter_shape) - 2
    if not 1 <= num_axes <= 3:
        raise ParamsError(
            "filter_shape must be a window of 1 to 3 sizes, then the input and output channels, "
            f"not {p.filter_shape}."
        )

    def PerAxis(name: str) -> Sequence[int]:
        steps = p.Get(name)
        if isinstance(steps, int):
            return (steps,) * num_axes
        if len(steps) != num_axes:
            raise ParamsError(
                f"{name} {steps} must have one step for each of the {num_axes} spatial axes of "
                f"filter_shape {p.filter_shape}."
            )
        return tuple(steps)

    return PerAxis("filter_stride"), PerAxis("dilations")
