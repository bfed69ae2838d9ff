"""An example: a small layer, its inputs, and how to call it.

An axis is a size, or a name that inputs share. "batch" is the batch; any other name, such as "time"
or "source", is a sequence.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from lingo.core.base.layer import BaseLayer

BATCH = "batch"

Array = npt.NDArray[Any]
Axis = int | str


class Input(abc.ABC):
    """A tensor that the layer is called with. Floats come in the dtype that it computes in."""

    def __init__(self, *axes: Axis) -> None:
        self.axes = axes

    @abc.abstractmethod
    def Draw(self, shape: Sequence[int], rng: np.random.Generator) -> Array:
        """Returns a value of this shape for the input."""

    def Junk(self, value: Array, filler: float) -> Array:
        """Returns the junk to put into the padded frames of `value`."""
        return value


class Floats(Input):
    """Standard normal numbers: `Floats("batch", "time", 4)`. Gradients are taken for these."""

    def Draw(self, shape: Sequence[int], rng: np.random.Generator) -> Array:
        return rng.standard_normal(shape, np.float32)

    def Junk(self, value: Array, filler: float) -> Array:
        return value + np.float32(filler)


class Ids(Input):
    """int32 ids from 0 up to `below`: `Ids("time", "batch", below=10)`."""

    def __init__(self, *axes: Axis, below: int) -> None:
        super().__init__(*axes)
        self.below = below

    def Draw(self, shape: Sequence[int], rng: np.random.Generator) -> Array:
        return rng.integers(self.below, size=shape, dtype=np.int32)

    def Junk(self, value: Array, filler: float) -> Array:
        return np.asarray((value + 1) % self.below)


class Paddings(Input):
    """1 in padded frames and 0 elsewhere: `Paddings("batch", "time")`.

    It marks those frames in every input and output that has its named axes. The first row is
    whole, and each later one shorter. With no sequence axis, as in an RNN cell's
    `Paddings("batch", 1)`, the last row is padded.
    """

    def __init__(self, *axes: Axis) -> None:
        super().__init__(*axes)
        names = [axis for axis in axes if isinstance(axis, str)]
        if BATCH not in names or len(names) > 2 or not set(axes) <= {*names, 1}:
            raise ValueError(
                f'Paddings needs a "batch" axis, at most one sequence, and otherwise 1s: {axes}.'
            )
        self.sequence = next((name for name in names if name != BATCH), None)

    def Draw(self, shape: Sequence[int], rng: np.random.Generator) -> Array:
        index, size = (dict(zip(self.axes, x, strict=True)) for x in (np.indices(shape), shape))
        if self.sequence is None:
            return np.asarray(index[BATCH] == size[BATCH] - 1, np.float32)
        lengths = np.ceil(size[self.sequence] * (1 - index[BATCH] / size[BATCH]) - 0.5)
        return np.asarray(index[self.sequence] >= np.maximum(lengths, 1), np.float32)


class Given(Input):
    """An array of the caller's, such as segment ids: `Given(ids, "batch", "time")`.

    It is never replaced by junk, nor differentiated. With no axes named it is used as it is.
    """

    def __init__(self, value: npt.ArrayLike, *axes: Axis) -> None:
        array = np.asarray(value)
        narrow = {"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype)
        self.value = array.astype(narrow)
        super().__init__(*(axes or array.shape))

    def Draw(self, shape: Sequence[int], rng: np.random.Generator) -> Array:
        if self.value.shape != tuple(shape):
            raise ValueError(
                f"Given has shape {list(self.value.shape)}, but its axes {list(self.axes)} are "
                f"{list(shape)}. Set the example's sizes."
            )
        return self.value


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
