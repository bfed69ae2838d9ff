"""Writes a run's exports: all of them, checked against the live model, or none."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base.compilation import PYTHON_OPS
from lingo.core.data import arrays
from lingo.core.runtime import files
from lingo.core.serving import inference_graph, litert, saved_model, staging
from lingo.core.serving.agreement import Reference, Runner
from lingo.core.serving.live_model import LiveModel
from lingo.core.serving.predictor import Predictor
from lingo.errors import UserError

SAVED_MODEL = Path("export", "saved_model")
LITERT = {"float32": Path("export", "model.tflite"), "int8": Path("export", "model.int8.tflite")}
_SAVED_MODEL_PARTS = ("saved_model.pb", "fingerprint.pb", "variables", "assets", "debug")


def Export(
    live: LiveModel, run: Path, litert_dtype: Literal["float32", "int8"] | None = None
) -> dict[str, Any]:
    """Writes the inference graph, the SavedModel and perhaps a LiteRT file, and describes them."""
    graph, names = live.InferenceGraph(), list(live.subgraphs)
    _RefusePython(graph.graph_def)
    reference = Reference(live)
    report: dict[str, Any] = {"subgraphs": names, "unchecked": reference.unchecked}

    def Check(key: str, path: Path, runner: Runner, subgraphs: list[str]) -> None:
        quantized = path == LITERT["int8"]
        error = reference.Check(path.name, runner, subgraphs, quantized=quantized)
        report[key] = {"path": str(run / path), "error": error}

    for target in (SAVED_MODEL, inference_graph.FILE):
        staging.ClearLeftovers(run / target.parent)
    with staging.Staging() as stage, arrays.WithoutWildcards(stage(run / SAVED_MODEL)) as literal:
        folder, text = Path(literal), stage(run / inference_graph.FILE)
        with files.Writing(run / SAVED_MODEL, tf.errors.OpError):
            saved_model.Write(live, folder)
            _CopyAdditions(run / SAVED_MODEL, folder)
        with saved_model.Opened(folder) as runner:
            Check("saved_model", SAVED_MODEL, runner, names)

        files.WriteText(text, inference_graph.ToText(graph))
        # These are the checkpoint's weights, which a live trainer may have deleted by now.
        weights = folder / "variables" / "variables" if live.variables else None
        predictor = Predictor(text, names[0], weights)
        Check("inference_graph", inference_graph.FILE, _AsRunner(predictor, live), names)

        if litert_dtype:
            path, signatures = LITERT[litert_dtype], litert.Signatures(live)
            content = litert.Convert(folder, signatures, int8=litert_dtype == "int8")
            with files.Writing(run / path):
                (file := stage(run / path)).write_bytes(content)
            Check("litert", path, litert.Open(file), signatures)
    return report


def _CopyAdditions(earlier: Path, new: Path) -> None:
    """Keeps what the user put in the earlier SavedModel, such as TF Serving's `assets.extra`."""
    if not earlier.is_dir():
        return
    for path in earlier.iterdir():
        if path.name in _SAVED_MODEL_PARTS:
            continue
        if path.is_dir():
            shutil.copytree(path, new / path.name)
        else:
            shutil.copy2(path, new / path.name)


def _RefusePython(graph_def: Any) -> None:
    """Such an op would pass the check, which runs in this process, and fail in any other."""
    for node in inference_graph.Nodes(graph_def):
        if node.op in PYTHON_OPS:
            raise UserError(
                f"The model cannot be exported: {node.name} calls Python (tf.py_function or "
                "tf.numpy_function). Write that part of Inference() in TensorFlow ops."
            )


def _AsRunner(predictor: Predictor, live: LiveModel) -> Runner:
    def Run(name: str, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        keys = list(live.subgraphs[name].fetches)
        return dict(zip(keys, predictor.Run(keys, subgraph_name=name, **feeds), strict=True))

    return Run
