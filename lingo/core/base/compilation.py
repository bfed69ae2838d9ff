"""XLA: for a whole block, or for the runs of element-wise maths between matrix products.

On a CPU, TensorFlow's products and convolutions are faster than XLA's, and XLA's fused loops are
faster than TensorFlow's one pass over memory for each op. So a training step uses each for what it
is good at, unless `jit_compile` hands a whole block to XLA.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from lingo.core.base import updates
from lingo.core.base.accumulator import Accumulator

_T = TypeVar("_T")
_P = ParamSpec("_P")

_MIN_FUSED_SIZE = 1 << 14  # Below this, a kernel takes longer to compile than a run will save.

_is_fusing = contextvars.ContextVar("fusing", default=False)


def IsCompiling() -> bool:
    """Whether XLA will compile the ops that are being made."""
    return bool(tf.__internal__.get_enclosing_xla_context())


def Compiled(fn: Callable[[], _T], accumulators: Sequence[Accumulator] = ()) -> _T:
    """`fn()`, as one XLA computation. Eagerly it is just run, as each call would compile anew.

    `fn` may close over anything, and return any nest. The moving averages that it asks for and
    the `accumulators` that it sets take effect as usual.
    """
    if tf.executing_eagerly() or IsCompiling():
        return fn()
    traced: list[Any] = []

    def Run() -> list[tf.Tensor]:
        with updates.CollectUpdates() as asked:
            result = fn()
        totals = [accumulator.GetValue() for accumulator in accumulators]
        traced[:] = [asked, (result, [update.value for update in asked], totals)]
        return [leaf for leaf in tf.nest.flatten(traced[1]) if isinstance(leaf, tf.Tensor)]

    outputs = iter(tf.function(Run, jit_compile=True, autograph=False)())
    result: _T
    result, values, totals = tf.nest.map_structure(
        lambda leaf: next(outputs) if isinstance(leaf, tf.Tensor) else leaf, traced[1]
    )
    for update, value in zip(traced[0], values, strict=True):
        updates.UpdateMovingAverage(update.variable, value, update.decay)
    for accumulator, total in zip(accumulators, totals, strict=True):
        accumulator.SetValue(total)
    return result


@contextlib.contextmanager
def Fusing(enabled: bool = True) -> Iterator[None]:
    """Lets layers use fused kernels with hand-written gradients, which are of first order only."""
    token = _is_fusing.set(enabled)
    try:
        yield
    finally:
        _is_fusing.reset(token)


def ShouldFuse(x: tf.Tensor) -> bool:
    """Whether a fused kernel pays for `x`. Each new shape would compile it again."""
    if not _is_fusing.get() or tf.executing_eagerly() or IsCompiling():
        return False
    return (x.shape.num_elements() or 0) >= _MIN_FUSED_SIZE


def Kernel(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function of tensors to run as one fused loop, compiled once for each shape."""
    return functools.wraps(fn)(tf.function(fn, jit_compile=True, autograph=False))
