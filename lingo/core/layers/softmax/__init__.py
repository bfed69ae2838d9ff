"""Output layers: logits over classes, and their cross-entropy with labels."""

from lingo.core.layers.softmax.base import SoftmaxLayer
from lingo.core.layers.softmax.full import FocalFullSoftmax, SimpleFullSoftmax
from lingo.core.layers.softmax.shared import SharedSoftmaxLayer
from lingo.core.layers.softmax.smoothing import UniformLabelSmoother

__all__ = [
    "FocalFullSoftmax",
    "SharedSoftmaxLayer",
    "SimpleFullSoftmax",
    "SoftmaxLayer",
    "UniformLabelSmoother",
]
