"""`--mode=inspect_model`: each layer's output shape, weights and FLOPs, and the variables."""

from __future__ import annotations

import argparse
import logging

from lingo.commands import console, flags
from lingo.errors import DataError
from lingo.runs import jobs

_log = logging.getLogger(__name__)


def Run(args: argparse.Namespace) -> None:
    chosen = jobs.Inspect(flags.ToConfig(args))
    import tensorflow as tf

    from lingo.core.runtime.analysis import Analysis

    analysis = Analysis()
    with tf.Graph().as_default():  # Which allocates nothing, however large the model.
        model = chosen.Build()
        try:
            with analysis.Watching():
                model.ConstructFPropGraph()
        except DataError as error:
            _log.warning("%s\nShapes and FLOPs need the data, so they are left out.", error)
    console.Print(analysis.Report(model))
