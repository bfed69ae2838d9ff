"""`--mode=profile`: tables of a training step by layer and by op, and a trace for TensorBoard."""

from __future__ import annotations

import argparse
import logging
import shlex
from typing import Any

from lingo.commands import benchmark, console, flags
from lingo.core.json_text import ToJson
from lingo.errors import UserError
from lingo.runs import jobs

_log = logging.getLogger(__name__)
_PRINTED_OPS = 15


def Run(args: argparse.Namespace) -> None:
    run_folder = flags.ToConfig(args).folder
    run_folder.CheckIsSafeToWrite(args.data_dir)
    chosen = jobs.Inspect(flags.ToConfig(args))
    from lingo.core.runtime import engines, files, profile, profile_trace
    from lingo.core.runtime.benchmark_run import TimedRun

    count = benchmark.StepCount(args, chosen, profile.TRACED_STEPS)
    folder = run_folder.path / "profile"

    def Build(params: Any) -> Any:
        model = benchmark.Build(chosen, params)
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
