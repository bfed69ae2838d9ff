"""`--mode=inspect_evaler` and `inspect_decoder`: the sets that such a job can take."""

from __future__ import annotations

import argparse

from lingo.commands import console, experiment


def Run(args: argparse.Namespace) -> None:
    chosen = experiment.ForInspection(args)
    sets = sorted([experiment.TRAIN, *chosen.HeldOutSets()])
    if args.mode == "inspect_decoder" and not any(task.can_decode for task in chosen.Build().tasks):
        sets = []
    console.Print(";".join(sets).lower())
