"""Detects spikes in the norm of the gradients."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import updates
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.params import NonNegative, Probability
from lingo.core.params.nested_map import NestedMap

_MIN_WEIGHT_TO_REJECT = 0.75
_EPSILON = 1e-6


class GradNormTracker(BaseLayer):
    """Keeps the moving mean and deviation of log(1 + norm), and rejects a norm far above them.

    Give it to a learner as `train.grad_norm_tracker`. A norm enters the averages capped at the
    limit, and none is rejected until they have three quarters of their weight.
    """

    class Params(BaseLayer.Params):
        decay: Probability = 0.995
        """How much of the averages each step keeps."""
        clip_threshold: NonNegative = 4.0
        """The limit lies this many deviations above the mean."""
        grad_norm_lower_cap: NonNegative = 0.01
        """A smaller norm counts as this."""
        grad_norm_clip_cap_min: NonNegative = 0.0
        """The limit is at least this."""
        dry_run: bool = False
        """Counts in `total_rejections`, but rejects nothing."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        for name in ("log_mean", "log_mean_squared", "total_weight", "total_rejections"):
            scalar = WeightParams([], WeightInit.Constant(0.0), tf.float32)
            self.CreateVariable(name, scalar, trainable=False)

    def GradientScale(
        self, theta: NestedMap, grad_norm: tf.Tensor, has_nan: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns 0 if the norm is rejected, else 1. The training step updates the averages."""
        p, variables = self.params, self.vars
        norm = tf.maximum(tf.cast(grad_norm, tf.float32), p.grad_norm_lower_cap)
        is_nan = tf.math.is_nan(norm) if has_nan is None else tf.math.is_nan(norm) | has_nan
        weight = theta.total_weight + _EPSILON
        mean = theta.log_mean / weight
        deviation = tf.sqrt(tf.maximum(theta.log_mean_squared / weight - mean**2, _EPSILON))
        limit = tf.math.expm1(mean + p.clip_threshold * deviation)
        limit = tf.maximum(limit, p.grad_norm_clip_cap_min)
        is_spike = (norm > limit) & (theta.total_weight > _MIN_WEIGHT_TO_REJECT)
        rejected = tf.cast(is_spike | is_nan, tf.float32)

        log = tf.math.log1p(tf.minimum(norm, limit))
        for name, value in {"log_mean": log, "log_mean_squared": log**2, "total_weight": 1}.items():
            value = tf.where(is_nan, theta[name], value)
            updates.UpdateMovingAverage(variables[name], value, p.decay)
        count = theta.total_rejections + rejected
        updates.UpdateMovingAverage(variables.total_rejections, count, decay=0)
        return tf.ones_like(rejected) if p.dry_run else 1 - rejected

    def FProp(
        self, theta: NestedMap, grad_norm: tf.Tensor, has_nan: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns `GradientScale` and updates the averages at once, for a custom training loop."""
        with updates.CollectUpdates() as averages:
            scale = self.GradientScale(theta, grad_norm, has_nan)
        with tf.control_dependencies([scale, *(update.value for update in averages)]):
            moved = updates.ApplyUpdates(averages)
        with tf.control_dependencies([moved]):
            return tf.identity(scale)
