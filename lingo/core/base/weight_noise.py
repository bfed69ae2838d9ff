"""Noise on a layer's weights while it trains, which Lingvo calls variational noise."""

from __future__ import annotations

from typing import Literal

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.params import Count, NonNegative, Params, ParamsError, UnusedParams


class WeightNoise(Params):
    """A layer's `vn`. The noise is a function of the step, so a resumed run repeats it."""

    scale: NonNegative | None = None
    """The deviation of the noise."""
    global_vn: bool = False
    """Adds noise to `theta`, once for each pass."""
    per_step_vn: bool = False
    """Adds new noise at each call of a softmax, or of `AddVN` with `per_step`."""
    seed: int | None = None
    """Changes the numbers. At step 0 those of `global_vn` are then Lingvo's first."""
    use_uniform_noise: bool = False
    """Draws from a range as wide as `scale`, and not from a normal distribution."""
    weight_norm_type: Literal["L2", "Linf", "PerChannelLinf"] | None = None
    """Multiplies the noise by the weight's root mean square, its peak, or each column's peak."""
    weight_norm_stop_grad: bool = True
    """Lets no gradient flow through that factor."""
    start_step: Count = 0
    """The step at which the noise starts."""

    @property
    def is_on(self) -> bool:
        return self.global_vn or self.per_step_vn

    def _UnusedParams(self) -> UnusedParams:
        if not self.is_on:
            keys = ["seed", "use_uniform_noise", "weight_norm_type", "weight_norm_stop_grad"]
            yield ["scale", "start_step", *keys], "there is no weight noise. Set vn.global_vn."


def Add(
    noise: WeightNoise, x: tf.Tensor, path: str, per_step: bool, is_first_axis_channels: bool
) -> tf.Tensor:
    """`x` with noise, if that of this kind is on. `path` names the layer that draws it."""
    if not (noise.per_step_vn if per_step else noise.global_vn):
        return x
    if noise.scale is None:
        raise ParamsError("VN scale must be set: give vn.scale a value, or turn the noise off.")
    x = tf.convert_to_tensor(x)
    seed = random_streams.NextSeed(f"{path}/vn", noise.seed, shared=True)
    if noise.seed is not None and not per_step:
        seed = random_streams.MatchLingvoAtStepZero(seed, noise.seed)
    dtype = tf.float64 if x.dtype == tf.float64 else tf.float32
    if noise.use_uniform_noise:
        draws = random_streams.Uniform(tf.shape(x), seed, dtype) - 0.5
    else:
        draws = random_streams.Normal(tf.shape(x), seed, dtype)
    scale = tf.cast(noise.scale, x.dtype)
    if noise.weight_norm_type:
        norm = _Norm(x, noise.weight_norm_type, is_first_axis_channels)
        scale *= tf.stop_gradient(norm) if noise.weight_norm_stop_grad else norm
    if noise.start_step:
        step = random_streams.GetGlobalStep()
        if step is None:
            raise ParamsError("vn.start_step needs a step. Call this within GlobalStepContext.")
        scale *= tf.cast(step >= noise.start_step, x.dtype)
    return x + scale * tf.cast(draws, x.dtype)


def _Norm(x: tf.Tensor, kind: str, is_first_axis_channels: bool) -> tf.Tensor:
    """Returns the root mean square for L2, or the largest magnitude: overall or per channel."""
    if kind == "L2":
        # The floor keeps the gradient finite for a weight of zeros.
        return tf.sqrt(tf.maximum(tf.reduce_mean(tf.square(x)), 1e-30))
    if kind == "Linf":
        return tf.reduce_max(tf.abs(x))
    if is_first_axis_channels:
        return tf.reduce_max(tf.abs(x), list(range(1, x.shape.rank)), keepdims=True)
    return tf.reduce_max(tf.abs(x), 0, keepdims=True)
