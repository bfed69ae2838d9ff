"""The construction of a layer, and its position in the tree of layers."""

from __future__ import annotations

import abc
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from lingo.core import contexts, left_out
from lingo.core.base import calls
from lingo.core.params import InstantiableParams, ParamsError


@dataclasses.dataclass(frozen=True)
class Weight:
    """A variable, with what the learner and the checkpoint need to know of it."""

    name: str
    """Its key in a checkpoint, such as `lenet5/fc/w/var`."""
    variable: tf.Variable
    regularized: bool
    """Whether L1, L2 and weight decay apply."""
    split: tuple[int, ...] | None = None
    """The mesh axis along which each of its axes is sharded, if it is on a mesh."""
    stacked_axes: int = 0
    """How many of its first axes count the copies of a repeated layer."""
    declared_dtype: tf.DType | None = None
    """The dtype that its layer asked for, if it is frozen and stored in a narrower one."""
    rate_multiplier: float = 1.0
    """How many times the learning rate it is trained at.

    Such a weight is in larger units than the others. So the norm of all gradients, and Adam's
    epsilon, use its gradient multiplied by this.
    """


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a layer stands in its tree."""

    path: str
    """The names of the layers down to it, for messages and random streams."""
    scope: str
    """The prefix of its variables' names."""
    outer_scope: str = ""
    """`scope` without the layer's own part."""
    stack: tuple[int, ...] = ()
    """Leading axes that enclosing layers add to its variables."""
    shared: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Layers that are already built, to be used in place of its children of the same keys."""
    taken: set[str] = dataclasses.field(default_factory=set)
    """The variable names in use in the whole tree."""
    storage_dtype: Callable[[str, Sequence[int]], tf.DType | None] = lambda name, shape: None
    """Given a trainable weight's name and shape, a dtype to store it in other than its own."""
    uses_variable_scopes: bool = True
    """Whether a `tf.variable_scope` that a layer opens becomes part of its variables' names."""


def JoinNames(*names: str) -> str:
    return "/".join(filter(None, names))


# Users choose their constructors' signatures, so a parent passes its child's place this way.
_next_place: contextvars.ContextVar[Place | None] = contextvars.ContextVar("place", default=None)


def InstantiateAt(place: Place, params: InstantiableParams) -> Any:
    with contexts.Setting(_next_place, place):
        return params.Instantiate()


def Share(layer: Any, params: InstantiableParams) -> Any:
    """Returns `layer` for sharing, after checking that it was built from the same `params`."""
    if difference := params.TextDiff(layer._given_params):
        raise ParamsError(f"it shares {layer.path}, so its params must be the same:\n{difference}")
    params._UseAll()
    return layer


def _TakesTheta(member: object) -> bool:
    return inspect.isfunction(member) and [*inspect.signature(member).parameters][1:2] == ["theta"]


class LayerMeta(abc.ABCMeta, left_out.ExplainsMethods):
    """Finishes a layer once its constructor returns, and wraps the methods that take `theta`."""

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        for key, member in namespace.items():
            # That method builds a theta, so it is not a call of the layer.
            if _TakesTheta(member) and key != "AddGlobalVN":
                setattr(cls, key, calls.Wrap(member))

    def __call__(cls, params: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(params, InstantiableParams):
            raise TypeError(
                f"{cls.__name__} is built from {cls.__name__}.Params(), not {params!r}."
            )
        left_out.RefuseUncalledOverrides(cls)
        name = params.Get("name")
        outer_scope = tf.compat.v1.get_variable_scope().name
        place = _next_place.get() or Place(name, JoinNames(outer_scope, name), outer_scope)
        _next_place.set(None)
        layer: Any = object.__new__(cls)  # type: ignore[arg-type]
        layer._place, layer._variable_scope = place, outer_scope
        try:
            layer.__init__(params, *args, **kwargs)
            layer._FinishBuilding()
        except Exception as error:
            calls.AddLayerToError(error, place.path, cls)
            raise
        return layer
