"""Finds the public layers, for the tests and the reference that must cover them all."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from lingo.core import flat_names
from lingo.core.base.layer import BaseLayer


def PublicMembers(*other_modules: str) -> dict[str, Any]:
    """Maps full names to the members of `__all__` in the core's layer modules and these others.

    A member may have several names. Those of `lingo.core.layers` come first, and those that the
    convolutions' builder repeats come last.
    """
    names = [name for name, home in flat_names.HOMES.items() if home.split(".")[0] == "layers"]
    names += flat_names.EXTENDED
    names.sort(key=lambda name: (name != "layers", name == "conv_layers_builder", name))
    paths = [*(f"lingo.core.{name}" for name in names), *other_modules]
    modules = {path: importlib.import_module(path) for path in paths}
    return {f"{path}.{name}": getattr(m, name) for path, m in modules.items() for name in m.__all__}


def PublicLayers(*other_modules: str) -> dict[str, type[BaseLayer]]:
    """The layers among the `PublicMembers`."""
    members = PublicMembers(*other_modules).items()
    return {name: x for name, x in members if inspect.isclass(x) and issubclass(x, BaseLayer)}
