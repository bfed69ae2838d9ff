"""What a long run depends on: a save's pause, memory over 20,000 steps, and the time to resume.

Run it on a quiet machine. It prints one line of JSON.
"""

from __future__ import annotations

import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lingo.runs import config, startup

startup.StartTensorFlow(config.RunConfig())  # As the command line does, with its allocator.

# ruff: noqa: E402
import numpy as np
import tensorflow as tf

from lingo.core import base_input_generator, base_model, hooks, layers
from lingo.core.py_utils import NestedMap
from lingo.core.runtime import bundles
from lingo.core.runtime.loop import Trainer

_BATCH = 4
_WIDTH_OF_200_MB = 7168


class Noise(base_input_generator.BaseArrayInput):
    class Params(base_input_generator.BaseArrayInput.Params):
        width: int = 0

    def Arrays(self) -> dict[str, np.ndarray]:
        return {"x": np.random.default_rng(0).normal(size=(1000, self.params.width))}


class Copy(base_model.BaseTask):
    """One square matrix, which learns to copy its input."""

    def __init__(self, params: base_model.BaseTask.Params) -> None:
        super().__init__(params)
        width = params.Get("input.width")
        self.CreateChild("fc", layers.FCLayer.Params(input_dim=width, output_dim=width))

    def FPropTower(self, theta: NestedMap, input_batch: NestedMap) -> tuple[Any, Any]:
        error = self.fc.FProp(theta.fc, input_batch.x) - input_batch.x
        return {"loss": (tf.reduce_mean(error**2), _BATCH)}, {}


class Watch(hooks.Hook):
    """Notes the time and the peak memory at the start of each step."""

    def SessionStarted(self, session: hooks.Session) -> None:
        _times.clear()
        _megabytes.clear()

    def IterationStarted(self, session: hooks.Session) -> None:
        _times.append(time.perf_counter())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        _megabytes.append(peak / (2**20 if sys.platform == "darwin" else 2**10))


_times: list[float] = []
_megabytes: list[float] = []


def Train(folder: Path, width: int, **train: Any) -> None:
    task = Copy.Params(name="copy", random_seed=0)
    task.train.Set(learning_rate=1e-3, hooks=[Watch.Params()], save_max_to_keep=1, **train)
    p = base_model.SingleTaskModel.Params().Set(task=task)
    p.input = Noise.Params(batch_size=_BATCH, width=width)
    Trainer(p.Instantiate(), folder, show_progress=False).Run()


def Memory(folder: Path) -> dict[str, float]:
    Train(folder, 16, max_steps=20_000, save_interval_steps=500)
    return {"mib_at_step_2000": _megabytes[1999], "mib_at_step_20000": _megabytes[-1]}


def SecondsToResume(folder: Path, step: int) -> float:
    """From building the model to the end of its first step, in a run made to look `step` long."""
    Train(folder, 16, max_steps=1)
    tensors = bundles.Read(folder / "train/ckpt-00000001")
    tensors |= {"global_step": np.array(step), "lingo/input/position": np.array(step * _BATCH)}
    bundles.Write(folder / f"train/ckpt-{step:08d}", tensors)
    lines = (f'{{"step": {n}, "loss": 1.0}}\n' for n in range(1, step + 1))
    (folder / "train/metrics.jsonl").write_text("".join(lines))
    start = time.perf_counter()
    Train(folder, 16, max_steps=step + 2)
    return _times[1] - start


def Saving(folder: Path) -> dict[str, float]:
    """The longest step around a save, which has the weights and Adam's two copies of them."""
    interval = 40
    Train(folder, _WIDTH_OF_200_MB, max_steps=2 * interval - 1, save_interval_steps=interval)
    seconds = np.diff(_times)
    usual = statistics.median(seconds)
    return {"usual_step_s": usual, "longest_pause_s": seconds[interval - 1 :].max() - usual}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        figures = Memory(root / "memory")  # First, because a peak never falls.
        for step in (100, 1_000_000):
            figures[f"resume_at_{step}_s"] = SecondsToResume(root / str(step), step)
        figures |= Saving(root / "saving")
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
