"""Kills a run again and again, and checks that it ends bit for bit as an unbroken one does.

  python tools/fault_drill.py
  python tools/fault_drill.py --model=my.Net --model_imports=my.py --kills=10 --steps=100

Flags that it does not know go to the trainer. It prints one line of JSON, and exits with status 1
if the two runs differ.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_SAVE_EVERY = 4
_POLL_SECONDS = 0.0005


class Run:
    """One folder, and the command that trains in it."""

    def __init__(self, logdir: Path, flags: Sequence[str]) -> None:
        self.train = logdir / "train"
        self._staging = self.train / ".partial"
        self._messages = logdir.with_suffix(".log")
        self._command = [sys.executable, "-m", "lingo.trainer", *flags, f"--logdir={logdir}"]

    def Train(self, should_die: Callable[[], bool] | None = None) -> bool:
        """Trains to the end or until `should_die`, and returns whether it was killed."""
        with (
            self._messages.open("w") as log,
            subprocess.Popen(self._command, stdout=log, stderr=log) as process,
        ):
            try:
                while should_die and process.poll() is None:
                    if should_die():
                        return True
                    time.sleep(_POLL_SECONDS)
                if process.wait():
                    sys.exit(f"The trainer failed:\n{self._messages.read_text()}")
                return False
            finally:
                process.kill()

    def Metrics(self) -> bytes:
        path = self.train / "metrics.jsonl"
        return path.read_bytes() if path.exists() else b""

    def Step(self) -> int:
        return self.Metrics().count(b"\n")

    def UnfinishedSave(self) -> set[str]:
        """The files of a checkpoint that is being written, or was when the trainer died."""
        try:
            return {path.name for path in self._staging.iterdir()}
        except FileNotFoundError:
            return set()

    def Checkpoint(self, step: int) -> dict[str, bytes]:
        """Its files. Equal tensors make equal files, as they hold no time or path."""
        return {path.name: path.read_bytes() for path in self.train.glob(f"ckpt-{step:08d}.*")}


def Moment(run: Run, kind: str, step: int, rng: random.Random) -> Callable[[], bool]:
    """When to kill: while starting, or from `step` on, during a save or anywhere in a step."""
    delay = rng.uniform(0, {"start": 6.0, "save": 0.002, "step": 0.05}[kind])
    step, old_save, due = max(step, run.Step() + 1), run.UnfinishedSave(), None

    def IsReady() -> bool:
        if run.Step() < step:
            return kind == "start"
        return kind != "save" or bool(run.UnfinishedSave() - old_save)

    def HasCome() -> bool:
        nonlocal due
        if due is None and IsReady():
            due = time.monotonic() + delay
        if due is None:
            return False
        return time.monotonic() >= due or (kind == "start" and run.Step() >= step)

    return HasCome


def Drill(folder: Path, flags: Sequence[str], steps: int, kills: int, seed: int) -> dict[str, int]:
    saving = f"train.save_interval_steps:{_SAVE_EVERY}; train.save_max_to_keep:2"
    flags = [*flags, "--job=trainer", f"--max_steps={steps}", f"--model_params_override={saving}"]
    unbroken, broken = Run(folder / "unbroken", flags), Run(folder / "broken", flags)
    unbroken.Train()

    rng = random.Random(seed)
    kinds = ["save", "step", "step", "save", "step", "start"]
    killed = in_saves = 0
    for number, step in enumerate(sorted(rng.sample(range(1, steps * 4 // 5), kills))):
        kind, old_save = kinds[number % len(kinds)], broken.UnfinishedSave()
        if not broken.Train(Moment(broken, kind, step, rng)):
            break
        hit_save = bool(broken.UnfinishedSave() - old_save)
        killed, in_saves = killed + 1, in_saves + hit_save
        when = "during a save" if hit_save else "soon after starting" if kind == "start" else ""
        print(f"kill {killed}/{kills} at step {broken.Step()} {when}".strip(), file=sys.stderr)
    broken.Train()

    recorded = [json.loads(line)["step"] for line in broken.Metrics().splitlines()]
    final = unbroken.Checkpoint(steps)
    return {
        "steps": steps,
        "kills": killed,
        "kills_during_saves": in_saves,
        "same_checkpoint": bool(final) and broken.Checkpoint(steps) == final,
        "same_metrics": broken.Metrics() == unbroken.Metrics(),
        "each_step_once": recorded == list(range(1, steps + 1)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--model", default="image.mnist.LeNet5", help="(default %(default)s)")
    parser.add_argument("--kills", type=int, default=30, help="(default %(default)s)")
    parser.add_argument("--steps", type=int, default=240, help="(default %(default)s)")
    parser.add_argument("--drill_seed", type=int, default=0, help="chooses the moments")
    args, trainer_flags = parser.parse_known_args()
    if not 0 <= args.kills < args.steps * 4 // 5:
        parser.error("--kills must be under four fifths of --steps")
    checkout = str(Path(__file__).resolve().parents[1])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, os.getenv("PYTHONPATH")]))
    flags = [f"--model={args.model}", *trainer_flags]
    with tempfile.TemporaryDirectory() as folder:
        report = Drill(Path(folder), flags, args.steps, args.kills, args.drill_seed)
    print(json.dumps({"model": args.model, **report}))
    return int(not all(report[k] for k in ("same_checkpoint", "same_metrics", "each_step_once")))


if __name__ == "__main__":
    sys.exit(main())
