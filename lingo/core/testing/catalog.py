"""Finds the public layers, for the tests and the reference that must cover them all."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable

from lingo import core
from lingo.core.base.layer import BaseLayer


def LayerModules() -> list[str]:
    """The public modules of the core that hold layers, such as `lingo.core.rnn_cell`."""
    names = [name for name, home in core._HOMES.items() if home.split(".")[0] == "layers"]
    return [f"lingo.core.{name}" for name in sorted(names, key=lambda n: (n != "layers", n))]


def PublicLayers(modules: Iterable[str]) -> dict[str, type[BaseLayer]]:
    """The layers in the `__all__` of these modules, by full name. A class may have several."""
    found = {}
    for path in modules:
        module = importlib.import_module(path)
        for name in module.__all__:
            if inspect.isclass(member := getattr(module, name)) and issubclass(member, BaseLayer):
                found[f"{path}.{name}"] = member
    return found
