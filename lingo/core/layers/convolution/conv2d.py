"""2D convolution with its batch norm and activation, as one layer."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from lingo.core.base import tensors
from lingo.core.base.tshape import Shape
from lingo.core.layers import activations, spatial
from lingo.core.layers.convolution.framed import FramedConvolution
from lingo.core.layers.normalization import BatchNormLayer
from lingo.core.params import CopyFieldsTo, Probability, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

_FOR_THE_DEPTHWISE_PART = {
    "batch_norm",
    "bn_decay",
    "causal_convolution",
    "dilation_rate",
    "filter_stride",
    "weight_norm",
}


class BaseConv2DLayer(FramedConvolution):
    """A SAME convolution, then bias, batch norm and activation. Padded frames become 0."""

    class Params(FramedConvolution.Params):
        activation: activations.Activation = "RELU"
        """Applied after batch norm."""
        batch_norm: bool = True
        """Applies a `BatchNormLayer`, the child `bn`."""
        bn_decay: Probability = 0.999
        """How much of batch norm's moving statistics each step keeps."""
        conv_last: bool = False
        """Applies batch norm and the activation to the inputs, before the convolution."""
        causal_convolution: bool = False
        """Lets no output see a later frame."""

        def _UnusedParams(self) -> UnusedParams:
            if not self.batch_norm:
                yield ["bn_decay"], "the layer has no batch norm. Set its batch_norm."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.batch_norm:
            dim = self.input_channels if p.conv_last else self.output_channels
            self.CreateChild("bn", BatchNormLayer.Params(dim=dim, decay=p.bn_decay), scope="")

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Convolves `[batch, time, width, in_channels]`, which has `[batch, time]` paddings.

        Returns `[batch, out_time, out_width, output_channels]`, and its paddings or None.
        """
        p = self.params
        x, paddings = self._CheckFrames(inputs, paddings)
        out_paddings = self._OutPaddings(paddings)
        if p.conv_last:
            x = self._NormalizeAndActivate(theta, x, paddings)
        padding: spatial.Padding = "CAUSAL" if p.causal_convolution else "SAME"
        x = self._AddBias(theta, self._Convolve(theta, x, padding))
        if not p.conv_last:
            x = self._NormalizeAndActivate(theta, x, out_paddings)
        return x if out_paddings is None else tensors.ApplyPadding(out_paddings, x), out_paddings

    def _NormalizeAndActivate(
        self, theta: NestedMap, x: tf.Tensor, paddings: tf.Tensor | None
    ) -> tf.Tensor:
        if self.params.batch_norm:
            x = self.bn.FProp(theta.bn, x, paddings)
        return activations.GetFn(self.params.activation)(x)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:  # type: ignore[override]
        meta = super().FPropMeta(p, inputs, paddings)
        activated = inputs if p.conv_last else meta.out_shapes[0]
        meta.flops += activated.size * activations.GetFlops(p.activation)
        if p.batch_norm:
            meta.flops += BatchNormLayer.FPropMeta(BatchNormLayer.Params(), activated).flops
        return meta


class Conv2DLayer(BaseConv2DLayer):
    """A SAME convolution across all channels, then bias, batch norm and activation."""


class DepthwiseConv2DLayer(BaseConv2DLayer):
    """As `Conv2DLayer`, but each input channel is convolved alone, with filters of its own."""

    _IS_DEPTHWISE = True


class SeparableConv2DLayer(Conv2DLayer):
    """A depthwise convolution with the window of `filter_shape`, then a 1x1 `Conv2DLayer`.

    Both have batch norm and weight norm if this layer has. Its own `params` become the second's.
    """

    class Params(Conv2DLayer.Params):
        depth_multiplier: Size = 1
        """How many channels the depthwise convolution makes of each."""
        depthwise_tpl: DepthwiseConv2DLayer.Params = DepthwiseConv2DLayer.Params(activation="NONE")
        """The template of the depthwise convolution."""

    def __init__(self, params: Params) -> None:
        params.Validate()
        depthwise, pointwise = self._Parts(params)
        super().__init__(pointwise)
        self.CreateChild("depthwise_conv", depthwise)

    @staticmethod
    def _Parts(p: Params) -> tuple[DepthwiseConv2DLayer.Params, Params]:
        *window, in_channels, out_channels = p.filter_shape
        depthwise = p.depthwise_tpl.Copy()
        depthwise.Set(filter_shape=(*window, in_channels, p.depth_multiplier))
        CopyFieldsTo(p, depthwise, skip=set(p.GetKeys()) - _FOR_THE_DEPTHWISE_PART)
        pointwise = p.Copy().Set(filter_stride=(1, 1), dilation_rate=(1, 1))
        pointwise.filter_shape = (1, 1, in_channels * p.depth_multiplier, out_channels)
        return depthwise, pointwise

    def OutShape(self, in_shape: Iterable[int | None]) -> list[int | None]:
        return super().OutShape(self.depthwise_conv.OutShape(in_shape))

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        inputs, paddings = self.depthwise_conv.FProp(theta.depthwise_conv, inputs, paddings)
        return super().FProp(theta, inputs, paddings)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:  # type: ignore[override]
        depthwise, pointwise = cls._Parts(p)
        first = depthwise.cls.FPropMeta(depthwise, inputs, paddings)
        second = super().FPropMeta(pointwise, *first.out_shapes)
        return NestedMap(flops=first.flops + second.flops, out_shapes=second.out_shapes)


ConvLayer = Conv2DLayer
