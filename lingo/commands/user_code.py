"""Imports the files and modules that `--model_imports` names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from lingo.commands import console
from lingo.core.params import symbols
from lingo.errors import UserError


def Locate(flag_values: Iterable[str] | None) -> list[str]:
    """Absolute paths for files and names for modules, so that they can be found from anywhere."""
    found = []
    for value in flag_values or ():
        for item in [value] if Path(value).is_file() else map(str.strip, value.split(",")):
            if item.endswith(".py") or "/" in item:
                found.append(str(Path(item).expanduser().resolve()))
            elif item.isidentifier() and Path(f"{item}.py").is_file():
                found.append(str(Path(f"{item}.py").resolve()))
            elif item:
                found.append(item)
    return list(dict.fromkeys(found))


def Import(targets: Iterable[str]) -> None:
    """Runs each file or module, which registers its models."""
    for target in targets:
        try:
            name = (
                _ImportFile(Path(target)) if Path(target).is_absolute() else _ImportModule(target)
            )
        except UserError:
            raise
        except Exception as error:
            where = "" if isinstance(error, SyntaxError) else console.UserFrame(error)
            raise UserError(
                f"Cannot import {target}: {type(error).__name__}: {error}{where}"
            ) from None
        symbols.TrustModule(name)


def _ImportModule(name: str) -> str:
    _AddToPath(Path.cwd())
    return importlib.import_module(name).__name__


def _ImportFile(path: Path) -> str:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {path}. Say where it is with --model_imports.")
    _AddToPath(path.parent)  # For the files beside it that it imports.
    if (taken := sys.modules.get(spec.name)) is not None:
        if Path(getattr(taken, "__file__", None) or "").resolve() == path:
            return spec.name
        raise UserError(
            f"{path} has the name of the module {spec.name}, which is in use. Rename it."
        )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]  # As `import` does, so that the mended file runs anew.
        raise
    return spec.name


def _AddToPath(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Last, so that a stray `random.py` hides nothing.
