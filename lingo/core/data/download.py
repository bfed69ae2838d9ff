"""Fetches a file so that it is either whole and verified, or not there at all."""

from __future__ import annotations

import hashlib
import http.client
import logging
import re
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator
from pathlib import Path

from lingo.errors import DataError, RunError, UserError

_log = logging.getLogger(__name__)

_ALGORITHM_BY_DIGITS = {32: "md5", 64: "sha256"}
_CHUNK_BYTES = 1 << 20


def Download(url: str, target: Path, checksum: str, *, timeout: float = 30.0) -> None:
    """Saves `url` as `target`, unless `target` is already there and right.

    Args:
        url: An http or https address.
        target: Where the file goes. Its folder is made if need be.
        checksum: The file's SHA-256 or MD5, in hexadecimal.
        timeout: The seconds for which the server may stay silent.

    Raises:
        UserError: `url` is no web address, or `target` cannot be written.
        DataError: `target` exists with other content. It is left as it is.
        RunError: The transfer failed, or brought another file than `checksum` describes.
    """
    checksum = checksum.lower()
    if len(checksum) not in _ALGORITHM_BY_DIGITS or not re.fullmatch("[0-9a-f]+", checksum):
        raise ValueError(f"{checksum!r} is neither a SHA-256 nor an MD5 in hexadecimal.")
    if not re.match("https?://", url, re.IGNORECASE):
        raise UserError(
            f"Cannot download {url!r}: the address must start with https:// or http://."
        )

    # Beside the target, so that the rename is atomic; unique, so that two runs may race.
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        if target.exists():
            if not _Matches(target, checksum):
                raise DataError(
                    f"{target} exists, but its checksum is not that of {url}.\n"
                    "It was left alone. Move or delete it to download the file afresh."
                )
            _log.info("%s is already there.", target)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise UserError(
            f"Cannot download to {target}: {error.strerror}. Choose a folder that you can write to."
        ) from error

    _log.info("Downloading %s to %s", url, target)
    try:
        with partial.open("wb") as file:
            file.writelines(_Chunks(url, timeout))
        if not _Matches(partial, checksum):
            raise RunError(
                f"{url} sent {partial.stat().st_size:,} bytes with the wrong checksum, which were "
                "discarded.\nA proxy or login page may be in the way. Try again, or another mirror."
            )
        partial.replace(target)
    except OSError as error:
        raise RunError(f"Cannot write {target}: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)


def _Matches(path: Path, checksum: str) -> bool:
    digest = hashlib.new(_ALGORITHM_BY_DIGITS[len(checksum)], usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest() == checksum


def _Chunks(url: str, timeout: float) -> Iterator[bytes]:
    """Yields the body of `url`. A generator, so that the disk's errors are not taken for ours."""
    try:
        with urllib.request.urlopen(url, timeout=timeout) as response:
            while chunk := response.read(_CHUNK_BYTES):
                yield chunk
            if response.length:  # What Content-Length promised and the server did not send.
                raise ConnectionError(f"the connection closed {response.length:,} bytes early")
    except (ValueError, http.client.InvalidURL) as error:
        raise UserError(f"Cannot download {url!r}: it is not a valid address ({error}).") from error
    except (OSError, http.client.HTTPException) as error:
        reason = str(error)
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        elif isinstance(error, urllib.error.URLError):
            reason = str(error.reason)
        raise RunError(
            f"Cannot download {url}: {reason}.\n"
            "Check the connection and try again, or fetch the file by other means."
        ) from error
