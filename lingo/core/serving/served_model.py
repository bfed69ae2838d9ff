"""ServedModel: what predictions come from, and what each export is made from and compared with."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from lingo.core.base import calls, compilation
from lingo.core.base.building import JoinNames
from lingo.core.base.layer import BaseLayer
from lingo.core.model.models import BaseModel
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.model.task import BaseTask
from lingo.core.params import Params, ParamsError
from lingo.core.params.trees import ParamsIn

Builder: TypeAlias = Callable[[Any], BaseModel]
"""Makes a model from its params."""


def Instantiate(params: Any) -> BaseModel:
    model: BaseModel = params.Instantiate()
    return model


class ServedModel(abc.ABC):
    """A model built for serving, with its tasks' functions by name.

    Args:
        params: The model's params.
        task_name: The one task to serve. Otherwise all are, and each prefixes its functions.
        build: Makes the model from its params.
        to_predict: Whether it is only to run in this process, and not to be exported.
    """

    def __init__(
        self, params: BaseModel.Params, task_name: str | None, build: Builder, to_predict: bool
    ) -> None:
        self._to_predict = to_predict
        params = params.Copy().Set(is_inference=True)
        params.cluster.do_eval = True
        _MakePortable(params)
        self._cluster = params.cluster.Instantiate()
        self._layer_of_scope: dict[str, str] = {}
        with self._cluster:
            self.model = build(params)
        keys = [task_name] if task_name else self.model.task_names
        self.tasks = {"" if task_name else key: self.model.GetTask(key) for key in keys}
        """Maps the prefix of each task's function names to the task."""
        self.functions: dict[str, ServingFunction] = {}

    @abc.abstractmethod
    def Load(self, prefix: Path, tensors: Mapping[str, np.ndarray]) -> None:
        """Loads the weights of a checkpoint."""

    @abc.abstractmethod
    def Run(self, name: str, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the function `name`, and returns all its fetches as NumPy values."""

    @abc.abstractmethod
    def Weights(self) -> dict[str, Any]:
        """Returns the weights that the functions read, by their names in a checkpoint."""

    @abc.abstractmethod
    def InferenceGraph(self) -> Any:
        """Returns the exported functions as Lingvo's `InferenceGraph` message."""

    @abc.abstractmethod
    def WriteSavedModel(self, folder: Path) -> None:
        """Writes a SavedModel with a signature for each function. The first is the default."""

    @property
    def exported(self) -> list[str]:
        return [name for name, function in self.functions.items() if function.exported]

    def LayerNamedIn(self, message: str) -> str:
        """Returns the path of the innermost layer whose op `message` names, or else the tasks'."""
        scopes = [scope for scope in self._layer_of_scope if f"{scope}/" in message]
        if scopes:
            return self._layer_of_scope[max(scopes, key=len)]
        return " or ".join(task.path for task in self.tasks.values())

    def _AddFunctions(self, of_task: Callable[[BaseTask], Mapping[str, ServingFunction]]) -> None:
        for prefix, task in self.tasks.items():
            with self._Tracing(prefix):
                own = of_task(task)
            self.functions |= {JoinNames(prefix, name): x for name, x in own.items()}

    def RequireFunctions(self) -> None:
        if not self.functions:
            names = " and ".join(type(task).__name__ for task in self.tasks.values())
            raise ParamsError(
                f"There is nothing to serve: ServingFunctions() is not implemented by {names}. "
                "docs/guides/serving.md shows how."
            )

    @contextlib.contextmanager
    def _Tracing(self, scope: str) -> Iterator[None]:
        """Traces in evaluation mode, and records which layer each name scope belongs to."""

        def Note(call: calls.Call, run: Callable[[], Any]) -> Any:
            self._layer_of_scope[tf.get_current_name_scope()] = call.layer.path
            return run()

        with (
            self._cluster,
            compilation.Exporting(not self._to_predict),
            tf.name_scope(JoinNames("inference", scope)),
            calls.Observe(Note),
        ):
            yield


def _MakePortable(params: Params) -> None:
    """Turns off XLA and half precision throughout `params`, since they only speed up training.

    XLA would compile anew for each batch size, and neither it nor half precision is there on every
    device. The weights themselves are float32 already.
    """
    if isinstance(params, BaseLayer.Params):
        params.jit_compile = None
        if params.fprop_dtype in (tf.bfloat16, tf.float16):
            params.fprop_dtype = None
    for _, value in params.IterParams():
        for inner in ParamsIn(value):
            _MakePortable(inner)
