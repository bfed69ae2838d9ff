"""The adapter for Lingvo's way of serving: `Inference()` in a graph, run by a session.

It makes every model's `inference.pbtxt`, and serves the tasks that build their own subgraphs.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.model.models import BaseModel
from lingo.core.model.serving_functions import AsSubgraphs, ServingFunction, Subgraph, Tensors
from lingo.core.model.task import BaseTask
from lingo.core.params import ParamsError
from lingo.core.runtime import checkpointer
from lingo.core.serving import inference_graph
from lingo.core.serving.served_model import Builder, Instantiate, ServedModel

_v1 = tf.compat.v1


@dataclasses.dataclass(frozen=True)
class _InSession:
    """One entry of a task's `Inference()`. Calling it runs it in its model's session."""

    owner: GraphModel
    feeds: Tensors
    fetches: Tensors

    def __call__(self, /, **feeds: Any) -> dict[str, Any]:
        fed = {self.feeds[key]: value for key, value in feeds.items()}
        return dict(self.owner.session.run(self.fetches, fed))


class GraphModel(ServedModel):
    """A model that is built in a `tf.Graph` and run in a session.

    With `to_predict` it builds only the subgraphs that a predict handler asks for, if any.
    """

    def __init__(
        self,
        params: BaseModel.Params,
        task_name: str | None = None,
        seed: int | None = None,
        build: Builder = Instantiate,
        to_predict: bool = False,
    ) -> None:
        self.graph = tf.Graph()
        self.graph.seed = seed
        with self.graph.as_default():
            super().__init__(params, task_name, build, to_predict)
            self._AddFunctions(functools.partial(self._FunctionsOf, to_predict=to_predict))
            self.RequireFunctions()
            self._init_tables = _v1.tables_initializer(inference_graph.INIT_TABLES)
            self._variables = self._UsedVariables()
            self._saver = _v1.train.Saver(self._variables, allow_empty=True)

    @functools.cached_property
    def session(self) -> Any:
        return _v1.Session(graph=self.graph, config=_v1.ConfigProto(allow_soft_placement=True))

    def Load(self, prefix: Path, tensors: Mapping[str, np.ndarray]) -> None:
        checkpointer.CheckCompatible(self.model, prefix, tensors)
        checkpointer.Assign(self._variables, prefix, tensors, sess=self.session)
        self.session.run(self._init_tables)

    def Run(self, name: str, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self.functions[name].method(**feeds))

    def Weights(self) -> dict[str, Any]:
        return dict(self.session.run(self._variables))

    def InferenceGraph(self) -> Any:
        """Returns the `InferenceGraph`, with only the ops that the subgraphs and saver need."""
        result = inference_graph.InferenceGraph()
        ends = []
        if self._variables:
            saver = self._saver.as_saver_def()
            result.saver_def.CopyFrom(saver)
            ends = [saver.restore_op_name, saver.save_tensor_name]
        result.graph_def.CopyFrom(self._Pruned(ends))
        for name, subgraph in self._subgraphs.items():
            entry = result.subgraphs[name]
            entry.feeds.update({key: tensor.name for key, tensor in subgraph.feeds.items()})
            entry.fetches.update({key: tensor.name for key, tensor in subgraph.fetches.items()})
        return result

    def WriteSavedModel(self, folder: Path) -> None:
        with self.graph.as_default():
            signatures = {
                name: _v1.saved_model.predict_signature_def(subgraph.feeds, subgraph.fetches)
                for name, subgraph in self._subgraphs.items()
            }
            first = next(iter(signatures.values()))
            signatures.setdefault(tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY, first)
            for key in (_v1.saved_model.MAIN_OP_KEY, _v1.saved_model.ASSETS_KEY):
                self.graph.clear_collection(key)  # The builder of an earlier export has filled it.
            self._ListOnlySavedVariables()
            builder = _v1.saved_model.Builder(str(folder))
            builder.add_meta_graph_and_variables(
                self.session,
                [tf.saved_model.SERVING],
                signatures,
                assets_collection=_v1.get_collection(_v1.GraphKeys.ASSET_FILEPATHS),
                main_op=self._init_tables,
                clear_devices=True,
                strip_default_attrs=True,  # So that an older server can load it.
                saver=self._saver,
            )
            builder.save()

    @property
    def _subgraphs(self) -> dict[str, _InSession]:
        methods = {name: function.method for name, function in self.functions.items()}
        return {name: x for name, x in methods.items() if isinstance(x, _InSession)}

    def _FunctionsOf(self, task: BaseTask, to_predict: bool) -> dict[str, ServingFunction]:
        """Returns a serving function for each subgraph of the task's `Inference()`.

        If none is declared portable, the first that takes no strings is taken to be so.
        """
        handler = task.CreatePredictHandler() if to_predict else None
        entries = (handler.Inference() if handler else None) or task.Inference()
        declared = {name: x.function for name, x in entries.items() if isinstance(x, Subgraph)}
        if declared and to_predict:
            entries = {**AsSubgraphs(task.ServingFunctions(), exported=False), **entries}
        functions: dict[str, ServingFunction] = {}
        for name, entry in entries.items():
            subgraph = self._Checked(task, name, entry)
            specs = {key: tf.TensorSpec(x.shape, x.dtype) for key, x in subgraph.feeds.items()}
            if name in declared:
                portable, follows = declared[name].portable, declared[name].follows
            else:
                is_numeric = all(spec.dtype != tf.string for spec in specs.values())
                has_portable = any(x.portable for x in (*declared.values(), *functions.values()))
                portable, follows = is_numeric and not has_portable, None
            functions[name] = ServingFunction(
                subgraph,
                specs,
                functools.partial(task.InferenceExample, name),
                portable=portable,
                defaults=_Defaults(subgraph.feeds),
                follows=follows,
            )
        return functions

    def _Checked(self, task: BaseTask, name: str, entry: Any) -> _InSession:
        match entry:
            case Mapping() as fetches, Mapping() as feeds, *_ if fetches and all(
                map(tf.is_tensor, [*fetches.values(), *feeds.values()])
            ):
                # A signature needs a tensor of its own for each output.
                outputs = {key: tf.identity(tensor) for key, tensor in fetches.items()}
                return _InSession(self, dict(feeds), outputs)
        raise ParamsError(
            f"{type(task).__name__}.Inference(): the subgraph {name} must be (fetches, feeds), "
            "two flat dicts of tensors."
        )

    def _UsedVariables(self) -> dict[str, tf.Variable]:
        """Returns the variables that the subgraphs read, by their names in a checkpoint.

        For a weight that has a moving average, that is only the average.
        """
        used = {node.name for node in self._Pruned([]).node}
        variables = self.model.NetworkVariables() | {"global_step": self.model.global_step}
        return {name: variable for name, variable in variables.items() if variable.op.name in used}

    def _Pruned(self, more_ends: list[str]) -> Any:
        ends = [self._init_tables.name, *more_ends]
        for subgraph in self._subgraphs.values():
            ends += [x.name for x in (*subgraph.feeds.values(), *subgraph.fetches.values())]
        return inference_graph.Pruned(self.graph.as_graph_def(), ends)

    def _ListOnlySavedVariables(self) -> None:
        """Removes unsaved variables from collections, or `tf.saved_model.load` would offer them."""
        saved = {variable.ref() for variable in self._variables.values()}
        for key in self.graph.get_all_collection_keys():
            members = self.graph.get_collection_ref(key)
            members[:] = [x for x in members if not isinstance(x, tf.Variable) or x.ref() in saved]


def _Defaults(feeds: Tensors) -> dict[str, Any]:
    """The constant values of the feeds that have them."""
    optional = {key: x for key, x in feeds.items() if x.op.type == "PlaceholderWithDefault"}
    values = {key: tf.get_static_value(x.op.inputs[0]) for key, x in optional.items()}
    return {key: value for key, value in values.items() if value is not None}
