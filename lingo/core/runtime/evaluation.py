"""Evaluates and decodes held-out sets with the weights that a model has now."""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from lingo.core.base import summaries
from lingo.core.base.building import JoinNames
from lingo.core.data import generic_input
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers.marks import TRAIN
from lingo.core.devices import cluster_factory
from lingo.core.json_text import ToJson
from lingo.core.model.metrics import NUM_SAMPLES, AverageMetric
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.runtime import engines, files, journal, run_folder
from lingo.core.runtime.files import Manifests
from lingo.errors import DataError

_log = logging.getLogger(__name__)
_ENDLESS_SAMPLES = 1000


class _Reader:
    """Runs one task's evaluation or decoding function over one held-out set."""

    def __init__(
        self,
        task: BaseTask,
        input_params: BaseInputGenerator.Params,
        compute: Callable[[BaseTask, Any], tuple[Any, tf.Tensor]],
        engine: engines.Engine,
        dataset: str,
    ) -> None:
        self.task = task
        self._dataset = dataset.lower()
        self.count = 0
        self.summaries: summaries.Summaries = {}
        """The summaries of the first batch of the latest pass."""
        inherited = task.CopyBaseParams(task.params, input_params.Copy())
        self.input: BaseInputGenerator = inherited.Instantiate()

        def Score(batch: Any) -> tuple[Any, tf.Tensor, summaries.Summaries]:
            with summaries.Collect() as step_summaries:
                return *compute(task, batch), step_summaries

        self._trace = functools.partial(engine.TraceScoring, task, self.input, Score)
        self._run_batch = self._trace()

    def CheckSample(self) -> None:
        if self._dataset != TRAIN:
            with cluster_factory.SetEval(True):
                self.input._RefuseLongInSample(self._dataset)

    def _ReadingAll(self) -> contextlib.AbstractContextManager[object]:
        if self._dataset == TRAIN:
            return contextlib.nullcontext()
        return generic_input.RefusingLong(self._dataset)

    def _CheckNoneDropped(self) -> None:
        if self._dataset != TRAIN:  # That set is scored as it is trained on.
            self.input._RefuseDropped(self._dataset)

    def Batches(self, limit: int, whole: bool, tick: Callable[[], None]) -> Iterator[Any]:
        """Yields each batch's outputs as arrays, and counts their examples in `count`.

        It stops after `limit` examples, unless that is 0 or the `whole` set is asked for.
        """
        with cluster_factory.SetEval(True):
            self.task.PrepareInput(self.input)
            self.input.Seek(0, once=True)
        # Its position is state in its ops, so tracing anew starts it over.
        if not self.input.is_seekable:
            self._run_batch = self._trace()
        size = self.input.params.num_samples
        if self.input.may_be_endless:
            if size and (whole or not limit):
                limit = size
            elif not limit:
                limit = _ENDLESS_SAMPLES
        elif whole:
            limit = 0
        stop = min(filter(None, (limit, size)), default=None)
        self.count = 0
        try:
            for index in itertools.count():
                tick()
                with (
                    cluster_factory.SetEval(True),
                    self.input.ExplainingErrors(),
                    self._ReadingAll(),
                ):
                    outputs, count, step_summaries = self._run_batch(tf.constant(index, tf.int64))
                self._CheckNoneDropped()
                if not index:
                    self.summaries = step_summaries
                self.count += round(float(count))
                yield tf.nest.map_structure(_ToArray, outputs)
                if stop and self.count >= stop:
                    return
        except tf.errors.OutOfRangeError:
            self._CheckNoneDropped()
            if not self.count:
                raise DataError(
                    f"The held-out input of {self.task.path} has no examples."
                ) from None
        finally:
            self.input.Close()


def _ToArray(value: Any) -> Any:
    return value.numpy() if isinstance(value, tf.Tensor) else value


class HeldOutJob(abc.ABC):
    """Scores one data set, and keeps the results in the folder `name` of the run."""

    KIND: str

    def __init__(self, model: BaseModel, dataset: str, input_params: Any, logdir: Path) -> None:
        self.name = f"{self.KIND}_{dataset.lower()}"
        self.dataset = dataset
        self._folder = logdir / self.name
        self._model = model
        self._journal: journal.Journal | None = None
        self._whole_result: tuple[int, dict[str, Any]] | None = None
        self._readers = {
            key: _Reader(model.GetTask(key), params, self._Compute, engines.Of(model), dataset)
            for key, params in model.InputsOf(input_params).items()
            if self._Serves(model.GetTask(key))
        }

    @property
    def inputs(self) -> list[tuple[BaseTask, BaseInputGenerator]]:
        """Each task that it scores, with that task's input."""
        return [(reader.task, reader.input) for reader in self._readers.values()]

    @property
    def inputs_by_task(self) -> dict[str, BaseInputGenerator]:
        """Maps each task's name to its input. In a model of one task the name is ""."""
        return {key: reader.input for key, reader in self._readers.items()}

    @property
    def work(self) -> float:
        """The rough cost of the latest scoring, in units of training on one example."""
        return sum(self._WorkPerExample(x.task) * x.count for x in self._readers.values())

    def CheckSample(self) -> None:
        """Refuses the set now if a sample shows that not all of it could be scored."""
        for reader in self._readers.values():
            reader.CheckSample()

    def HasStarted(self, step: int) -> bool:
        """Whether training has reached the step from which this job runs."""
        return any(step >= self._Settings(r.task)[1] for r in self._readers.values())

    def Run(self, *, whole: bool, tick: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Scores the whole set or the task's sample of it. `tick` is called before each batch."""
        step = int(self._model.global_step.numpy())
        if self._whole_result and self._whole_result[0] == step:
            return self._whole_result[1]
        figures: dict[str, Any] = {}
        limits = {key: self._Settings(reader.task)[0] for key, reader in self._readers.items()}
        for key, reader in self._readers.items():
            scores = self._Score(key, reader.task, reader.Batches(limits[key], whole, tick))
            scores["num_samples"] = reader.count
            if whole and (dropped := getattr(reader.input, "num_dropped", 0)):
                scores["num_dropped"] = dropped
            figures |= {JoinNames(key, name): value for name, value in sorted(scores.items())}
        is_cut = any(0 < limits[key] <= reader.count for key, reader in self._readers.items())
        self._whole_result = (step, figures) if whole or not is_cut else None
        self._Record(step, figures)
        return figures

    def Rewind(self, step: int) -> None:
        """Forgets the results of steps after `step`, which training will take again."""
        self._whole_result = None
        if self._folder.exists():
            self._Journal().Rewind(step)

    def History(self) -> list[dict[str, Any]]:
        """The figures so far, step by step."""
        return run_folder.ReadMetrics(self._folder)

    def Close(self) -> None:
        if self._journal:
            self._journal.Close()
        self._journal = None

    def _Record(self, step: int, figures: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in figures.items() if not isinstance(value, str)}
        shown = (f"{k} {v:,}" if isinstance(v, int) else f"{k} {v:.4g}" for k, v in numbers.items())
        _log.info("%s at step %s: %s", self.name, f"{step:,}", ", ".join(shown))
        self._Journal().Replace(step, figures)
        self._Journal().Scalars(step, numbers)
        for reader in self._readers.values():
            self._Journal().Summaries(step, reader.summaries)

    def _Journal(self) -> journal.Journal:
        self._journal = self._journal or journal.Journal(self._folder)
        return self._journal

    def _Serves(self, task: BaseTask) -> bool:
        return True

    def _WorkPerExample(self, task: BaseTask) -> float:
        return 1 / 3  # A forward pass.

    @abc.abstractmethod
    def _Settings(self, task: BaseTask) -> tuple[int, int]:
        """Returns how many examples to score during training, and the step to start at."""

    @abc.abstractmethod
    def _Compute(self, task: BaseTask, batch: Any) -> tuple[Any, tf.Tensor]:
        """A batch's outputs, and its number of examples."""

    @abc.abstractmethod
    def _Score(self, key: str, task: BaseTask, batches: Iterator[Any]) -> dict[str, Any]: ...


class Evaler(HeldOutJob):
    """Computes the weighted mean of each of the task's metrics over a held-out set."""

    KIND = "eval"

    def _Settings(self, task: BaseTask) -> tuple[int, int]:
        return task.params.eval.samples_per_summary, task.params.eval.start_eval_after

    def _Compute(self, task: BaseTask, batch: Any) -> tuple[Any, tf.Tensor]:
        metrics, _ = task.FProp(task.theta, task.FixShapesIfCompiled(batch))
        count, _ = metrics.pop(NUM_SAMPLES)
        return metrics, count

    def _Score(self, key: str, task: BaseTask, batches: Iterator[Any]) -> dict[str, Any]:
        means: dict[str, AverageMetric] = collections.defaultdict(AverageMetric)
        for metrics in batches:
            for name, (value, weight) in metrics.items():
                means[name].Update(value, weight)
        return {name: mean.value for name, mean in means.items()}


class Decoder(HeldOutJob):
    """Decodes a held-out set, scores it, and writes the predictions to `predictions.jsonl`."""

    KIND = "decoder"

    def _Serves(self, task: BaseTask) -> bool:
        return task.can_decode

    def _WorkPerExample(self, task: BaseTask) -> float:
        return task.DecodingWork()

    def _Settings(self, task: BaseTask) -> tuple[int, int]:
        p = task.params.eval
        samples = p.decoder_samples_per_summary
        return (p.samples_per_summary if samples is None else samples), p.start_decoder_after

    def _Compute(self, task: BaseTask, batch: Any) -> tuple[Any, tf.Tensor]:
        return task.Decode(batch), BaseInputGenerator.CountExamples(batch)

    def _Score(self, key: str, task: BaseTask, batches: Iterator[Any]) -> dict[str, Any]:
        metrics = task.CreateDecoderMetrics()
        with files.Replacing(self._folder / key / "predictions.jsonl") as file:
            for outputs in batches:
                for example, prediction in task.PostProcessDecodeOut(outputs, metrics) or ():
                    print(ToJson({"key": example, "prediction": prediction}), file=file)
        for metric in metrics.values():
            self._WriteReports(key, metric.Reports())
        scores = {name: float(m.value) for name, m in metrics.items() if name != NUM_SAMPLES}
        signatures = {
            f"{name}_signature": m.signature for name, m in metrics.items() if m.signature
        }
        return {**scores, **signatures}

    def _WriteReports(self, key: str, reports: Mapping[str, Any]) -> None:
        """Writes text reports to files. Markdown reports and pictures go to TensorBoard."""
        step = int(self._model.global_step.numpy())
        for name, report in reports.items():
            if isinstance(report, str):
                path = self._folder / key / name
                files.WriteText(path, report)
                with files.Writing(path):
                    Manifests().Add(path)
                if path.suffix == ".md":
                    self._Journal().Text(step, JoinNames(key, path.stem), report)
            else:
                self._Journal().Image(step, JoinNames(key, name), report)
