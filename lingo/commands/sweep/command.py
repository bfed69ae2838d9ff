"""Reads a sweep's flags, runs the trials that are left, and reports."""

from __future__ import annotations

import argparse
import contextlib
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lingo.commands import console, flags
from lingo.commands.sweep import process, record, search
from lingo.commands.sweep.record import Sweep, Trial
from lingo.core import locks, tables
from lingo.core.json_text import ToJson
from lingo.core.model.early_stop import IsLowerBetter
from lingo.core.params import settings
from lingo.core.runtime import files, run_folder
from lingo.core.runtime.run_folder import POLL_SECONDS, RunFolder
from lingo.errors import RunError, Suggest, UserError
from lingo.runs.run import Figures

_log = logging.getLogger(__name__)
_FAILURES_AT_START = 3  # If this many fail before any succeeds, the sweep stops.
_SAVING_SECONDS = 60  # The trial of a sweep that was killed may still be saving.
_SAME_FLAGS = (
    *("model", "sweep", "minimize", "maximize", "max_steps", "precision", "seed"),
    *("model_params_override", "data_dir", "encoding", "init_from", "reset_trainer"),
    *("checkpoint", "pretrained"),
)
_PARAM_OF_FLAG = {
    "pretrained": "task.pretrained",
    "max_steps": "train.max_steps",
    "precision": "task.fprop_dtype",
    "data_dir": "input.data_dir",
    "encoding": "input.encoding",
    "init_from": "train.init_from_checkpoint_override",
    "reset_trainer": "train.reset_trainer",
}


def Run(args: argparse.Namespace) -> None:
    """Starts or resumes a sweep: runs each unfinished trial, and then reports the best."""
    if not args.model:
        raise UserError("A sweep needs --model. To resume one, run the same command again.")
    if args.minimize and args.maximize:
        raise UserError("Give --minimize or --maximize, not both.")
    axes = search.ParseSpace(args.sweep or ())
    for flag, key in _PARAM_OF_FLAG.items():
        is_typed = getattr(args, flag) and flag not in args.config.flags
        if is_typed and axes.keys() & {key, f"task.{key}"}:
            raise UserError(f"--{flag} would replace each swept value of {key}. Leave it out.")
    searcher: search.Grid | search.Optuna
    if args.trials:
        searcher = search.Optuna(axes, args.trials, args.seed or 0)
    else:
        searcher = search.Grid(axes)
    folder = args.logdir or Path.cwd() / "runs" / f"{Path(args.model).name}.sweep"
    _CheckIsSafeToWrite(folder, args.data_dir)
    with _Locked(folder):
        sweep = Sweep.Open(folder, _FixedFlags(args))
        for number in range(searcher.count):
            if number == len(sweep.trials):
                sweep.trials.append(Trial(number, searcher.Next(sweep)))
            if (trial := sweep.trials[number]).state == "running":
                shown = "; ".join(map(str, _Overrides(trial)))
                _log.info(
                    "Trial %d of %d, in %s: %s", number + 1, searcher.count, trial.name, shown
                )
                status = _RunTrial(args, sweep, trial, searcher)
                is_hopeless = number + 1 >= min(_FAILURES_AT_START, searcher.count)
                if is_hopeless and not any(one.scores for one in sweep.trials):
                    error = UserError if status == 2 else RunError
                    raise error(f"No trial has run. The reason is above, after {number + 1} tries.")
        _Report(args, sweep)


def _FixedFlags(args: argparse.Namespace) -> dict[str, str]:
    """Returns the flags and overrides that must stay the same when the sweep is resumed."""
    question = {f"--{flag}": str(getattr(args, flag) or "") for flag in _SAME_FLAGS}
    names = [*args.config.override_files, *(args.model_params_file_override or ())]
    filed = [x for name in names for x in settings.ReadFile(Path(name).expanduser())]
    question["overrides from files"] = "; ".join(map(str, [*args.config.overrides, *filed]))
    return question | {"the search": "optuna" if args.trials else "grid"}


def _CheckIsSafeToWrite(folder: Path, data_dir: Path | None) -> None:
    if RunFolder(folder).params_file.exists():
        raise UserError(f"{folder} holds a run. Give the sweep a --logdir of its own.")
    is_new = not (folder / record.FILE_NAME).exists()
    run_folder.CheckIsApartFromData(folder, data_dir, is_new=is_new)
    if is_new:
        run_folder.CheckHoldsNoForeignFiles(folder, own_patterns=locks.FILE_NAMES)


@contextlib.contextmanager
def _Locked(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as lock:
        with files.Writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.enter_context(locks.Holding(folder))
            except BlockingIOError:
                raise UserError(f"Another sweep is running in {folder}.") from None
        yield


def _Overrides(trial: Trial) -> list[settings.Setting]:
    return [settings.Setting(key, text, "--sweep") for key, text in trial.settings.items()]


def _RunTrial(
    args: argparse.Namespace, sweep: Sweep, trial: Trial, searcher: search.Grid | search.Optuna
) -> int:
    """Trains a trial through its remaining stages. Returns the trainer's last exit status."""
    run, status = RunFolder(sweep.path.with_name(trial.name)), 0
    deadline = time.monotonic() + _SAVING_SECONDS
    while run.has_live_trainer and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    config = flags.ToConfig(args).Replace(mode="sync", logdir=run.path, overrides=_Overrides(trial))
    if len(searcher.stages) > 1 and trial.budget is None:
        # The budget may follow from the data.
        status, _ = process.Train(config.Replace(job="controller"))
        trial.budget = None if status else _MaxSteps(run)
    while trial.state == "running":
        sweep.Save()
        if trial.budget is not None:
            steps = math.ceil(trial.budget * searcher.stages[len(trial.scores)])
            config = config.Replace(model=None, max_steps=trial.budget, pause_at=steps)
        if not status:
            status, result = process.Train(config)
        score = math.nan if status else _Score(args, sweep, result)
        if not math.isfinite(score):
            trial.state = "failed"
            continue
        trial.steps.append(result["step"])
        trial.scores.append(score)
        if len(trial.scores) == len(searcher.stages):
            trial.state = "done"
        elif searcher.ShouldPrune(trial, sweep):
            trial.state = "pruned"
    sweep.Save()
    return status


def _MaxSteps(folder: RunFolder) -> int:
    recorded = {x.key: x.text for x in folder.ReadParams()}
    return int(recorded.get("train.max_steps") or recorded["task.train.max_steps"])


def _Score(args: argparse.Namespace, sweep: Sweep, result: dict[str, Any]) -> float:
    """Returns a trial's score. The first call also decides which metric the sweep uses."""
    figures = {name: x for name, x in Figures(result).items() if "." in name}
    cure = f"Give --minimize or --maximize one of {', '.join(figures)}."
    if not sweep.metric:
        sweep.metric = args.minimize or args.maximize or result.get("main_metric")
        if not sweep.metric:
            raise UserError(
                "The model has no main figure on a Dev set to choose by, and choosing by Test "
                f"would make its score too hopeful. {cure}"
            )
        if not (args.minimize or args.maximize) and IsLowerBetter(sweep.metric) is None:
            raise UserError(f"lingo does not know whether a lower {sweep.metric} is better. {cure}")
        if "_test." in sweep.metric:
            _log.warning("Choosing by %s makes the score on Test too hopeful.", sweep.metric)
    if sweep.metric not in figures:
        hint = Suggest(sweep.metric, figures)
        raise UserError(f"The trial's result has no {sweep.metric}.{hint} {cure}")
    return float(figures[sweep.metric])


def _Report(args: argparse.Namespace, sweep: Sweep) -> None:
    """Prints the ranked trials and the result, and writes `trials.txt` and `best_overrides.txt`."""

    def Rank(trial: Trial) -> tuple[Any, ...]:
        last = trial.scores[-1] if trial.scores else 0
        return trial.state != "done", -len(trial.scores), -last if sweep.maximizes else last

    ranked, keys = sorted(sweep.trials, key=Rank), list(sweep.trials[0].settings)
    rows = [
        (
            *(trial.name, trial.state, *trial.settings.values()),
            *((f"{trial.steps[-1]:,}", f"{trial.scores[-1]:.6g}") if trial.scores else ("", "")),
        )
        for trial in ranked
    ]
    header = ("trial", "state", *keys, "steps", str(sweep.metric))
    table = "\n".join(tables.Table(header, rows, left=2 + len(keys))) + "\n"
    files.WriteText(sweep.path.with_name("trials.txt"), table)
    console.Print(table)
    if (best := ranked[0]).state != "done":
        raise RunError("No trial reached its end. Each one's control/log.txt says why.")
    overrides = sweep.path.with_name("best_overrides.txt")
    lines = [f"# {best.name}: {sweep.metric} = {best.scores[-1]:.6g}", *map(str, _Overrides(best))]
    files.WriteText(overrides, "\n".join(lines) + "\n")
    states = [trial.state for trial in ranked]
    result = {
        "model": args.model,
        "metric": sweep.metric,
        "trials": {state: states.count(state) for state in ("done", "pruned", "failed")},
        "best": {"trial": best.name, "score": best.scores[-1], "overrides": best.settings},
        "overrides_file": str(overrides),
    }
    console.Print(ToJson(result))
