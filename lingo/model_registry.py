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
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from lingo import datasets
from lingo.core import left_out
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
left_out.ExplainIn(__name__)

_C = TypeVar("_C", bound=type)
_registered: dict[str, type] = {}
_with_onednn = {
    *("image.mnist.LeNet5", "image.mnist.Gan", "test.MnistV2", "bench.LeNet5", "bench.Transformer"),
    *("mt.own.Transformer", "mt.multi30k.Transformer", "asr.pretrained.Whisper"),
    *("car.kitti.Pillars", "car.kitti.PillarsTiny", "image.pretrained.Classifier", "lm.gpt2.Small"),
    *("volume.own.UNet", "volume.hippocampus.UNet", "volume.hippocampus.DeepMedic"),
}
"""The models that use oneDNN. lingo's own are listed here, as importing them loads TensorFlow."""


class UnknownModelError(UserError, LookupError):
    """No model has that name."""


@dataclasses.dataclass(frozen=True)
class _Registrar:
    """A class decorator, used bare or with options.

    `name` replaces the name that the class would get. `onednn=True` has the trainer switch on
    oneDNN's CPU kernels, which are faster for most 2D convolutions.
    """

    base_name: str

    @overload
    def __call__(self, cls: _C) -> _C: ...
    @overload
    def __call__(self, *, name: str = "", onednn: bool = False) -> Callable[[_C], _C]: ...
    def __call__(self, cls: Any = None, *, name: str = "", onednn: bool = False) -> Any:
        if cls is None:
            return functools.partial(self, name=name, onednn=onednn)
        if self.base_name not in (base.__name__ for base in inspect.getmro(cls)):
            raise UserError(f"{cls.__name__} must derive from base_model_params.{self.base_name}.")
        name = name or _NameFor(cls.__module__, cls.__name__)
        known = _registered.get(name, cls)
        # The same class may come again, from a notebook's cell or a reloaded module.
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise UserError(f"{name} is registered already, by {known.__module__}.")
        if name in _Catalog() and _Catalog()[name].module != cls.__module__:
            raise UserError(f"{name} is the name of one of lingo's models. Choose another.")
        _registered[name] = cls
        if onednn:
            _with_onednn.add(name)
        symbols.TrustModule(cls.__module__)
        return cls


RegisterSingleTaskModel = _Registrar("SingleTaskModelParams")
"""Registers class `C` of `my.py` as `my.C`."""
RegisterMultiTaskModel = _Registrar("MultiTaskModelParams")
"""Registers a model of several tasks, as `RegisterSingleTaskModel` does a model of one."""


def GetClass(name: str) -> Any:
    """The class registered as `name`."""
    for cls in _registered.values():  # As in Lingvo, a test's own models are also `test.<class>`.
        is_test = cls.__module__ == "__main__" or cls.__module__.endswith("_test")
        if is_test and name == f"test.{cls.__name__}":
            return cls
    if name not in _registered and name in _Catalog():
        importlib.import_module(_Catalog()[name].module)
    CheckIsKnown(name)
    return _registered[name]


def CheckIsKnown(name: str) -> None:
    """Raises UnknownModelError if no model has this name. It imports nothing."""
    if name not in _registered and name not in _Catalog():
        raise UnknownModelError(
            f"There is no model {name}.{Suggest(name, ListModels())} --mode=list shows them all, "
            "and --model_imports=FILE.py adds your own."
        )


def NameOf(cls: type) -> str | None:
    """The name that a class is registered under, if it is."""
    return next((name for name, known in _registered.items() if known is cls), None)


def GetParams(name: str, dataset: str) -> Any:
    """The params of the model `name`, with those of `dataset`, such as `Train`, as its input.

    Once `input.data_dir` is set, their `Instantiate` fills in what follows from the data.
    """
    experiment = GetClass(name)()
    params = ParamsOf(experiment, dataset, name)
    params._build = functools.partial(experiment._Build, dataset, params.Copy())
    return params


def ParamsOf(experiment: Any, dataset: str, name: str) -> Any:
    """Like `GetParams`, for an instance of a `ModelParams` class that need not be registered."""
    try:
        params = experiment.Model().Copy()  # A class may hand out the same params each time.
    except NotImplementedError as error:
        raise UserError(f"{name} has no model: {error}") from error
    try:
        params.input = copy.copy(experiment.GetDatasetParams(dataset))
    except DatasetError:
        known = datasets.GetDatasets(experiment)
        cure = f"It has {', '.join(known) or 'none'}."
        if dataset in known:
            cure = f"{dataset}() must return an input's params."
        raise DatasetError(f"{name} has no data set {dataset}. {cure}") from None
    params._origins["input"] = f"{type(experiment).__name__}.{dataset}()"
    return params.Set(model=name)


def ListModels() -> dict[str, str]:
    """Every model's name, with the first line of its docstring. It imports none of them."""
    docs = {name: entry.doc for name, entry in _Catalog().items()}
    docs |= {name: cls.__doc__ or "" for name, cls in _registered.items()}
    return {name: docs[name].strip().partition("\n")[0] for name in sorted(docs)}


def GetAllRegisteredClasses() -> dict[str, Any]:
    """Every model's class by name. It imports them all."""
    return {name: GetClass(name) for name in ListModels()}


def _NameFor(module: str, class_name: str) -> str:
    parts = module.removeprefix("lingo.tasks.").split(".")
    return ".".join([*([part for part in parts if part != "params"] or parts), class_name])


def WantsOneDnn(name: str) -> bool:
    """Whether a model, of lingo's or among those registered so far, asks for oneDNN's kernels."""
    return name in _with_onednn


class _Registration(NamedTuple):
    """The module and the docstring of one of lingo's models, as read from its source."""

    module: str
    doc: str


@functools.cache
def _Catalog() -> dict[str, _Registration]:
    """Returns lingo's own models by name, found by parsing their source."""
    package = Path(__file__).parent
    catalog: dict[str, _Registration] = {}
    for path in sorted(package.glob("tasks/*/params/*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        catalog |= _Registrations(path, ".".join(parts).removesuffix(".__init__"))
    return catalog


def _Registrations(path: Path, module: str) -> dict[str, _Registration]:
    """Finds the models that a file registers, by name, from its source without importing it."""
    found = {}
    for cls in ast.parse(path.read_bytes()).body:
        if not isinstance(cls, ast.ClassDef):
            continue
        for decorator in cls.decorator_list:
            if re.search(r"Register(Single|Multi)TaskModel", ast.unparse(decorator)):
                given = {k.arg: k.value for k in getattr(decorator, "keywords", ())}
                own_name = ast.literal_eval(given["name"]) if "name" in given else ""
                name = own_name or _NameFor(module, cls.name)
                found[name] = _Registration(module, ast.get_docstring(cls) or "")
    return found
