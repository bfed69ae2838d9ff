"""Checks values against type annotations, and describes annotations for error messages."""

from __future__ import annotations

import collections.abc
import dataclasses
import math
import numbers
import os
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

_T = TypeVar("_T")

REQUIRED: Any = None
"""The default of a field that must be set. Any default outside the field's type does the same."""


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds on a number, for `Annotated[float, Range(at_least=0, below=1)]`."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __contains__(self, value: float) -> bool:
        return (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        bounds = zip((">=", ">", "<=", "<"), dataclasses.astuple(self), strict=True)
        return " and ".join(f"{sign} {bound}" for sign, bound in bounds if bound is not None)


Size = Annotated[int, Range(at_least=1)]
Count = Annotated[int, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Probability = Annotated[float, Range(at_least=0, at_most=1)]


@dataclasses.dataclass(frozen=True)
class Codec:
    """Teaches params a leaf type that this package cannot import, such as `tf.DType`."""

    description: str
    decode: Callable[[Any], Any]
    """Makes the value from its text or another spelling; raises TypeError or ValueError."""
    encode: Callable[[Any], str]


CODECS: dict[type, Codec] = {}


class TypeMismatch(Exception):
    """A value or text is not of the annotated type. Callers add which param it was for."""


def Alternatives(hint: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or a tuple of just `hint` if it is not a union."""
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def Container(hint: Any) -> type | None:
    """`list`, `tuple` or `dict` if the hint is one of them or their abstract form."""
    origin = get_origin(hint) or hint
    if origin in (list, collections.abc.Sequence):
        return list
    if origin in (dict, collections.abc.Mapping):
        return dict
    return tuple if origin is tuple else None


def ItemHints(hint: Any, length: int) -> tuple[Any, ...]:
    """The hint of each item in a list or tuple of this length."""
    args = get_args(hint) or (Any, ...)
    if Container(hint) is list or args[-1] is Ellipsis:
        return args[:1] * length
    if len(args) != length:
        raise TypeMismatch
    return args


def IsCallable(hint: Any) -> bool:
    """Whether the hint stands for a function or a class."""
    return (get_origin(hint) or hint) in (collections.abc.Callable, type)


def Check(value: Any, hint: Any) -> Any:
    """Returns `value` in the form that `hint` declares, or raises TypeMismatch.

    Only lossless changes are made: 2.0 to 2, a list to a tuple, a NumPy scalar to a Python one.
    """
    if hint is Any:
        return value
    if isinstance(value, np.generic):
        value = value.item()
    origin, args = get_origin(hint), get_args(hint)
    if len(Alternatives(hint)) > 1:
        # The value's own type goes first, so that `int | float` keeps 2.0 a float.
        for option in sorted(args, key=lambda option: option is not type(value)):
            try:
                return Check(value, option)
            except TypeMismatch:
                continue
        raise TypeMismatch
    if origin is Annotated:
        value = Check(value, args[0])
        fits = all(value in note for note in args[1:] if isinstance(note, Range))
    elif origin is Literal:
        fits = any(type(value) is type(choice) and value == choice for choice in args)
    elif Container(hint):
        return _CheckContainer(value, hint)
    elif hint in (bool, int, float):
        return _CheckNumber(value, hint)
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif hint in CODECS:
        try:
            return CODECS[hint].decode(value)
        except (TypeError, ValueError):
            raise TypeMismatch from None
    elif origin is type:
        fits = isinstance(value, type) and (not _IsClass(args[0]) or issubclass(value, args[0]))
    else:
        fits = not _IsClass(origin or hint) or isinstance(value, origin or hint)
    if not fits:
        raise TypeMismatch
    return value


def CheckFields(fields: Mapping[str, Any], cls: type[_T]) -> _T:
    """Builds the dataclass `cls` from checked `fields`. Raises KeyError or TypeMismatch."""
    return cls(**{name: Check(fields[name], hint) for name, hint in get_type_hints(cls).items()})


def _IsClass(hint: Any) -> bool:
    """Whether `isinstance` can check for it, as it cannot for `Any`, a Protocol or a TypedDict."""
    try:
        isinstance(None, hint)
    except TypeError:
        return False
    return True


def _CheckNumber(value: Any, kind: type) -> Any:
    """Converts a number to `kind`, which is bool, int or float, or raises TypeMismatch."""
    if not isinstance(value, numbers.Real) or value != value:
        raise TypeMismatch
    if kind is bool:
        fits = isinstance(value, int) and value in (0, 1)
    elif isinstance(value, bool):
        fits = False
    else:
        fits = kind is float or (abs(value) != math.inf and value == math.floor(value))
    if not fits:
        raise TypeMismatch
    try:
        return kind(value)
    except OverflowError:
        raise TypeMismatch from None


def _CheckContainer(value: Any, hint: Any) -> Any:
    """Checks each item. If none changes, returns `value` itself, so later appends take effect."""
    kind = Container(hint)
    checked: Any
    if kind is dict:
        if not isinstance(value, collections.abc.Mapping):
            raise TypeMismatch
        key_hint, value_hint = get_args(hint) or (Any, Any)
        checked = {Check(k, key_hint): Check(v, value_hint) for k, v in value.items()}
        same = all(a is b for a, b in zip(checked.values(), value.values(), strict=True))
    else:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if not isinstance(value, (list, tuple, range)):
            raise TypeMismatch
        items = list(map(Check, value, ItemHints(hint, len(value))))
        checked = tuple(items) if kind is tuple else items
        same = all(a is b for a, b in zip(checked, value, strict=True))
    return value if same and isinstance(value, type(checked)) else checked


_WORDS = {
    Any: "anything",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    type(None): "None",
}


def Describe(hint: Any) -> str:
    """The hint in words, for an error message.

    >>> Describe(tuple[Size, Size] | None)
    'a list of 2 (each a whole number >= 1) or None'
    """
    origin, args = get_origin(hint), get_args(hint)
    if len(Alternatives(hint)) > 1:
        return " or ".join(map(Describe, args))
    if origin is Annotated:
        return " ".join([Describe(args[0]), *(str(n) for n in args[1:] if isinstance(n, Range))])
    if origin is Literal:
        return "one of " + ", ".join(map(repr, args))
    if Container(hint) is dict:
        return f"a dict of {Describe(args[0])} to {Describe(args[1])}" if args else "a dict"
    if Container(hint):
        items = [Describe(arg) for arg in args if arg is not Ellipsis]
        if len(set(items)) > 1:
            return f"({', '.join(items)})"
        length = f" of {len(items)}" if origin is tuple and Ellipsis not in args else ""
        return f"a list{length} (each {items[0]})" if items else "a list"
    if IsCallable(hint):
        return "a class" if (origin or hint) is type else "a function"
    if hint in CODECS:
        return CODECS[hint].description
    return _WORDS.get(hint) or f"a {getattr(hint, '__qualname__', hint)}"
