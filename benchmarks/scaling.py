"""Checks that a Transformer's cost grows no faster than its size, and that `remat` saves memory.

Each figure comes from `--mode=benchmark` on bench.Transformer, in a process of its own. Run it on
a quiet machine. The exit status is 1 if a limit is missed.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

GROWTH = 10
GROWTH_LIMIT = 11
REMAT_LIMIT = 0.5
_VOCAB = 512  # Small, so that the layers take most of the time and memory, and not the softmax.


class Size(NamedTuple):
    batch: int
    depth: int
    remat: bool = False


class Cost(NamedTuple):
    ms: float
    bytes: int


class Check(NamedTuple):
    name: str
    before: float
    after: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.before > 0 and self.after <= self.limit * self.before

    def __str__(self) -> str:
        ratio = f"{self.after / self.before:.2f}x" if self.before > 0 else "too small to tell"
        return (
            f"{self.name:28}{self.before:10,.1f} ->{self.after:10,.1f}  {ratio}, "
            f"at most {self.limit:g}x: {'ok' if self.holds else 'MISSED'}"
        )


def Measure(size: Size, steps: int) -> Cost:
    settings = {
        "input.batch_size": size.batch,
        "input.num_classes": _VOCAB,
        "task.vocab_size": _VOCAB,
        "task.body.num_layers": size.depth,
        "task.body.remat": size.remat,
    }
    command = [sys.executable, "-m", "lingo.trainer", "--model=bench.Transformer"]
    command += ["--mode=benchmark", f"--max_steps={steps}"]
    command += [f"--model_params_override={key}:{value}" for key, value in settings.items()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{size} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    cost = Cost(result["step_ms"], result["peak_memory_bytes"])
    print(f"{size}: {cost.ms:,.1f} ms, {cost.bytes / 2**20:,.0f} MiB", file=sys.stderr)
    return cost


def Checks(base: Size, measure: Callable[[Size], Cost]) -> list[Check]:
    wide = base._replace(batch=base.batch * GROWTH)
    deep = base._replace(depth=base.depth * GROWTH)
    remat, least = deep._replace(remat=True), Size(batch=1, depth=1)
    sizes = [least, base, wide, deep, deep._replace(batch=1), remat, remat._replace(batch=1)]
    costs = {size: measure(size) for size in dict.fromkeys(sizes)}

    def Above(size: Size, floor: Size) -> float:
        return (costs[size].bytes - costs[floor].bytes) / 2**20

    checks = []
    for name, size in (("batch", wide), ("depth", deep)):
        checks.append(Check(f"{GROWTH}x {name}, ms", costs[base].ms, costs[size].ms, GROWTH_LIMIT))
        # TensorFlow's own half a gigabyte would hide any growth, so it is taken off.
        memory = Above(base, least), Above(size, least)
        checks.append(Check(f"{GROWTH}x {name}, MiB", *memory, GROWTH_LIMIT))
    # Activations are the part of the memory that grows with the batch.
    kept, recomputed = (Above(size, size._replace(batch=1)) for size in (deep, remat))
    return [*checks, Check("remat, MiB of activations", kept, recomputed, REMAT_LIMIT)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=12, help="the smaller batch (%(default)s)")
    parser.add_argument("--depth", type=int, default=2, help="the smaller depth (%(default)s)")
    parser.add_argument("--steps", type=int, default=3, help="timed steps a run (%(default)s)")
    args = parser.parse_args(argv)
    if args.batch < 2 or args.depth < 1 or args.steps < 1:
        parser.error("--batch must be at least 2, and --depth and --steps at least 1")
    checks = Checks(Size(args.batch, args.depth), lambda size: Measure(size, args.steps))
    print(*checks, sep="\n")
    return 0 if all(check.holds for check in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
