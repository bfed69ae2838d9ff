"""Tests in Lingvo's style: graphs, sessions, golden values and numeric gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.testing.goldens import CompareToGoldenSingleFloat

__all__ = [
    "CompareToGoldenSingleFloat",
    "ComputeNumericGradient",
    "RunOnCpuAndGpu",
    "TestCase",
    "main",
]

_Test = TypeVar("_Test", bound="TestCase")

_GRAPH_SEED = 87654321  # What tf.test.TestCase gives the graphs that it makes.


class TestCase(tf.test.TestCase):
    """A `tf.test.TestCase` whose tests each run in a new, seeded graph that has a global step.

    Eager execution is back once the test ends, so other tests may share the process.
    """

    def setUp(self) -> None:
        self._set_default_seed = False  # It would seed eager execution, and outlast the test.
        super().setUp()
        self.enter_context(_FreshGraph())

    @contextlib.contextmanager
    def session(
        self,
        graph: tf.Graph | None = None,
        config: tf.compat.v1.ConfigProto | None = None,
        use_gpu: bool = True,
        force_gpu: bool = False,
    ) -> Iterator[tf.compat.v1.Session]:
        """A session on `graph` or the test's own. Within, both are the default, at step 0."""
        with super().session(graph, config, use_gpu, force_gpu) as session:
            if not session.graph.finalized:
                session.run(random_streams.GetOrCreateGlobalStepVar().initializer)
            yield session

    def test_session(self, *args: Any, **kwargs: Any) -> Any:
        """TensorFlow's older name for `cached_session`."""
        return super().test_session(*args, **kwargs)

    test_session.__test__ = False  # type: ignore[attr-defined]  # Or pytest takes it for a test.


@contextlib.contextmanager
def _FreshGraph() -> Iterator[None]:
    with tf.Graph().as_default():
        tf.random.set_seed(_GRAPH_SEED)
        random_streams.GetOrCreateGlobalStepVar()
        yield


def RunOnCpuAndGpu(test: Callable[[_Test, bool], None]) -> Callable[[_Test], None]:
    """Runs `test(self, use_gpu)` with False, and then with True if there is a GPU.

    Each run has a graph of its own. Pass `use_gpu` on to `self.session`. TensorFloat-32 is off
    meanwhile, since with it a GPU's float32 products are right to three digits only.
    """

    @functools.wraps(test)
    def Run(self: _Test) -> None:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        self.addCleanup(tf.config.experimental.enable_tensor_float_32_execution, was_enabled)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        for use_gpu in (False, True) if tf.config.list_logical_devices("GPU") else (False,):
            with self.subTest(use_gpu=use_gpu), _FreshGraph():
                self._ClearCachedSession()
                test(self, use_gpu)

    return Run


def ComputeNumericGradient(
    sess: tf.compat.v1.Session,
    y: tf.Tensor,
    x: tf.Variable,
    delta: float = 1e-4,
    step: int = 1,
    extra_feed_dict: Mapping[Any, Any] | None = None,
) -> npt.NDArray[Any]:
    """The gradient of the scalar `y` with respect to `x`, by central differences.

    Args:
        sess: A session in which `x` is initialised. It keeps its value.
        y: A scalar.
        x: A variable, or a tensor that can be fed.
        delta: How far each entry is moved, both ways.
        step: Only every `step`th entry is computed. The others are 0.
        extra_feed_dict: What else `y` needs to be fed.

    Returns:
        An array of the shape and dtype of `x`.
    """
    feeds = dict(extra_feed_dict or {})
    start = np.array(sess.run(x, feeds))

    def Evaluate(value: npt.NDArray[Any]) -> Any:
        if not isinstance(x, tf.Variable):
            return sess.run(y, {**feeds, x: value})
        sess.run(x.initializer, {x.initializer.inputs[1]: value})  # Adds no op to the graph.
        return sess.run(y, feeds)

    gradient = np.zeros_like(start)
    try:
        for index in range(0, start.size, step):
            move = np.zeros_like(start)
            move.flat[index] = delta
            gradient.flat[index] = (Evaluate(start + move) - Evaluate(start - move)) / (2 * delta)
    finally:
        Evaluate(start)
    return gradient


def main(argv: list[str] | None = None) -> None:
    """Parses the flags and runs the tests of the main module, as `tf.test.main` does."""
    tf.test.main(argv)
