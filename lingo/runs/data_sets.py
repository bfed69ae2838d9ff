"""Makes every job of a run use the same examples that the run began with."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lingo.core.data.catalogue import CatalogueInput, run_sets
from lingo.core.data.readers.marks import DEV, TEST
from lingo.core.params import ParamsError, text
from lingo.core.params.settings import Setting
from lingo.core.runtime import files
from lingo.core.runtime.run_folder import Record, RunFolder
from lingo.errors import UserError
from lingo.runs import overrides, restarts

if TYPE_CHECKING:
    from lingo.core.model.models import BaseModel
    from lingo.core.runtime.evaluation import HeldOutJob


def Attach(params: Any, run: RunFolder | None, record: Record | None) -> None:
    """Gives each training input that has a catalogue the sets that its run has stored."""
    inputs = _CatalogueInputs(params)
    if not inputs:
        return
    train = params.train
    restart_source = restarts.RestartSource(run, params) if run and train.reset_trainer else None
    resumed = run if record and not restart_source else None
    named = (restart_source, train.init_from_checkpoint_override, *train.init_from_checkpoint_rules)
    sources = [Path(location) for location in named if location]
    for task, p in inputs.items():
        p._run_sets = run_sets.RunSets(
            p,
            functools.partial(_Stored, resumed, task),
            has_format_1=bool(resumed and record and record.format_version == 1),
            recall_seen=functools.partial(_SeenBefore, sources, p),
            recall_inputs=functools.partial(_InputsBefore, sources),
        )


def _Stored(run: RunFolder | None, task: str) -> run_sets.StoredSets | None:
    return run_sets.Read(run.sets_file).get(task) if run and run.sets_file.exists() else None


def _RunsOf(checkpoints: Sequence[Path]) -> Iterator[RunFolder]:
    """Yields the run that each checkpoint belongs to, skipping those that belong to none."""
    for location in (path.expanduser().absolute() for path in checkpoints):
        folders = map(RunFolder, [location, *location.parents][:3])
        if source := next((run for run in folders if run.params_file.is_file()), None):
            yield source


def _SeenBefore(checkpoints: Sequence[Path], training: Any) -> Iterator[np.ndarray]:
    """Yields the keys of the examples that these checkpoints' runs were trained on, if known."""
    for source in _RunsOf(checkpoints):
        record = source.ReadRecord()
        if source.sets_file.exists():
            yield from (stored.trained for stored in run_sets.Read(source.sets_file).values())
        elif record and record.format_version == 1:
            yield from _SeenInFormat1(source, training)


def _InputsBefore(checkpoints: Sequence[Path]) -> Iterator[Any]:
    """Yields the params of the training input of each of these checkpoints' runs."""
    for source in _RunsOf(checkpoints):
        if p := _StoredInput(source):
            yield p


def _StoredInput(source: RunFolder) -> Any:
    """The params of a run's training input, or None if it has no catalogue, or its code is gone."""
    lines = [x for x in source.ReadParams() if x.key.startswith("input.")]
    try:
        p = text.Build([Setting(x.key.removeprefix("input."), x.text, x.origin) for x in lines])
    except UserError:
        return None
    return p if isinstance(p, CatalogueInput.Params) and p.data_dir else None


def _SeenInFormat1(source: RunFolder, training: Any) -> Iterator[np.ndarray]:
    """Yields a format-1 run's training keys, from its own data or else from the new run's."""
    if p := _StoredInput(source):
        if not Path(p.data_dir).expanduser().exists():
            p.data_dir = training.data_dir
        p.encoding = training.encoding
        with contextlib.suppress(UserError):  # Its data is unreadable.
            yield run_sets.RunSets(p, has_format_1=True).TrainedKeys()


def CheckSplit(params: Any) -> None:
    """Refuses to train on a held-out set."""
    for p in _CatalogueInputs(params).values():
        if p.split != "train":
            raise UserError(
                f"input.split is {p.split}, but only the set train is trained on. To train on "
                "those examples, give their folder or table as --data_dir."
            )


def CheckDevShare(params: Any, given: Sequence[Setting], earlier: Record | None) -> None:
    """Refuses a new override of `dev_share` if the data's own sets mean that none is held out."""
    recorded = dict(earlier.overrides) if earlier else {}
    new = {
        params._CanonicalKey(setting.key): setting
        for setting in overrides.Effective(given, params)
        if setting.origin != overrides.DERIVED and recorded.get(setting.key) != setting.text
    }
    for task, p in _CatalogueInputs(params).items():
        setting = new.get(overrides.InputKey(task, "dev_share"))
        if not (setting and p.dev_share):
            continue
        sources = p.cls.Catalogue(p).inventory.sources
        if DEV in sources:
            cause = f"the data has its own dev set, {sources[DEV]}. Leave the override out."
        elif TEST in sources and not p.cls.HoldOutRule(p).beside_test:
            cause = (
                f"nothing is held out beside a test set, which is {sources[TEST]}. Leave the "
                "override out, and give a dev set of your own if you want one."
            )
        else:
            continue
        raise ParamsError(f"{setting.origin}: {setting.key} has no effect: {cause}")


def ShareCatalogues(params: Any, held_out: Any) -> None:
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
    if memories := {k: p._run_sets.ToStored() for k, p in _CatalogueInputs(params).items()}:
        files.WriteBytes(run.sets_file, run_sets.ToBytes(memories))


def WriteAdded(run: RunFolder, params: Any) -> None:
    """Stores a set that a scoring job is the first to read."""
    if any(p._run_sets.has_added_sets for p in _CatalogueInputs(params).values()):
        Write(run, params)


def Fingerprints(jobs: Sequence[HeldOutJob]) -> dict[str, str]:
    """Returns the fingerprint of each held-out set by its name, or by `set.task`."""
    return {
        ".".join(filter(None, [job.dataset.lower(), task])): generator.Fingerprint()
        for job in jobs
        for task, generator in job.inputs_by_task.items()
        if job.dataset != "Train"
    }


def CheckTraining(run: RunFolder, earlier: Record, model: BaseModel, *, trains: bool) -> None:
    """Refuses training data that has changed. A scoring job checks only if no sets are stored."""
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
        is_same_choice = not IsChosenAnew(dataset, earlier, now)
        if is_same_choice and earlier.held_out.get(name, fingerprint) != fingerprint:
            raise UserError(
                f"{run} was scored on another {dataset} set ({earlier.held_out[name]}; now "
                f"{fingerprint}).\nPut the set back as it was. To score other data, name it in "
                f"an override such as {dataset}.data_dir or {dataset}.file_pattern."
            )


def IsChosenAnew(dataset: str, earlier: Record, now: Record) -> bool:
    """Whether a command gives a held-out set other overrides than the run has recorded."""
    prefix = f"{dataset.lower()}."
    old, new = ({k: v for k, v in x.overrides if k.startswith(prefix)} for x in (earlier, now))
    return old != new


def _CatalogueInputs(params: Any) -> Mapping[str, Any]:
    inputs = params.cls.InputsOf(params.input).items()
    return {task: p for task, p in inputs if isinstance(p, CatalogueInput.Params)}
