"""Parses `--sweep`, and chooses and prunes trials from the sweep's record alone."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from lingo.commands.sweep.record import Sweep, Trial
from lingo.core import extras
from lingo.core.params import hints, settings, values
from lingo.errors import UserError

_RANGE = re.compile(r"(log\s+)?(\S+?)\s*\.\.\s*(\S+)")

MAX_TRIALS = 4096
_RANDOM_TRIALS = 4  # TPE needs this many results before it can choose.
_UNPRUNED_TRIALS = 2
_TPE_ATTEMPTS, _MAX_ATTEMPTS = 3, 1000


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. They are integers if both ends are."""

    low: float
    high: float
    is_log: bool


Space = dict[str, list[str] | Range]
"""For each key, its choices, as the texts of overrides, or its range."""


def ParseSpace(texts: Iterable[str]) -> Space:
    """Reads `key: [a, b]`, `key: low..high` and `key: log low..high`, split by `;` or lines.

    >>> ParseSpace(["a: [(1, 2), 'x,y']; b: log 1e-3..1"])
    {'a': ['(1, 2)', "'x,y'"], 'b': Range(low=0.001, high=1.0, is_log=True)}
    """
    space: Space = {}
    for setting in (x for text in texts for x in settings.Split(text, "--sweep")):
        if setting.key in space:
            raise UserError(f"--sweep has {setting.key} twice. List all its values once.")
        try:
            space[setting.key] = _ParseAxis(setting.text)
        except hints.TypeMismatch:
            raise UserError(
                f"--sweep gives {setting.key} {setting.text[:80]!r}. Write choices as [0.1, 0.3], "
                "or a rising range as 1..8, 0.0..0.5 or, above zero, log 1e-4..1e-2."
            ) from None
    if not space:
        raise UserError("Say what to vary, as in --sweep='train.learning_rate: [0.001, 0.01]'.")
    return space


def _ParseAxis(text: str) -> list[str] | Range:
    """Parses one key's values: a list of choices, or a range such as `log 1e-4..1e-2`."""
    if text.startswith("[") or not (match := _RANGE.fullmatch(text)):
        choices = list(dict.fromkeys(values.SplitList(text)))
        if not choices:
            raise hints.TypeMismatch
        return choices
    is_log, ends = bool(match[1]), match.groups()[1:]
    kind = int if all(re.fullmatch(r"-?\d+", end) for end in ends) else float
    low, high = (kind(values.Parse(end, kind)) for end in ends)
    if not (-math.inf < low < high < math.inf) or (is_log and low <= 0):
        raise hints.TypeMismatch
    return Range(low, high, is_log)


class Grid:
    """Every combination, each trained to its end."""

    stages: Sequence[float] = (1,)
    """The shares of the step budget after which a trial is scored."""

    def __init__(self, space: Space) -> None:
        self._choices = {key: axis for key, axis in space.items() if isinstance(axis, list)}
        if ranged := [key for key in space if key not in self._choices]:
            raise UserError(f"A grid cannot cover the range of {ranged[0]}. Add --trials=N.")
        self.count = math.prod(map(len, self._choices.values()))
        if self.count > MAX_TRIALS:
            raise UserError(
                f"The grid has {self.count:,} trials, over {MAX_TRIALS:,}. Add --trials."
            )

    def Next(self, sweep: Sweep) -> dict[str, str]:
        combinations = itertools.product(*self._choices.values())
        chosen = next(itertools.islice(combinations, len(sweep.trials), None))
        return dict(zip(self._choices, chosen, strict=True))

    def ShouldPrune(self, trial: Trial, sweep: Sweep) -> bool:
        return False


class Optuna:
    """optuna's TPE sampler, and its pruning of trials that are behind the median."""

    stages: Sequence[float] = (1 / 4, 1 / 2, 1)

    def __init__(self, space: Space, count: int, seed: int) -> None:
        self._optuna = extras.Import("optuna", "--trials")
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        self._distributions = {key: self._Distribution(axis) for key, axis in space.items()}
        self._seed = seed
        self.count = int(min(count, math.prod(map(_Size, space.values()))))

    def Next(self, sweep: Sweep) -> dict[str, str]:
        """Returns untried settings if any can be found, since a repeat gives the same score."""
        earlier = sweep.trials
        study, tried = self._Study(earlier, sweep.maximizes), [trial.settings for trial in earlier]
        for attempt in range(_MAX_ATTEMPTS):
            if attempt == _TPE_ATTEMPTS:  # TPE keeps proposing settings that were tried.
                study.sampler = self._optuna.samplers.RandomSampler(self._SeedAfter(earlier))
            asked = study.ask(self._distributions).params
            texts = {k: f"{x:.4g}" if isinstance(x, float) else str(x) for k, x in asked.items()}
            if texts not in tried:
                break
        return texts

    def ShouldPrune(self, trial: Trial, sweep: Sweep) -> bool:
        live = self._Study(sweep.trials[: trial.number], sweep.maximizes).ask()
        for stage, score in enumerate(trial.scores):
            live.report(score, stage)
        return bool(live.should_prune())

    def _Distribution(self, axis: list[str] | Range) -> Any:
        kinds = self._optuna.distributions
        if isinstance(axis, list):
            return kinds.CategoricalDistribution(axis)
        kind = kinds.IntDistribution if isinstance(axis.low, int) else kinds.FloatDistribution
        return kind(axis.low, axis.high, log=axis.is_log)

    def _SeedAfter(self, earlier: Sequence[Trial]) -> int:
        return (self._seed * MAX_TRIALS + len(earlier)) % 2**32

    def _Study(self, earlier: Sequence[Trial], maximizes: bool) -> Any:
        """Rebuilds the study from earlier trials, so that resuming changes no choice."""
        optuna, seed = self._optuna, self._SeedAfter(earlier)
        study = optuna.create_study(
            direction="maximize" if maximizes else "minimize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
        )
        states = {"done": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}
        for trial in earlier:
            study.add_trial(
                optuna.trial.create_trial(
                    state=optuna.trial.TrialState[states[trial.state]],
                    value=None if trial.state == "failed" else trial.scores[-1],
                    params={key: self._Value(key, text) for key, text in trial.settings.items()},
                    distributions=self._distributions,
                    intermediate_values=dict(enumerate(trial.scores)),
                )
            )
        return study

    def _Value(self, key: str, text: str) -> Any:
        axis = self._distributions[key]
        if hasattr(axis, "choices"):
            return text
        return min(max(type(axis.low)(text), axis.low), axis.high)  # It was rounded.


def _Size(axis: list[str] | Range) -> float:
    if isinstance(axis, list):
        return len(axis)
    return axis.high - axis.low + 1 if isinstance(axis.low, int) else math.inf
