"""Models of the user's own translations."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from lingo import model_registry
from lingo.tasks.mt.own_input import ParallelTextInput
from lingo.tasks.mt.recipe import SmallTransformer


@model_registry.RegisterSingleTaskModel
class Transformer(SmallTransformer):
    """Translates as your own sentences do: --data_dir holds two parallel files, or one table."""

    BATCH_TOKENS = 2048
    MIN_STEPS = 300

    def Train(self) -> ParallelTextInput.Params:
        p = ParallelTextInput.Params()
        p.tokenizer.Set(vocab_size=self.VOCAB_SIZE)
        return p

    def _FromData(self, p: Any) -> Iterator[tuple[str, Any]]:
        # Vocabulary and steps grow as the root of the text, and are Multi30k's at its size.
        chars = p.input.cls.Catalogue(p.input).Set(p.input.split).num_chars
        scale = math.sqrt(chars / 4e6)
        if "spm_model" in p.input.tokenizer and not p.input.tokenizer.spm_model:
            size = min(max(int(round(self.VOCAB_SIZE * scale, -2)), 500), 16000)
            yield "input.tokenizer.vocab_size", size
        yield from super()._FromData(p)
        yield "input.batch_size", max(self.BATCH_TOKENS // p.input.Instantiate().row_length, 1)
        yield "task.train.max_steps", max(int(round(self.STEPS * scale, -2)), self.MIN_STEPS)
