"""Learning-rate schedules: functions of the step that multiply `learning_rate`."""

from __future__ import annotations

import abc
import itertools
import math
from typing import Annotated, Literal

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.base.layer import BaseLayer
from lingo.core.params import (
    REQUIRED,
    Count,
    NonNegative,
    ParamsError,
    Positive,
    Probability,
    Range,
    Size,
    UnusedParams,
)
from lingo.core.params.trees import AllParams

__all__ = [
    "AnnealingSchedule",
    "BaseSchedule",
    "CombinedMinimumSchedule",
    "Constant",
    "ConstantOne",
    "ContinuousSchedule",
    "CosineSchedule",
    "CycleSchedule",
    "ExponentialSchedule",
    "LinearRampupCosineSchedule",
    "LinearRampupExponentialDecayScaledByNumSplitSchedule",
    "LinearSchedule",
    "PiecewiseConstantSchedule",
    "PolynomialSchedule",
    "SqrtDecay",
    "StepwiseExponentialSchedule",
    "TransformerSchedule",
]


class BaseSchedule(BaseLayer):
    """A schedule. A subclass implements `_At`, or `Value` itself."""

    class Params(BaseLayer.Params):
        name: str = "LRSched"

    def Value(self, step: tf.Tensor | int | None = None) -> tf.Tensor:
        """The factor at `step`, or at the global step."""
        # In float32, steps past 16 million would round across a boundary.
        return tf.cast(self._At(tf.cast(self.GetStep(step), tf.float64)), self.params.dtype)

    def GetStep(self, step: tf.Tensor | int | None = None) -> tf.Tensor | int:
        """`step`, or for None the global step."""
        step = random_streams.GetGlobalStep() if step is None else step
        if step is None:
            raise ValueError("There is no global step here: pass Value() a step.")
        return step

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        """The factor at a float64 step."""
        raise NotImplementedError(f"{type(self).__name__} implements neither _At nor Value.")


def _Progress(step: tf.Tensor, start: float, end: float) -> tf.Tensor:
    """Rises linearly from 0 at `start` to 1 at `end`, and is constant outside them."""
    if end <= start:
        return tf.cast(step >= end, step.dtype)
    return tf.clip_by_value((step - start) / (end - start), 0, 1)


def _Line(progress: tf.Tensor, first: float, last: float) -> tf.Tensor:
    return first + (last - first) * progress


def _Cosine(progress: tf.Tensor, first: float, last: float) -> tf.Tensor:
    return _Line((1 - tf.cos(math.pi * progress)) / 2, first, last)


class Constant(BaseSchedule):
    """The same at every step."""

    class Params(BaseSchedule.Params):
        value: float = 1.0
        """The factor."""

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        return tf.constant(self.params.value, tf.float64)


class ConstantOne(Constant):
    """1 at every step."""


class PiecewiseConstantSchedule(BaseSchedule):
    """Steps from one value to the next at each boundary."""

    class Params(BaseSchedule.Params):
        boundaries: list[Count] = REQUIRED
        """The steps at which the next value begins, in rising order."""
        values: list[float] = REQUIRED
        """The values, in order. There must be one more of them than of `boundaries`."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if len(params.values) != len(params.boundaries) + 1:
            raise ParamsError("values must have one entry more than boundaries.")
        if any(a > b for a, b in itertools.pairwise(params.boundaries)):
            raise ParamsError(f"boundaries must rise, but are {params.boundaries}.")

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        passed = step >= tf.constant(self.params.boundaries, tf.float64)
        return tf.constant(self.params.values, tf.float64)[tf.math.count_nonzero(passed)]


class ContinuousSchedule(BaseSchedule):
    """Constant, then an exponential decay down to a floor."""

    class Params(BaseSchedule.Params):
        initial_value: float = 1.0
        """The value before the decay."""
        start_step: Count = 400000
        """When the decay starts."""
        half_life_steps: Size = 100000
        """How many steps halve the value."""
        min: NonNegative = 0.01
        """The floor, as a share of `initial_value`."""

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        p = self.params
        half_lives = tf.maximum(step - p.start_step, 0) / p.half_life_steps
        return p.initial_value * tf.maximum(0.5**half_lives, p.min)


class _BetweenPoints(BaseSchedule):
    class Params(BaseSchedule.Params):
        start: tuple[float, float] = (0, 1.0)
        """(step, value): the value up to that step."""
        limit: tuple[float, float] = (1, 1.0)
        """(step, value): the value from that step on."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.start[0] > params.limit[0]:
            raise ParamsError(f"start {params.start} must not come after limit {params.limit}.")

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        (first_step, first), (last_step, last) = self.params.start, self.params.limit
        return self._Curve(_Progress(step, first_step, last_step), first, last)

    @abc.abstractmethod
    def _Curve(self, progress: tf.Tensor, first: float, last: float) -> tf.Tensor: ...


class PolynomialSchedule(_BetweenPoints):
    """A power curve from `start` to `limit`."""

    class Params(_BetweenPoints.Params):
        power: Positive = 1
        """The exponent."""
        origin: Literal["start", "limit"] = "start"
        """The end at which the curve is flat, for a power above 1."""

    def _Curve(self, progress: tf.Tensor, first: float, last: float) -> tf.Tensor:
        p = self.params
        if p.origin == "start":
            return _Line(progress**p.power, first, last)
        return _Line((1 - progress) ** p.power, last, first)


class LinearSchedule(PolynomialSchedule):
    """A line from `start` to `limit`."""


class ExponentialSchedule(_BetweenPoints):
    """A constant rate of growth or decay from `start` to `limit`."""

    class Params(_BetweenPoints.Params):
        start: tuple[float, Positive] = (0, 1.0)
        limit: tuple[float, Positive] = (1, 0.5)

    def _Curve(self, progress: tf.Tensor, first: float, last: float) -> tf.Tensor:
        return tf.exp(_Line(progress, math.log(first), math.log(last)))


class StepwiseExponentialSchedule(BaseSchedule):
    """Multiplies the value by `decay` at regular steps."""

    class Params(BaseSchedule.Params):
        decay: Positive = 0.99
        """The factor."""
        num_steps_per_decay: Size = 1000
        """How often it applies."""

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        return self.params.decay ** (step // self.params.num_steps_per_decay)


class SqrtDecay(BaseSchedule):
    """multiplier / √max(step - offset, warmup_steps)."""

    class Params(BaseSchedule.Params):
        warmup_steps: Size = 10000
        """How long the value stays constant."""
        multiplier: float = 1.0
        """Scales the value."""
        offset: float = 0.0
        """Delays the decay by this many steps."""

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        p = self.params
        return p.multiplier * tf.math.rsqrt(tf.maximum(step - p.offset, p.warmup_steps))


class _CosineParams(BaseSchedule.Params):
    initial_value: float = 1.0
    """The top of the curve."""
    final_value: float = 0.0
    """The value from `total_steps` on."""
    total_steps: Size = 0
    """The length of the curve. Left unset in a task's `train`, it is that run's `max_steps`."""


def FollowsMaxSteps(params: BaseSchedule.Params) -> bool:
    """Whether a schedule leaves its `total_steps` unset, to follow the run's `max_steps`."""
    return isinstance(params, _CosineParams) and not params.total_steps


def ForRun(params: BaseSchedule.Params, max_steps: int) -> BaseSchedule.Params:
    """Returns the schedule with each unset `total_steps` in it set to `max_steps`."""
    if not any(map(FollowsMaxSteps, AllParams(params))):
        return params
    params = params.Copy()
    for schedule in filter(FollowsMaxSteps, AllParams(params)):
        schedule.total_steps = max(max_steps, 1)
    return params


class CosineSchedule(BaseSchedule):
    """Half a cosine wave from `initial_value` to `final_value`."""

    class Params(_CosineParams):
        cyclical: bool = False
        """Goes on after `total_steps`."""
        half_cycle: bool = True
        """When it goes on, it jumps back to the top, and does not climb the other half wave."""

        def _UnusedParams(self) -> UnusedParams:
            if not self.cyclical:
                yield ["half_cycle"], "the schedule ends at total_steps. Set its cyclical."

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        p = self.params
        progress = step / p.total_steps
        period = 1 if p.half_cycle else 2
        progress = progress % period if p.cyclical else tf.minimum(progress, 1)
        return _Cosine(progress, p.initial_value, p.final_value)


class LinearRampupCosineSchedule(BaseSchedule):
    """The lower of a linear warm-up and a cosine decay."""

    class Params(_CosineParams):
        warmup_init: float = 0
        """Where the warm-up starts."""
        warmup_steps: Count | None = 0
        """How long it takes to reach `initial_value`. None takes `warmup_share` of the curve."""
        warmup_share: Probability = 0.05
        """The share of `total_steps` that is warm-up, if `warmup_steps` is None."""
        num_splits: Count = 1
        """Multiplies the value and the pace. 0 takes the cluster's number of splits."""

        def _UnusedParams(self) -> UnusedParams:
            if self.warmup_steps is not None:
                yield ["warmup_share"], "the warm-up goes by warmup_steps. Set that to None."

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        p = self.params
        splits = p.num_splits or self.cluster.num_splits_per_client
        warmup_steps = p.warmup_steps
        if warmup_steps is None:
            warmup_steps = int(round(p.warmup_share * p.total_steps, 6))
        warmup = _Line(_Progress(step, 0, warmup_steps // splits), p.warmup_init, p.initial_value)
        decay = _Cosine(_Progress(step, 0, p.total_steps // splits), p.initial_value, p.final_value)
        return splits * tf.minimum(warmup, decay)


class LinearRampupExponentialDecayScaledByNumSplitSchedule(BaseSchedule):
    """With s splits: up to s by step warmup·s, then down from decay_start/s to decay_end/s."""

    class Params(BaseSchedule.Params):
        warmup: Count = 300
        """The length of the warm-up, for each split."""
        warmup_init: float = 1.0
        """Where it starts."""
        decay_start: Count = 70000
        """When the decay starts on one split. It always waits for the warm-up."""
        decay_end: Count = 100000
        """When the decay ends on one split."""
        min: Positive = 0.01
        """The value at the end."""
        max: Positive = 1e8
        """A cap on the value."""
        num_splits: Count = 0
        """0 takes the cluster's number of splits."""

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        p = self.params
        splits = p.num_splits or self.cluster.num_splits_per_client
        warmup_end = p.warmup * splits
        decay_start = max(warmup_end + 1, p.decay_start / splits)
        decay_end = max(decay_start + 1, p.decay_end / splits)
        warmup = _Line(_Progress(step, 0, warmup_end), p.warmup_init, splits)
        decay = splits * (p.min / splits) ** _Progress(step, decay_start, decay_end)
        return tf.minimum(tf.minimum(warmup, decay), p.max)


class TransformerSchedule(BaseSchedule):
    """A linear warm-up, then a power decay, over √model_dim (Vaswani et al., 2017)."""

    class Params(BaseSchedule.Params):
        warmup_steps: Size = 4000
        """The length of the warm-up, for each worker."""
        model_dim: Size = 512
        """The model's width."""
        worker_replicas: Size = 1
        """Multiplies `warmup_steps`."""
        decay_end: Size | None = None
        """The step from which the value stays as it is."""
        decay_factor: float = -0.5
        """The exponent of the decay."""
        start_step: Count = 0
        """How many steps of the decay count as taken already."""

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        p = self.params
        count = 1 + (step if p.decay_end is None else tf.minimum(step, p.decay_end))
        warmup = count * (p.warmup_steps * p.worker_replicas) ** (p.decay_factor - 1)
        return p.model_dim**-0.5 * tf.minimum(warmup, (count + p.start_step) ** p.decay_factor)


class AnnealingSchedule(BaseSchedule):
    """`factor` to the power of the step, down to a floor."""

    class Params(BaseSchedule.Params):
        factor: Annotated[float, Range(above=0, at_most=1)] = REQUIRED
        """What each step multiplies the value by, starting from 1."""
        lower_bound: NonNegative = REQUIRED
        """The floor."""

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        return tf.maximum(
            tf.constant(self.params.factor, tf.float64) ** step, self.params.lower_bound
        )


class _SeveralSchedules(BaseSchedule):
    class Params(BaseSchedule.Params):
        schedules: list[BaseSchedule.Params] = REQUIRED
        """The schedules."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if not params.schedules:
            raise ParamsError("schedules is empty.")
        self.CreateChildren("schedules", params.schedules)

    def _Values(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.int64)
        return tf.stack([tf.cast(one.Value(step), tf.float64) for one in self.schedules])


class CombinedMinimumSchedule(_SeveralSchedules):
    """The lowest of several schedules, such as a warm-up and a decay."""

    class Params(_SeveralSchedules.Params):
        schedules: list[BaseSchedule.Params] = [LinearSchedule.Params()]

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(self._Values(step))


class CycleSchedule(_SeveralSchedules):
    """Follows several schedules in turn, and then starts again with the first."""

    class Params(_SeveralSchedules.Params):
        steps: list[Count] = REQUIRED
        """How long each one's turn is."""
        pass_absolute_step: bool = True
        """False gives the schedules the step within the cycle."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if len(params.steps) != len(params.schedules) or not sum(params.steps):
            raise ParamsError("steps needs an entry for each of schedules, and a sum above 0.")

    def _At(self, step: tf.Tensor) -> tf.Tensor:
        p = self.params
        within = step % sum(p.steps)
        ends = tf.constant(list(itertools.accumulate(p.steps)), tf.float64)
        values = self._Values(step if p.pass_absolute_step else within)
        return values[tf.math.count_nonzero(within >= ends)]
