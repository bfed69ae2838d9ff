"""Models of the user's own translations."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from lingo import model_registry
from lingo.errors import DataError
from lingo.tasks.mt.own_input import ParallelTextInput
from lingo.tasks.mt.recipe import SmallTransformer


@model_registry.RegisterSingleTaskModel
class Transformer(SmallTransformer):
    """Translates as your own sentences do: --data_dir holds two parallel files, or one table."""

    BATCH_TOKENS = 2048
    MIN_STEPS = 300
    MAX_LENGTH = 1024
    """`input.max_length` is raised up to this. Attention over longer rows is too slow."""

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
        yield from self._MaxLength(p)
        generator = p.input.Instantiate()
        yield "input.batch_size", max(self.BATCH_TOKENS // generator.row_length, 1)
        yield "task.train.max_steps", max(int(round(self.STEPS * scale, -2)), self.MIN_STEPS)
        batches = math.ceil(generator.rows_per_epoch / p.input.batch_size)
        yield from ParallelTextInput.ProposeWholePass(p, batches)

    def _MaxLength(self, p: Any) -> Iterator[tuple[str, Any]]:
        """Doubles `input.max_length` until all but a few pairs fit, unless the user has set it."""
        if not p.input.Instantiate().has_many_long_pairs:
            return
        trial, fits = p.input.Copy(), False
        while not fits and trial.max_length < self.MAX_LENGTH:
            trial.max_length = min(2 * trial.max_length, self.MAX_LENGTH)
            fits = not trial.Instantiate().has_many_long_pairs
        given = p.input.max_length
        yield "input.max_length", trial.max_length
        if not fits and p.input.max_length != given:
            raise DataError(
                f"Over {p.input.max_share_lost:.0%} of the pairs in {p.input.data_dir} have more "
                f"than {self.MAX_LENGTH:,} tokens. Split them into sentences, or set "
                "input.max_length to the longest that is to be trained on."
            )
