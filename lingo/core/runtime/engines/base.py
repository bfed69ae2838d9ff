"""Engine: makes a model's variables, runs its step, and keeps its processes in sync."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from lingo.core.base import compilation, precision, random_streams, summaries
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.devices import cluster as cluster_lib
from lingo.core.devices.cluster import Cluster
from lingo.core.model.metrics import Metrics
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.params.nested_map import NestedMap


class StepResult(NamedTuple):
    """What a step hands back to the loop."""

    metrics: dict[str, float]
    summaries: summaries.Summaries


TracedStep = Callable[[], StepResult]

NETWORK_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)
"""Errors that may be transient, because a file server or a peer was unreachable."""

_builders: weakref.WeakKeyDictionary[BaseModel, Engine] = weakref.WeakKeyDictionary()


class Engine:
    """Trains one copy of a model in this process. Subclasses spread it over more."""

    can_replay = True
    """Whether a diverged step can be run again, on the same weights and batch, to diagnose it."""

    can_watch_ops = True
    """Whether the step's ops can be run as they were made, to count and to name them."""

    has_peers = False
    """Whether other processes run the same loop, with copies of the variables."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    @property
    def num_replicas(self) -> int:
        """How many copies of the model train."""
        return 1

    @property
    def is_chief(self) -> bool:
        """Whether this is the process that restores, evaluates and writes."""
        return True

    def Describe(self, model: BaseModel) -> str:
        """The devices in use, for the user."""
        cluster = self.cluster
        kind = tf.DeviceSpec.from_string(cluster.available_devices.flat[0]).device_type
        last = cluster.num_devices_per_replica - 1
        used = f"{kind}:0" + (f" to {kind}:{last}" if last else "")
        if cluster.num_replicas > 1:
            used += f" of each of {cluster.num_replicas} workers"
        return used

    # Variables.

    @contextlib.contextmanager
    def Scope(self) -> Iterator[None]:
        """The model is built, and its optimisers' state is made, within this."""
        with self.cluster:
            yield

    def Build(self, params: Any) -> BaseModel:
        """Builds the model, and records this engine as the one that `engines.Of` returns."""
        with self.Scope():
            model: BaseModel = params.Instantiate()
        _builders[model] = self
        return model

    def Prepare(self, model: BaseModel) -> None:
        """Makes the optimisers' state."""
        with self.Scope():
            model.PrepareTraining()

    def Read(self, variable: tf.Variable) -> tf.Tensor:
        """A variable's whole value, for a checkpoint. Restoring calls `variable.assign(array)`."""
        # This copies nothing: the variable takes a new buffer when it is next written.
        return variable.read_value()

    # The step.

    def Step(self, task: BaseTask) -> Metrics:
        """The ops of one step, from reading its batches to changing the weights."""
        return task.TrainStep()

    def Trace(self, task: BaseTask) -> TracedStep:
        """The task's step as one graph, whose metrics come back in one tensor."""
        return self._Traced(lambda: self.Step(task))

    def _Traced(self, step: Callable[..., Metrics], *specs: Any) -> Callable[..., StepResult]:
        """`step`, traced for arguments that are like `specs`."""
        names: list[str] = []

        @tf.function(autograph=False)
        def Step(*arguments: Any) -> tuple[tf.Tensor, summaries.Summaries]:
            with summaries.Collect() as shown:
                return Stack(step(*arguments), names), shown

        # A GPU keeps what it has allocated, so nothing is run on one before the step.
        ahead = compilation.CompilingAhead() if precision.IsCpu() else contextlib.nullcontext()
        with self.cluster, ahead:
            traced = Step.get_concrete_function(*specs)

        def Run(*arguments: Any) -> StepResult:
            values, shown = traced(*arguments)
            return StepResult(dict(zip(names, values.numpy().tolist(), strict=True)), shown)

        return Run

    def TraceScoring(
        self, task: BaseTask, generator: BaseInputGenerator, compute: Callable[[NestedMap], Any]
    ) -> Callable[[tf.Tensor], Any]:
        """`compute` on the next held-out batch, as a function of that batch's number."""

        def Score(index: tf.Tensor) -> Any:
            with Scoring(task.global_step, index):
                return compute(generator.GetPreprocessedInputBatch())

        traced: Callable[[tf.Tensor], Any] = tf.function(Score, autograph=False)
        return traced

    def WaitForSteps(self) -> None:
        """Waits for any steps that are still under way."""

    # Other processes.

    def Running(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the training loop, to turn an error from a lost process into a clear one."""
        return contextlib.nullcontext()

    def AllReduceMax(self, number: int) -> int:
        """Returns the largest `number` of all synchronous workers. Each of them must call it."""
        return number

    def BroadcastFromChief(self, data: bytes) -> bytes:
        """Returns the `data` that the chief passed. Every synchronous worker must call it."""
        return data


@contextlib.contextmanager
def Scoring(step: tf.Tensor, index: tf.Tensor) -> Iterator[None]:
    """Gives a held-out batch random numbers of its own."""
    with random_streams.GlobalStepContext(step), random_streams.Fork().At(index):
        yield


def Stack(metrics: Metrics, names: list[str]) -> tf.Tensor:
    """The metrics' values as one vector, whose order it writes to `names`."""
    names[:] = sorted(metrics)
    return tf.stack([tf.cast(metrics[name][0], tf.float64) for name in names])


def Of(model: BaseModel) -> Engine:
    """The engine that built a model. One built by `Instantiate()` has a single copy."""
    return _builders.get(model) or Engine(cluster_lib.Current())
