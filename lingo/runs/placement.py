"""What a config and `TF_CONFIG` say about devices and other processes. Needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Any

from lingo.core.devices import peers, spec
from lingo.errors import UserError
from lingo.runs.config import RunConfig

if TYPE_CHECKING:
    from lingo.core.devices.cluster import Cluster

TRAINING_MODES = ["sync", "async"]
TRAINERS = ("trainer", "trainer_client", "worker", "executor_tpu")
"""The jobs that take steps."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices and the cluster that a command asks for."""

    mode: str = "sync"
    job: str | None = None
    task: int = 0
    jobs: spec.Jobs = dataclasses.field(default_factory=dict)
    """The addresses of the cluster's jobs, if this process works with others."""
    gpus: int | None = None
    cpus: int | None = None
    split_size: int | None = None
    tpu: str | None = None
    """`grpc://host:port`, or `local`."""
    inputs: list[str] = dataclasses.field(default_factory=list)
    """The addresses of the input jobs."""
    timeout: float = peers.DEFAULT_TIMEOUT_SECONDS

    @property
    def trains(self) -> bool:
        """Whether it builds a training step, and so has replicas."""
        if self.mode not in TRAINING_MODES:
            return self.mode in ("benchmark", "profile")
        names = (self.job or "trainer").split(",")
        return any(name.strip() in TRAINERS for name in names)

    @property
    def address(self) -> str | None:
        """Where this process listens, if the cluster says."""
        addresses = self.inputs if self.job == "input" else self.jobs.get(self.job or "")
        return addresses[self.task] if addresses else None

    def MakeCluster(self, params: Any, tpu_cores: int = 0) -> Cluster:
        """Returns the cluster of a model's `cluster` params, with the flags applied."""
        from lingo.core.devices import local

        p = params.Copy()
        for name in ("worker", "ps"):
            job = p.Get(name)
            if job.targets or job.replicas > 1:
                raise UserError(f"cluster.{name} names other processes. Use --cluster_spec.")
            if addresses := self.jobs.get(name):
                job.Set(name=f"/job:{name}", replicas=len(addresses), targets=",".join(addresses))
        if self.jobs:
            p.Set(mode=self.mode, job=self.job, task=self.task)
        if self.inputs and self.trains:
            p.tf_data_service_address = ",".join(self.inputs)
        worker = p.worker
        worker.tpus_per_replica = tpu_cores
        worker.cpus_per_replica = self.cpus or worker.cpus_per_replica
        worker.devices_per_split = self.split_size or worker.devices_per_split
        if self.gpus is not None:
            worker.gpus_per_replica = self.gpus
        elif not worker.gpus_per_replica and worker.cpus_per_replica == 1:
            worker.gpus_per_replica = min(local.CountGpus(), worker.devices_per_split)
        cluster: Cluster = p.Instantiate()
        return cluster


def Read(config: RunConfig) -> Placement:
    """Returns the placement that a config asks for. Refuses flags that contradict each other."""
    on_cpu = _FirstGiven(
        {
            "--cpu_devices": config.cpu_devices,
            "--run_locally=cpu": config.run_locally == "cpu",
            "--worker_gpus=0": config.worker_gpus == 0,
        }
    )
    on_gpu = _FirstGiven(
        {"--worker_gpus": config.worker_gpus, "--run_locally=gpu": config.run_locally == "gpu"}
    )
    if on_cpu and on_gpu:
        raise UserError(f"{on_gpu} asks for GPUs and {on_cpu} for the CPU. Leave one out.")
    where = Placement(
        mode=config.mode,
        job=config.job,
        gpus=0 if on_cpu else config.worker_gpus,
        cpus=config.cpu_devices,
        split_size=config.worker_split_size,
        tpu=_Tpu(config),
        timeout=config.peer_timeout or peers.DEFAULT_TIMEOUT_SECONDS,
    )
    return _InCluster(where, config) if config.mode in TRAINING_MODES else where


def _Tpu(config: RunConfig) -> str | None:
    """Returns the TPU's address or "local", or None if no TPU is asked for."""
    wants = config.run_locally == "tpu" or "executor_tpu" in (config.job or "")
    if config.tpu is None and not wants:
        return None
    others = [
        name for name in ("cpu_devices", "worker_gpus", "cluster_spec") if getattr(config, name)
    ]
    if config.mode == "async" or others or config.run_locally in ("cpu", "gpu"):
        other = "mode=async" if config.mode == "async" else [*others, "run_locally"][0]
        raise UserError(f"A TPU is asked for, so --{other} has no effect. Leave one out.")
    if config.tpu in (None, "local"):
        return "local"
    if ":" not in config.tpu or "," in config.tpu:
        raise UserError(
            f"--tpu={config.tpu[:80]} is not one address, and lingo does not look up names. Give "
            "--tpu=grpc://host:port, or on the TPU's own machine --run_locally=tpu."
        )
    return f"grpc://{spec.ParseAddresses(config.tpu, 'tpu', '--tpu')[0]}"


def _WithInputs(where: Placement, config: RunConfig, listed: list[str]) -> Placement:
    if config.tf_data_service_address is not None:
        given = config.tf_data_service_address
        listed = spec.ParseAddresses(given, "input", "--tf_data_service_address")
    if where.job == "input" and not listed:
        raise UserError("--job=input needs its address: add --tf_data_service_address=host:port.")
    return dataclasses.replace(where, inputs=listed)


def _FirstGiven(given: dict[str, object]) -> str | None:
    return next((flag for flag, value in given.items() if value), None)


def _InCluster(where: Placement, config: RunConfig) -> Placement:
    """Returns `where` with this process's job and task in the cluster, if there is one."""
    jobs: spec.Jobs = {}
    job, task = None, 0
    if config.cluster_spec is not None:
        jobs = spec.Parse(config.cluster_spec)
    elif text := os.environ.get("TF_CONFIG", "").strip():
        jobs, job, task = spec.ParseTfConfig(text, synchronous=config.mode == "sync")
    if config.job and config.job != job:
        job, task = config.job, 0
    elif job == "evaluator" and not config.job:
        raise UserError(
            "TF_CONFIG makes this process the evaluator. Say which set it scores, as in "
            "--job=evaler_dev or --job=decoder_test."
        )
    task = task if config.task is None else config.task
    where = _WithInputs(dataclasses.replace(where, job=job), config, jobs.pop("input", []))
    if job == "input":
        spec.CheckTask({job: where.inputs}, job, task)
        return dataclasses.replace(where, task=task)
    if where.tpu and jobs:
        raise UserError("A TPU is asked for, but TF_CONFIG names a cluster. Unset it.")
    if job and "," in job and {"worker", "ps", "input"} & {name.strip() for name in job.split(",")}:
        raise UserError(f"--job={job}: a worker, ps or input needs a process of its own.")
    if not (where.trains or job == "ps"):
        return where  # An evaler, decoder or controller needs only the run's folder.

    for name, given in (("worker", config.worker_replicas), ("ps", config.ps_replicas)):
        listed = len(jobs.get(name, ()))
        if given is not None and given != listed and (listed or given > 1):
            raise UserError(
                f"--{name}_replicas is {given}, but --cluster_spec has {listed} {name} addresses. "
                "List each process there. For replicas in this process, use --worker_gpus or "
                "--cpu_devices."
            )
    if config.mode == "sync" and (job == "ps" or "ps" in jobs):
        raise UserError("Parameter servers (ps) are for asynchronous training. Add --mode=async.")
    if not jobs:
        if task or job == "ps" or (job, config.mode) == ("worker", "async"):
            what = f"--task={task}" if task else f"--job={job}"
            raise UserError(f"{what} needs a cluster. Add --cluster_spec, or set TF_CONFIG.")
        return where
    _CheckRole(config.mode, jobs, job, task)
    if config.mode == "sync" and len(jobs["worker"]) == 1:
        return where
    return dataclasses.replace(where, task=task, jobs=jobs)


def _CheckRole(mode: str, jobs: spec.Jobs, job: str | None, task: int) -> None:
    if mode == "sync" and job != "worker":
        raise UserError(
            "In a synchronous cluster every process that trains is a worker. Start one for each "
            "address, with --job=worker --task=0, --task=1 and so on."
        )
    if mode == "async":
        if lacking := [name for name in ("worker", "ps") if name not in jobs]:
            raise UserError(f"--mode=async needs a {lacking[0]} job, but the cluster has none.")
        if job not in ("trainer", "worker", "ps") or len(jobs.get("trainer", ())) > 1:
            raise UserError(
                "An asynchronous cluster has one --job=trainer, and a --job=worker or --job=ps for "
                "each address. Give this process one of those."
            )
    assert job is not None
    spec.CheckTask({"trainer": [""]} | jobs if job == "trainer" else jobs, job, task)
