"""What `--init_from` and `--reset_trainer` mean in a folder that has a run already."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lingo.core.params import values
from lingo.core.runtime.run_folder import RunFolder
from lingo.errors import UserError

_RESET = "reset_trainer"
_SOURCES = ("init_from_checkpoint_override", "init_from_checkpoint_rules")
PARAMS = (*_SOURCES, _RESET)
"""The params of `train` that say how a run starts, and have no effect once it has."""


def RestartSource(run: RunFolder, params: Any) -> Path | None:
    """Returns the folder of the run's own weights, if it is to restart from them, or None.

    Repeating the command, as after a crash, resumes the restarted run. Any other way of starting
    would have no effect on a run under way, and is refused.
    """
    train = params.train
    has_source = any(train.Get(name) for name in _SOURCES)
    if not run.has_checkpoints:
        # A reset moves the run away before it saves step 0, and may have been cut short there.
        return run.latest_archive if train.reset_trainer and not has_source else None
    before = {x.key: x.text for x in run.ReadParams()} if run.ReadRecord() else {}
    new = [
        name
        for name in PARAMS
        if train.Get(name)
        and before.get(params._CanonicalKey(f"train.{name}")) != values.Format(train.Get(name))
    ]
    if new and not has_source:
        return run.path
    if new:
        raise UserError(
            f"train.{new[0]} has no effect: it says how a run starts, and {run} has started.\n"
            "Choose a new --logdir (--init_from may name this one), or resume with --logdir alone."
        )
    return None
