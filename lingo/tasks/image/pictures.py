"""Picture files: tells them from strays, checks their headers, and reads them for `Decode`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from lingo.errors import DataError

MAX_PIXELS = 120_000_000
"""Above a 108-megapixel camera's pictures."""
MAX_FILE_BYTES = 1 << 30

_ORIENTATION = 0x0112  # EXIF's tag.
_DRAFT_SIDE = 512  # A photograph is checked at no less than this, which is several times faster.

# Not all that Pillow knows: some of its other formats run programs.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM")
_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2"),  # Refused by name, rather than passed over.
}


@dataclasses.dataclass(frozen=True, slots=True)
class Header:
    """What a picture's first bytes say."""

    height: int
    width: int
    is_grey: bool
    is_native: bool
    """Whether `Decode` takes the file's own bytes."""


def IsPicture(path: Path) -> bool:
    """Whether a file claims to be a picture, by its name or else by its content."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    try:
        ReadHeader(path)
    except DataError:
        return False
    return True


def ReadHeader(path: Path) -> Header:
    """Raises DataError for a file that is no picture, or too large a one."""
    with _Opened(path) as image:
        return _HeaderOf(image)


def Inspect(path: Path) -> tuple[Header, bytes]:
    """Decodes a picture. Returns its header, turned upright, and a digest of what it shows."""
    with _Opened(path) as image:
        header = _HeaderOf(image)
        if image.format in ("JPEG", "MPO") and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
            header = dataclasses.replace(header, height=header.width, width=header.height)
        image.draft(None, (_DRAFT_SIDE, _DRAFT_SIDE))
        _CheckPixels(path, image)
        # The same picture in another format or mode has the same digest.
        pixels = image if image.mode.startswith("I") else image.convert("RGBA")
        return header, hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).digest()


def Read(path: Path) -> bytes:
    """The bytes to give `Decode`: the file's own, or a PNG of them if it lacks that format."""
    with _Opened(path) as image:
        if _IsNative(image):
            return path.read_bytes()
        _CheckPixels(path, image)
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):
            upright = Image.fromarray(np.clip(np.asarray(upright), 0, 65535).astype(np.uint16))
        else:
            upright = upright.convert("RGBA")
        png = io.BytesIO()
        upright.save(png, "PNG", compress_level=0)
        return png.getvalue()


def _HeaderOf(image: Image.Image) -> Header:
    is_grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
    return Header(image.height, image.width, is_grey, _IsNative(image))


def _CheckPixels(path: Path, image: Image.Image) -> None:
    if image.mode == "F":
        raise DataError(f"{path}: its pixels are floats, of no set range. Save it as PNG.")


def _IsNative(image: Image.Image) -> bool:
    if image.format == "BMP":  # TensorFlow has no run lengths, bit fields or packed pixels.
        layout = image.tile[0][3] if isinstance(image, ImageFile.ImageFile) else None
        return image.info["compression"] == 0 and isinstance(layout, tuple) and layout[0] == "BGR"
    if image.format == "WEBP":
        return not getattr(image, "is_animated", False)
    return image.format in ("PNG", "JPEG", "MPO", "GIF")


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
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(f"{path}: {image.width:,} x {image.height:,} is {too_large}")
            yield image
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise DataError(f"{path}: it is {too_large}") from None
    except UnidentifiedImageError:
        raise DataError(
            f"{path}: it is damaged, or not a JPEG, PNG, GIF, BMP, WebP, TIFF or PNM picture."
        ) from None
    except Exception as error:  # Pillow's parsers raise errors of many kinds on a damaged file.
        cause = getattr(error, "strerror", None) or f"it is damaged ({error})"
        raise DataError(f"{path}: {cause}.") from None
