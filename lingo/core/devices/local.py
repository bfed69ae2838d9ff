"""The devices of this process: setting up CPUs and GPUs, and checking that a cluster's exist."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator

import tensorflow as tf

from lingo.core.devices.cluster import JobParams
from lingo.errors import UserError

GPU_CURE = (
    "TensorFlow needs CUDA's libraries: pip install 'tensorflow[and-cuda]'. If they are there, "
    "see that nvidia-smi lists a GPU. --logtostderr shows TensorFlow's reason."
)

_is_deterministic = False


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
            f"gpus_per_replica), but TensorFlow finds {CountGpus() or 'no GPU'}.\n{GPU_CURE}\n"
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


def CheckDriverHasGpu() -> None:
    """Raises UserError if the machine has NVIDIA's driver but TensorFlow finds no GPU."""
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # The driver brings nvidia-smi, in containers and under WSL too. ./run looks for it too.
    if not (tf.config.list_physical_devices("GPU") or are_hidden) and shutil.which("nvidia-smi"):
        raise UserError(
            f"This machine has NVIDIA's driver, but TensorFlow can use no GPU.\n{GPU_CURE}\n"
            "To use the CPU, add --run_locally=cpu."
        )


def KeepOnlyGpus(count: int) -> None:
    """Hides all but the first GPUs, since TensorFlow takes some memory on each one that it sees."""
    visible = tf.config.get_visible_devices("GPU")
    if len(visible) > count:
        # If TensorFlow has started, the other GPUs stay visible but idle.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices(visible[:count], "GPU")


def SetDeterministic(is_on: bool) -> None:
    """Chooses between kernels that give the same bits every time, and the fastest ones."""
    global _is_deterministic
    if is_on:
        tf.config.experimental.enable_op_determinism()
    elif _is_deterministic:
        from tensorflow.python.framework import config  # No public name turns it off.

        config.disable_op_determinism()
    _is_deterministic = is_on


def IsDeterministic() -> bool:
    return _is_deterministic


@contextlib.contextmanager
def OpeningInput() -> Iterator[None]:
    """Turns deterministic kernels off while an input's iterator is being made.

    With deterministic kernels TensorFlow would stop a pipeline that has any state, such as a
    counter, from reading ahead and from working in parallel. lingo's inputs fix their own order.
    """
    was_on = _is_deterministic
    SetDeterministic(False)
    try:
        yield
    finally:
        SetDeterministic(was_on)
