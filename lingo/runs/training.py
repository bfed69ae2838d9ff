"""The life of a training run, from its params to its result."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lingo import datasets
from lingo.core.model import schedule
from lingo.core.model.models import BaseModel
from lingo.core.params import settings
from lingo.core.params.settings import Changes, Setting
from lingo.core.runtime import analysis, checkpointer, engines, files, run_folder, selection
from lingo.core.runtime.evaluation import HeldOutJob
from lingo.core.runtime.hooks import Session
from lingo.core.runtime.loop import Trainer
from lingo.core.runtime.run_folder import Record, RunFolder
from lingo.core.runtime.signals import Interrupted
from lingo.errors import UserError
from lingo.runs import (
    data_sets,
    experiment,
    messages,
    older_runs,
    overrides,
    restarts,
    scoring,
    workers,
)
from lingo.runs.experiment import Experiment
from lingo.runs.startup import Setup

_log = logging.getLogger(__name__)
_HARMLESS = (
    *restarts.PARAMS,
    "async_checkpointing",
    "summary_interval_steps",
    "save_interval_steps",
    "save_interval_seconds",
)
"""The params of `train` that a resumed run may drop with no change to what it learns."""
_OF_STOPPING_AND_SAVING = (
    "max_steps",
    "early_stop",
    "eval_interval_steps",
    "save_max_to_keep",
    "save_keep_checkpoint_every_n_hours",
)
_OF_DATA_LOCATION = ("data_dir", "file_pattern", "ckpt")  # Data may be moved.
_NOT_THE_NETWORK = {"train", "eval", "input", "cluster"}


def Train(
    setup: Setup,
    folder: RunFolder,
    log: messages.LogFile,
    wanted: scoring.Wanted | None,
    *,
    write_only: bool,
) -> dict[str, Any]:
    """Trains in a folder whose lock is held, scores the best checkpoint, and returns the result.

    Args:
        setup: The process.
        folder: The run's folder.
        log: It is opened once the folder is known to be this run's.
        wanted: The scoring jobs. None asks for all that the model can do.
        write_only: Stops once `control/` is written.
    """
    config, earlier = setup.config, setup.record
    chosen = experiment.Choose(setup, as_recorded=config.model is None)
    if not chosen.recipe:
        raise UserError(
            f"{folder} does not say which registered model it is. Add --model to train it."
        )
    changes = _Changes(chosen, folder, earlier) if earlier else {}
    start_from = restarts.RestartSource(folder, chosen.params)
    if chosen.params.train.reset_trainer and folder.has_checkpoints and not start_from:
        _log.info(
            "This run began with --reset_trainer, so it resumes. To reset it again, give it "
            "as --init_from to a new --logdir."
        )

    # Build the model, and hold its data to what the run began with.
    data_sets.CheckSplit(chosen.params)
    workers.CheckSameParams(chosen)
    model = chosen.Build()
    jobs = _ScoringJobs(chosen, model, folder, wanted)
    inputs = [(task, task.input_generator) for task in model.tasks]
    chosen.CheckData(inputs + [pair for job in jobs for pair in job.inputs])
    for job in jobs:
        job.CheckSample()
    record = chosen.ToRecord(workers.CheckSameData(model), data_sets.Fingerprints(jobs))
    data_sets.CheckDevShare(chosen.params, chosen.overrides, earlier)
    if earlier and not start_from:
        data_sets.CheckTraining(folder, earlier, model, trains=True)
        data_sets.CheckHeldOut(folder, earlier, record)
        record = dataclasses.replace(record, held_out=earlier.held_out | record.held_out)
    _Announce(folder, chosen, model, jobs)
    _CheckLearningRate(chosen, model)
    _WarnIfScheduleEndsEarly(model)

    # Restore the last checkpoint, or start afresh.
    try:
        trainer = Trainer(
            model,
            folder.path,
            jobs,
            start_from=start_from,
            pause_at=config.pause_at,
            peer_timeout=setup.placement.timeout,
        )
    except checkpointer.CheckpointMismatchError as error:
        raise _WithCause(error, folder, changes) if folder.has_checkpoints else error from None
    if start_from == folder.path:
        _log.info("The run so far is now in %s.", folder.Archive())
    else:
        if earlier and trainer.resumed_from and config.model is not None:
            _CheckNoOverrideIsLost(chosen, folder, earlier, changes, trainer.start_step)
        _AnnounceChanges(chosen, changes, trainer.start_step)

    def Store() -> None:
        folder.WriteAssets(chosen.params)
        data_sets.Write(folder, chosen.params)
        folder.WriteRecord(record, chosen.params.ToText())
        files.WriteText(folder.analysis_file, trainer.analysis.Report(model))

    # Changes wait for a step, since only that shows that no hook has finished the run already.
    is_changed = bool(trainer.resumed_from and changes)
    is_finished = trainer.start_step >= model.run_params.max_steps
    waits = is_changed and not is_finished and not write_only
    if is_changed and is_finished:
        _StoreWithoutAStep(chosen, folder, changes, Store)
    elif not waits:
        Store()
    log.Open(folder.log_file)
    if write_only:
        _log.info("Wrote %s.", folder.control)
        return scoring.Result(chosen, model, trainer.start_step, trainer.start_step)

    # Take the steps, and score.
    if trainer.resumed_from:
        _log.info("Restored step %s from %s.", f"{trainer.start_step:,}", trainer.resumed_from)
    with scoring.Running(model, jobs):
        session = trainer.Run(on_first_step=Store if waits else None)
        if waits and session.step == trainer.start_step and not session.error:
            _StoreWithoutAStep(chosen, folder, changes, Store)
        result = scoring.Result(chosen, model, trainer.start_step, session.step)
        result["train"] = session.metrics
        _AnnounceEnd(trainer, session)
        if isinstance(session.error, Interrupted):
            session.error.result = result
            raise session.error
        return result | _ScoreChosenCheckpoint(chosen, folder, session, jobs)


def TrainAsWorker(setup: Setup) -> None:
    """Trains as a worker other than the chief, which writes no file and has no result."""
    chosen = experiment.Choose(setup, as_recorded=setup.config.model is None)
    workers.CheckSameParams(chosen)
    model = chosen.BuildToTrain()
    workers.CheckSameData(model)
    workers.AnnounceDevices(model)
    _CheckLearningRate(chosen, model)
    _WarnIfScheduleEndsEarly(model)
    with tempfile.TemporaryDirectory(prefix="lingo-") as scratch, scoring.Running(model, []):
        session = Trainer(model, Path(scratch), peer_timeout=setup.placement.timeout).Run()
    ending = f"Stopped by {session.error}" if session.error else "Finished"
    _log.info("%s at step %s. Worker 0 saves and reports.", ending, f"{session.step:,}")
    if session.error:
        raise session.error


def _Changes(chosen: Experiment, folder: RunFolder, earlier: Record) -> Changes:
    """Returns how the params differ from the stored ones, ignoring those added to lingo since."""
    if not folder.params_file.is_file():
        return {}
    stored, is_older = folder.ReadParams(), earlier.derived is None
    if is_older:
        stored = older_runs.StoredRun(folder, earlier, chosen.params).params
    changes = settings.Compare(stored, settings.Split(chosen.params.ToText()))
    return {key: pair for key, pair in changes.items() if not (is_older and None in pair)}


def _CheckNoOverrideIsLost(
    chosen: Experiment, folder: RunFolder, earlier: Record, changes: Changes, step: int
) -> None:
    """Refuses a command with `--model` that omits an override with which the run was trained."""
    assert chosen.recipe is not None
    params, sets = chosen.params, datasets.GetDatasets(chosen.recipe)
    length = params._CanonicalKey("train.max_steps")
    changed = [Setting(key, "", "") for key in changes]
    given = [setting for setting in chosen.overrides if setting.origin != overrides.DERIVED]

    def Matters(setting: Setting) -> bool:
        key = params._CanonicalKey(setting.key)
        if overrides.HeldOutSet(setting, params, sets):  # params.txt has no held-out input.
            return True
        if key == length:  # A run that got that far may be extended.
            return key in changes and step < int(changes[key][0] or 0)
        is_of_training = key.startswith(length.removesuffix("max_steps"))
        if is_of_training and (step >= params.train.max_steps or key.endswith(_HARMLESS)):
            return False
        return any(overrides.Replaces(setting, x, params) for x in changed)

    lost = [
        setting
        for setting in older_runs.StoredRun(folder, earlier, params).UserOverrides(chosen.overrides)
        if not any(overrides.Replaces(new, setting, params) for new in given) and Matters(setting)
    ]
    if lost:
        raise UserError(
            f"{folder} was trained with overrides that this command lacks: "
            f"{'; '.join(map(overrides.Brief, overrides.Effective(lost, params)))}\n"
            "To go on with them, repeat them or leave out --model. To change one, give its new "
            "value."
        )


def _ScoringJobs(
    chosen: Experiment, model: BaseModel, folder: RunFolder, wanted: scoring.Wanted | None
) -> list[HeldOutJob]:
    """Returns the jobs that the trainer scores: those wanted, and any that early stopping needs."""
    if wanted != [] and any(task.params.eval.load_checkpoint_from for task in model.tasks):
        raise UserError(
            "task.eval.load_checkpoint_from has no effect on a trainer, which scores its own "
            "steps. Add --job=evaler_<set> or --job=decoder_<set>."
        )
    if wanted is None:
        return scoring.MakeJobs(chosen, model, folder, None)
    pairs = [(kind, name.lower()) for kind, name in wanted]
    # A trainer itself scores the set that stops it, so that it always stops at the same step.
    kind, _, dataset = selection.WatchedMetric(model)[0].partition("_")
    if selection.IsRequested(model.run_params) and kind in ("eval", "decoder"):
        pairs.append(("evaler" if kind == "eval" else "decoder", dataset))
    return scoring.MakeJobs(chosen, model, folder, list(dict.fromkeys(pairs)))


def _StoreWithoutAStep(
    chosen: Experiment, folder: RunFolder, changes: Changes, store: Callable[[], None]
) -> None:
    """Stores changed params for a finished run, unless its scores would be taken for theirs."""
    has_model = chosen.setup.config.model is not None
    given = [setting for setting in chosen.overrides if setting.origin != overrides.DERIVED]

    def IsRefused(key: str) -> bool:
        if None not in changes[key] and _NOT_THE_NETWORK.isdisjoint(key.split(".")[:-1]):
            return True
        # A training command that is repeated with another rate, say, asks for a new result.
        is_given = any(overrides.Replaces(x, Setting(key, "", ""), chosen.params) for x in given)
        return has_model and is_given and _AffectsLearning(key)

    refused = {key: pair for key, pair in changes.items() if IsRefused(key)}
    if refused:
        raise UserError(
            f"{folder} has already finished, and was trained with other params:\n"
            f"{settings.Describe(refused, limit=4)}\n"
            "Choose another --logdir, raise --max_steps to train on with these, or give --logdir "
            "alone for the run as it was."
        )
    if has_model:  # The record alone says how it was trained.
        _log.info("No step is left to take with the new params, so they are not recorded.")
    else:
        store()


def _AffectsLearning(key: str) -> bool:
    """Whether a param is one of `train` or `input` that changes what a step learns."""
    *owners, name = key.split(".")
    if "train" in owners:
        name = key.split(".")[owners.index("train") + 1]
        return name not in (*_HARMLESS, *_OF_STOPPING_AND_SAVING)
    return "input" in owners and name not in _OF_DATA_LOCATION


def _ScoreChosenCheckpoint(
    chosen: Experiment, folder: RunFolder, session: Session, jobs: Sequence[HeldOutJob]
) -> dict[str, Any]:
    """Scores the chosen checkpoint on each whole set, and returns the figures with its step."""
    choice = "last" if session.stop_reason == selection.PAUSED else chosen.setup.config.checkpoint
    step, best = run_folder.ChosenStep(folder.train, choice), run_folder.BestStep(folder.train)
    if jobs and step != session.step:
        checkpointer.LoadNetwork(session.model, *scoring.ReadChosen(session.model, folder, step))
    figures: dict[str, Any] = {job.name: job.Run(whole=True) for job in jobs}
    if main_metric := selection.MainMetric(session.model, figures):
        figures["main_metric"] = main_metric
    if best is not None:
        figures["best_step"] = best
    return {"checkpoint": step} | figures


def _WithCause(error: Exception, folder: RunFolder, changes: Changes) -> UserError:
    cause = f"\nThese params have changed:\n{settings.Describe(changes)}" if changes else ""
    return UserError(
        f"{error}{cause}\nGo back to the run's params, or keep the weights that fit with "
        f"--init_from={folder} --reset_trainer and a new --logdir."
    )


def _Announce(
    folder: RunFolder, chosen: Experiment, model: BaseModel, jobs: list[HeldOutJob]
) -> None:
    """Logs the model, its size, its devices and a summary of each data set."""
    job = engines.Of(model).cluster.job_spec
    device = "CPU"
    if job.tpus_per_replica:
        device = "TPU"
    elif job.gpus_per_replica:
        device = "GPU"
    name, weights = chosen.name or type(model.tasks[0]).__name__, analysis.CountWeights(model)
    _log.info(
        "%s: %s weights, on the %s, seed %s, in %s",
        *(name, f"{weights:,}", device, chosen.setup.seed, folder),
    )
    workers.AnnounceDevices(model)
    sets = [(experiment.TRAIN, task.input_generator) for task in model.tasks]
    sets += [(job.dataset, generator) for job in jobs for _, generator in job.inputs]
    for line in dict.fromkeys(f"{name}: {s}" for name, g in sets if (s := g.Summary())):
        _log.info("%s", line)


def _CheckLearningRate(chosen: Experiment, model: BaseModel) -> None:
    """Refuses to train at Lingvo's default rate of 0, and warns of a rate that is set to be 0."""
    if not model.run_params.max_steps:
        return
    learners = [learner for task in model.tasks for learner in task.learners]
    if all(learner.has_no_rate for learner in learners):
        if not any(setting.key.endswith("learning_rate") for setting in chosen.overrides):
            raise UserError(
                "The learning rate is 0, as it is by default, so nothing would be learnt. Set "
                "train.learning_rate in the model, or with --model_params_override."
            )
        _log.warning("The learning rate is 0, so nothing is learnt. Set train.learning_rate.")


def _WarnIfScheduleEndsEarly(model: BaseModel) -> None:
    """Warns of a cosine schedule that brings the learning rate to 0 before the run's last step."""
    for p in (learner.params.lr_schedule for task in model.tasks for learner in task.learners):
        ends = p.cls is schedule.LinearRampupCosineSchedule or (
            p.cls is schedule.CosineSchedule and not p.cyclical
        )
        if ends and not p.final_value and p.total_steps < model.run_params.max_steps:
            _log.warning(
                "The learning rate is 0 after step %s, so nothing is learnt from there to step %s. "
                "Set train.lr_schedule.total_steps to 0, and it follows --max_steps.",
                f"{p.total_steps:,}",
                f"{model.run_params.max_steps:,}",
            )


def _AnnounceChanges(chosen: Experiment, changes: Changes, step: int) -> None:
    train, others = chosen.params.train, dict(changes)
    before, _ = others.pop(chosen.params._CanonicalKey("train.max_steps"), (None, None))
    follows = "lr_schedule" in train and schedule.FollowsMaxSteps(train.lr_schedule)
    if before and follows and step < train.max_steps:
        _log.info(
            "train.max_steps goes from %s to %s, and the learning rate's schedule with it.",
            f"{int(before):,}",
            f"{train.max_steps:,}",
        )
    if others:
        shown = settings.Describe(changes)
        _log.warning("Params have changed since this run was last trained:\n%s", shown)


def _AnnounceEnd(trainer: Trainer, session: Session) -> None:
    step = f"{session.step:,}"
    if session.error:
        _log.info("Stopped by %s. Step %s is saved: run again to go on.", session.error, step)
    elif trainer.resumed_from and session.step == trainer.start_step:
        _log.info(
            "This run has already finished, at step %s: %s. Raise --max_steps to train on, or "
            "choose another --logdir to start anew.",
            step,
            session.stop_reason,
        )
    else:
        _log.info("Finished at step %s: %s.", step, session.stop_reason)
