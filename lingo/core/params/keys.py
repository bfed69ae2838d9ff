"""Dotted keys such as `task.sub[0].name`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lingo.core.params import values
from lingo.core.params.errors import ParamNameError

_NAME = r"[A-Za-z_]\w*+"
_INDEX = rf"\[(?:{values.QUOTED}|[^][\n]++)\]"
KEY = rf"{_NAME}(?:\.{_NAME}|{_INDEX})*+"

_MAX_LENGTH = 2000
_MAX_PARTS = 128  # Trees are walked by recursion.


def Split(key: str) -> list[str]:
    """The parts of a key. An index keeps its brackets.

    >>> Split("task.sub[0].name")
    ['task', 'sub', '[0]', 'name']
    """
    is_key = len(key) <= _MAX_LENGTH and re.fullmatch(KEY, key)
    parts = re.findall(f"{_NAME}|{_INDEX}", key) if is_key else []
    if not 0 < len(parts) <= _MAX_PARTS:
        raise ParamNameError(f"{key[:80]!r} is not a param's name, such as train.learning_rate.")
    return parts


def Join(prefix: str, part: str) -> str:
    return f"{prefix}.{part}" if prefix and not part.startswith("[") else prefix + part


def Items(container: Any) -> Iterator[tuple[str, Any]]:
    """Returns each item with its part of a key: `[0]` in a list or tuple, `['key']` in a dict.

    A list of `(name, Params)` pairs is keyed by `[name]`, if the names can serve as keys.
    """
    if isinstance(container, Mapping):
        return ((f"[{values.Format(key)}]", item) for key, item in container.items())
    if _IsNamedList(container):
        return ((f"[{name}]", item) for name, item in container)
    return ((f"[{index}]", item) for index, item in enumerate(container))


def Spelling(part: str, container: Any) -> str:
    """Returns `part` in the spelling of `Items`, with any quotes that a dict's key was missing."""
    return f"[{values.Format(DictKey(part))}]" if isinstance(container, Mapping) else part


def DictKey(part: str) -> Any:
    return values.ParseKey(part[1:-1])


def _IsNamedList(container: Any) -> bool:
    """Whether `container` holds only `(name, Params)` pairs, with distinct names fit for keys."""
    names = {
        item[0]
        for item in container
        if isinstance(item, tuple)
        and len(item) == 2
        and isinstance(item[0], str)
        and hasattr(item[1], "IterParams")
        and re.fullmatch(r"[\w./-]+", item[0])
        and not item[0].isdecimal()
    }
    return len(names) > 0 and len(names) == len(container)
