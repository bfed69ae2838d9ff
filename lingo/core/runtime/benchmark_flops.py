"""Counts the FLOPs of the products and convolutions that a function really runs.

Reading them off a graph would miss how often a loop turns, which branch is taken and the sizes
that only the data knows. So each product gets a counter beside it, and the function is run.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import op_callbacks  # Only debuggers have a public way to it.


class Product(NamedTuple):
    """An op that multiplies. Its name has the scopes of the layers that made it."""

    name: str
    type: str


def Count(fn: Callable[[], Any]) -> dict[Product, int]:
    """Runs `fn` once, as a graph, and returns two FLOPs for each multiply-add of each product."""
    totals: collections.Counter[tf.Operation] = collections.Counter()

    def AddCounter(op: tf.Operation) -> None:
        if op.type in _MULTIPLY_ADDS:
            flops = 2 * _MULTIPLY_ADDS[op.type](op)
            tf.numpy_function(lambda n: totals.update({op: int(n)}), [flops], [])

    were_inlined = tf.config.functions_run_eagerly()
    # This inlines nested functions, since XLA cannot run a counter.
    tf.config.run_functions_eagerly(True)
    try:
        traced = TraceWatching(fn, AddCounter)
    finally:
        tf.config.run_functions_eagerly(were_inlined)
    traced()
    counts: collections.Counter[Product] = collections.Counter()
    for op, flops in totals.items():
        if flops and _IsUsed(op):
            counts[Product(op.name, op.type)] += flops
    return dict(counts)


def TraceWatching(fn: Callable[[], Any], watch: Callable[[tf.Operation], None]) -> Any:
    """Traces `fn`, and calls `watch` on each new op. Ops that `watch` adds are not watched."""
    is_watching = False

    def Callback(kind: str, inputs: Any, attrs: Any, outputs: Sequence[Any], **_: Any) -> None:
        nonlocal is_watching
        if outputs and tf.is_symbolic_tensor(outputs[0]) and not is_watching:
            is_watching = True
            with tf.name_scope("watch"):  # So that the other ops keep their names.
                watch(outputs[0].op)
            is_watching = False

    op_callbacks.add_op_callback(Callback)
    try:
        return tf.function(fn, autograph=False).get_concrete_function()
    finally:
        op_callbacks.remove_op_callback(Callback)


def _IsUsed(op: tf.Operation) -> bool:
    """Whether anything reads the op's values. If not, as for an input's gradient, it is pruned."""
    return any(consumer.type not in ("Shape", "Size") for consumer in op.outputs[0].consumers())


def _Size(x: tf.Tensor) -> tf.Tensor:
    return tf.size(x, tf.int64)


def _Shape(x: tf.Tensor) -> tf.Tensor:
    return tf.shape(x, tf.int64)


def _MatMul(op: tf.Operation) -> tf.Tensor:
    is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
    return _Size(op.outputs[0]) * _Shape(op.inputs[0])[-2 if is_transposed else -1]


def _Einsum(op: tf.Operation) -> tf.Tensor:
    """Counts the multiplications of an `Einsum` op."""
    operands, result = op.get_attr("equation").decode().split("->")
    first, _, second = operands.partition(",")
    before, _, after = first.partition("...")
    axes = {label: axis for axis, label in enumerate(before)}
    axes |= {label: axis - len(after) for axis, label in enumerate(after)}
    count = _Size(op.outputs[0]) * (len(op.inputs) - 1)  # One operand is only summed or moved.
    for label in axes.keys() & set(second) - set(result):
        count *= _Shape(op.inputs[0])[axes[label]]
    return count


def _Convolution(op: tf.Operation) -> tf.Tensor:
    """Counts the multiply-adds of a convolution, or of either gradient, which has as many."""
    kernel = op.outputs[0] if "BackpropFilter" in op.type else op.inputs[1]
    outputs = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
    window = _Shape(kernel)[: -2 if op.type.startswith("Depthwise") else -1]
    return _Size(outputs) * tf.reduce_prod(window)


_MULTIPLY_ADDS: dict[str, Callable[[tf.Operation], tf.Tensor]] = {
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"], _MatMul),
    "Einsum": _Einsum,
    **{
        kind + part: _Convolution
        for kind in ("Conv2D", "DepthwiseConv2dNative")
        for part in ("", "BackpropInput", "BackpropFilter")
    },
    **dict.fromkeys(["Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"], _Convolution),
}
