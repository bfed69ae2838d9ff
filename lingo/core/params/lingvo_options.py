"""The options that a Lingvo class has and lingo's namesake has no param for."""

from __future__ import annotations

import ast
import configparser
import functools
from pathlib import Path
from typing import Any, NamedTuple

_FOLDER = Path(__file__).parents[1] / "lingvo"


class Option(NamedTuple):
    default: Any
    is_ignored: bool
    """It cannot change a result, so it takes any value. If not, it takes only its default."""


Options = dict[str, Option]
"""By name. One in a group has a dotted name, such as `qdomain.default`."""


@functools.cache
def Listed() -> dict[str, Options]:
    """The options of each class, by its path below `lingo`, without those that it inherits."""
    listed: dict[str, Options] = {}
    for file, is_ignored in (("refused_options.ini", False), ("ignored_options.ini", True)):
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string((_FOLDER / file).read_text("utf-8"))
        for path in parser.sections():
            for name, text in parser[path].items():
                listed.setdefault(path, {})[name] = Option(ast.literal_eval(text), is_ignored)
    return listed


@functools.cache
def Of(params_class: Any) -> Options:
    """All the options of a Params class, but for those that it has a param for."""
    options: Options = {}
    for base in reversed(params_class.__mro__):
        path = f"{base.__module__}.{base.__qualname__}".removesuffix(".Params")
        if path.startswith("lingo."):
            options |= Listed().get(path.removeprefix("lingo."), {})
    groups = {name.partition(".")[0] for name in options if "." in name}
    return {
        name: option
        for name, option in options.items()
        if name.partition(".")[0] not in params_class._class_fields and name not in groups
    }
