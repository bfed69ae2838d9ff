"""A learner: one loss, the variables that it trains, and how their gradients become a step."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf

from lingo.core import params as hyperparams
from lingo.core.base import tensors
from lingo.core.base.layer import BaseLayer, Weight
from lingo.core.model import schedule
from lingo.core.model.metrics import Metrics
from lingo.core.model.optimizer.base import Base, VarGrad
from lingo.core.model.optimizer.standard import Adam
from lingo.core.params import NonNegative, ParamsError
from lingo.errors import Suggest

__all__ = ["Learner"]

WeightGrads = Sequence[tuple[Weight, tf.Tensor]]


class LearningParams(hyperparams.Params):
    """The settings that a Learner and a task's `train` group have in common."""

    learning_rate: NonNegative = 0.0
    """The rate, which `lr_schedule` multiplies."""
    lr_schedule: schedule.BaseSchedule.Params = schedule.ContinuousSchedule.Params()
    """A factor for each step."""
    optimizer: Base.Params = Adam.Params()
    """How gradients change the weights."""
    l1_regularizer_weight: NonNegative | None = None
    """Adds the gradient of this times Σ|w|."""
    l2_regularizer_weight: NonNegative | None = None
    """Adds the gradient of this times Σw²/2."""
    clip_gradient_norm_to_value: NonNegative = 0.0
    """Scales all gradients down together to at most this norm. 0 is off."""
    clip_gradient_single_norm_to_value: NonNegative = 0.0
    """Scales each variable's gradient down to at most this norm. 0 is off."""
    grad_norm_to_clip_to_zero: NonNegative = 0.0
    """Takes the gradients as zero when their norm reaches this. 0 is off."""
    bprop_variable_filter: str | None = None
    """Trains only the variables whose names this regular expression finds."""
    bprop_variable_exclusion: str | None = None
    """Freezes the variables whose names this regular expression finds."""


class Learner(BaseLayer):
    """Regularises, clips and applies the gradients of one of a task's metrics."""

    class Params(BaseLayer.Params, LearningParams):
        loss_name: str | None = None
        """The metric to minimise. None takes the learner's name."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.clip_gradient_norm_to_value and params.clip_gradient_single_norm_to_value:
            raise ParamsError(
                "set clip_gradient_norm_to_value or clip_gradient_single_norm_to_value, not both."
            )
        self.CreateChild("lr_schedule", params.lr_schedule)
        self.CreateChild("optimizer", params.optimizer)

    def Loss(self, metrics: Metrics) -> tuple[tf.Tensor, tf.Tensor]:
        """This learner's loss among a task's metrics, and its weight."""
        name = self.params.loss_name or self.params.name
        if name not in metrics:
            raise ParamsError(
                f"The learner {self.path} minimises the metric {name!r}, but the task reports only "
                f"{', '.join(sorted(metrics))}.{Suggest(name, metrics)}"
            )
        return metrics[name]

    def Select(self, weights: Sequence[Weight]) -> list[Weight]:
        """The weights that this learner trains."""
        chosen = [weight for weight in weights if weight.variable.trainable]
        for param, keep in (("bprop_variable_filter", True), ("bprop_variable_exclusion", False)):
            if not (pattern := self.params.Get(param)):
                continue
            try:
                found = {weight.name for weight in weights if re.search(pattern, weight.name)}
            except re.error as error:
                raise ParamsError(f"{param} is not a regular expression: {error}.") from None
            if not found:
                names = ", ".join(weight.name for weight in weights[:4])
                raise ParamsError(f"{param} {pattern!r} finds no variable. Their names: {names}...")
            chosen = [weight for weight in chosen if (weight.name in found) == keep]
        return chosen

    def Adjust(self, pairs: WeightGrads) -> tuple[WeightGrads, dict[str, tf.Tensor]]:
        """The gradients after regularising and clipping, and figures such as `grad_norm`."""
        pairs, figures = self._Regularize(pairs)
        scaled = (x if w.rate_multiplier == 1 else x * w.rate_multiplier for w, x in pairs)
        figures["grad_norm"] = tf.sqrt(tensors.SumSquared(scaled))
        figures["learning_rate"] = self.params.learning_rate * self.lr_schedule.Value()
        return self._Clip(pairs, figures["grad_norm"]), figures

    def Apply(self, pairs: WeightGrads, learning_rate: tf.Tensor) -> tf.Operation:
        """Steps the weights by gradients that `Adjust` returned."""
        return self.optimizer.Apply(learning_rate, [VarGrad(w.variable, g) for w, g in pairs])

    def _Regularize(self, pairs: WeightGrads) -> tuple[WeightGrads, dict[str, tf.Tensor]]:
        p, figures = self.params, {}
        penalties = (
            ("l2_loss", p.l2_regularizer_weight, tf.nn.l2_loss, tf.identity),
            ("l1_loss", p.l1_regularizer_weight, lambda w: tf.reduce_sum(tf.abs(w)), tf.sign),
        )
        for name, strength, penalty, slope in penalties:
            if strength:
                terms = (
                    tf.cast(penalty(w.variable), tf.float32) for w, _ in pairs if w.regularized
                )
                figures[name] = strength * sum(terms, tf.constant(0.0))
                pairs = [
                    (w, grad + strength * slope(w.variable) if w.regularized else grad)
                    for w, grad in pairs
                ]
        return pairs, figures

    def _Clip(self, pairs: WeightGrads, norm: tf.Tensor) -> WeightGrads:
        p = self.params
        if limit := p.clip_gradient_single_norm_to_value:
            pairs = [(weight, tf.clip_by_norm(grad, limit)) for weight, grad in pairs]
        if not (p.clip_gradient_norm_to_value or p.grad_norm_to_clip_to_zero):
            return pairs
        scale = tf.ones_like(norm)
        if p.clip_gradient_norm_to_value:
            scale = tf.minimum(scale, p.clip_gradient_norm_to_value / norm)
        if p.grad_norm_to_clip_to_zero:
            scale *= tf.cast(norm < p.grad_norm_to_clip_to_zero, norm.dtype)
        return [(weight, grad * tf.cast(scale, grad.dtype)) for weight, grad in pairs]
