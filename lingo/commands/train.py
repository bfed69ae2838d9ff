"""`--mode=sync` and `async`: does the jobs that `--job` names, and prints the result."""

from __future__ import annotations

import argparse

from lingo.commands import console, flags
from lingo.core.json_text import ToJson
from lingo.core.runtime.signals import Interrupted
from lingo.runs import jobs


def Run(args: argparse.Namespace) -> None:
    try:
        result = jobs.Run(flags.ToConfig(args))
    except Interrupted as stop:
        if stop.result:
            console.Print(ToJson(stop.result))
        raise
    if result:
        console.Print(ToJson(result))
