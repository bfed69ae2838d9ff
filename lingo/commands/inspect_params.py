"""`--mode=inspect_params`: the params that would be trained, who set them, or how two differ."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lingo import model_registry
from lingo.commands import console, flags
from lingo.core import tables
from lingo.core.params import origins, settings
from lingo.core.runtime.run_folder import RunFolder
from lingo.errors import UserError
from lingo.runs import jobs, run
from lingo.runs.config import RunConfig

_PACKAGE_PARENT = f"{Path(__file__).parents[2]}/"


def Run(args: argparse.Namespace) -> None:
    config = flags.ToConfig(args)
    params = jobs.Inspect(config).params
    if args.diff is None:
        console.Print("\n".join(_Line(params, x, args) for x in settings.Split(params.ToText())))
        return
    other = _Other(config, args.diff)
    sides = {"-": params, "+": jobs.Inspect(other).params}
    found = {mark: {x.key: x for x in settings.Split(p.ToText())} for mark, p in sides.items()}
    lines = [f"--- {args.model or args.logdir}", f"+++ {args.diff}"]
    for key in sorted(found["-"] | found["+"]):
        if len({str(side.get(key)) for side in found.values()}) > 1:
            present = (mark for mark in sides if key in found[mark])
            lines += (f"{mark} {_Line(sides[mark], found[mark][key], args)}" for mark in present)
    if all(side.model is None and side.folder.has_checkpoints for side in (config, other)):
        lines += ["", *_FigureTable(run.Run(config).result, run.Run(other).result)]
    console.Print("\n".join(lines))


def _FigureTable(*results: dict[str, Any]) -> Iterator[str]:
    """The two runs' figures side by side, each of the checkpoint that it serves."""
    columns = [run.Figures(result) for result in results]
    rows = [
        [name, *(f"{column[name]:.6g}" if name in column else "" for column in columns)]
        for name in dict.fromkeys(name for column in columns for name in column)
    ]
    return tables.Table(["figure", "-", "+"], rows, left=1)


def _Line(params: Any, setting: settings.Setting, args: argparse.Namespace) -> str:
    if not args.origins:
        return str(setting)
    origin = origins.Of(params, setting.key)
    if origin.startswith(f"{_PACKAGE_PARENT}lingo/"):
        origin = origin.removeprefix(_PACKAGE_PARENT)
    return f"{setting}  # {origin}"


def _Other(config: RunConfig, name: str) -> RunConfig:
    """The run or model that `--diff` names. Of the flags, a model gets only its data and code."""
    folder = RunFolder(Path(name).expanduser().absolute())
    if folder.params_file.is_file():
        return RunConfig(mode=config.mode, logdir=folder.path)
    if folder.path.exists() or "/" in name:
        raise UserError(f"--diff={name} is not a run's folder: it has no control/params.txt.")
    model_registry.GetClass(name)
    kept = {x: getattr(config, x) for x in ("mode", "data_dir", "encoding", "model_imports")}
    return RunConfig(name, **kept)
