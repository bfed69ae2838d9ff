"""The evalers and decoders of a command, and the result that it prints."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from lingo.commands import console
from lingo.commands.experiment import Experiment
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.json_text import ToJson
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.runtime import analysis, engines
from lingo.core.runtime.evaluation import Decoder, Evaler, HeldOutJob
from lingo.core.runtime.run_folder import RunFolder
from lingo.errors import UserError

_KINDS: dict[str, type[HeldOutJob]] = {"evaler": Evaler, "decoder": Decoder}


def Make(
    chosen: Experiment,
    model: BaseModel,
    run: RunFolder,
    wanted: Sequence[tuple[str, str]] | None,
    apart: Collection[str] = (),
) -> list[HeldOutJob]:
    """The jobs for `(kind, data set)` pairs. None asks for all that the model can do.

    The results of the sets in `apart` go to a folder of their own, and leave the run's as they are.
    """
    if wanted is None:
        sets = chosen.HeldOutSets().items()
        jobs = [kind(model, *pair, run.path) for pair in sets for kind in _KINDS.values()]
        return [job for job in jobs if job.inputs]
    jobs = []
    for kind, name in wanted:
        folder = run.overridden if name in apart else run.path
        jobs.append(_KINDS[kind](model, *chosen.Dataset(name), folder))
    if idle := [job for job in jobs if not job.inputs]:
        raise UserError(
            f"--job={idle[0].name}: the task does not implement Decode. Use "
            f"--job=evaler_{idle[0].dataset.lower()}."
        )
    return jobs


def PrepareData(
    args: argparse.Namespace, inputs: Iterable[tuple[BaseTask, BaseInputGenerator]]
) -> None:
    """Fetches the data if asked to, and checks it, so that a bad file fails at the start."""
    for task, generator in inputs:
        if args.download and generator.DOWNLOAD_FOLDER:
            generator.Download()
        task.CheckData(generator)


def PrintResult(
    chosen: Experiment, model: BaseModel, start_step: int, figures: Mapping[str, Any]
) -> None:
    """Prints the line of JSON that ends a run's standard output."""
    result = {
        "model": chosen.name or None,
        "start_step": start_step,
        "step": int(model.global_step.numpy()),
        "replicas": engines.Of(model).num_replicas,
        "weights": analysis.CountWeights(model),
    }
    console.Print(ToJson(result | dict(figures)))
