"""`--mode=inspect_params`: the params that would be trained, as in `params.txt`."""

from __future__ import annotations

import argparse

from lingo.commands import experiment


def Run(args: argparse.Namespace) -> None:
    print(experiment.ForInspection(args).params.ToText(), end="", flush=True)
