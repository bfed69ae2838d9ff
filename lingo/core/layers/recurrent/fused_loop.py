"""A recurrence whose step is one matrix product and element-wise maths, as two compiled loops.

Differentiating a loop op by op takes the weights' gradient at every step and adds these up, which
costs more than the rest of the step. Here the backward loop only carries the state's gradient, and
the weights' gradient is one large product after it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from lingo.core.base import compilation, precision, tensors
from lingo.core.layers import dense
from lingo.core.params.nested_map import NestedMap

# Each part reads all the weights at every step, which takes as long as multiplying a few rows. The
# number of parts does not follow the number of cores, so that the results do not either.
_MIN_ROWS = 16
_MAX_PARTS = 4
_MAX_BLOCKS = 4

Gates = Callable[[tf.Tensor, NestedMap, NestedMap], NestedMap]
"""`state1 = gates(preactivations, state0, masks)`, element-wise. A state has `c` and `m`."""


class _Part(NamedTuple):
    """One of `total` equal parts of the batch. `number` is a tensor, so all share one program."""

    number: tf.Tensor
    total: int

    def Rows(self, nest: Any) -> Any:
        """This part's rows of every `[..., batch, width]` tensor."""

        def Take(x: tf.Tensor) -> tf.Tensor:
            *leading, _, width = x.shape
            grouped = tf.reshape(x, [*leading, self.total, -1, width])
            return tf.gather(grouped, self.number, axis=len(leading))

        return tf.nest.map_structure(Take, nest)


def Run(
    gates: Gates, w: tf.Tensor, input_projections: tf.Tensor, state0: NestedMap, masks: NestedMap
) -> NestedMap:
    """Runs the recurrence, and returns the state after each step, `[time, batch, ...]`.

    The pre-activations of step t are `input_projections[t] + m·w`.

    Args:
        gates: The rest of a step. It is compiled once for each such function and shape.
        w: `[output, gates]`.
        input_projections: `[time, batch, gates]`.
        state0: The state before the first step.
        masks: Booleans `[time, batch, 1]` for `gates`. Where `reset` is set, a step starts at zero.
    """
    mask_shape = [*input_projections.shape[:2], 1]
    masks = masks.Transform(lambda mask: tf.ensure_shape(mask, mask_shape))

    @compilation.CustomGradient
    def Loop(w: tf.Tensor, input_projections: tf.Tensor, c0: tf.Tensor, m0: tf.Tensor) -> Any:
        start = NestedMap(c=c0, m=m0)
        count = _NumParts(input_projections)
        parts = [_Part(tf.constant(index), count) for index in range(count)]
        runs = [_Forward(gates, w, input_projections, start, masks, part) for part in parts]
        states = _Join([own for _, own in runs])

        def Gradient(dc: tf.Tensor, dm: tf.Tensor) -> Any:
            dstates = NestedMap(c=dc, m=dm).Transform(lambda x: tf.ensure_shape(x, states.m.shape))
            w_transposed = tf.transpose(w)
            dpreactivations, dstart, m = _Join(
                [
                    _Backward(gates, w_transposed, *run, start, masks, dstates, part)
                    for run, part in zip(runs, parts, strict=True)
                ]
            )
            rows = [tf.reshape(x, [-1, x.shape[-1]]) for x in (m, dpreactivations)]
            return dense.WeightGradient(*rows), dpreactivations, dstart.c, dstart.m

        return (states.c, states.m), Gradient

    shape = [input_projections.shape[1], w.shape[0]]
    c0, m0 = (tf.ensure_shape(x, shape) for x in (state0.c, state0.m))
    c, m = Loop(tf.convert_to_tensor(w), input_projections, c0, m0)
    return NestedMap(c=c, m=m)


def _NumParts(input_projections: tf.Tensor) -> int:
    """Returns how many parallel loops to split the batch over.

    That is more than 1 only on a CPU, where a single step is too short to be spread over threads.
    """
    if not precision.IsCpu(input_projections.device):
        return 1
    batch = input_projections.shape[1]
    most = min(batch // _MIN_ROWS, _MAX_PARTS)
    return max((count for count in range(1, most + 1) if batch % count == 0), default=1)


def _Join(nests: list[Any]) -> Any:
    return tf.nest.map_structure(lambda *pieces: tf.concat(pieces, -2), *nests)


def _Reset(state: NestedMap, masks: NestedMap) -> NestedMap:
    if "reset" not in masks:
        return state
    return state.Transform(lambda x: tf.where(masks.reset, tf.zeros_like(x), x))


def _ColumnBlocks(w: tf.Tensor) -> list[tf.Tensor]:
    """Splits `w` for `_Product`. A CPU repacks it at each step, and a block stays in its cache."""
    w = precision.ForProduct(w)
    count = math.gcd(w.shape[1], _MAX_BLOCKS) if precision.IsCpu(w.device) else 1
    return compilation.OptimizationBarrier(list(tf.split(w, count, 1)))


def _Product(x: tf.Tensor, blocks: list[tf.Tensor]) -> tf.Tensor:
    products = [tf.matmul(tf.cast(x, block.dtype), block) for block in blocks]
    return tf.cast(tf.concat(products, 1), x.dtype)


def _Step(gates: Gates, preactivations: tf.Tensor, state: NestedMap, mask: NestedMap) -> NestedMap:
    """Runs `gates` in float32, since in half precision each op would convert its operands."""
    after = gates(tensors.Widen(preactivations), state.Transform(tensors.Widen), mask)
    return after.Transform(lambda x: tf.cast(x, preactivations.dtype))


def _ToTensorArray(x: tf.Tensor) -> tf.TensorArray:
    """`x` as an array of its steps, which a compiled loop overwrites in place."""
    return tf.TensorArray(x.dtype, x.shape[0]).unstack(x)


@compilation.Kernel
def _Forward(
    gates: Gates,
    w: tf.Tensor,
    input_projections: tf.Tensor,
    start: NestedMap,
    masks: NestedMap,
    part: _Part,
) -> tuple[tf.Tensor, NestedMap]:
    """Returns the pre-activations and the state at each step, for one part of the batch."""
    blocks = _ColumnBlocks(w)
    input_projections, start, masks = part.Rows((input_projections, start, masks))
    length = input_projections.shape[0]

    def Step(
        t: tf.Tensor, state: NestedMap, preactivations: tf.TensorArray, states: NestedMap
    ) -> Any:
        mask = masks.Transform(lambda x: x[t])
        state = _Reset(state, mask)
        current = compilation.OptimizationBarrier(
            preactivations.read(t) + _Product(state.m, blocks)
        )
        state = compilation.OptimizationBarrier(_Step(gates, current, state, mask))
        states = states.TransformWithKey(lambda key, steps: steps.write(t, state[key]))
        return t + 1, state, preactivations.write(t, current), states

    empty = start.Transform(lambda x: tf.TensorArray(x.dtype, length, element_shape=x.shape))
    *_, preactivations, states = tf.while_loop(
        lambda t, *_: t < length, Step, (0, start, _ToTensorArray(input_projections), empty)
    )
    return preactivations.stack(), states.Transform(lambda steps: steps.stack())


@compilation.Kernel
def _Backward(
    gates: Gates,
    w_transposed: tf.Tensor,
    preactivations: tf.Tensor,
    states: NestedMap,
    start: NestedMap,
    masks: NestedMap,
    dstates: NestedMap,
    part: _Part,
) -> tuple[tf.Tensor, NestedMap, tf.Tensor]:
    """Returns the gradients of `preactivations` and `start`, and the `m` that each step read."""
    blocks = _ColumnBlocks(w_transposed)
    start, masks, dstates = part.Rows((start, masks, dstates))
    shifted = tf.nest.map_structure(lambda a, b: tf.concat([a[None], b[:-1]], 0), start, states)
    before = _Reset(shifted, masks)

    def Step(t: tf.Tensor, dlater: NestedMap, dpreactivations: tf.TensorArray) -> Any:
        state, mask, doutput = tf.nest.map_structure(lambda x: x[t], (before, masks, dstates))
        dafter = tf.nest.map_structure(tf.add, dlater, doutput)
        current, state, mask, dafter = compilation.OptimizationBarrier(
            (dpreactivations.read(t), state, mask, dafter)
        )
        with tf.GradientTape() as tape:
            tape.watch((current, state))
            after = _Step(gates, current, state, mask)
        dcurrent, dstate = tape.gradient(after, (current, state), dafter, "zero")
        dstate.m += _Product(dcurrent, blocks)
        return t - 1, _Reset(dstate, mask), dpreactivations.write(t, dcurrent)

    # Each step's gradient overwrites its pre-activations, which are in the CPU's cache by then.
    end = (
        preactivations.shape[0] - 1,
        start.Transform(tf.zeros_like),
        _ToTensorArray(preactivations),
    )
    _, dstart, dpreactivations = tf.while_loop(lambda t, *_: t >= 0, Step, end)
    return dpreactivations.stack(), dstart, before.m
