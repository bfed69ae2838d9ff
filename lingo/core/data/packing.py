"""Packs several sequences into each row of a fixed length, so that little of a batch is padding."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from lingo.core.data import inline
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap


def Lengths(example: Any) -> tf.Tensor:
    """The length of each of an example's sequences. The tensors of one dict are one sequence."""
    lengths = []
    for group in _Groups(example):
        first, *others = (tf.shape(x)[0] for x in group.values() if not isinstance(x, dict))
        message = "The tensors of a NestedMap that is packed must be of one length."
        checks = [
            tf.raw_ops.Assert(condition=tf.equal(first, other), data=[message]) for other in others
        ]
        with tf.control_dependencies(checks):
            lengths.append(tf.identity(first))
    return tf.stack(lengths)


def Pack(examples: tf.data.Dataset, length: int, padding: Any) -> tf.data.Dataset:
    """`(sum of its keys, row)` from `(key, example)` pairs, none longer than `length`.

    Each dict of a row gains `segment_ids`, which number its examples from 1 and are 0 in the
    padding, and `segment_pos`, which start from 0 in each example.

    Args:
        examples: Each is a NestedMap of `[time, ...]` tensors, or of NestedMaps of them.
        length: The `time` of a row.
        padding: For each of an example's tensors, a scalar to fill the rest of the row with.
    """

    def PackChunk(keys: tf.Tensor, lengths: tf.Tensor, chunk: Any) -> tuple[tf.Tensor, NestedMap]:
        row, segment, starts = _FirstFit(lengths, length)
        count = tf.reduce_max(row) + 1
        packed = NestedMap.FromNestedDict(chunk)
        for i, (group, fill) in enumerate(zip(_Groups(packed), _Groups(padding), strict=True)):
            tokens = tf.cast(tf.where(tf.sequence_mask(lengths[:, i])), tf.int32)
            owner, position = tf.unstack(tokens, 2, axis=1)
            indices = tf.stack(
                [tf.gather(row, owner), tf.gather(starts[:, i], owner) + position], 1
            )
            values = {
                name: (tf.gather_nd(x, tokens), fill[name])
                for name, x in group.items()
                if not isinstance(x, dict)
            }
            values |= {"segment_ids": (tf.gather(segment, owner), 0), "segment_pos": (position, 0)}
            for name, (x, constant) in values.items():
                blank = tf.fill(tf.concat([[count, length], tf.shape(x)[1:]], 0), constant)
                rows = tf.tensor_scatter_nd_update(blank, indices, x)
                group[name] = tf.ensure_shape(rows, [None, length, *x.shape[1:]])
        return tf.math.unsorted_segment_sum(keys, row, count), packed

    measured = inline.Map(lambda key, x: (key, Lengths(x), x), examples.element_spec)(examples)
    # Only the last few rows of a chunk are left part empty, so it should fill many.
    chunks = measured.padded_batch(min(max(length, 512), 4096))
    return inline.Map(PackChunk, chunks.element_spec)(chunks).unbatch()


def _FirstFit(lengths: tf.Tensor, capacity: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Gives each of `[examples, sequences]` the first row with room for it.

    Returns:
        Each example's row, its number in that row from 1, and where its sequences start.
    """
    # One more column counts a row's examples, and caps them too, as they may be empty.
    needs = tf.pad(lengths, [[0, 0], [0, 1]], constant_values=1)
    count = tf.shape(needs)[0]

    def Place(i: tf.Tensor, used: tf.Tensor, places: tf.TensorArray) -> tuple[Any, ...]:
        need = tf.gather(needs, i)
        fits = tf.reduce_all(used + need <= capacity, axis=1)
        row = tf.cast(tf.where(fits)[0], tf.int32)
        place = tf.concat([row, tf.gather_nd(used, row)], 0)
        return i + 1, tf.tensor_scatter_nd_add(used, [row], [need]), places.write(i, place)

    start = (0, tf.zeros_like(needs), tf.TensorArray(tf.int32, count))
    places = tf.while_loop(lambda i, *_: i < count, Place, start)[2].stack()
    return places[:, 0], places[:, -1] + 1, places[:, 1:-1]


def _Groups(example: Any) -> list[Any]:
    """The dicts in `example` that hold tensors."""
    if not isinstance(example, dict):
        raise ParamsError("With packed_length, the processor's example must be a NestedMap.")
    if taken := {"segment_ids", "segment_pos"} & example.keys():
        raise ParamsError(f"Packing makes {min(taken)}, so the processor must not.")
    inner = [example[name] for name in sorted(example) if isinstance(example[name], dict)]
    own = [example] if len(inner) < len(example) else []
    return own + [group for item in inner for group in _Groups(item)]
