"""Writes a run's exports. If any differs from the live model, none is written."""

from __future__ import annotations

import itertools
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from lingo.core import json_text
from lingo.core.base.compilation import PYTHON_OPS
from lingo.core.data import arrays
from lingo.core.params import assets
from lingo.core.runtime import bundles, files
from lingo.core.serving import inference_graph, litert, onnx_files, outputs
from lingo.core.serving.agreement import Reference
from lingo.core.serving.predictor import Predictor
from lingo.core.serving.served_model import ServedModel
from lingo.errors import UserError

FOLDER = Path("export")
SAVED_MODEL = FOLDER / "saved_model"
METADATA = FOLDER / "model.json"
_FILE_NAMES = {"litert": "a LiteRT file", "onnx": "an ONNX file"}

_OWN_PARTS = ("saved_model.pb", "fingerprint.pb", "variables", "assets", "debug")


def Export(
    served: ServedModel, run: Path, export_format: str = "saved_model", *, int8: bool = False
) -> dict[str, Any]:
    """Writes the inference graph, the SavedModel and the format's files, and describes them."""
    portable = _Portable(served, export_format) if export_format in _FILE_NAMES else []
    graph = served.InferenceGraph()
    _RefusePython(graph.graph_def)
    reference = Reference(served)
    for target in (SAVED_MODEL, inference_graph.FILE):
        outputs.ClearLeftovers(run / target.parent)
    with outputs.Staging() as stage, arrays.WithoutWildcards(stage(run / SAVED_MODEL)) as literal:
        writer = _Writer(served, reference, run, stage)
        loaded = writer.WriteSavedModel(Path(literal))
        writer.WriteInferenceGraph(graph)
        if export_format == "litert":
            writer.WriteLiteRt(Path(literal), portable, int8)
        if export_format == "onnx":
            writer.WriteOnnx(loaded, portable, int8)
        if portable:
            writer.WriteMetadata()
    return {"subgraphs": served.exported, "unchecked": reference.unchecked, **writer.report}


def _Portable(served: ServedModel, export_format: str) -> list[str]:
    """Returns the names of the serving functions that go into a LiteRT or ONNX export."""
    names = [name for name in served.exported if served.functions[name].portable]
    if not names:
        raise UserError(
            f"This model cannot be {_FILE_NAMES[export_format]}: none of its serving functions is "
            "portable. Add one that takes numbers, not strings, and give it portable=True."
        )
    if export_format == "onnx":
        return names
    # LiteRT has fewer ops, so it gets only each task's first function, and any function that
    # continues from that one's state, such as a decoder's step.
    chosen = []
    for _, of_task in itertools.groupby(names, lambda name: name.rpartition("/")[0]):
        first, *others = of_task
        own_name = first.rpartition("/")[2]
        chosen += [first, *(x for x in others if served.functions[x].follows == own_name)]
    return chosen


def _RefusePython(graph_def: Any) -> None:
    """Refuses ops that call Python. They would pass the check here, and fail in another process."""
    for node in inference_graph.Nodes(graph_def):
        if node.op in PYTHON_OPS:
            raise UserError(
                f"The model cannot be exported: {node.name} calls Python (tf.py_function or "
                "tf.numpy_function). Write that part in TensorFlow ops."
            )


class _Writer:
    """Each method stages one export, checks it, and adds its `path` and `error` to the report."""

    def __init__(
        self, served: ServedModel, reference: Reference, run: Path, stage: Callable[[Path], Path]
    ) -> None:
        self._served, self._reference, self._run, self._stage = served, reference, run, stage
        self.report: dict[str, Any] = {}

    def WriteSavedModel(self, staged: Path) -> LoadedSavedModel:
        path = self._run / SAVED_MODEL
        with files.Writing(path, tf.errors.OpError):
            _WriteSavedModel(self._served, staged, earlier=path)
        loaded = LoadedSavedModel(staged)
        error = self._reference.Check(path.name, loaded, self._served.exported)
        self.report["saved_model"] = {"path": str(path), "error": error}
        return loaded

    def WriteInferenceGraph(self, graph: Any) -> None:
        """Stages the inference graph's file, and checks its results against the reference."""
        path, names = self._run / inference_graph.FILE, self._served.exported
        staged = self._stage(path)
        files.WriteText(staged, inference_graph.ToText(graph))
        # A live trainer may have deleted the run's own checkpoint by now.
        with tempfile.TemporaryDirectory(dir=staged.parent) as folder:
            bundles.Write(Path(folder, "weights"), self._served.Weights())
            predictor = Predictor(staged, names[0], Path(folder, "weights"))

        def Run(name: str, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
            keys = list(graph.subgraphs[name].fetches)
            return dict(zip(keys, predictor.Run(keys, subgraph_name=name, **feeds), strict=True))

        error = self._reference.Check(path.name, Run, names)
        self.report["inference_graph"] = {"path": str(path), "error": error}

    def WriteLiteRt(self, source: Path, names: list[str], int8: bool) -> None:
        path = self._run / FOLDER / ("model.int8.tflite" if int8 else "model.tflite")
        content, staged = litert.Convert(self._served, source, names, int8=int8), self._stage(path)
        with files.Writing(path):
            staged.write_bytes(content)
        error = self._reference.Check(path.name, litert.Open(staged), names, quantized=int8)
        self.report["litert"] = {"path": str(path), "error": error}

    def WriteOnnx(self, source: LoadedSavedModel, names: list[str], int8: bool) -> None:
        """Writes the first function as `model.onnx`, and the others as `model.<name>.onnx`."""
        paths: dict[str, Path] = {}
        staged: dict[str, Path] = {}
        for name in names:
            parts = ["model", *(name.split("/") if paths else []), *(["int8"] if int8 else [])]
            paths[name] = self._run / FOLDER / ".".join([*parts, "onnx"])
            staged[name] = self._stage(paths[name])
            with files.Writing(paths[name]):
                signature = source.signatures[name]
                onnx_files.Write(self._served, name, signature, staged[name], int8=int8)
        first, runner = paths[names[0]], onnx_files.Open(self._served, staged)
        error = self._reference.Check(first.name, runner, names, quantized=int8)
        graphs = {name: str(path) for name, path in paths.items()}
        self.report["onnx"] = {"path": str(first), "error": error, "graphs": graphs}

    def WriteMetadata(self) -> None:
        """Writes `model.json`, and beside it the run's own files, such as its vocabulary."""
        served, path = self._served, self._run / METADATA
        of_tasks = {prefix: dict(task.ServingMetadata()) for prefix, task in served.tasks.items()}
        references = assets.References(served.model.params)
        names = {key: assets.FileName(reference) for key, reference in references.items()}
        for reference in set(references.values()):
            target = path.with_name(assets.FileName(reference))
            with files.Writing(target):
                self._stage(target).write_bytes(assets.Read(reference))
        metadata = of_tasks.get("", of_tasks) | {"files": names}
        files.WriteText(self._stage(path), json_text.ToJson(metadata) + "\n")
        self.report["metadata"] = {"path": str(path)}


def _WriteSavedModel(served: ServedModel, folder: Path, earlier: Path) -> None:
    """Writes a SavedModel, keeping any files that the user added to the `earlier` one."""
    served.WriteSavedModel(folder)
    for path in earlier.iterdir() if earlier.is_dir() else ():
        if path.name in _OWN_PARTS:
            continue
        if path.is_dir():
            shutil.copytree(path, folder / path.name)
        else:
            shutil.copy2(path, folder / path.name)
    assets.Save(served.model.params, folder / "assets.extra")  # For clients; the graph needs none.


class LoadedSavedModel:
    """A SavedModel in this process. Calling it runs a signature."""

    def __init__(self, folder: Path) -> None:
        self._root = tf.saved_model.load(str(folder))  # It owns the signatures' variables.
        self.signatures = self._root.signatures

    def __call__(self, name: str, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        tensors = {key: tf.constant(value) for key, value in feeds.items()}
        return {key: x.numpy() for key, x in self.signatures[name](**tensors).items()}
