"""The common layers: Lingvo's `layers` module."""

from lingo.core import left_out
from lingo.core.layers.convolution import (
    BaseConv2DLayer,
    Conv2DLayer,
    Conv2DLayerNoPadding,
    ConvLayer,
    ConvolutionLayer,
    DepthwiseConv2DLayer,
    TransposedConvolutionLayer,
)
from lingo.core.layers.dense import FCLayer, FeedForwardNet, ProjectionLayer
from lingo.core.layers.dropout import DeterministicDropoutLayer, DropoutLayer
from lingo.core.layers.embedding import EmbeddingLayer, SimpleEmbeddingLayer
from lingo.core.layers.fetch import FetchLayer
from lingo.core.layers.layer_norm import LayerNorm, RMSNorm
from lingo.core.layers.normalization import BatchNormLayer, GroupNormLayer
from lingo.core.layers.pooling import PoolingLayer
from lingo.core.layers.positions import (
    PositionalEmbeddingLayer,
    RelativePositionalEmbeddingLayer,
    RotaryPositionalEmbeddingLayer,
)
from lingo.core.layers.softmax import (
    FocalFullSoftmax,
    SharedSoftmaxLayer,
    SimpleFullSoftmax,
    SoftmaxLayer,
    UniformLabelSmoother,
)

__all__ = [
    "BaseConv2DLayer",
    "BatchNormLayer",
    "Conv2DLayer",
    "Conv2DLayerNoPadding",
    "ConvLayer",
    "ConvolutionLayer",
    "DepthwiseConv2DLayer",
    "DeterministicDropoutLayer",
    "DropoutLayer",
    "EmbeddingLayer",
    "FCLayer",
    "FeedForwardNet",
    "FetchLayer",
    "FocalFullSoftmax",
    "GroupNormLayer",
    "LayerNorm",
    "PoolingLayer",
    "PositionalEmbeddingLayer",
    "ProjectionLayer",
    "RMSNorm",
    "RelativePositionalEmbeddingLayer",
    "RotaryPositionalEmbeddingLayer",
    "SharedSoftmaxLayer",
    "SimpleEmbeddingLayer",
    "SimpleFullSoftmax",
    "SoftmaxLayer",
    "TransposedConvolutionLayer",
    "UniformLabelSmoother",
]
left_out.ExplainIn(__name__)
