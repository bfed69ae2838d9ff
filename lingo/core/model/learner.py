"""The learner, which turns the gradients of a task's losses into a training step."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from lingo.core import params as hyperparams
from lingo.core.base import tensors, updates
from lingo.core.base.layer import UNREGULARIZED, BaseLayer, Weight
from lingo.core.layers.grad_norm import GradNormTracker
from lingo.core.model import gradients, schedule
from lingo.core.model.gradient_combiner import GradientCombiner
from lingo.core.model.metrics import Metric, Metrics
from lingo.core.model.optimizer.base import Base, VarGrad
from lingo.core.model.optimizer.composite import CompositeOptimizer
from lingo.core.model.optimizer.standard import Adam
from lingo.core.params import NonNegative, ParamsError, UnusedParams
from lingo.core.params.nested_map import NestedMap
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
    grad_norm_tracker: GradNormTracker.Params | None = None
    """Takes the gradients as zero when their norm is far above its moving average."""
    bprop_variable_filter: str | None = None
    """Trains only the variables whose names this regular expression finds."""
    bprop_variable_exclusion: str | None = None
    """Freezes the variables whose names this regular expression finds."""

    def _UnusedParams(self) -> UnusedParams:
        if _HasOwnRates(self.optimizer):
            yield (
                ["learning_rate", "lr_schedule"],
                "a CompositeOptimizer steps at the constant rates of its optimizer_map. Set those.",
            )


def _HasOwnRates(optimizer: Base.Params) -> bool:
    return issubclass(optimizer.cls, CompositeOptimizer)


class Learner(BaseLayer):
    """Regularises, clips and applies the gradients of a task's loss, or losses."""

    class Params(BaseLayer.Params, LearningParams):
        loss_name: str | list[str] | None = None
        """The metric to minimise, or several. None takes the learner's name."""
        gradient_combiner: GradientCombiner.Params | None = None
        """Makes one gradient of those of several losses. None adds them up."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.clip_gradient_norm_to_value and params.clip_gradient_single_norm_to_value:
            raise ParamsError(
                "set clip_gradient_norm_to_value or clip_gradient_single_norm_to_value, not both."
            )
        self.CreateChild("lr_schedule", params.lr_schedule)
        self.CreateChild("optimizer", params.optimizer)
        for key in ("grad_norm_tracker", "gradient_combiner"):
            if child := params.Get(key):
                self.CreateChild(key, child)
        self._var_grads: NestedMap | None = None

    @property
    def loss_names(self) -> list[str]:
        """The names of the metrics that this learner minimises."""
        names = self.params.loss_name or self.params.name
        return [names] if isinstance(names, str) else list(names)

    @property
    def has_no_rate(self) -> bool:
        """Whether the rate is 0, and neither a subclass nor the optimiser supplies another."""
        is_overridden = type(self).LearningRate is not Learner.LearningRate
        p = self.params
        return not (p.learning_rate or is_overridden or _HasOwnRates(p.optimizer))

    def Losses(self, metrics: Metrics) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Each of this learner's losses among a task's metrics, with its weight."""
        for name in self.loss_names:
            if name not in metrics:
                raise ParamsError(
                    f"The learner {self.path} minimises the metric {name!r}, but the task reports "
                    f"only {', '.join(sorted(metrics))}.{Suggest(name, metrics)}"
                )
        return [metrics[name] for name in self.loss_names]

    def Loss(self, metrics: Metrics) -> tuple[tf.Tensor, tf.Tensor]:
        """The sum of those losses, and the weight of the first."""
        (first, weight), *others = self.Losses(metrics)
        return sum((loss for loss, _ in others), first), weight

    def Select(self, weights: Sequence[Weight]) -> list[Weight]:
        """Returns the weights that this learner trains, after its filter and its exclusion."""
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

    def Combine(
        self, metrics: Metrics, vmap: NestedMap, each: Sequence[WeightGrads]
    ) -> tuple[WeightGrads, Metrics]:
        """Merges the gradients of several losses. Returns them, and the combiner's metrics.

        `each` holds the `(weight, gradient)` pairs of each loss. `vmap` holds the weights'
        variables, in the structure in which the combiner is to see them.
        """
        weights = {weight.variable.ref(): weight for pairs in each for weight, _ in pairs}
        grads = [{weight.variable.ref(): grad for weight, grad in pairs} for pairs in each]
        if not self.params.gradient_combiner:
            terms = {
                ref: [loss_grads[ref] for loss_grads in grads if ref in loss_grads]
                for ref in weights
            }
            return [(weights[ref], sum(rest, first)) for ref, (first, *rest) in terms.items()], {}
        vmap = vmap.Filter(lambda variable: variable.ref() in weights)
        given = {
            name: NestedMap(
                loss_metric=metrics[name],
                grads=vmap.Pack([loss_grads.get(variable.ref()) for variable in vmap.Flatten()]),
            )
            for name, loss_grads in zip(self.loss_names, grads, strict=True)
        }
        combined, reported = self.gradient_combiner.Combine(vmap, given)
        refs = [variable.ref() for variable in vmap.Flatten()]
        final = dict(zip(refs, combined.Flatten(), strict=True))  # A shared variable counts once.
        return [(weights[ref], grad) for ref, grad in final.items() if grad is not None], reported

    def Adjust(self, pairs: WeightGrads) -> tuple[WeightGrads, dict[str, tf.Tensor]]:
        """Regularises and clips the gradients. Returns them, and figures such as `grad_norm`."""
        pairs, figures = self._Regularize(pairs)
        figures |= self._NormAndRate(pairs)
        return self._Clip(pairs, figures["grad_norm"]), figures

    def _NormAndRate(self, pairs: WeightGrads) -> dict[str, tf.Tensor]:
        scaled = (x if w.rate_multiplier == 1 else x * w.rate_multiplier for w, x in pairs)
        norm = tf.sqrt(tensors.SumSquared(scaled))
        return {"grad_norm": norm, "learning_rate": self.LearningRate()}

    def AsMetrics(self, figures: Mapping[str, tf.Tensor]) -> Metrics:
        """Turns the figures of `Adjust` into metrics, without a learning rate that is not used."""
        unused = "learning_rate" if _HasOwnRates(self.params.optimizer) else None
        return {name: Metric(name, (x, 1)) for name, x in figures.items() if name != unused}

    def LearningRate(self) -> tf.Tensor:
        """The rate at the current step."""
        return self.params.learning_rate * self.lr_schedule.Value()

    def Step(self, pairs: WeightGrads, learning_rate: tf.Tensor) -> tf.Operation:
        """Steps the weights by gradients that `Adjust` returned."""
        return self.optimizer.Apply(learning_rate, [VarGrad(w.variable, g) for w, g in pairs])

    def _Regularize(self, pairs: WeightGrads) -> tuple[WeightGrads, dict[str, tf.Tensor]]:
        """Adds the L2 and L1 penalties' gradients. Returns the new pairs, and the penalties."""
        p, figures = self.params, {}
        penalties = (
            ("l2_loss", p.l2_regularizer_weight, tf.nn.l2_loss, tf.identity),
            ("l1_loss", p.l1_regularizer_weight, lambda w: tf.reduce_sum(tf.abs(w)), tf.sign),
        )
        for name, strength, penalty, derivative in penalties:
            if strength:
                terms = (
                    tf.cast(penalty(w.variable), tf.float32) for w, _ in pairs if w.regularized
                )
                figures[name] = strength * sum(terms, tf.constant(0.0))
                pairs = [
                    (w, grad + strength * derivative(w.variable) if w.regularized else grad)
                    for w, grad in pairs
                ]
        return pairs, figures

    def _Clip(self, pairs: WeightGrads, norm: tf.Tensor) -> WeightGrads:
        """Clips each gradient alone, and then scales all by what their global `norm` calls for."""
        p = self.params
        if limit := p.clip_gradient_single_norm_to_value:
            pairs = [(weight, tf.clip_by_norm(grad, limit)) for weight, grad in pairs]
        if not (
            p.clip_gradient_norm_to_value or p.grad_norm_to_clip_to_zero or p.grad_norm_tracker
        ):
            return pairs
        scale = tf.ones_like(norm)
        if p.clip_gradient_norm_to_value:
            scale = tf.minimum(scale, p.clip_gradient_norm_to_value / norm)
        if p.grad_norm_to_clip_to_zero:
            scale *= tf.cast(norm < p.grad_norm_to_clip_to_zero, norm.dtype)
        if p.grad_norm_tracker:
            tracker = self.grad_norm_tracker
            scale *= tf.cast(tracker.GradientScale(tracker.theta, norm), norm.dtype)
        return [(weight, grad * tf.cast(scale, grad.dtype)) for weight, grad in pairs]

    # The methods for training without a task, as Lingvo allows.

    def GetTrainableVariables(self, vmap: NestedMap) -> NestedMap:
        """The variables of `vmap` that this learner trains."""
        chosen = {weight.variable.ref() for weight in self.Select(_AsWeights(vmap))}
        return vmap.Filter(lambda variable: variable.ref() in chosen)

    def Apply(
        self,
        metrics: Metrics,
        vmap: NestedMap,
        gradient_mask: Mapping[str, tf.Tensor] | None = None,
        gradient_adjuster: Callable[[NestedMap], NestedMap] | None = None,
    ) -> tuple[list[tf.Tensor], tf.Operation, Metrics]:
        """Takes one step within `py_utils.GradientTape`, or in a graph makes the op that does.

        Args:
            metrics: `{name: (value, weight)}`, with this learner's losses among them.
            vmap: The variables, such as a layer's `vars`.
            gradient_mask: A factor for each gradient, by its variable's `name`.
            gradient_adjuster: Changes the `VarGrad`s, once their norm is taken, before clipping.

        Returns:
            The losses, the op, and metrics such as `grad_norm`.
        """
        losses, weights = [loss for loss, _ in self.Losses(metrics)], self.Select(_AsWeights(vmap))
        each = []
        for loss in losses:
            grads = gradients.OfUsersLoss(loss, [weight.variable for weight in weights])
            found = zip(weights, grads, strict=True)
            each.append([(w, tf.convert_to_tensor(grad)) for w, grad in found if grad is not None])
        pairs, reported = self.Combine(metrics, vmap, each)
        pairs, figures = self._Regularize(pairs)
        if gradient_mask:
            pairs = [(weight, grad * gradient_mask[weight.variable.name]) for weight, grad in pairs]
        figures |= self._NormAndRate(pairs)
        if gradient_adjuster:
            adjusted = gradient_adjuster(_AsVarGrads(vmap, pairs)).Flatten()
            by_variable = {weight.variable.ref(): weight for weight in weights}
            pairs = [(by_variable[pair.var.ref()], pair.grad) for pair in adjusted]
        with updates.CollectUpdates() as average_updates:
            pairs = self._Clip(pairs, figures["grad_norm"])
        is_finite = tf.math.is_finite(figures["grad_norm"])
        pairs = [(weight, tf.where(is_finite, grad, 0)) for weight, grad in pairs]
        self._var_grads = _AsVarGrads(vmap, pairs)
        inputs = [*losses, *(grad for _, grad in pairs), *(x.value for x in average_updates)]
        with tf.control_dependencies(inputs):
            step = tf.group(
                self.Step(pairs, figures["learning_rate"]), updates.ApplyUpdates(average_updates)
            )
        return losses, step, {**reported, **self.AsMetrics(figures)}

    def GetVarGrads(self) -> NestedMap | None:
        """The `VarGrad`s that the latest `Apply` steps by, in the shape of its `vmap`."""
        return self._var_grads


def _AsWeights(vmap: NestedMap) -> list[Weight]:
    unique = {variable.ref(): variable for variable in vmap.Flatten()}.values()
    return [Weight(v.name.removesuffix(":0"), v, not hasattr(v, UNREGULARIZED)) for v in unique]


def _AsVarGrads(vmap: NestedMap, pairs: WeightGrads) -> NestedMap:
    grads = {weight.variable.ref(): grad for weight, grad in pairs}
    trained = vmap.Filter(lambda variable: variable.ref() in grads)
    return trained.Transform(lambda variable: VarGrad(variable, grads[variable.ref()]))
