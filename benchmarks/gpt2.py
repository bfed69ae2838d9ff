"""GPT-2 against Hugging Face's `transformers` on the CPU: logits, greedy text and speed.

    python benchmarks/gpt2.py PYTHON [MODEL]

PYTHON has torch and transformers. MODEL is a folder, or a name in the hub's local cache. The two
take turns, and each time is the better of two. It prints one line of JSON. The exit status is 1
if the logits or the greedy text differ, lingo is slower, or a token at position 500 costs twice one
at position 50.

The logits are compared at each position of the generated texts, laid end to end. In float64, where
rounding is too small to hide another formula, each must be within 1e-9. In float32 each must be
within 1e-4 of the largest. For scale, each library's float32 is compared with its own float64.
"""

from __future__ import annotations

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lingo.runs import jobs
from lingo.runs.config import RunConfig

_PROMPTS = ["The meaning of life is", "In 1969, Neil Armstrong", "def add(a, b):", "Grüße 🙂 aus"]
_TOKENS = 32
_TIMED_STEPS = 16
_REPEATS = 2
_FLOAT64_TOLERANCE = 1e-9
_FLOAT32_SHARE = 1e-4

_PEER = """
import copy, json, os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
import numpy, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
print(json.dumps({x.__name__: x.__version__ for x in (torch, transformers)}), flush=True)
for line in sys.stdin:
    prompts, tokens, logits_file = json.loads(line)
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    with torch.inference_mode():
        if logits_file:
            both = model, copy.deepcopy(model).double()
            numpy.save(logits_file, [one(**batch).logits[0].numpy() for one in both])
            del both
            print("null", flush=True)
            continue
        ids = model.generate(
            **batch, do_sample=False, max_new_tokens=tokens, pad_token_id=tokenizer.eos_token_id
        )
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    print(json.dumps(tokenizer.batch_decode(ids, **options)), flush=True)
"""


def Best(*runs: Callable[[], object]) -> list[float]:
    """The least seconds that each takes."""

    def Seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return [float(x) for x in np.min([[Seconds(run) for run in runs] for _ in range(_REPEATS)], 0)]


def Differences(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """The largest differences among the logits. Each side has its float32, and then its float64."""
    pairs = {
        "float32": (ours[0], theirs[0]),
        "float64": (ours[1], theirs[1]),
        "lingos_rounding": ours,
        "peers_rounding": theirs,
    }
    found = {name: float(np.abs(a - b).max()) for name, (a, b) in pairs.items()}
    return found | {"largest": float(np.abs(theirs).max())}


def Served(model: str, scratch: Path, dtype: str) -> Any:
    overrides = {"task.pretrained": model, "task.decode.max_steps": _TOKENS, "task.dtype": dtype}
    config = RunConfig("lm.gpt2.Small", logdir=scratch, overrides=overrides)
    chosen = jobs.Inspect(config.Replace(mode="predict", run_locally="cpu"))
    from lingo.runs import serving

    return serving.Restored(chosen, None)[0]


def Steps(live: Any, *positions: int) -> list[Callable[[], object]]:
    """Each decodes the tokens around a position, on a cache whose values are left at zero."""
    import tensorflow as tf

    task = live.model.GetTask()

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)], autograph=False)
    def Decode(ids: tf.Tensor) -> tf.Tensor:
        lm, theta = task.lm, task.theta.lm
        state = lm.InitStates(theta, tf.shape(ids)[0], tf.shape(ids)[1] + _TIMED_STEPS)
        options = {"eos_id": None, "limits": _TIMED_STEPS, "prefill": lambda *args: args[-1]}
        hyps = task.search.Decode(functools.partial(lm.ExtendStep, theta), state, ids, **options)
        return hyps.ids

    prompts = [tf.zeros([1, position - _TIMED_STEPS // 2], tf.int32) for position in positions]
    return [functools.partial(Decode, ids) for ids in prompts]


def Compare(model: str, peer: Any, scratch: Path) -> dict[str, Any]:
    live = Served(model, scratch, "float32")

    def Theirs(prompts: list[str], logits_file: str = "") -> Any:
        print(json.dumps([prompts, _TOKENS, logits_file]), file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    def Ours(prompts: list[str]) -> list[str]:
        texts = live.Run("generate", {"prompt": prompts})["continuation"]
        return [prompt + text.decode() for prompt, text in zip(prompts, texts, strict=True)]

    def Note(**figures: Any) -> None:
        print(figures, file=sys.stderr, flush=True)
        result.update(figures)

    result: dict[str, Any] = json.loads(peer.stdout.readline())
    steps, texts = Steps(live, 50, 500), Ours(_PROMPTS)
    Note(same_text=texts == Theirs(_PROMPTS) and Ours(_PROMPTS[:1]) == texts[:1])
    Theirs(["\n".join(texts)], str(scratch / "logits.npy"))
    ids = live.model.GetTask().input_generator.tokenizer.Encode("\n".join(texts))
    narrow = live.Run("logits", {"ids": [ids]})["logits"]
    wide = Served(model, scratch, "float64").Run("logits", {"ids": [ids]})["logits"]
    Note(logits=Differences(np.concatenate([narrow, wide]), np.load(scratch / "logits.npy")))
    early, late = (round(1000 * seconds / _TIMED_STEPS, 1) for seconds in Best(*steps))
    Note(ms_at_50=early, ms_at_500=late)
    for size in (1, len(_PROMPTS)):
        times = Best(*(functools.partial(run, _PROMPTS[:size]) for run in (Ours, Theirs)))
        ours, theirs = (round(size * _TOKENS / seconds, 1) for seconds in times)
        Note(**{f"tokens_a_second_batch_{size}": {"lingo": ours, "peer": theirs}})
    return result


def Missed(result: dict[str, Any]) -> list[str]:
    """The marks that the figures of `Compare` fall short of."""
    rates = [rate for key, rate in result.items() if key.startswith("tokens_a_second")]
    logits = result["logits"]
    marks = {
        "logits in float64": logits["float64"] <= _FLOAT64_TOLERANCE,
        "logits in float32": logits["float32"] <= _FLOAT32_SHARE * logits["largest"],
        "the same greedy text": result["same_text"],
        "at least as fast": all(rate["lingo"] >= rate["peer"] for rate in rates),
        "position 500 under twice position 50": result["ms_at_500"] < 2 * result["ms_at_50"],
    }
    return [mark for mark, is_met in marks.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    given = parser.parse_args()
    command = [given.python, "-c", _PEER, given.model]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as scratch, subprocess.Popen(command, **pipes) as peer:
        result = Compare(given.model, peer, Path(scratch))
    missed = Missed(result)
    print(json.dumps(result | {"missed": missed}))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
