"""Adafactor."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.base.layer import Weight
from lingo.core.model.optimizer.base import Base, Decay
from lingo.core.params import Count, ParamsError, Positive, Size, UnusedParams
from lingo.errors import UserError

_MIN_SQUARE = 1e-30
_MIN_PARAMETER_SCALE = 1e-3


class XLAShardingAdafactor(Base):
    """Adafactor (Shazeer and Stern, 2018), which keeps a matrix's second moments as two vectors.

    Its decay follows the global step.
    """

    class Params(Base.Params):
        name: str = "Adafactor"
        beta1: Decay = 0.0
        """The decay of a moving mean of the steps. 0 keeps none."""
        beta2: Decay = 0.999
        """The decay of the mean squared gradient, which is corrected for its start at 0."""
        decay_exponent_pow: Positive | None = None
        """Replaces `beta2`: at step t, counted from 1, the decay is `1 - t **
        -decay_exponent_pow`."""
        decay_exponent_offset: Count = 0
        """The global step from which `decay_exponent_pow` counts its steps, as when fine-tuning."""
        clipping_threshold: Positive | None = None
        """Limits the root mean square of a variable's step, before it is scaled by the rate."""
        multiply_by_parameter_scale: bool = True
        """Multiplies the rate by the variable's root mean square, taken to be at least 0.001."""
        factored: bool = True
        """False keeps a second moment for every weight."""
        min_dim_size_to_factor: Size = 128
        """A variable is factored only if two of its axes are at least this long."""
        cond_is_finite: bool = False
        """Leaves a variable and its state alone at a step that would put NaN or Inf in them."""

        def _UnusedParams(self) -> UnusedParams:
            if self.decay_exponent_pow is not None:
                yield ["beta2"], "decay_exponent_pow replaces it. Make that None."
            if not self.factored:
                yield (
                    ["min_dim_size_to_factor"],
                    "nothing is factored. Set the optimiser's factored.",
                )

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.decay_exponent_offset and params.decay_exponent_pow is None:
            raise ParamsError("decay_exponent_offset has no effect without decay_exponent_pow.")

    def _FactoredAxes(self, shape: tf.TensorShape) -> list[int]:
        """Returns the two longest axes, or [] if a variable of this shape is not factored."""
        p = self.params
        axes = [axis for axis, size in enumerate(shape) if size >= p.min_dim_size_to_factor]
        axes.sort(key=lambda axis: -shape[axis])
        return axes[:2] if p.factored and len(axes) >= 2 else []

    def _SlotSpecs(self, weight: Weight) -> dict[str, tuple[Sequence[int], float]]:
        """Lists the moving mean of the steps, if `beta1` is set, and then the second moments."""
        shape = weight.variable.shape
        shapes = [[*shape[:axis], *shape[axis + 1 :]] for axis in self._FactoredAxes(shape)]
        shapes = ([list(shape)] if self.params.beta1 else []) + (shapes or [list(shape)])
        return {f"Adafactor_{i}" if i else "Adafactor": (s, 0.0) for i, s in enumerate(shapes)}

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        p, var = self.params, weight.variable
        grad = tf.convert_to_tensor(grad)
        moments, inverse_root = self._SecondMoments(grad, slots[1:] if p.beta1 else slots)
        step = grad * inverse_root
        if p.clipping_threshold is not None:
            lr /= tf.maximum(_Rms(step) / p.clipping_threshold, 1)
        if p.multiply_by_parameter_scale:
            lr *= tf.maximum(_Rms(var), _MIN_PARAMETER_SCALE)
        step *= lr
        if p.beta1:
            step = p.beta1 * slots[0] + (1 - p.beta1) * step
        targets, values = [var, *slots], [var - step, *([step] if p.beta1 else []), *moments]
        if p.cond_is_finite:
            is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in values])
            values = [tf.where(is_finite, x, old) for x, old in zip(values, targets, strict=True)]
        return tf.group(
            [target.assign(x, read_value=False) for target, x in zip(targets, values, strict=True)]
        )

    def _SecondMoments(
        self, grad: tf.Tensor, slots: list[tf.Variable]
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the slots' next values, and 1/√ of the mean squared gradient they estimate."""
        axes, share = self._FactoredAxes(grad.shape), tf.cast(self._OneMinusDecay(), grad.dtype)
        square = tf.square(grad) + _MIN_SQUARE
        seen = [tf.reduce_mean(square, axis) for axis in axes] or [square]
        moments = [(1 - share) * old + share * new for old, new in zip(slots, seen, strict=True)]
        if not axes:
            return moments, tf.math.rsqrt(moments[0])
        rows, columns = moments
        # The paper's mean is over the second factored axis. Lingvo's is over the last that is left.
        rows /= tf.reduce_mean(rows, axis=-1, keepdims=True)
        rows, columns = tf.expand_dims(rows, axes[0]), tf.expand_dims(columns, axes[1])
        return moments, tf.math.rsqrt(rows) * tf.math.rsqrt(columns)

    def _OneMinusDecay(self) -> tf.Tensor:
        """Returns the weight that this step's squared gradient gets in the second moments."""
        p, step = self.params, random_streams.GetGlobalStep()
        if step is None:
            raise UserError(
                "XLAShardingAdafactor needs the step, and there is no global step. Call Apply "
                "within py_utils.GlobalStepContext(step)."
            )
        t = tf.cast(tf.maximum(step - p.decay_exponent_offset, 0) + 1, tf.float64)
        if p.decay_exponent_pow is not None:
            return t**-p.decay_exponent_pow
        return (1 - p.beta2) / (1 - tf.constant(p.beta2, tf.float64) ** t)


def _Rms(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_mean(tf.square(x)))
