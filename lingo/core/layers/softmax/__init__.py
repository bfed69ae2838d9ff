"""Output layers: logits over classes, and their cross-entropy with labels."""

from lingo.core.layers.softmax.base import SoftmaxLayer
from lingo.core.layers.softmax.full import FocalFullSoftmax, SimpleFullSoftmax
from lingo.core.layers.softmax.single_shard import (
    EinsumSoftmax,
    SharedSoftmaxLayer,
    SingleShardFullSoftmax,
)
from lingo.core.layers.softmax.smoothing import UniformLabelSmoother

__all__ = [
    "EinsumSoftmax",
    "FocalFullSoftmax",
    "SharedSoftmaxLayer",
    "SimpleFullSoftmax",
    "SingleShardFullSoftmax",
    "SoftmaxLayer",
    "UniformLabelSmoother",
]
