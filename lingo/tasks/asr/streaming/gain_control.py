"""Causal gain control: normalises a spectrogram's level using only its past frames."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from lingo.core.base import tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.params import Size
from lingo.core.params.nested_map import NestedMap

__all__ = ["GainControl"]

# The gain never makes a frame fainter than this, so a bang cannot hide what follows it.
_MIN_RELATIVE_POWER = 3e-3
_MIN_POWER = 1e-2  # Keeps silence from being amplified. It is far below 16-bit rounding noise.
_FLOOR = 1e-5  # Bins with a smaller share of the recent power than this all look alike.


class GainControl(BaseLayer):
    """Divides each frame by the recent power, a mean in which older frames count for less.

    A louder or quieter copy of a recording therefore has the same features. They are logarithms,
    scaled to lie from about -2 to 2.
    """

    class Params(BaseLayer.Params):
        name: str = "gain_control"
        num_frames: Size = 30
        """How many frames the mean is taken over. An earlier sound has no effect on the gain."""
        fixed_level: float | None = None
        """Keeps differences in loudness: this power, in decibels, is always the divisor."""

    def zero_state(self, batch_size: int | tf.Tensor) -> tf.Tensor:
        """Returns the `earlier_powers` for the start of a stream, `[batch, num_frames]` zeros."""
        return tf.zeros([batch_size, self.params.num_frames])

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, earlier_powers: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Turns log magnitudes into features that do not depend on the recording's level.

        Args:
            theta: The weights, of which there are none.
            inputs: The log magnitudes, `[batch, time, bins, 1]`.
            earlier_powers: The mean power of each frame before them, `[batch, num_frames]`.

        Returns:
            The features, in the shape of `inputs`, and `earlier_powers` followed by the mean power
            of each new frame.
        """
        p = self.params
        power = tf.exp(2 * tensors.Widen(inputs))
        frame_powers = tf.reduce_mean(power, [2, 3])
        powers = tf.concat([earlier_powers, frame_powers], 1)
        if p.fixed_level is None:
            weights = np.arange(1.0, p.num_frames + 1) ** 3  # No sound drops out abruptly.
            window_indices = tf.range(tf.shape(inputs)[1])[:, None] + tf.range(1, p.num_frames + 1)
            recent = tf.reduce_sum(
                tf.gather(powers, window_indices, axis=1) * (weights / weights.sum()), 2
            )
            level = (
                tf.minimum(recent, frame_powers / _MIN_RELATIVE_POWER)[:, :, None, None]
                + _MIN_POWER
            )
        else:
            level = 10 ** (p.fixed_level / 10)
        return tf.cast(tf.math.log(power / level + _FLOOR) / 4 + 1, inputs.dtype), powers
