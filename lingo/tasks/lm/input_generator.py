"""Lingvo's input for language models: each record is one text."""

from __future__ import annotations

import tensorflow as tf

from lingo.core import left_out
from lingo.core.data import generic_input, unicode_text
from lingo.core.data.generators import BaseSequenceInputGenerator
from lingo.core.params.nested_map import NestedMap

__all__ = ["LmInput"]
left_out.ExplainIn(__name__)


class LmInput(BaseSequenceInputGenerator):
    """The lines or records of `file_pattern`, bucketed by their number of words.

    A batch has `ids`, `labels`, `paddings` and `weights`, `[batch, time]`, and `word_count` and
    `bucket_keys`, `[batch]`. Training cuts a text at `target_max_length` tokens, and evaluation
    scores all of it. In a script without spaces, `word_count` counts each character.
    """

    class Params(BaseSequenceInputGenerator.Params):
        fixed_input_shape: bool = False
        """Pads every batch to at least `target_max_length`, and not only to its longest text."""

    def _DataSourceFromFilePattern(
        self, file_pattern: str, input_source_weights: list[float] | None = None
    ) -> NestedMap:
        def Process(record: tf.Tensor) -> tuple[NestedMap, tf.Tensor]:
            spaced = tf.strings.regex_replace(record, f"[{unicode_text.UNSPACED}]", r" \0 ")
            words, key = (tf.size(tf.strings.split(text)) for text in (spaced, record))
            return NestedMap(text=record, word_count=words), key

        weighted = {"input_source_weights": input_source_weights} if input_source_weights else {}
        texts, keys = generic_input.GenericInput(
            Process, file_pattern=file_pattern, **weighted, **self.CommonInputOpArgs()
        )
        ids, labels, paddings = self._Ids(texts.text)
        batch = NestedMap(ids=ids, labels=labels, paddings=paddings, weights=1 - paddings)
        if not self.params.fixed_input_shape:
            longest = tf.reduce_max(tf.math.count_nonzero(batch.weights, 1, dtype=tf.int32))
            batch = batch.Transform(lambda x: x[:, : tf.maximum(longest, 1)])
        return NestedMap(batch, word_count=texts.word_count, bucket_keys=keys)

    def _Ids(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """As `StringsToIds`, but in evaluation with room for the longest text and its end."""
        if not self.do_eval:
            return self.StringsToIds(texts)
        tokenizer = self._Tokenizer(None)
        longest = tf.cast(tf.reduce_max(tokenizer.Tokenize(texts).row_lengths()), tf.int32)
        length = tf.maximum(longest + 1, self.params.target_max_length or 0)
        return tokenizer.StringsToIds(texts, length)
