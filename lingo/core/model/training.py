"""A task's training step: from a batch to gradients, and from those to new weights."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from lingo.core import left_out
from lingo.core.base import compilation, random_streams, updates
from lingo.core.base.layer import BaseLayer, Weight
from lingo.core.devices import cluster_factory
from lingo.core.model import gradients
from lingo.core.model.averages import WeightAverages
from lingo.core.model.gradients import LossGradients, PassResult
from lingo.core.model.learner import Learner
from lingo.core.model.metrics import Metric, Metrics
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap

DIVERGED = "has_nan_or_inf"
"""A step's metric: 1 if the step was not taken because something was not finite."""

Step = tuple[Metrics, tf.Operation]
"""A step's metrics, and the op that takes it. In a session, fetching the metrics does not."""

_Change = Callable[[], tf.Operation]

_FIRST_SCALE = 2.0**15
_MAX_SCALE = 2.0**24
_STEPS_TO_GROW = 2000

_LINGVOS_HOOKS = {
    "AdjustGradients",
    "ApplyPostTrainingLoop",
    "ComputeGradients",
    "ComputeLosses",
    "GetBpropVariableFilters",
    "GetInputBatch",
    "GetOptimizer",
    "PostEmaUpdate",
    "PostTrainingLoop",
    "PostTrainingStepUpdate",
    "ProcessFPropResults",
    "ScaleGradients",
}
"""Methods that Lingvo calls while it trains, and lingo does not."""


class Trainable(Protocol):
    """What a step needs of a `BaseTask`."""

    learners: Sequence[Learner]
    unfrozen_weights: list[Weight]
    global_step: tf.Variable
    ema: WeightAverages | None

    @property
    def params(self) -> Any: ...
    @property
    def _is_evaluating_by_default(self) -> bool: ...
    @property
    def vars(self) -> NestedMap: ...
    def Layers(self) -> Iterator[BaseLayer]: ...
    def Forward(self, input_batch: NestedMap) -> tuple[Metrics, Any]: ...
    def FixShapesIfCompiled(self, input_batch: NestedMap) -> NestedMap: ...


class LossScale:
    """Dynamic loss scaling, which keeps small float16 gradients from rounding to zero.

    The scale halves when the gradients overflow, and doubles after many steps in which they do not.
    """

    def __init__(self) -> None:
        with tf.init_scope(), tf.name_scope(""):
            self.value = tf.Variable(_FIRST_SCALE, name="loss_scale", trainable=False)
            self._good_steps = tf.Variable(
                0, dtype=tf.int64, name="loss_scale_good_steps", trainable=False
            )

    @property
    def state(self) -> dict[str, tf.Variable]:
        """The variables, under their checkpoint names."""
        return {"loss_scale": self.value, "loss_scale_good_steps": self._good_steps}

    def Update(self, overflowed: bool) -> tf.Operation:
        if overflowed:
            return tf.group(self.value.assign(self.value / 2), self._good_steps.assign(0))
        good_steps = (self._good_steps + 1) % _STEPS_TO_GROW
        grown = tf.minimum(self.value * tf.where(tf.equal(good_steps, 0), 2.0, 1.0), _MAX_SCALE)
        return tf.group(self.value.assign(grown), self._good_steps.assign(good_steps))


class Training:
    """The learners of one task, with the weights that each trains."""

    def __init__(self, task: Trainable) -> None:
        self._task = task
        self._learners = task.learners
        self._weights: list[list[Weight]] = [
            one.Select(task.unfrozen_weights) for one in self._learners
        ]
        self._loss_scale: LossScale | None = None
        self.per_example: Any = None
        """The per-example tensors of the latest pass, if it was on a single batch."""

    @property
    def weights(self) -> list[Weight]:
        """The weights that any of the learners trains."""
        return [weight for chosen in self._weights for weight in chosen]

    @property
    def num_losses(self) -> int:
        """How many gradients a pass takes: one for each loss of each learner."""
        return sum(len(learner.loss_names) for learner in self._learners)

    def Prepare(self) -> None:
        """Makes the optimisers' state, which a task that only evaluates never needs."""
        _RefuseLingvosHooks(self._task)
        for learner, weights in zip(self._learners, self._weights, strict=True):
            learner.optimizer.Prepare(weights)
        if not self._loss_scale and any(x.fprop_dtype == tf.float16 for x in self._task.Layers()):
            self._loss_scale = LossScale()

    @property
    def state(self) -> dict[str, tf.Variable]:
        """The variables of the optimisers and the loss scale, under their checkpoint names."""
        state = self._loss_scale.state if self._loss_scale else {}
        for learner in self._learners:
            prefix = f"{learner.params.name}/" if len(self._learners) > 1 else ""
            state |= {prefix + name: var for name, var in learner.optimizer.state.items()}
        return state

    def Take(self, read_batch: Callable[[], NestedMap], count: int) -> Step:
        """Takes one step on the accumulated gradients of `count` batches."""
        with self.Stepping():
            return self.Apply(gradients.Accumulate(lambda: self.Pass(read_batch()), count))

    def TakeFrom(self, metrics: Metrics, average_updates: list[updates.Update]) -> Step:
        """Takes one step from a forward pass that is in the graph already."""
        self.Prepare()

        def Differentiate(loss: tf.Tensor, variables: Any, scale: tf.Tensor | None) -> Any:
            return tf.gradients(loss, variables, scale)

        with random_streams.GlobalStepContext(self._task.global_step.read_value()):
            return self.Apply(
                PassResult(metrics, self.Gradients(metrics, Differentiate), average_updates)
            )

    # The parts of a step, for those who spread it over several devices.

    @contextlib.contextmanager
    def Stepping(self, step: tf.Tensor | None = None) -> Iterator[None]:
        """Enters the context in which the other parts run, at `step` or else the global step."""
        self.Prepare()
        task = self._task
        is_held_out = task._is_evaluating_by_default
        with (
            random_streams.GlobalStepContext(
                task.global_step.read_value() if step is None else step
            ),
            compilation.Fusing(task.params.train.fuse_kernels),
            cluster_factory.SetEval(False) if is_held_out else contextlib.nullcontext(),
        ):
            yield

    def Pass(self, batch: NestedMap) -> PassResult:
        """Runs the forward and the backward pass on one batch."""
        batch = self._task.FixShapesIfCompiled(batch)

        def Run() -> tuple[Metrics, Any, list[LossGradients]]:
            with tf.GradientTape(persistent=self.num_losses > 1) as tape:
                metrics, per_example = self._task.Forward(batch)
            return metrics, per_example, self.Gradients(metrics, tape.gradient)

        with updates.CollectUpdates() as average_updates:
            # Compiling both passes as one lets XLA choose what to keep between them.
            is_compiled = self._task.params.jit_compile
            metrics, self.per_example, losses = compilation.Compiled(Run) if is_compiled else Run()
        return PassResult(metrics, losses, average_updates)

    def Gradients(
        self, metrics: Metrics, differentiate: Callable[..., Any], whole: Metrics | None = None
    ) -> list[LossGradients]:
        """Returns the gradients of each loss of each learner.

        If `metrics` covers only a part of a batch, `whole` holds the whole batch's metrics. The
        gradients are then scaled so that those of all parts add up to the whole batch's.
        """
        results = []
        losses = [
            (learner, weights, index, loss)
            for learner, weights in zip(self._learners, self._weights, strict=True)
            for index, loss in enumerate(_LossesOf(learner, metrics))
        ]
        for learner, weights, index, (loss, loss_weight) in losses:
            scale = tf.cast(self._loss_scale.value + 0, loss.dtype) if self._loss_scale else None
            output_gradient, weight_fraction = scale, None
            if whole is not None:
                own_weight = loss_weight
                loss_weight = _LossesOf(learner, whole)[index][1]
                weight_fraction = tf.math.divide_no_nan(own_weight, loss_weight)
                output_gradient = weight_fraction if scale is None else weight_fraction * scale
            variables = [weight.variable for weight in weights]
            grads = differentiate(loss, variables, output_gradient) if weights else []
            reached = [weight for weight, g in zip(weights, grads, strict=True) if g is not None]
            if not reached:
                raise ParamsError(
                    f"The loss of {learner.path} depends on no variable that it may train. Check "
                    "its bprop_variable_filter, and that the layers read their weights from theta."
                )
            dense = [tf.convert_to_tensor(grad) for grad in grads if grad is not None]
            if scale is not None:
                dense = [grad / tf.cast(scale, grad.dtype) for grad in dense]
            if weight_fraction is not None:
                dense = _ZeroNonFiniteIfNoWeight(dense, weight_fraction)
            results.append(LossGradients(reached, dense, loss_weight))
        return results

    def Apply(self, result: PassResult, *, counts: bool = True) -> Step:
        """Applies a pass's changes if all is finite. With `counts`, it advances `global_step`."""
        task, metrics = self._task, dict(result.metrics)
        changes: list[_Change] = []
        values, norms = [update.value for update in result.updates], []
        average_updates = list(result.updates)
        pairs_by_loss = (
            list(zip(loss.weights, loss.grads, strict=True)) for loss in result.gradients
        )
        for learner in self._learners:
            learner_pairs = [next(pairs_by_loss) for _ in learner.loss_names]
            pairs, reported = learner.Combine(metrics, task.vars, learner_pairs)
            with updates.CollectUpdates() as tracked:
                pairs, figures = learner.Adjust(pairs)
            average_updates += tracked
            changes.append(functools.partial(learner.Step, pairs, figures["learning_rate"]))
            values += [learner.Loss(metrics)[0], figures["learning_rate"]]
            norms.append(figures["grad_norm"])
            suffix = f"/{learner.params.name}" if len(self._learners) > 1 else ""
            metrics |= {name + suffix: pair for name, pair in learner.AsMetrics(figures).items()}
            metrics |= {name + suffix: Metric(name, pair) for name, pair in reported.items()}
        changes.append(functools.partial(updates.ApplyUpdates, average_updates))
        if task.ema:
            changes.append(functools.partial(task.ema.Update, random_streams.GetGlobalStep()))
        count_step = functools.partial(task.global_step.assign_add, int(counts), read_value=False)

        is_finite = _AreFinite(values + norms)
        outcomes: list[tuple[tf.Tensor, list[_Change]]] = [(is_finite, [*changes, count_step])]
        if scale := self._loss_scale:
            metrics["loss_scale"] = Metric("loss_scale", (scale.value + 0, 1))
            outcomes[0][1].append(functools.partial(scale.Update, overflowed=False))
            # At a scale of 1, an overflow is not caused by the scaling.
            is_overflow = ~is_finite & _AreFinite(values) & (metrics["loss_scale"][0] > 1)
            skip = functools.partial(scale.Update, overflowed=True)
            outcomes.append((is_overflow, [skip, count_step]))
        diverged = Metric(DIVERGED, (~tf.reduce_any([test for test, _ in outcomes]), 1))
        # `diverged` depends on every gradient, so no weight changes while one is being computed.
        with tf.control_dependencies([diverged[0]]):
            done = [_RunInOrderIf(test, changes) for test, changes in outcomes]
        return metrics | {DIVERGED: diverged}, tf.group(done)


def _RefuseLingvosHooks(task: Trainable) -> None:
    for cls in dict.fromkeys(map(type, task.Layers())):
        for method, explanation in left_out.UncalledOverrides(cls, lambda x: x in _LINGVOS_HOOKS):
            raise ParamsError(f"Training would never call {method}. {explanation}")


def _LossesOf(learner: Learner, metrics: Metrics) -> Sequence[tuple[tf.Tensor, tf.Tensor]]:
    """Returns a learner's losses. A single one comes from `Loss`, which a subclass may override."""
    return learner.Losses(metrics) if len(learner.loss_names) > 1 else [learner.Loss(metrics)]


def _ZeroNonFiniteIfNoWeight(grads: list[tf.Tensor], part: tf.Tensor) -> list[tf.Tensor]:
    """Zeroes the gradients' NaNs and infinities if this part of the batch has no weight.

    Rows that are all padding may have a loss of 0/0, although the whole batch does not.
    """

    def Cleaned() -> list[tf.Tensor]:
        return [tf.where(tf.math.is_finite(grad), grad, tf.zeros_like(grad)) for grad in grads]

    return list(tf.cond(tf.equal(part, 0), Cleaned, lambda: grads))


def _AreFinite(tensors: Iterable[tf.Tensor]) -> tf.Tensor:
    return functools.reduce(operator.and_, (tf.reduce_all(tf.math.is_finite(x)) for x in tensors))


def _RunInOrderIf(test: tf.Tensor, changes: Iterable[_Change]) -> tf.Tensor:
    """If `test` holds, runs the changes strictly in order, which a graph does not do by itself."""

    def InOrder() -> tf.Tensor:
        done: list[tf.Operation] = []
        for change in changes:
            with tf.control_dependencies(done):
                done = [change()]
        with tf.control_dependencies(done):
            return tf.identity(True)

    return tf.cond(tf.identity(test), InOrder, lambda: tf.constant(False))
