"""The devices of this process: making logical CPUs, and checking that a cluster's exist."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from lingo.core.devices import gpu
from lingo.core.devices.cluster import JobParams
from lingo.errors import UserError


def CountGpus() -> int:
    """How many GPUs TensorFlow can use. Asking does not start it."""
    gpus = tf.config.get_visible_devices("GPU")
    return sum(len(tf.config.get_logical_device_configuration(one) or [one]) for one in gpus)


def CountCpus() -> int:
    """How many logical CPU devices there are. They all share the machine's cores."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    return len(tf.config.get_logical_device_configuration(cpu) or [cpu])


def MakeCpus(count: int) -> bool:
    """Tries to make `count` CPU devices, and returns whether there now are that many.

    None can be added after TensorFlow's first op.
    """
    if count > CountCpus():
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration()] * count,
            )
    return count <= CountCpus()


def RequireGpus(count: int) -> None:
    """Raises UserError if this process can use fewer than `count` GPUs."""
    if CountGpus() < count <= len(tf.config.list_physical_devices("GPU")):
        raise UserError(
            f"This process was started with {CountGpus()} of the machine's GPUs, and needs "
            f"{count}. Give --worker_gpus={count} to a new process."
        )
    if count > CountGpus():
        raise UserError(
            f"{count} GPU{'s are' if count > 1 else ' is'} asked for (--worker_gpus, "
            f"gpus_per_replica), but TensorFlow finds {CountGpus() or 'no GPU'}.\n{gpu.CURE}\n"
            f"To try replicas without GPUs, use --cpu_devices={count}."
        )


def Require(job: JobParams) -> None:
    """Makes or finds the devices that a process of `job` needs, or raises UserError."""
    RequireGpus(job.gpus_per_replica)
    if not MakeCpus(job.cpus_per_replica):
        raise UserError(
            f"{job.cpus_per_replica} CPU devices are asked for, but TensorFlow has already started "
            f"with {CountCpus()}. Give --cpu_devices to a new process."
        )
