"""Models of Multi30k, from English to German."""

from __future__ import annotations

from lingo import model_registry
from lingo.tasks.mt.model import TransformerModel
from lingo.tasks.mt.multi30k_input import Multi30kInput
from lingo.tasks.mt.recipe import SmallTransformer


@model_registry.RegisterSingleTaskModel
class Transformer(SmallTransformer):
    """Translates tokenised captions from English to German: --data_dir holds Multi30k's tok/."""

    def Train(self) -> Multi30kInput.Params:
        p = Multi30kInput.Params(split_pairs=False)  # Scores compare only on the published pairs.
        p.tokenizer.Set(vocab_size=self.VOCAB_SIZE)
        return p

    def Task(self) -> TransformerModel.Params:
        return super().Task().Set(bleu_tokenizer="none")
