"""Writes the export in Hugging Face's format, reading a checkpoint one weight at a time."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lingo.core.model import averages, lora
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.pretrained.export import Change, Exporter, NoAdapterError
from lingo.core.runtime import checkpointer, files
from lingo.core.serving import outputs
from lingo.errors import UserError

_log = logging.getLogger(__name__)
FOLDER = Path("export/huggingface")
ADAPTER = "adapter"


def ExporterOf(task: BaseTask) -> Exporter:
    """Returns the task's exporter. Raises UserError if its network has no Hugging Face form."""
    if not hasattr(task, "HuggingFaceModel"):
        raise UserError(
            f"{type(task).__name__} has no HuggingFaceModel(), so it cannot be written in Hugging "
            "Face's format. Try --export_format=onnx."
        )
    return Exporter(task.HuggingFaceModel())


def Export(
    exporter: Exporter, model: BaseModel, run: Path, prefix: Path, tensors: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Writes the export's folder atomically, and returns a report on it.

    The weights come from `tensors`, so the model's own variables need hold no values.
    """
    checkpointer.CheckCompatible(model, prefix, tensors)
    merged, variables = lora.Merged(tensors), model.NetworkVariables()

    def Served(name: str) -> str:
        return name + averages.SUFFIX if name + averages.SUFFIX in variables else name

    def Read(name: str) -> np.ndarray:
        value, shape = merged.get(Served(name)), variables[name].shape
        if value is None or shape != value.shape:
            raise checkpointer.CheckpointMismatchError(
                f"{prefix} does not fit the model: it has no {Served(name)} of {shape.as_list()}."
            )
        return value

    changes = {
        name: _ChangeTo(Served(name), tensors)
        for name in variables
        if name.endswith("/var") and lora.HasAdapter(name, tensors)
    }
    path = run / FOLDER
    report = {"path": str(path), "model_type": exporter.architecture.MODEL_TYPE}
    outputs.ClearLeftovers(path.parent)
    with outputs.Staging() as stage, files.Writing(path):
        staged = stage(path)
        exporter.WriteModel(staged, Read)
        if changes:
            try:
                _CheckOnlyAdaptersDiffer(model)
                exporter.WriteAdapter(staged / ADAPTER, changes)
                report["adapter"] = str(path / ADAPTER)
            except NoAdapterError as reason:
                _log.warning("The merged model is written, but no PEFT adapter: %s.", reason)
    return report


def _ChangeTo(name: str, tensors: Mapping[str, np.ndarray]) -> Change:
    """Returns the LoRA adapter of the weight, or moving average, called `name`."""
    stem, _, end = name.rpartition("/var")
    a, b = (tensors[f"{stem}/{factor}/var{end}"] for factor in ("lora_a", "lora_b"))
    return Change(a, b, float(tensors[f"{stem}/lora_scale/var"]))


def _CheckOnlyAdaptersDiffer(model: BaseModel) -> None:
    """An adapter is applied to the published weights, so the run must have kept those."""
    p = model.run_params
    if p.init_from_checkpoint_override or p.init_from_checkpoint_rules:
        raise NoAdapterError("the run started from a checkpoint, and not from the published model")
    if any(task.params.train.lora.also_train for task in model.tasks):
        raise NoAdapterError("train.lora.also_train trained whole weights too")
