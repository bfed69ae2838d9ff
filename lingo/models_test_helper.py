"""Tests for every model of a registry, lingo's or your own.

docs/guides/check.md has an example.
"""

from __future__ import annotations

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from lingo import model_registry, trainer
from lingo.core import left_out
from lingo.core.params import settings
from lingo.core.testing import goldens

__all__ = ["CompareToGoldenParams", "TakeStep"]
left_out.ExplainIn(__name__)


def CompareToGoldenParams(name: str, folder: Path) -> None:
    """Asserts that a model's params are those in `<folder>/<name>.txt`.

    A changed default then shows in review. `LINGO_UPDATE_GOLDENS=1` writes the file instead.
    """
    path, text = Path(folder, f"{name}.txt"), model_registry.GetParams(name, "Train").ToText()
    golden = path.read_text("utf-8") if path.exists() else None
    if golden == text:
        return
    if goldens.IsUpdating():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
        return
    problem = "There is no such file."
    if golden is not None:
        problem = settings.Describe(settings.Compare(settings.Split(golden), settings.Split(text)))
    raise AssertionError(
        f"The params of {name} are not those in {path}:\n{problem}\n"
        "If that is meant, run the test with LINGO_UPDATE_GOLDENS=1."
    )


def TakeStep(name: str, *flags: str) -> dict[str, Any]:
    """Trains a model for a step in a temporary folder, with these flags. Returns the result."""
    with (
        tempfile.TemporaryDirectory(prefix="lingo-") as folder,
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        base_flags = [f"--model={name}", f"--logdir={folder}/run", "--job=trainer", "--max_steps=1"]
        status = trainer.main([*base_flags, *flags])
    if status:
        raise AssertionError(f"{name} did not take a step:\n{err.getvalue()}")
    result: dict[str, Any] = json.loads(out.getvalue().splitlines()[-1])
    return result
