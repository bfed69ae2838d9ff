"""Measures how soon a run on much data takes its first step: at first, and when it is resumed.

  python benchmarks/startup.py [pictures] [text] [pairs]

It makes up the data, and uses a cache of its own. It exits with status 1 if a resume on pictures or
text does not start five times as fast.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

SPEED_UP = 5


def WritePictures(folder: Path) -> None:
    """100,000 colour JPEG files of 64x64, in ten classes."""
    random = np.random.default_rng(0)
    for number in range(100_000):
        (parent := folder / str(number % 10)).mkdir(exist_ok=True)
        blotches = Image.fromarray(random.integers(256, size=[8, 8, 3], dtype=np.uint8))
        blotches.resize((64, 64)).save(parent / f"{number}.jpg")


def Sentences(count: int, length: int, seed: int) -> Iterator[str]:
    """Lines of so many made-up words, which have six characters on average with their space."""
    random, letters = np.random.default_rng(seed), list("abcdefghijklmnopqrstuvwxyzé")
    words = np.array(["".join(random.choice(letters, 2 + n % 7)) for n in range(5000)])
    for _ in range(count // 1000):
        yield from (" ".join(row) + "\n" for row in random.choice(words, [1000, length]).tolist())


def WriteText(folder: Path) -> None:
    """300 MB in 2.4 million lines."""
    with (folder / "corpus.txt").open("w", encoding="utf-8") as file:
        file.writelines(Sentences(2_420_000, 20, seed=0))


def WritePairs(folder: Path) -> None:
    """A million pairs of twelve words a side."""
    for seed, side in enumerate(["src", "tgt"]):
        with (folder / f"train.{side}").open("w", encoding="utf-8") as file:
            file.writelines(Sentences(1_000_000, 12, seed))


CASES = {
    "pictures": ("image.own.Classifier", WritePictures),
    "text": ("lm.own.Transformer", WriteText),
    "pairs": ("mt.own.Transformer", WritePairs),
}


def Start(name: str, flags: list[str], cache: Path) -> float:
    """Runs the trainer until its first step, and returns the seconds that this took."""
    command, began = [sys.executable, "-m", "lingo.trainer", *flags], time.monotonic()
    env = os.environ | {"XDG_CACHE_HOME": str(cache)}
    times, lines = [0.0], []
    with subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        assert process.stderr
        for line in process.stderr:
            times.append(time.monotonic() - began)
            lines.append(line)
            if line.startswith("step "):
                break
        else:
            sys.exit(f"{name} failed:\n{''.join(lines)}")
        process.terminate()  # It saves that step.
        process.stderr.read()
        _, _, usage = os.wait4(process.pid, 0)
    ready = next(at for at, line in zip(times[1:], lines, strict=True) if line.startswith("Train:"))
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(
        f"{name}: data ready after {ready:.1f} s, first step after {times[-1]:.1f} s, "
        f"longest silence {np.diff(times).max():.1f} s, {peak:.1f} GB at the peak"
    )
    return times[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    missed = []
    for case in parser.parse_args().cases:
        model, write = CASES[case]
        with tempfile.TemporaryDirectory() as scratch:
            data, run, cache = (Path(scratch, name) for name in ("data", "run", "cache"))
            data.mkdir()
            write(data)
            flags = [f"--model={model}", f"--data_dir={data}", f"--logdir={run}"]
            first = Start(f"{case}, first run", flags, cache)
            again = Start(f"{case}, same command", flags, cache)
        print(f"{case}: the resume starts {first / again:.1f} times as fast")
        if case != "pairs" and first < SPEED_UP * again:
            missed.append(case)
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
