"""Attention and Transformer layers on `[batch, time, dim]`: Lingvo's `batch_major_attention`."""

from lingo.core.layers.attention import batch_major
from lingo.core.layers.attention.batch_major import *  # noqa: F403
from lingo.core.lingvo.lm_builder import LmBuilder
from lingo.core.lingvo.transformer_builder import Builder

__all__ = ["Builder", "LmBuilder"]
__all__ += batch_major.__all__
