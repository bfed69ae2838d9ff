"""Names for experiments: `image.mnist.LeNet5` to its params.

lingo's own models are found by reading their source, so listing them imports nothing, and a task
is imported only when one of its models is asked for.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, overload

from lingo import datasets
from lingo.core.params import symbols
from lingo.errors import DatasetError, Suggest, UserError

__all__ = [
    "GetAllRegisteredClasses",
    "GetClass",
    "GetParams",
    "ListModels",
    "RegisterMultiTaskModel",
    "RegisterSingleTaskModel",
    "UnknownModelError",
]

_C = TypeVar("_C", bound=type)
_registered: dict[str, type] = {}


class UnknownModelError(UserError, LookupError):
    """No model has that name."""


@dataclasses.dataclass(frozen=True)
class _Registrar:
    """A class decorator, used bare or as `@Register...(name="my.Name")`."""

    base_name: str

    @overload
    def __call__(self, cls: _C) -> _C: ...
    @overload
    def __call__(self, *, name: str) -> Callable[[_C], _C]: ...
    def __call__(self, cls: Any = None, *, name: str | None = None) -> Any:
        if cls is None:
            return functools.partial(self, name=name)
        if self.base_name not in (base.__name__ for base in inspect.getmro(cls)):
            raise UserError(f"{cls.__name__} must derive from base_model_params.{self.base_name}.")
        name = name or _NameFor(cls.__module__, cls.__name__)
        known = _registered.get(name, cls)
        # The same class again is a notebook's cell run twice, or a module reloaded.
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise UserError(f"{name} is registered already, by {known.__module__}.")
        if name in _Catalog() and _Catalog()[name][0] != cls.__module__:
            raise UserError(f"{name} is the name of one of lingo's models. Choose another.")
        _registered[name] = cls
        symbols.TrustModule(cls.__module__)
        return cls


RegisterSingleTaskModel = _Registrar("SingleTaskModelParams")
"""Registers class `C` of `my.py` as `my.C`."""
RegisterMultiTaskModel = _Registrar("MultiTaskModelParams")
"""The same for a model of several tasks."""


def GetClass(name: str) -> Any:
    """The class registered as `name`."""
    for cls in _registered.values():  # As in Lingvo, a test's own models are also `test.<class>`.
        is_test = cls.__module__ == "__main__" or cls.__module__.endswith("_test")
        if is_test and name == f"test.{cls.__name__}":
            return cls
    if name not in _registered and name in _Catalog():
        importlib.import_module(_Catalog()[name][0])
    if name not in _registered:
        raise UnknownModelError(
            f"There is no model {name}.{Suggest(name, ListModels())} --mode=list shows them all, "
            "and --model_imports=FILE.py adds your own."
        )
    return _registered[name]


def GetParams(name: str, dataset: str) -> Any:
    """The params of the model `name`, with those of `dataset`, such as `Train`, as its input."""
    experiment = GetClass(name)()
    params = experiment.Model().Copy()  # A class may hand out the same params each time.
    try:
        params.input = copy.copy(experiment.GetDatasetParams(dataset))
    except DatasetError:
        known = ", ".join(datasets.GetDatasets(experiment)) or "none"
        raise DatasetError(f"{name} has no data set {dataset}. It has {known}.") from None
    return params.Set(model=name)


def ListModels() -> dict[str, str]:
    """Every model's name, with the first line of its docstring. It imports none of them."""
    docs = {name: doc for name, (_, doc) in _Catalog().items()}
    docs |= {name: cls.__doc__ or "" for name, cls in _registered.items()}
    return {name: docs[name].strip().partition("\n")[0] for name in sorted(docs)}


def GetAllRegisteredClasses() -> dict[str, Any]:
    """Every model's class by name. It imports them all."""
    return {name: GetClass(name) for name in ListModels()}


def _NameFor(module: str, class_name: str) -> str:
    parts = module.removeprefix("lingo.tasks.").split(".")
    return ".".join([*([part for part in parts if part != "params"] or parts), class_name])


@functools.cache
def _Catalog() -> dict[str, tuple[str, str]]:
    """The module and docstring of each of lingo's own models."""
    package = Path(__file__).parent
    catalog = {}
    for path in sorted(package.glob("tasks/*/params/*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        for name, doc in _Registrations(ast.parse(path.read_bytes()), module):
            catalog[name] = (module, doc)
    return catalog


def _Registrations(source: ast.Module, module: str) -> Iterator[tuple[str, str]]:
    for cls in (node for node in source.body if isinstance(node, ast.ClassDef)):
        for decorator in cls.decorator_list:
            if "model_registry.Register" in ast.unparse(decorator):
                names = [ast.literal_eval(k.value) for k in getattr(decorator, "keywords", ())]
                yield (names or [_NameFor(module, cls.name)])[0], ast.get_docstring(cls) or ""
