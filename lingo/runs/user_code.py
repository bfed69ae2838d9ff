"""The user's own code: the files and modules that `--model_imports` names, and their classes."""

from __future__ import annotations

import importlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lingo import model_registry
from lingo.core.params import symbols
from lingo.errors import UserError
from lingo.runs import messages

_WANTS_ONEDNN = 42
"""The exit status by which the subprocess says yes. No failure exits with it."""


def Locate(flag_values: Iterable[str], folder: Path = Path()) -> list[str]:
    """Splits `--model_imports` into module names and absolute paths, resolved from `folder`."""
    found = []
    for value in flag_values:
        is_one_file = os.path.isfile(folder / value)  # noqa: PTH113  Never raises.
        for item in [value] if is_one_file else map(str.strip, value.split(",")):
            if item.endswith(".py") or "/" in item:
                found.append(os.path.realpath(folder / os.path.expanduser(item)))  # noqa: PTH111
            elif item.isidentifier() and os.path.isfile(folder / f"{item}.py"):  # noqa: PTH113
                found.append(os.path.realpath(folder / f"{item}.py"))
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
            where = "" if isinstance(error, SyntaxError) else messages.UserFrame(error)
            raise UserError(
                f"Cannot import {target}: {type(error).__name__}: {error}{where}"
            ) from None
        symbols.TrustModule(name)


def NameOf(model: Any) -> str:
    """The name that a run records for a model. A task's params have none."""
    if isinstance(model, type):
        if hasattr(model, "Params"):
            raise UserError(f"model is the class {model.__name__}. Give its Params().")
        return model_registry.NameOf(model) or f"{model.__module__}.{model.__name__}"
    return model if isinstance(model, str) else ""


def ImportsFor(model: Any) -> list[str]:
    """Returns what another process must import to get this model's class or params."""
    cls = getattr(model, "cls", model)
    module = sys.modules.get(cls.__module__) if isinstance(cls, type) else None
    path = getattr(module, "__file__", None)
    # Importing a script would run it, and a notebook has no file.
    if not module or not path or module.__name__.partition(".")[0] in ("__main__", "lingo"):
        return []
    return [str(Path(path).resolve()) if Path(path).stem == module.__name__ else module.__name__]


def WantsOneDnn(name: str, imports: list[str]) -> bool:
    """Whether a model asks for oneDNN, found out without importing TensorFlow into this process.

    Only running the user's file can tell, so a file that mentions oneDNN is run in a subprocess.
    """
    files = (Path(target) for target in imports if Path(target).is_file())
    if not any(b"onednn" in path.read_bytes() for path in files):
        return model_registry.WantsOneDnn(name)
    command = [sys.executable, "-P", "-m", __name__, name, *imports]
    return subprocess.run(command, capture_output=True, check=False).returncode == _WANTS_ONEDNN


def _ImportModule(name: str) -> str:
    _AddToPath(Path.cwd())
    return importlib.import_module(name).__name__


def _ImportFile(path: Path) -> str:
    """Imports a Python file as a module named after the file, and returns that name."""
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


if __name__ == "__main__":
    Import(sys.argv[2:])
    sys.exit(_WANTS_ONEDNN if model_registry.WantsOneDnn(sys.argv[1]) else 0)
