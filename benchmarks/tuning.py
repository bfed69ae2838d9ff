"""Tunes SmolLM2-135M-Instruct on E2E with lingo's defaults, beside transformers with peft.

    python benchmarks/tuning.py PYTHON PEER DATA [--rows N]

PYTHON has torch, transformers, peft and sacrebleu. PEER is the script that has their jobs `chat`
and `generate`. DATA holds the E2E corpus's `devset.csv` and `testset_w_refs.csv`. The model must be
in the hub's local cache. `--rows` tries the whole on so few rows, which gives no useful figure.

Each side tunes on 1,200 rows of `devset.csv`, and answers every third prompt of the test set. The
jobs run one after another, each in a process of its own. It prints one line of JSON, and exits
with 1 if lingo misses one of the marks in `Missed`.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lingo
from lingo.runs import startup
from lingo.runs.config import RunConfig

_RECIPE, _MODEL = "lm.pretrained.Decoder", "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROWS, _BATCH_SIZE, _REPLY_TOKENS = 1200, 8, 70
_PROMPT, _TOKENS = "The history of the bicycle begins", 128

_PEER = """
import json, random, runpy, sys, torch
script, job, data, limit = sys.argv[1:]
peer = runpy.run_path(script)[job].__globals__
read, sample = peer["rows"], random.sample
peer["rows"] = lambda path: read(f"{data}/{path.rpartition('/')[2]}")[: int(limit) or None]
random.sample = lambda items, count: sample(items, min(count, len(items)))
random.seed(0)
torch.manual_seed(0)
print(json.dumps(peer[job]()))
"""


def ReadRows(path: Path, limit: int) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))[: limit or None]


def WriteLines(path: Path, objects: list[dict[str, str]]) -> Path:
    path.write_text("".join(f"{json.dumps(x)}\n" for x in objects), "utf-8")
    return path


def Tune(scratch: Path, data: Path, limit: int) -> dict[str, Any]:
    """The time of a step is that of 8 rows. The first, which optimises the graph, stands apart."""
    rows = ReadRows(data / "devset.csv", limit)
    rows = random.Random(0).sample(rows, min(_ROWS, len(rows)))
    pairs = [{"prompt": row["mr"], "completion": row["ref"]} for row in rows]
    startup.StartTensorFlow(RunConfig(), _RECIPE)  # As the command does, before any import of it.
    from lingo.core.runtime.hooks import Hook, Session

    seconds, examples = [], []

    class Stopwatch(Hook):
        def IterationStarted(self, session: Session) -> None:
            self._start = time.perf_counter()

        def IterationFinished(self, session: Session) -> None:
            seconds.append(time.perf_counter() - self._start)
            examples.append(session.metrics["num_samples_in_batch"])

    lingo.Train(
        _RECIPE,
        pretrained=_MODEL,
        data_dir=WriteLines(scratch / "pairs.jsonl", pairs),
        logdir=scratch / "run",
        max_steps=3 if limit else None,
        overrides={"train.hooks": [Stopwatch.Params()]},
    )
    mean_step_ms = 1000 * _BATCH_SIZE * sum(seconds[1:]) / sum(examples[1:])
    return {"steps": len(seconds), "mean_step_ms": mean_step_ms, "first_step_ms": 1000 * seconds[0]}


def Reply(scratch: Path, data: Path, limit: int) -> dict[str, Any]:
    """BLEU in lower case, against all the sentences that people wrote for each prompt."""
    import sacrebleu

    references: dict[str, list[str]] = {}
    for row in ReadRows(data / "testset_w_refs.csv", limit):
        references.setdefault(row["mr"], []).append(row["ref"])
    asked = list(references)[::3]
    inputs = WriteLines(scratch / "asked.jsonl", [{"prompt": text} for text in asked])
    run = lingo.Load(scratch / "run", overrides={"task.decode.max_steps": _REPLY_TOKENS})
    replies = [line["continuation"] for line in run.Predict(inputs)]
    most = max(len(references[text]) for text in asked)
    padded = [[*references[text], *[None] * most][:most] for text in asked]
    streams: Any = list(zip(*padded, strict=True))
    return {"bleu": sacrebleu.corpus_bleu(replies, streams, lowercase=True).score}


def Generate(scratch: Path, data: Path, limit: int) -> dict[str, Any]:
    """The published model continues one prompt greedily. It counts the best of three."""
    overrides = {"input.conversations": False, "task.decode.max_steps": _TOKENS}
    run = lingo.Load(scratch / "published", model=_RECIPE, pretrained=_MODEL, overrides=overrides)
    seconds = []
    for _ in range(1 if limit else 3):
        start = time.perf_counter()
        (line,) = run.Predict(prompts=_PROMPT)
        seconds.append(time.perf_counter() - start)
    from lingo.core import pretrained

    tokenizer = pretrained.Open(_MODEL).Tokenizer().Instantiate()
    tokens = _TOKENS if line.get("truncated") else len(tokenizer.Encode(line["continuation"])) + 1
    return {"tokens_per_second": tokens / min(seconds)}


_JOBS = {job.__name__: job for job in (Tune, Reply, Generate)}


def Measure(*command: object) -> dict[str, Any]:
    """The figures that a command prints last, with its peak memory."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment) as job:
        assert job.stdout is not None
        lines = job.stdout.readlines()
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(f"A job of {command[0]} has failed. Its messages are above.")
    figures: dict[str, Any] = json.loads(lines[-1]) | {"peak_mb": usage.ru_maxrss // 1024}
    print(figures, file=sys.stderr, flush=True)
    return figures


def Missed(ours: dict[str, Any], peer: dict[str, Any]) -> list[str]:
    marks = {
        "54 BLEU": ours["bleu"] >= 54,
        "a step 1.25 times as fast": 1.25 * ours["mean_step_ms"] <= peer["mean_step_ms"],
        "no more memory": ours["peak_mb"] <= peer["peak_mb"],
        "1.5 times the tokens": ours["tokens_per_second"] >= 1.5 * peer["tokens_per_second"],
    }
    return [mark for mark, is_met in marks.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("peer", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=0)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)  # One of ours, and its folder.
    given = parser.parse_args()
    data = given.data.absolute()
    if given.job:
        print(json.dumps(_JOBS[given.job[0]](Path(given.job[1]), data, given.rows)))
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        tuned, replied, generated = (
            Measure(sys.executable, *sys.argv, "--job", name, scratch) for name in _JOBS
        )
    chat, peer_generated = (
        Measure(given.python, "-c", _PEER, given.peer, job, data, given.rows)
        for job in ("chat", "generate")
    )
    # The peer tunes and replies in one process, so each side's peak is that of both.
    ours = generated | replied | tuned | {"peak_mb": max(tuned["peak_mb"], replied["peak_mb"])}
    peer = peer_generated | chat
    missed = Missed(ours, peer)
    print(json.dumps({"lingo": ours, "peer": peer, "missed": missed}))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
