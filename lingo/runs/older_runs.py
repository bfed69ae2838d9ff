"""Reads what a run has stored, so that one that an earlier lingo began goes on as it was."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lingo.core.model import early_stop, schedule
from lingo.core.params import Params, assets, keys, text, values
from lingo.core.params.settings import Setting
from lingo.core.params.trees import HoldsParams
from lingo.core.runtime.run_folder import Record, RunFolder
from lingo.runs import overrides
from lingo.runs.overrides import DERIVED, RECORDED


class StoredRun:
    """A run's record and `params.txt`, as today's lingo would have stored them.

    Args:
        folder: The run's folder.
        record: Its record.
        defaults: The model's params as its code has them today.
    """

    def __init__(self, folder: RunFolder, record: Record, defaults: Any) -> None:
        self.folder = folder
        self._record = record
        self._canonical_key = defaults._CanonicalKey
        lines = folder.ReadParams()
        self._texts = {line.key: line.text for line in lines}
        derived = record.derived
        if derived is None:  # lingo spelt its own keys in full, whereas users write `train.`.
            derived = [key for key, _ in record.overrides if key.startswith(("task.", "input."))]
        recorded = [
            Setting(k, v, DERIVED if k in derived else RECORDED) for k, v in record.overrides
        ]
        users_keys = {
            self._canonical_key(setting.key) for setting in recorded if setting.origin != DERIVED
        }
        self._schedule_keys = self._FixedScheduleKeys(defaults) - users_keys
        if record.derived is not None:  # They are fixed only if an earlier command found them so.
            self._schedule_keys &= set(record.derived)
        left_out = self._schedule_keys | (self._FormerDefaults() - users_keys)
        self.overrides = [setting for setting in recorded if setting.key not in left_out]
        self.params = [line for line in lines if line.key not in left_out]

    def UserOverrides(self, today: list[Setting]) -> list[Setting]:
        """Returns the recorded overrides that a user gave. `today` are this command's."""
        # An older record does not say which were derived, but those have been derived again.
        if self._record.derived is None:
            made_again = {setting.key for setting in today}
            return [setting for setting in self.overrides if setting.key not in made_again]
        return [setting for setting in self.overrides if setting.origin != DERIVED]

    def KeepBehaviour(self, params: Params, given: list[Setting]) -> list[Setting]:
        """Gives each param that is newer than the run the value that keeps its old behaviour.

        Returns those settings, which reach the held-out sets and the record as overrides do. The
        overrides that are `given` win.
        """
        kept: list[Setting] = []
        for key, older in list(_InOlderRuns(params, "")) if self._texts else ():
            setting = Setting(key, values.Format(older), DERIVED)
            is_known = any(f"{other}.".startswith((f"{key}.", f"{key}[")) for other in self._texts)
            was_kept_before = (key, setting.text) in self._record.overrides
            is_given = any(self._canonical_key(override.key) == key for override in given)
            is_gone = any(overrides.Replaces(override, setting, params) for override in kept)
            if (was_kept_before or not is_known) and not is_given and not is_gone:
                text.Override(params, setting)
                kept.append(setting)
        return kept + self._KeepEarlyStopping(params, given)

    def _KeepEarlyStopping(self, params: Any, given: list[Setting]) -> list[Setting]:
        """A run that may stop early goes on watching the same figure at the same steps."""
        stop, derived = self._canonical_key("train.early_stop"), self._record.derived
        if self._texts.get(f"{stop}.window", "0") == "0" or not params.train.early_stop:
            return []
        history = [f"{stop}.metric_history.{name}" for name in ("jobname", "metric")]
        kept = [
            Setting(key, self._texts[key], DERIVED)
            for key in (*history, self._canonical_key("train.eval_interval_steps"))
            if (derived is None or key in derived) and key in self._texts
            if not any(self._canonical_key(override.key) == key for override in given)
        ]
        for setting in kept:
            text.Override(params, setting)
        return kept

    def KeepSchedule(self, params: Any, given: list[Setting]) -> list[Setting]:
        """Keeps a schedule's fixed length from an older run, unless the run now goes past it."""
        keys_of_length = map(
            self._canonical_key, ["train.max_steps", "train.lr_schedule.total_steps"]
        )
        if params.train.max_steps > max(int(self._texts.get(key, 0)) for key in keys_of_length):
            return []
        kept = []
        for key in sorted(self._schedule_keys):
            setting = Setting(key, self._texts[key], DERIVED)
            if not any(overrides.Replaces(override, setting, params) for override in given):
                text.Override(params, setting)
                kept.append(setting)
        return kept

    def RestoreProposals(self) -> dict[str, Setting]:
        """Returns what the run derived from its data, since today's lingo would differ."""
        for path in self.folder.assets.glob("*"):
            assets.Put(path.name, path.read_bytes())
        recorded = (Setting(key, value, DERIVED) for key, value in self._record.overrides)
        return {s.key: s for s in recorded if not s.key.startswith("task.train.")}

    def _FixedScheduleKeys(self, defaults: Any) -> set[str]:
        """Returns the keys of a schedule's length and warm-up, if only the run fixes them."""
        today = defaults.train.lr_schedule if "lr_schedule" in defaults.train else None
        prefix = self._canonical_key("train.lr_schedule")
        is_fixed = self._texts.get(f"{prefix}.total_steps", "0") != "0"
        if not (today and schedule.FollowsMaxSteps(today) and is_fixed):
            return set()
        is_same_class = self._texts.get(f"{prefix}.cls") == values.Format(today.cls)
        names = [name for name in ("total_steps", "warmup_steps") if name in today]
        return {f"{prefix}.{name}" for name in names if is_same_class}

    def _FormerDefaults(self) -> set[str]:
        """Returns the keys by which an older lingo chose the best checkpoint by default."""
        if self._record.derived is not None:
            return set()
        stop = self._canonical_key("train.early_stop")
        jobname, metric, minimize = (
            f"{stop}.metric_history.{name}" for name in ("jobname", "metric", "minimize")
        )
        is_direction_known = early_stop.IsLowerBetter(self._texts.get(metric, "")) is not None
        found = {jobname, metric, self._canonical_key("train.eval_interval_steps")}
        return found | {minimize} if is_direction_known else found


def KeepLingvosLayers(params: Params, lines: list[Setting]) -> None:
    """Makes the layers of a run that Lingvo wrote compute as they did. `lines` are its params."""
    stated = {line.key for line in lines}
    for key, older in list(_InOlderRuns(params, "")):
        owner = params.Get(key.rpartition(".")[0])
        if key not in stated and type(owner).__module__.startswith("lingo.core.layers."):
            params.Set(**{key: older})


def _InOlderRuns(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields the key and older value of every param in a tree that `_IN_OLDER_RUNS` lists."""
    if isinstance(value, Params):
        declared: dict[str, Any] = {}
        for cls in reversed(type(value).__mro__):
            declared |= vars(cls).get("_IN_OLDER_RUNS", {})
        for name, item in value._values.items():
            if name in declared:
                yield keys.Join(key, name), declared[name]
            yield from _InOlderRuns(item, keys.Join(key, name))
    elif HoldsParams(value):
        for part, item in keys.Items(value):
            yield from _InOlderRuns(item, keys.Join(key, part))
