"""The cluster: which job this process is, and whether it trains or evaluates."""

from __future__ import annotations

import contextvars
from typing import Annotated, Literal, Self

from lingo.core.params import InstantiableParams, Params, ParamsError, Range

__all__ = ["Cluster", "JobParams"]

_entered: contextvars.ContextVar[tuple[Cluster, ...]] = contextvars.ContextVar("in", default=())


class JobParams(Params):
    """The processes that do one job."""

    replicas: Annotated[int, Range(at_least=0, at_most=1)] = 1
    """How many there are."""

    _UNSUPPORTED = {
        "additional_worker_names": [],
        "cpus_per_replica": 1,
        "devices_per_split": 1,
        "gpus_per_replica": 0,
        "name": "/job:localhost",
        "num_tpu_hosts": 0,
        "targets": "",
        "tpus_per_replica": 0,
    }


class Cluster:
    """One process with one device. Within `with cluster:` it is `cluster_factory.Current()`."""

    class Params(InstantiableParams):
        mode: Literal["sync", "async"] = "async"
        """How replicas combine their gradients. With one replica both are the same."""
        job: Literal["controller", "trainer", "trainer_client", "evaler", "decoder"] = "trainer"
        """The job of this process."""
        do_eval: bool | None = None
        """Whether layers evaluate: no dropout, and batch norm by its moving statistics."""
        controller: JobParams = JobParams()
        """The job that writes a run's `control/` folder."""
        worker: JobParams = JobParams()
        """The job that trains."""
        evaler: JobParams = JobParams(replicas=0)
        """The job that evaluates."""
        decoder: JobParams = JobParams(replicas=0)
        """The job that decodes."""

        _UNSUPPORTED = {
            **dict.fromkeys(["add_summary", "enable_asserts", "enable_check_numerics"]),
            **dict.fromkeys(["in_unit_test", "require_sequential_input_order", "xla_device"]),
            "logdir": "",
            "reporting_job": "evaler",
            "split_id": 0,
            "task": 0,
            "tf_data_service_address": "",
            **{
                f"{job}.{name}": default
                for job, replicas in (("input", 0), ("ps", 1), ("train_summaries", 1))
                for name, default in (JobParams._UNSUPPORTED | {"replicas": replicas}).items()
            },
        }

    def __init__(self, params: Cluster.Params) -> None:
        params.Validate()
        self.params = params.Copy().Freeze()
        if not self.job_spec.replicas:
            raise ParamsError(f"This process is a {self.job}, but that job has 0 replicas.")

    @property
    def job(self) -> str:
        return self.params.job

    @property
    def job_spec(self) -> JobParams:
        spec: JobParams = self.params.Get("worker" if "trainer" in self.job else self.job)
        return spec

    @property
    def synchronous(self) -> bool:
        return self.params.mode == "sync"

    @property
    def do_eval(self) -> bool:
        return bool(self.params.do_eval)

    @property
    def num_splits_per_client(self) -> int:
        """How many copies of the model share a step."""
        return self.job_spec.replicas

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
