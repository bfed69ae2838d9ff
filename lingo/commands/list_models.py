"""`--mode=list`: the registered models."""

from __future__ import annotations

import argparse

from lingo import model_registry
from lingo.commands import console, flags
from lingo.runs import startup, user_code


def Run(args: argparse.Namespace) -> None:
    if args.model_imports:
        startup.StartTensorFlow(flags.ToConfig(args))
        user_code.Import(user_code.Locate(args.model_imports))
    models = model_registry.ListModels()
    width = max(map(len, models))
    for name, summary in models.items():
        console.Print(f"{name:{width}}  {summary}".rstrip())
