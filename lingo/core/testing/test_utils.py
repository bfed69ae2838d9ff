"""Tests in Lingvo's style: graphs, sessions, golden values and numeric gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar
from unittest import mock

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from absl import flags
from tensorflow.python.eager import context  # No public name leaves eager execution for a while.

from lingo.core.base import random_streams
from lingo.core.devices import cluster_factory
from lingo.core.testing.goldens import CompareToGoldenSingleFloat

__all__ = [
    "CompareToGoldenSingleFloat",
    "ComputeNumericGradient",
    "DefineAndTrace",
    "PickEveryN",
    "RunOnCpuAndGpu",
    "SkipIfEager",
    "SkipIfNonEager",
    "TapeIfEager",
    "TestCase",
    "main",
]

_Test = TypeVar("_Test", bound="TestCase")

_GRAPH_SEED = 87654321  # What tf.test.TestCase gives the graphs that it makes.

flags.DEFINE_bool("enable_eager_execution", False, "Run each TestCase eagerly, not in a graph.")
EAGER = flags.FLAGS["enable_eager_execution"]  # It answers even if no command line was parsed.

_IsEager = tf.compat.v1.executing_eagerly_outside_functions


class TestCase(tf.test.TestCase):
    """A `tf.test.TestCase` whose tests each run in a new, seeded graph that has a global step.

    With `--enable_eager_execution` they run eagerly instead. Either way the process is as it was
    once a test ends, so other tests may share it.
    """

    def setUp(self) -> None:
        self._set_default_seed = False
        super().setUp()
        if EAGER.value:
            self.addCleanup(tf.random.set_seed, context.global_seed())
        else:
            self.enter_context(_GraphMode())
            # Otherwise `tf.gradients` would add outputs to a loop that a session already holds.
            tf.compat.v1.experimental.output_all_intermediates(True)
            self.addCleanup(tf.compat.v1.experimental.output_all_intermediates, None)
        self.addCleanup(tf.compat.v1.reset_default_graph)
        p = cluster_factory.Current().params.Copy()
        p.Set(in_unit_test=True, require_sequential_input_order=True)
        self.enter_context(p.Instantiate())
        _StartAfresh()

    def SetEval(self, mode: bool) -> cluster_factory.Cluster:
        """Makes layers evaluate, or train: `with self.SetEval(True): ...`."""
        return cluster_factory.SetEval(mode)

    @contextlib.contextmanager
    def session(
        self,
        graph: tf.Graph | None = None,
        config: tf.compat.v1.ConfigProto | None = None,
        use_gpu: bool = True,
        force_gpu: bool = False,
    ) -> Iterator[Any]:
        """A session on `graph` or the test's own. Within, both are the default, at step 0.

        When the tests run eagerly it has only `run`, and `graph` is not used.
        """
        with super().session(graph, config, use_gpu, force_gpu) as session:
            yield EagerSession(self.evaluate) if tf.executing_eagerly() else session

    def _create_session(self, *args: Any, **kwargs: Any) -> tf.compat.v1.Session:
        session = super()._create_session(*args, **kwargs)
        if not session.graph.finalized:
            with session.graph.as_default():
                session.run(random_streams.GetOrCreateGlobalStepVar().initializer)
        return session

    def test_session(self, *args: Any, **kwargs: Any) -> Any:
        """TensorFlow's older name for `cached_session`."""
        return super().test_session(*args, **kwargs)

    test_session.__test__ = False  # type: ignore[attr-defined]  # Or pytest takes it for a test.


@contextlib.contextmanager
def _GraphMode() -> Iterator[None]:
    """Enters graph mode, as if the process had never been eager.

    Within `tf.Graph().as_default()`, a test could not call `tf.reset_default_graph()`.
    """
    # With the eager context on this stack, `tf.init_scope` would leave a function for it.
    with context.graph_mode(), mock.patch.object(context.context().context_switches, "stack", []):
        yield


def _StartAfresh() -> None:
    tf.compat.v1.reset_default_graph()
    tf.random.set_seed(_GRAPH_SEED)
    random_streams.GetOrCreateGlobalStepVar()


def PickEveryN(np_arr: npt.NDArray[Any], step: int = 1) -> npt.NDArray[Any]:
    """Every `step`th entry of the flattened array."""
    return np.asarray(np_arr).flatten()[::step]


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
            with self.subTest(use_gpu=use_gpu):
                self._ClearCachedSession()
                _StartAfresh()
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


def SkipIfEager(
    test_func: Callable[..., Any],
    *,
    cond: Callable[[], bool] = _IsEager,
    msg: str = "It does not run eagerly.",
) -> Callable[..., Any]:
    """Skips the decorated test if `cond()` holds, which by default means in eager mode."""

    @functools.wraps(test_func)
    def Run(self: tf.test.TestCase, *args: Any, **kwargs: Any) -> Any:
        if cond():
            self.skipTest(msg)
        return test_func(self, *args, **kwargs)

    return Run


def SkipIfNonEager(
    test_func: Callable[..., Any],
    *,
    cond: Callable[[], bool] = lambda: not _IsEager(),
    msg: str = "It does not run in a graph.",
) -> Callable[..., Any]:
    """Skips the decorated test if `cond()` holds, which by default means in graph mode."""
    return SkipIfEager(test_func, cond=cond, msg=msg)


class TapeIfEager:
    """A `tf.GradientTape` with these arguments eagerly, and `tf.gradients` in a graph."""

    def __init__(self, **kwargs: Any) -> None:
        self._tape = tf.GradientTape(**kwargs) if _IsEager() else None
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._tape:
            self._entered.enter_context(self._tape)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.__exit__(*exception)

    def watch(self, *tensors: Any) -> None:
        if self._tape:
            self._tape.watch(tensors)

    def gradient(self, ys: Any, xs: Any) -> Any:
        return self._tape.gradient(ys, xs) if self._tape else tf.gradients(ys, xs)


def DefineAndTrace(*tensor_specs_or_placeholders: Any) -> Callable[[Callable[..., Any]], Any]:
    """Replaces the decorated function by something that a test's session can run and feed.

    The function's arguments are these placeholders. In a graph it is called at once, and its
    result takes its place. Eagerly it is traced.
    """

    def Decorate(function: Callable[..., Any]) -> Any:
        if not _IsEager():
            return function(*tensor_specs_or_placeholders)
        traced = tf.function(function, autograph=False)
        return traced.get_concrete_function(*tensor_specs_or_placeholders)

    return Decorate


class EagerSession:
    """What `TestCase.session` gives when the tests run eagerly."""

    def __init__(self, evaluate: Callable[[Any], Any]) -> None:
        self._evaluate = evaluate

    def run(self, fetches: Any, feed_dict: Mapping[tf.TensorSpec, Any] | None = None) -> Any:
        """The values of a nest of tensors, and of functions that `DefineAndTrace` made."""
        feeds = {spec.name: value for spec, value in (feed_dict or {}).items()}

        def Feed(spec: tf.TensorSpec) -> tf.Tensor:
            if spec.name not in feeds:
                raise ValueError(f"feed_dict has no value for the placeholder {spec}.")
            return tf.convert_to_tensor(feeds[spec.name], spec.dtype)

        def Fetch(fetch: Any) -> Any:
            if not isinstance(fetch, tf.types.experimental.ConcreteFunction):
                return fetch
            return fetch(*tf.nest.map_structure(Feed, fetch.structured_input_signature[0]))

        return self._evaluate(tf.nest.map_structure(Fetch, fetches))
