"""TensorFlow as Lingvo's model files and tests spell it: `from lingo import compat as tf`.

A name is TensorFlow 2's if it has one, and otherwise that of `tf.compat.v1`, at any depth: so
`tf.random.set_seed` and `tf.train.Checkpoint` stand beside `tf.Session`, `tf.set_random_seed`,
`tf.logging`, `tf.flags` and `tf.train.Saver`.

Unlike Lingvo's, this module leaves eager execution on and TensorFlow itself untouched. Sessions
need a graph, which `test_utils.TestCase` or `with tf.Graph().as_default():` provides.
"""

from __future__ import annotations

import types
from typing import Any

import tensorflow as _tf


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


def __getattr__(name: str) -> Any:
    return getattr(_merged, name)


def __dir__() -> list[str]:
    return dir(_merged)
