"""Writes results where the user asks, and replaces only files that lingo itself wrote."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from lingo.core.runtime import files
from lingo.core.runtime.manifests import Manifests
from lingo.core.serving import staging
from lingo.errors import UserError


class OutputWriter:
    """Writes one command's result files. It needs no TensorFlow.

    Args:
        flag: The flag with which the user chose the place, such as `--output_dir`.
    """

    def __init__(self, flag: str) -> None:
        self._flag = flag
        self._manifests = Manifests()
        self._cleared_folders: set[Path] = set()

    def IsForeign(self, path: Path) -> bool:
        """Whether writing `path` would replace something of the user's."""
        return self._manifests.IsForeign(path)

    def RefuseForeign(self, paths: Iterable[Path]) -> None:
        """Raises a UserError if any of these paths holds something of the user's."""
        foreign = [path for path in dict.fromkeys(paths) if self.IsForeign(path)]
        if not foreign:
            return
        others = f" The same goes for {len(foreign) - 1:,} more." if len(foreign) > 1 else ""
        raise UserError(
            f"{self._flag} would overwrite {foreign[0]}, which lingo did not write, or which has "
            f"changed since.{others}\nChoose another {self._flag}, or move what is there away."
        )

    def Write(self, writers: Mapping[Path, Callable[[Path], object]]) -> None:
        """Writes all these files or none. Each function writes its file to the path it is given."""
        self.RefuseForeign(writers)
        for folder in {path.parent for path in writers} - self._cleared_folders:
            staging.ClearLeftovers(folder)
            self._cleared_folders.add(folder)
        with staging.Staging() as stage:
            for path, write in writers.items():
                with files.Writing(path):
                    staged = stage(path)
                    write(staged)
                    self._manifests.Add(path, staged)
