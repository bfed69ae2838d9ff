"""A GPT-2 as Hugging Face lays it out: finding its folder, and reading what is in it."""

from __future__ import annotations

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from lingo.core import extras, text_files
from lingo.core.params import assets
from lingo.errors import DataError, RunError
from lingo.tasks.lm.gpt2 import tokenizer

_log = logging.getLogger(__name__)
_PURPOSE = "A pretrained model"
_MAX_CHARS = 64 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILES = ["config.json", "model*.safetensors", "tokenizer.json", "vocab.json", "merges.txt"]
_ACTIVATIONS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "GELU_APPROXIMATE"),
    "gelu": "GELU",
    "relu": "RELU",
    "silu": "SWISH",
    "swish": "SWISH",
}
_FIXED = {
    "model_type": "gpt2",
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """What `config.json` says of the network. The defaults are the smallest GPT-2's."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int = 3072
    layer_norm_epsilon: float = 1e-5
    activation: str = "GELU_APPROXIMATE"


def Find(source: str) -> Path:
    """The folder `source`, or that of the model of this name in the hub's local cache."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if not _HUB_NAME.fullmatch(source):
        raise DataError(f"task.pretrained is {source}, which is not a folder.")
    cached = extras.Import("huggingface_hub", _PURPOSE).try_to_load_from_cache(source, _FILES[0])
    if not isinstance(cached, str) or not any(Path(cached).parent.glob(_FILES[1])):
        raise DataError(
            f"{source} is neither a folder nor in your Hugging Face cache. Add --download to fetch "
            "it, or set task.pretrained to a folder with its config.json, model.safetensors and "
            "tokenizer.json."
        )
    return Path(cached).parent


def Download(source: str) -> None:
    """Fetches the model into the hub's local cache, unless `source` is a folder."""
    if Path(source).expanduser().is_dir() or not _HUB_NAME.fullmatch(source):
        return
    hub, errors = (extras.Import(f"huggingface_hub{end}", _PURPOSE) for end in ("", ".errors"))
    _log.info("Fetching %s from the Hugging Face hub, unless it is in the cache.", source)
    try:
        hub.snapshot_download(source, allow_patterns=_FILES)
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise DataError(f"task.pretrained: the hub has no public model {source}.") from None
    except Exception as error:  # Its types are those of whichever HTTP library the hub uses.
        reason = str(error).strip().partition("\n")[0]
        raise RunError(f"Cannot download {source}: {reason}") from error


def ReadConfig(folder: Path) -> Config:
    path = folder / "config.json"
    given = _ReadJson(path)
    for key, value in _FIXED.items():
        if given.get(key, value) != value:
            raise DataError(f"{path}: {key} is {given[key]!r}, but lingo's GPT-2 has {value!r}.")
    activation = str(given.get("activation_function", "gelu_new"))
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise DataError(f"{path}: activation_function is {activation}, and not one of {known}.")
    names = [field.name for field in dataclasses.fields(Config) if field.name != "activation"]
    numbers = {key: given[key] for key in names if given.get(key) is not None}
    for key, value in numbers.items():
        if type(value) is not type(getattr(Config, key)) or not value > 0:
            raise DataError(f"{path}: {key} is {value!r}, and not like {getattr(Config, key)}.")
    numbers.setdefault("n_inner", 4 * numbers.get("n_embd", Config.n_embd))
    return Config(**numbers, activation=_ACTIVATIONS[activation])


def HasTokenizer(folder: Path) -> bool:
    whole, vocab, merges = (folder / name for name in _FILES[2:])
    return whole.is_file() or (vocab.is_file() and merges.is_file())


def ReadTokenizer(folder: Path) -> bytes:
    """The content of a `tokenizer.json` for `Gpt2Tokenizer`."""
    if not HasTokenizer(folder):
        raise DataError(f"{folder} has no tokenizer.json, nor a vocab.json and a merges.txt.")
    whole, vocab, merges = (folder / name for name in _FILES[2:])
    if whole.is_file():
        return tokenizer.FromTokenizerJson(assets.Read(str(whole)), str(whole))
    return tokenizer.FromVocabAndMerges(
        _ReadJson(vocab), text_files.ReadText(merges, _MAX_CHARS), str(vocab)
    )


def ReadTensors(folder: Path) -> dict[str, np.ndarray]:
    """The float32 weights, by their names in a `GPT2Model`."""
    library = extras.Import("safetensors", _PURPOSE)
    # Another file, such as model_old.safetensors, must not replace these weights.
    paths = [*folder.glob("model.safetensors")] or sorted(folder.glob("model-*.safetensors"))
    if not paths:
        raise DataError(
            f"{folder} has no model.safetensors. lingo reads no pytorch_model.bin, since opening "
            "one can run code."
        )
    tensors = {}
    for path in paths:
        try:
            with library.safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118 (It is not a dict.)
                    if not name.endswith((".attn.bias", ".attn.masked_bias")):  # These are masks.
                        value = file.get_tensor(name).astype(np.float32, copy=False)
                        tensors[name.removeprefix("transformer.")] = value
        except (library.SafetensorError, OSError, TypeError) as error:
            raise DataError(f"Cannot read {path}: {error}. Fetch the file again.") from None
    # The softmax is the embedding, and a file may hold it under either name, or both.
    head = tensors.pop("lm_head.weight", None)
    if head is not None and not np.array_equal(tensors.setdefault("wte.weight", head), head):
        raise DataError(f"{folder}: lm_head.weight is not wte.weight, but lingo's GPT-2 ties them.")
    return tensors


def _ReadJson(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(text_files.ReadText(path, _MAX_CHARS))
    except RecursionError:
        found = None
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: {error.msg}.") from None
    if not isinstance(found, dict):
        raise DataError(f"{path} must hold a JSON object.")
    return found
