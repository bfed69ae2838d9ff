"""`--mode=inspect_params`: the params that would be trained, as in `params.txt`."""

from __future__ import annotations

import argparse

from lingo.commands import console, experiment


def Run(args: argparse.Namespace) -> None:
    console.Print(experiment.ForInspection(args).params.ToText())
