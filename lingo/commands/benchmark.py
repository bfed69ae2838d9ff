"""`--mode=benchmark`: times the training step, and with `--tune` under other XLA settings too."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import logging
from typing import TYPE_CHECKING, Any

from lingo.commands import console, flags
from lingo.core.json_text import ToJson
from lingo.errors import UserError
from lingo.runs import jobs

if TYPE_CHECKING:
    from lingo.core.runtime.benchmark import Trial
    from lingo.runs.experiment import Experiment

_log = logging.getLogger(__name__)


def Run(args: argparse.Namespace) -> None:
    chosen = jobs.Inspect(flags.ToConfig(args))
    from lingo.core.runtime import benchmark
    from lingo.core.runtime.benchmark_run import TimedRun

    build = functools.partial(Build, chosen)
    count = StepCount(args, chosen, benchmark.TIMED_STEPS)
    run = TimedRun(chosen.params, build, count)
    result = {"model": chosen.name, **benchmark.Measure(run)}
    _log.info("%s", _Summary(result))
    if args.tune:
        as_given = benchmark.Trial.Of("", run.steps)
        del run  # Its weights and optimiser state may take most of the memory.
        others = list(benchmark.Tune(chosen.params, build, count))
        best = benchmark.Best(as_given, others)
        _ShowTrials([as_given, *others], best)
        result["trials"] = [dataclasses.asdict(trial) for trial in (as_given, *others)]
        result["best_overrides"] = best.overrides
    console.Print(ToJson(result))


def StepCount(args: argparse.Namespace, chosen: Experiment, default: int) -> int:
    """How many steps to measure."""
    count = default if args.max_steps is None else int(chosen.params.train.max_steps)
    if not count:
        raise UserError(f"--mode={args.mode} needs a step to measure. Raise --max_steps.")
    return count


def Build(chosen: Experiment, params: Any) -> Any:
    """The experiment's model, made from `params`, with its training data checked."""
    model = chosen.Build(params)
    chosen.CheckData([(task, task.input_generator) for task in model.tasks])
    return model


def _Summary(result: dict[str, Any]) -> str:
    parts = [
        "{step_ms:,.1f} ms a step (median {median_step_ms:,.1f})",
        "{examples_per_second:,.0f} examples/s",
        "{matmul_share:.0%} of the {device}'s {precision} matmul speed",
        "{input_wait_share:.0%} of the time waiting for input.",
    ]
    if result["matmul_share"] is None:
        del parts[2]
    return ", ".join(parts).format_map(result)


def _ShowTrials(trials: list[Trial], best: Trial) -> None:
    for trial in trials:
        outcome = f"failed: {trial.error}" if trial.error else f"{trial.step_ms:,.1f} ms"
        console.Print(f"{trial.overrides or 'as given'}  {outcome}")
    if best.overrides:
        console.Print(f"Fastest: --model_params_override='{best.overrides}'")
    else:
        console.Print("No other setting is clearly faster.")
