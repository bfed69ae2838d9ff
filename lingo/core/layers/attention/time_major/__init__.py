"""Attention from single queries to a time-major source: Lingvo's `attention` module."""

from lingo.core.layers.attention.time_major.base import BaseAttentionLayer
from lingo.core.layers.attention.time_major.merger import MergerLayer
from lingo.core.layers.attention.time_major.multi_headed import MultiHeadedAttention
from lingo.core.layers.attention.time_major.single_headed import (
    AdditiveAttention,
    DotProductAttention,
    LocationSensitiveAttention,
)

__all__ = [
    "AdditiveAttention",
    "BaseAttentionLayer",
    "DotProductAttention",
    "LocationSensitiveAttention",
    "MergerLayer",
    "MultiHeadedAttention",
]
