"""One module for each `--mode`: the only place that joins the registry and the runtime."""

from __future__ import annotations

import argparse
import importlib

from lingo.commands import console

MODES = {
    "sync": "train",
    "list": "list_models",
    "inspect_params": "inspect_params",
    "inspect_model": "inspect_model",
    "inspect_evaler": "inspect_datasets",
    "inspect_decoder": "inspect_datasets",
}
"""Each mode's module, whose `Run(args)` is imported only when it is wanted."""


def Run(args: argparse.Namespace) -> int:
    """Runs the mode that the flags ask for, and returns the exit status."""
    command = importlib.import_module(f"{__name__}.{MODES[args.mode]}")
    return console.Guard(lambda: command.Run(args))
