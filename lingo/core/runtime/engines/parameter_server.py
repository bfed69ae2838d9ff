"""Asynchronous training: servers hold the variables, and each worker steps at its own pace."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from lingo.core.base import summaries
from lingo.core.devices import peers
from lingo.core.devices.cluster import Cluster
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.model.training import DIVERGED
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime import tf_errors
from lingo.core.runtime.engines.base import NETWORK_ERRORS, Engine, Stack, StepResult, TracedStep
from lingo.errors import RunError, UserError

_log = logging.getLogger(__name__)

_REFETCH_SECONDS = 0.1


def Serve(jobs: dict[str, list[str]], job: str, task: int) -> tf.distribute.Server:
    """Starts a worker's or parameter server's server. The trainer sends it all that it runs."""
    os.environ["GRPC_FAIL_FAST"] = "use_caller"
    try:
        return tf.distribute.Server(_Spec(jobs), job_name=job, task_index=task, protocol="grpc")
    except tf.errors.UnknownError:  # "Could not start gRPC server"
        raise peers.PortError(jobs[job][task]) from None


def _Spec(jobs: dict[str, list[str]]) -> tf.train.ClusterSpec:
    return tf.train.ClusterSpec({"chief" if k == "trainer" else k: v for k, v in jobs.items()})


class ParameterServers(Engine):
    """The trainer, which reads the batches and hands each to a free worker."""

    can_replay = False

    def __init__(self, cluster: Cluster, jobs: dict[str, list[str]], timeout: float) -> None:
        """Waits for the servers at `jobs`, and connects to them."""
        super().__init__(cluster)
        if cluster.num_devices_per_replica > 1:
            raise UserError("An asynchronous worker has one device. Start a worker for each.")
        self._servers, self._workers = (
            peers.Peers({f"{job} {i}": at for i, at in enumerate(jobs[job])}, timeout)
            for job in ("ps", "worker")
        )
        self._servers.Await()
        self._workers.Await()
        os.environ["GRPC_FAIL_FAST"] = "use_caller"  # Or a call to a lost worker would wait.
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            _Spec(jobs), rpc_layer="grpc", num_accelerators={"GPU": 0}
        )
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self._placer = cluster.GetPlacer()
        self._lost_workers: set[str] = set()
        self._steps: _StepDispatcher | None = None
        self._watchdog = peers.Watchdog(self._FindLost)

    @property
    def num_replicas(self) -> int:
        return len(self._workers)

    @contextlib.contextmanager
    def Scope(self) -> Iterator[None]:
        # The strategy's own scope would deal the variables out in turn, whatever their size.
        with self.cluster.FirstSplitOnly(), tf.variable_creator_scope(self._placer.Create):
            yield

    def Build(self, params: Any) -> BaseModel:
        with self.Running():
            model = super().Build(params)
        if len(model.tasks) > 1 or model.tasks[0].params.train.accumulation_steps > 1:
            raise ParamsError(
                "Asynchronous training takes one task, and one batch a step "
                "(train.accumulation_steps). Use --mode=sync."
            )
        return model

    def Prepare(self, model: BaseModel) -> None:
        with self.Running():
            super().Prepare(model)
        loads = (f"{size / 2**20:,.1f} MiB" for size in self._placer.loads.values())
        _log.info("The parameter servers hold %s.", ", ".join(loads))

    def Trace(self, task: BaseTask) -> TracedStep:
        with self.cluster.FirstSplitOnly():
            self._steps = _StepDispatcher(task, self._coordinator, self._workers)
        return self._steps.Next

    def WaitForSteps(self) -> None:
        if self._steps:
            self._steps.WaitForSteps()

    @contextlib.contextmanager
    def Running(self) -> Iterator[None]:
        try:
            with self._watchdog.Waiting():
                yield
                # TensorFlow cannot shut down without a silent worker. The watchdog ends this wait.
                while self._workers.silent:
                    time.sleep(0.5)
        except tf.errors.OpError as error:
            if absent := self._servers.Absent():
                raise RunError(peers.LossMessage(absent)) from None
            if isinstance(error, NETWORK_ERRORS):
                raise RunError(f"The cluster has lost touch: {tf_errors.Reason(error)}") from None
            raise

    def _FindLost(self) -> dict[str, str]:
        """Returns the lost peers that end training: any server, or all of the workers."""
        workers = self._workers.Lost(allow_restart=True)
        absent = set(self._workers.failing)
        for name in sorted(absent - self._lost_workers):
            _log.warning("Lost %s. The others go on, and it joins them if it comes back.", name)
        self._lost_workers = absent
        if len(workers) < len(self._workers):
            # Steps go on without a silent worker, but an op that is new to the trainer waits.
            is_stalled = self._steps is None or self._steps.is_stalled
            workers = {
                k: why for k, why in workers.items() if is_stalled and k in self._workers.silent
            }
        return self._servers.Lost() or workers


class _StepDispatcher:
    """Keeps a step running on each worker. If a worker is lost, another takes its step."""

    def __init__(self, task: BaseTask, coordinator: Any, workers: peers.Peers) -> None:
        self._task = task
        self._coordinator = coordinator
        self._workers = workers
        self._names: list[str] = []
        self._done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pending = 0
        self._step_timeout = workers.timeout
        self._heard_at = time.monotonic()
        self._finished: int | None = None

        def Read(step: tf.Tensor) -> NestedMap:
            with task.training.Stepping(step):
                return task.input_generator.GetPreprocessedInputBatch()

        def Take(step: tf.Tensor, batch: NestedMap) -> tuple[tf.Tensor, summaries.Summaries]:
            # The trainer numbers the steps: a step that is taken again must not count twice.
            with summaries.Collect() as step_summaries, task.training.Stepping(step):
                metrics, _ = task.training.Apply(task.training.Pass(batch), counts=False)
            return Stack(metrics, self._names), step_summaries

        number = tf.TensorSpec([], tf.int64)
        self._read = tf.function(Read, autograph=False).get_concrete_function(number)
        batch = tf.nest.map_structure(tf.type_spec_from_value, self._read.structured_outputs)
        self._take = tf.function(Take, autograph=False).get_concrete_function(number, batch)

    @property
    def is_stalled(self) -> bool:
        """Whether no step has finished for twice the time after which a step is given up."""
        return time.monotonic() - self._heard_at > 2 * self._step_timeout

    def Next(self) -> StepResult:
        """The result of the next step to finish."""
        if self._finished is None:
            self._finished = int(self._task.global_step.numpy())
        room = min(len(self._workers), self._task.params.train.max_steps - self._finished)
        result, began = None, time.monotonic()
        while result is None:
            try:
                while self._pending < room:
                    self._Start(tf.constant(self._finished + self._pending, tf.int64))
            except tf.errors.OutOfRangeError:
                if not self._pending:
                    raise
            result = self._Result()
        # Only a finished step lengthens the timeout. Otherwise no stall would ever be detected.
        self._step_timeout = max(self._step_timeout, 2 * (time.monotonic() - began))
        values, step_summaries = result
        metrics = dict(zip(self._names, values.tolist(), strict=True))
        if not metrics[DIVERGED]:
            self._finished += 1
            self._task.global_step.assign(self._finished)
        return StepResult(metrics, step_summaries)

    def WaitForSteps(self) -> None:
        while self._pending:
            self._Result()
        self._finished = None

    def _Start(self, step: tf.Tensor) -> None:
        result = self._coordinator.schedule(self._take, (step, self._read(step)))
        self._FetchInBackground(result.fetch)
        self._pending += 1

    def _FetchInBackground(self, fetch: Callable[[], Any], delay: float = 0) -> None:
        threading.Thread(target=_Fetch, args=(fetch, delay, self._done), daemon=True).start()

    def _Result(self) -> Any:
        """Returns the next result, or None if it is late or the pending steps were given up."""
        try:
            fetch, result = self._done.get(timeout=self._step_timeout)
        except queue.Empty:
            # TensorFlow hands on the step of a worker that has ended, but not of a silent one.
            if self._workers.silent:
                self._done, self._pending = queue.SimpleQueue(), 0
            return None
        if isinstance(result, Exception):
            self._coordinator.done()  # It raises the first error. The other steps were cancelled.
            if not isinstance(result, NETWORK_ERRORS):
                raise result
            # The step's worker has ended, and another will take the step.
            self._FetchInBackground(fetch, _REFETCH_SECONDS)
            return None
        self._pending, self._heard_at = self._pending - 1, time.monotonic()
        return result


def _Fetch(fetch: Callable[[], Any], delay: float, done: queue.SimpleQueue[Any]) -> None:
    time.sleep(delay)
    try:
        # Freeing a result calls its worker, and if that has gone silent meanwhile, TensorFlow holds
        # up all the others. So `fetch`, which keeps it, must not wait in the queue.
        done.put((None, fetch()))
    except Exception as error:
        done.put((fetch, error))
