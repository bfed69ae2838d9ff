"""Tunes SmolLM2-135M-Instruct on E2E with lingo's defaults, beside transformers with peft.

    python benchmarks/tuning.py PYTHON PEER DATA [--model NAME] [--rows N]

PYTHON has torch, transformers, peft and sacrebleu. PEER is the script that has their jobs `chat`
and `generate`. DATA holds the E2E corpus's `devset.csv` and `testset_w_refs.csv`. The model must be
in the hub's local cache. `--rows` tries the whole on so few rows, which gives no useful figure.

Each side tunes on 1,200 rows of `devset.csv`, and answers every third prompt of the test set.
transformers answers them again with lingo's export. The jobs run one after another, each in a
process of its own. It prints one line of JSON, and exits with 1 if lingo misses a mark in `Missed`.
"""

from __future__ import annotations

import argparse
import csv
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lingo
from benchmarks.measuring import Measure

_RECIPE, _MODEL = "lm.pretrained.Decoder", "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROWS, _BATCH_SIZE, _REPLY_TOKENS = 1200, 8, 70
_PROMPT, _TOKENS = "The history of the bicycle begins", 128

_PEER = """
import json, random, runpy, sys, torch
script, job, model, data, limit = sys.argv[1:]
peer = runpy.run_path(script)[job].__globals__
peer["CHAT"] = model
read, sample = peer["rows"], random.sample
peer["rows"] = lambda path: read(f"{data}/{path.rpartition('/')[2]}")[: int(limit) or None]
random.sample = lambda items, count: sample(items, min(count, len(items)))
random.seed(0)
torch.manual_seed(0)
print(json.dumps(peer[job]()))
"""

_ASK_EXPORT = """
import json, sys, transformers
scratch, most = sys.argv[1:]
folder = f"{scratch}/run/export/huggingface"
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
ours, different = json.load(open(f"{scratch}/replies.json")), 0
for start in range(0, len(ours), 32):
    prompts, replies = zip(*ours[start : start + 32])
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**batch, max_new_tokens=int(most))[:, batch["input_ids"].shape[1] :]
    theirs = tokenizer.batch_decode(ids, skip_special_tokens=True)
    different += sum(one != other for one, other in zip(replies, theirs))
print(json.dumps({"different_replies": different}))
"""


def ReadRows(path: Path, limit: int) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))[: limit or None]


def WriteLines(path: Path, objects: list[dict[str, str]]) -> Path:
    path.write_text("".join(f"{json.dumps(x)}\n" for x in objects), "utf-8")
    return path


def Tune(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """The time of a step is that of 8 rows, without the first step and the evaluations."""
    rows = ReadRows(given.data / "devset.csv", given.rows)
    rows = random.Random(0).sample(rows, min(_ROWS, len(rows)))
    pairs = [{"prompt": row["mr"], "completion": row["ref"]} for row in rows]
    run = lingo.Train(
        _RECIPE,
        pretrained=given.model,
        data_dir=WriteLines(scratch / "pairs.jsonl", pairs),
        logdir=scratch / "run",
        max_steps=3 if given.rows else None,
        overrides={"train.summary_interval_steps": 1},  # Each summary has its time.
    )
    import tensorflow as tf

    files = list(map(str, run.logdir.glob("train/events.*")))
    events = (tf.compat.v1.Event.FromString(x.numpy()) for x in tf.data.TFRecordDataset(files))
    ended = {event.step: event.wall_time for event in events}
    pauses = {0, *(row["step"] for row in run.Metrics("dev"))}
    timed = [row for row in run.Metrics() if row["step"] - 1 not in pauses]
    seconds = sum(ended[row["step"]] - ended[row["step"] - 1] for row in timed)
    examples = sum(row["num_samples_in_batch"] for row in timed)
    return {"steps": run.result["step"], "mean_step_ms": 1000 * _BATCH_SIZE * seconds / examples}


def Reply(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """BLEU in lower case, against all the sentences that people wrote for each prompt."""
    import sacrebleu

    references: dict[str, list[str]] = {}
    for row in ReadRows(given.data / "testset_w_refs.csv", given.rows):
        references.setdefault(row["mr"], []).append(row["ref"])
    asked = list(references)[::3]
    inputs = WriteLines(scratch / "asked.jsonl", [{"prompt": text} for text in asked])
    run = lingo.Load(scratch / "run", overrides={"task.decode.max_steps": _REPLY_TOKENS})
    replies = [line["continuation"] for line in run.Predict(inputs)]
    (scratch / "replies.json").write_text(json.dumps(list(zip(asked, replies, strict=True))))
    run.Export("huggingface")
    most = max(len(references[text]) for text in asked)
    padded = [[*references[text], *[None] * most][:most] for text in asked]
    streams: Any = list(zip(*padded, strict=True))
    return {"bleu": sacrebleu.corpus_bleu(replies, streams, lowercase=True).score}


def Generate(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """The published model continues one prompt greedily. It counts the best of three."""
    overrides = {"input.conversations": False, "task.decode.max_steps": _TOKENS}
    run = lingo.Load(
        scratch / "published", model=_RECIPE, pretrained=given.model, overrides=overrides
    )
    seconds = []
    for _ in range(3):  # The first traces the graph.
        start = time.perf_counter()
        (line,) = run.Predict(prompts=_PROMPT)
        seconds.append(time.perf_counter() - start)
    from lingo.core import pretrained

    tokenizer = pretrained.Open(given.model).Tokenizer().Instantiate()
    tokens = _TOKENS if line.get("truncated") else len(tokenizer.Encode(line["continuation"])) + 1
    return {"tokens_per_second": tokens / min(seconds)}


_JOBS = {job.__name__: job for job in (Tune, Reply, Generate)}


def Missed(ours: dict[str, Any], peer: dict[str, Any]) -> list[str]:
    marks = {
        "54 BLEU": ours["bleu"] >= 54,
        "a step 1.25 times as fast": 1.25 * ours["mean_step_ms"] <= peer["mean_step_ms"],
        "the same replies from the export": not ours["different_replies"],
        "no more memory": ours["peak_mb"] <= peer["peak_mb"],
        "1.5 times the tokens": ours["tokens_per_second"] >= 1.5 * peer["tokens_per_second"],
    }
    return [mark for mark, is_met in marks.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("peer", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--rows", type=int, default=0)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)  # One of ours, and its folder.
    given = parser.parse_args()
    if given.job:
        print(json.dumps(_JOBS[given.job[0]](given, Path(given.job[1]))))
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        tuned, replied, generated = (
            Measure(sys.executable, *sys.argv, "--job", name, scratch) for name in _JOBS
        )
        exported = Measure(given.python, "-c", _ASK_EXPORT, scratch, _REPLY_TOKENS)
    chat, peer_generated = (
        Measure(given.python, "-c", _PEER, given.peer, job, given.model, given.data, given.rows)
        for job in ("chat", "generate")
    )
    ours = exported | generated | replied | tuned
    # The peer tunes and replies in one process, so these figures are for both.
    ours["seconds"] += replied["seconds"]
    ours["cpu_seconds"] += replied["cpu_seconds"]
    ours["peak_mb"] = max(tuned["peak_mb"], replied["peak_mb"])
    peer = peer_generated | chat
    missed = Missed(ours, peer)
    print(json.dumps({"lingo": ours, "peer": peer, "missed": missed}))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
