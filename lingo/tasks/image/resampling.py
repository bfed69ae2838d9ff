"""Scales a picture to the very values that transformers' image processors give it.

Those use torchvision, which for 8 bits scales the width and then the height, with weights in fixed
point and a rounding after each. A pretrained network's outputs show even that rounding.
"""

from __future__ import annotations

from typing import Literal

import tensorflow as tf

Filter = Literal["bilinear", "bicubic"]

_RADIUS = {"bilinear": 1, "bicubic": 2}
_CUBIC_SLOPE = -0.5
_WEIGHT_BITS = 15  # A weight is an int16,
_MAX_FRACTION_BITS = 22  # and their sum with 8-bit values an int32.


def ScaleAndCrop(
    pixels: tf.Tensor, size: tf.Tensor, frame: tuple[int, int], method: Filter, is_8_bit: tf.Tensor
) -> tf.Tensor:
    """Scales `[rows, columns, channels]` to `size` with antialiasing, and centres it in a frame.

    Args:
        pixels: uint8 or float32.
        size: The height and width to scale to.
        frame: The result's height and width. What lies beyond is cut off, and the rest is black.
        method: The filter.
        is_8_bit: Whether to round the values, and to clip them to 0 and 255.

    Returns:
        Float32 `[*frame, channels]`.
    """
    for axis in (1, 0):
        lines = tf.transpose(pixels, [1, 0, 2])
        pixels = _ScaleFirstAxis(lines, size[axis], frame[axis], method)
        pixels = tf.where(is_8_bit, tf.clip_by_value(tf.floor(pixels + 0.5), 0, 255), pixels)
        pixels = tf.cast(pixels, tf.float32)
    return pixels


def _ScaleFirstAxis(lines: tf.Tensor, size: tf.Tensor, frame: int, method: Filter) -> tf.Tensor:
    """The middle `frame` lines of the `size` that there are after scaling, in float64."""
    sources, weights = _Taps(tf.shape(lines)[0], size, method)
    start = tf.maximum(size - frame, 0) // 2
    sources, weights = sources[:, start : start + frame], weights[:, start : start + frame]

    def Term(tap: tf.Tensor | int) -> tf.Tensor:
        return tf.cast(tf.gather(lines, sources[tap]), tf.float64) * weights[tap][:, None, None]

    # One tap at a time, since all at once would take many times a large photograph's memory.
    _, total = tf.while_loop(
        lambda tap, _: tap < tf.shape(sources)[0],
        lambda tap, total: (tap + 1, total + Term(tap)),
        (1, Term(0)),
        parallel_iterations=1,
    )
    room = tf.maximum(frame - size, 0)
    return tf.pad(total, [[room // 2, room - room // 2], [0, 0], [0, 0]])


def _Taps(old_size: tf.Tensor, new_size: tf.Tensor, method: Filter) -> tuple[tf.Tensor, tf.Tensor]:
    """The old lines that each new one is a sum of, and their weights, both `[taps, new_size]`."""
    old, new = tf.cast(old_size, tf.float64), tf.cast(new_size, tf.float64)
    stretch = tf.maximum(old / new, 1)
    radius = _RADIUS[method] * stretch
    centres = old / new * (tf.range(new) + 0.5)
    sources = tf.floor(centres - radius + 0.5) + tf.range(tf.math.ceil(2 * radius))[:, None]
    weights = _Kernel(tf.abs(sources - centres + 0.5) / stretch, method)
    weights *= tf.cast((sources >= 0) & (sources < old), tf.float64)
    weights /= tf.reduce_sum(weights, axis=0)

    # They get as many fraction bits as the largest one leaves room for.
    units = tf.constant([2.0**bits for bits in range(_MAX_FRACTION_BITS + 1)], tf.float64)
    fits = tf.reduce_max(weights) * units + 0.5 < 2**_WEIGHT_BITS
    unit = tf.reduce_max(tf.where(fits, units, 0))
    weights = tf.sign(weights) * tf.floor(tf.abs(weights) * unit + 0.5) / unit
    return tf.clip_by_value(tf.cast(sources, tf.int32), 0, old_size - 1), weights


def _Kernel(distance: tf.Tensor, method: Filter) -> tf.Tensor:
    if method == "bilinear":
        return tf.maximum(1 - distance, 0)
    x, a = tf.minimum(distance, 2), _CUBIC_SLOPE
    return tf.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) * (x - 2))
