"""Encoders of pictures, in the layouts that most published ones have."""

from lingo.core.layers.vision.encoder import PictureEncoder
from lingo.core.layers.vision.resnet import ResNetEncoder
from lingo.core.layers.vision.transformer import VisionTransformer

__all__ = ["PictureEncoder", "ResNetEncoder", "VisionTransformer"]
