"""`--mode=predict`: a line of JSON for each input."""

from __future__ import annotations

import argparse

from lingo.commands import console, flags
from lingo.core.json_text import ToJson
from lingo.runs import run


def Run(args: argparse.Namespace) -> None:
    # A config file states its encoding for its own data, and says nothing of inputs that are typed.
    is_of_data = "encoding" in args.config.flags and "inputs" not in args.config.flags
    lines = run.Run(flags.ToConfig(args).Replace(encoding=None)).Stream(
        args.inputs or [],
        args.prompt or [],
        [],
        args.output_dir,
        None if is_of_data else args.encoding,
        args.model_task_name,
    )
    for line in lines:
        console.Print(ToJson(line))
