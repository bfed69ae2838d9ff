"""A builder of convolutional blocks, which take and return a padded sequence and its paddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base.initializers import WeightInit
from lingo.core.base.tshape import Shape
from lingo.core.layers.activations import Activation, ActivationLayer
from lingo.core.layers.convolution.padded_layers import BiasLayer, CausalPoolingLayer
from lingo.core.layers.convolution.time_padded import (
    CausalConv2DLayerWithPadding,
    CausalDepthwiseConv2DLayer,
    CausalNormalizedDepthwiseConv2DLayer,
    Conv2DLayerWithPadding,
    ConvBatchNormLayer,
    DepthwiseConv2DLayer,
    GlobalPoolingLayer,
    NormalizedDepthwiseConv2DLayer,
    PaddingLayer,
)
from lingo.core.layers.residual import ResidualAddLayer
from lingo.core.lingvo.builder import Base, LayerParams, Wire
from lingo.core.params import ParamsError

__all__ = [
    "ActivationLayer",
    "BiasLayer",
    "Builder",
    "CausalConv2DLayerWithPadding",
    "CausalDepthwiseConv2DLayer",
    "CausalNormalizedDepthwiseConv2DLayer",
    "CausalPoolingLayer",
    "Conv2DLayerWithPadding",
    "ConvBatchNormLayer",
    "DepthwiseConv2DLayer",
    "NormalizedDepthwiseConv2DLayer",
    "PaddingLayer",
]

Pair = Sequence[int] | None
"""Along time and width. None is (1, 1)."""

_GLU_FLOPS_PER_ELEMENT = 15


class GatedConvolutionParts(Base):
    """The steps around the convolution of a lightweight block (Wu et al., 2019)."""

    def _ExpandDims(self, name: str) -> LayerParams:
        """Reshapes `[batch, time, dim]` to `[batch, time, 1, dim]`."""
        return self._Fn(
            name, lambda x: tf.expand_dims(x, 2), lambda x: Shape([*x[:2], 1, x[2]]), lambda x: 1
        )

    def _Squeeze(self, name: str) -> LayerParams:
        """Reshapes `[batch, time, 1, dim]` to `[batch, time, dim]`."""
        return self._Fn(name, lambda x: tf.squeeze(x, 2), lambda x: x[:2] + x[3:], lambda x: 1)

    def _GatedUnit(self, name: str, with_tanh: bool) -> LayerParams:
        """The second half of the last axis, times the sigmoid of the first."""

        def Gate(x: tf.Tensor) -> tf.Tensor:
            gates, values = tf.split(x, 2, axis=-1)
            return tf.sigmoid(gates) * (tf.tanh(values) if with_tanh else values)

        def Halved(x: Shape) -> Shape:
            return Shape([*x[:-1], x[-1] // 2])

        return self._Fn(name, Gate, Halved, lambda x: _GLU_FLOPS_PER_ELEMENT * x.size)


class Builder(GatedConvolutionParts):
    """Makes blocks on `[batch, time, width, channels]` and `[batch, time]` paddings.

    A block is the convolution, a norm or bias, and the activation. With `conv_last` it is the norm,
    the activation, the convolution and a bias. Either way its padded outputs are zero.
    """

    class Params(Base.Params):
        norm_layer_tpl: LayerParams | None = ConvBatchNormLayer.Params()
        """The norm, which has a `dim` and returns the paddings too. None leaves it out."""
        weight_norm: bool = False
        """Gives the convolutions weight norm."""
        v2_padding: bool = False
        """The convolutions' `v2_padding`."""

    def Conv2D(
        self,
        name: str,
        in_dim: int,
        out_dim: int,
        filter_shape: Sequence[int],
        stride: Pair = None,
        dilation: Pair = None,
        activation: Activation = "RELU",
        conv_last: bool = False,
        is_causal: bool = False,
    ) -> LayerParams:
        """A block that convolves across all channels. `filter_shape` is (time, width)."""
        conv = self._RawConv2D(
            "conv_2d", in_dim, out_dim, filter_shape, stride, dilation, is_causal
        )
        return self._Block(name, [conv], in_dim, out_dim, activation, conv_last)

    def DepthwiseConv2D(
        self,
        name: str,
        in_dim: int,
        depth_multiplier: int,
        filter_shape: Sequence[int],
        stride: Pair = None,
        dilation: Pair = None,
        activation: Activation = "RELU",
        conv_last: bool = False,
        is_causal: bool = False,
        qdomain: None = None,
    ) -> LayerParams:
        """A block that makes `depth_multiplier` channels from each channel alone."""
        conv = self._RawDepthwiseConv2D(
            "conv_2d", in_dim, depth_multiplier, filter_shape, stride, dilation, is_causal, qdomain
        )
        return self._Block(name, [conv], in_dim, in_dim * depth_multiplier, activation, conv_last)

    def SeparableConv2D(
        self,
        name: str,
        in_dim: int,
        out_dim: int,
        depth_multiplier: int,
        filter_shape: Sequence[int],
        stride: Pair = None,
        dilation: Pair = None,
        activation: Activation = "RELU",
        conv_last: bool = False,
        is_causal: bool = False,
    ) -> LayerParams:
        """A block with a depthwise convolution, and then a 1x1 one."""
        depthwise = self._RawDepthwiseConv2D(
            "conv_2d", in_dim, depth_multiplier, filter_shape, stride, dilation, is_causal
        )
        width = in_dim * depth_multiplier
        pointwise = self._RawConv2D("conv_1x1", width, out_dim, (1, 1), None, None, False)
        return self._Block(name, [depthwise, pointwise], in_dim, out_dim, activation, conv_last)

    def NormalizedDepthwiseConv2D(
        self,
        name: str,
        kernel_size: int,
        num_heads: int,
        in_dim: int,
        dropconnect_prob: float = 0,
        deterministic_dropout: bool = False,
        is_causal: bool = False,
        qdomain: None = None,
    ) -> LayerParams:
        """A lightweight convolution alone, whose `in_dim` channels share `num_heads` filters."""
        if in_dim % num_heads:
            raise ParamsError(f"num_heads ({num_heads}) must divide in_dim ({in_dim}).")
        cls = CausalNormalizedDepthwiseConv2DLayer if is_causal else NormalizedDepthwiseConv2DLayer
        return cls.Params(
            name=name,
            filter_shape=(kernel_size, 1, num_heads, 1),
            weight_tiling_factor=in_dim // num_heads,
            dropconnect_prob=dropconnect_prob,
            params_init=WeightInit.TruncatedGaussian(math.sqrt(2.6 / kernel_size)),
            v2_padding=self.params.v2_padding,
            fprop_dtype=self.params.fprop_dtype,
        ).Set(**{"qdomain.default": qdomain})

    def LConv(
        self,
        name: str,
        input_dim: int,
        kernel_size: int,
        activation: Activation = "RELU",
        is_causal: bool = False,
        glu_with_tanh: bool = False,
        residual_dropout_prob: float = 0,
    ) -> LayerParams:
        """A residual block around `DepthwiseConv2D`, on a NestedMap of `vec` and `paddings`.

        `vec` is `[batch, time, input_dim]`. As in Lingvo, `glu_with_tanh` has no effect.
        """
        conv = self.DepthwiseConv2D(
            name, input_dim, 1, (kernel_size, 1), activation=activation, is_causal=is_causal
        )
        return self._Residual(name, conv, input_dim, residual_dropout_prob)

    def NormalizedLConv(
        self,
        name: str,
        input_dim: int,
        kernel_size: int,
        num_heads: int,
        activation: Activation = "RELU",
        is_causal: bool = False,
        glu_with_tanh: bool = False,
        residual_dropout_prob: float = 0,
        dropconnect_prob: float = 0,
    ) -> LayerParams:
        """As `LConv`, around `NormalizedDepthwiseConv2D`, which has no activation."""
        conv = self.NormalizedDepthwiseConv2D(
            name, kernel_size, num_heads, input_dim, dropconnect_prob, is_causal=is_causal
        )
        return self._Residual(name, conv, input_dim, residual_dropout_prob)

    def _Residual(self, name: str, conv: LayerParams, dim: int, drop_prob: float) -> LayerParams:
        """A residual block: layer norm, a gated linear unit, `conv`, a projection and dropout."""
        before = self._Seq(
            "pre_conv",
            self._LN("ln", dim),
            self._Linear("linear", dim, 2 * dim),
            self._BiasNoPadding("bias", 2 * dim),
            self._Glu("glu", glu_with_tanh=False),
            self._ExpandDims("expand"),
        )
        after = self._Seq(
            "post_conv",
            self._Squeeze("squeeze"),
            self._Linear("linear", dim, dim),
            self._BiasNoPadding("bias", dim),
            self._Dropout("dropout", 1 - drop_prob),
        )
        return self._Graph(
            name, ["i"], ["o"], *ResidualWires(before, conv, after, self._Add("add"))
        )

    def _Block(
        self,
        name: str,
        convs: list[LayerParams],
        in_dim: int,
        out_dim: int,
        activation: Activation,
        conv_last: bool,
    ) -> LayerParams:
        act = self._Activation("act", activation)
        if conv_last:
            steps = [self._MaybeNorm("bn", in_dim), act, *convs, self._Bias("bias", out_dim)]
        else:
            steps = [*convs, self._NormOrBias("bn_or_bias", out_dim), act]
        return self._Seq(name, *steps, self._Padding("pad"))

    def _RawConv2D(
        self,
        name: str,
        in_dim: int,
        out_dim: int,
        filter_shape: Sequence[int],
        stride: Pair,
        dilation: Pair,
        is_causal: bool,
    ) -> LayerParams:
        cls = CausalConv2DLayerWithPadding if is_causal else Conv2DLayerWithPadding
        return self._Convolution(cls, name, (*filter_shape, in_dim, out_dim), stride, dilation)

    def _RawDepthwiseConv2D(
        self,
        name: str,
        in_dim: int,
        depth_multiplier: int,
        filter_shape: Sequence[int],
        stride: Pair,
        dilation: Pair,
        is_causal: bool,
        qdomain: None = None,
    ) -> LayerParams:
        cls = CausalDepthwiseConv2DLayer if is_causal else DepthwiseConv2DLayer
        shape = (*filter_shape, in_dim, depth_multiplier)
        p = self._Convolution(cls, name, shape, stride, dilation)
        return p.Set(**{"qdomain.default": qdomain})

    def _Convolution(
        self, cls: Any, name: str, shape: Sequence[int], stride: Pair, dilation: Pair
    ) -> LayerParams:
        p: LayerParams = cls.Params(
            name=name,
            filter_shape=shape,
            filter_stride=stride or (1, 1),
            dilation_rate=dilation or (1, 1),
            weight_norm=self.params.weight_norm,
            fprop_dtype=self.params.fprop_dtype,
            v2_padding=self.params.v2_padding,
        )
        return p

    def _BiasNoPadding(self, name: str, dims: int) -> LayerParams:
        """A bias on a bare tensor. This builder's `_Bias` also takes and returns paddings."""
        return super()._Bias(name, dims)

    def _Bias(self, name: str, dims: int) -> LayerParams:  # type: ignore[override]
        return BiasLayer.Params(name=name, dims=dims, fprop_dtype=self.params.fprop_dtype)

    def _Norm(self, name: str, dims: int) -> LayerParams:
        if not self.params.norm_layer_tpl:
            raise ParamsError(f"{name} needs the builder's norm_layer_tpl to be set.")
        p: LayerParams = self.params.norm_layer_tpl.Copy().Set(name=name, dim=dims)
        p.fprop_dtype = p.fprop_dtype or self.params.fprop_dtype
        return p

    def _NormOrBias(self, name: str, dims: int) -> LayerParams:
        return self._Norm(name, dims) if self.params.norm_layer_tpl else self._Bias(name, dims)

    def _MaybeNorm(self, name: str, dims: int) -> LayerParams:
        return self._Norm(name, dims) if self.params.norm_layer_tpl else self._Id(name)

    def _Activation(self, name: str, activation: Activation) -> LayerParams:  # type: ignore[override]
        return super()._Activation(name, activation)

    def _Padding(self, name: str) -> LayerParams:
        return PaddingLayer.Params(name=name)

    def _GlobalPooling(self, name: str, pooling_type: str) -> LayerParams:
        return GlobalPoolingLayer.Params(name=name).Set(pooling_type=pooling_type)

    def _Add(self, name: str, residual_weight: float = 1.0) -> LayerParams:
        return ResidualAddLayer.Params(name=name, residual_weight=residual_weight)

    def _Glu(self, name: str, glu_with_tanh: bool) -> LayerParams:
        return self._GatedUnit(name, glu_with_tanh)


def ResidualWires(
    before: LayerParams, conv: LayerParams, after: LayerParams, add: LayerParams
) -> list[Wire]:
    """The graph of a residual block around a convolution, from `i` to `o`."""
    return [
        ("i.vec->pre_conv", before),
        ("pre_conv,i.paddings->post_conv,o.paddings", conv),
        ("post_conv->after_dropout", after),
        ("i.vec,after_dropout->o.vec", add),
    ]
