"""Keeps tf.data's own threads out of a stream, where they would cost time.

`Map` runs a small function on the calling thread. tf.data hands each call of a mapped function to a
pool of threads. For a processor that parses one record, that takes five times as long as the work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_CHUNK = 256  # Records that a thread takes at once: starting on them costs as much as dozens do.


class Map:
    """Traces `function` once, for elements of `spec`. It must return only dense tensors."""

    def __init__(self, function: Callable[..., Any], spec: Any) -> None:
        def Flat(*leaves: tf.Tensor) -> list[tf.Tensor]:
            element = tf.nest.pack_sequence_as(spec, leaves)
            result = function(*element) if type(element) is tuple else function(element)
            self.spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), result)
            return list(tf.nest.flatten(result))

        # So traced, conditions and loops stay in a form that one thread can run.
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            traceable = tf.function(Flat, autograph=False)
            self._traced = traceable.get_concrete_function(*tf.nest.flatten(spec))
        self._needs_pool = _NeedsPool(self._traced.graph)

    def __call__(self, dataset: tf.data.Dataset, threads: int = 1) -> tf.data.Dataset:
        """Maps `dataset` in order. The final stream must be passed through `Keep`."""
        if threads > 1:
            return dataset.batch(_CHUNK).interleave(
                lambda *chunk: self(tf.data.Dataset.from_tensor_slices(chunk)),
                cycle_length=threads,
                block_length=_CHUNK,
                num_parallel_calls=threads,
                deterministic=True,
            )
        leaves = tf.nest.flatten(self.spec)
        mapped = tf.raw_ops.MapDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            other_arguments=self._traced.captured_inputs,
            f=self._traced,
            output_types=[leaf.dtype for leaf in leaves],
            output_shapes=[leaf.shape for leaf in leaves],
            use_inter_op_parallelism=self._needs_pool,
            preserve_cardinality=True,
        )
        return tf.data.experimental.from_variant(mapped, self.spec)


def Keep(stream: tf.data.Dataset) -> tf.data.Dataset:
    """Stops tf.data from moving the maps of `stream` to its pool or growing its buffers."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    return WithoutAutotuning(stream.with_options(options))


def WithoutAutotuning(stream: tf.data.Dataset) -> tf.data.Dataset:
    """Runs `stream` without tf.data's tuning thread. `AUTOTUNE` is then a fixed number of threads.

    On a busy CPU that thread can miss the signal to stop, and closing the stream then waits for its
    next round, which takes up to a minute. A stream whose own options ask for the thread keeps it.
    """
    if tf.executing_eagerly() and stream.options().autotune.enabled:  # A graph hides its options.
        return stream
    options = tf.data.Options()
    options.autotune.enabled = False
    return stream.with_options(options)


def _NeedsPool(graph: tf.Graph) -> bool:
    """Whether a graph has control flow that was traced elsewhere, or in TensorFlow 1's way."""
    proto = graph.as_graph_def()
    nodes = [*proto.node, *(node for f in proto.library.function for node in f.node_def)]
    return any(node.op == "Switch" or "_lower_using_switch_merge" in node.attr for node in nodes)
