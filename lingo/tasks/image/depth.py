"""Deep pictures, of over 8 bits or of floats: which of their values are black and white.

A file does not say how much of its depth it uses: a 16-bit PNG may hold 8, 12 or 16 bits, or a
thermal camera's narrow band. So a run takes one range from all its training pictures, and a later
picture that does not fit that range is scaled by the depth that its own values show.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes

# The usual values of white, and the highest that each allows. Resampled floats overshoot 1.
_WHITES = (1.0, 255.0, 1023.0, 4095.0, 16383.0, 65535.0)
_CEILINGS = (1.25, *_WHITES[1:])
_UNDERSHOOT = 0.05
_NARROW = 1 / 8  # Values that span less than this share of their depth are stretched.
_WIDENED = 257  # A picture of 8 bits that is saved in 16 has only multiples of this.
_MAX_MEASURED = 1 << 16
_OUTLIERS = 1000  # One value in so many, at either end, may be a dead or a hot pixel.
_KNEE = 32


class Levels(NamedTuple):
    """The values of one deep picture."""

    shadow: float
    highlight: float
    white: float
    """The value of white at the standard bit depth that it seems to have, or 0 if none fits."""
    is_float: bool


def Measure(colour: np.ndarray) -> Levels:
    """The levels of a picture's colour channels. `_MeasureInGraph` does the same."""
    flat = colour.ravel()
    values = np.sort(flat[:: flat.size // _MAX_MEASURED | 1]).astype(np.float64)
    shadow, highlight = values[len(values) // _OUTLIERS], values[-1 - len(values) // _OUTLIERS]
    if shadow == highlight:
        shadow, highlight = flat.min(), flat.max()
    white = [*_WHITES, 0][np.searchsorted(_CEILINGS, highlight)]
    if 0 < highlight <= _WHITES[-1] and not (values % _WIDENED).any():
        white = _WHITES[-1]
    is_usual = white == 1 or highlight >= _NARROW * white or not (values % 1).any()
    if shadow < -_UNDERSHOOT * white or not is_usual:
        white = 0
    return Levels(float(shadow), float(highlight), white, colour.dtype.kind == "f")


def _MeasureInGraph(colour: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The `shadow`, `highlight` and `white` that `Measure` gives."""
    flat = tf.reshape(colour, [-1])
    values = tf.sort(flat[:: tf.bitwise.bitwise_or(tf.size(flat) // _MAX_MEASURED, 1)])
    outliers = tf.size(values) // _OUTLIERS
    shadow, highlight = values[outliers], values[-1 - outliers]
    is_flat = tf.equal(shadow, highlight)
    shadow = tf.where(is_flat, tf.reduce_min(flat), shadow)
    highlight = tf.where(is_flat, tf.reduce_max(flat), highlight)
    white = tf.gather([*_WHITES, 0.0], tf.math.count_nonzero(highlight > _CEILINGS))
    is_widened = (highlight > 0) & (highlight <= _WHITES[-1]) & AreMultiples(values, _WIDENED)
    white = tf.where(is_widened, _WHITES[-1], white)
    is_usual = tf.equal(white, 1) | (highlight >= _NARROW * white) | AreMultiples(values, 1)
    return shadow, highlight, tf.where(is_usual & (shadow >= -_UNDERSHOOT * white), white, 0.0)


def AreMultiples(values: tf.Tensor, step: int) -> tf.Tensor:
    return tf.reduce_all(tf.equal(values % step, 0))


def RangeOf(pictures: Sequence[Levels]) -> tuple[tuple[float, float], float]:
    """Returns the values of black and white for some pictures, and their least contrast.

    The contrast is on a scale of 255. Floats and integers seldom share a scale, so only the
    pictures of the commoner kind count.
    """
    are_floats = 2 * sum(x.is_float for x in pictures) > len(pictures)
    pictures = [x for x in pictures if x.is_float == are_floats]
    black, white = min(x.shadow for x in pictures), max(x.highlight for x in pictures)
    usual = max(x.white for x in pictures)
    is_wide = usual == 255 or white - black >= _NARROW * usual
    if is_wide and all(x.white for x in pictures):
        black, white = 0.0, float(usual)
    elif black == white:
        white += 1
    contrast = min(x.highlight - x.shadow for x in pictures) * 255 / (white - black)
    return (black, white), round(contrast, 3)


def Scale(
    colour: tf.Tensor, value_range: tuple[float, float] | None, least_contrast: float
) -> tf.Tensor:
    """Rescales a deep picture so that black is 0 and white 255. Outliers lie beyond those."""
    shadow, highlight, own_white = _MeasureInGraph(colour)
    black, white = map(float, value_range or (0, 255))
    span = white - black
    fits = (
        (shadow >= black - 2 * span)
        & (highlight <= white + 2 * span)
        & ((highlight - shadow) * 255 / span >= least_contrast / 4)
        & (value_range is not None)
    )
    has_usual_depth = black == 0 and white in _WHITES
    colour = shapes.Checked(
        colour,
        fits | ((own_white > 0) & has_usual_depth),
        "its values are on another scale than those of the training pictures, which go from "
        f"{black:g} to {white:g}. Convert it to that scale, or to 8 bits.",
    )
    return (colour - black) / (tf.where(fits, span, own_white) / 255)


def CompressOutliers(pixels: tf.Tensor) -> tf.Tensor:
    """Compresses values below 0 or above 255 by a logarithm, in place of clipping them."""
    above, below = (_KNEE * tf.math.log(1 + tf.nn.relu(x) / _KNEE) for x in (pixels - 255, -pixels))
    return tf.clip_by_value(pixels, 0, 255) + above - below
