"""A training step that the replicas of a `tf.distribute` strategy take together."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base import calls, updates
from lingo.core.devices import replicas
from lingo.core.model import gradients, splits
from lingo.core.model import metrics as metrics_lib
from lingo.core.model.gradients import PassResult
from lingo.core.model.metrics import Metrics
from lingo.core.model.task import BaseTask
from lingo.core.params.nested_map import NestedMap
from lingo.errors import UserError

# Tensors smaller than this are packed together, because each all-reduce costs a round trip. Larger
# ones go alone, because packing costs two copies, and a huge message needs fresh memory.
_PACK_BYTES = 4 << 20


class ReplicatedStep:
    """A step over several replicas, with the result that one device gives for the whole batch.

    The replicas communicate twice. After the forward pass they sum their metrics, from which each
    learns its share of each loss's weight. Each differentiates its loss times that share, and then
    they sum their gradients. The sum is right even if a layer such as batch norm mixes the
    replicas' rows.
    """

    def __init__(self, task: BaseTask, strategy: tf.distribute.Strategy) -> None:
        self._task = task
        self._strategy = strategy
        self._count: int = strategy.num_replicas_in_sync
        numbers = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self._indices: Sequence[int] = strategy.experimental_local_results(numbers)

    def Take(self) -> Metrics:
        """Reads the batches, changes every copy of the weights, and returns the metrics."""
        training = self._task.training
        with training.Stepping():
            count = self._task.params.train.accumulation_steps
            results = gradients.AccumulateEach(self._Passes, count)
            steps = self._RunOnEachReplica(
                lambda one: training.Apply(_SumOverReplicas(one)), results
            )
        metrics: Metrics = steps[0][0]
        return metrics

    def _Passes(self) -> list[PassResult]:
        """Reads one batch, and runs each local replica's forward and backward pass on its rows."""
        # Every process reads the whole batch, so the order of examples does not depend on how many
        # there are, and one position says where all of them stand.
        batch = self._task.input_generator.GetPreprocessedInputBatch()
        batch = self._task.FixShapesIfCompiled(batch)
        parts = [(index, *replicas.Split(batch, index, self._count)) for index in self._indices]
        return self._RunOnEachReplica(lambda part: self._Pass(*part), parts)

    def _Pass(
        self, index: int | tf.Tensor, rows: NestedMap, share: replicas.RowRange
    ) -> PassResult:
        """Runs the forward and backward pass of the replica `index` on its rows.

        Returns:
            The metrics of the whole batch, and this replica's terms of the gradients and of the
            updates to moving averages. Those terms have yet to be summed over the replicas.
        """
        task = self._task
        all_sum = functools.partial(_SumDuringPass, task)
        replica = replicas.Replica(share, all_sum, tf.compat.v1.get_default_graph())
        # An observer of the layers' calls expects one pass, so it sees only the first replica.
        is_first = tf.is_tensor(index) or not index
        unobserved = contextlib.nullcontext() if is_first else calls.Observe(lambda _, run: run())
        with splits.AsReplica(index, replica), unobserved, updates.CollectUpdates() as averages:
            with tf.GradientTape(persistent=task.training.num_losses > 1) as tape:
                local_metrics, _ = task.Forward(rows)
            local_metrics = metrics_lib.Counted(local_metrics, share.IsReal(tf.int32))
            batch_metrics = metrics_lib.FromSums(
                local_metrics, iter(_AllSum(metrics_lib.Terms(local_metrics)))
            )
            losses = task.training.Gradients(local_metrics, tape.gradient, batch_metrics)
        fraction = tf.cast(share.size, tf.float64) / tf.cast(share.total, tf.float64)
        averages = [
            dataclasses.replace(update, value=update.value * tf.cast(fraction, update.value.dtype))
            for update in averages
        ]
        return PassResult(batch_metrics, losses, averages)

    def _RunOnEachReplica(self, function: Callable[[Any], Any], inputs: Sequence[Any]) -> list[Any]:
        """Calls `function` on each local replica's input. Inputs and results may be any objects."""
        results = {}
        local_indices = self._strategy.experimental_distribute_values_from_function(
            lambda context: self._indices.index(context.replica_id_in_sync_group)
        )
        outer = contextvars.copy_context()  # Each replica is traced in a thread of its own.

        @tf.autograph.experimental.do_not_convert
        def Run(index: int) -> None:
            results[index] = outer.copy().run(function, inputs[index])

        self._strategy.run(Run, (local_indices,))
        return [results[index] for index in range(len(inputs))]


class OneProgramStep(ReplicatedStep):
    """A `ReplicatedStep` for TPUs: one program of static shapes, which every replica runs."""

    def Read(self) -> list[NestedMap]:
        """Reads the step's batches on the host, without their strings, which a TPU cannot hold."""
        task, batches = self._task, []
        with task.training.Stepping():
            for _ in range(task.params.train.accumulation_steps):
                batch = task.FixShapes(task.input_generator.GetPreprocessedInputBatch())
                batches.append(batch.Filter(lambda x: x is not None and x.dtype != tf.string))
        return batches

    def TakeOn(self, batches: list[NestedMap]) -> Metrics:
        """Takes a step on the batches that `Read` returned, and returns the metrics."""
        task, strategy = self._task, self._strategy
        for batch in batches:
            self._CheckShapes(batch)

        @tf.autograph.experimental.do_not_convert
        def Program(index: tf.Tensor, parts: list[NestedMap]) -> Metrics:
            def Run() -> Metrics:
                passes = []
                for rows in parts:
                    size = next(x.shape[0] for x in rows.Flatten() if x.shape.rank)
                    share = replicas.RowRange(index * size, size, size * self._count)
                    passes.append(self._Pass(index, rows, share))
                metrics, done = task.training.Apply(_SumOverReplicas(gradients.Combine(passes)))
                with tf.control_dependencies([done]):
                    return {name: tuple(map(tf.identity, pair)) for name, pair in metrics.items()}

            return outer.copy().run(Run)

        def Parts(context: Any) -> list[NestedMap]:
            return [
                replicas.Split(x, context.replica_id_in_sync_group, self._count)[0] for x in batches
            ]

        with task.training.Stepping():
            outer = contextvars.copy_context()
            indices = strategy.experimental_distribute_values_from_function(
                lambda context: tf.constant(context.replica_id_in_sync_group)
            )
            parts = strategy.experimental_distribute_values_from_function(Parts)
            results = strategy.run(Program, (indices, parts))
        metrics: Metrics = strategy.experimental_local_results(results)[0]
        return metrics

    def _CheckShapes(self, batch: NestedMap) -> None:
        for name, x in batch.FlattenItems():
            if not x.shape.is_fully_defined():
                raise UserError(
                    f"A TPU needs batches of fixed shapes, but {name} is {x.shape}. Give the input "
                    "one bucket, with padding and full batches, or pad them in the task's "
                    "FixShapes."
                )
            if x.shape.rank and x.shape[0] % self._count:
                raise UserError(
                    f"A TPU needs a batch size that its {self._count} replicas divide, but {name} "
                    f"is {x.shape}. Change the batch size."
                )


def _SumDuringPass(task: BaseTask, value: tf.Tensor) -> tf.Tensor:
    """Sums `value` over the replicas in the middle of a pass.

    The other replicas are traced meanwhile, and change the task's accumulators, which all replicas
    share. So this restores the accumulators' state afterwards.
    """
    states = [(one, dict(vars(one))) for one in task.accumulators.Flatten()]
    (total,) = _AllSum([value])
    for accumulator, state in states:
        vars(accumulator).update(state)
    return total


def _AllSum(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Each tensor's sum over the replicas."""
    sums = list(tensors)
    for indices in _PackIndices(tensors):
        flat = [tf.reshape(tensors[index], [-1]) for index in indices]
        total = tf.distribute.get_replica_context().all_reduce("sum", tf.concat(flat, 0))
        parts = tf.split(total, [tf.size(x) for x in flat], num=len(flat))
        for index, part in zip(indices, parts, strict=True):
            sums[index] = tf.reshape(part, tf.shape(tensors[index]))
    return sums


def _PackIndices(tensors: Sequence[tf.Tensor]) -> Iterator[list[int]]:
    """Yields the indices of the tensors of each all-reduce: small ones of a dtype, or one large."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        pack, total = [], 0
        for index in (index for index, tensor in enumerate(tensors) if tensor.dtype == dtype):
            size = (tensors[index].shape.num_elements() or 0) * dtype.size
            if size >= _PACK_BYTES:
                yield [index]
                continue
            pack.append(index)
            total += size
            if total >= _PACK_BYTES:
                yield pack
                pack, total = [], 0
        if pack:
            yield pack


def _SumOverReplicas(result: PassResult) -> PassResult:
    """Sums the gradients and the updates to moving averages over the replicas."""
    grads = [
        tf.ensure_shape(grad, weight.variable.shape)
        for loss in result.gradients
        for weight, grad in zip(loss.weights, loss.grads, strict=True)
    ]
    sums = iter(_AllSum(grads + [update.value for update in result.updates]))
    return PassResult(
        result.metrics,
        [loss._replace(grads=[next(sums) for _ in loss.grads]) for loss in result.gradients],
        [dataclasses.replace(update, value=next(sums)) for update in result.updates],
    )
