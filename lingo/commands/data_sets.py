"""Holds every job of a run to the examples that the run began with."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lingo.commands import starting
from lingo.core.data.catalogue import CatalogueInput, run_sets
from lingo.core.params import settings
from lingo.core.runtime import files
from lingo.core.runtime.run_folder import Record, RunFolder
from lingo.errors import UserError

if TYPE_CHECKING:
    from lingo.core.model.models import BaseModel
    from lingo.core.runtime.evaluation import HeldOutJob


def Attach(params: Any, run: RunFolder | None, record: Record | None) -> None:
    """Gives each training input that has a catalogue the sets that its run remembers."""
    if run and record and params.train.reset_trainer and run.params_file.exists():
        starts_over = starting.OwnNetwork(run, params, settings.ReadFile(run.params_file))
        record = None if starts_over else record

    def Recall(task: str) -> run_sets.Memory | None:
        is_stored = run is not None and record is not None and run.sets_file.exists()
        return run_sets.Read(run.sets_file).get(task) if run and is_stored else None

    for task, p in _CatalogueInputs(params).items():
        is_format_1 = record is not None and record.format_version == 1
        p._run_sets = run_sets.RunSets(p, functools.partial(Recall, task), is_format_1)


def Share(params: Any, held_out: Any) -> None:
    """Gives the inputs of a held-out set the catalogues of the training inputs."""
    training = _CatalogueInputs(params)
    for task, p in params.cls.InputsOf(held_out).items():
        if task in training and isinstance(p, CatalogueInput.Params):
            p._run_sets = training[task]._run_sets


def BeganInFormat1(params: Any) -> bool:
    """Whether the run has a catalogue, and was begun before runs stored their sets."""
    return any(p._run_sets.is_format_1 for p in _CatalogueInputs(params).values())


def Write(run: RunFolder, params: Any) -> None:
    """Stores which example is in which set."""
    if memories := {k: p._run_sets.ToMemory() for k, p in _CatalogueInputs(params).items()}:
        files.WriteBytes(run.sets_file, run_sets.ToBytes(memories))


def Fingerprints(jobs: Sequence[HeldOutJob]) -> dict[str, str]:
    """That of each held-out set, under its name, or `set.task` in a model of several tasks."""
    return {
        ".".join(filter(None, [job.dataset.lower(), task])): generator.Fingerprint()
        for job in jobs
        for task, generator in job.inputs_by_task.items()
        if job.dataset != "Train"
    }


def CheckTraining(run: RunFolder, earlier: Record, model: BaseModel, *, trains: bool) -> None:
    """Refuses other training data. Scoring needs the same only if the sets follow from it."""
    for task, then in earlier.data.items():
        generator = model.GetTask(task).input_generator if task in model.task_names else None
        has_catalogue = isinstance(generator, CatalogueInput)
        if not generator or not (trains or (has_catalogue and not run.sets_file.exists())):
            continue
        if has_catalogue and earlier.format_version == 1:
            is_same = generator.HadFingerprintInFormat1(then)
        else:
            is_same = generator.Fingerprint() == then
        if not is_same:
            raise UserError(
                f"{run} was trained on other data ({then}; now {generator.Fingerprint()}).\n"
                "Choose another --logdir, or give --logdir alone to resume on the data that it had."
            )


def CheckHeldOut(run: RunFolder, earlier: Record, now: Record) -> None:
    """Refuses a held-out set that has changed, unless this command's overrides choose it anew."""
    for name, fingerprint in now.held_out.items():
        dataset = name.partition(".")[0]
        is_chosen_anew = _OverridesOf(dataset, earlier) != _OverridesOf(dataset, now)
        if not is_chosen_anew and earlier.held_out.get(name, fingerprint) != fingerprint:
            raise UserError(
                f"{run} was scored on another {dataset} set ({earlier.held_out[name]}; now "
                f"{fingerprint}).\nPut the set back as it was. To score other data, name it in "
                f"an override such as {dataset}.data_dir or {dataset}.file_pattern."
            )


def _OverridesOf(dataset: str, record: Record) -> dict[str, str]:
    return {key: text for key, text in record.overrides if key.startswith(f"{dataset}.")}


def _CatalogueInputs(params: Any) -> Mapping[str, Any]:
    inputs = params.cls.InputsOf(params.input).items()
    return {task: p for task, p in inputs if isinstance(p, CatalogueInput.Params)}
