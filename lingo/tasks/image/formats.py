"""Decodes picture files in TensorFlow ops, with the metadata that its own decoders ignore."""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf

from lingo.core.base import shapes
from lingo.tasks.image import colour_profiles, depth, pictures

_JPEG_RATIOS = (1, 2, 4, 8)
_EXIF_SEARCH_BYTES = 1 << 17
_ORIENTATION_TAG = 0x0112


def WithPixels(
    encoded: tf.Tensor,
    use: Callable[[tf.Tensor], tf.Tensor],
    side: int | None,
    value_range: tuple[float, float] | None = None,
    least_contrast: float = 0.0,
    reading_version: int = 2,
) -> tf.Tensor:
    """Decodes a picture, makes it upright, opaque and sRGB, and returns `use(pixels)`.

    `use` gets `[rows, columns, 1 or 3]` from 0 to 255, as uint8, or as float32 if the picture is
    deep. Given a `side`, a large photograph may have been scaled down, to no less than twice that.
    The other arguments are the params of `PictureInput` with the same names.
    """
    is_old = reading_version == 1
    if not is_old:
        encoded = shapes.Checked(encoded, ~_IsAnimation(encoded), pictures.ANIMATION_FAULT)

    def InSrgb(pixels: tf.Tensor) -> tf.Tensor:
        pixels = tf.ensure_shape(pixels, [None, None, None])
        return pixels if is_old else colour_profiles.ToSrgb(pixels, profile)

    def Ordinary() -> tf.Tensor:
        pixels = tf.case(
            [
                (_StartsWith(encoded, b"\xff\xd8"), lambda: _Jpeg(encoded, side)),
                (_StartsWith(encoded, b"\x89PNG"), lambda: _Png(encoded, tf.uint8)),
                (_StartsWith(encoded, b"BM"), lambda: _Bmp(encoded)),
            ],
            default=lambda: _FirstFrame(encoded) if is_old else _GifOrWebp(encoded),
        )
        return use(_Opaque(InSrgb(pixels), is_old))

    def Deep() -> tf.Tensor:
        values = tf.cond(
            is_array, lambda: _Array(encoded), lambda: tf.cast(_Png(encoded, tf.uint16), tf.float32)
        )
        values = InSrgb(values)
        colour, alpha = values[..., :3], values[..., 3:]
        if is_old:
            colour = tf.clip_by_value(colour, 0, 65535) // 256
        else:
            colour = depth.Scale(colour, value_range, least_contrast)
        return use(_Opaque(tf.concat([colour, alpha / 257], axis=2), is_old))

    profile = None if is_old else _Profile(encoded)
    is_array = _StartsWith(encoded, b"\x93NUMPY")
    is_deep_png = _StartsWith(encoded, b"\x89PNG") & tf.equal(_Bytes(encoded, 24, 1)[0], 16)
    return tf.cond(is_array | is_deep_png, Deep, Ordinary)


def _Bytes(data: tf.Tensor, start: tf.Tensor | int, count: int) -> tf.Tensor:
    """Some of a string's bytes, as int32. Those past its end are 0."""
    part = tf.strings.substr(data, tf.minimum(start, tf.strings.length(data)), count)
    return tf.cast(tf.io.decode_raw(part, tf.uint8, fixed_length=count), tf.int32)


def _StartsWith(encoded: tf.Tensor, magic: bytes) -> tf.Tensor:
    return tf.equal(tf.strings.substr(encoded, 0, len(magic)), magic)


def _Split(data: tf.Tensor, marker: bytes) -> tf.Tensor:
    """What comes before the first `marker`, and what after it if there is one."""
    return tf.raw_ops.StringSplitV2(input=data[None], sep=marker, maxsplit=1).values


def _Jpeg(encoded: tf.Tensor, side: int | None) -> tf.Tensor:
    """Decodes a JPEG upright. Given a `side`, it uses a faster reduced size if that is enough."""
    decode = functools.partial(tf.io.decode_jpeg, encoded, 3, dct_method="INTEGER_ACCURATE")
    if side is None:
        pixels = decode()
    else:
        spare = tf.reduce_min(tf.io.extract_jpeg_shape(encoded)[:2]) // (2 * side)
        choice = tf.math.count_nonzero(spare >= _JPEG_RATIOS[1:], dtype=tf.int32)
        pixels = tf.switch_case(choice, [functools.partial(decode, ratio=r) for r in _JPEG_RATIOS])
    return _Upright(pixels, tf.strings.substr(encoded, 0, _EXIF_SEARCH_BYTES), b"Exif\0\0")


def _Png(encoded: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Decodes a PNG, with alpha only if it has transparency, and turns it upright by its EXIF."""
    head = _Split(encoded, b"IDAT")[0]
    # The alpha that TensorFlow adds to a picture of under 8 bits is almost 0, so none is asked for.
    pixels = tf.cond(
        (_Bytes(encoded, 25, 1)[0] >= 4) | (tf.size(_Split(head, b"tRNS")) > 1),
        lambda: tf.io.decode_png(encoded, 4, dtype),
        lambda: tf.io.decode_png(encoded, 3 if dtype == tf.uint8 else 0, dtype),
    )
    return _Upright(pixels, head, b"eXIf")


def _Array(encoded: tf.Tensor) -> tf.Tensor:
    """Decodes a `.npy` file of float32 `[height, width, 1, 3 or 4]`. Alpha goes up to 65,535."""
    sizes, start, end = _ArrayLayout(encoded)
    values = tf.io.decode_raw(tf.strings.substr(encoded, start, end - start), tf.float32)
    return tf.reshape(values, sizes)


def _ArrayLayout(encoded: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """An array's shape, and where its values start and end. A colour profile may follow them."""
    start = 10 + tf.reduce_sum(_Bytes(encoded, 8, 2) * [1, 256])
    pattern = r"(?s)\{'descr': '<f4', 'fortran_order': False, 'shape': \((\d+, \d+, [134])\).*"
    header = tf.strings.substr(encoded, 10, start - 10)
    message = "an array must be float32 of the shape (height, width, channels), in C order."
    header = shapes.Checked(header, tf.strings.regex_full_match(header, pattern), message)
    sizes = tf.strings.regex_replace(header, pattern, r"\1")
    sizes = tf.raw_ops.StringSplitV2(input=sizes[None], sep=", ").values
    sizes = tf.ensure_shape(tf.strings.to_number(sizes, tf.int32), [3])
    return sizes, start, start + 4 * tf.reduce_prod(sizes)


def _Profile(encoded: tf.Tensor) -> tf.Tensor:
    """The ICC profile of a file's colours, or an empty string."""

    def Jpeg() -> tf.Tensor:
        # The segments are read in turn, since some hold other pictures with their own profiles.
        def IsBeforePixels(start: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            marker = _Bytes(encoded, start, 2)
            return tf.equal(marker[0], 0xFF) & tf.not_equal(marker[1], 0xDA)

        def AddPart(start: tf.Tensor, profile: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            size = 2 + tf.reduce_sum(_Bytes(encoded, start + 2, 2) * [256, 1])
            segment = tf.strings.substr(encoded, start, size)
            is_part = tf.reduce_all(tf.equal(_Bytes(segment, 4, 12), list(b"ICC_PROFILE\0")))
            part = tf.strings.substr(segment, tf.where(is_part, 18, tf.strings.length(segment)), -1)
            return start + size, tf.ensure_shape(profile + part, [])

        _, profile = tf.while_loop(IsBeforePixels, AddPart, (tf.constant(2), tf.constant(b"")))
        channels = tf.io.extract_jpeg_shape(encoded)[2]
        space = tf.where(channels > 3, b"CMYK", tf.where(channels > 1, b"RGB ", b"none"))
        return colour_profiles.OfSpace(profile, space)

    def Png() -> tf.Tensor:
        parts = _Split(_Split(encoded, b"IDAT")[0], b"iCCP")
        length = _BigEndian(parts[0], tf.strings.length(parts[0]) - 4)

        def Inflate() -> tf.Tensor:
            after_name = _Split(tf.strings.substr(parts[1], 0, length), b"\0\0")[-1]
            return colour_profiles.OfSpace(tf.io.decode_compressed(after_name, "ZLIB"), b"RGB ")

        is_chunk = (tf.size(parts) > 1) & (length > 0) & (length < tf.strings.length(parts[-1]))
        has_colour = _Bytes(encoded, 25, 1)[0] & 2 > 0
        return tf.cond(is_chunk & has_colour, Inflate, lambda: tf.constant(b""))

    def Webp() -> tf.Tensor:
        length = tf.reduce_sum(_Bytes(encoded, 34, 3) * [1, 1 << 8, 1 << 16])
        return colour_profiles.OfSpace(tf.strings.substr(encoded, 38, length), b"RGB ")

    def Array() -> tf.Tensor:
        end = tf.minimum(_ArrayLayout(encoded)[2], tf.strings.length(encoded))
        return colour_profiles.OfSpace(tf.strings.substr(encoded, end, -1), b"RGB ")

    has_webp_chunk = tf.reduce_all(tf.equal(_Bytes(encoded, 30, 4), list(b"ICCP")))
    return tf.case(
        [
            (_StartsWith(encoded, b"\xff\xd8"), Jpeg),
            (_StartsWith(encoded, b"\x89PNG"), Png),
            (_StartsWith(encoded, b"RIFF") & has_webp_chunk, Webp),
            (_StartsWith(encoded, b"\x93NUMPY"), Array),
        ],
        default=lambda: tf.constant(b""),
    )


def _BigEndian(data: tf.Tensor, start: tf.Tensor | int) -> tf.Tensor:
    return tf.reduce_sum(_Bytes(data, start, 4) * [1 << 24, 1 << 16, 1 << 8, 1])


def _Bmp(encoded: tf.Tensor) -> tf.Tensor:
    """Decodes a BMP, and applies an 8-bit one's palette, which TensorFlow leaves unread."""
    pixels = tf.io.decode_bmp(encoded)

    def LookUp() -> tf.Tensor:
        start = 14 + tf.io.decode_raw(tf.strings.substr(encoded, 14, 4), tf.int32)[0]
        table = tf.io.decode_raw(
            tf.strings.substr(encoded, start, 1024), tf.uint8, fixed_length=1024
        )
        return tf.gather(tf.reshape(table, [256, 4])[:, 2::-1], tf.cast(pixels[..., 0], tf.int32))

    return tf.cond(tf.equal(tf.shape(pixels)[2], 1), LookUp, lambda: pixels[..., :3])


def _IsAnimation(encoded: tf.Tensor) -> tf.Tensor:
    def Png() -> tf.Tensor:
        # The chunk acTL comes before the pixels. It has 8 bytes, and starts with the frames' count.
        parts = _Split(_Split(encoded, b"IDAT")[0], b"\0\0\0\x08acTL")
        count = tf.reduce_sum(_Bytes(parts[-1], 2, 2) * [256, 1])
        return (tf.size(parts) > 1) & (count > 1)

    def Webp() -> tf.Tensor:
        is_extended = _StartsWith(encoded, b"RIFF") & tf.equal(_Bytes(encoded, 15, 1)[0], ord("X"))
        return is_extended & (_Bytes(encoded, 20, 1)[0] & 2 > 0)

    return tf.case(
        [
            (_StartsWith(encoded, b"GIF"), lambda: tf.shape(tf.io.decode_gif(encoded))[0] > 1),
            (_StartsWith(encoded, b"\x89PNG"), Png),
        ],
        default=Webp,
    )


def _FirstFrame(encoded: tf.Tensor) -> tf.Tensor:
    pixels = tf.raw_ops.DecodeImage(contents=encoded, expand_animations=False)
    return tf.reshape(pixels, tf.shape(pixels)[-3:])


def _GifOrWebp(encoded: tf.Tensor) -> tf.Tensor:
    """Decodes the first frame, and applies a GIF's transparency or a WebP's EXIF orientation."""
    pixels = _FirstFrame(encoded)

    def Webp() -> tf.Tensor:
        # The chunk is its name, four bytes of size, perhaps a JPEG's marker, and the EXIF block.
        parts = _Split(encoded, b"EXIF")
        chunk = tf.cond(tf.size(parts) > 1, lambda: parts[1], lambda: tf.constant(b""))
        block = tf.strings.substr(chunk + b"\0\0\0\0", 4, _EXIF_SEARCH_BYTES)
        return _Upright(pixels, b"EXIF" + _Split(block, b"Exif\0\0")[-1], b"EXIF")

    return tf.cond(_StartsWith(encoded, b"GIF"), lambda: _WithGifAlpha(encoded, pixels), Webp)


def _WithGifAlpha(encoded: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
    """Adds an alpha channel to a GIF that has a transparent colour.

    TensorFlow draws that colour black. Decoding again with it set to white shows where it is.
    """
    flags = _Bytes(encoded, 10, 1)[0]
    blocks = 13 + flags // 128 * 3 * 2 ** (flags % 8 + 1)  # After the global palette.
    before = _Split(tf.strings.substr(encoded, blocks, -1), b"\x21\xf9\x04")[0]
    start = blocks + tf.strings.length(before) + 3
    control = _Bytes(encoded, start, 15)  # The graphic control block, and the frame's header.

    def Replace(data: tf.Tensor, at: tf.Tensor, new: bytes) -> tf.Tensor:
        return tf.strings.substr(data, 0, at) + new + tf.strings.substr(data, at + len(new), -1)

    def AddAlpha() -> tf.Tensor:
        has_own_palette = tf.equal(control[5], ord(",")) & (control[14] >= 128)
        entry = tf.where(has_own_palette, start + 15, 13) + 3 * control[3]
        on_white = _FirstFrame(Replace(Replace(encoded, start, b"\0"), entry, b"\xff\xff\xff"))
        is_clear = tf.reduce_all(tf.equal(pixels, 0) & tf.equal(on_white, 255), 2, keepdims=True)
        return tf.concat([pixels, 255 * tf.cast(~is_clear, tf.uint8)], axis=2)

    is_transparent = _StartsWith(tf.strings.substr(encoded, blocks, 1), b"!") & (control[0] % 2 > 0)
    return tf.cond(is_transparent, AddAlpha, lambda: pixels)


def _Opaque(pixels: tf.Tensor, always_on_white: bool) -> tf.Tensor:
    """Lays what is transparent on white, or on black if all that it shows is nearly white."""
    pixels = tf.ensure_shape(pixels, [None, None, None])
    colour, alpha = pixels[..., :3], pixels[..., 3:]

    def Blend() -> tf.Tensor:
        ink, cover = tf.cast(colour, tf.float32), tf.cast(alpha, tf.float32) / 255
        is_light = tf.reduce_min(tf.where(cover > 0, ink, 255)) >= pictures.NEARLY_WHITE
        paper = tf.where(is_light & (not always_on_white), 0.0, 255.0)
        below_paper = (paper - ink) * cover
        is_whole = pixels.dtype.is_integer
        return tf.cast(paper - (tf.round(below_paper) if is_whole else below_paper), pixels.dtype)

    return tf.cond(tf.reduce_all(tf.equal(alpha, 255)), lambda: colour, Blend)


def _Upright(pixels: tf.Tensor, head: tf.Tensor, marker: bytes) -> tf.Tensor:
    """Turns a picture upright, by the EXIF block that follows `marker` in `head`, if any."""
    parts = _Split(head, marker)

    def Turn() -> tf.Tensor:
        # For each orientation: whether to swap the axes, then to reverse the rows and the columns.
        transforms = [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0]]
        transforms += [[1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 0]]
        move = tf.gather(transforms, _Orientation(parts[1]))
        swapped = tf.transpose(pixels, [move[0], 1 - move[0], 2])
        return tf.reverse(swapped, tf.where(move[1:])[:, 0])

    return tf.cond(tf.size(parts) > 1, Turn, lambda: pixels)


def _Orientation(exif: tf.Tensor) -> tf.Tensor:
    """Returns the orientation in an EXIF block, 1 to 8, or 0 if it is absent or damaged."""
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
