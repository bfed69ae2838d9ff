"""What a pretrained language model is tuned on: running text, or conversations."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.data.catalogue import (
    CatalogueInput,
    Example,
    Examples,
    HoldOut,
    Inspection,
    Listing,
    Origin,
)
from lingo.core.data.catalogue.examples import KeyOfParams
from lingo.core.data.catalogue.run_sets import Catalogue
from lingo.core.data.length_batches import LengthBatches
from lingo.core.data.readers import Problems
from lingo.core.params import Size, UnusedParams
from lingo.core.params.nested_map import NestedMap
from lingo.core.pretrained import HubTokenizer
from lingo.core.pretrained.chat import ChatTemplate
from lingo.errors import DataError
from lingo.tasks.lm.corpus_input import CorpusInput
from lingo.tasks.lm.pretrained import conversations

TRAINING_DATE = datetime.date(2025, 1, 1)
"""What a template that tells the date is given in training, so that a run can be repeated."""


class TuningInput(CorpusInput):
    """Batches of `ids`, `labels` and `weights`, `[batch, time]`, for a published model.

    Running text comes in windows, as from a `CorpusInput`. With `conversations`, each row is one
    conversation in the model's chat template, and only the tokens of its answers have weight.
    """

    class Params(CorpusInput.Params):
        batch_size: Size = 8
        """The number of windows in a batch, or the most conversations."""
        length: Size = 256
        """The tokens in a window. Conversations that are longer come fewer to a batch."""
        tokenizer: HubTokenizer.Params = HubTokenizer.Params()
        conversations: bool = False
        """The examples are conversations, and a prompt is a user's turn. It follows the data."""
        prompt_column: str = "prompt"
        """The column that holds what the user says, in a table that has no `messages`."""
        completion_column: str = "completion"
        """The column that holds the answer."""

        def _UnusedParams(self) -> UnusedParams:
            yield from super()._UnusedParams()
            if self.conversations:
                names = ["text_column", "document_separator", "normalize_text"]
                yield names, "it is for running text, and the data holds conversations."
            else:
                yield (
                    ["prompt_column", "completion_column"],
                    f"the data has no table with the columns {self.prompt_column} and "
                    f"{self.completion_column}.",
                )

    NOUN = "examples"
    LISTING_PARAMS = (
        *CorpusInput.LISTING_PARAMS,
        *("conversations", "prompt_column", "completion_column"),
    )

    @classmethod
    def Layout(cls, p: Any) -> str:
        return "text files, JSON Lines of messages, or a table of prompt and completion"

    @classmethod
    def List(cls, listing: Listing) -> Iterator[tuple[Origin, Example]]:
        if listing.params.conversations:
            return conversations.List(listing)
        return super().List(listing)

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        # Conversations that differ only in their last answers stay in the same set.
        return (CatalogueInput if params.conversations else CorpusInput).Inspect(example, params)

    @classmethod
    def FindCopies(cls, examples: Iterable[Example]) -> Iterable[tuple[int, int]]:
        return conversations.FindCopies(examples)

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        return HoldOut(most=200, beside_test=True) if p.conversations else super().HoldOutRule(p)

    @classmethod
    def _Limited(cls, catalogue: Catalogue, p: Any) -> Examples:
        return (CatalogueInput if p.conversations else CorpusInput)._Limited(catalogue, p)

    @property
    def batches_per_epoch(self) -> int:
        return len(self._batches) if self.params.conversations else super().batches_per_epoch

    @property
    def batch_shapes(self) -> list[tuple[int, int]]:
        """The rows and the length of each kind of batch."""
        p = self.params
        return self._batches.shapes if p.conversations else [(p.batch_size, p.length)]

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        kind = CatalogueInput if self.params.conversations else CorpusInput
        return kind.Stream(self, position, once)

    def _PreprocessInputBatch(self, batch: NestedMap) -> NestedMap:
        """Starts each window with the start token, if the model has always seen one first."""
        if self.params.conversations or not (prefix := self.tokenizer.prefix_ids):
            return batch
        is_first = tf.range(self.params.length) == 0
        return NestedMap(batch, ids=tf.where(is_first, prefix[0], batch.ids))

    def _Size(self) -> str:
        if not self.params.conversations:
            return super()._Size()
        tokens, answers = (int(self._counts[name].sum()) for name in ("tokens", "answers"))
        return (
            f"{len(self.examples):,} conversation(s) of {tokens:,} tokens ({answers:,} in answers)"
        )

    # Conversations.

    def CheckLengths(self, limit: int, reason: str) -> None:
        """Names each conversation of more than `limit` tokens, with the reason for that limit."""
        problems, lengths = Problems(), self._counts["tokens"]
        too_long = np.flatnonzero(lengths > limit)
        for example, length in zip(self.examples.Take(too_long), lengths[too_long], strict=True):
            problems.Add(
                example.Fault(
                    f"the conversation has {length:,} tokens, but {reason}. Shorten or split it."
                )
            )
        problems.Raise()

    def Spec(self) -> Mapping[str, tf.TensorSpec]:
        ids = tf.TensorSpec([None], tf.int32)
        return {"ids": ids, "labels": ids, "weights": tf.TensorSpec([None], tf.float32)}

    def Load(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        # The filler comes last, where causal attention hides it, so a batch needs no paddings.
        ids, is_answer = self._template.EncodeForTraining(conversations.TurnsOfExample(example))
        return {"ids": ids[:-1], "labels": ids[1:], "weights": is_answer[1:]}

    def Order(self, position: int, once: bool) -> tf.data.Dataset:
        return self._batches.Order(position, once)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, TRAINING_DATE)

    @functools.cached_property
    def _counts(self) -> Mapping[str, np.ndarray]:
        """For each conversation, how many `tokens` it has, and how many are in its `answers`."""
        examples, template = self.examples, self._template

        def Count() -> Iterator[dict[str, list[int]]]:
            problems = Problems()
            for example in examples.Tracked("Tokenising conversations"):
                try:
                    ids, is_answer = template.EncodeForTraining(
                        conversations.TurnsOfExample(example)
                    )
                    yield {"tokens": [len(ids) - 1], "answers": [sum(is_answer[1:])]}
                except DataError as error:
                    problems.Add(example.Fault(error))
            problems.Raise()

        dtypes = {"tokens": np.int64, "answers": np.int64}
        return examples.Prepared(KeyOfParams(self.params.tokenizer), dtypes, Count)

    @functools.cached_property
    def _batches(self) -> LengthBatches:
        p = self.params
        max_tokens = p.batch_size * p.length
        return LengthBatches(self._counts["tokens"], p.batch_size, max_tokens, self._seed)
