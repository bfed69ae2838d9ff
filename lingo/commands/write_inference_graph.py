"""`--mode=write_inference_graph`: the inference graph, a SavedModel, and perhaps a LiteRT file."""

from __future__ import annotations

import argparse
import contextlib
import logging
from typing import Literal

from lingo.commands import console, experiment, served_run
from lingo.core.json_text import ToJson
from lingo.errors import UserError

_log = logging.getLogger(__name__)


def Run(args: argparse.Namespace) -> None:
    if args.int8 and args.export_format != "litert":
        raise UserError("--int8 is for LiteRT files. Add --export_format=litert.")
    run = experiment.FolderFor(args)
    run.CheckIsSafeToWrite(args.data_dir)
    chosen, live = served_run.Build(args, run)
    from lingo.core.serving import export

    step = served_run.Load(live, run)
    dtype: Literal["float32", "int8"] = "int8" if args.int8 else "float32"
    # LiteRT's converter and interpreter heed no log level.
    with contextlib.nullcontext() if args.logtostderr else console.SilencedStderr():
        report = export.Export(live, run.path, dtype if args.export_format == "litert" else None)
    for name, cause in report["unchecked"].items():
        _log.warning(
            "The subgraph %s was exported but not checked, as it does not run on made-up feeds: %s"
            "\nThe task's InferenceExample can give real ones.",
            name,
            cause,
        )
    for other in export.LITERT.values():
        path = run.path / other
        if path.exists() and str(path) != report.get("litert", {}).get("path"):
            _log.info("%s is from an earlier export, and was left as it is.", path)
    console.Print(ToJson({"model": chosen.name or None, "step": step, **report}))
