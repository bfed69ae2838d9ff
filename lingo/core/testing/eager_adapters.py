"""Lets one test, written for a graph and a session, run eagerly too."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import tensorflow as tf

_IsEager = tf.compat.v1.executing_eagerly_outside_functions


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
