"""Published models in Hugging Face's format: read into lingo's layers, and written back."""

from lingo.core.pretrained.architecture import (
    DECODER,
    IMAGE_ENCODER,
    SPEECH_RECOGNIZER,
    TEXT_ENCODER,
    Architecture,
    Kind,
    Register,
)
from lingo.core.pretrained.architectures import DefaultDecoder, Llama
from lingo.core.pretrained.config import Config
from lingo.core.pretrained.export import ModelToExport
from lingo.core.pretrained.model import Download, Open, PretrainedModel
from lingo.core.pretrained.tables import (
    AS_IS,
    FLAT,
    MATRIX,
    TRANSPOSED,
    Entry,
    Layout,
    Part,
    SideBySide,
)
from lingo.core.pretrained.task import (
    PretrainedClassifierTask,
    PretrainedModelParams,
    PretrainedTask,
)
from lingo.core.pretrained.tokenizer import HubTokenizer
from lingo.core.pretrained.tokenizer_export import TokenizerFiles

__all__ = [
    "AS_IS",
    "DECODER",
    "FLAT",
    "IMAGE_ENCODER",
    "MATRIX",
    "SPEECH_RECOGNIZER",
    "TEXT_ENCODER",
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
    "ModelToExport",
    "Open",
    "Part",
    "PretrainedClassifierTask",
    "PretrainedModel",
    "PretrainedModelParams",
    "PretrainedTask",
    "Register",
    "SideBySide",
    "TokenizerFiles",
]
