"""Checks that a cluster's workers have the same params and data, and logs their devices."""

from __future__ import annotations

import json
import logging

import tensorflow as tf

from lingo.core.devices import local
from lingo.core.model.models import BaseModel
from lingo.core.params import settings
from lingo.core.runtime import engines
from lingo.errors import UserError
from lingo.runs.experiment import Experiment

_log = logging.getLogger(__name__)
_PATHS = ("data_dir", "file_pattern")  # Machines may keep the same data in different places.


def CheckSameParams(chosen: Experiment) -> None:
    """Refuses params that differ from the chief's, with which workers would hang or disagree."""
    joined = chosen.setup.joined
    if not (joined and joined.has_peers):
        return
    lines = [x for x in settings.Split(chosen.params.ToText()) if not x.key.endswith(_PATHS)]
    flags = [f"seed : {chosen.setup.seed}", f"gpus : {joined.cluster.job_spec.gpus_per_replica}"]
    local_text = "\n".join([*flags, *map(str, lines)])
    chiefs = joined.BroadcastFromChief(local_text.encode()).decode()
    if changes := settings.Compare(settings.Split(chiefs), settings.Split(local_text)):
        raise UserError(
            f"This worker's settings are not worker 0's:\n{settings.Describe(changes, 4)}\n"
            "Start every worker with the same flags, but for --task."
        )


def CheckSameData(model: BaseModel) -> dict[str, str]:
    """Returns each task's data fingerprint, and refuses data that differs from the chief's."""
    fingerprints = {
        key: model.GetTask(key).input_generator.Fingerprint() for key in model.task_names
    }
    for key, chiefs in json.loads(
        engines.Of(model).BroadcastFromChief(json.dumps(fingerprints).encode())
    ).items():
        fingerprint = fingerprints[key]
        if fingerprint != chiefs:
            raise UserError(
                f"This worker's data ({fingerprint}) is not worker 0's ({chiefs}). Every worker "
                "needs the whole of the same training set."
            )
    return fingerprints


def AnnounceDevices(model: BaseModel) -> None:
    """Says which devices there are, which are used, and how many examples make a step."""
    engine = engines.Of(model)
    used, count = engine.Describe(model), engine.num_replicas
    batches = dict.fromkeys(
        task.input_generator.GlobalBatchSize() * task.params.train.accumulation_steps
        for task in model.tasks
    )
    batch = " or ".join(f"{size:,}" if size else "as the input makes it" for size in batches)
    gpus = max(local.CountGpus(), len(tf.config.list_physical_devices("GPU")))  # Hidden ones too.
    _log.info(
        "Devices: found %d CPU and %d GPU; using %s, for %d replica%s. Global batch: %s.",
        *(local.CountCpus(), gpus, used, count, "s" if count > 1 else "", batch),
    )
