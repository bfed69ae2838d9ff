"""Converts a SavedModel to a LiteRT file, and runs one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from lingo.core import extras
from lingo.core.serving.agreement import Runner
from lingo.core.serving.served_model import ServedModel
from lingo.errors import UserError


def Interpreter() -> Any:
    """Returns LiteRT's `Interpreter` class, which is an optional dependency."""
    return extras.Import("ai_edge_litert.interpreter", "Checking a LiteRT file").Interpreter


def Convert(
    served: ServedModel, saved_model: Path, signatures: Sequence[str], *, int8: bool
) -> bytes:
    """Returns the bytes of a LiteRT file that uses only builtin ops.

    With `int8` it uses dynamic range quantization, which needs no calibration data.
    """
    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model), list(signatures))
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    try:
        return bytes(converter.convert())
    except Exception as error:  # The converter's own class of errors is not public.
        raise UserError(
            f"This model cannot be a LiteRT file: {_Cause(served, str(error))}.\nLeave out "
            "--export_format=litert, and serve the SavedModel."
        ) from None


def _Cause(served: ServedModel, message: str) -> str:
    """Returns the cause of a failure in one line, out of the converter's long diagnostics."""
    missing = re.findall(r"(.*)'tf\.(\w+)' op is neither a custom op", message)
    if faults := sorted({f"{op} in {served.LayerNamedIn(place)}" for place, op in missing}):
        return f"it has no builtin op for {', '.join(faults[:5])}"
    first = re.search(r"error: (?:loc\(.*?\): )?(.*)", message)
    return (first[1] if first else message)[:500]


def Open(path: Path) -> Runner:
    """Loads a LiteRT file, and returns a function that runs its signatures."""
    interpreter = Interpreter()(model_content=path.read_bytes())

    def Run(name: str, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            return dict(interpreter.get_signature_runner(name)(**feeds))
        except RuntimeError as error:
            raise UserError(f"This model converts, but LiteRT cannot run it: {error}") from None

    return Run
