"""Layers without weights, which pick among their arguments or apply a function to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.base.tshape import Shape
from lingo.core.layers import nests
from lingo.core.params import REQUIRED, Count, ParamsError, Size
from lingo.core.params.nested_map import NestedMap


class FirstNLayer(BaseLayer):
    """Returns its first arguments."""

    class Params(BaseLayer.Params):
        n: Size = 0
        """How many to return."""

    def FProp(self, theta: NestedMap, *args: Any) -> Any:
        """Returns the first `n` arguments."""
        return nests.FromTuple(_Pick(args, range(self.params.n), "n"))

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        return NestedMap(flops=0, out_shapes=_Pick(args, range(p.n), "n"))


class ArgIndexLayer(BaseLayer):
    """Returns some of its arguments, in any order."""

    class Params(BaseLayer.Params):
        idx: list[Count] = []
        """The positions of those to return."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if not params.idx:
            raise ParamsError("idx is empty. Set it to the positions of the arguments to return.")

    def FProp(self, theta: NestedMap, *args: Any) -> Any:
        """Returns the arguments at the positions `idx`."""
        return nests.FromTuple(_Pick(args, self.params.idx, "idx"))

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        return NestedMap(flops=0, out_shapes=_Pick(args, p.idx, "idx"))


class MapLayer(BaseLayer):
    """Applies a function to each of its arguments. A NestedMap is one argument; None stays None."""

    class Params(BaseLayer.Params):
        fn: Callable[..., Any] = REQUIRED
        """Takes one argument, and `kwargs`."""
        fn_meta: Callable[..., Any] | None = None
        """For `FPropMeta`: takes one argument's shape, and returns `(flops, shape)`."""
        kwargs: dict[str, Any] = {}
        """Further arguments of `fn`."""

    def FProp(self, theta: NestedMap, *args: Any) -> Any:
        """Returns the result of `fn` for each argument."""
        p = self.params
        return nests.FromTuple(None if arg is None else p.fn(arg, **p.kwargs) for arg in args)

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        metas = [(0, None) if arg is None else _FnMeta(p)(arg) for arg in args]
        return NestedMap(
            flops=sum(flops for flops, _ in metas), out_shapes=tuple(shape for _, shape in metas)
        )


class FnLayer(BaseLayer):
    """Applies a function to all of its arguments at once."""

    class Params(BaseLayer.Params):
        fn: Callable[..., Any] = REQUIRED
        """Takes the arguments, and returns the layer's outputs."""
        fn_meta: Callable[..., Any] | None = None
        """For `FPropMeta`: takes their shapes, and returns `flops` and `out_shapes`."""

    def FProp(self, theta: NestedMap, *args: Any) -> Any:
        """`fn(*args)`."""
        return self.params.fn(*args)

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        meta = _FnMeta(p)(*args)
        return NestedMap(flops=meta.flops, out_shapes=tuple(meta.out_shapes))


class CreateNestedMapLayer(BaseLayer):
    """Puts its arguments into a NestedMap."""

    class Params(BaseLayer.Params):
        keys: list[str] = REQUIRED
        """The key of each argument. `a.b` is the entry `b` of the entry `a`."""

    def FProp(self, theta: NestedMap, *args: Any) -> NestedMap:
        """Returns a NestedMap that holds each argument under its key."""
        return _ToNestedMap(self.params.keys, args)

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        return NestedMap(flops=0, out_shapes=(_ToNestedMap(p.keys, args),))


class ReshapeLayer(BaseLayer):
    """Gives a tensor another shape."""

    class Params(BaseLayer.Params):
        shape: list[int] = REQUIRED
        """The new shape. One size may be -1, for whatever is left."""

    def FProp(self, theta: NestedMap, inp: tf.Tensor) -> tf.Tensor:
        """`tf.reshape(inp, shape)`."""
        return tf.reshape(inp, self.params.shape)

    @classmethod
    def FPropMeta(cls, p: Params, inp: Shape) -> NestedMap:
        left = inp.size // abs(math.prod(p.shape))
        return NestedMap(flops=0, out_shapes=(Shape(left if n == -1 else n for n in p.shape),))


class ConcatLayer(BaseLayer):
    """Joins its arguments along an axis."""

    class Params(BaseLayer.Params):
        axis: int = REQUIRED
        """The axis along which to join them."""

    def FProp(self, theta: NestedMap, *inps: tf.Tensor) -> tf.Tensor:
        """`tf.concat(inps, axis)`."""
        return tf.concat(inps, self.params.axis)

    @classmethod
    def FPropMeta(cls, p: Params, *inps: Shape) -> NestedMap:
        sizes = list(inps[0])
        sizes[p.axis] = sum(shape[p.axis] for shape in inps)
        return NestedMap(flops=0, out_shapes=(Shape(sizes),))


def _ToNestedMap(keys: Sequence[str], args: tuple[Any, ...]) -> NestedMap:
    if len(args) != len(keys):
        raise InputError(f"keys calls for {len(keys)} arguments, but got {len(args)}.")
    named = NestedMap()
    for key, value in zip(keys, args, strict=True):
        named.Set(key, value)
    return named


def _Pick(args: tuple[Any, ...], positions: Sequence[int], param: str) -> tuple[Any, ...]:
    if len(args) < (needed := max(positions, default=-1) + 1):
        raise InputError(f"{param} calls for at least {needed} arguments, but got {len(args)}.")
    return tuple(args[position] for position in positions)


def _FnMeta(p: MapLayer.Params | FnLayer.Params) -> Callable[..., Any]:
    if p.fn_meta is None:
        raise NotImplementedError(f"{p.name}: set fn_meta to use FPropMeta.")
    return p.fn_meta


class IdentityLayer(BaseLayer):
    """Returns its first input, for a template that is to do nothing."""

    def FProp(self, theta: NestedMap, inputs: Any, *args: Any) -> Any:
        """A tensor or a nest of tensors to the same. Further inputs are ignored."""
        return tf.nest.map_structure(tf.identity, inputs)

    @classmethod
    def FPropMeta(cls, p: BaseLayer.Params, inputs: Any, *args: Any) -> NestedMap:
        return NestedMap(flops=0, out_shapes=(inputs,))
