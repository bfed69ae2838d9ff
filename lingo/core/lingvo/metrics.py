"""The metrics that add up over a data set, with those that only Lingvo's models use."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Sequence

import tensorflow as tf

from lingo.core.model.metrics import AverageMetric, BaseMetric, Metrics
from lingo.errors import UserError

__all__ = ["AverageMetric", "BaseMetric", "CorpusBleuMetric", "Metrics"]


class CorpusBleuMetric(BaseMetric):
    """Lingvo's BLEU, from 0 to 1, of text that is split into tokens by spaces.

    It leaves out each order of n-grams that has no match, so it is not a figure to publish.
    `separator_type` is `bpe` or `wpm` if the tokens are pieces of words, which it then joins.
    """

    def __init__(self, max_ngram: int = 4, separator_type: str | None = None) -> None:
        if separator_type not in (None, "", "bpe", "wpm"):
            raise UserError(f"separator_type must be bpe, wpm or None, not {separator_type!r}.")
        self._separator_type = separator_type
        self._matches, self._counts = [0] * max_ngram, [0] * max_ngram
        self._reference_length = 0

    def unsegmenter(self, text: str | bytes) -> str:
        """Joins the pieces of each word."""
        joined: str = tf.compat.as_text(text)
        if self._separator_type == "bpe":
            joined = joined.replace("@@ ", "")
        elif self._separator_type == "wpm":
            joined = joined.replace(" ", "").replace("▁", " ")
        return joined.strip()

    def Update(self, ref_str: str | bytes, hyp_str: str | bytes) -> None:
        reference, hypothesis = (self.unsegmenter(text).split() for text in (ref_str, hyp_str))
        self._reference_length += len(reference)
        for index in range(len(self._counts)):
            found = _NGrams(hypothesis, index + 1)
            self._counts[index] += found.total()
            self._matches[index] += (found & _NGrams(reference, index + 1)).total()

    @property
    def value(self) -> float:
        pairs = zip(self._matches, self._counts, strict=True)
        precisions = [matches / count for matches, count in pairs if matches]
        if not precisions:
            return 0.0
        brevity_penalty = math.exp(min(0, 1 - self._reference_length / self._counts[0]))
        return brevity_penalty * statistics.geometric_mean(precisions)


def _NGrams(words: Sequence[str], n: int) -> collections.Counter[tuple[str, ...]]:
    return collections.Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1))
