"""`--mode=predict`: a line of JSON for each input."""

from __future__ import annotations

import argparse
from pathlib import Path

from lingo.commands import console, experiment, served_run
from lingo.core.json_text import ToJson
from lingo.errors import DataError, UserError


def Run(args: argparse.Namespace) -> None:
    if not args.inputs and not args.prompt:
        raise UserError("--mode=predict needs --inputs=FILE_OR_FOLDER, or --prompt=TEXT.")
    if "" in (args.inputs or []):
        raise UserError("--inputs is empty. Name a file or a folder.")
    encoding = _EncodingOfInputs(args)
    args.encoding = None  # Or it would also override the encoding of the run's own data.
    run = experiment.FolderFor(args)
    _, live = served_run.Build(args, run, to_predict=True)
    from lingo.core.serving.prediction import Prediction

    if not args.model_task_name and live.model.task_names != [""]:
        names = " or ".join(live.model.task_names)
        raise UserError(f"This model has several tasks. Add --model_task_name, with {names}.")
    task = live.model.GetTask(args.model_task_name)
    if (handler := task.CreatePredictHandler()) is None:
        raise UserError(
            f"{type(task).__name__} has no CreatePredictHandler(), so it reads no inputs. "
            "Export it with --mode=write_inference_graph, and run it with a Predictor."
        )
    handler.encoding = encoding
    served_run.Load(live, run)
    inputs = [Path(text).expanduser() for text in args.inputs or []]
    prediction = Prediction(handler, inputs, args.prompt or [], args.output_dir)
    done = 0
    for line in prediction.Lines(lambda subgraph, /, **feeds: live.Run(subgraph, feeds)):
        console.Print(ToJson(line))
        done += 1
    if prediction.failures:
        raise DataError(f"{prediction.failures:,} input(s), named above, failed; {done:,} did not.")


def _EncodingOfInputs(args: argparse.Namespace) -> str | None:
    """What `--encoding` says of `--inputs`. That of the training data says nothing about them."""
    if "encoding" in args.config.flags and "inputs" not in args.config.flags:
        return None  # The config file states it for its own data, and these inputs are typed.
    if args.encoding and not args.inputs:
        raise UserError("With --mode=predict, --encoding is that of --inputs, and there are none.")
    encoding: str | None = args.encoding
    return encoding
