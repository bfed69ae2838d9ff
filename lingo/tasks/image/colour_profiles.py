"""Converts pixels from the colour space of an ICC profile to sRGB.

Cameras, phones and screens describe their spaces by three primaries and three tone curves. Those
are applied in TensorFlow ops, so that an export applies them too. Pillow applies any other profile.
"""

from __future__ import annotations

import functools
import io

import numpy as np
import tensorflow as tf
from PIL import Image, ImageCms

from lingo.core.base import shapes

_SRGB_TO_XYZ = [
    [0.43607, 0.22249, 0.01392],
    [0.38515, 0.71687, 0.09708],
    [0.14307, 0.06061, 0.7141],
]
"""A row for each of sRGB's primaries, under the white D50, as in a profile."""
_SAME_AS_SRGB = 0.003  # Profiles of sRGB itself differ by up to about this, in linear light.
_SPACE_OFFSET, _TAG_COUNT_WORD = 16, 32
_FIXED_POINT = 65536.0
_TAGS = (b"rXYZ", b"gXYZ", b"bXYZ", b"rTRC", b"gTRC", b"bTRC")
_SPACE_OF_MODE = {"RGB": b"RGB ", "RGBA": b"RGB ", "P": b"RGB ", "CMYK": b"CMYK"}


def ProfileOf(image: Image.Image) -> bytes:
    """Returns a picture's ICC profile, or `b""` if it has none for its own colour space."""
    profile = bytes(image.info.get("icc_profile") or b"")
    fits = profile[_SPACE_OFFSET : _SPACE_OFFSET + 4] == _SPACE_OF_MODE.get(image.mode)
    return profile if fits else b""


def NeedsPillow(image: Image.Image) -> bool:
    """Whether `ToSrgb` cannot take a picture's profile: it is damaged, or made of lookup tables."""
    if not (profile := ProfileOf(image)):
        return image.info.get("icc_profile", b"") is None  # Pillow could not inflate it.
    return not _HasPrimariesAndCurves(profile)


def ConvertWithPillow(image: Image.Image) -> Image.Image:
    """The picture in sRGB, as RGBA. As in a viewer, a damaged profile is passed over."""
    rgba = image.convert("RGBA")
    source, profile = image if image.mode == "CMYK" else rgba, io.BytesIO(ProfileOf(image))
    srgb = ImageCms.createProfile("sRGB")
    try:
        converted = ImageCms.profileToProfile(source, profile, srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        return rgba
    assert converted is not None
    converted.putalpha(rgba.getchannel("A"))
    return converted


def ToSrgb(pixels: tf.Tensor, profile: tf.Tensor) -> tf.Tensor:
    """Converts pixels to sRGB, keeping their dtype and any alpha.

    Args:
        pixels: `[height, width, channels]`, as uint8, or as float32 from 0 to 65,535.
        profile: The bytes of an ICC profile. The pixels stay as they are if it is empty, or
            describes sRGB.
    """
    is_wanted = (tf.strings.length(profile) > 0) & (tf.shape(pixels)[2] >= 3)
    return tf.cond(is_wanted, lambda: _Converted(pixels, profile), lambda: pixels)


def OfSpace(profile: tf.Tensor, space: tf.Tensor | bytes) -> tf.Tensor:
    """The profile if it is for this colour space, such as `b"RGB "`, or else an empty string."""
    its_space = tf.strings.substr(profile + bytes(20), _SPACE_OFFSET, 4)
    return tf.where(tf.equal(its_space, space), profile, b"")


def _Converted(pixels: tf.Tensor, profile: tf.Tensor) -> tf.Tensor:
    """Applies a profile's tone curves and primaries, unless they are those of sRGB."""
    white = 255 if pixels.dtype == tf.uint8 else 65535
    starts = _TagStarts(profile)
    starts = shapes.Checked(
        starts,
        tf.reduce_all(starts > 0),
        "its colour profile is damaged, or is made of lookup tables, as those for print are. "
        "Convert it to sRGB.",
    )
    primary_starts, curve_starts = tf.split(starts, 2)
    words = _Integers(profile, tf.int32)
    primaries = tf.cast(tf.gather(words, primary_starts[:, None] + [2, 3, 4]), tf.float32)
    to_srgb = tf.matmul(primaries / _FIXED_POINT, np.linalg.inv(_SRGB_TO_XYZ).astype(np.float32))
    levels = tf.linspace(0.0, 1.0, white + 1)
    shorts = tf.cast(_Integers(profile, tf.uint16), tf.int32)
    curves = tf.map_fn(
        lambda start: _Curve(words[start:], shorts[2 * start :], levels),
        curve_starts,
        fn_output_signature=tf.float32,
    )

    def Convert() -> tf.Tensor:
        indices = tf.cast(pixels[..., :3], tf.int32) + (white + 1) * tf.range(3)
        linear = tf.tensordot(tf.gather(tf.reshape(curves, [-1]), indices), to_srgb, 1)
        colour = tf.round(white * _SrgbOfLinear(tf.clip_by_value(linear, 0, 1)))
        return tf.concat([tf.cast(colour, pixels.dtype), pixels[..., 3:]], axis=2)

    gap = tf.maximum(
        tf.reduce_max(tf.abs(to_srgb - tf.eye(3))),
        tf.reduce_max(tf.abs(curves - _LinearOfSrgb(levels))),
    )
    return tf.cond(gap < _SAME_AS_SRGB, lambda: pixels, Convert)


def _Integers(profile: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The profile as big-endian integers, and then zeros, since a curve's reader may overshoot."""
    padded = tf.strings.substr(profile + bytes(44), 0, tf.strings.length(profile) // 4 * 4 + 44)
    return tf.io.decode_raw(padded, dtype, little_endian=False)


@functools.lru_cache(maxsize=16)  # The pictures from one camera share a profile.
def _HasPrimariesAndCurves(profile: bytes) -> bool:
    with tf.__internal__.eager_context.eager_mode(), tf.device("CPU:0"):  # Even within a graph.
        return bool(tf.reduce_all(_TagStarts(tf.constant(profile)) > 0))


def _TagStarts(profile: tf.Tensor) -> tf.Tensor:
    """Returns the 4-byte word at which each of the three primaries and three curves starts.

    It is 0 for a tag that is missing, unaligned, or runs past the end of the profile.
    """
    names = np.frombuffer(b"".join(_TAGS), ">i4").astype(np.int32)
    length = tf.strings.length(profile)
    words = tf.pad(_Integers(profile, tf.int32), [[0, _TAG_COUNT_WORD]])
    table = words[_TAG_COUNT_WORD + 1 :][: 3 * words[_TAG_COUNT_WORD]]
    tags, offsets, sizes = tf.unstack(tf.reshape(table[: tf.size(table) // 3 * 3], [-1, 3]), 3, 1)
    is_sound = tf.equal(offsets % 4, 0) & (sizes >= 0) & (offsets <= length - sizes)
    return tf.reduce_max(tf.where(tf.equal(tags, names[:, None]) & is_sound, offsets // 4, 0), 1)


def _Curve(words: tf.Tensor, shorts: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    """Returns the linear light of `levels`, from 0 to 1, by one tone curve.

    `words` and `shorts` are the same tag of the profile, read as 4-byte and as 2-byte integers.
    """

    def Table() -> tf.Tensor:
        table = tf.cast(shorts[6:][: words[2]], tf.float32) / 65535
        positions = levels * tf.cast(tf.size(table) - 1, tf.float32)
        below, above = (
            tf.gather(table, tf.cast(x, tf.int32)) for x in (positions, tf.math.ceil(positions))
        )
        return below + (above - below) * (positions - tf.floor(positions))

    def Gamma() -> tf.Tensor:
        return levels ** tf.where(words[2] > 0, tf.cast(shorts[6], tf.float32) / 256, 1)

    def Parametric() -> tf.Tensor:
        # The five forms of ICC.1, section 10.18, each as a case of the last.
        g, a, b, c, d, e, f = tf.unstack(tf.cast(words[3:10], tf.float32) / _FIXED_POINT, 7)
        forms = [
            [1.0, 0.0, 0.0, 0.0, 0.0, 0.0],
            [a, b, 0.0, 0.0, 0.0, 0.0],
            [a, b, 0.0, 0.0, c, 0.0],
            [a, b, c, d, 0.0, 0.0],
            [a, b, c, d, e, f],
        ]
        a, b, c, d, e, f = tf.unstack(tf.gather(tf.stack(forms), shorts[4]), 6)
        return tf.where(levels >= d, tf.nn.relu(a * levels + b) ** g + e, c * levels + f)

    is_parametric = tf.equal(words[0], int.from_bytes(b"para"))
    return tf.case([(is_parametric, Parametric), (words[2] > 1, Table)], default=Gamma)


def _LinearOfSrgb(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x > 0.04045, ((x + 0.055) / 1.055) ** 2.4, x / 12.92)


def _SrgbOfLinear(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x > 0.0031308, 1.055 * x ** (1 / 2.4) - 0.055, 12.92 * x)
