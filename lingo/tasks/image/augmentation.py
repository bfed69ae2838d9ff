"""Random changes to training pictures."""

from __future__ import annotations

import math

import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.params import NonNegative, Probability
from lingo.core.params.nested_map import NestedMap

__all__ = ["Augmentation"]


class Augmentation(BaseLayer):
    """Shifts, zooms, turns and dims each picture a little, in ways that keep most classes.

    It does nothing in evaluation. What comes in from outside the frame repeats the edge.
    """

    class Params(BaseLayer.Params):
        shift: Probability = 0.08
        """The largest move, as a share of the side."""
        zoom: NonNegative = 0.12
        """The scale changes by a factor of up to 1 plus this, either way."""
        degrees: NonNegative = 10.0
        """The largest turn."""
        brightness: Probability = 0.1
        """The pixels are multiplied by 1 plus or minus up to this."""
        flip: bool = False
        """Mirrors half the pictures left to right. It suits photographs, and ruins digits."""

    def FProp(self, theta: NestedMap, images: tf.Tensor) -> tf.Tensor:
        """Float32 `[batch, height, width, channels]` from 0 to 255, to the same."""
        p = self.params
        if self.do_eval:
            return images
        _, height, width, _ = images.shape
        shape = [6, tf.shape(images)[0]]
        draws = tf.random.stateless_uniform(shape, self.NextSeed(), -1, 1, alg="philox")
        right, down, zoom, turn, gain, side = tf.unstack(draws)

        # The affine map takes each output pixel to its source, about the picture's middle.
        scale, angle = (1 + p.zoom) ** zoom, math.radians(p.degrees) * turn
        cos, sin = scale * tf.cos(angle), scale * tf.sin(angle)
        mirror = tf.where(side < 0, -1.0, 1.0) if p.flip else 1.0
        x, y, zero = (width - 1) / 2, (height - 1) / 2, tf.zeros_like(cos)
        to_x = [mirror * cos, -sin, x - mirror * cos * x + sin * y + p.shift * width * right]
        to_y = [mirror * sin, cos, y - mirror * sin * x - cos * y + p.shift * height * down]
        moved = tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=tf.stack([*to_x, *to_y, zero, zero], axis=1),
            output_shape=[height, width],
            fill_value=0.0,
            fill_mode="NEAREST",
            interpolation="BILINEAR",
        )
        lit = moved * (1 + p.brightness * gain)[:, None, None, None]
        # Light saturates at white, unless the picture has values beyond that, as a deep one may.
        ceiling = tf.maximum(tf.reduce_max(images, [1, 2, 3], keepdims=True), 255)
        return tf.ensure_shape(tf.minimum(lit, ceiling), images.shape)
