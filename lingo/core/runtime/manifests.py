"""Tells the files that lingo wrote from the user's. Needs no TensorFlow."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

FILE_NAME = ".lingo-manifest"


class Manifests:
    """Reads and extends the hidden file in each folder that lists what lingo wrote there.

    Each line has a file's name and its SHA-256 as JSON. Lines are only ever added, so several
    processes can write to one folder, and a crash damages no earlier line.
    """

    def __init__(self) -> None:
        self._entries_by_folder: dict[Path, set[tuple[str, str]]] = {}

    def IsForeign(self, path: Path) -> bool:
        """Whether something is at `path` that lingo did not write, or that has changed since."""
        if not os.path.lexists(path):
            return False
        if path.is_symlink() or not path.is_file():
            return True
        entries = self._Entries(path.parent)
        return not entries or (path.name, _Digest(path)) not in entries

    def Names(self, folder: Path) -> set[str]:
        """The names of all the files that lingo has written in a folder."""
        return {name for name, _ in self._Entries(folder)}

    def Add(self, path: Path, staged: Path | None = None) -> None:
        """Lists `path`. If the file is yet to be moved there, `staged` is where it is now."""
        name, digest = path.name, _Digest(staged or path)
        entries = self._Entries(path.parent)
        if (name, digest) in entries:
            return
        with path.with_name(FILE_NAME).open("a", encoding="utf-8") as file:
            # The line break comes first, since a crash may have cut the last line short.
            file.write("\n" + json.dumps({"name": name, "sha256": digest}))
        entries.add((name, digest))

    def _Entries(self, folder: Path) -> set[tuple[str, str]]:
        if folder not in self._entries_by_folder:
            self._entries_by_folder[folder] = _Read(folder / FILE_NAME)
        return self._entries_by_folder[folder]


def _Read(manifest: Path) -> set[tuple[str, str]]:
    """Returns the `(name, sha256)` pairs that a manifest lists, or none if it is missing."""
    entries: set[tuple[str, str]] = set()
    if not manifest.is_file():
        return entries
    for line in manifest.read_bytes().splitlines():
        try:
            fields = json.loads(line)
            entries.add((fields["name"], fields["sha256"]))
        except (ValueError, KeyError, TypeError):
            continue  # A damaged line's file counts as the user's, which is safe.
    return entries


def _Digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
