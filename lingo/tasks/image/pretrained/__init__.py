"""A published encoder of pictures with a head for the user's classes."""

from lingo.tasks.image.pretrained.input_generator import PretrainedPictures
from lingo.tasks.image.pretrained.model import EncoderWithHead, PretrainedClassifier

__all__ = ["EncoderWithHead", "PretrainedClassifier", "PretrainedPictures"]
