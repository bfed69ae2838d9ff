"""Attention and Transformer layers on `[batch, time, dim]`: Lingvo's `batch_major_attention`."""

from lingo.core.layers.attention.batch_major.frames import PaddingLayer, StrideLayer
from lingo.core.layers.attention.batch_major.local import LocalSelfAttention, LocalSelfAttentionXL
from lingo.core.layers.attention.batch_major.multi_headed import MultiHeadedAttention
from lingo.core.layers.attention.batch_major.projection import (
    MultiHeadedProjectionLayer,
    PerDimScaleLayer,
)
from lingo.core.layers.attention.batch_major.relative import (
    ClearRelativeAttentionInTransformerLayer,
    MultiHeadedAttentionRPE,
    UseRelativeAttentionInTransformerLayer,
)
from lingo.core.layers.attention.batch_major.relative_bias import BucketedRelativeBias
from lingo.core.layers.attention.batch_major.stack import (
    RepeatedTransformerLayer,
    StackedTransformerLayers,
)
from lingo.core.layers.attention.batch_major.sublayer import TransformerAttentionLayer
from lingo.core.layers.attention.batch_major.transformer import (
    TransformerDecoderLayer,
    TransformerLayer,
)
from lingo.core.layers.attention.batch_major.xl import MultiHeadedAttentionXL
from lingo.core.layers.attention.masks import (
    CausalPadding,
    CausalSegmentMask,
    GetDtypeMin,
    SegmentMask,
)
from lingo.core.layers.residual import ResidualAddLayer, ReZeroAddLayer

__all__ = [
    "BucketedRelativeBias",
    "CausalPadding",
    "CausalSegmentMask",
    "ClearRelativeAttentionInTransformerLayer",
    "GetDtypeMin",
    "LocalSelfAttention",
    "LocalSelfAttentionXL",
    "MultiHeadedAttention",
    "MultiHeadedAttentionRPE",
    "MultiHeadedAttentionXL",
    "MultiHeadedProjectionLayer",
    "PaddingLayer",
    "PerDimScaleLayer",
    "ReZeroAddLayer",
    "RepeatedTransformerLayer",
    "ResidualAddLayer",
    "SegmentMask",
    "StackedTransformerLayers",
    "StrideLayer",
    "TransformerAttentionLayer",
    "TransformerDecoderLayer",
    "TransformerLayer",
    "UseRelativeAttentionInTransformerLayer",
]
