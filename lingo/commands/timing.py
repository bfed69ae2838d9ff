"""The modes that measure the training step."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import shlex
from typing import TYPE_CHECKING, Any

from lingo.commands import console, flags
from lingo.core.json_text import ToJson
from lingo.errors import UserError
from lingo.runs import jobs

if TYPE_CHECKING:
    from lingo.core.runtime.benchmark import Trial
    from lingo.runs.experiment import Experiment

_log = logging.getLogger(__name__)
_PRINTED_OPS = 15


def Benchmark(args: argparse.Namespace) -> None:
    """Times the step, and with `--tune` under other XLA settings too."""
    chosen = jobs.Inspect(flags.ToConfig(args))
    from lingo.core.runtime import benchmark
    from lingo.core.runtime.benchmark_run import TimedRun

    count = _StepCount(args, chosen, benchmark.TIMED_STEPS)
    run = TimedRun(chosen.params, chosen.BuildToTrain, count)
    result = {"model": chosen.name, **benchmark.Measure(run)}
    _log.info("%s", _Summary(result))
    if args.tune:
        as_given = benchmark.Trial.Of("", run.steps)
        del run  # Its weights and optimiser state may take most of the memory.
        others = list(benchmark.Tune(chosen.params, chosen.BuildToTrain, count))
        best = benchmark.Best(as_given, others)
        _ShowTrials([as_given, *others], best)
        result["trials"] = [dataclasses.asdict(trial) for trial in (as_given, *others)]
        result["best_overrides"] = best.overrides
    console.Print(ToJson(result))


def Profile(args: argparse.Namespace) -> None:
    """Prints tables of a step by layer and by op, and writes a trace for TensorBoard."""
    config = flags.ToConfig(args)
    config.folder.CheckIsSafeToWrite(config.data_dir)
    chosen = jobs.Inspect(config)
    from lingo.core.runtime import engines, files, profile, profile_trace
    from lingo.core.runtime.benchmark_run import TimedRun

    count = _StepCount(args, chosen, profile.TRACED_STEPS)
    folder = config.folder.path / "profile"

    def Build(params: Any) -> Any:
        model = chosen.BuildToTrain(params)
        if not engines.Of(model).can_watch_ops:
            raise UserError(
                "--mode=profile cannot name the ops on a mesh. Profile a model that fits one "
                "device, with device_mesh_shape:None, or time this one with --mode=benchmark."
            )
        try:  # Now, so that a model that cannot be built leaves nothing behind.
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Check --logdir."
            ) from None
        return model

    with profile_trace.Recorder(folder, count) as recorder:
        run = TimedRun(chosen.params, Build, count, recorder.Step)
    tables = profile.Profile(run, profile_trace.Read(recorder.path))
    files.WriteText(folder / "profile.txt", tables.Report())
    console.Print(tables.Report(_PRINTED_OPS))
    _log.info(
        "Every op is in %s. To see the trace: pip install xprof, and tensorboard --logdir=%s",
        folder / "profile.txt",
        shlex.quote(str(folder)),
    )
    result = {
        "model": chosen.name,
        "steps": len(run.steps),
        "traced_step_ms": round(run.fastest.seconds * 1e3, 3),
        "table": str(folder / "profile.txt"),
        "trace": str(recorder.path),
    }
    console.Print(ToJson(result))


def _StepCount(args: argparse.Namespace, chosen: Experiment, default: int) -> int:
    """How many steps to measure."""
    count = default if args.max_steps is None else int(chosen.params.train.max_steps)
    if not count:
        raise UserError(f"--mode={args.mode} needs a step to measure. Raise --max_steps.")
    return count


def _Summary(result: dict[str, Any]) -> str:
    parts = [
        "{step_ms:,.1f} ms a step (median {median_step_ms:,.1f})",
        "{examples_per_second:,.{decimals}f} examples/s",
        "{matmul_share:.0%} of the {device}'s {precision} matmul speed",
        "{input_wait_share:.0%} of the time waiting for input.",
    ]
    if result["matmul_share"] is None:
        del parts[2]
    decimals = 2 if result["examples_per_second"] < 10 else 0
    return ", ".join(parts).format(**result, decimals=decimals)


def _ShowTrials(trials: list[Trial], best: Trial) -> None:
    for trial in trials:
        outcome = f"failed: {trial.error}" if trial.error else f"{trial.step_ms:,.1f} ms"
        console.Print(f"{trial.overrides or 'as given'}  {outcome}")
    if best.overrides:
        console.Print(f"Fastest: --model_params_override='{best.overrides}'")
    else:
        console.Print("No other setting is clearly faster.")
