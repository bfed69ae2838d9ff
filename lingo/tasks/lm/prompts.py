"""Prompts for a language model: how they become ids, and how `--mode=predict` continues them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from lingo.core.data import unicode_text
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers import Column, table
from lingo.core.data.readers import text as text_reader
from lingo.core.data.tokenizers import BaseTokenizer
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.errors import DataError
from lingo.tasks.lm.corpus_input import CorpusInput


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

    def Encode(self, text: str, what: str) -> tuple[str, list[int]]:
        """The normalised text and its ids. An error calls the text `what`."""
        text = spelt = unicode_text.Normalize(text) if self.normalizes else text
        if self._alphabet:
            spelt = self._alphabet.Respell(text)
            self._alphabet.Check(spelt, what)
        ids = self.tokenizer.Encode(spelt)
        return text, [self.start_id, *ids] if self.always_starts or not ids else ids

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


class Continuer(PredictHandler):
    """Continues each `--prompt`, each line of a text file that is not blank, and a table's rows.

    Args:
        encoder: The model's.
        max_tokens: The limit on a prompt, if there is one.
        text_column: The column of a table that holds prompts, if tables are read.
    """

    suffixes = (".txt", ".txt.gz")
    batch_size = 8

    def __init__(
        self, encoder: PromptEncoder, max_tokens: int | None, text_column: str | None
    ) -> None:
        self._encoder, self._max_tokens, self._text_column = encoder, max_tokens, text_column

    def Read(self, path: Path) -> Iterator[tuple[str, Any]]:
        def Parse(prompt: str, where: str) -> tuple[str, list[int]]:
            return self._Encode(prompt, f"{where}: the prompt")

        if self._text_column and table.HoldsRows(path, encoding=self.encoding):
            column = Column("prompt", (self._text_column,), keeps_spaces=True)
            return table.ReadExamples(path, column, Parse, encoding=self.encoding)
        return text_reader.ReadExamples(path, Parse, "prompt", encoding=self.encoding)

    def ReadPrompt(self, text: str) -> tuple[str, list[int]]:
        return self._Encode(text, "--prompt")

    def _Encode(self, text: str, what: str) -> tuple[str, list[int]]:
        text, ids = self._encoder.Encode(text, what)
        if (limit := self._max_tokens) and len(ids) > limit:
            raise DataError(
                f"{what} has {len(ids):,} tokens, which is over the limit of the model's context, "
                f"{limit}. Shorten it."
            )
        return text, ids

    def Length(self, example: tuple[str, list[int]]) -> int:
        return len(example[1])

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        lengths = [len(ids) for _, ids in examples]
        padded = [ids + [0] * (max(lengths) - len(ids)) for _, ids in examples]
        fetches = run("ids", ids=padded, lengths=lengths, seed=0)
        results = zip(examples, fetches["continuations"], fetches["ended"], strict=True)
        for (prompt, _), row, ended in results:
            best, *others = (text.decode() for text in row)
            line: dict[str, Any] = {"text": prompt + best, "continuation": best}
            if not ended[0]:
                line["truncated"] = True
            if others:
                line |= {"other_continuations": others, "others_truncated": (~ended[1:]).tolist()}
            yield line
