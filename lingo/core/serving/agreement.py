"""Checks that an export gives the same results as the live model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.model.serving_functions import NEXT, ServingFunction
from lingo.core.runtime import tf_errors
from lingo.core.serving.served_model import ServedModel
from lingo.errors import RunError, UserError

Runner = Callable[[str, Mapping[str, Any]], Mapping[str, Any]]
"""Runs the serving function of a name on its feeds, and returns all its fetches."""

FLOAT_TOLERANCE = 1e-3
"""Other kernels sum in another order, and a GPU multiplies with fewer bits."""
INT8_TOLERANCE = 0.15
"""This tells rounding from a broken file, but says little about accuracy on real data."""

_SIZES = (1, 3)
"""The sizes to try for each axis that a feed leaves open, such as the batch's."""


class _Trial(NamedTuple):
    feeds: dict[str, Any]
    fetches: dict[str, np.ndarray]
    """The live model's results, leaving out any that differ from one call to the next."""


class Reference:
    """The live model's results on made-up feeds, to which the exports are compared."""

    def __init__(self, served: ServedModel) -> None:
        self.unchecked: dict[str, str] = {}
        """Maps each function that cannot be compared to the reason."""
        self._trials: dict[str, list[_Trial]] = {}
        for name in served.exported:
            function = served.functions[name]
            examples = {n: function.example(n) if function.example else {} for n in _SIZES}
            try:
                self._trials[name] = [
                    _Try(served, name, _Feeds(function, {**_State(served, name, n), **given}, n))
                    for n, given in examples.items()
                ]
            except (tf.errors.OpError, ValueError) as error:
                cause = tf_errors.Reason(error)
                if any(examples.values()) or function.follows:
                    raise UserError(
                        f"The serving function {name} does not run on its example: {cause}"
                    ) from None
                self.unchecked[name] = (
                    f"It does not run on made-up feeds: {cause}\nIts `example` can give real ones."
                )
                continue
            if not any(trial.fetches for trial in self._trials[name]):
                self.unchecked[name] = "All of its results differ from one call to the next."

    def Check(
        self, what: str, run: Runner, names: Iterable[str], *, quantized: bool = False
    ) -> float | None:
        """Returns the largest relative error of `run`, or raises RunError if it is too large.

        Rounding to int8 may tip a close choice, and a softmax magnifies it. So there only floats
        count, and only the closest of them must be close: a broken file gets them all wrong.
        The state of a step does not count, since some of it depends on no weight.
        """
        pick, tolerance = (min, INT8_TOLERANCE) if quantized else (max, FLOAT_TOLERANCE)
        found: list[float] = []
        for name in names:
            for trial in self._trials.get(name, []):
                fetches = run(name, trial.feeds)
                errors = {
                    key: _Error(_AsArray(fetches[key]), expected)
                    for key, expected in trial.fetches.items()
                    if not quantized or (expected.dtype.kind == "f" and not key.startswith(NEXT))
                }
                if errors and errors[key := pick(errors, key=errors.__getitem__)] > tolerance:
                    raise RunError(
                        f"{what} does not agree with the model: {key} of the function {name} has "
                        f"a relative error of {errors[key]:.2g}. Nothing was written."
                    )
                found += errors.values()
        return max(found, default=None)


def _Try(served: ServedModel, name: str, feeds: dict[str, Any]) -> _Trial:
    """Runs a function twice, and keeps the fetches that are the same both times."""
    first, second = ({k: _AsArray(x) for k, x in served.Run(name, feeds).items()} for _ in range(2))
    return _Trial(feeds, {key: x for key, x in first.items() if _Error(second[key], x) < 1e-5})


def _State(served: ServedModel, name: str, size: int) -> dict[str, Any]:
    """Returns the state that a function is fed by the function that it follows, if any."""
    if not (follows := served.functions[name].follows):
        return {}
    earlier_name = str(PurePosixPath(name).with_name(follows))
    earlier = served.functions[earlier_name]
    feeds = _Feeds(earlier, earlier.example(size) if earlier.example else {}, size)
    fetches = served.Run(earlier_name, feeds)
    return {key.removeprefix(NEXT): x for key, x in fetches.items() if key.startswith(NEXT)}


def _Feeds(function: ServingFunction, given: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The given feeds, and made-up values for the others."""
    random, known = np.random.default_rng(size), {**function.defaults, **given}
    feeds = {}
    for key, spec in function.specs.items():
        sizes = [] if spec.shape.rank is None else spec.shape.as_list()
        shape = [size if n is None else n for n in sizes]
        if key in known:
            value = known[key]
        elif spec.dtype.is_floating:
            value = random.uniform(size=shape)
        else:  # 1 is as valid an id as it is a length.
            value = np.full(shape, b"a" if spec.dtype == tf.string else 1)
        feeds[key] = np.asarray(value, spec.dtype.as_numpy_dtype)
    return feeds


def _AsArray(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    texts = [x.encode() if isinstance(x, str) else x for x in array.ravel().tolist()]
    return np.array(texts, object).reshape(array.shape)


def _Error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the relative error in norm. Values other than finite floats must be equal."""
    if actual.shape != expected.shape:
        return np.inf
    is_number = np.isfinite(expected) if expected.dtype.kind == "f" else np.zeros_like(actual, bool)
    others, wanted = actual[~is_number], expected[~is_number]
    if not np.array_equal(others, wanted, equal_nan=expected.dtype.kind == "f"):
        return np.inf
    numbers = expected[is_number].astype(np.float64)
    difference = np.linalg.norm(actual[is_number].astype(np.float64) - numbers)
    scale = max(float(np.linalg.norm(numbers)), 1e-3)  # Zeros come with rounding errors too.
    return float(difference / scale) if np.isfinite(difference) else np.inf
