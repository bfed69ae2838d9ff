"""Sets TensorFlow up for NVIDIA's GPUs."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator

import tensorflow as tf

from lingo.errors import UserError

CURE = (
    "TensorFlow needs CUDA's libraries: pip install 'tensorflow[and-cuda]'. If they are there, "
    "see that nvidia-smi lists a GPU. --logtostderr shows TensorFlow's reason."
)

_is_deterministic = False


def CheckDriverHasGpu() -> None:
    """Raises UserError if the machine has NVIDIA's driver but TensorFlow finds no GPU."""
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # The driver brings nvidia-smi, in containers and under WSL too. ./run looks for it too.
    if not (tf.config.list_physical_devices("GPU") or are_hidden) and shutil.which("nvidia-smi"):
        raise UserError(
            f"This machine has NVIDIA's driver, but TensorFlow can use no GPU.\n{CURE}\n"
            "To use the CPU, add --run_locally=cpu."
        )


def KeepOnly(count: int) -> None:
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
