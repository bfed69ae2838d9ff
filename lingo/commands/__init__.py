"""A function for each `--mode`: it reads its flags, calls the library and prints."""

from __future__ import annotations

import argparse

from lingo.commands import console, inspection, running, timing
from lingo.commands.sweep import command as sweep
from lingo.errors import UserError
from lingo.runs import placement

MODES = {
    "sync": running.Train,
    "async": running.Train,
    "list": inspection.ListModels,
    "inspect_params": inspection.InspectParams,
    "inspect_model": inspection.InspectModel,
    "inspect_evaler": inspection.InspectDatasets,
    "inspect_decoder": inspection.InspectDatasets,
    "check": inspection.Check,
    "predict": running.Predict,
    "write_inference_graph": running.Export,
    "profile": timing.Profile,
    "benchmark": timing.Benchmark,
    "sweep": sweep.Run,
}

_STARTING_MODES = [
    *("sync", "async", "inspect_params", "inspect_model", "profile", "benchmark", "sweep"),
]
_PROCESS_FLAGS = [
    *("job", "cluster_spec", "task", "worker_replicas", "ps_replicas", "peer_timeout"),
    "tf_data_service_address",
]
_MODES_OF_FLAG = {
    **dict.fromkeys(_PROCESS_FLAGS, placement.TRAINING_MODES),
    "checkpoint": [*placement.TRAINING_MODES, "predict", "write_inference_graph", "sweep"],
    "init_from": _STARTING_MODES,
    "reset_trainer": _STARTING_MODES,
    **{flag: ["sweep"] for flag in ("sweep", "trials", "minimize", "maximize")},
    **{flag: ["inspect_params"] for flag in ("diff", "origins")},
    "tune": ["benchmark"],
    "inputs": ["predict"],
    "prompt": ["predict"],
    "output_dir": ["predict"],
    "model_task_name": ["predict", "write_inference_graph"],
    "export_format": ["write_inference_graph"],
    "int8": ["write_inference_graph"],
}


def Run(args: argparse.Namespace) -> int:
    """Runs the mode that the flags ask for, and returns the exit status."""
    return console.Guard(lambda: _Dispatch(args))


def _Dispatch(args: argparse.Namespace) -> None:
    """Calls the function for `--mode`, after refusing flags that belong to other modes."""
    for flag, modes in _MODES_OF_FLAG.items():
        if getattr(args, flag) and args.mode not in modes:
            if flag in args.config.flags and "mode" not in args.config.flags:
                setattr(args, flag, None)  # One config file may be used with every mode.
                continue
            raise UserError(
                f"{args.config.Name(flag)} has no effect with --mode={args.mode}. It is for "
                f"--mode={' or '.join(modes)}."
            )
    MODES[args.mode](args)
