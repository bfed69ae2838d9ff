"""Finds the current cluster, and makes variations of it."""

from __future__ import annotations

from lingo.core.devices.cluster import Cluster, Current
from lingo.core.params import ParamsError

__all__ = ["Cluster", "Current", "ForTestingWorker", "SetEval"]


def SetEval(mode: bool) -> Cluster:
    """The current cluster, evaluating or not: `with SetEval(True): ...`."""
    return Cluster(Current().params.Copy().Set(do_eval=mode))


def ForTestingWorker(
    mode: str | None = None,
    job: str | None = None,
    gpus: int | None = None,
    do_eval: bool | None = None,
) -> Cluster:
    """A cluster for a test, on one device. What is left as None keeps its current value."""
    if gpus and gpus > 1:
        raise ParamsError(f"ForTestingWorker(gpus={gpus}): lingo runs on one device.")
    given = {"mode": mode, "job": job, "do_eval": do_eval}
    p = Current().params.Copy().Set(**{k: v for k, v in given.items() if v is not None})
    p.evaler.replicas = p.decoder.replicas = 1
    return Cluster(p)
