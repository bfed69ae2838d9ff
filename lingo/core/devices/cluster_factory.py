"""Finds the current cluster, and makes variations of it."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.devices import local
from lingo.core.devices.cluster import Cluster, Current

__all__ = [
    "Cluster",
    "Current",
    "ForTestingWorker",
    "SetEval",
    "SetModelSplit",
    "SetRequireSequentialInputOrder",
]


def SetEval(mode: bool) -> Cluster:
    """The current cluster, evaluating or not: `with SetEval(True): ...`."""
    return Cluster(Current().params.Copy().Set(do_eval=mode))


def SetRequireSequentialInputOrder(mode: bool) -> Cluster:
    """The current cluster, in which record files are read in order, or shuffled."""
    return Cluster(Current().params.Copy().Set(require_sequential_input_order=mode))


def SetModelSplit(split_id: int) -> Cluster:
    """The current cluster, in which `WorkerDeviceInModelSplit` gives this split's devices."""
    return Cluster(Current().params.Copy().Set(split_id=split_id))


def ForTestingWorker(
    mode: str | None = None,
    job: str | None = None,
    gpus: int | None = None,
    split_size: int | None = None,
    tpus: int | None = None,
    add_summary: bool | None = None,
    cpus: int | None = None,
    do_eval: bool | None = None,
    num_tpu_hosts: int | None = None,
) -> Cluster:
    """A cluster for a test, in this process. What is left as None keeps its current value.

    If the machine has fewer than `gpus` GPUs, that many CPU devices stand in for them. Those that
    can no longer be made, because TensorFlow has started, keep their names and run on the first.
    `tpus` only describes a worker's cores, and connects to none.
    """
    given = {"mode": mode, "job": job, "do_eval": do_eval, "add_summary": add_summary}
    p = Current().params.Copy().Set(**{k: v for k, v in given.items() if v is not None})
    p.evaler.replicas = p.decoder.replicas = 1
    if gpus and gpus > local.CountGpus():
        gpus, cpus = 0, gpus
    if cpus and not local.MakeCpus(cpus):
        tf.config.set_soft_device_placement(True)
    devices = {"gpus_per_replica": gpus, "cpus_per_replica": cpus, "devices_per_split": split_size}
    for spec in (p.worker, p.evaler, p.decoder):
        spec.Set(**{name: count for name, count in devices.items() if count is not None})
    if tpus is not None:
        p.worker.Set(tpus_per_replica=tpus, num_tpu_hosts=num_tpu_hosts or 1)
    return Cluster(p)
