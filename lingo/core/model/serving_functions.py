"""What a task serves: plain methods on tensors, each with the specs of its feeds."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from lingo.core.base import compilation
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap

__all__ = ["ServingFunction", "Stepwise"]

Tensors: TypeAlias = dict[str, tf.Tensor]
Specs: TypeAlias = Mapping[str, tf.TensorSpec]
Subgraphs: TypeAlias = Mapping[str, tuple[Mapping[str, tf.Tensor], Mapping[str, tf.Tensor]]]
"""Lingvo's form: `{name: (fetches, feeds)}`."""

NEXT = "next_"
"""The fetch `next_x` is the feed `x` of the following step."""


@dataclasses.dataclass(frozen=True)
class ServingFunction:
    """One thing that a trained task computes, for `predict` and for the exports."""

    method: Callable[..., Mapping[str, Any]]
    """Takes each feed by keyword, and returns the fetches as a flat dict of tensors."""
    feeds: Specs | Callable[[], Specs]
    """The shape and dtype of each feed, or a function that gives them when they are needed."""
    example: Callable[[int], Mapping[str, Any]] | None = None
    """Gives feeds for that many examples, to check exports with. Any left out are made up."""
    portable: bool = False
    """Whether it takes numbers and has only plain ops, and so goes into ONNX and LiteRT too."""
    exported: bool = True
    """False keeps it for `predict` alone, where it may call Python."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Values for the feeds that a `Predictor` or a predict handler leaves out."""
    follows: str | None = None
    """The name of the function whose `next_...` fetches are this one's feeds."""

    @functools.cached_property
    def specs(self) -> dict[str, tf.TensorSpec]:
        """`feeds`, each with its name."""
        given = self.feeds() if callable(self.feeds) else self.feeds
        for name, spec in given.items():
            if not isinstance(spec, tf.TensorSpec):
                raise ParamsError(f"The feed {name} must be a tf.TensorSpec, but is {spec!r}.")
        return {name: tf.TensorSpec.from_spec(spec, name) for name, spec in given.items()}

    def Fetches(self, feeds: Mapping[str, tf.Tensor]) -> Tensors:
        """Calls the method, and checks what it returns."""
        with compilation.Portable(self.portable):
            fetches = self.method(**feeds)
        is_flat = isinstance(fetches, Mapping) and all(map(tf.is_tensor, fetches.values()))
        if not (is_flat and fetches):
            name = getattr(self.method, "__qualname__", "A serving function")
            raise ParamsError(f"{name} must return a flat dict of tensors, not {fetches!r}.")
        # A signature needs a tensor of its own for each output.
        return {name: tf.identity(tensor) for name, tensor in fetches.items()}


def TracedOnce(method: Callable[..., Any], specs: Specs) -> Callable[..., Any]:
    """Wraps `method` so that several serving functions share one trace. Call it by keyword."""
    traced = tf.function(lambda feeds: method(**feeds), input_signature=[specs], autograph=False)
    return lambda **feeds: traced(feeds)


def Stepwise(
    prefill: Callable[..., tuple[tf.Tensor, NestedMap]],
    step: Callable[[tf.Tensor, NestedMap], tuple[tf.Tensor, NestedMap]],
    feeds: Specs,
    example: Callable[[int], Mapping[str, Any]],
) -> dict[str, ServingFunction]:
    """The functions `prefill` and `step`, with which a client generates one token at a time.

    Both give the next token's `logits`. Each tensor of the state is a feed of `step`. It is also
    a fetch, with `next_` before its name, of `prefill` and, if a step changes it, of `step`.

    Args:
        prefill: Takes `feeds` by keyword, and returns logits `[batch, vocab]` and a state.
        step: Takes `[batch]` int32 ids and that state, and returns the same pair.
        feeds: The specs of `prefill`'s arguments.
        example: Gives values for them, for that many examples.
    """

    @functools.cache
    def FirstState() -> NestedMap:
        with compilation.Portable(True):
            traced = tf.function(prefill, autograph=False).get_concrete_function(**feeds)
        return NestedMap(traced.structured_outputs[1])

    def StepFeeds() -> Specs:
        state = _Named(FirstState())
        specs = {name: tf.TensorSpec(x.shape, x.dtype) for name, x in state.items()}
        return {"ids": tf.TensorSpec([None], tf.int32), **specs}

    def Prefill(**given: tf.Tensor) -> Tensors:
        logits, state = prefill(**given)
        return {"logits": logits} | {NEXT + name: x for name, x in _Named(state).items()}

    def Step(ids: tf.Tensor, **given: tf.Tensor) -> Tensors:
        items = FirstState().FlattenItems()
        old = FirstState().Pack([given.get(FeedName(key), x) for key, x in items])
        logits, new = step(ids, old)
        changed = {name: x for name, x in _Named(new).items() if x is not given[name]}
        return {"logits": logits} | {NEXT + name: x for name, x in changed.items()}

    return {
        "prefill": ServingFunction(Prefill, feeds, example, portable=True),
        "step": ServingFunction(Step, StepFeeds, portable=True, follows="prefill"),
    }


def _Named(state: NestedMap) -> Tensors:
    return {FeedName(key): x for key, x in state.FlattenItems() if tf.is_tensor(x)}


def FeedName(key: str) -> str:
    """The key of a nested tensor as a name: `cache[0].key` as `cache_0_key`."""
    return re.sub(r"\W+", "_", key).strip("_")


class Subgraph(tuple[Tensors, Tensors]):
    """Lingvo's `(fetches, feeds)`, which also knows the function that it was built from."""

    function: ServingFunction


def AsSubgraphs(functions: Mapping[str, ServingFunction], exported: bool = True) -> Subgraphs:
    """Builds the functions whose `exported` matches on placeholders, as Lingvo's subgraphs."""
    subgraphs = {}
    for name, function in functions.items():
        if function.exported == exported:
            with tf.name_scope(name):
                feeds = {
                    key: _Placeholder(spec, function.defaults.get(key))
                    for key, spec in function.specs.items()
                }
                subgraphs[name] = Subgraph((function.Fetches(feeds), feeds))
                subgraphs[name].function = function
    return subgraphs


def _Placeholder(spec: tf.TensorSpec, default: Any) -> tf.Tensor:
    if default is None:
        return tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name)
    value = tf.constant(default, spec.dtype)
    return tf.compat.v1.placeholder_with_default(value, spec.shape, spec.name)
