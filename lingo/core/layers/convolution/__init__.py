"""The convolutional layers. They share one implementation, in `layers.convolution_ops`."""

from lingo.core.layers.convolution.conv2d import (
    BaseConv2DLayer,
    Conv2DLayer,
    ConvLayer,
    DepthwiseConv2DLayer,
    SeparableConv2DLayer,
)
from lingo.core.layers.convolution.general import (
    Conv2DLayerNoPadding,
    ConvolutionLayer,
    TransposedConvolutionLayer,
)

__all__ = [
    "BaseConv2DLayer",
    "Conv2DLayer",
    "Conv2DLayerNoPadding",
    "ConvLayer",
    "ConvolutionLayer",
    "DepthwiseConv2DLayer",
    "SeparableConv2DLayer",
    "TransposedConvolutionLayer",
]
