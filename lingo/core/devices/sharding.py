"""Annotations that say how a tensor is split over a mesh of devices. Off a mesh they do nothing.

A split has an entry for each axis of a tensor: the mesh axis that it is cut along, or -1 if every
device has the whole of it. On a 2x4 mesh, `[0, -1, 1]` leaves a device half of the first axis and a
quarter of the third.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Sequence
from typing import Annotated

import tensorflow as tf
from tensorflow.experimental import dtensor

from lingo.core import contexts
from lingo.core.params import ParamsError, Range

SplitDims = list[Annotated[int, Range(at_least=-1)]] | None
"""The type of a split param. None leaves a weight whole, and an activation as it comes."""

_mesh: contextvars.ContextVar[dtensor.Mesh | None] = contextvars.ContextVar("mesh", default=None)


def On(mesh: dtensor.Mesh) -> contextlib.AbstractContextManager[object]:
    """Makes the annotations within take effect on `mesh`."""
    return contexts.Setting(_mesh, mesh)


def IsOnMesh() -> bool:
    return _mesh.get() is not None


def Split(x: tf.Tensor, split: Sequence[int] | None) -> tf.Tensor:
    """`x`, laid out over the mesh as `split` says. An axis that does not divide stays whole."""
    mesh = _mesh.get()
    if mesh is None or split is None:
        return x
    return dtensor.relayout(x, Layout(mesh, x.shape, split, "a tensor", is_strict=False))


def Layout(
    mesh: dtensor.Mesh,
    shape: Sequence[int],
    split: Sequence[int] | None,
    name: str,
    *,
    is_strict: bool = True,
) -> dtensor.Layout:
    """DTensor's form of `split`, for a tensor of this shape. `name` is what an error calls it."""
    split = [-1] * len(shape) if split is None else split
    sizes, used = mesh.shape(), [axis for axis in split if axis >= 0]
    what = f"{name}, of shape {list(shape)}, cannot be split {list(split)} over the mesh {sizes}"
    if len(split) != len(shape) or len(set(used)) < len(used):
        raise ParamsError(f"{what}: give each of its axes a mesh axis of its own, or -1.")
    if max(used, default=0) >= len(sizes):
        raise ParamsError(f"{what}, which has no axis {max(used)}. Add a 1 to device_mesh_shape.")
    specs = []
    for size, axis in zip(shape, split, strict=True):
        pieces = sizes[axis] if axis >= 0 else 1
        if size % pieces and is_strict:
            raise ParamsError(
                f"{what}: {size} is no multiple of {pieces}. Change that size, the split or "
                "device_mesh_shape."
            )
        is_cut = pieces > 1 and not size % pieces
        specs.append(mesh.dim_names[axis] if is_cut else dtensor.UNSHARDED)
    return dtensor.Layout(specs, mesh)
