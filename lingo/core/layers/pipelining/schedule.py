"""Runs micro-batches through stages.

The graph states only what must wait for what: a stage takes a micro-batch once the stage before
has finished it, and once it has itself finished the one before. TensorFlow's executor then keeps
all devices busy. Backwards the same holds in reverse, and each stage computes its activations
again, so a device holds those of one micro-batch at a time.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base import compilation, random_streams, shapes
from lingo.core.base.accumulator import Accumulator
from lingo.core.base.shapes import InputError
from lingo.core.devices import cluster
from lingo.core.layers import nests
from lingo.core.layers.combinators.rematerialization import Rematerialize


@dataclasses.dataclass(frozen=True)
class Stage:
    """One stage of a pipeline: `outputs = fn(theta, inputs)`, and the accumulators that it sets."""

    fn: Callable[[Any, Any], Any]
    theta: Any
    accumulators: Sequence[Accumulator] = ()


def Device(stage: int) -> str:
    """The device of the stage with this index, or "" if a copy of the model has only one."""
    current = cluster.Current()
    return current.WorkerDeviceInModelSplit(stage) if current.num_devices_per_split > 1 else ""


def Run(stages: Sequence[Stage], inputs: Any, count: int, axis: int = 0) -> Any:
    """Cuts the batch into `count` micro-batches along `axis`, and runs the stages on each.

    Micro-batches differ in size by at most one row. Scalars, and tensors with one row, are given
    whole to each micro-batch.
    """
    parts = _SplitBatch(inputs, count, axis)
    for index, stage in enumerate(stages):
        parts = _RunStage(stage, Device(index), parts)
    return _ConcatMicroBatches(parts, axis)


def BatchSize(inputs: Any, axis: int) -> int | tf.Tensor:
    """The number of rows that the tensors of `inputs` have along `axis`."""
    sizes = [shapes.GetShape(x)[axis] for x in nests.Tensors(inputs) if _HasRows(x, axis)]
    known = sorted({size for size in sizes if isinstance(size, int)})
    if len(known) > 1:
        raise InputError(
            f"the inputs must have one batch size along axis {axis}, but have {known}."
        )
    if known:
        return known[0]
    return sizes[0] if sizes else 1


def _HasRows(x: tf.Tensor, axis: int) -> bool:
    return bool(x.shape.rank > axis and x.shape[axis] != 1)


def _SplitBatch(inputs: Any, count: int, axis: int) -> list[Any]:
    """Splits the inputs along `axis` into at most `count` micro-batches of nearly equal size."""
    rows = BatchSize(inputs, axis)
    if isinstance(rows, int):
        count = max(1, min(count, rows))
    sizes = [(rows + count - 1 - i) // count for i in range(count)]
    pieces = [
        tf.split(x, sizes, axis) if _HasRows(x, axis) else [x] * count
        for x in nests.Tensors(inputs)
    ]
    return [nests.WithTensors(inputs, (x[i] for x in pieces)) for i in range(count)]


def _ConcatMicroBatches(parts: list[Any], axis: int) -> Any:
    if any(x.shape.rank <= axis for x in nests.Tensors(parts[0])):
        raise InputError(
            f"an output has no axis {axis} to join the micro-batches along. Return a value for "
            "each example, and take the mean after the pipeline."
        )
    columns = zip(*map(nests.Tensors, parts), strict=True)
    return nests.WithTensors(parts[0], (tf.concat(column, axis) for column in columns))


def _RunStage(stage: Stage, device: str, parts: list[Any]) -> list[Any]:
    """Runs one stage on each micro-batch in order, to be recomputed in the backward pass."""
    fork = random_streams.Fork()

    def Step(theta: Any, index: tf.Tensor, inputs: Any) -> Any:
        with fork.At(index), tf.device(device):
            return stage.fn(theta, inputs)

    step = compilation.Shared(Step, stage.accumulators)

    def Relay(theta: Any, *rest: Any) -> tuple[Any, Any]:
        # Passing the weights from one micro-batch to the next puts them in order. It also makes the
        # backward pass sum their gradients on this device as they arrive, whereas a tape would keep
        # them all and sum them on the first device.
        return theta, step(theta, *rest)

    theta, outputs = stage.theta, []
    for index, part in enumerate(parts):
        args = theta, tf.constant(index), part
        theta, output = Rematerialize(Relay, *args, accumulators=stage.accumulators, device=device)
        outputs.append(output)
    return outputs
