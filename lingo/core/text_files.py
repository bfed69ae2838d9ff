"""Decodes the text that users hand in: params files, tables and corpora. No TensorFlow.

A file is UTF-8 unless the caller names another encoding. Nothing is guessed, because a wrong guess
gives wrong letters and no error.
"""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lingo.errors import DataError, UserError

COMPRESSED = r"\.(gz|bz2|xz)"
"""Matches the suffixes of the compressed files that are read."""

_BLOCK_BYTES = 1 << 16
_COMPRESSIONS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": ("bzip2", bz2.open),
    b"\xfd7zXZ\x00": ("xz", lzma.open),
}
# The codecs that can read a file with each byte-order mark, of which a message suggests the first.
_CODECS_OF_MARK = {
    codecs.BOM_UTF32_LE: ("utf-32", "utf-32-le"),  # It begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_BE: ("utf-32", "utf-32-be"),
    codecs.BOM_UTF16_LE: ("utf-16", "utf-16-le"),
    codecs.BOM_UTF16_BE: ("utf-16", "utf-16-be"),
    codecs.BOM_UTF8: ("utf-8", "utf-8-sig"),
}
# Python counts these as text encodings, but they interpret escapes or host names.
_NOT_FOR_FILES = ("idna", "punycode", "raw-unicode-escape", "unicode-escape")
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"{\\rtf": "rich text",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
}


class EncodingError(DataError):
    """A file's bytes are not text in the encoding that it was read in."""


def CodecName(encoding: str | None) -> str:
    """Python's own name for an encoding. Raises UserError if it is not an encoding of text.

    >>> CodecName("Windows-1250"), CodecName(None)
    ('cp1250', 'utf-8')
    """
    try:
        name = codecs.lookup("utf-8" if encoding is None else encoding).name
        "a".encode(name)  # This fails for codecs such as base64, which do not encode text.
    except (LookupError, ValueError):
        name = None
    if name is None or name in _NOT_FOR_FILES:
        raise UserError(
            f"{encoding!r} is not an encoding of text. Name one such as utf-8, utf-16, cp1252 "
            "(Western European), cp1250 (Central European), cp1251 (Cyrillic) or shift_jis."
        )
    return name


def PlainName(name: str) -> str:
    """A file's name without the suffix of its compression."""
    return re.sub(f"{COMPRESSED}$", "", name, flags=re.IGNORECASE)


def Pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Streams the text of a data file, with line feeds for line ends and no byte-order marks.

    A stray carriage return does not end a line, so that lines number as `wc -l` counts them.

    Args:
        path: A file or a pipe, plain or compressed with gzip, bzip2 or xz.
        encoding: What `--encoding` names. None means UTF-8.

    Raises:
        EncodingError: The bytes are not text in that encoding. It names the line and the flag.
        DataError: The file cannot be read, or is of another kind.
    """
    try:
        yield from _Pieces(path, _Blocks(path), CodecName(encoding))
    except _Undecodable as fault:
        raise EncodingError(f"{fault} Save it as UTF-8, or {fault.other_cure}.") from None


def ReadText(path: Path, max_chars: int | None = None, *, content: bytes | None = None) -> str:
    """The whole of a file of settings or a vocabulary. It is UTF-8, whatever `--encoding` says.

    Args:
        path: The file, gzipped or not.
        max_chars: A longer file is refused before the rest of it is read.
        content: The file's bytes, if they are read already.
    """
    pieces, length = [], 0
    try:
        for piece in _Pieces(path, _Blocks(path, content), "utf-8"):
            length += len(piece)
            if max_chars is not None and length > max_chars:
                raise DataError(f"{path} is over the limit of {max_chars:,} characters.")
            pieces.append(piece)
    except _Undecodable as fault:
        raise EncodingError(f"{fault} Save it as UTF-8.") from None
    return "".join(pieces)


def RefuseLfsPointer(path: Path, head: bytes) -> None:
    """Refuses the few lines that a clone without Git LFS has in place of a large file."""
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not data. Run `git lfs pull`.")


class _Undecodable(Exception):
    """Says what is wrong with a file's bytes. `other_cure` says how `--encoding` could help."""

    def __init__(self, fault: str, other_cure: str) -> None:
        super().__init__(fault)
        self.other_cure = other_cure


def _Pieces(path: Path, blocks: Iterator[bytes], codec: str) -> Iterator[str]:
    """Decodes a file's blocks into pieces of text. Raises at a NUL or an undecodable byte."""
    block = next(blocks, b"")
    _CheckStart(path, block, codec)
    decoder = codecs.getincrementaldecoder(codec)()
    line, held, starts_line, newline = 1, "", True, ""
    while block:
        following = next(blocks, b"")
        text, bad_byte = _Decode(decoder, block, is_last=not following)
        text = held + text
        newline = newline or _LineEnd(text)
        if "\0" in text:
            line += text.count(newline, 0, text.index("\0"))
            raise _Undecodable(
                f"{path}, line {line}: a NUL byte. The file is damaged, or not {codec.upper()} "
                "text.",
                "if it is UTF-16 without a byte-order mark, give --encoding=utf-16-le or utf-16-be",
            )
        if bad_byte is not None:
            line += text.count(newline)
            raise _Undecodable(
                f"{path}, line {line}: not {codec.upper()} text (byte 0x{bad_byte:02X}).",
                "name its encoding with --encoding, such as cp1252 for Western European Windows or "
                "cp1250 for Central European",
            )
        if following:  # Returns at the end wait to see whether a line feed comes next.
            cut = len(text.removesuffix("\r").removesuffix("\r"))
            text, held = text[:cut], text[cut:]
        else:
            text = text.removesuffix("\x1a")  # The end of a file, under DOS.
        if text := _Tidy(text.lstrip("\ufeff") if starts_line else text, newline):
            line, starts_line = line + text.count("\n"), text.endswith("\n")
            yield text
        block = following


def _CheckStart(path: Path, head: bytes, codec: str) -> None:
    """Refuses a file whose first bytes show that the codec would misread it."""
    RefuseLfsPointer(path, head)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {kind}. Save it as plain text or CSV, in UTF-8.")
    fitting = next((names for mark, names in _CODECS_OF_MARK.items() if head.startswith(mark)), ())
    if fitting and codec not in fitting:
        fault = (
            f"{path}, line 1: not {codec.upper()} text, since it starts with the byte-order mark "
            f"of {fitting[0].upper()}."
        )
        if fitting[0] == "utf-8":
            raise EncodingError(
                f"{fault} --encoding is for every file, so save them all as UTF-8 and leave it out."
            )
        raise _Undecodable(fault, f"give --encoding={fitting[0]}")
    if head and not fitting and codec in ("utf-16", "utf-32"):
        raise EncodingError(
            f"{path}, line 1: it lacks the byte-order mark that --encoding={codec} needs. If it is "
            f"{codec.upper()} all the same, give --encoding={codec}-le or {codec}-be. Otherwise "
            "save every file as UTF-8, and leave the flag out."
        )


def _Decode(
    decoder: codecs.IncrementalDecoder, block: bytes, *, is_last: bool
) -> tuple[str, int | None]:
    """Decodes a block up to its first bad byte. Returns the text, and that byte or None."""
    state = decoder.getstate()
    try:
        return decoder.decode(block, final=is_last), None
    except UnicodeDecodeError as error:
        rest = error.object[error.start :]
        decoder.setstate(state)
        return decoder.decode(block[: -len(rest)]), rest[0]


def _LineEnd(text: str) -> str:
    """Returns a carriage return if most lines end in that alone, or otherwise a line feed."""
    lone_returns = len(re.findall(r"\r(?!\r?\n)", text))
    return "\r" if lone_returns > text.count("\n") else "\n"


def _Tidy(text: str, newline: str) -> str:
    """Turns all line ends into line feeds, and drops byte-order marks that start a line."""
    if "\r" in text:
        # Several returns come of writing CRLF in Windows' text mode.
        text = re.sub(r"(?<!\r)\r++\n", "\n", text).replace(newline, "\n")
    # Files that were joined keep a mark at each seam.
    return re.sub("\n\ufeff+", "\n", text) if "\ufeff" in text else text


def _Blocks(path: Path, content: bytes | None = None) -> Iterator[bytes]:
    """Yields a file's bytes in blocks, decompressed if it is gzip, bzip2 or xz."""
    kind = None
    try:
        with path.open("rb") if content is None else io.BufferedReader(io.BytesIO(content)) as file:
            source, head = file, file.peek(10)
            for magic, (name, unpack) in _COMPRESSIONS.items():
                if re.match(magic, head):
                    kind, source = name, unpack(file)
            while block := source.read(_BLOCK_BYTES):
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        raise DataError(f"{path} is a damaged or truncated {kind} file: {error}.") from None
