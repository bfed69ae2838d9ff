"""TensorFlow as Lingvo's model files and tests spell it: `from lingo import compat as tf`.

A name is TensorFlow 2's if it has one, and otherwise that of `tf.compat.v1`, at any depth: so
`tf.random.set_seed` and `tf.train.Checkpoint` stand beside `tf.Session`, `tf.set_random_seed`,
`tf.logging`, `tf.flags` and `tf.train.Saver`.

Unlike Lingvo's, this module leaves eager execution on and TensorFlow itself untouched. Sessions
need a graph, which `test_utils.TestCase` or `with tf.Graph().as_default():` provides.
"""

from __future__ import annotations

import itertools
import types
from typing import Any

import tensorflow as _tf

from lingo.core.devices import cluster as _cluster


class _Merged(types.ModuleType):
    """A TensorFlow 2 module that falls back on its TensorFlow 1 namesake."""

    def __init__(self, name: str, new: types.ModuleType, old: types.ModuleType) -> None:
        super().__init__(name, new.__doc__)
        self._sources = (new, old)

    def __getattr__(self, name: str) -> Any:
        # With TensorFlow's __path__, the import system would load its submodules a second time.
        is_hidden = name.startswith("__") and name != "__version__"
        found = [getattr(m, name) for m in self._sources if not is_hidden and hasattr(m, name)]
        if not found:
            raise AttributeError(f"Neither TensorFlow 2 nor 1 has {self.__name__}.{name}.")
        value = found[0]
        if value is not found[-1] and all(isinstance(one, types.ModuleType) for one in found):
            value = _Merged(f"{self.__name__}.{name}", *found)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted({name for source in self._sources for name in dir(source)})


_merged = _Merged("tf", _tf, _tf.compat.v1)

compat = _tf.compat
device = _tf.compat.v1.device  # Only this one takes a function that places each op.
gradients = _tf.compat.v1.gradients  # These two take more arguments than TensorFlow 2's.
name_scope = _tf.compat.v1.name_scope

_placeholder_numbers = itertools.count()


def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Any:
    """TensorFlow 1's, or in an eager `TestCase` a spec for `test_utils.DefineAndTrace`."""
    if _tf.executing_eagerly() and _cluster.Current().in_unit_test:
        return _tf.TensorSpec(shape, dtype, f"placeholder_{next(_placeholder_numbers)}")
    return _tf.compat.v1.placeholder(dtype, shape, name)


def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Any:
    """TensorFlow 2's, but a vector chooses between the rows of two tensors, as in Lingvo."""
    condition = _tf.convert_to_tensor(condition)
    if x is not None and y is not None and condition.shape.rank == 1:
        ranks = {_tf.convert_to_tensor(side).shape.rank for side in (x, y)}
        if len(ranks) == 1 and ranks.isdisjoint({0, 1}):
            return _tf.compat.v1.where(condition, x, y, name)
    return _tf.where(condition, x, y, name)


def __getattr__(name: str) -> Any:
    return getattr(_merged, name)


def __dir__() -> list[str]:
    return dir(_merged)
