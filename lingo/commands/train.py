"""`--mode=sync` and `async`: reads `--job`, and trains, serves a trainer or follows one."""

from __future__ import annotations

import argparse
import contextlib
import logging
import re
import time
from typing import NoReturn

from lingo.commands import cluster_flags, console, experiment, input_job
from lingo.commands.experiment import Experiment
from lingo.core.devices import peers
from lingo.core.runtime.run_folder import RunFolder
from lingo.errors import Suggest, UserError

_log = logging.getLogger(__name__)
_TRAINING_JOBS = ("controller", *cluster_flags.TRAINERS, "ps", "input")


def Run(args: argparse.Namespace) -> None:
    request = cluster_flags.Read(args)
    names = [name.strip() for name in (request.job or "").split(",") if name.strip()]
    scoring = [_ScoringJob(name) for name in names if name not in _TRAINING_JOBS]
    if request.address:
        peers.CheckPortIsFree(request.address)
    if request.mode == "async" and request.job in ("worker", "ps"):
        _Serve(args, request)
    if request.job == "input":
        input_job.Serve(args, request)
    with input_job.Awaited(request):
        _RunJobs(args, request, names, scoring)


def _RunJobs(
    args: argparse.Namespace,
    request: cluster_flags.Request,
    names: list[str],
    scoring: list[tuple[str, str]],
) -> None:
    run = experiment.FolderFor(args)
    if request.task:
        chosen = Experiment.FromFlags(args, run, as_recorded=not args.model)
        from lingo.commands import workers

        workers.Assist(args, chosen)
    elif scoring and len(scoring) == len(names):
        _Follow(args, run, scoring)
    elif set(names) == {"controller"}:
        _Train(args, run, [], write_only=True)
    else:
        scores_all = names in ([], ["worker"], ["executor_tpu"])
        _Train(args, run, None if scores_all else scoring, write_only=False)


def _ScoringJob(name: str) -> tuple[str, str]:
    if match := re.fullmatch(r"(evaler|decoder)_(\w+)", name):
        return match[1], match[2]
    known = [*_TRAINING_JOBS, "evaler_<set>", "decoder_<set>"]
    raise UserError(f"--job={name} is not one of {', '.join(known)}.{Suggest(name, known)}")


def _Serve(args: argparse.Namespace, request: cluster_flags.Request) -> NoReturn:
    """Runs what a trainer sends, for one run after another, until a signal."""
    if request.job == "ps":
        args.run_locally = args.run_locally or "cpu"  # It would take all of a GPU's memory.
    experiment.StartTensorFlow(args, None)
    from lingo.core.devices import local
    from lingo.core.runtime.engines import parameter_server

    assert request.job is not None
    if request.job == "worker":
        local.RequireGpus(request.gpus or 0)
    parameter_server.Serve(request.jobs, request.job, request.task)
    _log.info("%s %d is serving at %s.", request.job, request.task, request.address)
    while True:  # The server's own `join` would not hear a signal.
        time.sleep(3600)


def _Train(
    args: argparse.Namespace,
    run: RunFolder,
    scoring: list[tuple[str, str]] | None,
    write_only: bool,
) -> None:
    run.CheckIsSafeToWrite(args.data_dir)
    log = console.LogFile()
    # The lock comes before TensorFlow's slow import, so that an evaler started with us sees it.
    with run.Locked():
        chosen = Experiment.FromFlags(args, run, as_recorded=not args.model)
        from lingo.commands import training_run

        training_run.Train(args, run, chosen, log, scoring=scoring, write_only=write_only)


def _Follow(args: argparse.Namespace, run: RunFolder, scoring: list[tuple[str, str]]) -> None:
    if any(getattr(args, x) for x in {"init_from", "reset_trainer"} - args.config.flags.keys()):
        raise UserError(
            f"--init_from and --reset_trainer have no effect with --job={args.job}. To score "
            "another checkpoint, set task.eval.load_checkpoint_from."
        )
    experiment.StartTensorFlow(args, run.ReadRecord())
    from lingo.commands import data_sets, scoring_jobs
    from lingo.core.runtime import engines, follower

    while not run.has_checkpoints and run.has_live_trainer:
        time.sleep(follower.POLL_SECONDS)
    if not run.has_checkpoints:
        raise UserError(f"{run} has no checkpoint, and no trainer is running there. Train first.")
    chosen = Experiment.FromFlags(args, run, as_recorded=True)
    model = chosen.Build()
    earlier, now = run.ReadRecord(), chosen.ToRecord({}, {})
    apart = [name for _, name in scoring if earlier and data_sets.IsChosenAnew(name, earlier, now)]
    if apart:
        _log.info(
            "This is not the run's own %s set, so results go to %s.", apart[0], run.overridden
        )
    jobs = scoring_jobs.Make(chosen, model, run, scoring, apart)
    scoring_jobs.PrepareData(args, [pair for job in jobs for pair in job.inputs])
    if earlier:
        data_sets.CheckTraining(run, earlier, model, trains=False)
        data_sets.CheckHeldOut(run, earlier, chosen.ToRecord({}, data_sets.Fingerprints(jobs)))
        data_sets.WriteAdded(run, chosen.params)
    with contextlib.ExitStack() as cleanup, engines.Of(model).cluster.OneSplit():
        for job in jobs:
            cleanup.callback(job.Close)
        scores = follower.Follow(model, run, jobs)
    scoring_jobs.PrintResult(chosen, model, int(model.global_step.numpy()), scores)
