"""The keys and values of earlier steps, as a NestedMap in one of two layouts.

Lingvo's layout has `key` and `value`, `[time, batch, ...]`, and is transposed whole at each step.
The batch-major layout has `head_keys` and `head_values`, `[batch, heads, time, dim]`. Attention
uses those without a transpose, so a step only writes its own entries.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.shapes import InputError
from lingo.core.layers.attention import masks
from lingo.core.params.nested_map import NestedMap


def Empty(shape: Sequence[int | tf.Tensor], dtype: tf.DType) -> NestedMap:
    """A cache whose keys and values have this shape."""
    return NestedMap(key=tf.zeros(shape, dtype), value=tf.zeros(shape, dtype))


def EmptyBatchMajor(shape: Sequence[int | tf.Tensor], dtype: tf.DType) -> NestedMap:
    """A batch-major cache of this shape."""
    return NestedMap(head_keys=tf.zeros(shape, dtype), head_values=tf.zeros(shape, dtype))


def ExtendHeads(
    cache: NestedMap, new: NestedMap, time_step: int | tf.Tensor
) -> tuple[NestedMap, tf.Tensor, tf.Tensor]:
    """Extends a cache in either layout. See `Extend`.

    Returns the new cache, and all its keys and values as `[batch, heads, time, dim]`.
    """
    if isinstance(cache, Mapping) and "head_keys" in cache:
        key = _ExtendBatchMajor("keys", cache.head_keys, new.key, time_step)
        value = _ExtendBatchMajor("values", cache.head_values, new.value, time_step)
        return NestedMap(head_keys=key, head_values=value), key, value
    cache = Extend(cache, new, time_step)
    return cache, tf.transpose(cache.key, [1, 2, 0, 3]), tf.transpose(cache.value, [1, 2, 0, 3])


def Extend(cache: NestedMap, new: NestedMap, time_step: int | tf.Tensor | None) -> NestedMap:
    """Returns the cache with the `new` steps written into it.

    Args:
        cache: `key` and `value`, each `[time, batch, ...]`.
        new: `key` and `value`, each `[batch, steps, ...]`.
        time_step: Where the first new step goes: a scalar, or `[batch]` for rows that are at
            different steps. None appends, so that the cache grows.
    """
    if not isinstance(cache, Mapping) or not {"key", "value"} <= set(cache):
        raise InputError("the cached states must be a NestedMap of key and value: see InitStates.")
    return NestedMap(
        {name: _ExtendTimeMajor(name, cache[name], new[name], time_step) for name in new}
    )


def StepPositions(time_step: int | tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """The `[batch or 1, steps]` positions of `[batch, steps, ...]` that start at `time_step`."""
    time_step = tf.convert_to_tensor(time_step)
    if not time_step.dtype.is_integer:
        raise InputError(f"the time step must be an integer, but is {time_step.dtype.name}.")
    if time_step.shape.rank:
        shapes.CheckShape(time_step, "the time step", [("batch", steps.shape[0])])
    return masks.Positions(shapes.GetShape(steps, 2)[1], time_step)


def _ExtendTimeMajor(
    name: str, old: Any, new: tf.Tensor, time_step: int | tf.Tensor | None
) -> tf.Tensor:
    """Writes `new`, `[batch, steps, ...]`, into the `[time, batch, ...]` cache at `time_step`.

    If `time_step` is None, the steps are appended.
    """
    old = tf.cast(old, new.dtype)
    shapes.CheckShape(old, f"the cached {name}", ["time", ("batch", new.shape[0]), *new.shape[2:]])
    if time_step is None:
        return tf.concat([old, tf.transpose(new, [1, 0, *range(2, new.shape.rank)])], 0)
    batch, steps = shapes.GetShape(new, 2)
    time = tf.broadcast_to(StepPositions(time_step, new), [batch, steps])
    _CheckCapacity(time_step, new.shape[1], old.shape[0])
    row = tf.broadcast_to(tf.range(batch)[:, None], [batch, steps])
    return tf.tensor_scatter_nd_update(old, tf.stack([time, row], -1), new)


def _ExtendBatchMajor(name: str, old: Any, new: tf.Tensor, time_step: int | tf.Tensor) -> tf.Tensor:
    """Writes `[batch, steps, heads, dim]` into a `[batch, heads, time, dim]` cache."""
    old = tf.cast(old, new.dtype)
    batch, steps, heads, dim = shapes.GetShape(new)
    shapes.CheckShape(old, f"the cached {name}", [("batch", new.shape[0]), heads, "time", dim])
    _CheckCapacity(time_step, new.shape[1], old.shape[2])
    at = tf.range(batch)[:, None, None], tf.range(heads), StepPositions(time_step, new)[:, :, None]
    indices = tf.stack([tf.broadcast_to(x, [batch, steps, heads]) for x in at], -1)
    return tf.tensor_scatter_nd_update(old, indices, new)


def _CheckCapacity(time_step: int | tf.Tensor, steps: int | None, capacity: int | None) -> None:
    start = tf.get_static_value(tf.convert_to_tensor(time_step))
    if start is None or capacity is None or steps is None:
        return
    if start.min() < 0 or start.max() + steps > capacity:
        raise InputError(
            f"the cache holds {capacity} steps, so {steps} from step {start} do not fit."
        )
