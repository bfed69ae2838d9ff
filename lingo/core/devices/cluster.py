"""The cluster: its jobs and their devices, and which of them this process is."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import numpy as np
import tensorflow as tf

from lingo.core.params import Count, InstantiableParams, Params, ParamsError, Size

__all__ = ["Cluster", "JobParams", "MakeDeviceString"]

LOCALHOST = "/job:localhost"

_entered: contextvars.ContextVar[tuple[Cluster, ...]] = contextvars.ContextVar("in", default=())


class _LeastLoadedPlacer:
    """Puts each variable on the server that holds the fewest bytes so far.

    A variable whose name extends another's, as an optimiser's slot and a moving average do, stays
    with that one, because one op changes both.
    """

    def __init__(self, servers: Sequence[str], default_device: str) -> None:
        self.loads = dict.fromkeys(servers, 0)
        """The bytes that each server holds."""
        self._default_device = default_device
        self._homes: dict[str, str] = {}

    def Place(self, name: str, shape: tf.TensorShape, dtype: tf.DType) -> str:
        """The device for a new variable."""
        owner = name.rpartition("/")[0]
        home = self._homes.get(owner) or min(self.loads, key=self.loads.__getitem__)
        self._homes[name] = home
        self.loads[home] += (shape.num_elements() or 1) * dtype.size
        return home

    def __call__(self, op: Any) -> str:
        """Returns the device for `op`, as a graph's device function. The op's own device wins."""
        device = self._default_device
        if op.type == "VarHandleOp":
            attr = op.node_def.attr
            shape, dtype = tf.TensorShape(attr["shape"].shape), tf.as_dtype(attr["dtype"].type)
            device = self.Place(op.name, shape, dtype)
        requested = tf.DeviceSpec.from_string(op.device or "")
        return str(tf.DeviceSpec.from_string(device).make_merged_spec(requested).to_string())

    def Create(self, next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        """Creates a placed variable. Eager code takes no device function, so it uses this."""
        value = options["initial_value"]
        value = tf.convert_to_tensor(value() if callable(value) else value, options.get("dtype"))
        with tf.device(self.Place(options.get("name") or "Variable", value.shape, value.dtype)):
            return next_creator(**options | {"initial_value": value})


class JobParams(Params):
    """The processes that do one job."""

    name: str = LOCALHOST
    """The start of its devices' names. "" leaves them relative to the process that runs an op."""
    replicas: Count = 1
    """How many processes there are."""
    targets: str = ""
    """The processes' addresses, as `host:port`, separated by commas."""
    gpus_per_replica: Count = 0
    """How many GPUs each process uses. With 0 it uses CPU devices."""
    cpus_per_replica: Size = 1
    """How many logical CPU devices each process uses."""
    tpus_per_replica: Count = 0
    """How many TPU cores it uses, in place of those. The trainer sets it to all there are."""
    devices_per_split: Size = 1
    """How many devices hold one copy of the model, as the stages of a pipeline do."""

    @property
    def addresses(self) -> list[str]:
        return _Addresses(self.targets)


def MakeDeviceString(
    job_name: str, replica_id: int, task_id: int, device_name: str, device_id: int
) -> str:
    """A device's full name, such as `/job:worker/replica:0/task:1/device:GPU:3`."""
    return f"{job_name}/replica:{replica_id}/task:{task_id}/device:{device_name}:{device_id}"


def _Addresses(text: str) -> list[str]:
    return [target.removeprefix("grpc://") for target in text.split(",") if target]


def _Devices(job: JobParams) -> tuple[str, int]:
    """Returns the kind and the number of the devices that each process of `job` uses."""
    counts = {"TPU": job.tpus_per_replica, "GPU": job.gpus_per_replica, "CPU": job.cpus_per_replica}
    return next((kind, count) for kind, count in counts.items() if count)


class Cluster:
    """Jobs and their devices. Within `with cluster:` it is `cluster_factory.Current()`.

    As in Lingvo, a *replica* here is a process, and a *split* is one copy of the model.

    >>> p = Cluster.Params(mode="sync", job="trainer_client")
    >>> _ = p.worker.Set(name="/job:worker", replicas=2, gpus_per_replica=4, devices_per_split=2)
    >>> p.Instantiate().num_splits_per_client
    4
    >>> p.Set(split_id=3).Instantiate().WorkerDeviceInModelSplit(1)
    '/job:worker/replica:0/task:1/device:GPU:3'
    """

    class Params(InstantiableParams):
        mode: Literal["sync", "async"] = "async"
        """Whether workers share each step, or each takes steps of its own."""
        job: Literal[
            "controller", "trainer", "trainer_client", "worker", "ps", "evaler", "decoder"
        ] = "trainer"
        """The job of this process."""
        task: Count = 0
        """Which of that job's processes this is."""
        split_id: Count = 0
        """The split whose devices `WorkerDeviceInModelSplit` gives."""
        do_eval: bool | None = None
        """Whether layers evaluate: no dropout, and batch norm by its moving statistics."""
        tf_data_service_address: str = ""
        """Where training batches come from, as `host:port`, split by commas."""
        controller: JobParams = JobParams()
        """The job that writes a run's `control/` folder."""
        worker: JobParams = JobParams()
        """The job that trains."""
        ps: JobParams = JobParams()
        """The parameter servers, which hold the variables in asynchronous training."""
        evaler: JobParams = JobParams(replicas=0)
        """The job that evaluates."""
        decoder: JobParams = JobParams(replicas=0)
        """The job that decodes."""
        add_summary: bool | None = None
        """Whether `summary_utils` makes summaries.

        With None it does within the trainer's steps, and in all jobs but those that train.
        """
        require_sequential_input_order: bool | None = None
        """Whether generators read their record files in order, with no shuffling."""
        in_unit_test: bool | None = None
        """Set by `test_utils.TestCase`. Variables then join collections eagerly too."""

        _OMITTED_IF_DEFAULT = ("add_summary", "in_unit_test", "require_sequential_input_order")

    def __init__(self, params: Cluster.Params) -> None:
        params.Validate()
        self.params = params.Copy().Freeze()
        if not self.num_replicas:
            raise ParamsError(f"This process is a {self.job}, but that job has 0 replicas.")
        if self.task >= self.num_replicas:
            raise ParamsError(
                f"task is {self.task}, but the {self._job_key} job has only tasks 0 to "
                f"{self.num_replicas - 1}."
            )
        if self.num_devices_per_replica % self.num_devices_per_split:
            raise ParamsError(
                f"A split of {self.num_devices_per_split} devices (--worker_split_size, "
                f"devices_per_split) does not divide the {self.num_devices_per_replica} that a "
                f"{self._job_key} has (--worker_gpus, --cpu_devices)."
            )
        if params.split_id >= self.num_splits_per_client:
            raise ParamsError(
                f"split_id is {params.split_id}, but there are {self.num_splits_per_client} splits."
            )

    # Jobs.

    @property
    def job(self) -> str:
        return self.params.job

    @property
    def task(self) -> int:
        return self.params.task

    @property
    def job_spec(self) -> JobParams:
        spec: JobParams = self.params.Get(self._job_key)
        return spec

    @property
    def _job_key(self) -> str:
        return "worker" if "trainer" in self.job else self.job

    @property
    def mode(self) -> str:
        return self.params.mode

    @property
    def synchronous(self) -> bool:
        return self.mode == "sync"

    @property
    def asynchronous(self) -> bool:
        return self.mode == "async"

    @property
    def do_eval(self) -> bool:
        return bool(self.params.do_eval)

    @property
    def add_summary(self) -> bool:
        if self.params.add_summary is None:
            return self.job in ("controller", "evaler", "decoder")
        return self.params.add_summary

    @property
    def require_sequential_input_order(self) -> bool:
        if self.params.require_sequential_input_order is None:
            return self.do_eval
        return self.params.require_sequential_input_order

    @property
    def in_unit_test(self) -> bool:
        return bool(self.params.in_unit_test)

    @property
    def input_addresses(self) -> list[str]:
        return _Addresses(self.params.tf_data_service_address)

    # Counts.

    @property
    def num_replicas(self) -> int:
        """How many processes this job has."""
        return self.job_spec.replicas

    @property
    def num_devices_per_replica(self) -> int:
        return _Devices(self.job_spec)[1]

    @property
    def num_devices_per_split(self) -> int:
        return self.job_spec.devices_per_split

    @property
    def num_splits_per_replica(self) -> int:
        return self.num_devices_per_replica // self.num_devices_per_split

    @property
    def num_splits_per_client(self) -> int:
        """How many copies of the model share a step."""
        return self.num_splits_per_replica * (self.num_replicas if self._shares_steps else 1)

    @property
    def total_worker_devices(self) -> int:
        return self.ListDevices(self.params.worker).size

    @property
    def _shares_steps(self) -> bool:
        return self.synchronous and self._job_key == "worker"

    # Devices.

    @staticmethod
    def ListDevices(job_spec: JobParams) -> np.ndarray:
        """The names of a job's devices, `[replicas, devices of each]`."""
        kind, count = _Devices(job_spec)
        shape = (job_spec.replicas, count)
        names = np.empty(shape, object)
        for task, index in np.ndindex(shape):
            process = job_spec.name and f"{job_spec.name}/replica:0/task:{task}"
            names[task, index] = f"{process}/device:{kind}:{index}"
        return names

    @property
    def available_devices(self) -> np.ndarray:
        """The names of the devices that share a step, `[replicas, devices of each]`."""
        devices = self.ListDevices(self.job_spec)
        return devices if self._shares_steps else devices[self.task : self.task + 1]

    def WorkerDeviceInModelSplit(self, device_index: int) -> str:
        """The name of a device of the current split. Indices past its last wrap around."""
        size = self.num_devices_per_split
        if self.job_spec.tpus_per_replica:  # One program runs on every split.
            return f"/device:TPU_REPLICATED_CORE:{device_index % size}"
        return str(self.available_devices.flat[self.params.split_id * size + device_index % size])

    def GetPlacer(self) -> _LeastLoadedPlacer:
        """Spreads variables over the parameter servers: `with tf.device(cluster.GetPlacer()):`."""
        worker_device = self.WorkerDeviceInModelSplit(0)
        is_scoring = self.job in ("evaler", "decoder")
        servers = [] if is_scoring else self.ListDevices(self.params.ps).ravel().tolist()
        return _LeastLoadedPlacer(servers or [worker_device], worker_device)

    # Variations.

    def FirstSplitOnly(self) -> Cluster:
        """Returns a cluster of just this process's first split, for evaluating and decoding."""
        p, size = self.params.Copy().Set(task=0, split_id=0), self.num_devices_per_split
        spec = p.Get(self._job_key)
        spec.Set(replicas=1, targets="", name=LOCALHOST if spec.name == LOCALHOST else "")
        if spec.tpus_per_replica:  # The TPU's host evaluates and decodes.
            size = 1
            spec.Set(tpus_per_replica=0, devices_per_split=size)
        spec.Set(**{"gpus_per_replica" if spec.gpus_per_replica else "cpus_per_replica": size})
        return Cluster(p)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])


_Cluster = Cluster  # Its name in the params.txt files that Lingvo writes.
_DEFAULT = Cluster(Cluster.Params())


def Current() -> Cluster:
    """The innermost cluster that this thread has entered, or a default one that trains."""
    return (_DEFAULT, *_entered.get())[-1]
