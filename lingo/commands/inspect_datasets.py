"""`--mode=inspect_evaler` and `inspect_decoder`: the sets that such a job can take."""

from __future__ import annotations

import argparse

from lingo.commands import console, flags
from lingo.runs import jobs


def Run(args: argparse.Namespace) -> None:
    chosen = jobs.Inspect(flags.ToConfig(args))
    sets = sorted(["Train", *chosen.HeldOutSets()])
    if args.mode == "inspect_decoder" and not any(task.can_decode for task in chosen.Build().tasks):
        sets = []
    console.Print(";".join(sets).lower())
