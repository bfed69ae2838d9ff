"""Shapes whose sizes may be symbols, for working out shapes and cost without running a layer."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, overload

import tensorflow as tf

__all__ = ["Shape"]

Dim = Any
"""An int, or a SymPy expression."""


class Shape:
    """A list of sizes. A string names a symbol, and None makes a new one.

    >>> shape = Shape(["batch", 4]) + [3]
    >>> shape.size, shape.Subs({"batch": 2}), shape.ToTensorShape().as_list()
    (12*batch, Shape([2, 4, 3]), [None, 4, 3])
    """

    def __init__(self, dims: Iterable[Dim | str | None] | tf.TensorShape) -> None:
        self._dims = tuple(map(_ToDim, dims))

    @property
    def rank(self) -> int:
        return len(self._dims)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return math.prod(self._dims)

    def num_elements(self) -> Dim:
        return self.size

    def Subs(self, bindings: Mapping[Any, Dim]) -> Shape:
        """Returns this shape with values for its symbols, which `bindings` may give by name."""
        values = {_ToDim(symbol): value for symbol, value in bindings.items()}
        return Shape(dim if isinstance(dim, int) else dim.subs(values) for dim in self)

    def ToTensorShape(self) -> tf.TensorShape:
        """The TensorFlow shape, with None for each size that is still symbolic."""
        return tf.TensorShape([dim if isinstance(dim, int) else None for dim in self])

    @overload
    def __getitem__(self, index: int) -> Dim: ...
    @overload
    def __getitem__(self, index: slice) -> Shape: ...
    def __getitem__(self, index: int | slice) -> Any:
        return Shape(self._dims[index]) if isinstance(index, slice) else self._dims[index]

    def __iter__(self) -> Iterator[Dim]:
        return iter(self._dims)

    def __len__(self) -> int:
        return len(self._dims)

    def __add__(self, other: Iterable[Dim]) -> Shape:
        return Shape([*self, *other])

    def __radd__(self, other: Iterable[Dim]) -> Shape:
        return Shape([*other, *self])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self._dims == other._dims

    def __hash__(self) -> int:
        return hash(self._dims)

    def __repr__(self) -> str:
        return f"Shape({list(self._dims)})"


def _ToDim(dim: Any) -> Dim:
    """Converts a size to an int or a SymPy expression. A name or None becomes a symbol."""
    if isinstance(dim, numbers.Integral):
        return int(dim)
    import sympy  # Slow to import, and most shapes are plain numbers.

    if dim is None:
        return sympy.Dummy(integer=True, positive=True)
    if isinstance(dim, str):
        return sympy.Symbol(dim, integer=True, positive=True)
    if not isinstance(dim, sympy.Expr):
        raise TypeError(f"A size must be an int, a name or a SymPy expression, not {dim!r}.")
    return dim
