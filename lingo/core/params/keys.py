"""Dotted keys such as `task.sub[0].name`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lingo.core.params.errors import ParamNameError

_PART = r"[A-Za-z_]\w*|\[[^][\n]+\]"
KEY = r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*|\[[^][\n]+\])*"


def Split(key: str) -> list[str]:
    """The parts of a key. An index keeps its brackets.

    >>> Split("task.sub[0].name")
    ['task', 'sub', '[0]', 'name']
    """
    if not re.fullmatch(KEY, key):
        raise ParamNameError(f"{key!r} is not a param's name, such as task.train.learning_rate.")
    return re.findall(_PART, key)


def Join(prefix: str, part: str) -> str:
    return f"{prefix}.{part}" if prefix and not part.startswith("[") else prefix + part


def Items(container: Any) -> Iterator[tuple[str, Any]]:
    """The items of a list, tuple or dict, each under its `[index]`.

    A list of `(name, Params)` pairs goes by the names, as long as they can serve as keys.
    """
    if isinstance(container, Mapping):
        return ((f"[{key}]", item) for key, item in container.items())
    if IsNamedList(container):
        return ((f"[{name}]", item) for name, item in container)
    return ((f"[{index}]", item) for index, item in enumerate(container))


def IsNamedList(container: Any) -> bool:
    names = {
        item[0]
        for item in container
        if isinstance(item, tuple)
        and len(item) == 2
        and isinstance(item[0], str)
        and hasattr(item[1], "IterParams")
        and re.fullmatch(r"[^][\n]*[^][\n\d][^][\n]*", item[0])
    }
    return 0 < len(names) == len(container)
