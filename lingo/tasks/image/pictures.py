"""Recognises picture files, checks them, and reads them for `decoding.Decode`."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import re
import stat
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from lingo.core import extras
from lingo.core.data.catalogue import Example
from lingo.errors import DataError, UserError
from lingo.tasks.image import colour_profiles, depth

MAX_PIXELS = 120_000_000
"""Above a 108-megapixel camera's pictures."""
MAX_FILE_BYTES = 1 << 30
NEARLY_WHITE = 224
"""A transparent picture with nothing darker than this would vanish on white."""

ANIMATION_FAULT = (
    "it is an animation, and the model reads one picture. Save each frame, or the one that counts, "
    "as a file of its own."
)

# Maps mark what was not measured with one of these, or with about the lowest float.
_NO_DATA, _NO_DATA_BELOW = (-9999, -32767, -32768, -99999), -1e30
_ORIENTATION = 0x0112  # EXIF's tag.
_PURPOSE, _WIDTH, _HEIGHT = 254, 256, 257  # TIFF's tags, as are the next four.
_BITS, _PHOTOMETRIC, _PLANAR = 258, 262, 284
_EXTRA_BANDS = 338
_WHITE_IS_ZERO, _IN_PLANES, _NOT_ALPHA = 0, 2, 0  # Values of the last three.
_REDUCED_OR_MASK = 0b101  # The bits of a page's purpose that say that it only serves another.
_FAINTEST_ALPHA = 16
_NOISE = 8.0  # The spread of values, of 255, in a photograph of the dark or a scan of a blank page.
_DRAFT_SIDE = 512  # A photograph is checked at no less than this, which is several times faster.
_THUMBNAIL = (8, 8)

# Not all that Pillow knows: some of its other formats run programs.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
_LOSSY_FORMATS = ("JPEG", "MPO", "GIF", "WEBP", "AVIF", "HEIF", "JPEG2000")
_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".heic", ".heif", ".hif", ".avif", ".jp2"),
    ".jxl",  # Refused by name, rather than passed over.
}
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)(?!.*avi[fs])", re.DOTALL)
_SIXTEEN_BITS = re.compile(r"(.*;16)([BLN])")  # In one of Pillow's raw modes, with the byte order.


class Facts(NamedTuple):
    """What the check of a picture finds."""

    height: int
    width: int
    has_colour: bool
    is_native: bool
    """Whether `Decode` takes the file's own bytes."""
    levels: depth.Levels | None
    """The range of its values, if it is deep."""
    in_version_1: tuple[int, int, bool]
    """`height`, `width` and `has_colour`, as `input.reading_version` 1 took them from a header."""
    spread: float
    """The most that any of its channels varies, on the scale of its own values."""
    is_lossy: bool
    """Whether its format may have changed its pixels."""
    thumbnail: str
    """A few grey levels in Base64, by which copies are found."""

    @property
    def aspect_ratio(self) -> float:
        return self.width / self.height

    @property
    def greys(self) -> np.ndarray:
        """The levels of `thumbnail`, as a vector."""
        return np.frombuffer(base64.b64decode(self.thumbnail), np.uint8)


def FactsOf(example: Example) -> Facts:
    """An example's facts, which the catalogue keeps as plain lists."""
    facts = Facts(*example.facts)
    return facts._replace(levels=depth.Levels(*facts.levels)) if facts.levels else facts


def FlatBelow(spreads: Iterable[float]) -> float:
    """Returns the spread, of 255, below which a picture counts as blank.

    `spreads` are those of the training pictures. The result lies well below all of them.
    """
    return round(min(min(spreads) / 4, _NOISE), 3)


def IsPicture(path: Path) -> bool:
    """Whether a file claims to be a picture, by its name or else by its content."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    with contextlib.suppress(DataError), _Opened(path):
        return True
    return False


def Inspect(path: Path, reading_version: int = 2) -> tuple[Facts, bytes]:
    """Decodes a picture. Returns its facts, and a digest that is the same in any format or mode."""
    with _Opened(path) as image:
        _RefuseFurtherPages(path, image, reading_version)
        width, height = stored_size = image.size
        is_native = _IsNative(image, reading_version)
        is_colour_mode = not _IsGreyMode(image.mode)
        image.draft(None, (_DRAFT_SIDE, _DRAFT_SIDE))
        values = _DeepValues(path, image, reading_version)
        # Pillow has already turned a TIFF.
        if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8) and image.format != "TIFF":
            width, height = height, width
        old_size = (height, width) if image.format in ("JPEG", "MPO") else stored_size[::-1]
        in_version_1 = (*old_size, is_colour_mode)
        levels = None if values is None else depth.Measure(values[..., :3])
        pixels = np.asarray(image.convert("RGBA")) if values is None else _Narrowed(values)
        channels = np.moveaxis(pixels if values is None else values[..., :3], 2, 0)
        spread = max(float(channel.max()) - float(channel.min()) for channel in channels)
        digest = hashlib.sha256(repr(pixels.shape[1::-1]).encode() + pixels.tobytes()).digest()
        has_colour = _HasColour(pixels)
        facts = (height, width, has_colour, is_native, levels, in_version_1, spread)
        grey = _Grey(image, values).resize(_THUMBNAIL, Image.Resampling.BICUBIC)
        thumbnail = base64.b64encode(grey.tobytes()).decode()
        return Facts(*facts, image.format in _LOSSY_FORMATS, thumbnail), digest


def Grey(path: Path, side: int) -> Image.Image:
    """A picture in 8 bits of grey. A large photograph may have been scaled down towards `side`."""
    with _Opened(path) as image:
        image.draft(None, (side, side))
        return _Grey(image, _DeepValues(path, image))


def _Grey(image: Image.Image, deep_values: np.ndarray | None) -> Image.Image:
    """Returns a picture upright, on white, in 8-bit grey. A deep one is scaled to fill that."""
    if deep_values is not None:
        values = deep_values[..., :3].mean(axis=2, dtype=np.float32)
        values -= values.min()
        return Image.fromarray((values * (255 / (values.max() or 1))).astype(np.uint8))
    upright = ImageOps.exif_transpose(image)
    if upright.has_transparency_data:
        paper = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(paper, upright.convert("RGBA"))
    return (upright if upright.mode in ("L", "RGB") else upright.convert("RGB")).convert("L")


def Read(path: Path, reading_version: int = 2) -> bytes:
    """The bytes to give `Decode`: the file's own, or else the picture as a PNG or an array."""
    with _Opened(path) as image:
        _RefuseFurtherPages(path, image, reading_version)
        if _IsNative(image, reading_version):
            return path.read_bytes()
        file, profile = io.BytesIO(), colour_profiles.ProfileOf(image)
        if (values := _DeepValues(path, image, reading_version)) is not None:
            np.save(file, np.ascontiguousarray(values, "<f4"))
            return file.getvalue() + profile
        upright = ImageOps.exif_transpose(image)
        if reading_version > 1 and colour_profiles.NeedsPillow(image):
            upright, profile = colour_profiles.ConvertWithPillow(upright), b""
        upright.convert("RGBA").save(file, "PNG", compress_level=0, icc_profile=profile)
        return file.getvalue()


def BytesInFormat1(path: Path) -> bytes:
    """Returns the bytes by which a run of format 1 knows a picture: the file's, or a PNG's.

    Such runs stored a digest of these, so they must not change when `Read` does.
    """
    with _Opened(path) as image:
        if _IsNative(image, reading_version=1):
            return path.read_bytes()
        upright, file = ImageOps.exif_transpose(image), io.BytesIO()
        if upright.mode.startswith("I"):
            upright = Image.fromarray(np.clip(np.asarray(upright), 0, 65535).astype(np.uint16))
        else:
            upright = upright.convert("RGBA")
        upright.save(file, "PNG", compress_level=0)
        return file.getvalue()


def FromArray(pixels: np.ndarray, name: str) -> bytes:
    """Encodes uint8 `[height, width]` or `[height, width, 1, 3 or 4]` as a PNG for `Decode`."""
    has_channels = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if pixels.dtype != np.uint8 or not has_channels or not pixels.size:
        raise DataError(
            f"{name} is {pixels.dtype} {list(pixels.shape)}, but a picture is uint8 [height, "
            "width] or [height, width, 3]. Give a list of them, with values from 0 to 255."
        )
    file = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def Preview(
    path: Path, size: tuple[int, int], value_range: tuple[float, float] | None
) -> list[Image.Image]:
    """Red, green and blue as floats of 0 to 255, much as `Decode` gives them, without TensorFlow.

    A large photograph may be scaled down, but not below `size`, a height and a width.
    """
    with _Opened(path) as image:
        image.draft(None, (2 * max(size),) * 2)
        values = _DeepValues(path, image)
        if values is None:
            black, white, opaque = 0.0, 255.0, 255
            values = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
        else:
            (black, white), opaque = value_range or (0.0, 65535.0), 65535
    colour = (values[..., :3].astype(np.float32) - black) * (255 / (white - black))
    if not (values[..., 3:] == opaque).all():
        cover = values[..., 3:].astype(np.float32) / opaque
        paper = 0 if (colour[cover[..., 0] > 0] >= NEARLY_WHITE).all() else 255
        colour = paper + (colour - paper) * cover
    return [Image.fromarray(colour[..., index % colour.shape[2]]) for index in range(3)]


def _RefuseFurtherPages(path: Path, image: Any, reading_version: int) -> None:
    """Refuses further pictures or bands. Thumbnails, masks and pyramid levels do not count."""
    if reading_version == 1:
        return
    if image.format in ("GIF", "PNG", "WEBP", "AVIF") and image.is_animated:
        raise DataError(f"{path}: {ANIMATION_FAULT}")
    if image.format != "TIFF":
        return
    first = image.tag_v2
    if _NOT_ALPHA in first.get(_EXTRA_BANDS, ()) or (image.mode == "RGBA" and _IsBand(path)):
        raise DataError(
            f"{path}: it has a further band, such as infrared, which the model would not see. "
            "Save the one or three bands that count as a grey or RGB picture."
        )
    for page in _FurtherPages(path, first.next):
        if page.get(_PURPOSE, 0) & _REDUCED_OR_MASK or _IsScaledDown(page, first):
            continue
        raise DataError(
            f"{path}: it is a TIFF of several pages, and the model reads one picture. Save each "
            "page, or the one that counts, as a file of its own."
        )


def _IsBand(path: Path) -> bool:
    """Whether a TIFF's alpha channel holds measurements. GDAL marks any fourth band as alpha.

    Real transparency is largely opaque where it is not clear, or else fades evenly. A band has
    texture all over, or if it has 12 bits in a file of 16, would make the picture all but clear.
    """
    with _Opened(path) as image:
        alpha = np.asarray(image.getchannel("A"), np.int16)
    num_shown = np.count_nonzero(alpha)  # A band is 0 where it has no data.
    is_textured = 3 * np.sum(np.abs(np.diff(alpha, n=2, axis=1)) > 1) > num_shown
    is_mask = 8 * np.sum(alpha == 255) > num_shown
    return bool((is_textured and not is_mask) or 0 < alpha.max() <= _FAINTEST_ALPHA)


def _FurtherPages(path: Path, offset: int) -> Iterator[Any]:
    """The tags of a TIFF's pages from this one on, even of those that Pillow cannot decode."""
    seen = {0}
    with path.open("rb") as file:
        header = file.read(16)
        is_big_tiff = 43 in header[2:4]
        while offset not in seen:
            seen.add(offset)
            page = TiffImagePlugin.ImageFileDirectory_v2(header if is_big_tiff else header[:8])
            file.seek(offset)
            page.load(file)
            if _WIDTH not in page or _HEIGHT not in page:  # Some writers end with a stray offset.
                return
            yield page
            offset = page.next or 0


def _IsScaledDown(page: Any, first: Any) -> bool:
    """Whether a page is much smaller than the first, and in its proportions but for rounding."""
    scale = max(page[_WIDTH], page[_HEIGHT]) / max(first[_WIDTH], first[_HEIGHT])
    return scale <= 0.75 and all(abs(page[x] - scale * first[x]) <= 2 for x in (_WIDTH, _HEIGHT))


def _HasColour(pixels: np.ndarray) -> bool:
    if pixels.shape[2] == 1:
        return False
    red, green, blue, *alpha = np.moveaxis(pixels, 2, 0)
    return bool((((red != green) | (red != blue)) & (alpha[0] > 0 if alpha else True)).any())


def _IsGreyMode(mode: str) -> bool:
    return mode in ("1", "L", "LA", "F") or mode.startswith("I")


def _DeepValues(path: Path, image: Any, reading_version: int = 2) -> np.ndarray | None:
    """The upright `[height, width, 1, 3 or 4]` of a picture of over 8 bits, or else None."""
    tags: Any = image.tag_v2 if image.format == "TIFF" and reading_version > 1 else {}
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(ImageOps.exif_transpose(image))[..., None]
        if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits.
            values = 1 - values if image.mode == "F" else ~values
        is_known = np.isfinite(values)  # Maps and scans mark what was not measured as NaN.
        if not is_known.any():
            raise DataError(f"{path}: none of its pixels is a finite number.")
        lowest = float(values[is_known].min())
        if reading_version > 1 and (lowest in _NO_DATA or lowest < _NO_DATA_BELOW):
            is_measured = is_known & (values > lowest)
            is_known = is_measured if is_measured.any() else is_known
        return np.where(is_known, values, values[is_known].min())
    tiles = getattr(image, "tile", None)
    if not tiles or image.mode not in ("RGB", "RGBA"):
        return None
    if tiles[0].codec_name == "ppm" and (most := tiles[0].args[-1]) > 255:
        shape = (image.height, image.width, 3)
        values = np.fromfile(path, ">u2", np.prod(shape), offset=tiles[0].offset).reshape(shape)
        return np.asarray(np.round(values * (65535 / most)), np.uint16)  # As Pillow scales grey.
    if tags.get(_PLANAR) == _IN_PLANES and 16 in tags[_BITS]:
        image.tile = tiles = [_AsDeepPlane(path, tile, tags.prefix) for tile in tiles]
    if not _SIXTEEN_BITS.fullmatch(_RawMode(tiles[0])):
        return None

    # Pillow keeps only the high byte of 16-bit colour. The other byte order gives the low one.
    is_grey_with_alpha = _RawMode(tiles[0]).startswith("LA")
    with _Opened(path) as again:
        assert isinstance(again, ImageFile.ImageFile)
        again.tile = [_ForLowBytes(tile) for tile in tiles]
        low = np.asarray(ImageOps.exif_transpose(again))
    high = np.asarray(ImageOps.exif_transpose(image), np.uint16)
    return np.asarray(256 * high + (low[..., [1, 1, 1, 3]] if is_grey_with_alpha else low))


def _RawMode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _AsDeepPlane(path: Path, tile: Any, byte_order: bytes) -> Any:
    """Marks a tile of a TIFF with separate colour planes as 16 bits, which Pillow reads as 8."""
    if tile.codec_name != "raw":
        raise DataError(
            f"{path}: its 16-bit colours are compressed in separate planes, which cannot be read "
            "in full. Save it uncompressed, or with its colours interleaved."
        )
    mode = _RawMode(tile) + (";16L" if byte_order == b"II" else ";16B")
    return tile._replace(args=(mode, *tile.args[1:]))


def _ForLowBytes(tile: Any) -> Any:
    """Returns a tile that unpacks in the other byte order, and so gives the low bytes."""
    bands, order = _RawMode(tile)[:-1], _RawMode(tile)[-1]
    is_big = order == "B" or (order == "N" and sys.byteorder == "big")
    # Pillow has no such mode for grey with alpha, whose four bytes are read as four channels.
    mode = "RGBA" if bands.startswith("LA") else bands + ("L" if is_big else "B")
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)


def _Narrowed(values: np.ndarray) -> np.ndarray:
    """Deep values in the smallest type that holds them. Those of 8 bits become RGBA."""
    colour, alpha = values[..., :3], values[..., 3:]
    if (colour % 1).any() or colour.min() < 0 or colour.max() > 65535:
        return values
    if colour.max() > 255 and (colour % 257).any():
        return values.astype(np.uint16)
    rgba = np.full([*values.shape[:2], 4], 255, np.uint8)
    rgba[..., :3] = colour // 257 if colour.max() > 255 else colour
    rgba[..., 3:] = alpha // 257 if alpha.size else 255
    return rgba


def _IsNative(image: Image.Image, reading_version: int) -> bool:
    """Whether TensorFlow's ops can decode the file itself, without conversion by Pillow."""
    if reading_version > 1 and colour_profiles.NeedsPillow(image):
        return False
    if image.format == "BMP":  # TensorFlow has no run lengths, bit fields or packed pixels.
        layout = image.tile[0][3] if isinstance(image, ImageFile.ImageFile) else None
        return image.info["compression"] == 0 and isinstance(layout, tuple) and layout[0] == "BGR"
    if image.format == "WEBP":
        return not getattr(image, "is_animated", False)
    return image.format in ("PNG", "JPEG", "MPO", "GIF")


def _FormatsFor(path: Path) -> tuple[str, ...]:
    """The formats that Pillow may try. For HEIF, this loads the library that reads it."""
    with path.open("rb") as file:
        if not _HEIF.match(file.read(40)):
            return _FORMATS
    try:
        extras.Import("pillow_heif", "Reading HEIC").register_heif_opener()
    except UserError as error:
        raise DataError(f"{path}: {error}") from None
    return ("HEIF",)


@contextlib.contextmanager
def _Opened(path: Path) -> Iterator[Image.Image]:
    """A picture whose header is within the limits. Any failure in the block names the file."""
    too_large = f"over the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            raise DataError(f"{path}: it is empty, or not a regular file.")
        if status.st_size > MAX_FILE_BYTES:
            raise DataError(f"{path}: it is over the limit of {MAX_FILE_BYTES >> 30} GiB a file.")
        formats = _FormatsFor(path)
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(f"{path}: {image.width:,} x {image.height:,} is {too_large}")
            yield image
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise DataError(f"{path}: it is {too_large}") from None
    except UnidentifiedImageError:
        raise DataError(
            f"{path}: it is damaged, or not a JPEG, PNG, GIF, BMP, WebP, TIFF, PNM, HEIC, AVIF or "
            "JPEG 2000 picture. A TIFF of floats must be grey, in 32 bits. Of a multispectral "
            "TIFF, save one or three bands as grey or RGB."
        ) from None
    except Exception as error:  # Pillow's parsers raise errors of many kinds on a damaged file.
        cause = getattr(error, "strerror", None) or f"it is damaged ({error})"
        raise DataError(f"{path}: {cause}.") from None
