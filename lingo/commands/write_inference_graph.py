"""`--mode=write_inference_graph`: the inference graph, a SavedModel, and perhaps another format."""

from __future__ import annotations

import argparse

from lingo.commands import console, flags
from lingo.core.json_text import ToJson
from lingo.runs import run


def Run(args: argparse.Namespace) -> None:
    report = run.Run(flags.ToConfig(args)).Export(
        args.export_format or "saved_model", int8=args.int8, model_task_name=args.model_task_name
    )
    console.Print(ToJson(report))
