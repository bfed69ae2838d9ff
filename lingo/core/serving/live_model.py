"""A model that serves its tasks' `ServingFunctions()`, each traced when it is first called."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.model.models import BaseModel
from lingo.core.model.predict_handler import PredictHandler
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.model.task import BaseTask
from lingo.core.params.trees import AllParams
from lingo.core.runtime import checkpointer
from lingo.core.serving.graph_model import GraphModel
from lingo.core.serving.served_model import Builder, Instantiate, ServedModel
from lingo.errors import Suggest, UserError


def Serve(
    params: BaseModel.Params,
    task_name: str | None = None,
    seed: int | None = None,
    build: Builder = Instantiate,
    to_predict: bool = False,
) -> ServedModel:
    """Builds a `LiveModel`, or a `GraphModel` if a task is written with Lingvo's `Inference()`."""
    tasks = [p.cls for p in AllParams(params) if isinstance(p, BaseTask.Params)]
    if all(task.Inference is BaseTask.Inference for task in tasks):
        live = LiveModel(params, task_name, seed, build, to_predict)
        if not (to_predict and any(map(_HasHandlerWithSubgraphs, live.tasks.values()))):
            live.RequireFunctions()
            return live
    return GraphModel(params, task_name, seed, build, to_predict)


def _HasHandlerWithSubgraphs(task: BaseTask) -> bool:
    handler = task.CreatePredictHandler()
    return handler is not None and type(handler).Inference is not PredictHandler.Inference


def _FunctionsOf(task: BaseTask) -> dict[str, ServingFunction]:
    """Returns the task's serving functions, with their examples taken from `InferenceExample`."""
    return {
        name: dataclasses.replace(function, example=functools.partial(task.InferenceExample, name))
        for name, function in task.ServingFunctions().items()
    }


class LiveModel(ServedModel):
    """A served model with eager variables. `seed` is the seed of its inference graph."""

    def __init__(
        self,
        params: BaseModel.Params,
        task_name: str | None = None,
        seed: int | None = None,
        build: Builder = Instantiate,
        to_predict: bool = False,
    ) -> None:
        super().__init__(params, task_name, build, to_predict)
        self._graph_arguments = params, task_name, seed, build
        self._traced: dict[str, Any] = {}
        self._AddFunctions(_FunctionsOf)

    def Load(self, prefix: Path, tensors: Mapping[str, np.ndarray]) -> None:
        checkpointer.CheckCompatible(self.model, prefix, tensors)
        step = {"global_step": self.model.global_step} if "global_step" in tensors else {}
        checkpointer.Assign(self.model.NetworkVariables() | step, prefix, tensors)

    def Run(self, name: str, feeds: Mapping[str, Any]) -> dict[str, Any]:
        traced, function = self._Traced(name), self.functions[name]
        values = {**function.defaults, **feeds}
        if values.keys() != function.specs.keys():
            raise TypeError(f"{name} takes the feeds {list(function.specs)}, not {list(feeds)}.")
        tensors = {
            key: tf.constant(np.asarray(values[key], spec.dtype.as_numpy_dtype), spec.dtype)
            for key, spec in function.specs.items()
        }
        return {key: fetch.numpy() for key, fetch in traced(**tensors).items()}

    def Weights(self) -> dict[str, Any]:
        return self.model.NetworkVariables() | {"global_step": self.model.global_step}

    def InferenceGraph(self) -> Any:
        return GraphModel(*self._graph_arguments).InferenceGraph()

    def WriteSavedModel(self, folder: Path) -> None:
        signatures = {name: self._Traced(name) for name in self.exported}
        used = {x.ref(): x for function in signatures.values() for x in function.variables}
        root = tf.train.Checkpoint(variables=list(used.values()), resources=self._Resources())
        first = next(iter(signatures.values()))
        signatures.setdefault(tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY, first)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(root, str(folder), signatures, options)
        except AssertionError as error:
            if "untracked" not in str(error):
                raise
            raise UserError(
                "The model cannot be exported: a serving function uses a lookup table that no "
                "layer holds. Make it in a layer's __init__, and keep it as an attribute."
            ) from None

    def _Resources(self) -> list[Any]:
        """The lookup tables and files that the layers hold."""
        kinds = tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset
        members = (x for layer in self.model.Layers() for x in vars(layer).values())
        return [member for member in members if isinstance(member, kinds)]

    def _Traced(self, name: str) -> Any:
        """Returns the concrete function for a serving function, tracing it on first use."""
        if name not in self.functions:
            raise KeyError(f"There is no serving function {name}.{Suggest(name, self.functions)}")
        if name not in self._traced:
            function = self.functions[name]

            def Call(**feeds: tf.Tensor) -> dict[str, tf.Tensor]:
                with self._Tracing(name):
                    return function.Fetches(feeds)

            with self._cluster:
                specs = function.specs
            self._traced[name] = tf.function(Call, autograph=False).get_concrete_function(**specs)
        return self._traced[name]
