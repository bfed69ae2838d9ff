"""Assigns variables to parameter servers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


class LeastLoadedPlacer:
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
