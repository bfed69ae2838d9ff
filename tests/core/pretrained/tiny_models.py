"""The tiny random models that transformers wrote. `tools/record_tiny_models.py` records them."""

import json
import shutil
from pathlib import Path

import numpy as np

from lingo.core import pretrained
from lingo.tasks.lm.layers import DecoderLm

NAMES = ["llama", "llama3", "mistral", "qwen2", "qwen3", "gemma3", "gpt2"]
ABSENT = object()
"""For `Copy`: leaves the field out."""


def Folder(name):
    return Path(__file__).parent / "tiny" / name


def Expected(name):
    """Some `ids`, transformers' `logits` for them, and its `greedy` ids after the first four."""
    return dict(np.load(Folder(name) / "expected.npz"))


def Copy(name, folder, **fields):
    """Copies a model to `folder`, with these fields of its config changed."""
    shutil.copytree(Folder(name), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | fields
    kept = {key: value for key, value in config.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def Load(folder, **settings):
    """The network of the model in a folder, with its weights."""
    model = pretrained.Open(str(folder))
    p = model.Configure(pretrained.DefaultDecoder(DecoderLm.Params(name="lm")))
    lm = p.Set(**settings).Instantiate()
    weights = model.Weights(lm)
    for weight in lm.Weights():
        weight.variable.assign(weights[weight.name])
    return lm


def Logits(lm, ids):
    """`[time]` to `[time, vocab]`."""
    return lm.Logits(lm.theta, np.asarray(ids)[:, None], None)[:, 0].numpy()


def AssertLogitsAgree(found, expected):
    assert np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max()
