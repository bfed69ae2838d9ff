"""Walks, copies, compares and freezes values that are Params or contain them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from lingo.core.params import keys, values
from lingo.core.params.errors import ParamTypeError
from lingo.core.params.fields import ParamsMeta
from lingo.core.params.nested_map import NestedMap


def IsParams(value: Any) -> bool:
    return isinstance(type(value), ParamsMeta)


def IsInstantiable(cls: Any) -> bool:
    """Whether `cls` is a subclass of InstantiableParams."""
    return isinstance(cls, ParamsMeta) and hasattr(cls, "Instantiate")


def HoldsParams(value: Any) -> bool:
    """Whether `value` is a Params, or a container with one somewhere inside."""
    return any(ParamsIn(value))


def ParamsIn(value: Any) -> Iterator[Any]:
    """Yields `value` if it is a Params, and otherwise the outermost Params within it."""
    if IsParams(value):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for _, item in keys.Items(value):
            yield from ParamsIn(item)


def AllParams(value: Any) -> Iterator[Any]:
    """Every Params in `value` at any depth, including `value` itself if it is one."""
    for params in ParamsIn(value):
        yield params
        for field in params._values.values():
            yield from AllParams(field)


def Visit(
    key: str,
    value: Any,
    visit: Callable[[str, Any], None],
    enter: Callable[[str, Any], bool] | None,
    leave: Callable[[str, Any], None] | None,
) -> None:
    """Implements `Params.Visit` for `value`, which lies at `key`."""
    parts = _Parts(value)
    if parts is None or (enter and not enter(key, value)):
        visit(key, value)
        return
    for part, item in parts:
        Visit(keys.Join(key, part), item, visit, enter, leave)
    if leave:
        leave(key, value)


def _Parts(value: Any) -> list[tuple[str, Any]] | None:
    """Returns the `(key, item)` pairs within Params or a container, or None for a leaf."""
    if IsParams(value):
        return list(value.IterParams())
    if isinstance(value, Mapping):
        return [(f"['{name}']", item) for name, item in value.items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f"[{f.name}]", getattr(value, f.name)) for f in dataclasses.fields(value)]
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return [(f"[{name}]", item) for name, item in value._asdict().items()]
    return list(keys.Items(value)) if isinstance(value, (list, tuple, range)) else None


def Changes(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields the keys and values to set so that `old`, which lies at `key`, becomes `new`.

    Params of the same class are compared field by field. A change of class is one change.
    """
    if IsParams(old) and IsParams(new) and _Class(old) == _Class(new):
        for name, value in new.IterParams():
            yield from Changes(old._values[name], value, keys.Join(key, name))
    elif HoldsParams(old) or HoldsParams(new):
        if old != new:
            yield key, new
    elif values.Format(old) != values.Format(new):
        yield key, new


def _Class(params: Any) -> tuple[Any, list[str]]:
    return params._values.get("cls"), params.GetKeys()


def Copy(value: Any) -> Any:
    """A deep copy of Params and containers, which shares their leaves."""
    return value.Copy() if IsParams(value) else MapItems(Copy, value)


def MapItems(fn: Callable[[Any], Any], value: Any) -> Any:
    """A new, changeable container with `fn` of each item. A leaf is returned as it is."""
    if isinstance(value, list):
        return list(map(fn, value))
    if isinstance(value, dict):
        copy = value.copy()  # Keeps a NestedMap one, and makes a frozen dict an ordinary one.
        copy.update({key: fn(item) for key, item in value.items()})
        return copy
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(fn, value))
    return tuple(map(fn, value)) if type(value) is tuple else value


def ReadOnly(container: Any) -> Any:
    """A read-only copy of a list, dict or NestedMap. Anything else is returned as it is."""
    frozen = _FROZEN.get(type(container))
    return frozen(container) if frozen else container


def _RefuseChange(*args: Any, **kwargs: Any) -> NoReturn:
    raise ParamTypeError("This value belongs to frozen (immutable) params. Change a Copy().")


class _FrozenList(list[Any]):
    append = extend = insert = pop = remove = clear = sort = reverse = _RefuseChange
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _RefuseChange

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # Copies are ordinary lists.


class _FrozenDict(dict[Any, Any]):
    update = setdefault = pop = popitem = clear = _RefuseChange
    __setitem__ = __delitem__ = __ior__ = _RefuseChange

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.copy()), (dict(self),)


class _FrozenNestedMap(_FrozenDict, NestedMap):
    pass


_FROZEN: dict[type, type] = {list: _FrozenList, dict: _FrozenDict, NestedMap: _FrozenNestedMap}
