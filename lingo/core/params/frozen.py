"""The read-only lists and dicts that frozen params hold."""

from __future__ import annotations

from typing import Any, NoReturn

from lingo.core.params.errors import ParamTypeError
from lingo.core.params.nested_map import NestedMap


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
