"""Tokenizing in plain ops: no lookup table to initialise, and no custom op to install."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

MISSING = -1


class Table:
    """Maps strings to ints, by a binary search of their 63-bit fingerprints."""

    def __init__(self, entries: Mapping[str, int]) -> None:
        keys = np.array([key.encode() for key in entries], object)
        with tf.__internal__.eager_context.eager_mode():  # Its caller may be building a graph.
            fingerprints = _Fingerprints(tf.constant(keys, tf.string)).numpy()
        order = np.argsort(fingerprints)
        # The last entry is above every fingerprint, so that a search always ends on one.
        self._fingerprints = np.append(fingerprints[order], tf.int64.max)
        self._values = np.append(np.array(list(entries.values()))[order], MISSING).astype(np.int32)

    def Find(self, strings: tf.Tensor) -> tf.Tensor:
        """The value of each of `[n]` strings, or MISSING."""
        known, wanted = tf.constant(self._fingerprints), _Fingerprints(strings)
        indices = tf.searchsorted(known, wanted)
        is_known = tf.equal(tf.gather(known, indices), wanted)
        return tf.where(is_known, tf.gather(self._values, indices), MISSING)


def _Fingerprints(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(strings, tf.int64.max)


def Bytes(strings: tf.Tensor) -> tf.RaggedTensor:
    """The bytes of `[n]` strings, as int32."""
    flat = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(strings), tf.uint8), tf.int32)
    lengths = tf.cast(tf.strings.length(strings), tf.int64)
    return tf.RaggedTensor.from_row_lengths(flat, lengths, validate=False)


def WithByteFallback(
    symbols: tf.RaggedTensor, ids: tf.Tensor, byte_ids: Sequence[int]
) -> tf.RaggedTensor:
    """The flat `ids` of `symbols` in their rows, with each that is MISSING spelt out in bytes."""
    spelt = Bytes(symbols.values)
    owners = spelt.value_rowids()
    own_ids = tf.gather(ids, owners)
    is_first = tf.equal(tf.range(tf.size(owners, tf.int64)), tf.gather(spelt.row_splits, owners))
    is_missing = tf.equal(own_ids, MISSING)
    values = tf.where(is_missing, tf.gather(list(byte_ids), spelt.values), own_ids)
    rows = tf.gather(symbols.value_rowids(), owners)
    kept = is_missing | is_first
    return tf.RaggedTensor.from_value_rowids(
        values[kept], rows[kept], symbols.nrows(), validate=False
    )


class Merger:
    """Byte-pair encoding: joins the neighbours that make the best piece, until none make one.

    Args:
        ranks: For each piece, a number that is lower for a better one.
        joint: If given, `ranks` are those of pairs, which are spelt with this between their halves.
    """

    def __init__(self, ranks: Mapping[str, int], joint: str = "") -> None:
        self._ranks, self._joint = Table(ranks), joint
        pieces = [piece.replace(joint, "") for piece in ranks]
        self._inner_pairs = Table({p[i : i + 2]: 0 for p in pieces for i in range(len(p) - 1)})

    def Merge(self, characters: tf.RaggedTensor) -> tf.RaggedTensor:
        """The pieces of each row of characters."""
        symbols, rows = characters.values, characters.value_rowids()
        # No piece spans two characters that are in none together. The stretches between such
        # places, words as a rule, are independent, and all take a step at once.
        is_apart = tf.equal(self._inner_pairs.Find(Before(symbols, "") + symbols), MISSING)
        is_apart |= tf.not_equal(rows, Before(rows, -1))
        stretches = tf.cumsum(tf.cast(is_apart, tf.int32))
        shapes = [tf.TensorShape([]), *[tf.TensorShape([None])] * 3]
        _, symbols, rows, _ = tf.while_loop(
            lambda goes_on, *_: goes_on,
            self._Step,
            [tf.size(symbols) > 0, symbols, rows, stretches],
            shapes,
        )
        return tf.RaggedTensor.from_value_rowids(symbols, rows, characters.nrows(), validate=False)

    def _Step(
        self, _: tf.Tensor, symbols: tf.Tensor, rows: tf.Tensor, stretches: tf.Tensor
    ) -> list[tf.Tensor]:
        """Joins the best pair of neighbours in each stretch, and says whether any were joined."""
        pairs = Before(symbols, "") + symbols
        ranks = self._ranks.Find(Before(symbols, "") + self._joint + symbols)
        may_join = tf.not_equal(ranks, MISSING) & tf.equal(stretches, Before(stretches, -1))
        count = tf.size(symbols, tf.int64)
        order = tf.cast(ranks, tf.int64) * count + tf.range(count)  # Of equals, the leftmost.
        order = tf.where(may_join, order, tf.int64.max)
        best = tf.gather(tf.math.segment_min(order, stretches), stretches)
        joins = may_join & tf.equal(order, best)
        kept = ~tf.concat([joins[1:], [False]], 0)
        symbols = tf.where(joins, pairs, symbols)
        return [tf.reduce_any(joins), symbols[kept], rows[kept], stretches[kept]]


def Before(values: tf.Tensor, first: int | str) -> tf.Tensor:
    """The value before each of `[n]` values, with `first` for the first."""
    return tf.concat([tf.constant([first], values.dtype), values], 0)[:-1]
