"""A sweep's state, `sweep.json`, which is all that resuming needs besides its trials' runs."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from pathlib import Path
from typing import Literal

from lingo.core import formats
from lingo.core.model.early_stop import IsLowerBetter
from lingo.core.params import hints
from lingo.core.runtime import files
from lingo.errors import DataError, UserError

FILE_NAME = "sweep.json"

State = Literal["running", "done", "pruned", "failed"]


@dataclasses.dataclass
class Trial:
    number: int
    settings: dict[str, str]
    state: State = "running"
    budget: int | None = None
    """The trial's `max_steps`, if it is trained in stages."""
    steps: list[int] = dataclasses.field(default_factory=list)
    """The step at which each stage ended."""
    scores: list[float] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return f"trial_{self.number:03d}"


@dataclasses.dataclass
class Sweep:
    path: Path
    question: dict[str, str]
    """The flags that must stay the same for the trials to be comparable."""
    metric: str | None = None
    trials: list[Trial] = dataclasses.field(default_factory=list)

    @property
    def maximizes(self) -> bool:
        """Whether a higher score is better: as the flags say, or else as the metric's name does."""
        if self.question["--minimize"] or self.question["--maximize"]:
            return bool(self.question["--maximize"])
        return IsLowerBetter(self.metric or "loss") is False

    @classmethod
    def Open(cls, folder: Path, question: dict[str, str]) -> Sweep:
        """The sweep that is in `folder`, or a new one if none there has a score yet."""
        path = folder / FILE_NAME
        if not path.exists():
            return cls(path, question)
        try:
            stored = json.loads(path.read_text("utf-8-sig"))
            formats.RefuseNewer(path, stored["format_version"], formats.SWEEP)
            trials = [hints.CheckFields(one, Trial) for one in stored["trials"]]
            asked = hints.Check(stored["question"], dict[str, str])
            metric = hints.Check(stored["metric"], str | None)
        except formats.NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, hints.TypeMismatch):
            raise DataError(f"{path} is damaged. Choose another --logdir.") from None
        changed = [flag for flag, text in question.items() if asked.get(flag, "") != text]
        if not any(trial.scores for trial in trials):
            if set(changed) - {"--minimize", "--maximize"}:
                _Archive(folder)  # Otherwise a trial would resume from weights of other settings.
            return cls(path, question)
        if changed:
            flag = changed[0]
            raise UserError(
                f"{folder} holds a sweep with {flag} {asked.get(flag) or 'unset'}, not "
                f"{question[flag] or 'unset'}. Resume with the same flags, or choose another "
                "--logdir."
            )
        return cls(path, question, metric, trials)

    def Save(self) -> None:
        trials = [dataclasses.asdict(trial) for trial in self.trials]
        fields = {"question": self.question, "metric": self.metric, "trials": trials}
        text = json.dumps({"format_version": formats.SWEEP, **fields}, indent=2)
        files.WriteText(self.path, text + "\n")


def _Archive(folder: Path) -> None:
    """Moves the trials' runs to `earlier/<n>`."""
    targets = (folder / "earlier" / str(number) for number in itertools.count(1))
    target = next(path for path in targets if not path.exists())
    runs = [path for path in folder.iterdir() if re.fullmatch(r"trial_\d{3,}", path.name)]
    for run in runs:
        with files.Writing(target):
            target.mkdir(parents=True, exist_ok=True)
            run.replace(target / run.name)
