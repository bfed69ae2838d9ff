"""Different optimisers for different variables."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from lingo.core.base.layer import Weight
from lingo.core.model.optimizer.base import Base, UnusedName
from lingo.core.params import REQUIRED, NonNegative, ParamsError

_DEFAULT = "default_optimizer"


class CompositeOptimizer(Base):
    """Gives each variable the optimiser and the rate that its name selects.

    Those rates are constant: the learner's `learning_rate` and `lr_schedule` do not apply.
    """

    class Params(Base.Params):
        name: str = "CompositeOptimizer"
        optimizer_map: dict[str, tuple[Base.Params, NonNegative]] = REQUIRED
        """`{regex: (optimiser, rate)}`. A regex matches from the start of a variable's name, and
        the key `default_optimizer` takes the variables that none matches."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if _DEFAULT not in params.optimizer_map:
            raise ParamsError(f"optimizer_map needs the key {_DEFAULT}, for the other variables.")
        self._optimizers: dict[str, Base] = {}
        for index, (pattern, (optimizer, _)) in enumerate(params.optimizer_map.items()):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ParamsError(f"{pattern!r} is not a regular expression: {error}.") from None
            key = f"sub_{optimizer.cls.__name__}_{index}"
            self.CreateChild(key, optimizer)
            self._optimizers[pattern] = self._children[key]

    @property
    def state(self) -> dict[str, tf.Variable]:
        state: dict[str, tf.Variable] = {}
        for optimizer in self._optimizers.values():
            for name, variable in optimizer.state.items():
                state[UnusedName(name, state)] = variable
        return state

    def Prepare(self, weights: Iterable[Weight]) -> None:
        weights = list(weights)
        super().Prepare(weights)
        for pattern, optimizer in self._optimizers.items():
            if matching := [weight for weight in weights if self._PatternOf(weight) == pattern]:
                optimizer.Prepare(matching)

    def _PatternOf(self, weight: Weight) -> str:
        """Returns the key of `optimizer_map` that selects this weight."""
        name = f"{weight.name}:0"  # As TensorFlow spells it, which Lingvo's patterns are for.
        found = [key for key in self._optimizers if key != _DEFAULT and re.match(key, name)]
        if len(found) > 1:
            raise ParamsError(f"Variable {name} is matched {len(found)} times by regex {found}.")
        return found[0] if found else _DEFAULT

    def Apply(self, lr: tf.Tensor | float, var_grad: Any, weight: Any = None) -> tf.Operation:
        """Takes one step, at the rates of `optimizer_map` and not at `lr`."""
        pairs, steps = self._PreparePairs(var_grad), []
        for pattern, optimizer in self._optimizers.items():
            if matching := [
                x for x in pairs if self._PatternOf(self._known[x.var.ref()]) == pattern
            ]:
                steps.append(optimizer.Apply(self.params.optimizer_map[pattern][1], matching))
        return tf.group(steps)

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        raise NotImplementedError("the optimisers of optimizer_map change the variables.")
