"""Small, closed vocabularies, such as digits or commands, and the mark for what is outside one."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

import tensorflow as tf

from lingo.core.data.tokenizers import base, ops
from lingo.tasks.asr import transcripts

UNKNOWN = "<unk>"
"""Stands in a transcript for what was heard but not recognised."""
REPLACEMENT = base.UNKNOWN.decode()
"""How most tokenizers spell their unknown token."""

_MAX_WORDS = 200
_MAX_LONE_SHARE = 0.02


def IsClosed(texts: Iterable[str]) -> bool:
    """Whether the transcripts have few distinct words, and further ones would hardly add any.

    The share of the running words that occur only once estimates how often the next one is new
    (Good, 1953). Open speech has a small share too if there is much of it, but then many words.

    >>> IsClosed(["stop", "go", "go stop"]), IsClosed(["stop", "go", "go home"])
    (True, False)
    """
    counts: collections.Counter[str] = collections.Counter()
    for text in texts:
        counts.update(transcripts.Words(text))
        if len(counts) > _MAX_WORDS:
            return False
    lone = sum(count == 1 for count in counts.values())
    return lone < _MAX_LONE_SHARE * counts.total()


def MarkUnrecognised(
    texts: tf.Tensor, log_probs: tf.Tensor, known_words: Sequence[str], least_probability: float
) -> tf.Tensor:
    """`[batch]` texts, with `UNKNOWN` for a word that is not known, and for a text in doubt.

    Args:
        texts: The texts as the decoder wrote them.
        log_probs: `[batch]`: the log of the probability that each text is right.
        known_words: The allowed words. If there are none, any word is allowed.
        least_probability: The probability per word below which a whole text becomes `UNKNOWN`.
    """
    words = tf.strings.split(texts)
    if known_words:
        ids = ops.Table(dict.fromkeys(known_words, 0)).Find(words.values)
        marked = tf.where(tf.equal(ids, ops.MISSING), UNKNOWN, words.values)
        texts = tf.strings.reduce_join(words.with_values(marked), 1, separator=" ")
    count = tf.cast(tf.maximum(words.row_lengths(), 1), log_probs.dtype)
    return tf.where(tf.exp(log_probs / count) < least_probability, UNKNOWN, texts)
