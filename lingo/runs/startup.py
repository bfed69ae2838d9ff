"""Readies the process for a run: TensorFlow, the other processes, the seed and the user's code.

Several of TensorFlow's settings are fixed as it is imported. So `Start` comes before the import of
the modules that need it: `experiment`, `training`, `scoring` and `serving`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
import logging
import os
import platform
import random
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from lingo import model_registry
from lingo.core.runtime.run_folder import Record, RunFolder
from lingo.errors import UserError
from lingo.runs import messages, placement, user_code
from lingo.runs.config import RunConfig

if TYPE_CHECKING:
    from lingo.core.runtime.engines import Engine, tpu

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_VECTOR_WIDTH = "--xla_cpu_prefer_vector_width"
_KERAS_IMPORT = "keras.src.optimizers"

is_command = False
"""Whether this process is the `lingo` command, and not a program that calls lingo."""


@dataclasses.dataclass(frozen=True)
class Setup:
    """Which model a process is to run, and where."""

    config: RunConfig
    folder: RunFolder | None
    """The run's folder, if any. Its record supplies what the config leaves out."""
    record: Record | None
    name: str
    """The model's name, or "" if only its params describe it."""
    imports: list[str]
    seed: int
    placement: placement.Placement
    """The devices and processes to run on. They are not recorded, so a run may resume anywhere."""
    joined: Engine | None = None
    """The engine, if this process trains with others."""
    tpu: tpu.Slice | None = None


def Start(config: RunConfig, folder: RunFolder | None) -> Setup:
    """Checks the config against the run's record, and sets the process up for the run.

    It starts TensorFlow, joins any cluster, seeds the generators and imports the user's code.
    """
    record = folder.ReadRecord() if folder else None
    name, seed = _NameAndSeed(config, folder, record)
    imports = user_code.Locate(config.model_imports) or (record.imports if record else [])
    if isinstance(config.model, str) and not imports and "tensorflow" not in sys.modules:
        model_registry.CheckIsKnown(name)  # It fails now, before TensorFlow's slow import.
    where = placement.Read(config)
    StartTensorFlow(config, name, imports)
    import tensorflow as tf

    from lingo.core.devices.cluster import Cluster
    from lingo.core.runtime import engines
    from lingo.core.runtime.engines import tpu

    joined, tpu_slice = None, None
    if where.jobs:
        joined = engines.Join(where.MakeCluster(Cluster.Params()), where.jobs, where.timeout)
    if where.tpu and where.trains:
        tpu_slice = tpu.Slice(where.tpu, where.timeout)
    tf.random.set_seed(seed)
    random.seed(seed)  # lingo draws from neither of these, but a user's model file may.
    np.random.seed(seed)
    user_code.Import(imports)
    imports = imports or user_code.ImportsFor(config.model)
    return Setup(config, folder, record, name, imports, seed, where, joined, tpu_slice)


def StartTensorFlow(config: RunConfig, name: str = "", imports: list[str] | None = None) -> None:
    """Imports TensorFlow and opens the devices, set up as the config and the named model ask."""
    where, verbose = placement.Read(config), config.logtostderr
    is_first_import = "tensorflow" not in sys.modules
    if is_first_import:  # TensorFlow reads these variables only once.
        may_choose_onednn = _ONEDNN not in os.environ and platform.machine() == "x86_64"
        if may_choose_onednn and config.mode == "write_inference_graph":
            os.environ[_ONEDNN] = "0"  # An export is checked on one example, where it can be slow.
        elif may_choose_onednn and user_code.WantsOneDnn(name, imports or []):
            os.environ[_ONEDNN] = "1"
        # malloc hands each large tensor back to the system, which zeroes it anew at every step.
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(1 << 22))  # The default: 64 GB.
        # Importing and tracing make millions of objects that last, which the collector would
        # otherwise walk again and again.
        gc.set_threshold(100_000)
    # XLA would use half of each AVX-512 register. It reads this when it first compiles.
    if _VECTOR_WIDTH not in (xla_flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{xla_flags} {_VECTOR_WIDTH}=512".strip()
    # Otherwise a process takes nearly all of a GPU's memory at its first op.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with contextlib.nullcontext() if verbose else messages.SilencedStderr():
        if is_first_import:
            _ImportTensorFlow()
        import tensorflow as tf

        from lingo.core.devices import local

        local.KeepOnlyGpus((where.split_size or 1) if where.gpus is None else where.gpus)
    if not verbose:
        tf.get_logger().setLevel(logging.ERROR)
    if config.run_locally == "gpu" and not local.CountGpus():
        raise UserError(f"--run_locally=gpu, but TensorFlow finds no GPU.\n{local.GPU_CURE}")
    if where.gpus is None and not (where.tpu or config.mode.startswith(("list", "inspect"))):
        local.CheckDriverHasGpu()
    # A run with remote input or asynchronous steps cannot be repeated with any kernels.
    is_exact = not (config.nondeterministic or where.inputs or where.mode == "async")
    local.SetDeterministic(is_exact and where.gpus != 0 and local.CountGpus() > 0)
    local.MakeCpus(where.cpus or 1)  # Now, because the user's code may run an op.
    if not where.jobs:
        local.RequireGpus(where.gpus or 0)


def _ImportTensorFlow() -> None:
    """Imports TensorFlow without Keras, which loads when it is first used.

    TensorFlow tries to import Keras, and Keras brings in SciPy and Matplotlib if it finds them.
    """
    modules: dict[str, Any] = sys.modules
    modules.setdefault(_KERAS_IMPORT, None)  # None makes an import fail.
    try:
        importlib.import_module("tensorflow")
    finally:
        if modules[_KERAS_IMPORT] is None:
            del modules[_KERAS_IMPORT]
    if is_command:
        # Python would take a second to collect these objects as it exits. The user's code has not
        # run yet, so its objects are still collected, and its files closed.
        gc.freeze()


def _NameAndSeed(
    config: RunConfig, folder: RunFolder | None, record: Record | None
) -> tuple[str, int]:
    """Returns the model's name and the seed. Refuses flags that contradict the run's record."""
    name = None if config.model is None else user_code.NameOf(config.model)
    if record is None:
        if name is None and not (folder and folder.params_file.is_file()):
            raise UserError(f"{folder} is not a run's folder. Add --model to start a run there.")
        return name or "", config.seed or 0
    for flag, given, recorded in (
        ("model", name, record.model),
        ("seed", config.seed, record.seed),
    ):
        if given is not None and given != recorded:
            then, now = ("a task's params" if x == "" else x for x in (recorded, given))
            raise UserError(
                f"{folder} holds a run of --{flag}={then}, not {now}. Choose another --logdir, "
                f"or leave out --{flag} to use that run."
            )
    return record.model, record.seed
