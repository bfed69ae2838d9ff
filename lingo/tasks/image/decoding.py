"""From a picture's bytes to pixels, in TensorFlow ops, so that an export does as training did."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

_JPEG_RATIOS = (1, 2, 4, 8)
_LUMA = (0.299, 0.587, 0.114)
_EXIF_SEARCH_BYTES = 1 << 17
_ORIENTATION_TAG = 0x0112


def Decode(encoded: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """A JPEG, PNG, GIF, BMP or WebP picture as uint8 `[height, width, 1 or 3]`.

    It is turned as its EXIF says, laid on white if it is transparent, and stretched to the shape.

    Args:
        encoded: A scalar string, the file's bytes.
        shape: `(height, width, channels)`.
    """
    height, width, channels = shape
    pixels = tf.case(
        [
            (_StartsWith(encoded, b"\xff\xd8"), lambda: _Jpeg(encoded, max(height, width))),
            (_StartsWith(encoded, b"\x89PNG"), lambda: _Png(encoded)),
            (_StartsWith(encoded, b"BM"), lambda: _Bmp(encoded)),
        ],
        default=lambda: _GifOrWebp(encoded),
    )
    pixels = tf.ensure_shape(pixels, [None, None, 3])
    pixels = tf.cond(
        tf.reduce_all(tf.equal(tf.shape(pixels)[:2], [height, width])),
        lambda: tf.cast(pixels, tf.float32),
        lambda: tf.image.resize(pixels, [height, width], antialias=True),
    )
    if channels == 1:
        pixels = tf.reshape(tf.matmul(tf.reshape(pixels, [-1, 3]), [[w] for w in _LUMA]), shape)
    return tf.ensure_shape(tf.cast(tf.round(pixels), tf.uint8), shape)


def _StartsWith(encoded: tf.Tensor, magic: bytes) -> tf.Tensor:
    return tf.equal(tf.strings.substr(encoded, 0, len(magic)), magic)


def _Split(data: tf.Tensor, marker: bytes) -> tf.Tensor:
    """What comes before the first `marker`, and what after it if there is one."""
    return tf.raw_ops.StringSplitV2(input=data[None], sep=marker, maxsplit=1).values


def _Jpeg(encoded: tf.Tensor, side: int) -> tf.Tensor:
    """A photograph decodes several times faster at a fraction of its size, which here is enough."""
    spare = tf.reduce_min(tf.io.extract_jpeg_shape(encoded)[:2]) // (2 * side)
    choice = tf.math.count_nonzero(spare >= _JPEG_RATIOS[1:], dtype=tf.int32)
    decode = functools.partial(tf.io.decode_jpeg, encoded, 3, dct_method="INTEGER_ACCURATE")
    pixels = tf.switch_case(choice, [functools.partial(decode, ratio=r) for r in _JPEG_RATIOS])
    return _Upright(pixels, tf.strings.substr(encoded, 0, _EXIF_SEARCH_BYTES), b"Exif\0\0")


def _Png(encoded: tf.Tensor) -> tf.Tensor:
    head = _Split(encoded, b"IDAT")[0]
    colour_type = tf.io.decode_raw(tf.strings.substr(encoded, 25, 1), tf.uint8)[0]
    # The alpha that TensorFlow adds to a picture of under 8 bits is almost 0, so none is asked for.
    pixels = tf.cond(
        (colour_type >= 4) | (tf.size(_Split(head, b"tRNS")) > 1),
        lambda: _OnWhite(tf.io.decode_png(encoded, 4)),
        lambda: tf.io.decode_png(encoded, 3),
    )
    return _Upright(pixels, head, b"eXIf")


def _Bmp(encoded: tf.Tensor) -> tf.Tensor:
    """TensorFlow gives an 8-bit picture's indices, and leaves its palette unread."""
    pixels = tf.io.decode_bmp(encoded)

    def LookUp() -> tf.Tensor:
        start = 14 + tf.io.decode_raw(tf.strings.substr(encoded, 14, 4), tf.int32)[0]
        table = tf.io.decode_raw(
            tf.strings.substr(encoded, start, 1024), tf.uint8, fixed_length=1024
        )
        return tf.gather(tf.reshape(table, [256, 4])[:, 2::-1], tf.cast(pixels[..., 0], tf.int32))

    return tf.cond(tf.equal(tf.shape(pixels)[2], 1), LookUp, lambda: pixels[..., :3])


def _GifOrWebp(encoded: tf.Tensor) -> tf.Tensor:
    pixels = tf.raw_ops.DecodeImage(contents=encoded, expand_animations=False)
    pixels = tf.reshape(pixels, tf.shape(pixels)[-3:])
    return tf.cond(tf.equal(tf.shape(pixels)[2], 4), lambda: _OnWhite(pixels), lambda: pixels)


def _OnWhite(rgba: tf.Tensor) -> tf.Tensor:
    colour, alpha = tf.split(rgba, [3, 1], axis=2)

    def Blend() -> tf.Tensor:
        ink = tf.cast(255 - colour, tf.float32) * (tf.cast(alpha, tf.float32) / 255)
        return 255 - tf.cast(tf.round(ink), tf.uint8)

    return tf.cond(tf.equal(tf.reduce_min(alpha), 255), lambda: colour, Blend)


def _Upright(pixels: tf.Tensor, head: tf.Tensor, marker: bytes) -> tf.Tensor:
    """Undoes the orientation in the EXIF block, if `marker` brings one in."""
    parts = _Split(head, marker)

    def Turn() -> tf.Tensor:
        # For each orientation: whether to swap the axes, then to reverse the rows and the columns.
        moves = [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0]]
        moves += [[1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 0]]
        move = tf.gather(moves, _Orientation(parts[1]))
        swapped = tf.transpose(pixels, [move[0], 1 - move[0], 2])
        return tf.reverse(swapped, tf.where(move[1:])[:, 0])

    return tf.cond(tf.size(parts) > 1, Turn, lambda: pixels)


def _Orientation(exif: tf.Tensor) -> tf.Tensor:
    """1 to 8 from the first directory of a TIFF structure, or 0 if it says none or is damaged."""
    data = tf.cast(tf.io.decode_raw(exif, tf.uint8), tf.int32)
    data = tf.pad(data, [[0, 2]])  # Reading past the end gives zeros.
    is_little = tf.equal(data[0], ord("I"))

    def Short(offset: tf.Tensor | int) -> tf.Tensor:
        offset = tf.minimum(offset, tf.size(data) - 2)
        first, second = tf.gather(data, offset), tf.gather(data, offset + 1)
        return tf.where(is_little, first + 256 * second, 256 * first + second)

    directory = Short(tf.where(is_little, 4, 6))  # EXIF is under 64 KB, so the low half is all.
    entries = directory + 2 + 12 * tf.range(Short(directory))
    values = Short(entries + 8)
    is_valid = tf.equal(Short(entries), _ORIENTATION_TAG) & (values <= 8) & tf.equal(Short(2), 42)
    return tf.maximum(tf.reduce_max(tf.where(is_valid, values, 0)), 0)
