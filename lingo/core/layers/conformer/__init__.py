"""The Conformer (Gulati et al., 2020): Lingvo's `conformer_layer` module."""

from lingo.core.layers.conformer.block import ConformerLayer
from lingo.core.layers.conformer.lconv import LConvLayer

__all__ = ["ConformerLayer", "LConvLayer"]
