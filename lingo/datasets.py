"""Finds the data sets of a registered model."""

from __future__ import annotations

import inspect
from typing import Any

from lingo.core import left_out
from lingo.errors import GetAllDatasetParamsNotImplementedError

__all__ = ["GetAllDatasetParamsNotImplementedError", "GetDatasets"]
left_out.ExplainIn(__name__)

_NOT_DATASETS = {"GetAllDatasetParams", "GetDatasetParams", "Model", "Task"}


def GetDatasets(model_params: Any) -> list[str]:
    """The names of the data sets of a `SingleTaskModelParams` class or instance, sorted.

    They are the keys of `GetAllDatasetParams()`, or else the public methods that need no arguments.
    """
    instance = model_params() if isinstance(model_params, type) else model_params
    try:
        return sorted(instance.GetAllDatasetParams())
    except GetAllDatasetParamsNotImplementedError:
        pass
    return [
        name
        for name, _ in inspect.getmembers(type(instance), inspect.isroutine)
        if not name.startswith("_")
        and name not in _NOT_DATASETS
        and _NeedsNoArguments(getattr(instance, name))
    ]


def _NeedsNoArguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True
