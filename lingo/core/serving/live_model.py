"""A model built for serving: its subgraphs in one graph, and a session that holds its weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base.building import JoinNames
from lingo.core.base.layer import BaseLayer
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask, Subgraphs
from lingo.core.params import Params, ParamsError
from lingo.core.params.trees import ParamsIn
from lingo.core.runtime import checkpointer
from lingo.core.serving import inference_graph


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """One entry of a task's `Inference()`."""

    task: BaseTask
    own_name: str
    """Its name within the task."""
    feeds: dict[str, tf.Tensor]
    fetches: dict[str, tf.Tensor]


class LiveModel:
    """What predictions come from, and what each export is made from and compared with.

    Args:
        params: The model's.
        task_name: The one task to serve. Otherwise all are, and each prefixes its subgraphs.
        seed: The graph's seed.
        build: Makes the model from its params.
        to_predict: Builds only the subgraphs that a task's predict handler asks for, if it does.
    """

    def __init__(
        self,
        params: BaseModel.Params,
        task_name: str | None = None,
        seed: int | None = None,
        build: Callable[[Any], BaseModel] = lambda p: p.Instantiate(),
        to_predict: bool = False,
    ) -> None:
        params = params.Copy().Set(is_inference=True)
        params.cluster.do_eval = True
        _MakePortable(params)
        self.graph = tf.Graph()
        self.graph.seed = seed
        self.subgraphs: dict[str, Subgraph] = {}
        with self.graph.as_default(), params.cluster.Instantiate():
            self.model = build(params)
            for key in [task_name] if task_name else self.model.task_names:
                self._AddSubgraphs(self.model.GetTask(key), "" if task_name else key, to_predict)
            if not self.subgraphs:
                raise ParamsError(
                    f"{type(self.model.GetTask(key)).__name__} does not implement Inference(), so "
                    "it has nothing to serve. docs/serving.md shows how."
                )
            self.init_tables = tf.compat.v1.tables_initializer(inference_graph.INIT_TABLES)
            self.variables = self._UsedVariables()
            """By checkpoint name. Where a weight has a moving average, only that is here."""
            self.saver = tf.compat.v1.train.Saver(self.variables, allow_empty=True)

    @functools.cached_property
    def session(self) -> Any:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        return tf.compat.v1.Session(graph=self.graph, config=config)

    def Load(self, prefix: Path, tensors: Mapping[str, np.ndarray]) -> None:
        """Takes the weights of a checkpoint."""
        checkpointer.CheckSameMeaning(self.model, prefix, tensors)
        checkpointer.Assign(self.variables, prefix, tensors, sess=self.session)
        self.session.run(self.init_tables)

    def Run(self, name: str, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Every fetch of a subgraph."""
        subgraph = self.subgraphs[name]
        fed = {subgraph.feeds[key]: value for key, value in feeds.items()}
        return dict(self.session.run(subgraph.fetches, fed))

    def InferenceGraph(self) -> Any:
        """The message, with only the ops that the subgraphs and the saver need."""
        result = inference_graph.InferenceGraph()
        ends = []
        if self.variables:
            saver = self.saver.as_saver_def()
            result.saver_def.CopyFrom(saver)
            ends = [saver.restore_op_name, saver.save_tensor_name.partition(":")[0]]
        result.graph_def.CopyFrom(self._Pruned(ends))
        for name, subgraph in self.subgraphs.items():
            entry = result.subgraphs[name]
            entry.feeds.update({key: tensor.name for key, tensor in subgraph.feeds.items()})
            entry.fetches.update({key: tensor.name for key, tensor in subgraph.fetches.items()})
        return result

    def _AddSubgraphs(self, task: BaseTask, prefix: str, to_predict: bool) -> None:
        with tf.name_scope(JoinNames("inference", prefix)):
            for name, entry in _Inference(task, to_predict).items():
                match entry:
                    case Mapping() as fetches, Mapping() as feeds, *_ if fetches and all(
                        map(tf.is_tensor, [*fetches.values(), *feeds.values()])
                    ):
                        # A signature needs a tensor of its own for each output.
                        outputs = {key: tf.identity(tensor) for key, tensor in fetches.items()}
                        subgraph = Subgraph(task, name, dict(feeds), outputs)
                        self.subgraphs[JoinNames(prefix, name)] = subgraph
                    case _:
                        raise ParamsError(
                            f"{type(task).__name__}.Inference(): the subgraph {name} must be "
                            "(fetches, feeds), two flat dicts of tensors."
                        )

    def _UsedVariables(self) -> dict[str, tf.Variable]:
        used = {node.name for node in self._Pruned([]).node}
        variables = self.model.NetworkVariables() | {"global_step": self.model.global_step}
        return {name: variable for name, variable in variables.items() if variable.op.name in used}

    def _Pruned(self, more_ops: list[str]) -> Any:
        tensors = [t for s in self.subgraphs.values() for t in s.feeds.values()]
        tensors += [t for s in self.subgraphs.values() for t in s.fetches.values()]
        ends = [self.init_tables.name, *(tensor.op.name for tensor in tensors), *more_ops]
        # It is marked as deprecated, but has no successor. This spares users the warning.
        extract = tf.compat.v1.graph_util.extract_sub_graph.__wrapped__
        return extract(self.graph.as_graph_def(), ends)


def _Inference(task: BaseTask, to_predict: bool) -> Subgraphs:
    handler = task.CreatePredictHandler() if to_predict else None
    return (handler.Inference() if handler else None) or task.Inference()


def _MakePortable(params: Params) -> None:
    """Undoes what only speeds up training.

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
