"""One copy of a model whose tensors are cut up over a mesh of this process's devices."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from lingo.core.base import random_streams, summaries
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.devices import mesh as mesh_lib
from lingo.core.devices import sharding
from lingo.core.devices.cluster import Cluster
from lingo.core.model import gradients
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.params import Params, ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime.engines.base import Engine, Scoring, Stack, StepResult, TracedStep

_log = logging.getLogger(__name__)


class Sharded(Engine):
    """DTensor turns the one-device step into a program for each device, by the layers' splits.

    DTensor cannot do that to an input's ops, so the host reads each batch and shards its rows along
    the mesh's first axis.
    """

    can_replay = False
    can_watch_ops = False

    def __init__(self, cluster: Cluster, mesh_params: Params) -> None:
        self.mesh = mesh_lib.Make(mesh_params, cluster.available_devices[0].tolist())
        super().__init__(cluster.FirstSplitOnly())

    @contextlib.contextmanager
    def Scope(self) -> Iterator[None]:
        with self.cluster, tf.variable_creator_scope(mesh_lib.VariableCreator(self.mesh)):
            yield

    def Build(self, params: Any) -> BaseModel:
        model = super().Build(params)
        if compiled := next((x for x in model.Layers() if x.params.jit_compile), None):
            raise ParamsError(
                f"{compiled.path or 'The model'}: jit_compile does not work on a mesh."
            )
        return model

    def Describe(self, model: BaseModel) -> str:
        values = [weight.variable.read_value() for weight in model.Weights()]
        per_device = sum(dtensor.unpack(value)[0].shape.num_elements() for value in values)
        share = per_device / sum(value.shape.num_elements() for value in values)
        kind, shape = self.mesh.device_type(), "x".join(map(str, self.mesh.shape()))
        devices = f"{kind}:0 to {kind}:{self.mesh.size - 1}"
        return f"{devices}, as a {shape} mesh with {share:.0%} of the weights on each"

    def Read(self, variable: tf.Variable) -> tf.Tensor:
        return mesh_lib.Gather(variable.read_value())

    def Trace(self, task: BaseTask) -> TracedStep:
        names: list[str] = []
        count = task.params.train.accumulation_steps

        def Each(run: Callable[[int], Any]) -> list[Any]:
            """Calls `run` for each batch, with the random numbers of `gradients.Accumulate`."""
            fork, results = random_streams.Fork() if count > 1 else None, []
            for index in range(count):
                with fork.At(index) if fork else contextlib.nullcontext():
                    results.append(run(index))
            return results

        @tf.function(autograph=False)
        def ReadBatches(step: tf.Tensor) -> list[NestedMap]:
            with self.cluster, random_streams.GlobalStepContext(step):
                return Each(lambda _: task.input_generator.GetPreprocessedInputBatch())

        @tf.function(autograph=False)
        def Step(batches: list[NestedMap]) -> tuple[tf.Tensor, summaries.Summaries]:
            with (
                self.cluster,
                sharding.On(self.mesh),
                summaries.Collect() as step_summaries,
                task.training.Stepping(),
            ):
                passes = Each(lambda index: task.training.Pass(batches[index]))
                values = Stack(task.training.Apply(gradients.Combine(passes))[0], names)
            _CheckSlices(values.graph)
            return values, step_summaries

        read = ReadBatches.get_concrete_function(tf.TensorSpec([], tf.int64))
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec(x.shape, x.dtype), read.structured_outputs
        )
        # DTensor needs every size. If the input does not fix them, each new shape is traced.
        if all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(specs)):
            Step.get_concrete_function(specs)
        rows, devices = task.input_generator.GlobalBatchSize(), self.mesh.shape()[0]
        if rows % devices:
            _log.warning(
                "A batch of %d does not divide over the %d devices of the mesh's first axis, so "
                "each of them works on all of it.",
                *(rows, devices),
            )

        def Run() -> StepResult:
            outputs = Step(self._ShardBatch(read(self.Read(task.global_step))))
            values, step_summaries = tf.nest.map_structure(mesh_lib.Gather, outputs)
            return StepResult(
                dict(zip(names, values.numpy().tolist(), strict=True)), step_summaries
            )

        return Run

    def TraceScoring(
        self, task: BaseTask, generator: BaseInputGenerator, compute: Callable[[NestedMap], Any]
    ) -> Callable[[tf.Tensor], Any]:
        @tf.function(autograph=False)
        def ReadBatch(step: tf.Tensor, index: tf.Tensor) -> NestedMap:
            with Scoring(step, index):
                return generator.GetPreprocessedInputBatch()

        @tf.function(autograph=False)
        def Score(batch: NestedMap, index: tf.Tensor) -> Any:
            with sharding.On(self.mesh), Scoring(task.global_step, index):
                return compute(batch)

        def Run(index: tf.Tensor) -> Any:
            batch = ReadBatch(self.Read(task.global_step), index)
            return tf.nest.map_structure(mesh_lib.Gather, Score(*self._ShardBatch((batch, index))))

        return Run

    def _ShardBatch(self, tree: Any) -> Any:
        """Puts the tensors of a batch on the mesh, with their rows sharded along its first axis."""

        def Put(x: tf.Tensor) -> tf.Tensor:
            split = [0, *[-1] * x.shape.rank][: x.shape.rank]
            layout = sharding.Layout(self.mesh, x.shape, split, "a batch", is_strict=False)
            return mesh_lib.Put(x, layout)

        return tf.nest.map_structure(Put, tree)


def _CheckSlices(graph: tf.Graph) -> None:
    """Refuses slices that add an axis and omit the last ones: DTensor 2.22 reads out of bounds."""
    for op in graph.get_operations():
        if op.type == "StridedSlice" and not op.get_attr("ellipsis_mask"):
            added = op.get_attr("new_axis_mask").bit_count()
            if added and op.inputs[1].shape[0] - added < op.inputs[0].shape.rank:
                raise ParamsError(
                    f"{op.name}: on a mesh, a slice that adds an axis must name every axis. Write "
                    "x[:, None, :] for x[:, None], or use tf.expand_dims."
                )
