"""Turns CTC's probabilities into text, within the graph and with a state of fixed size."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr import vocabulary

_NOTHING, _UNKNOWN = 0, 1  # The indices of "" and `<unk>` in every search's `_texts`.


class Search(abc.ABC):
    """Cuts a stream into words, at a space on the likeliest path, a long pause or the end.

    Args:
        tokens: The text of each id. The blank's id follows the last.
        least_probability: A letter or word that is no likelier than this is written as `<unk>`.
        pause: The number of blanks in a row that ends a word.
    """

    _texts: list[str]
    """Every text that the search can write."""

    def __init__(self, tokens: Sequence[str], least_probability: float, pause: int) -> None:
        self._blank, self._space = len(tokens), tokens.index(" ")
        self._least_probability, self._pause = least_probability, pause

    def zero_state(self) -> NestedMap:
        """Returns the first state: the count of `blanks` in a row, and the current `word`."""
        return NestedMap(blanks=tf.constant(0), word=self._NewWord())

    def Step(
        self, probs: tf.Tensor, is_last: tf.Tensor | bool, state: NestedMap
    ) -> tuple[tf.Tensor, NestedMap]:
        """Reads the next `[outputs, ids]` probabilities of a stream.

        Returns:
            A vector of the texts to append to the transcript, and the next state.
        """
        count = tf.shape(probs)[0] + tf.cast(is_last, tf.int32)
        # A final space ends the last word. It is read only if `is_last`.
        probs = tf.concat([probs, tf.one_hot([self._space], self._blank + 1)], 0)

        def Read(t: tf.Tensor, old: NestedMap, written: tf.Tensor) -> tuple[Any, ...]:
            frame_probs = tf.gather(probs, t)
            likeliest = tf.argmax(frame_probs, 0, tf.int32)
            blanks = tf.where(tf.equal(likeliest, self._blank), old.blanks + 1, 0)
            ends_word = tf.equal(blanks, self._pause) | tf.equal(likeliest, self._space)
            text, word = self._Extend(old.word, frame_probs, likeliest, ends_word)
            new = NestedMap(blanks=blanks % self._pause, word=word)
            is_written = tf.cast(tf.not_equal(text, _NOTHING), tf.int32)
            return t + 1, new, tf.concat([written, text[None][:is_written]], 0)

        _, state, written = tf.while_loop(
            lambda t, *_: t < count,
            Read,
            (0, state, tf.zeros([0], tf.int32)),
            (tf.TensorShape([]), state.Transform(lambda x: x.shape), tf.TensorShape([None])),
        )
        return tf.gather(tf.constant(self._texts), written), state

    @abc.abstractmethod
    def _NewWord(self) -> NestedMap:
        """Returns the state of a word that has not begun. It must be all zeros."""

    @abc.abstractmethod
    def _Extend(
        self, word: NestedMap, probs: tf.Tensor, likeliest: tf.Tensor, ends_word: tf.Tensor
    ) -> tuple[tf.Tensor, NestedMap]:
        """Extends the current word by one output, whose probabilities are `probs`, `[ids]`.

        Returns:
            The index in `_texts` of the text to write, and the word's new state.
        """


class LetterSearch(Search):
    """Writes each letter of the likeliest path as it comes, and `separator` after each word."""

    def __init__(
        self, tokens: Sequence[str], least_probability: float, pause: int, separator: str
    ) -> None:
        super().__init__(tokens, least_probability, pause)
        self._texts = ["", vocabulary.UNKNOWN, *tokens, separator]

    def _NewWord(self) -> NestedMap:
        return NestedMap(has_begun=tf.constant(False), last_id=tf.constant(0))

    def _Extend(
        self, word: NestedMap, probs: tf.Tensor, likeliest: tf.Tensor, ends_word: tf.Tensor
    ) -> tuple[tf.Tensor, NestedMap]:
        is_repeat = word.has_begun & tf.equal(likeliest, word.last_id)
        is_letter = ~ends_word & ~is_repeat & tf.not_equal(likeliest, self._blank)
        # The blank is left out, or a letter whose timing is uncertain would seem to be in doubt.
        is_sure = tf.reduce_max(probs) > self._least_probability * tf.reduce_sum(probs[:-1])
        letter = tf.where(is_sure, _UNKNOWN + 1 + likeliest, _UNKNOWN)
        separator = tf.where(ends_word & word.has_begun, len(self._texts) - 1, _NOTHING)
        new = NestedMap(has_begun=~ends_word & (word.has_begun | is_letter), last_id=likeliest)
        return tf.where(is_letter, letter, separator), new


class WordSearch(Search):
    """When a word ends, writes the likeliest of the known words, or nothing if that is likelier.

    A word's probability is that of all its paths. CTC's forward algorithm keeps two sums for each
    prefix of a known word. `on` sums the paths that are still on the prefix's last letter, and
    `past` sums those that have gone on to a blank or a space.
    """

    def __init__(
        self, tokens: Sequence[str], least_probability: float, pause: int, words: Sequence[str]
    ) -> None:
        super().__init__(tokens, least_probability, pause)
        ids = {token: n for n, token in enumerate(tokens)}
        words = [word for word in words if set(word) <= ids.keys()]
        prefixes = sorted({""} | {word[: n + 1] for word in words for n in range(len(word))})
        index_of = {prefix: n for n, prefix in enumerate(prefixes)}
        self._parents = np.array([index_of[x[:-1]] for x in prefixes], np.int32)
        self._letters = np.array([ids[x[-1]] if x else self._blank for x in prefixes], np.int32)
        self._is_empty = np.array([not x for x in prefixes], np.float32)
        self._needs_no_blank = (self._letters != self._letters[self._parents]).astype(np.float32)
        self._choices = np.array([index_of[word] for word in ["", *words]], np.int32)
        self._texts = ["", *(f"{word} " for word in [vocabulary.UNKNOWN, *words])]

    def _NewWord(self) -> NestedMap:
        zeros = tf.zeros(self._parents.shape)
        return NestedMap(
            has_begun=tf.constant(False), has_letter=tf.constant(False), on=zeros, past=zeros
        )

    def _Extend(
        self, word: NestedMap, probs: tf.Tensor, likeliest: tf.Tensor, ends_word: tf.Tensor
    ) -> tuple[tf.Tensor, NestedMap]:
        on = tf.where(word.has_begun, word.on, 0.0)
        past = tf.where(word.has_begun, word.past, self._is_empty)
        totals = tf.gather(on + past, self._choices)
        best = tf.argmax(totals, 0, tf.int32)
        text = tf.where(best > 0, _UNKNOWN + best, _NOTHING)
        # Small doubts add up over a long pause in noise, but without a letter they are no word.
        if_unsure = tf.where(word.has_letter, _UNKNOWN, _NOTHING)
        text = tf.where(tf.reduce_max(totals) > self._least_probability, text, if_unsure)

        entering = tf.gather(past, self._parents)
        entering += tf.gather(on, self._parents) * self._needs_no_blank
        new = NestedMap(
            has_begun=~ends_word,
            has_letter=~ends_word & (word.has_letter | tf.not_equal(likeliest, self._blank)),
            on=(on + entering) * tf.gather(probs, self._letters) * (1 - self._is_empty),
            past=(on + past) * (probs[self._blank] + probs[self._space]),
        )
        return tf.where(ends_word, text, _NOTHING), new
