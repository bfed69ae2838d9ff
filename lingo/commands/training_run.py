"""One invocation of the trainer: checks the folder against the flags, trains, and reports."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any

from lingo.commands import (
    console,
    data_sets,
    experiment,
    overrides,
    scoring_jobs,
    starting,
    workers,
)
from lingo.commands.experiment import Experiment
from lingo.core import formats
from lingo.core.model import schedule
from lingo.core.model.models import BaseModel
from lingo.core.params import settings
from lingo.core.runtime import analysis, engines, files, standard_hooks
from lingo.core.runtime.checkpointer import CheckpointMismatchError
from lingo.core.runtime.evaluation import HeldOutJob
from lingo.core.runtime.hooks import Session
from lingo.core.runtime.loop import Trainer
from lingo.core.runtime.run_folder import Record, RunFolder
from lingo.errors import UserError

_log = logging.getLogger(__name__)
_ONLY_MAX_STEPS = re.compile(r" *(task\.)?train\.max_steps: \d+ -> \d+")
_NOT_THE_NETWORK = re.compile(r"(^|\.)(train|eval|input|cluster)\.")


def Train(
    args: argparse.Namespace,
    run: RunFolder,
    chosen: Experiment,
    log: console.LogFile,
    *,
    scoring: Sequence[tuple[str, str]] | None,
    write_only: bool,
) -> None:
    """Trains in a folder whose lock is held. With `write_only` it stops after `control/`."""
    if not chosen.name:
        raise UserError(
            f"{run} does not say which registered model it is. Add --model to train it."
        )
    earlier = run.ReadRecord()
    recorded = settings.ReadFile(run.params_file) if earlier and run.params_file.exists() else []
    changes = _Changes(recorded, chosen, earlier) if earlier and recorded else ""
    start_from = starting.OwnNetwork(run, chosen.params, recorded)
    resets_in_place = start_from == run.path
    if chosen.params.train.reset_trainer and run.has_checkpoints and not start_from:
        _log.info(
            "This run began with --reset_trainer, so it resumes. To reset it again, give it "
            "as --init_from to a new --logdir."
        )
    data_sets.CheckSplit(chosen.params)
    workers.CheckSameParams(chosen)
    model = chosen.Build()
    if scoring != [] and any(task.params.eval.load_checkpoint_from for task in model.tasks):
        raise UserError(
            "task.eval.load_checkpoint_from has no effect on a trainer, which scores its own "
            "steps. Add --job=evaler_<set> or --job=decoder_<set>."
        )
    jobs = scoring_jobs.Make(chosen, model, run, _WithWatchedJob(model, scoring))
    inputs = [(task, task.input_generator) for task in model.tasks]
    scoring_jobs.PrepareData(args, inputs + [pair for job in jobs for pair in job.inputs])
    record = chosen.ToRecord(workers.SameData(model), data_sets.Fingerprints(jobs))
    if earlier and not start_from:
        data_sets.CheckTraining(run, earlier, model, trains=True)
        data_sets.CheckHeldOut(run, earlier, record)
        record = dataclasses.replace(record, held_out=earlier.held_out | record.held_out)
    _Announce(run, chosen, model, jobs)

    try:
        trainer = Trainer(model, run.path, jobs, start_from=start_from)
    except CheckpointMismatchError as error:
        raise _WithCause(error, run, changes) if run.has_checkpoints else error from None
    if resets_in_place:
        _log.info("The run so far is now in %s.", run.Archive())
    elif changes and not _ONLY_MAX_STEPS.fullmatch(changes):
        _log.warning("Params have changed since this run was last trained:\n%s", changes)

    def Write() -> None:
        run.WriteAssets(chosen.params)
        data_sets.Write(run, chosen.params)
        run.WriteRecord(record, chosen.params.ToText())
        files.WriteText(run.analysis_file, trainer.analysis.Report(model))

    def WriteForFinishedRun() -> None:
        _CheckSameNetwork(run, recorded, chosen)
        if args.model:  # The record alone says how it was trained.
            _log.info("No step is left to take with the new params, so they are not recorded.")
        else:
            Write()

    # Changes wait for a step, since only that shows that no hook has finished the run already.
    waits = False
    if not (trainer.resumed_from and changes):
        Write()
    elif trainer.start_step >= model.run_params.max_steps:
        WriteForFinishedRun()
    elif write_only:
        Write()
    else:
        waits = True
    log.Open(run.log_file)
    if write_only:
        _log.info("Wrote %s.", run.control)
        scoring_jobs.PrintResult(chosen, model, trainer.start_step, {})
        return
    if trainer.resumed_from:
        _log.info("Restored step %s from %s.", f"{trainer.start_step:,}", trainer.resumed_from)
    with contextlib.ExitStack() as cleanup, engines.Of(model).cluster.OneSplit():
        for job in jobs:
            cleanup.callback(job.Close)
        session = trainer.Run(on_first_step=Write if waits else None)
        if waits and session.step == trainer.start_step and not session.error:
            WriteForFinishedRun()
        _Finish(chosen, trainer, session, jobs)


def _Finish(chosen: Experiment, trainer: Trainer, session: Session, jobs: list[HeldOutJob]) -> None:
    figures: dict[str, Any] = {"train": session.metrics}
    step = f"{session.step:,}"
    if session.error:
        _log.info("Stopped by %s. Step %s is saved: run again to go on.", session.error, step)
        scoring_jobs.PrintResult(chosen, session.model, trainer.start_step, figures)
        raise session.error
    if trainer.resumed_from and session.step == trainer.start_step:
        _log.info(
            "This run has already finished, at step %s: %s. Raise --max_steps to train on, or "
            "choose another --logdir to start anew.",
            step,
            session.stop_reason,
        )
    else:
        _log.info("Finished at step %s: %s.", step, session.stop_reason)
    for job in jobs:
        figures[job.name] = job.Run(whole=True)
    if session.best_step is not None:
        figures["best_step"] = session.best_step
    scoring_jobs.PrintResult(chosen, session.model, trainer.start_step, figures)


def _Announce(run: RunFolder, chosen: Experiment, model: BaseModel, jobs: list[HeldOutJob]) -> None:
    job = engines.Of(model).cluster.job_spec
    device = "TPU" if job.tpus_per_replica else "GPU" if job.gpus_per_replica else "CPU"
    weights = f"{analysis.CountWeights(model):,}"
    _log.info(
        "%s: %s weights, on the %s, seed %s, in %s", chosen.name, weights, device, chosen.seed, run
    )
    workers.AnnounceDevices(model)
    sets = [(experiment.TRAIN, task.input_generator) for task in model.tasks]
    sets += [(job.dataset, generator) for job in jobs for _, generator in job.inputs]
    for line in dict.fromkeys(f"{name}: {s}" for name, g in sets if (s := g.Summary())):
        _log.info("%s", line)
    if not any(learner.params.learning_rate for task in model.tasks for learner in task.learners):
        _log.warning("The learning rate is 0, so nothing is learnt. Set train.learning_rate.")
    for task in model.tasks:
        for learner in task.learners:
            _WarnOfIdleSteps(learner.params.lr_schedule, model.run_params.max_steps)


def _WarnOfIdleSteps(p: Any, max_steps: int) -> None:
    """A schedule does not follow `max_steps`, so a run that is extended can outlast it."""
    ends = p.cls is schedule.LinearRampupCosineSchedule or (
        p.cls is schedule.CosineSchedule and not p.cyclical
    )
    if ends and not p.final_value and p.total_steps < max_steps:
        _log.warning(
            "The learning rate is 0 after step %s, so nothing is learnt from there to step %s. "
            "Raise train.lr_schedule.total_steps too.",
            f"{p.total_steps:,}",
            f"{max_steps:,}",
        )


def _WithWatchedJob(
    model: BaseModel, scoring: Sequence[tuple[str, str]] | None
) -> list[tuple[str, str]] | None:
    """A trainer itself scores the set that stops it, so that it always stops at the same step."""
    p = model.run_params
    if scoring is None:
        return None
    wanted = [(kind, name.lower()) for kind, name in scoring]
    jobname = p.early_stop.metric_history.jobname if p.early_stop else ""
    if standard_hooks.IsWatched(p) and (match := re.fullmatch(r"(eval|decoder)_(\w+)", jobname)):
        wanted.append(("evaler" if match[1] == "eval" else "decoder", match[2]))
    return list(dict.fromkeys(wanted))


def _Changes(recorded: Sequence[settings.Setting], chosen: Experiment, earlier: Record) -> str:
    """How the params differ from the recorded ones. Those new since its format do not count."""
    now = settings.Split(chosen.params.ToText())
    if earlier.format_version < formats.RUN:
        common = {line.key for line in recorded} & {line.key for line in now}
        recorded, now = ([x for x in side if x.key in common] for side in (recorded, now))
    return overrides.Changes("\n".join(map(str, recorded)), "\n".join(map(str, now)))


def _CheckSameNetwork(
    run: RunFolder, recorded: Sequence[settings.Setting], chosen: Experiment
) -> None:
    """Finished weights must not be scored, or recorded, as a network that they never were."""
    now = {line.key: line for line in settings.Split(chosen.params.ToText())}
    then = [line for line in recorded if line.key in now and not _NOT_THE_NETWORK.search(line.key)]
    old_text, new_text = "\n".join(map(str, then)), "\n".join(str(now[x.key]) for x in then)
    if changes := overrides.Changes(old_text, new_text, limit=4):
        raise UserError(
            f"{run} has already finished, and was trained with other params:\n{changes}\n"
            "Choose another --logdir, raise --max_steps to train on with these, or give --logdir "
            "alone for the run as it was."
        )


def _WithCause(error: Exception, run: RunFolder, changes: str) -> UserError:
    cause = f"\nThese params have changed:\n{changes}" if changes else ""
    return UserError(
        f"{error}{cause}\nGo back to the run's params, or keep the weights that fit with "
        f"--init_from={run} --reset_trainer and a new --logdir."
    )
