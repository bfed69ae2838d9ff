"""Trains each model file under both packages, and has each resume from the other's checkpoint.

    python tools/compare_lingvo.py LINGVO_PYTHON [--record] [MODEL ...]

LINGVO_PYTHON has Lingvo 0.14.2. The models are the files in tests/recorded/models. With --record,
Lingvo's figures are stored in tests/recorded/values/models, for the tests.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import flags as absl_flags

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.recorded import harness, training


def LingvosPart(name: str, folder: Path) -> None:
    """Trains afresh, then resumes from the checkpoint that lingo has left in `folder`."""
    source = training.Load(name, "lingvo")
    absl_flags.FLAGS.mark_as_parsed()  # Lingvo's checkpointer reads flags.
    results = {
        "trained": training.Train(source, "lingvo", folder / "lingvo"),
        "resumed": training.Resume(source, "lingvo", folder / "lingo"),
    }
    (folder / "results.json").write_text(json.dumps(harness.AsJson(results)))


def Compare(name: str, lingvo_python: str, record: bool) -> list[str]:
    """Prints the losses of both packages, and returns the lines that say where they differ."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, source = Path(temporary), training.Load(name, "lingo")
        ours = training.Train(source, "lingo", folder / "lingo")
        command = [lingvo_python, __file__, "-", name, f"--part_in={folder}"]
        # With oneDNN, Lingvo's RNN model fails in TensorFlow's kernels.
        subprocess.run(command, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}, check=True)
        theirs = json.loads((folder / "results.json").read_text())
        resumed = training.Resume(source, "lingo", folder / "lingvo")
    trained = theirs["trained"]
    if record:
        training.ValuesPath(name).write_text(harness.AsText(trained), "utf-8")
    rows = {
        "lingo": ours["losses"],
        "Lingvo": trained["losses"]["values"],
        "lingo, from Lingvo's checkpoint": resumed,
        "Lingvo, from lingo's checkpoint": theirs["resumed"]["values"],
    }
    for label, losses in rows.items():
        print(f"{name}: {label}: {' '.join(f'{loss:.6f}' for loss in losses)}")
    ours |= {"resumed by lingo": resumed, "resumed by Lingvo": ours["later losses"]}
    trained |= {"resumed by lingo": trained["later losses"], "resumed by Lingvo": theirs["resumed"]}
    return [f"{name}: {line}" for line in harness.Differences(ours, trained)]


def Main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("lingvo_python")
    parser.add_argument("models", nargs="*", default=training.MODELS)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--part_in", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_intermixed_args()
    if flags.part_in:
        LingvosPart(flags.models[0], flags.part_in)
        return 0
    lines = [x for name in flags.models for x in Compare(name, flags.lingvo_python, flags.record)]
    print("\n".join(lines) or "They agree.")
    return 1 if lines else 0


if __name__ == "__main__":
    sys.exit(Main())
