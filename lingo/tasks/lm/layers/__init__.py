"""Language models, on time-major sequences."""

from lingo.core import left_out
from lingo.tasks.lm.layers.base import BaseLanguageModel
from lingo.tasks.lm.layers.decoder import DecoderLm
from lingo.tasks.lm.layers.rnn import RnnLm, RnnLmNoEmbedding
from lingo.tasks.lm.layers.transformer import TransformerLm, TransformerLmNoEmbedding

__all__ = [
    "BaseLanguageModel",
    "DecoderLm",
    "RnnLm",
    "RnnLmNoEmbedding",
    "TransformerLm",
    "TransformerLmNoEmbedding",
]
left_out.ExplainIn(__name__)
