"""Summaries for those who run a graph or a loop of their own.

They are made only if the cluster's `add_summary` holds. In a graph they join the `summaries`
collection, and eagerly they go to the default writer. lingo's trainer records a task's metrics, and
not these.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.devices import cluster

__all__ = ["histogram", "scalar"]


def scalar(name: str, tensor: Any, *args: Any, **kwargs: Any) -> tf.Tensor | None:
    """A summary of one number. The arguments are those of `tf.compat.v1.summary.scalar`."""
    return _Summary("scalar", name, tensor, *args, **kwargs)


def histogram(name: str, values: Any, *args: Any, **kwargs: Any) -> tf.Tensor | None:
    """A summary of a tensor's entries, as `tf.compat.v1.summary.histogram` makes it."""
    return _Summary("histogram", name, values, *args, **kwargs)


def _Summary(kind: str, name: str, value: Any, *args: Any, **kwargs: Any) -> tf.Tensor | None:
    if not cluster.Current().add_summary:
        return None
    if tf.compat.v1.executing_eagerly_outside_functions():
        step = random_streams.GetGlobalStep()
        return getattr(tf.summary, kind)(name, value, step=0 if step is None else step)
    return getattr(tf.compat.v1.summary, kind)(name, value, *args, **kwargs)
