"""Times `--mode=predict` of a translation model against another checkout of lingo.

  python benchmarks/predict.py RUN SENTENCES OTHER_CHECKOUT

The other checkout must be able to read the run. Each time is of the whole command, from its launch,
and is the best of three. It exits with status 1 unless this checkout gives the same translations
at least 1.5 times as fast.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

SPEED_UP = 1.5
REPEATS = 3


def Predict(checkout: Path, run: Path, sentences: Path) -> tuple[float, list[str]]:
    """The seconds that the command takes, and its translations."""
    command = [checkout / "run", f"--logdir={run}", "--mode=predict", f"--inputs={sentences}"]
    began = time.monotonic()
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    seconds = time.monotonic() - began
    if done.returncode:
        sys.exit(f"{checkout} failed:\n{done.stderr}")
    return seconds, [json.loads(line)["translation"] for line in done.stdout.splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "sentences", "other_checkout"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    checkouts = {
        "this": Path(__file__).resolve().parents[1],
        "other": given.other_checkout.resolve(),
    }
    seconds, translations = dict.fromkeys(checkouts, float("inf")), {}
    for _ in range(REPEATS):
        for name, checkout in checkouts.items():
            taken, translations[name] = Predict(checkout, given.run, given.sentences)
            seconds[name] = min(seconds[name], taken)
    different = sum(a != b for a, b in zip(*translations.values(), strict=True))
    speed_up = seconds["other"] / seconds["this"]
    result = {"sentences": len(translations["this"]), "different": different}
    result |= {f"{name}_seconds": round(value, 1) for name, value in seconds.items()}
    print(json.dumps(result | {"speed_up": round(speed_up, 2)}))
    return int(different > 0 or speed_up < SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
