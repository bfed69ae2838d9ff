"""lingo from Python: `Train`, `Load`, and the `Run` that both return. Needs no TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lingo.core import json_text, text_files
from lingo.core.runtime import run_folder
from lingo.errors import DataError, Suggest, UserError
from lingo.runs import jobs, messages, placement, startup
from lingo.runs.config import LocalPath, RunConfig

if TYPE_CHECKING:
    from lingo.runs.experiment import Experiment
    from lingo.runs.serving import Predictions

_Path: TypeAlias = str | os.PathLike[str]
EXPORT_FORMATS = ("saved_model", "litert", "onnx", "huggingface")


def Train(model: Any = None, **keywords: Any) -> Run:
    """Trains a model, or goes on with the run in `logdir`, and scores its best checkpoint.

    Args:
        model: A registered name, a `ModelParams` class, or a task's params with `train_data`.
        **keywords: The command's flags by their names, and those in docs/guides/python.md.

    Raises:
        UserError: Where the command exits with 2.
        KeyboardInterrupt: After Ctrl-C, once the step is saved.
    """
    with _Call():
        config = RunConfig.FromKeywords(keywords | {"model": model})
        if config.mode not in placement.TRAINING_MODES:
            raise UserError(f"mode must be sync or async, not {config.mode!r}.")
        result = jobs.Run(config)
    # The folder now holds the overrides, so the Run is given only what a folder cannot hold.
    names = (
        "train_data",
        "dev_data",
        "test_data",
        "run_locally",
        "nondeterministic",
        "logtostderr",
    )
    kept = {name: getattr(config, name) for name in names}
    if placement.Read(config).gpus == 0:  # However the CPU was asked for.
        kept["run_locally"] = "cpu"
    step = result.get("checkpoint") if result else None
    model = None if isinstance(config.model, str) else config.model
    run = Run(RunConfig(model, logdir=config.folder.path, checkpoint=step, **kept))
    run.result = json_text.Plain(result)
    return run


def Load(logdir: _Path, **keywords: Any) -> Run:
    """Opens a run, with its best checkpoint.

    Args:
        logdir: The run's folder.
        **keywords: As for `Train`. `checkpoint` is "best", "last" or a step.

    Raises:
        UserError: If the folder has no run, or not that checkpoint.
    """
    config = RunConfig.FromKeywords(keywords | {"logdir": logdir})
    folder = config.folder
    if config.model is None and not (folder.ReadRecord() or folder.params_file.is_file()):
        raise UserError(f"{folder} is not a run's folder. lingo.Train starts a run there.")
    if config.model is None or folder.has_checkpoints:  # A pretrained model needs none.
        step = run_folder.ChosenStep(folder.train, config.checkpoint)
        # An override may name a checkpoint of another run, to which this step would not apply.
        if not (
            config.overrides or config.model_params_override or config.model_params_file_override
        ):
            config = config.Replace(checkpoint=step)
    return Run(config)


class Run:
    """A task, a folder, and all that was learned. `Train` and `Load` make one.

    Every method uses the checkpoint that was chosen when the Run was made, and builds what it needs
    on its first call.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self._predictions: dict[str | None, Predictions] = {}

    def __repr__(self) -> str:
        return f"Run({str(self.logdir)!r})"

    @property
    def logdir(self) -> Path:
        return self.config.folder.path

    @functools.cached_property
    def result(self) -> dict[str, Any]:
        """The dict that the training command prints. For a loaded run, what its folder holds."""
        folder = self.config.folder
        step = run_folder.ChosenStep(folder.train, self.config.checkpoint)
        record, best = folder.ReadRecord(), run_folder.BestStep(folder.train)
        last = run_folder.ChosenStep(folder.train, "last")
        result = {"model": (record and record.model) or None, "step": last, "checkpoint": step}
        figures: dict[str, Any] = {} if best is None else {"best_step": best}
        for job in self._Jobs():
            for row in self.Metrics(job):
                if row.pop("step") == (last if job == "train" else step):
                    figures[job] = row
        return result | figures

    def Metrics(self, job: str = "train") -> list[dict[str, Any]]:
        """Returns the rows of `metrics.jsonl` for a job such as `train` or `eval_dev`."""
        known = self._Jobs()
        name = job if job in known else f"eval_{job}"
        if name not in known:
            raise UserError(
                f"{self.logdir} has no figures of {job}, but of {', '.join(known) or 'nothing'}."
                f"{Suggest(job, known)}"
            )
        return run_folder.ReadMetrics(self.logdir / name)

    def Evaluate(self, dataset: str = "test") -> dict[str, Any]:
        """Scores a whole data set, and returns its evaler's and decoder's figures in one dict."""
        with _Call():
            setup = self._Start(job=f"evaler_{dataset}")
            from lingo.runs import scoring

            result = scoring.Score(setup, self.config.folder, [("", dataset)], follow=False)
        evaluated, decoded = (result.get(f"{x}_{dataset.lower()}", {}) for x in ("eval", "decoder"))
        figures: dict[str, Any] = json_text.Plain(evaluated | decoded)
        return figures

    def Predict(
        self,
        inputs: _Path | Iterable[_Path] = (),
        *,
        prompts: str | Iterable[str] = (),
        arrays: Iterable[Any] = (),
        output_dir: _Path | None = None,
        encoding: str | None = None,
        model_task_name: str | None = None,
        keep_refused: bool = False,
    ) -> list[dict[str, Any]]:
        """Returns the dicts that `--mode=predict` prints: for prompts, arrays, then inputs.

        Args:
            inputs: Files, and folders of them.
            prompts: Texts.
            arrays: One array for each picture, recording, volume or scan.
            output_dir: Where results that are files go.
            encoding: That of the inputs that are text.
            model_task_name: The task, in a model that has several.
            keep_refused: A prompt that the model refuses, such as an empty one, gets a dict of
                `input` and `error` in its place. Otherwise it raises a DataError.
        """
        with _Call():
            lines = self.Stream(
                inputs, prompts, arrays, output_dir, encoding, model_task_name, keep_refused
            )
            try:
                return [json_text.Plain(line) for line in lines]
            except DataError as error:  # A caller who catches it has not seen the messages.
                raise DataError("\n".join([str(error), *getattr(error, "__notes__", ())])) from None

    def Stream(
        self,
        inputs: _Path | Iterable[_Path],
        prompts: str | Iterable[str],
        arrays: Iterable[Any],
        output_dir: _Path | None,
        encoding: str | None,
        model_task_name: str | None,
        keep_refused: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Returns an iterator over `Predict`'s results, which yields each once it is ready."""
        names = _AsList(inputs, "inputs")
        prompts = _AsList(prompts, "prompts")
        arrays = _AsList(arrays, "arrays")
        if not (names or prompts or arrays):
            raise UserError("--mode=predict needs --inputs=FILE_OR_FOLDER, or --prompt=TEXT.")
        if not all(isinstance(name, (str, os.PathLike)) for name in names):
            raise UserError("inputs are paths of files or folders. Give arrays as arrays=[...].")
        for number, prompt in enumerate(prompts, 1):
            if not isinstance(prompt, str):
                raise UserError(
                    f"Prompt {number:,} of {len(prompts):,} is {prompt!r:.80}, which is not text. "
                    "Leave out missing values. Give pairs or conversations in a file, as inputs."
                )
        if "" in names:
            raise UserError("--inputs is empty. Name a file or a folder.")
        if encoding and not names:
            raise UserError(
                "With --mode=predict, --encoding is that of --inputs, and there are none."
            )
        if model_task_name not in self._predictions:
            chosen = self._Experiment()
            from lingo.runs import serving

            self._predictions[model_task_name] = serving.Predictions(chosen, model_task_name)
        return self._predictions[model_task_name].Lines(
            [Path(name).expanduser() for name in names],
            prompts,
            arrays,
            LocalPath(output_dir) if output_dir else None,
            text_files.CodecName(encoding) if encoding else None,
            keep_refused,
        )

    def Export(
        self,
        export_format: str = "saved_model",
        *,
        int8: bool = False,
        model_task_name: str | None = None,
    ) -> dict[str, Any]:
        """Writes the exports into the run's folder, and returns what the command prints."""
        with _Call():
            if export_format not in EXPORT_FORMATS:
                raise UserError(
                    f"export_format is {' or '.join(EXPORT_FORMATS)}, not {export_format!r}."
                )
            if int8 and export_format not in ("litert", "onnx"):
                raise UserError("--int8 needs --export_format=litert or --export_format=onnx.")
            self.config.folder.CheckIsSafeToWrite(self.config.data_dir)
            chosen = self._Experiment("write_inference_graph")
            from lingo.runs import serving

            report: dict[str, Any] = serving.Export(chosen, model_task_name, export_format, int8)
            return report

    @functools.cached_property
    def model(self) -> Any:
        """The restored model, in evaluation mode, to call eagerly."""
        with _Call():
            chosen = self._Experiment()
            from lingo.runs import serving

            return serving.EagerModel(chosen)

    @property
    def task(self) -> Any:
        """The task of `model`. If there are several, use `model.GetTask(name)`."""
        if self.model.task_names != [""]:
            names = " or ".join(self.model.task_names)
            raise UserError(f"This model has several tasks. Call model.GetTask with {names}.")
        return self.model.GetTask()

    def Batch(self, dataset: str = "dev") -> Any:
        """The first batch of a data set, as the task gets it."""
        with _Call():
            _, params = self._Experiment().Dataset(dataset)
            generator = self.task.CopyBaseParams(self.task.params, params.Copy()).Instantiate()
            try:
                generator.Seek(0, once=True)
                return generator.GetPreprocessedInputBatch()
            finally:
                generator.Close()

    def Activations(self, batch: Mapping[str, Any], pattern: str = "") -> dict[str, np.ndarray]:
        """The output for a batch of each layer whose path matches a regular expression."""
        with _Call():
            task = self.task
            from lingo.runs import serving

            return serving.Activations(task, batch, pattern)

    def _Jobs(self) -> list[str]:
        return sorted(path.parent.name for path in self.logdir.glob("*/metrics.jsonl"))

    def _Start(self, **changes: Any) -> startup.Setup:
        return startup.Start(self.config.Replace(**changes), self.config.folder)

    def _Experiment(self, mode: str = "predict") -> Experiment:
        setup = self._Start(mode=mode)
        from lingo.runs import experiment

        return experiment.Choose(setup, as_recorded=True)


def Figures(result: Mapping[str, Any]) -> dict[str, float]:
    """A result's numbers under flat names, such as `step` and `eval_dev.loss`."""
    flat: dict[str, Any] = {}
    for name, entry in result.items():
        group = entry if isinstance(entry, Mapping) else {"": entry}
        flat |= {f"{name}.{key}".rstrip("."): value for key, value in group.items()}
    return {name: value for name, value in flat.items() if isinstance(value, (int, float))}


def _AsList(values: Any, name: str) -> list[Any]:
    """Returns an argument of `Predict` as a list. A single text or path is a list of one."""
    if isinstance(values, (str, os.PathLike)):
        return [values]
    # Iterating over a dict or a data frame gives its keys, which would pass for texts or paths.
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise UserError(
            f"{name} must be a list or a single column, not a {type(values).__name__}. Choose a "
            f'column, as in {name}=table["name"], or save it as a file and give that as inputs.'
        )
    return list(values)


@contextlib.contextmanager
def _Call() -> Iterator[None]:
    """Shows messages, raises each mistake as a UserError, and keeps the caller's random state."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with messages.Shown():
            yield
    except Exception as error:
        if isinstance(error, UserError) or not (mistake := messages.UserErrorMessage(error)):
            raise
        raise UserError(mistake) from error
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
