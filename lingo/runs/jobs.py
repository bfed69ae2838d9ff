"""What `--job` means: to train, to score another process's checkpoints, or to serve a trainer."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from lingo.core.devices import peers
from lingo.core.runtime.run_folder import POLL_SECONDS
from lingo.errors import Suggest, UserError
from lingo.runs import messages, placement, startup, user_code
from lingo.runs.config import RunConfig
from lingo.runs.placement import Placement

if TYPE_CHECKING:
    from lingo.runs.experiment import Experiment

_log = logging.getLogger(__name__)
_TRAINING_JOBS = ("controller", *placement.TRAINERS, "ps", "input")


def Run(config: RunConfig) -> dict[str, Any] | None:
    """Does the config's jobs, and returns the result. A worker that is not the chief has none."""
    where = placement.Read(config)
    names = [name.strip() for name in (where.job or "").split(",") if name.strip()]
    scoring = [_ScoringJob(name) for name in names if name not in _TRAINING_JOBS]
    if where.address:
        peers.CheckPortIsFree(where.address)
    if where.mode == "async" and where.job in ("worker", "ps"):
        _ServeSteps(config, where)
    if where.job == "input":
        _ServeInput(config)
    with _AwaitingInputJobs(where):
        if where.task:
            _TrainAsWorker(config)
            return None
        if scoring and len(scoring) == len(names):
            return _Score(config, scoring)
        scores_all = names in ([], ["worker"], ["executor_tpu"])
        return _Train(config, None if scores_all else scoring, set(names) == {"controller"})


def Inspect(config: RunConfig) -> Experiment:
    """Returns the experiment of the config's model, or else of the run in its folder."""
    folder = config.folder
    setup = startup.Start(config, folder if config.model is None else None)
    from lingo.runs import experiment

    return experiment.Choose(setup, as_recorded=True)


def _ScoringJob(name: str) -> tuple[str, str]:
    """Splits a job's name such as `evaler_dev` into its kind and its data set."""
    if match := re.fullmatch(r"(evaler|decoder)_(\w+)", name):
        return match[1], match[2]
    known = [*_TRAINING_JOBS, "evaler_<set>", "decoder_<set>"]
    raise UserError(f"--job={name} is not one of {', '.join(known)}.{Suggest(name, known)}")


def _Train(
    config: RunConfig, scoring: list[tuple[str, str]] | None, write_only: bool
) -> dict[str, Any]:
    folder = config.folder
    folder.CheckIsSafeToWrite(config.data_dir)
    # The lock comes before TensorFlow's slow import, so that an evaler started with us sees it.
    with folder.Locked(), messages.LogFile() as log:
        setup = startup.Start(config, folder)
        from lingo.runs import training

        return training.Train(setup, folder, log, scoring, write_only=write_only)


def _TrainAsWorker(config: RunConfig) -> None:
    setup = startup.Start(config, config.folder)
    from lingo.runs import training

    training.TrainAsWorker(setup)


def _Score(config: RunConfig, wanted: list[tuple[str, str]]) -> dict[str, Any]:
    """Scores a run on the `wanted` sets, after waiting for a live trainer's first checkpoint."""
    typed = {"init_from", "reset_trainer"} - config.config_file.flags.keys()
    if any(getattr(config, flag) for flag in typed):
        raise UserError(
            f"--init_from and --reset_trainer have no effect with --job={config.job}. To score "
            "another checkpoint, give --checkpoint or set task.eval.load_checkpoint_from."
        )
    folder = config.folder
    # This import gives a trainer started at the same time a while to take its lock.
    if not folder.has_checkpoints:
        record = folder.ReadRecord()
        imports = user_code.Locate(config.model_imports) or (record.imports if record else [])
        startup.StartTensorFlow(config, record.model if record else config.model or "", imports)
    while not folder.has_checkpoints and folder.has_live_trainer:
        time.sleep(POLL_SECONDS)
    if not folder.has_checkpoints:
        raise UserError(
            f"{folder} has no checkpoint, and no trainer is running there. Train first."
        )
    setup = startup.Start(config, folder)
    from lingo.runs import scoring

    return scoring.Score(setup, folder, wanted)


def _ServeSteps(config: RunConfig, where: Placement) -> NoReturn:
    """Runs what an asynchronous trainer sends, for one run after another, until a signal."""
    if where.job == "ps":  # It leaves the GPUs to the workers.
        config = config.Replace(run_locally=config.run_locally or "cpu", worker_gpus=None)
    else:
        # A step holds one thread while its ops run on others. With one thread, as TensorFlow would
        # choose on one core, it would wait for ever.
        threads = int(os.environ.get("TF_NUM_INTEROP_THREADS") or 0) or os.cpu_count() or 1
        os.environ["TF_NUM_INTEROP_THREADS"] = str(max(threads, 2))
    startup.StartTensorFlow(config)
    from lingo.core.devices import local
    from lingo.core.runtime.engines import parameter_server

    assert where.job is not None
    if where.job == "worker":
        local.RequireGpus(where.gpus or 0)
    parameter_server.Serve(where.jobs, where.job, where.task)
    _ServeUntilSignal(where)


def _ServeInput(config: RunConfig) -> NoReturn:
    """Makes training batches for one trainer after another, until a signal."""
    # It needs no accelerator, so CPU devices stand in for the trainer's replicas.
    replicas = config.cpu_devices or config.worker_gpus or None
    config = config.Replace(run_locally="cpu", tpu=None, worker_gpus=None, cpu_devices=replicas)
    where = placement.Read(config)
    knows_model = config.model or (config.logdir and config.folder.ReadRecord())
    p = Inspect(config).params if knows_model else None
    if not p:
        startup.StartTensorFlow(config)
    from lingo.core.data import remote

    assert where.address is not None
    # The cluster's number of replicas scales bucketed batches.
    with where.MakeCluster(p.cluster) if p else contextlib.nullcontext():
        inputs = [one.Instantiate() for one in p.cls.InputsOf(p.input).values()] if p else []
        _service = remote.Service(where.address, inputs, where.task, len(where.inputs))
    _ServeUntilSignal(where)


def _ServeUntilSignal(where: Placement) -> NoReturn:
    _log.info("%s %d is serving at %s.", where.job, where.task, where.address)
    while True:  # A server's own `join` would not hear a signal.
        time.sleep(3600)


@contextlib.contextmanager
def _AwaitingInputJobs(where: Placement) -> Iterator[None]:
    """Waits for a trainer's input jobs, and ends the process if all of them are lost."""
    if not (where.inputs and where.trains):
        yield
        return
    inputs = peers.InputJobs(where.inputs, where.timeout)
    inputs.Await()
    _log.info("Batches come from other processes, so this run cannot be repeated exactly.")

    def Lost() -> dict[str, str]:
        before = set(inputs.failing)
        lost = inputs.Lost(allow_restart=True)
        for name in sorted(set(inputs.failing) - before):
            _log.warning("No answer from %s.", name)
        return lost if len(lost) == len(inputs) else {}

    with peers.Watchdog(Lost).Waiting():
        yield
