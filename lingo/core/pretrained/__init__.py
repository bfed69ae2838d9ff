"""Published models in Hugging Face's format: read into lingo's layers, and written back."""

from lingo.core.pretrained.architecture import DECODER, Architecture, Kind, Register
from lingo.core.pretrained.architectures import DefaultDecoder, Llama
from lingo.core.pretrained.config import Config
from lingo.core.pretrained.model import Download, Open, PretrainedModel
from lingo.core.pretrained.tables import (
    AS_IS,
    FLAT,
    MATRIX,
    TRANSPOSED,
    Entry,
    Layout,
    SideBySide,
)
from lingo.core.pretrained.tokenizer import HubTokenizer

__all__ = [
    "AS_IS",
    "DECODER",
    "FLAT",
    "MATRIX",
    "TRANSPOSED",
    "Architecture",
    "Config",
    "DefaultDecoder",
    "Download",
    "Entry",
    "HubTokenizer",
    "Kind",
    "Layout",
    "Llama",
    "Open",
    "PretrainedModel",
    "Register",
    "SideBySide",
]
