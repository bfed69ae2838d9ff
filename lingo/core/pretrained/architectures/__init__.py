"""A file for each architecture that lingo comes with. Importing one registers it."""

from lingo.core.pretrained.architectures.bert import Bert
from lingo.core.pretrained.architectures.dinov2 import Dinov2
from lingo.core.pretrained.architectures.distilbert import DistilBert
from lingo.core.pretrained.architectures.gemma3 import Gemma3
from lingo.core.pretrained.architectures.gpt2 import Gpt2
from lingo.core.pretrained.architectures.llama import DefaultDecoder, Llama
from lingo.core.pretrained.architectures.mistral import Mistral
from lingo.core.pretrained.architectures.qwen2 import Qwen2
from lingo.core.pretrained.architectures.qwen3 import Qwen3
from lingo.core.pretrained.architectures.resnet import ResNet
from lingo.core.pretrained.architectures.roberta import Roberta, XlmRoberta
from lingo.core.pretrained.architectures.vit import Vit
from lingo.core.pretrained.architectures.whisper import Whisper

__all__ = [
    "Bert",
    "DefaultDecoder",
    "Dinov2",
    "DistilBert",
    "Gemma3",
    "Gpt2",
    "Llama",
    "Mistral",
    "Qwen2",
    "Qwen3",
    "ResNet",
    "Roberta",
    "Vit",
    "Whisper",
    "XlmRoberta",
]
