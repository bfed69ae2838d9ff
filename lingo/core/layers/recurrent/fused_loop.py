"""A recurrence whose step is one matrix product and element-wise maths, as two compiled loops.

Differentiating a loop op by op takes the weights' gradient at every step and adds these up, which
costs more than the rest of the step. Here the backward loop only carries the state's gradient, and
the weights' gradient is one large product after it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lingo.core.base import compilation, precision
from lingo.core.params.nested_map import NestedMap

Gates = Callable[[tf.Tensor, NestedMap, NestedMap], NestedMap]
"""`state1 = gates(mixed, state0, masks)`, element-wise. A state has `c` and `m`."""


def Run(
    gates: Gates, w: tf.Tensor, shares: tf.Tensor, state0: NestedMap, masks: NestedMap
) -> NestedMap:
    """The state after each step, `[time, batch, ...]`, where `mixed = shares[t] + m·w`.

    Args:
        gates: The rest of a step. It is compiled once for each such function and shape.
        w: `[output, gates]`.
        shares: `[time, batch, gates]`.
        state0: The state before the first step.
        masks: Booleans `[time, batch, 1]` for `gates`. Where `reset` is set, a step starts at zero.
    """

    @compilation.CustomGradient
    def Loop(w: tf.Tensor, shares: tf.Tensor, c0: tf.Tensor, m0: tf.Tensor) -> Any:
        start = NestedMap(c=c0, m=m0)
        mixed, states = _Forward(gates, w, shares, start, masks)

        def Gradient(dc: tf.Tensor, dm: tf.Tensor) -> Any:
            dstates = NestedMap(c=dc, m=dm)
            dmixed, dstart, m = _Backward(gates, w, mixed, start, states, masks, dstates)
            rows = [tf.reshape(x, [-1, x.shape[-1]]) for x in (m, dmixed)]
            return precision.MatMul(*rows, transpose_a=True), dmixed, dstart.c, dstart.m

        return (states.c, states.m), Gradient

    c, m = Loop(tf.convert_to_tensor(w), shares, state0.c, state0.m)
    return NestedMap(c=c, m=m)


def _Reset(state: NestedMap, masks: NestedMap) -> NestedMap:
    if "reset" not in masks:
        return state
    return state.Transform(lambda x: tf.where(masks.reset, tf.zeros_like(x), x))


def _Product(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.matmul(tf.cast(x, w.dtype), w), x.dtype)


@compilation.Kernel
def _Forward(
    gates: Gates, w: tf.Tensor, shares: tf.Tensor, start: NestedMap, masks: NestedMap
) -> tuple[tf.Tensor, NestedMap]:
    w = precision.ForProduct(w)

    def Step(last: tuple[tf.Tensor, NestedMap], inputs: tuple[tf.Tensor, NestedMap]) -> Any:
        share, mask = inputs
        state = _Reset(last[1], mask)
        mixed = share + _Product(state.m, w)
        return mixed, gates(mixed, state, mask)

    mixed, states = tf.scan(Step, (shares, masks), (shares[0], start))
    return mixed, states


@compilation.Kernel
def _Backward(
    gates: Gates,
    w: tf.Tensor,
    mixed: tf.Tensor,
    start: NestedMap,
    states: NestedMap,
    masks: NestedMap,
    dstates: NestedMap,
) -> tuple[tf.Tensor, NestedMap, tf.Tensor]:
    """The gradients of `mixed` and of `start`, and the `m` that each step multiplied by `w`."""
    w_back = tf.transpose(precision.ForProduct(w))
    shifted = tf.nest.map_structure(lambda a, b: tf.concat([a[None], b[:-1]], 0), start, states)
    before = _Reset(shifted, masks)

    def Step(last: tuple[tf.Tensor, NestedMap], inputs: tuple[Any, ...]) -> Any:
        mixed, state, mask, doutput = inputs
        with tf.GradientTape() as tape:
            tape.watch((mixed, state))
            after = gates(mixed, state, mask)
        dafter = tf.nest.map_structure(tf.add, last[1], doutput)
        dmixed, dstate = tape.gradient(after, (mixed, state), dafter, "zero")
        dstate.m += _Product(dmixed, w_back)
        return dmixed, _Reset(dstate, mask)

    end = (mixed[0], start.Transform(tf.zeros_like))
    dmixed, dbefore = tf.scan(Step, (mixed, before, masks, dstates), end, reverse=True)
    return dmixed, dbefore.Transform(lambda x: x[0]), before.m
