"""Fits a picture to a network's input, in TensorFlow ops, so that exports do as training did."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from lingo.core.base import shapes
from lingo.tasks.image import depth, formats, resampling

_LUMA = (0.299, 0.587, 0.114)
_PADDING = 128
_ASPECT_MARGIN = 3  # Enough for a phone's upright picture, after training on level ones.


@dataclasses.dataclass(frozen=True)
class Options:
    """How a run reads pictures. Each is the param of `PictureInput` with the same name."""

    value_range: tuple[float, float] | None = None
    least_contrast: float = 0.0
    keep_proportions: bool = False
    canvas: int | None = None
    aspect_ratios: tuple[float, float] | None = None
    needs_colour: bool = False
    flat_below: float = 0.0
    least_pixels: int = 0
    mean_levels: tuple[float, float] | None = None
    reading_version: int = 2
    resample: resampling.Filter | None = None
    """Scales as transformers does. This and the next are params of `PretrainedPictures`."""
    shortest_side: int | None = None

    def WithoutLimits(self) -> Options:
        """Returns options that read alike, but accept a picture unlike those in training."""
        return dataclasses.replace(self, **{name: getattr(_DEFAULTS, name) for name in LIMITS})


_DEFAULTS = Options()
LIMITS = ("aspect_ratios", "needs_colour", "flat_below", "least_pixels", "mean_levels")
"""The options by which serving refuses a picture."""


def Decode(encoded: tf.Tensor, shape: Sequence[int], options: Options = _DEFAULTS) -> tf.Tensor:
    """A picture as `[height, width, 1 or 3]`, with black at 0 and white at 255.

    It is uint8, or float32 if there is a `value_range`.

    Args:
        encoded: A scalar string: a JPEG, PNG, GIF, BMP or WebP file, or a `.npy` array of float32.
        shape: `(height, width, channels)`.
        options: How the run reads pictures.
    """
    height, width, channels = shape

    def Fit(pixels: tf.Tensor) -> tf.Tensor:
        pixels = _RefuseUnlikeTraining(pixels, options)
        if options.canvas:
            pixels = _Centred(pixels, tf.maximum(tf.shape(pixels)[:2], options.canvas))
        if options.resample:
            fitted = _ResizedAsTransformers(pixels, (height, width), options)
        else:
            fitted = (_Padded if options.keep_proportions else _Resized)(pixels, [height, width])
        fitted = tf.broadcast_to(fitted, [height, width, 3])
        fitted = Grey(fitted) if channels == 1 else fitted
        if options.value_range is None:
            return tf.saturate_cast(tf.round(fitted), tf.uint8)
        if pixels.dtype == tf.uint8:
            return tf.round(fitted)
        # A deep file that holds only 8 bits gives exactly what an 8-bit one does.
        return tf.where(depth.AreMultiples(pixels, 1), tf.round(fitted), fitted)

    side = None if options.resample or options.canvas else max(height, width)
    fitted = formats.WithPixels(
        encoded, Fit, side, options.value_range, options.least_contrast, options.reading_version
    )
    return tf.ensure_shape(fitted, shape)


def Grey(pixels: tf.Tensor) -> tf.Tensor:
    """Float32 `[height, width, 1 or 3]` to `[height, width, 1]`."""
    height, width, _ = tf.unstack(tf.shape(pixels), 3)
    rgb = tf.reshape(tf.broadcast_to(pixels, [height, width, 3]), [-1, 3])
    return tf.reshape(tf.matmul(rgb, [[weight] for weight in _LUMA]), [height, width, 1])


def _RefuseUnlikeTraining(pixels: tf.Tensor, options: Options) -> tf.Tensor:
    """Fails for a picture that cannot be made like the training pictures."""
    if options.flat_below:
        spreads = tf.reduce_max(pixels, [0, 1]) - tf.reduce_min(pixels, [0, 1])
        pixels = shapes.Checked(
            pixels,
            tf.cast(tf.reduce_max(spreads), tf.float32) >= options.flat_below,
            "it is blank, or of one flat colour, and no training picture is. Train on such "
            "pictures too, or set input.flat_below=0 to classify it nonetheless.",
        )
    if options.needs_colour:
        pixels = shapes.Checked(
            pixels,
            tf.reduce_any(tf.not_equal(pixels, pixels[..., :1])),
            "it is grey, but all the training pictures have colour. Give it in colour, or train "
            "on grey pictures too. input.needs_colour=False classifies it nonetheless.",
        )
    if options.aspect_ratios:
        least, most = options.aspect_ratios
        ratio = tf.shape(pixels)[1] / tf.shape(pixels)[0]
        pixels = shapes.Checked(
            pixels,
            (ratio >= least / _ASPECT_MARGIN) & (ratio <= most * _ASPECT_MARGIN),
            f"it is far wider or taller than the training pictures, whose width is {least:g} to "
            f"{most:g} times their height. Crop it to what it should show.",
        )
    if options.least_pixels:
        pixels = shapes.Checked(
            pixels,
            tf.shape(pixels)[0] * tf.shape(pixels)[1] >= options.least_pixels,
            f"it has under {options.least_pixels:,} pixels, far fewer than any training picture. "
            "Give it at its full size, or set input.least_pixels=0 to classify it nonetheless.",
        )
    if options.mean_levels:
        darkest, brightest = options.mean_levels
        level = Grey(tf.reduce_mean(tf.cast(pixels, tf.float32), [0, 1], keepdims=True))[0, 0, 0]
        pixels = shapes.Checked(
            pixels,
            (level >= darkest) & (level <= brightest),
            "it is far darker or brighter than any training picture. Light it as those were, train "
            "on such pictures too, or set input.mean_levels=None to classify it nonetheless.",
        )
    return pixels


def _Resized(pixels: tf.Tensor, size: tf.Tensor | list[int]) -> tf.Tensor:
    return tf.cond(
        tf.reduce_all(tf.equal(tf.shape(pixels)[:2], size)),
        lambda: tf.cast(pixels, tf.float32),
        lambda: tf.image.resize(pixels, size, antialias=True),
    )


def _Padded(pixels: tf.Tensor, size: list[int]) -> tf.Tensor:
    """Scales a picture to fit within `size`, and centres it on grey."""
    old_size = tf.cast(tf.shape(pixels)[:2], tf.float32)
    inner = tf.maximum(tf.cast(tf.round(old_size * tf.reduce_min(size / old_size)), tf.int32), 1)
    return _Centred(_Resized(pixels, inner), size)


def _Centred(pixels: tf.Tensor, size: tf.Tensor | list[int]) -> tf.Tensor:
    """Pads a picture to `size` with grey on every side."""
    room = tf.concat([size - tf.shape(pixels)[:2], [0]], 0)
    margins = tf.stack([room // 2, room - room // 2], axis=1)
    return tf.pad(pixels, margins, constant_values=_PADDING)


def _ResizedAsTransformers(
    pixels: tf.Tensor, frame: tuple[int, int], options: Options
) -> tf.Tensor:
    """Stretches, crops or pads a picture to the frame, as transformers' processors do."""
    assert options.resample
    old_size, size = tf.shape(pixels)[:2], tf.constant(frame)
    if options.keep_proportions:
        sides = tf.cast(old_size, tf.float64)
        size = tf.maximum(tf.cast(sides * tf.reduce_min(frame / sides), tf.int32), 1)
    elif options.shortest_side:
        sides = tf.cast(old_size, tf.float64)
        size = tf.cast(options.shortest_side * sides / tf.reduce_min(sides), tf.int32)
    is_8_bit = tf.constant(True)
    if pixels.dtype != tf.uint8:
        is_8_bit = tf.reduce_all(tf.equal(pixels, tf.clip_by_value(tf.round(pixels), 0, 255)))
    return resampling.ScaleAndCrop(pixels, size, frame, options.resample, is_8_bit)
