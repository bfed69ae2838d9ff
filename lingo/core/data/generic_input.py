"""GenericInput: batches from files of records, each made an example by the caller's processor."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lingo.core import contexts
from lingo.core.data.batching import Processor
from lingo.core.data.options import Options
from lingo.core.data.pipeline import Pipeline
from lingo.core.params.nested_map import NestedMap
from lingo.errors import UserError

__all__ = ["GenericInput"]

Reader = Callable[[Callable[[], Pipeline]], tuple[tf.Tensor, Any]]
"""Gives the next `(keys, batch)`, from a pipeline that it has or makes by calling its argument."""


def _ReadWithoutGenerator(make: Callable[[], Pipeline]) -> tuple[tf.Tensor, Any]:
    """Reads the next batch when GenericInput is called outside an input generator."""
    if tf.executing_eagerly():
        raise UserError(
            "Called eagerly, GenericInput would give its first batch each time. Call it in a "
            "tf.function, in a graph, or in an input generator's _DataSourceFromFilePattern."
        )
    with tf.init_scope():
        stream = make().Stream(0, once=False)
        is_eager = tf.executing_eagerly()
        iterator = iter(stream) if is_eager else tf.compat.v1.data.make_one_shot_iterator(stream)
    keys, batch = iterator.get_next()[1]
    return keys, batch


_reader: contextvars.ContextVar[Reader] = contextvars.ContextVar(
    "reader", default=_ReadWithoutGenerator
)


def ReadingBy(reader: Reader) -> contextlib.AbstractContextManager[object]:
    """Within the block, GenericInput gets its batches from `reader`.

    That is how an input generator, which keeps a position, serves its subclass's call.
    """
    return contexts.Setting(_reader, reader)


def RefusingLong(dataset: str) -> contextlib.AbstractContextManager[object]:
    """Within the block, GenericInput refuses the held-out set `dataset` if it would drop examples.

    It is for an input that calls GenericInput in its own `_InputBatch`. That has no pass in which
    to count them, so every record is tried beforehand.
    """

    def Read(make: Callable[[], Pipeline]) -> tuple[tf.Tensor, Any]:
        with tf.init_scope():
            pipeline = make()
            if pipeline.HasLong():
                raise pipeline.TooLongToScore(dataset)
        return _ReadWithoutGenerator(lambda: pipeline)

    return ReadingBy(Read)


@tf.autograph.experimental.do_not_convert
def GenericInput(
    processor: Processor, *, file_pattern: str, **kwargs: Any
) -> tuple[Any, tf.Tensor]:
    """Ops that give the next batch each time they run. The files are checked first.

    Args:
        processor: Takes a scalar string `record`, and an int32 `source_id` if it has an argument
            of that name. Returns an example (a NestedMap or list of tensors) and its bucket key,
            usually its length. A record whose key is negative is left out.
        file_pattern: `tfrecord:` or `text:`, then paths, globs or `name@shards`, split by commas.
        **kwargs: `bucket_upper_bound`, `bucket_batch_limit`, and any other of `Options`.

    Returns:
        The example's structure with a batch axis on each tensor, and the `[batch]` bucket keys.
    """
    keys, batch = _reader.get()(lambda: Pipeline(file_pattern, processor, Options().Set(**kwargs)))
    return (_WithLists(batch) if isinstance(batch, dict) else batch), keys


def _WithLists(tree: Any) -> Any:
    """Restores a NestedMap's lists, which tf.data carries as tuples."""
    if isinstance(tree, dict):
        return NestedMap({name: _WithLists(item) for name, item in tree.items()})
    return list(map(_WithLists, tree)) if isinstance(tree, tuple) else tree
