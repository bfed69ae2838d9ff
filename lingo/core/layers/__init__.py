"""The common layers: Lingvo's `layers` module."""

from lingo.core import left_out
from lingo.core.layers.combinators.functions import IdentityLayer
from lingo.core.layers.convolution import (
    BaseConv2DLayer,
    Conv2DLayer,
    Conv2DLayerNoPadding,
    ConvLayer,
    ConvolutionLayer,
    DepthwiseConv2DLayer,
    SeparableConv2DLayer,
    TransposedConvolutionLayer,
)
from lingo.core.layers.dense import FCLayer, FeedForwardNet, ProjectionLayer
from lingo.core.layers.dropout import DeterministicDropoutLayer, DropoutLayer
from lingo.core.layers.embedding import (
    EmbeddingLayer,
    OneHotEmbeddingLayer,
    SimpleEmbeddingLayer,
    SingleShardEmbeddingLayer,
)
from lingo.core.layers.fetch import FetchLayer
from lingo.core.layers.grad_norm import GradNormTracker
from lingo.core.layers.layer_norm import LayerNorm, RMSNorm
from lingo.core.layers.mixing import (
    GatedAverageLayer,
    GatingLayer,
    GluLayer,
    HighwaySkipLayer,
    WeightedSumLayer,
)
from lingo.core.layers.normalization import BatchNormLayer, BatchNormLayerNoPadding, GroupNormLayer
from lingo.core.layers.pooling import PoolingLayer
from lingo.core.layers.positions import (
    PositionalEmbeddingLayer,
    RelativePositionalEmbeddingLayer,
    RotaryPositionalEmbeddingLayer,
)
from lingo.core.layers.softmax import (
    EinsumSoftmax,
    FocalFullSoftmax,
    SharedSoftmaxLayer,
    SimpleFullSoftmax,
    SingleShardFullSoftmax,
    SoftmaxLayer,
    UniformLabelSmoother,
)
from lingo.core.layers.stacking import StackingOverTime

__all__ = [
    "BaseConv2DLayer",
    "BatchNormLayer",
    "BatchNormLayerNoPadding",
    "Conv2DLayer",
    "Conv2DLayerNoPadding",
    "ConvLayer",
    "ConvolutionLayer",
    "DepthwiseConv2DLayer",
    "DeterministicDropoutLayer",
    "DropoutLayer",
    "EinsumSoftmax",
    "EmbeddingLayer",
    "FCLayer",
    "FeedForwardNet",
    "FetchLayer",
    "FocalFullSoftmax",
    "GatedAverageLayer",
    "GatingLayer",
    "GluLayer",
    "GradNormTracker",
    "GroupNormLayer",
    "HighwaySkipLayer",
    "IdentityLayer",
    "LayerNorm",
    "OneHotEmbeddingLayer",
    "PoolingLayer",
    "PositionalEmbeddingLayer",
    "ProjectionLayer",
    "RMSNorm",
    "RelativePositionalEmbeddingLayer",
    "RotaryPositionalEmbeddingLayer",
    "SeparableConv2DLayer",
    "SharedSoftmaxLayer",
    "SimpleEmbeddingLayer",
    "SimpleFullSoftmax",
    "SingleShardEmbeddingLayer",
    "SingleShardFullSoftmax",
    "SoftmaxLayer",
    "StackingOverTime",
    "TransposedConvolutionLayer",
    "UniformLabelSmoother",
    "WeightedSumLayer",
]
left_out.ExplainIn(__name__)
