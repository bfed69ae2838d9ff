"""The base classes of tasks and registered models that start from a published model."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from lingo.core.base.layer import BaseLayer, Weight
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.model import named_axes, schedule
from lingo.core.model.classifier import ClassifierTask
from lingo.core.model.model_params import SingleTaskModelParams
from lingo.core.model.serving_functions import Tensors
from lingo.core.model.task import BaseTask
from lingo.core.model.train_params import TrainParams
from lingo.core.params import Positive, assets
from lingo.core.params.nested_map import NestedMap
from lingo.core.pretrained import architecture, config, model
from lingo.core.pretrained.architecture import Kind
from lingo.core.pretrained.export import ModelToExport
from lingo.errors import DataError


class PretrainedTask(BaseTask):
    """A task whose network starts from published weights, and is served with them if it has no run.

    It mixes with another task: `class Mine(LanguageModel, PretrainedTask)`, with
    `class Params(LanguageModel.Params, PretrainedTask.Params)`.
    """

    KIND: ClassVar[Kind]
    """The kind of published model that the task takes."""
    NETWORK: ClassVar[str] = "network"
    """The name of the param that an architecture configures, and of the child made of it."""

    class Params(BaseTask.Params):
        pretrained: str = ""
        """A folder as `save_pretrained` writes it, or the name of a model on Hugging Face's hub."""
        pretrained_config: assets.File = None
        """The pretrained model's `config.json`, which the run keeps for its exports."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.pretrained_config and tf.executing_eagerly():  # A graph allocates nothing yet.
            fields = config.ReadJson(Path(p.pretrained_config), assets.Read(p.pretrained_config))
            found, checked = architecture.Identify(fields, p.pretrained, self.KIND)
            train = None if p.is_inference or self.IsMostlyFrozen(p) else p.train
            model.RequireMemory(p.pretrained, found.CountWeights(checked), train)

    @classmethod
    def IsMostlyFrozen(cls, p: Any) -> bool:
        """Whether a task with these params trains so little that it needs memory as if served."""
        return False

    def HeadClasses(self) -> Sequence[str]:
        """The name of each output of the network's head, if it is a classifier."""
        return []

    def HuggingFaceFiles(self) -> Mapping[str, bytes]:
        """Returns the export's files besides the config and weights, such as `TokenizerFiles`."""
        return {}

    def HuggingFaceFields(self) -> Mapping[str, Any]:
        """Returns the fields that replace those of the published config in an export."""
        if not (classes := self.HeadClasses()):
            return {}
        return {
            "id2label": {str(number): name for number, name in enumerate(classes)},
            "label2id": {name: number for number, name in enumerate(classes)},
        }

    def PretrainedWeights(self) -> Mapping[str, np.ndarray]:
        published = model.Open(self.params.pretrained, self.KIND)
        return published.Weights(self._published_network, self.HeadClasses())

    def HuggingFaceModel(self) -> ModelToExport:
        """What `--export_format=huggingface` writes."""
        self.RequireFiles()
        return ModelToExport(
            self.KIND,
            self._published_network,
            f"task.{self.NETWORK}",
            self.HuggingFaceFiles(),
            self.params.pretrained,
            self.params.pretrained_config,
            self.HuggingFaceFields(),
        )

    def RequireFiles(self) -> None:
        """Raises DataError if the published model has not been fetched.

        The default model can be inspected without its files, so call this before running it.
        """
        if not self.params.pretrained_config:
            model.Open(self.params.pretrained, self.KIND)

    @property
    def _published_network(self) -> BaseLayer:
        network: BaseLayer = self.children[self.NETWORK]
        return network


class PretrainedClassifierTask(ClassifierTask, PretrainedTask):
    """A published encoder with a head. `ComputePredictions` gives `embedding` and `logits`.

    Its `network` has the param `num_classes` and the child `head`. With no classes, as when a model
    without a head is served as published, it gives no logits.
    """

    class Params(PretrainedTask.Params):
        head_rate_multiplier: Positive = 1.0
        """The head's learning rate is this many times `train.learning_rate`."""
        predict_embedding: bool = False
        """Adds each input's `embedding` to the lines of `predict`. The exports always have it."""

    _SCALES_NUMBERS = False  # The head gives the number itself, as it must in transformers.

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("network", self.params.Get("network"))

    def CheckData(self, generator: BaseInputGenerator) -> None:
        self.RequireFiles()

    def Classify(self, input_batch: NestedMap) -> Tensors:
        self.RequireFiles()
        return super().Classify(input_batch)

    def HeadClasses(self) -> Sequence[str]:
        return list(self.input.params.class_names)

    def RateMultiplier(self, weight: Weight) -> float:
        return self.params.head_rate_multiplier if "/network/head/" in weight.name else 1.0

    def NamedAxes(self) -> list[named_axes.NamedAxis]:
        classes = self.HeadClasses()
        return named_axes.Of(self.network.head, "classes", classes) if classes else []

    def HuggingFaceFields(self) -> Mapping[str, Any]:
        return {**super().HuggingFaceFields(), "problem_type": self.objective.PROBLEM_TYPE}

    def HuggingFaceModel(self) -> ModelToExport:
        self.RequireFiles()
        if not self.HeadClasses():
            raise DataError(
                f"{self.params.pretrained} has no head and was not tuned, so there is nothing to "
                "write but its own files. Train it with --data_dir, or use --export_format=onnx."
            )
        return super().HuggingFaceModel()

    def Results(self, fetches: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        embeddings = ({"embedding": row} for row in fetches["embedding"])
        if "logits" not in fetches:
            return embeddings
        lines = super().Results(fetches)
        return map(operator.or_, lines, embeddings) if self.params.predict_embedding else lines


class PretrainedModelParams(SingleTaskModelParams):
    """A registered model whose `Task()` is a `PretrainedTask`, with its default model's sizes."""

    def Train(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not implement Train().")

    def Dev(self) -> Any:
        return self.Train().Set(split="dev")

    def Test(self) -> Any:
        return self.Train().Set(split="test")

    @staticmethod
    def SetShortRun(train: TrainParams, *, final_value: float, checkpoints: int) -> None:
        """Warms up for a tenth of the run, falls on a cosine, and keeps only a few checkpoints."""
        train.lr_schedule = schedule.LinearRampupCosineSchedule.Params(
            warmup_init=0.1, warmup_steps=None, warmup_share=0.1, final_value=final_value
        )
        train.Set(save_max_to_keep=checkpoints, save_keep_checkpoint_every_n_hours=None)

    def ProposeFor(self, published: model.PretrainedModel, p: Any) -> Iterator[tuple[str, Any]]:
        """Yields further `ProposeParams` settings, after the network's params follow `published`.

        A classifier has its classes by then too.
        """
        return iter(())

    def Download(self, p: Any) -> None:
        task = p.task.cls
        train = p.train if p.input.data_dir and not task.IsMostlyFrozen(p.task) else None
        model.Download(p.task.pretrained, task.KIND, p.task.Get(task.NETWORK), train)

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        task = p.task.cls
        try:
            published = model.Open(p.task.pretrained, task.KIND)
        except DataError:
            if p.task.pretrained != self.Task().pretrained or p.input.data_dir:
                raise
            return  # The defaults are that model's, so it can be inspected before it is fetched.
        yield from published.ProposeNetwork(f"task.{task.NETWORK}", p.task.Get(task.NETWORK))
        yield "task.pretrained_config", published.ConfigAsset()
        is_classifier = issubclass(task, PretrainedClassifierTask)
        if is_classifier:
            yield from _ProposeClasses(published, p)
        yield from self.ProposeFor(published, p)
        if is_classifier and p.input.data_dir:
            _CheckHasHeadToScore(published, p)


def _ProposeClasses(published: model.PretrainedModel, p: Any) -> Iterator[tuple[str, Any]]:
    """Yields the classes of the data, or without data those of the published head.

    For regression, the data takes the name of the published head's single output.
    """
    has_kinds = "label_kind" in p.input
    if p.input.data_dir:
        yield from p.input.cls.ProposeClasses(p)
        if has_kinds and p.input.label_kind == published.label_kind == "number":
            yield "input.class_names", published.class_names
    else:
        yield "input.class_names", published.class_names
        if has_kinds:
            yield "input.label_kind", published.label_kind
    yield "task.network.num_classes", len(p.input.class_names)


def _CheckHasHeadToScore(published: model.PretrainedModel, p: Any) -> None:
    """Refuses `--max_steps=0` if it would score an untrained head as the published one."""
    is_warm = p.train.init_from_checkpoint_override or p.train.init_from_checkpoint_rules
    if p.train.max_steps or is_warm or published.HeadRows(p.input.class_names):
        return
    theirs = ", ".join(published.class_names[:8])
    has = f"a head for other classes, such as {theirs}" if theirs else "no head"
    raise DataError(
        f"--max_steps=0 scores the published model, but {published.source} has {has}. Train a "
        "head with more steps, or give your classes the names of a head's."
    )
