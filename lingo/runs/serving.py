"""Uses a trained run: for predictions, for exports, and for eager calls of its task."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import calls
from lingo.core.model import lazy_arrays, lora
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime import checkpointer, warm_start
from lingo.core.serving import export, hugging_face, live_model
from lingo.core.serving.prediction import Prediction
from lingo.core.serving.served_model import ServedModel
from lingo.errors import DataError, Suggest, UserError
from lingo.runs import messages, scoring
from lingo.runs.experiment import Experiment

_log = logging.getLogger(__name__)


class Predictions:
    """A run's model, ready for any number of passes over inputs. It needs no training data."""

    def __init__(self, chosen: Experiment, task_name: str | None) -> None:
        self.live = _Live(chosen, task_name, to_predict=True)
        self._task = TaskOf(self.live.model, task_name)
        if self._task.CreatePredictHandler() is None:
            raise UserError(
                f"{type(self._task).__name__} has no CreatePredictHandler(), so it reads no "
                "inputs. Export it with --mode=write_inference_graph, and run it with a Predictor."
            )
        self.live.Load(*_Weights(chosen, self.live.model))

    def Lines(
        self,
        inputs: Sequence[Path],
        prompts: Sequence[str],
        arrays: Iterable[Any],
        output_dir: Path | None,
        encoding: str | None,
        keep_refused: bool,
    ) -> Iterator[dict[str, Any]]:
        """Yields a result for each good input, and then raises DataError if any input failed."""
        handler = self._task.CreatePredictHandler()
        assert handler is not None
        handler.encoding = encoding
        prediction = Prediction(handler, inputs, prompts, output_dir, arrays, keep_refused)
        done = 0
        for line in prediction.Lines(lambda subgraph, /, **feeds: self.live.Run(subgraph, feeds)):
            yield line
            done += 1
        if prediction.failures:
            error = DataError(
                f"{prediction.failures:,} input(s), named above, failed; {done:,} did not."
            )
            error.add_note(prediction.first_failure)
            raise error


def Export(
    chosen: Experiment, task_name: str | None, export_format: str, int8: bool
) -> dict[str, Any]:
    """Writes the inference graph, the SavedModel and the format's files, and describes them."""
    if export_format == "huggingface":
        return _ExportToHuggingFace(chosen, task_name)
    config, (live, step) = chosen.setup.config, Restored(chosen, task_name)
    # LiteRT's converter and interpreter heed no log level.
    with contextlib.nullcontext() if config.logtostderr else messages.SilencedStderr():
        report = export.Export(live, config.folder.path, export_format, int8=int8)
    for name, cause in report["unchecked"].items():
        _log.warning("The function %s was exported but not checked. %s", name, cause)
    written = [
        report.get("litert", {}).get("path"),
        *report.get("onnx", {}).get("graphs", {}).values(),
    ]
    for path in sorted((config.folder.path / export.FOLDER).glob("model.*")):
        if path.suffix in (".onnx", ".tflite") and str(path) not in written:
            _log.info("%s is from an earlier export, and was left as it is.", path)
    return {"model": chosen.name, "step": step, "checkpoint": step, **report}


def _ExportToHuggingFace(chosen: Experiment, task_name: str | None) -> dict[str, Any]:
    """Writes only the Hugging Face folder, without a copy of the model in memory."""
    with tf.Graph().as_default():  # Its variables have names and shapes, but no values.
        model = chosen.Build(chosen.params.Copy().Set(is_inference=True))
    exporter = hugging_face.ExporterOf(TaskOf(model, task_name))
    prefix, tensors = _Weights(chosen, model)
    report = hugging_face.Export(exporter, model, chosen.setup.config.folder.path, prefix, tensors)
    step = int(tensors.get("global_step", 0))
    return {"model": chosen.name, "step": step, "checkpoint": step, "huggingface": report}


def Restored(chosen: Experiment, task_name: str | None) -> tuple[ServedModel, int]:
    """Returns the served model with the chosen checkpoint's weights, and that checkpoint's step."""
    live = _Live(chosen, task_name, to_predict=False)
    prefix, tensors = _Weights(chosen, live.model)
    live.Load(prefix, tensors)
    return live, int(tensors.get("global_step", 0))


def EagerModel(chosen: Experiment) -> BaseModel:
    """Returns the model with the chosen checkpoint's weights, fixed in evaluation mode."""
    model: BaseModel = chosen.Build(chosen.params.Copy().Set(is_eval=True))
    checkpointer.LoadNetwork(model, *_Weights(chosen, model))
    return model


def TaskOf(model: BaseModel, task_name: str | None) -> BaseTask:
    if not task_name and model.task_names != [""]:
        names = " or ".join(model.task_names)
        raise UserError(f"This model has several tasks. Add --model_task_name, with {names}.")
    return model.GetTask(task_name)


def Activations(task: BaseTask, batch: Mapping[str, Any], pattern: str) -> dict[str, np.ndarray]:
    """Maps each layer whose path matches `pattern` to the first output of its last call."""
    try:
        wanted = re.compile(pattern)
    except re.error as error:
        raise UserError(f"{pattern!r} is not a regular expression: {error}.") from None
    outputs: dict[str, np.ndarray] = {}

    def Watch(call: calls.Call, run: Callable[[], Any]) -> Any:
        result = run()
        parts = [result.logits] if hasattr(result, "logits") else tf.nest.flatten(result)
        first = next((part for part in parts if isinstance(part, tf.Tensor)), None)
        if hasattr(first, "numpy"):  # Within a traced loop, it has no value.
            outputs[call.layer.path] = np.asarray(first)
        return result

    def AsTensor(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        return tf.cast(tensor, task.params.dtype) if tensor.dtype == tf.float64 else tensor

    # Where it can, it leaves out the loss, so that the batch needs no labels.
    has_predictions = type(task).ComputePredictions is not BaseTask.ComputePredictions
    forward = task.ComputePredictions if has_predictions else task.FPropTower
    with calls.Observe(Watch):
        forward(task.theta, NestedMap(batch).Transform(AsTensor))
    if found := {path: x for path, x in outputs.items() if wanted.search(path)}:
        return found
    raise UserError(
        f"No layer's path matches {pattern!r}.{Suggest(pattern, outputs)} The pattern '' gives "
        f"all {len(outputs)}."
    )


def _Live(chosen: Experiment, task_name: str | None, *, to_predict: bool) -> ServedModel:
    return live_model.Serve(chosen.params, task_name, chosen.setup.seed, chosen.Build, to_predict)


def _Weights(chosen: Experiment, model: BaseModel) -> tuple[Path, Mapping[str, np.ndarray]]:
    """Returns the checkpoint that an evaler would score, or else the pretrained weights."""
    config = chosen.setup.config
    if not scoring.HasCheckpoint(model, config.folder) and (
        weights := warm_start.Pretrained(model)
    ):
        _log.info(
            "Using the pretrained weights as they are, since %s has no checkpoint.", config.folder
        )
        # LoRA's adapters start as no change, and a model that is built for serving has none.
        adapters = {
            k: v.numpy() for k, v in model.NetworkVariables().items() if lora.IsAdapterWeight(k)
        }
        rest = lazy_arrays.Entries({"global_step": np.zeros([], np.int64), **adapters})
        return warm_start.PRETRAINED, lazy_arrays.LazyArrays(lazy_arrays.Entries(weights) | rest)
    return scoring.ReadChosen(model, config.folder, config.checkpoint)
