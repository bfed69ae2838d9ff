"""Batch and group normalisation: Lingvo's `bn_layers` module."""

from lingo.core.layers.normalization.batch_norm import BatchNormLayer, BatchNormLayerNoPadding
from lingo.core.layers.normalization.group_norm import GroupNormLayer

__all__ = [
    "BatchNormLayer",
    "BatchNormLayerNoPadding",
    "GroupNormLayer",
]
