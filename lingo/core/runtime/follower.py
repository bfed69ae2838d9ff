"""Scores a run's checkpoints from another process, as they appear."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lingo.core.model.models import BaseModel
from lingo.core.runtime import checkpoint_folder, checkpointer
from lingo.core.runtime.checkpoint_folder import CheckpointFolder
from lingo.core.runtime.evaluation import HeldOutJob
from lingo.core.runtime.run_folder import RunFolder
from lingo.errors import UserError

_log = logging.getLogger(__name__)
POLL_SECONDS = 0.3


def Follow(
    model: BaseModel, run: RunFolder, jobs: Sequence[HeldOutJob]
) -> dict[str, dict[str, float]]:
    """Scores the newest checkpoint while a trainer runs, and returns the scores of its last."""
    chosen = (task.params.eval.load_checkpoint_from for task in model.tasks)
    if location := next(filter(None, chosen), None):
        _Load(model, *checkpoint_folder.ReadFrom(location))
        return {job.name: job.Run(whole=True) for job in jobs}
    folder, scored = CheckpointFolder(run.train), None
    while run.has_live_trainer:
        steps = folder.Steps()
        if steps and steps[-1] != scored and (newest := folder.ReadNewest(set_aside=False)):
            _Load(model, *newest)
            scored = max(steps[-1], int(model.global_step.numpy()))
            for job in jobs:
                if job.HasStarted(scored):
                    job.Run(whole=False)
        else:
            time.sleep(POLL_SECONDS)
    if not (newest := folder.ReadNewest(set_aside=False)):
        raise UserError(f"{run} has no checkpoint, and no trainer is running there. Train first.")
    _Load(model, *newest)
    return {job.name: job.Run(whole=True) for job in jobs}


def _Load(model: BaseModel, prefix: Path, tensors: dict[str, np.ndarray]) -> None:
    _log.debug("Loading %s.", prefix)
    variables = model.NetworkVariables() | {"global_step": model.global_step}
    checkpointer.CheckSameMeaning(model, prefix, tensors)
    checkpointer.Assign(variables, prefix, tensors)
