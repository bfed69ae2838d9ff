"""Prompts for a language model: how they become ids, and how `--mode=predict` continues them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from lingo.core.data import unicode_text
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers import Column, table
from lingo.core.data.readers import text as text_reader
from lingo.core.data.tokenizers import BaseTokenizer
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.errors import DataError
from lingo.tasks.lm.corpus_input import CorpusInput


class Prompt(NamedTuple):
    """What a model is to continue."""

    text: str | None
    """None for a conversation, whose reply stands by itself."""
    ids: list[int]


class PromptEncoder:
    """Turns text into ids as an input did in training, in Python and in a graph alike."""

    def __init__(self, generator: BaseInputGenerator) -> None:
        self.tokenizer: BaseTokenizer = generator.tokenizer
        self.start_id: int = self.tokenizer.sos_id
        """The id before a text."""
        self.always_starts = True
        """Whether the model saw that id before every text. If not, only an empty prompt gets it."""
        self.normalizes = False
        """Whether accents are composed."""
        self._alphabet: unicode_text.Alphabet | None = None
        if isinstance(generator, CorpusInput):
            self.start_id, self.always_starts = generator.line_end_id, False
            self.normalizes, self._alphabet = generator.normalizes_text, generator.alphabet

    def Encode(self, text: str, what: str) -> Prompt:
        """The normalised text and its ids. An error calls the text `what`."""
        text = spelt = unicode_text.Normalize(text) if self.normalizes else text
        if self._alphabet:
            spelt = self._alphabet.Respell(text)
            self._alphabet.Check(spelt, what)
        ids = self.tokenizer.Encode(spelt)
        return Prompt(text, [self.start_id, *ids] if self.always_starts or not ids else ids)

    def EncodeInGraph(self, prompts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The padded ids of `[batch]` strings, and their lengths."""
        prompts, start = self.NormalizeInGraph(prompts), self.start_id
        if alphabet := self._alphabet:
            prompts = alphabet.CheckedInGraph(alphabet.RespellInGraph(prompts), "The prompt")
        tokens = self.tokenizer.Tokenize(prompts)
        ids, lengths = tokens.to_tensor(start), tf.cast(tokens.row_lengths(), tf.int32)
        if self.always_starts:
            return tf.pad(ids, [[0, 0], [1, 0]], constant_values=start), lengths + 1
        return tf.pad(ids, [[0, 0], [0, 1]], constant_values=start), tf.maximum(lengths, 1)

    def NormalizeInGraph(self, texts: tf.Tensor) -> tf.Tensor:
        return unicode_text.NormalizeInGraph(texts) if self.normalizes else texts


class PromptHandler(PredictHandler):
    """Continues each `--prompt`, each line of a text file that is not blank, and a table's rows.

    Args:
        encoder: Turns a prompt into the model's ids.
        max_tokens: The limit on a prompt, if there is one.
        text_column: The column of a table that holds prompts, if tables are read.
    """

    batch_size = 8
    function = "ids"
    """The serving function that it calls."""

    def __init__(
        self, encoder: PromptEncoder, max_tokens: int | None, text_column: str | None
    ) -> None:
        self._encoder, self._max_tokens, self._text_column = encoder, max_tokens, text_column

    def Accepts(self, path: Path) -> bool:
        return table.IsTextOrTable(path)

    def Read(self, path: Path) -> Iterator[tuple[str, Prompt]]:
        def Parse(prompt: str, where: str) -> Prompt:
            return self._Encode(prompt, f"{where}: the prompt")

        if self._text_column and table.HoldsRows(path, encoding=self.encoding):
            column = Column("prompt", (self._text_column,), keeps_spaces=True)
            return table.ReadExamples(path, column, Parse, encoding=self.encoding)
        return text_reader.ReadExamples(path, Parse, "prompt", encoding=self.encoding)

    def ReadPrompt(self, text: str) -> Prompt:
        return self._Encode(text, "--prompt")

    def _Encode(self, text: str, what: str) -> Prompt:
        return self._Checked(self._encoder.Encode(text, what), what)

    def _Checked(self, prompt: Prompt, what: str) -> Prompt:
        if (limit := self._max_tokens) and len(prompt.ids) > limit:
            raise DataError(
                f"{what} has {len(prompt.ids):,} tokens, which is over the limit of the model's "
                f"context, {limit}. Shorten it."
            )
        return prompt

    def Length(self, example: Prompt) -> int:
        return len(example.ids)

    def Predict(self, examples: Sequence[Prompt], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        fetches = self._Generate(examples, run)
        for row, prompt in enumerate(examples):
            if prompt.text is None:
                hyps = zip(fetches["new_ids"][row], fetches["new_lengths"][row], strict=True)
                best, *others = (self._encoder.tokenizer.Decode(ids[:end]) for ids, end in hyps)
                line: dict[str, Any] = {"continuation": best}
            else:
                best, *others = (text.decode() for text in fetches["continuations"][row])
                line = {"text": prompt.text + best, "continuation": best}
            ended = fetches["ended"][row]
            if not ended[0]:
                line["truncated"] = True
            if others:
                line |= {"other_continuations": others, "others_truncated": (~ended[1:]).tolist()}
            yield line

    def _Generate(self, examples: Sequence[Prompt], run: RunSubgraph) -> Mapping[str, Any]:
        lengths = [len(ids) for _, ids in examples]
        padded = [ids + [0] * (max(lengths) - len(ids)) for _, ids in examples]
        return run(self.function, ids=padded, lengths=lengths, seed=0)
