"""Checks that a model fits in this machine's memory, before any of it is allocated."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import tensorflow as tf

from lingo.errors import UserError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def Total() -> int | None:
    """Returns the machine's memory in bytes, or its container's limit, or None if unknown."""
    limits = []
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Where there is no limit, it reads "max".
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def Require(weights: int, dtype: tf.DType, *, trains: bool, moments: int = 0) -> None:
    """Raises UserError if this number of weights cannot fit in memory.

    In training each also has its gradient, and the optimiser's `moments`.
    """
    needed, total = weights * dtype.size * (2 + moments if trains else 1), Total()
    if total is not None and needed > total:
        what = "weights and their gradients" if trains else "weights"
        what += " and moments" if trains and moments else ""
        raise UserError(
            f"its {weights:,} {what} need {needed / 1e9:,.0f} GB, but this machine has "
            f"{total / 1e9:,.0f} GB. Choose a smaller model, or shard it over accelerators. "
            "--mode=inspect_model sizes it without allocating it."
        )
