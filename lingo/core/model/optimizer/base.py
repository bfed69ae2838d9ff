"""What all optimisers share: their state, and the step over every variable."""

from __future__ import annotations

import abc
import itertools
import re
from collections.abc import Container, Iterable, Sequence
from typing import Annotated, Any, NamedTuple

import tensorflow as tf

from lingo.core.base.layer import BaseLayer, Weight
from lingo.core.params import Range, nested_map

Decay = Annotated[float, Range(at_least=0, below=1)]


class VarGrad(NamedTuple):
    """A variable and its gradient."""

    var: tf.Variable
    grad: tf.Tensor | tf.IndexedSlices


class Base(BaseLayer):
    """Turns gradients into changes of the weights.

    A subclass names the state that it keeps for each variable in `_SlotSpecs`, and changes one
    variable in `_Update`.
    """

    class Params(BaseLayer.Params):
        name: str = "Base"

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._known: dict[Any, Weight] = {}
        self._state: dict[str, tf.Variable] = {}

    @property
    def state(self) -> dict[str, tf.Variable]:
        """The optimiser's own variables, under their checkpoint names."""
        return dict(self._state)

    def Prepare(self, weights: Iterable[Weight]) -> None:
        """Makes the state for these weights now, so that a checkpoint can be restored into it."""
        for weight in weights:
            if weight.variable.ref() not in self._known:
                self._known[weight.variable.ref()] = weight
                device = weight.variable.device if self.cluster.num_devices_per_split > 1 else ""
                for slot, (shape, value) in self._SlotSpecs(weight).items():
                    name, split = f"{weight.name}/{slot}", _SlotSplit(weight, shape)
                    with tf.device(device):
                        self._MakeState(name, shape, value, weight.variable.dtype, split)

    def Apply(self, lr: tf.Tensor | float, var_grad: Any, weight: Any = None) -> tf.Operation:
        """Takes one step at the rate `lr`, for a NestedMap or list of `VarGrad`.

        As in Lingvo's optimisers of these names, the batch's `weight` changes nothing.
        """
        updates = []
        for var, grad in self._PreparePairs(var_grad):
            known = self._known[var.ref()]
            slots = [self._state[f"{known.name}/{slot}"] for slot in self._SlotSpecs(known)]
            rate = tf.cast(tf.convert_to_tensor(lr, dtype_hint=var.dtype), var.dtype)
            if known.rate_multiplier != 1:
                rate *= known.rate_multiplier
            updates.append(self._Update(known, grad, rate, slots))
        with tf.control_dependencies([update for update in updates if update is not None]):
            return self._Finish()

    def _PreparePairs(self, var_grad: Any) -> list[VarGrad]:
        """Flattens `var_grad` to a list of pairs, and makes any state that they still lack."""
        pairs = [VarGrad(*pair) for pair in nested_map.Flatten(var_grad)]
        self.Prepare(Weight(_UniqueName(var, self._known), var, True) for var, _ in pairs)
        return pairs

    def _SlotSpecs(self, weight: Weight) -> dict[str, tuple[Sequence[int], float]]:
        """Maps the name of each slot of this weight to the slot's shape and initial value."""
        return {}

    @abc.abstractmethod
    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        """Changes one variable and its slots. `grad` may be a `tf.IndexedSlices`."""

    def _Finish(self) -> tf.Operation:
        """Runs after every variable's update."""
        return tf.no_op()

    def _MakeState(
        self,
        name: str,
        shape: Sequence[int],
        value: float,
        dtype: tf.DType,
        split: list[int] | None = None,
    ) -> None:
        def Initial() -> tf.Tensor:
            return tf.fill(list(shape), tf.constant(value, dtype))

        with tf.init_scope(), tf.name_scope(""):
            self._state[name] = tf.Variable(Initial, name=name, trainable=False, split=split)


def _SlotSplit(weight: Weight, shape: Sequence[int]) -> list[int] | None:
    """Returns how a slot is sharded over the mesh, or None if it is not.

    A slot that has all the axes of its weight, or all but one, is sharded along them as the weight
    is.
    """
    weight_shape = weight.variable.shape.as_list()
    for missing_axis in reversed(range(len(weight_shape) + 1)):
        if (
            weight.split
            and list(shape) == weight_shape[:missing_axis] + weight_shape[missing_axis + 1 :]
        ):
            return [*weight.split[:missing_axis], *weight.split[missing_axis + 1 :]]
    return None


def _UniqueName(var: tf.Variable, known: dict[Any, Weight]) -> str:
    """A name for a variable that no layer made. Eager ones may all be called `Variable`."""
    if var.ref() in known:
        return known[var.ref()].name
    name: str = var.name.removesuffix(":0")
    return f"{name}_{len(known)}" if any(w.name == name for w in known.values()) else name


def UnusedName(name: str, taken: Container[str]) -> str:
    """Returns `name` or, if it is taken, the first free one of `name_1`, `name_2` and so on.

    That is how TensorFlow numbers a second `beta1_power` in Lingvo's checkpoints.
    """
    stem = re.sub(r"_\d+$", "", name)
    names = itertools.chain([name], (f"{stem}_{number}" for number in itertools.count(1)))
    return next(candidate for candidate in names if candidate not in taken)
