"""Makes a photograph or a drawing of one digit look as MNIST's do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.tasks.image import decoding, formats

_FINE = 4  # Strokes are thickened at this multiple of the final size.
_STROKE = 0.11  # The width of a stroke, as a share of the digit's box.
_MIN_CONTRAST = 16
_WIDEST = 2.5  # Ink that is wider than this, against its height, is several digits.
_DECODED_SIDE = 256


def FillBox(images: np.ndarray, box: int | None) -> bool:
    """Whether images `[n, height, width, 1]` mostly fill a square of this side, as MNIST's do."""
    heights, widths = (images.any(axis=(other, 3)).sum(axis=1) for other in (2, 1))
    return bool(np.median(np.maximum(heights, widths)) == box)


def Decode(encoded: tf.Tensor, shape: Sequence[int], box: int) -> tf.Tensor:
    """A picture's bytes as float32 `[height, width, 1]`, from 0 to 255.

    As in MNIST, the digit is light on black, fits a square of the side `box`, and has its centre
    of mass in the middle. A picture that is so already is left as it is.
    """
    height, width, _ = shape

    def Fit(pixels: tf.Tensor) -> tf.Tensor:
        grey = _LightOnDark(tf.round(decoding.Grey(tf.cast(pixels, tf.float32)))[..., 0])
        paper = _MedianOfBorder(grey)
        contrast = tf.reduce_max(grey) - paper
        message = "it is blank, and this model reads one digit."
        ink = shapes.Checked(grey - paper, contrast >= _MIN_CONTRAST, message) / contrast
        ink = tf.clip_by_value(2 * ink - 0.5, 0, 1)  # The paper's grain and shade become 0.
        inked = tf.cast(tf.where(ink > 0), tf.int32)
        start, end = tf.reduce_min(inked, 0), tf.reduce_max(inked, 0) + 1
        offset = _CentreOfMass(ink) - [height / 2, width / 2]
        is_as_trained = (
            tf.reduce_all(tf.equal(tf.shape(grey), [height, width]))
            & (paper < _MIN_CONTRAST)
            & (tf.abs(tf.reduce_max(end - start) - box) <= box // 4)
            & tf.reduce_all(tf.abs(offset) <= box / 8)
        )
        cropped = ink[start[0] : end[0], start[1] : end[1]]
        return tf.cond(
            is_as_trained, lambda: grey, lambda: _Centred(_InBox(cropped, box), height, width)
        )

    pixels = formats.WithPixels(encoded, Fit, _DECODED_SIDE)
    return tf.ensure_shape(pixels[..., None], shape)


def _MedianOfBorder(grey: tf.Tensor) -> tf.Tensor:
    border = tf.sort(tf.concat([grey[0], grey[-1], grey[:, 0], grey[:, -1]], 0))
    return border[tf.size(border) // 2]


def _LightOnDark(grey: tf.Tensor) -> tf.Tensor:
    paper = _MedianOfBorder(grey)
    is_dark_ink = paper - tf.reduce_min(grey) > tf.reduce_max(grey) - paper
    return tf.where(is_dark_ink, 255 - grey, grey)


def _CentreOfMass(ink: tf.Tensor) -> tf.Tensor:
    def Mean(mass: tf.Tensor) -> tf.Tensor:
        coordinates = tf.range(tf.size(mass), dtype=tf.float32) + 0.5
        return tf.reduce_sum(mass * coordinates) / tf.reduce_sum(mass)

    return tf.stack([Mean(tf.reduce_sum(ink, 1)), Mean(tf.reduce_sum(ink, 0))])


def _InBox(ink: tf.Tensor, box: int) -> tf.Tensor:
    """Scales the ink to the box, and thickens strokes that would be thinner than MNIST's."""
    size = tf.cast(tf.shape(ink), tf.float32)
    ink = shapes.Checked(
        ink,
        size[1] <= _WIDEST * size[0],
        "what it shows is much wider than high, and this model reads one digit. Crop it to one.",
    )
    # A stroke's width is twice its area over the length of its outline.
    outline = tf.reduce_sum(tf.image.total_variation(tf.pad(ink, [[1, 1], [1, 1]])[..., None]))
    stroke = 2.5 * tf.reduce_sum(ink) / outline / tf.reduce_max(size)  # Steps are 25% too long.
    growth = tf.cast(tf.round(tf.nn.relu(_STROKE - stroke) * _FINE * box / 2), tf.int32)
    fine = _Scaled(ink, _FINE * box - 2 * growth)
    window = [1, 2 * growth + 1, 2 * growth + 1, 1]
    thick = tf.raw_ops.MaxPoolV2(
        input=tf.pad(fine, tf.fill([2, 2], growth))[None, ..., None],
        ksize=window,
        strides=[1, 1, 1, 1],
        padding="SAME",
    )
    small = _Scaled(tf.ensure_shape(thick, [1, None, None, 1])[0, ..., 0], box)
    return 255 * small / tf.reduce_max(small)


def _Scaled(ink: tf.Tensor, side: tf.Tensor | int) -> tf.Tensor:
    """Resizes the picture so that its longer side is `side`."""
    size = tf.maximum(tf.shape(ink) * side // tf.reduce_max(tf.shape(ink)), 1)
    return tf.image.resize(ink[..., None], size, antialias=True)[..., 0]


def _Centred(digit: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Pads a digit to the frame, with its centre of mass in the middle."""
    room = [height, width] - tf.shape(digit)
    before = tf.cast(tf.round([(height + 1) / 2, (width + 1) / 2] - _CentreOfMass(digit)), tf.int32)
    before = tf.clip_by_value(before, 0, room)
    return tf.pad(digit, tf.stack([before, room - before], axis=1))
