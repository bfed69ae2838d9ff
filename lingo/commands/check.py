"""`--mode=check`: whether a model is sound, from a few batches. It writes nothing."""

from __future__ import annotations

import argparse
import logging

from lingo.commands import console, flags
from lingo.core.json_text import ToJson
from lingo.errors import RunError
from lingo.runs import jobs, messages

_log = logging.getLogger(__name__)


def Run(args: argparse.Namespace) -> None:
    if not args.worker_gpus and args.run_locally != "gpu":
        args.cpu_devices = max(args.cpu_devices or 0, 2)
    chosen = jobs.Inspect(flags.ToConfig(args))
    messages.SayEachOnce()  # The checks build the model many times.
    from lingo.core.testing import soundness

    patient = soundness.Patient(chosen.params, chosen.Build, chosen.HeldOutSets)
    statuses = {}
    for verdict in soundness.Run(patient):
        _log.info("%s", verdict)
        statuses[verdict.check] = verdict.status.lower()
    console.Print(ToJson({"model": chosen.name, "checks": statuses}))
    if failed := [name for name, status in statuses.items() if status == "fail"]:
        raise RunError(f"{len(failed)} of {len(statuses)} checks failed: {', '.join(failed)}.")
