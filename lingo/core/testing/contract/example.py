"""An example: a small layer, and how to call it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lingo.core.base.layer import BaseLayer


@dataclasses.dataclass(frozen=True)
class Steps:
    """How to compute a sequence a few frames at a time."""

    start: Callable[..., Any]
    """`start(layer, theta, *inputs)` returns the first state. It sees the whole inputs."""
    step: Callable[..., tuple[Any, Any]]
    """`step(layer, theta, state, t, *inputs)` returns `(output, next_state)`.

    Inputs that have `axis` are cut to the `frames` from `t` on, and keep that axis. The output is
    one tensor, with or without it.
    """
    output: str = ""
    """The output of the full pass that the steps make up, such as `"[0].logits"`, or the first."""
    axis: str = "time"
    """The axis to step along."""
    frames: int = 1
    """How many frames a step takes."""


@dataclasses.dataclass(frozen=True)
class Example:
    """A layer's params with inputs that fit them.

    The axes of the outputs are not declared: they are found by changing the inputs' sizes.
    """

    params: BaseLayer.Params
    """Keep the sizes small and unlike. `name` may be left out, and `fprop_dtype` is ignored."""
    inputs: Sequence[Any]
    """The arguments after `theta`: `Floats`, `Ids`, `Paddings` and `Given`, nested at will in
    NestedMaps, lists and tuples. Anything else is passed as it is."""
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keyword arguments, which are described in the same way as `inputs`."""
    _: dataclasses.KW_ONLY
    name: str = ""
    """Tells examples of one class apart."""
    call: str | Callable[..., Any] = "FProp"
    """The method to call, or a `call(layer, theta, *inputs)` that makes several calls."""
    meta: Callable[..., Any] | None = None
    """If `call` is not FProp: a `meta(params, *shapes)` that asks FPropMeta about that call."""
    steps: Steps | None = None
    """How to step, if the layer can."""
    output_paddings: str = ""
    """If the layer moves or drops frames: the output that holds the new paddings, as `"[1]"`."""
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Sizes of named axes, where not 3 for "batch", 8 for "time" and 5 for any other."""
    waive: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The clauses that the layer does not keep, each with the reason."""

    @property
    def label(self) -> str:
        """The class, and the name if there is one: `Conv2DLayer-strided`."""
        return "-".join(filter(None, [self.params.cls.__name__, self.name]))

    def Size(self, axis: int | str) -> int:
        if isinstance(axis, int):
            return axis
        return {"batch": 3, "time": 8, **self.sizes}.get(axis, 5)
