"""A tiny GPT-2 in Hugging Face's files, and what it computes, in NumPy."""

import json

import numpy as np
import safetensors.numpy

from lingo.core.pretrained.tokenizer import ALPHABET
from lingo.tasks.lm.gpt2.tokenizer import END

MERGES = ["Ġ t", "h e", "Ġt he", "a t", "Ġ c", "Ġc at", "c a", "Ċ Ċ", "' s", "t h"]
VOCAB = {
    piece: i for i, piece in enumerate([*ALPHABET, *(m.replace(" ", "") for m in MERGES), END])
}
DIM, HEADS, CONTEXT, EPSILON = 12, 3, 24, 1e-2


def Weights(layers=1):
    """By their names in a `GPT2Model`."""
    shapes = {"wte.weight": [len(VOCAB), DIM], "wpe.weight": [CONTEXT, DIM]}
    block = {"ln_1": [DIM], "attn.c_attn": [DIM, 3 * DIM], "attn.c_proj": [DIM, DIM]}
    block |= {"ln_2": [DIM], "mlp.c_fc": [DIM, 4 * DIM], "mlp.c_proj": [4 * DIM, DIM]}
    parts = {f"h.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    for name, shape in (parts | {"ln_f": [DIM]}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def Write(folder, layers=1):
    """Writes the model into `folder`, for `task.pretrained`, and returns that."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "gpt2", "vocab_size": len(VOCAB), "n_positions": CONTEXT}
    config |= {"n_embd": DIM, "n_head": HEADS, "n_layer": layers, "layer_norm_epsilon": EPSILON}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps(VOCAB))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES]), "utf-8")
    tensors = {f"transformer.{name}": value for name, value in Weights(layers).items()}
    tensors["transformer.h.0.attn.bias"] = np.tri(CONTEXT, dtype=np.uint8)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def Logits(ids, layers=1):
    """`[time]` to `[time, vocab]`, as Radford et al. (2019) have it."""
    w, time = Weights(layers), len(ids)

    def Norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPSILON)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def Dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids].astype(np.float64) + w["wpe.weight"][:time]
    for block in (f"h.{i}" for i in range(layers)):
        three = Dense(Norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = (part.reshape(time, HEADS, -1) for part in np.split(three, 3, -1))
        odds = np.exp(np.einsum("thd,shd->hts", q, k) / np.sqrt(DIM / HEADS)) * np.tri(time)
        seen = np.einsum("hts,shd->thd", odds / odds.sum(-1, keepdims=True), v)
        x = x + Dense(seen.reshape(time, DIM), f"{block}.attn.c_proj")
        h = Dense(Norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        h = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        x = x + Dense(h, f"{block}.mlp.c_proj")
    return Norm(x, "ln_f") @ w["wte.weight"].T
