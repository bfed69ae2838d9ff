"""Labelled texts that a tiny random encoder can learn, and those encoders."""

import csv
import json
import shutil
from pathlib import Path

TINY = Path(__file__).parent / "tiny"
"""What `tools/record_tiny_encoders.py` wrote."""
NAMES = ["bert", "distilbert", "roberta", "xlm-roberta"]


def Expected(name):
    """Rows of `texts`, with the `ids`, `logits` and `mean` vector that transformers gave."""
    return json.loads((TINY / name / "expected.json").read_text("utf-8"))


def Copy(name, folder, **fields):
    """Copies a model to `folder`, with these fields of its config changed."""
    shutil.copytree(TINY / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def Text(word, number):
    """A different text for each number under 676, of one of three lengths."""
    letters = [chr(ord("a") + digit) for digit in divmod(number, 26)]
    return " ".join([word, *letters, *["is"] * (number % 3)])


def Table(path, rows, header=("text", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def Write(folder):
    rows = [(Text(word, n), f"{word}s") for n in range(30) for word in ("cat", "dog")]
    Table(folder / "texts.csv", rows)
    return folder
