"""Lingvo's file patterns: `tfrecord:train-*`, `text:a.txt,b.txt`, `tfrecord:train@16`."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

from lingo.core.data.records.formats import FORMATS, Format
from lingo.core.params import ParamsError
from lingo.errors import DataError, Suggest


class Pattern(NamedTuple):
    """One of a pattern's comma-separated parts."""

    format: Format
    text: str

    def Paths(self) -> list[Path]:
        """The files that it names, sorted, of which there is at least one."""
        text = os.fspath(Path(self.text).expanduser())
        if os.path.isfile(text):  # noqa: PTH113 (A name that is too long raises in Path.)
            return [Path(text)]
        if sharded := re.fullmatch(r"(.*)@([1-9]\d{0,4})(\.[^/]*)?", text):
            return _Shards(sharded[1], int(sharded[2]), sharded[3] or "")
        # Unlike Path.glob, this passes over hidden files, such as those that macOS leaves.
        found = map(Path, sorted(glob.glob(text, recursive=True)))  # noqa: PTH207
        if paths := [path for path in found if path.is_file()]:
            return paths
        raise DataError(f"No file matches {self.text}.{_Advice(text)}")


def Parse(file_pattern: str) -> list[Pattern]:
    """The parts of a pattern. One that has no type takes that of the part before it."""
    name, _, rest = file_pattern.strip().partition(":")
    if name not in FORMATS:
        kinds = " or ".join(f"{kind}:" for kind in FORMATS)
        raise ParamsError(
            f"file_pattern must be {kinds} and then a path or glob, but is {file_pattern!r}."
        )
    if os.path.isfile(rest):  # noqa: PTH113 (Its name may have a comma.)
        return [Pattern(FORMATS[name], rest)]
    patterns = []
    for part in filter(None, map(str.strip, rest.split(","))):
        prefix, _, text = part.partition(":")
        name, text = (prefix, text) if prefix in FORMATS else (name, part)
        patterns.append(Pattern(FORMATS[name], text))
    if not patterns:
        raise ParamsError(f"file_pattern {file_pattern!r} needs a path or glob after its type.")
    return patterns


def _Shards(stem: str, count: int, suffix: str) -> list[Path]:
    paths = [Path(f"{stem}-{i:05d}-of-{count:05d}{suffix}") for i in range(count)]
    if missing := [path for path in paths if not path.is_file()]:
        raise DataError(
            f"{stem}@{count}{suffix} lacks {len(missing)} of its {count} shards. The first is "
            f"{missing[0]}."
        )
    return paths


def _Advice(text: str) -> str:
    """Returns a hint for the error about a pattern that matches no file, or ""."""
    path = Path(text)
    if re.match(r"\w+:/", text):
        return " Only local files are read: copy or mount the data."
    if os.path.isdir(text):  # noqa: PTH112
        return f" It is a folder: for the files in it, write {path / '*'}."
    if os.path.isdir(path.parent):  # noqa: PTH112
        return Suggest(path.stem, (other.stem for other in path.parent.glob("*")))
    return "" if re.search(r"[*?[]", str(path.parent)) else f" There is no folder {path.parent}."
