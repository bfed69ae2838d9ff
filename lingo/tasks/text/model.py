"""The task of a text classifier that starts from a published encoder, and its `predict`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from lingo.core import pretrained
from lingo.core.data import unicode_text
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers import table
from lingo.core.model.classifier import ExampleHandler
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.core.pretrained import sentence_transformers
from lingo.errors import DataError
from lingo.tasks.text import input_generator
from lingo.tasks.text.encoder import TextEncoder
from lingo.tasks.text.input_generator import BETWEEN_PAIR, TextInput

__all__ = ["TextClassifier"]

_MAX_UNKNOWN_SHARE = 0.2
"""With a larger share of unknown tokens, the texts are in a script that the model cannot read."""


class TextClassifier(pretrained.PretrainedClassifierTask):
    """A published encoder of text, which is tuned on a `TextInput`."""

    KIND = pretrained.TEXT_ENCODER

    class Params(pretrained.PretrainedClassifierTask.Params):
        pretrained: str = "sentence-transformers/all-MiniLM-L6-v2"
        network: TextEncoder.Params = TextEncoder.Params()
        """The encoder and its head."""
        pooling: sentence_transformers.Pooling = "mean"
        """How the tokens' vectors become the `embedding`."""
        normalize_embedding: bool = False
        """Scales the `embedding` to length 1."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        context = self.params.network.num_positions - self.params.network.first_position
        if self.input.params.max_length > context:
            raise ParamsError(f"input.max_length must not be over the model's limit, {context:,}.")

    def ComputePredictions(self, theta: NestedMap, batch: NestedMap) -> NestedMap:
        """Returns the `embedding`, `[batch, dim]`, and the `logits`, `[batch, classes]`."""
        p, mask = self.params, tf.cast(batch.attention_mask, self.fprop_dtype)
        outputs: NestedMap = self.network.FProp(
            theta.network, batch.input_ids, 1 - mask, batch.token_type_ids
        )
        vectors, pooled = outputs.pop("vectors"), outputs.pop("mean")
        if p.pooling == "max":
            pooled = tf.reduce_max(tf.where(mask[:, :, None] > 0, vectors, vectors[:, :1]), 1)
        elif p.pooling == "first":
            pooled = vectors[:, 0]
        outputs.embedding = tf.math.l2_normalize(pooled, 1) if p.normalize_embedding else pooled
        return outputs

    def CheckData(self, generator: BaseInputGenerator) -> None:
        super().CheckData(generator)
        if isinstance(generator, TextInput):
            share = generator.counts["unknown"].sum() / generator.counts["tokens"].sum()
            if share > _MAX_UNKNOWN_SHARE:
                raise DataError(
                    f"{share:.0%} of the tokens in the {generator.params.split} set are unknown to "
                    f"{self.params.pretrained}. Choose a model for your language, such as "
                    "--pretrained=sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
                )

    def ServingMetadata(self) -> Mapping[str, Any]:
        return {**super().ServingMetadata(), "max_length": self.input.params.max_length}

    def CreatePredictHandler(self) -> PredictHandler:
        return _TextHandler(self)

    def HuggingFaceFiles(self) -> Mapping[str, bytes]:
        limit = self.input.params.max_length
        return pretrained.TokenizerFiles(self.input.tokenizer, encoder_length=limit)


class _TextHandler(ExampleHandler):
    """Reads texts, pairs, tables and whole files for `predict`, and marks truncated texts."""

    suffixes = (".md",)

    def __init__(self, task: TextClassifier) -> None:
        super().__init__(task)
        self._params, self._source = task.input.params, task.params.pretrained
        self.batch_length = self._params.batch_tokens

    def Accepts(self, path: Path) -> bool:
        if self._params.form == "file" and input_generator.IsOneText(path, self.encoding):
            return True
        return super().Accepts(path)

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        p = self._params
        if table.HoldsRows(path, encoding=self.encoding):
            columns = input_generator.TextColumns(p)
            return table.ReadRowExamples(path, columns, self._LoadRow, encoding=self.encoding)
        if p.form == "file":
            whole = input_generator.TextOfFile(path, self.encoding)
            return [(str(path), self._Encode(whole, str(path)))]
        return super().Read(path)

    def _LoadRow(self, row: table.Row) -> Mapping[str, Any]:
        if self._params.form is None:
            input_generator.RefuseUnclearPair(row, self._params)
        return self._Encode(input_generator.TextOfRow(row, self._params), row.where)

    def _LoadText(self, text: str, where: str) -> Mapping[str, Any]:
        line = text.replace(BETWEEN_PAIR, " ")
        if self._params.form is None and "\t" in line.strip():
            raise DataError(
                f"{where}: it has a tab, so it could be a pair of texts or one. Set input.form to "
                "pair or row."
            )
        texts = [x.strip() for x in (line.split("\t") if self._params.form == "pair" else [line])]
        if len(texts) > 2:
            raise DataError(f"{where}: it has more than two texts. Put one tab within a pair.")
        if not all(texts):
            raise DataError(f"{where}: a text is empty.")
        return self._Encode(BETWEEN_PAIR.join(texts), where)

    def _Encode(self, text: str, where: str) -> Mapping[str, Any]:
        input_generator.CheckForm(text, self._params, f"{where}: it")
        fields, length = self._generator.Encode(text)
        ids, tokenizer = fields["input_ids"], self._generator.tokenizer
        num_text_tokens = len(ids) - len(tokenizer.prefix_ids) - len(tokenizer.suffix_ids)
        if 2 * ids.count(tokenizer.unknown_id) > num_text_tokens:
            raise DataError(
                f"{where}: most of its tokens are unknown to {self._source}. It needs a model for "
                "that language."
            )
        self._CheckScript(text, where)
        return {**fields, "truncated": length > len(ids)}

    def _CheckScript(self, text: str, where: str) -> None:
        """Refuses a script that training lacked. An English model has tokens for many of them."""
        if not self._params.scripts:
            return
        scripts = unicode_text.Scripts(text)
        unseen = [script for script in scripts if script not in self._params.scripts]
        if 2 * len(unseen) > len(scripts):
            raise DataError(
                f"{where}: it is written in {unseen[0]} letters, and no training text is. Train on "
                f"such texts, or if {self._source} knows that language, set input.scripts=[]."
            )

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterator[Mapping[str, Any]]:
        for line, example in zip(super().Predict(examples, run), examples, strict=True):
            yield {**line, "truncated": True} if example["truncated"] else line
