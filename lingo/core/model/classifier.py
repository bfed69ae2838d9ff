"""ClassifierTask: the loss, the decoder, `predict` and the exports of any task with classes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes, tensors
from lingo.core.data.catalogue import ClassInput, Example, run_sets
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers import Column, table, text
from lingo.core.model import objectives
from lingo.core.model.metrics import BaseMetric, Metrics
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.model.serving_functions import FeedName, ServingFunction, Specs, Tensors
from lingo.core.model.task import BaseTask
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError

__all__ = ["ClassifierTask"]

Results = Callable[[Mapping[str, Any]], Iterable[Mapping[str, Any]]]
"""A task's `Results` method, for its handler."""

_TARGETS = ("label", "weight")
"""The fields of a batch that only the loss may read."""


class ClassifierTask(BaseTask):
    """Sorts examples into classes. A subclass builds its layers and gives `ComputePredictions`.

    That returns logits `[batch, classes]`, or a NestedMap with `logits`. A batch has `label`
    `[batch]`, the number of each class, and may have `weight` `[batch]`. On a `LabelInput`, the
    label may also be several classes or a number. An `embedding` beside the logits is served too.
    """

    _SCALES_NUMBERS: ClassVar[bool] = True
    """Whether the network gives a number in units of `label_spread` from `label_mean`."""

    @functools.cached_property
    def classes(self) -> Sequence[str | int]:
        """The name of each class, or its number. By default, the input's `class_names`."""
        if self.params.input is None or "class_names" not in self.params.input:
            raise ParamsError(
                f"{type(self).__name__} needs an input with class_names, such as a "
                "catalogue.ClassInput, or to set self.classes."
            )
        return list(self.params.input.Get("class_names"))

    @functools.cached_property
    def objective(self) -> objectives.Objective:
        """The objective that the input's `label_kind` selects, which gives the loss and metrics."""
        kind = getattr(self.params.input, "label_kind", "class")
        if kind == "number":
            return objectives.Number(self.classes, self.input.params.label_spread)
        if kind == "class":
            return objectives.OneClass(self.classes)
        return objectives.SeveralClasses(self.classes)

    def Logits(self, theta: NestedMap, input_batch: NestedMap) -> tf.Tensor:
        """Returns the `[batch, classes]` logits, in at least 32 bits."""
        return self._LogitsOf(self.ComputePredictions(theta, input_batch))

    def _LogitsOf(self, predictions: Any) -> tf.Tensor:
        logits = predictions["logits"] if isinstance(predictions, Mapping) else predictions
        if not logits.shape.is_compatible_with([None, len(self.classes)]):
            raise ParamsError(
                f"ComputePredictions gives logits of shape {logits.shape}, but there are "
                f"{len(self.classes):,} classes."
            )
        logits = tensors.Widen(logits)
        if self._SCALES_NUMBERS and isinstance(self.objective, objectives.Number):
            return self.input.params.label_mean + self.input.params.label_spread * logits
        return logits

    def ComputeLoss(
        self, theta: NestedMap, predictions: Any, input_batch: NestedMap
    ) -> tuple[Metrics, Mapping[str, tf.Tensor]]:
        labels, weights = self.LabelsAndWeights(input_batch)
        figures = self.objective.Figures(self._LogitsOf(predictions), labels)
        metrics = {name: tensors.WeightedMean(x, weights) for name, x in figures.items()}
        return metrics, {"loss": figures["loss"]}

    def LabelsAndWeights(self, batch: NestedMap) -> tuple[tf.Tensor, tf.Tensor]:
        """A batch's `label`, and its `weight` or else 1 for each example."""
        labels = self.objective.Labels(batch.label)
        ones = tf.ones(shapes.GetShape(labels)[:1])
        return labels, tf.convert_to_tensor(batch.get("weight", ones))

    def CheckData(self, generator: BaseInputGenerator) -> None:
        if not isinstance(generator, ClassInput) or generator.SUFFIXES:
            return
        if not any(example.text for example in generator.examples.Sample(100)):
            raise ParamsError(
                f"The examples of {type(generator).__name__} have no text, so predict must read "
                'files. Say of which kinds, as in SUFFIXES = (".wav",).'
            )

    # Decoding.

    def MainMetric(self) -> tuple[str, str]:
        return self.objective.MAIN_METRIC

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """Returns the logits, labels and losses of a batch, and an id for each example.

        The `ids` are the batch's `sample_ids`, or else its `text`, or else -1.
        """
        logits = self.Logits(theta, input_batch)
        labels, weights = self.LabelsAndWeights(input_batch)
        unnamed = tf.fill(tf.shape(weights), -1)
        ids = input_batch.get("sample_ids", input_batch.get("text", unnamed))
        decoded = NestedMap(ids=ids, labels=labels, weights=weights, logits=logits)
        decoded.losses = self.objective.Figures(logits, labels)["loss"]
        fetches = self.objective.Fetches(logits)
        decoded.update({key: x for key, x in fetches.items() if x.dtype.is_floating})
        return decoded

    def CreateDecoderMetrics(self) -> dict[str, BaseMetric]:
        return self.objective.CreateMetrics(getattr(self.children.get("input"), "NOUN", "examples"))

    def PostProcessDecodeOut(
        self, decode_out: NestedMap, metrics: Mapping[str, Any]
    ) -> list[tuple[Any, Any]]:
        return self.objective.Score(decode_out, metrics)

    # Serving.

    def ServingFunctions(self) -> Mapping[str, ServingFunction]:
        """`default` takes a batch of the fields that the network reads."""
        is_numeric = all(spec.dtype != tf.string for spec in self._feeds.values())
        function = ServingFunction(self._ClassifyFields, self._feeds, self._Example, is_numeric)
        return {"default": function}

    def _Example(self, size: int) -> dict[str, np.ndarray]:
        """Returns made-up rows for the integer feeds. One row ends in 0, as a padded row does."""
        rows = {}
        for name, spec in self._feeds.items():
            if spec.dtype.is_integer and spec.shape.rank > 1:
                rows[name] = np.ones([size, *(n or size + 1 for n in spec.shape[1:])], int)
                rows[name][0, -1] = 0
        return rows

    def ServingMetadata(self) -> Mapping[str, Any]:
        return {"class_names": list(self.classes)}

    def CreatePredictHandler(self) -> PredictHandler | None:
        if isinstance(self.input_generator, ClassInput):
            return ExampleHandler(self)
        return _ArrayHandler(self._feeds, self.Results) if len(self._feeds) == 1 else None

    def Classify(self, input_batch: NestedMap) -> Tensors:
        """Returns the `logits`, any `embedding`, and the objective's fetches for a batch.

        With one class for each example, those fetches are `probs`, the class's index as
        `prediction` and, if the classes have names, its name as `label`.
        """
        predictions = self.ComputePredictions(self.theta, input_batch)
        fetches = {}
        if self.classes:  # An encoder that has no head gives only embeddings.
            fetches["logits"] = self._LogitsOf(predictions)
            fetches |= self.objective.Fetches(fetches["logits"])
        if isinstance(predictions, Mapping) and "embedding" in predictions:
            fetches["embedding"] = tensors.Widen(predictions["embedding"])
        return fetches

    def Results(self, fetches: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the output lines of `predict` from the fetches of `Classify`."""
        return self.objective.Results(fetches)

    def _ClassifyFields(self, /, **feeds: tf.Tensor) -> Tensors:
        """Preprocesses and classifies the feeds. Fields that are not fed are filled with zeros.

        The input's preprocessing may need fields that the network never reads.
        """
        size = tf.shape(next(iter(feeds.values())))[0]
        batch = NestedMap()
        for key, spec in self._field_specs.items():
            filler = tf.zeros([size, *(n or 1 for n in spec.shape)], spec.dtype)
            batch.Set(key, feeds.get(FeedName(key), filler))
        return self.Classify(self.input_generator._PreprocessInputBatch(batch))

    @functools.cached_property
    def _field_specs(self) -> Specs:
        return self.input_generator.FieldSpecs()

    @functools.cached_property
    def _feeds(self) -> dict[str, tf.TensorSpec]:
        """The specs of a batch of those fields on which the logits depend."""
        specs = {
            FeedName(key): tf.TensorSpec([None, *spec.shape], spec.dtype)
            for key, spec in self._field_specs.items()
        }
        read: list[str] = []

        def Trace(fields: Tensors) -> None:
            sources = _UpstreamOps(self._ClassifyFields(**fields).values())
            read.extend(name for name in specs if fields[name].op in sources)

        tf.function(Trace, autograph=False).get_concrete_function(specs)
        if not read or any(name in read for name in _TARGETS):
            raise ParamsError(
                f"The logits of {type(self).__name__} depend on the fields {read}. To be served "
                "they must depend on some field, but not on label or weight."
            )
        return {name: specs[name] for name in read}


def _UpstreamOps(results: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops of a graph that some tensors are computed from."""
    found, pending = set(), [tensor.op for tensor in results]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [x.op for x in op.inputs]
    return found


class ExampleHandler(PredictHandler):
    """Reads texts, or files of the input's `SUFFIXES`, and loads them as evaluation does."""

    def __init__(self, task: ClassifierTask) -> None:
        self._task, self._generator = task, task.input
        self._fields = [key for key in task.input.Spec() if FeedName(key) in task._feeds]
        self.suffixes = task.input.SUFFIXES or self.suffixes

    def Accepts(self, path: Path) -> bool:
        reads_text = not self._generator.SUFFIXES
        return super().Accepts(path) or (reads_text and table.IsTextOrTable(path))

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        if self._generator.SUFFIXES:
            return [(str(path), self._Load(Example(name=path.name, files=(str(path),))))]
        if table.HoldsRows(path, encoding=self.encoding):
            column = Column(self._generator.TEXT_COLUMN)
            return table.ReadExamples(path, column, self._LoadText, encoding=self.encoding)
        return text.ReadExamples(path, self._LoadText, "text", encoding=self.encoding)

    def ReadPrompt(self, text: str) -> Any:
        if self._generator.SUFFIXES:
            return super().ReadPrompt(text)
        return self._LoadText(text, "--prompt")

    def _LoadText(self, text: str, where: str) -> Mapping[str, Any]:
        if not text.strip():
            raise DataError(f"{where}: the text is empty.")
        return self._Load(Example(text=text.strip(), where=where))

    def _Load(self, example: Example) -> Mapping[str, Any]:
        generator, p = self._generator, self._generator.params
        is_number = getattr(p, "label_kind", "class") == "number"
        label = "0" if is_number else p.class_names[0]  # `Load` needs one, but it is not read.
        example = example._replace(label=label)
        try:
            facts = generator.Inspect(example, run_sets.ListingParams(p)).facts
            example = example._replace(facts=facts)
            generator.Check(example)
        except DataError as error:
            raise DataError(example.Fault(error)) from None
        loaded: Mapping[str, Any] = generator.LoadChecked(example, 0, True)
        return loaded

    def Length(self, example: Mapping[str, Any]) -> int:
        return max(np.size(example[key]) for key in self._fields)

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        batch = self._generator.Collate(examples)
        feeds = {FeedName(key): batch[key] for key in self._fields}
        return self._task.Results(run("default", **feeds))


class _ArrayHandler(PredictHandler):
    """For a network of one field: reads an array, or an `.npy` file, for each example."""

    suffixes = (".npy",)

    def __init__(self, feeds: Specs, results: Results) -> None:
        self._results = results
        [(self._name, spec)] = feeds.items()
        self._shape, self._dtype = spec.shape[1:], np.dtype(spec.dtype.as_numpy_dtype)
        if not self._shape.is_fully_defined():
            self.batch_size = 1  # The network may not cope with padding.

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        try:
            with path.open("rb") as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        except ValueError:
            raise DataError(f"{path} is not an array of numbers that numpy.save wrote.") from None
        yield str(path), self.ReadArray(array, str(path))

    def ReadPrompt(self, text: str) -> Any:
        return self.ReadArray(np.array(text), "--prompt")

    def ReadArray(self, array: np.ndarray, name: str) -> np.ndarray:
        if self._dtype.kind == "O":
            is_valid = array.dtype.kind in "US"
        else:
            is_valid = array.dtype.kind in "biuf" and np.isfinite(array).all()
            if is_valid and self._dtype.kind != "f":
                is_valid = np.array_equal(array.astype(self._dtype), array)
        if not (is_valid and self._shape.is_compatible_with(array.shape)):
            wanted = "text" if self._dtype.kind == "O" else f"finite {self._dtype}"
            raise DataError(
                f"{name} is {array.dtype} {list(array.shape)}, but one example's {self._name} is "
                f"{wanted} {self._shape.as_list()}."
            )
        return array.astype(self._dtype)

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        return self._results(run("default", **{self._name: np.stack(examples)}))
