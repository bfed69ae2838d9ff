"""Which set an example belongs to: by the name of its folder or table, or else by a seeded draw."""

from __future__ import annotations

import hashlib
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from lingo.errors import DataError

__all__ = ["DEV", "TEST", "TRAIN", "BySplit", "Draw", "Named"]

TRAIN, DEV, TEST = "train", "dev", "test"
_NAMES = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["dev", "val", "valid", "validation"], DEV),
    **dict.fromkeys(["test", "testing"], TEST),
}


def Named(name: str) -> str | None:
    """The set that a name stands for, if any.

    >>> Named("Validation"), Named("cats")
    ('dev', None)
    """
    return _NAMES.get(name.casefold())


def BySplit(paths: Iterable[Path]) -> dict[str, Path]:
    """Those of the paths that are named for a set, as `val/` and `train.csv.gz` are."""
    found: dict[str, Path] = {}
    for path in paths:
        stem = path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
        if (split := Named(stem)) and found.setdefault(split, path) != path:
            raise DataError(
                f"{found[split]} and {path} could each be the {split} set. Move one of them away."
            )
    return found


def Draw(key: str, seed: int) -> float:
    """A number in [0, 1) that follows from an example's name alone.

    A split by it is the same on every machine, and adding examples moves none of the others.
    """
    name = os.fsencode(f"{seed}/{unicodedata.normalize('NFC', key)}")
    return int.from_bytes(hashlib.blake2b(name, digest_size=6).digest()) / 2**48
