"""Keeps a run that an earlier lingo began on the params that it was trained with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lingo.commands import overrides
from lingo.core.params import Params, assets, keys, settings, text, values
from lingo.core.params.params import HoldsParams
from lingo.core.params.settings import Setting
from lingo.core.runtime.run_folder import Record, RunFolder

_ORIGIN = "the run's record"


def KeepBehaviour(
    params: Params, run: RunFolder, record: Record, given: list[Setting]
) -> list[Setting]:
    """Sets each param that the run is older than to what lingo did before it had that param.

    Returns those settings, which reach the held-out sets and the record as overrides do. The
    overrides that are `given` win.
    """
    if not run.params_file.is_file():
        return []
    known = {line.key for line in settings.ReadFile(run.params_file)}
    kept: list[Setting] = []
    for key, older in list(_InOlderRuns(params, "")):
        setting = Setting(key, values.Format(older), _ORIGIN)
        is_known = key in known or any(other.startswith((f"{key}.", f"{key}[")) for other in known)
        was_kept_before = (key, setting.text) in record.overrides
        is_given = any(params._Home(own.key) == key for own in given)
        is_gone = any(overrides.Replaces(own, setting, params) for own in kept)
        if (was_kept_before or not is_known) and not is_given and not is_gone:
            text.Override(params, setting)
            kept.append(setting)
    return kept


def RestoreProposals(run: RunFolder, record: Record) -> dict[str, str]:
    """Loads what the run derived from its data, since today's lingo would derive that otherwise."""
    for path in run.assets.glob("*"):
        assets.Put(path.name, path.read_bytes())
    return {key: value for key, value in record.overrides if not key.startswith("task.train.")}


def _InOlderRuns(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """What each Params in a tree, or a class that it derives from, declares in `_IN_OLDER_RUNS`."""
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
