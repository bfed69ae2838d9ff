"""Runs a pretrained model of lingo's at its defaults, beside the same job in transformers.

    python benchmarks/pretrained.py PYTHON PEER DATA JOB [--logdir FOLDER]

PYTHON has torch, transformers and what the job needs besides. PEER is the script that has their job
of that name. DATA is the folder of data that it reads. The models must be in the hub's local cache.

The two sides run one after the other, each in a process of its own whose whole time counts. lingo
starts with an empty cache. It prints one line of JSON with each side's score, wall and CPU time and
peak memory, and exits with 1 if lingo misses one of the job's marks.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants

import lingo
from benchmarks.measuring import Measure
from lingo.tasks.asr.scoring import Scorer
from lingo.tasks.asr.transcripts import WithoutCaseOrPunctuation

Figures = dict[str, Any]

WHISPER, WHISPER_TINY = "asr.pretrained.Whisper", "openai/whisper-tiny"
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class Job(NamedTuple):
    """lingo's side of one of the peer's jobs."""

    prepare: Callable[[Path, Path], Path]
    """Takes DATA and an empty folder, and returns the job's data. It is not timed."""
    run: Callable[[Path, Path], Figures]
    """Takes that data and the run's folder, and returns the score."""
    marks: Callable[[Figures, Figures], dict[str, bool]]
    """Takes lingo's figures and the peer's, and says of each mark whether it is met."""
    baseline: Callable[[Path, Path], Figures] | None = None
    """As `run`, for what to compare with if the peer has no such job. It is not timed."""


def UnpackPhotos(data: Path, scratch: Path) -> Path:
    with tarfile.open(data / "photos/trashnet.tar") as archive:
        archive.extractall(scratch, filter="data")
    return scratch / "trashnet"


def Photos(data: Path, logdir: Path) -> Figures:
    run = lingo.Train("image.pretrained.Classifier", data_dir=data, logdir=logdir)
    return {"accuracy": run.result["eval_test"]["accuracy"]}


def PhotosMarks(ours: Figures, peer: Figures) -> dict[str, bool]:
    return {
        "93% right": ours["accuracy"] >= 0.93,
        "at most twice the time": ours["seconds"] <= 2 * peer["seconds"],
    }


def Intents(data: Path, logdir: Path) -> Figures:
    run = lingo.Train("text.pretrained.Classifier", data_dir=data, logdir=logdir)
    return {"accuracy": run.result["eval_test"]["accuracy"]}


def IntentsMarks(ours: Figures, peer: Figures) -> dict[str, bool]:
    return {
        "92.5% right": ours["accuracy"] >= 0.925,
        "no more time": ours["seconds"] <= peer["seconds"],
    }


def PublishedWer(
    recordings: dict[Path, str], logdir: Path, spellings: Mapping[str, str], **overrides: Any
) -> Figures:
    """What whisper-tiny gets wrong of these transcripts, with case and punctuation set aside.

    Each of its words that is in `spellings` counts as the word that is given there.
    """
    run = lingo.Load(logdir, model=WHISPER, pretrained=WHISPER_TINY, overrides=overrides)
    scorer = Scorer()
    for line, truth in zip(run.Predict(list(recordings)), recordings.values(), strict=True):
        words = WithoutCaseOrPunctuation(line["text"]).split()
        scorer.Add(line["input"], truth, " ".join(spellings.get(word, word) for word in words))
    return {"wer": scorer.Figures()["wer"]}


def Transcribe(data: Path, logdir: Path) -> Figures:
    rows = (line.split("\t") for line in (data / "transcripts.tsv").read_text().splitlines())
    return PublishedWer({data / f"{key}.flac": text for key, text in rows}, logdir, {})


def TranscribeMarks(ours: Figures, peer: Figures) -> dict[str, bool]:
    return {
        "within half a point": ours["wer"] <= peer["wer"] + 0.005,
        "1.25 times as fast": 1.25 * ours["seconds"] <= peer["seconds"],
    }


def UnpackDigits(data: Path, scratch: Path) -> Path:
    """The last of the six speakers is the test set."""
    with tarfile.open(data / "speech/fsdd.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    tables = {"train": ["path,text,speaker"], "test": ["path,text,speaker"]}
    for path in sorted(scratch.glob("recordings/*.wav")):
        digit, speaker, _ = path.stem.split("_")
        row = f"recordings/{path.name},{DIGITS[int(digit)]},{speaker}"
        tables["test" if speaker == "yweweler" else "train"].append(row)
    for split, rows in tables.items():
        (scratch / f"{split}.csv").write_text("\n".join(rows) + "\n")
    return scratch


def Digits(data: Path, logdir: Path) -> Figures:
    run = lingo.Train(WHISPER, pretrained=WHISPER_TINY, data_dir=data, logdir=logdir)
    return {"wer": run.result["decoder_test"]["normalized_wer"]}


def DigitsBefore(data: Path, logdir: Path) -> Figures:
    """It is told the language, which a single word does not show, and may write 7 for seven."""
    rows = (line.split(",") for line in (data / "test.csv").read_text().splitlines()[1:])
    recordings = {data / path: text for path, text, _ in rows}
    spellings = {str(number): word for number, word in enumerate(DIGITS)}
    return PublishedWer(recordings, logdir, spellings, **{"task.language": "en"})


def DigitsMarks(ours: Figures, before: Figures) -> dict[str, bool]:
    return {
        "half the word errors": ours["wer"] <= before["wer"] / 2,
        "in 15 minutes": ours["seconds"] <= 15 * 60,
    }


JOBS = {
    "intents": Job(lambda data, _: data / "intents", Intents, IntentsMarks),
    "digits": Job(UnpackDigits, Digits, DigitsMarks, DigitsBefore),
    "transcribe": Job(lambda data, _: data / "speech/librispeech", Transcribe, TranscribeMarks),
    "photos": Job(UnpackPhotos, Photos, PhotosMarks),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("peer", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--logdir", type=Path, help="a new folder in which to keep lingo's run")
    parser.add_argument("--ours", nargs=2, type=Path, help=argparse.SUPPRESS)  # Data and folder.
    given = parser.parse_args()
    job = JOBS[given.job]
    if given.ours:
        print(json.dumps(job.run(*given.ours)))
        return 0
    if given.logdir and given.logdir.exists():
        parser.error(f"{given.logdir} exists, and a run that resumes says nothing of the time.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "data").mkdir()
        data, logdir = job.prepare(given.data, scratch / "data"), given.logdir or scratch / "run"
        os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE  # It would move with the next.
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        ours = Measure(sys.executable, *sys.argv, "--ours", data, logdir)
        if job.baseline:
            peer = job.baseline(data, scratch / "baseline")
        else:
            peer = Measure(given.python, given.peer, given.job)
    missed = [mark for mark, is_met in job.marks(ours, peer).items() if not is_met]
    print(json.dumps({"lingo": ours, "peer": peer, "missed": missed}))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
