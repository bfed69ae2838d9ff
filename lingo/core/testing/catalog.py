"""Finds the public layers, for the tests and the reference that must cover them all."""

from __future__ import annotations

import importlib
import inspect

from lingo import core
from lingo.core.base.layer import BaseLayer


def PublicLayers(*other_modules: str) -> dict[str, type[BaseLayer]]:
    """The layers in the `__all__` of the core's layer modules and these others, by full name.

    A class may have several names. Those of `lingo.core.layers` come first.
    """
    names = [name for name, home in core._HOMES.items() if home.split(".")[0] == "layers"]
    names.sort(key=lambda name: (name != "layers", name))
    found = {}
    for path in (*(f"lingo.core.{name}" for name in names), *other_modules):
        module = importlib.import_module(path)
        for name in module.__all__:
            if inspect.isclass(member := getattr(module, name)) and issubclass(member, BaseLayer):
                found[f"{path}.{name}"] = member
    return found
