"""From records to batches: the user's processor, then packing or bucketing, and padding."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.data import inline, packing
from lingo.core.data.options import Options
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap

Processor = Callable[..., tuple[Any, Any]]
"""Gives `(example, bucket key)` for a `record`, and its `source_id` if it has such an argument."""


class ProcessedRecord(NamedTuple):
    """A record's example and bucket, and whether it is kept or was too long."""

    is_kept: tf.Tensor
    is_long: tf.Tensor
    bucket: tf.Tensor
    key: tf.Tensor
    example: Any


class Batcher:
    """Turns datasets of records, or of `(record, source_id)` pairs, into `(keys, batch)` pairs."""

    def __init__(self, processor: Processor, options: Options) -> None:
        self._processor, self._options = processor, options
        self.wants_source_id = "source_id" in inspect.signature(processor).parameters
        spec = (tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int32))
        self._process = inline.Map(self._ProcessRecord, spec[: 1 + self.wants_source_id])

    def Process(self, records: tf.data.Dataset) -> tf.data.Dataset:
        """Runs the processor, and returns a `ProcessedRecord` for each record."""
        return self._process(records)

    def Batches(
        self,
        records: tf.data.Dataset,
        dropped: tf.Variable | None,
        *,
        fill_up: bool,
        lead: tf.Tensor | None = None,
    ) -> tf.data.Dataset:
        """Returns the `(keys, batch)` pairs of a finite dataset of records.

        Args:
            records: What the processor is called on.
            dropped: Counts the records that are too long.
            fill_up: Repeats the rows of a short batch up to its bucket's limit.
            lead: With one bucket, leaves out the rows of this many one-split batches at the start.
        """
        o = self._options

        def FromLead(rows: tf.data.Dataset) -> tf.data.Dataset:
            size = o.bucket_batch_limit[0] // o.num_splits
            return rows if lead is None else rows.skip(lead * size)

        processed = self._process(records, o.num_threads)
        if dropped is not None:
            processed = inline.Map(
                functools.partial(_CountDropped, dropped), processed.element_spec
            )(processed)
        # tf.data calls no function that only returns its arguments, so these lambdas cost little.
        kept = processed.filter(lambda record: record.is_kept)
        if o.packed_length:
            padding = self._Padding(kept.element_spec.example)
            rows = packing.Pack(kept.map(_KeyAndExample), o.packed_length, padding)
            batches = FromLead(rows).batch(o.bucket_batch_limit[0])
        elif len(o.bucket_batch_limit) == 1:
            batches = self._Stack(FromLead(kept).map(_KeyAndExample))
        else:
            # A map within each window would be set up anew for each batch.
            windows = kept.map(lambda r: (r.bucket, r.key, r.example)).group_by_window(
                key_func=lambda bucket, *_: bucket,
                reduce_func=lambda _, window: self._Stack(window),
                window_size_func=self._BatchLimit,
            )
            batches = windows.map(lambda _, keys, batch: (keys, batch))
        return inline.Map(self._FillUp, batches.element_spec)(batches) if fill_up else batches

    def _ProcessRecord(
        self, record: tf.Tensor, source_id: tf.Tensor | None = None
    ) -> ProcessedRecord:
        """Runs the processor on a record, finds its bucket, and decides whether to keep it.

        A record is dropped if its bucket key is negative, or if it is too long.
        """
        o = self._options
        if self.wants_source_id:
            result = self._processor(source_id=source_id, record=record)
        else:
            result = self._processor(record)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise ParamsError("The processor must return a pair: an example, and its bucket key.")
        example = tf.nest.map_structure(tf.convert_to_tensor, _ListsToTuples(result[0]))
        key = tf.convert_to_tensor(result[1])
        if not key.dtype.is_integer or key.shape.rank not in (0, None):
            raise ParamsError(f"The processor's bucket key must be one whole number, but is {key}.")
        key = tf.cast(key, tf.int32)
        key = key if key.shape.rank == 0 else tf.reshape(key, [])
        is_long = key > min(o.bucket_upper_bound[-1], tf.int32.max)
        if o.packed_length:
            _RequireRanks(example, least=1)
            is_long |= (key >= 0) & tf.reduce_any(packing.Lengths(example) > o.packed_length)
        return ProcessedRecord((key >= 0) & ~is_long, is_long, self._Bucket(key), key, example)

    def _Bucket(self, key: tf.Tensor) -> tf.Tensor:
        bounds = tf.constant(self._options.bucket_upper_bound[:-1], tf.int32)
        return tf.reduce_sum(tf.cast(key > bounds, tf.int64))

    def _BatchLimit(self, bucket: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(self._options.bucket_batch_limit, tf.int64), bucket)

    def _Stack(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        """Batches tuples of some scalars and an example."""
        size, (*scalars, spec) = max(self._options.bucket_batch_limit), examples.element_spec
        if (axes := self._PerTensor("dynamic_padding_dimensions", spec)) is None:
            return examples.batch(size)
        _RequireRanks(spec, least=0)
        for axis, leaf in zip(axes, tf.nest.flatten(spec), strict=True):
            if not -1 <= axis < max(leaf.shape.rank, 1):
                raise ParamsError(f"dynamic_padding_dimensions has axis {axis} for a {leaf}.")
        padding = (*[None] * len(scalars), self._Padding(spec))
        return examples.padded_batch(size, padding_values=padding)

    def _FillUp(self, keys: tf.Tensor, batch: Any) -> tuple[tf.Tensor, Any]:
        """Repeats the rows of a short batch until it has its bucket's batch size."""
        size = tf.size(keys, tf.int64)
        rows = tf.range(self._BatchLimit(self._Bucket(keys[0]))) % size
        return tf.nest.map_structure(lambda x: tf.gather(x, rows), (keys, batch))  # type: ignore[no-any-return]

    def _Padding(self, spec: Any) -> Any:
        """Returns the scalar that pads each of an example's tensors, in that tensor's dtype."""
        leaves = tf.nest.flatten(spec)
        constants = self._PerTensor("dynamic_padding_constants", spec) or [0] * len(leaves)
        scalars = []
        for constant, leaf in zip(constants, leaves, strict=True):
            is_text = isinstance(constant, (str, bytes))
            if leaf.dtype == tf.string:  # Lingvo's constants are all numbers.
                scalars.append(tf.constant(constant if is_text else ""))
            elif is_text:
                raise ParamsError(f"dynamic_padding_constants has {constant!r} for a {leaf}.")
            else:
                scalars.append(tf.constant(np.array(constant).astype(leaf.dtype.as_numpy_dtype)))
        return tf.nest.pack_sequence_as(spec, scalars)

    def _PerTensor(self, name: str, spec: Any) -> list[Any] | None:
        """Returns an option that has one entry for each tensor, or None if it is unset."""
        values, count = self._options.Get(name), len(tf.nest.flatten(spec))
        if values and len(values) != count:
            raise ParamsError(f"{name} has {len(values)} entries, for {count} tensors an example.")
        return values or None


def _CountDropped(dropped: tf.Variable, record: ProcessedRecord) -> ProcessedRecord:
    dropped.assign_add(tf.cast(record.is_long, tf.int64), read_value=False)
    return record


def _KeyAndExample(record: ProcessedRecord) -> tuple[tf.Tensor, Any]:
    return record.key, record.example


def _ListsToTuples(tree: Any) -> Any:
    """Turns the lists in a structure into tuples, which tf.data does not stack into a tensor."""
    if isinstance(tree, dict):
        return NestedMap({name: _ListsToTuples(item) for name, item in tree.items()})
    return tuple(map(_ListsToTuples, tree)) if isinstance(tree, (list, tuple)) else tree


def _RequireRanks(example: Any, least: int) -> None:
    for leaf in tf.nest.flatten(example):
        if leaf.shape.rank is None:
            raise ParamsError(
                f"Padding needs the rank of {leaf}. Set it in the processor, by tf.ensure_shape."
            )
        if leaf.shape.rank < least:
            raise ParamsError(f"Packing needs [time, ...] tensors, but {leaf} is a scalar.")
