"""2D convolution with its batch norm and activation, as one layer."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import tensors
from lingo.core.base.tshape import Shape
from lingo.core.layers import activations, spatial
from lingo.core.layers.convolution.framed import FramedConvolution
from lingo.core.layers.normalization import BatchNormLayer
from lingo.core.params import Probability, UnusedParams
from lingo.core.params.nested_map import NestedMap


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


ConvLayer = Conv2DLayer
