"""Writes a network as a folder that transformers loads, and its LoRA changes as a PEFT adapter."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lingo.core.base.layer import BaseLayer
from lingo.core.params import Params, assets, trees, values
from lingo.core.pretrained import architecture, config, hub, tensor_files, weights
from lingo.core.pretrained.architecture import Architecture, Kind
from lingo.errors import RunError, UserError

_IGNORED_PARAMS = re.compile(
    r"\.(name|dtype|fprop_dtype|random_seed|is_eval|is_inference|jit_compile|packed_input"
    r"|skip_lp_regularization|trainable_scale_and_bias|bias_init|remat|num_stages"
    r"|num_micro_batches|chunk_size|skip_unweighted|num_sampled|use_num_classes_major_weight"
    r"|use_matmul|fprop_mode|input_dim|embedding_dim|num_classes|emb\.vocab_size|mask_self_atten"
    r"|tr_fflayer_tpl\.hidden_dim|tr_atten_tpl\.num_heads|head_input)$"
    r"|\.params_init\b|dropout"
)
"""Matches the params that affect only training, or that a parent layer sets itself."""


@dataclasses.dataclass(frozen=True)
class ModelToExport:
    """A network to export, with what its files need. A task's `HuggingFaceModel()` returns it."""

    kind: Kind
    network: BaseLayer
    """The layer that an architecture of that kind configures."""
    key: str
    """The path of the network's params, such as `task.lm`, for errors."""
    files: Mapping[str, bytes]
    """The files to write beside the config and the weights, such as `TokenizerFiles`."""
    source: str | None = None
    """The name or folder of the published model that it started from, if any."""
    config: str | None = None
    """The published model's `ConfigAsset()`, if the run kept it."""
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Values that replace fields of that config, such as `id2label`."""
    why_no_adapter: str = ""
    """The reason that no PEFT adapter can represent this network, or empty if one can."""


class Change(NamedTuple):
    """LoRA's change to a weight: `scale`·`a`·`b`, in the weight's shape."""

    a: np.ndarray
    b: np.ndarray
    scale: float


class NoAdapterError(Exception):
    """PEFT's format cannot hold what was trained. The message says why."""


class Exporter:
    """Writes a network in Hugging Face's format. Raises UserError if no architecture matches it."""

    def __init__(self, model: ModelToExport) -> None:
        self._model = model
        self.architecture, self._config = _MatchArchitecture(model)
        rows = weights.Rows(self.architecture, model.network)
        self._rows = {weight.name: (entry, weight.variable) for entry, weight in rows if weight}
        if left_out := {weight.name for weight in model.network.Weights()} - self._rows.keys():
            raise UserError(f"{self.architecture.MODEL_TYPE} has no place for {min(left_out)}.")

    def WriteModel(self, folder: Path, read: Callable[[str], np.ndarray]) -> None:
        """Writes all files, and verifies the weights. `read(name)` returns a weight's value."""

        more_fields, more_tensors = self.architecture.Additions(self._model.network.params)

        def Tensors() -> Iterator[tuple[str, np.ndarray]]:
            for name, (entry, _) in self._rows.items():
                parts = entry.layout.write(np.asarray(read(name), np.float32))
                yield from zip(entry.theirs, parts, strict=True)
            yield from more_tensors.items()

        folder.mkdir(parents=True)
        fields = {"architectures": [self.architecture.CLASSES[0]], "dtype": "float32"}
        fields["torch_dtype"] = "float32"  # Its name in transformers 4.
        fields = self._config | fields
        fields |= more_fields
        (folder / hub.CONFIG).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
        for name, content in self._model.files.items():
            (folder / name).write_bytes(content)
        tensor_files.Write(folder, Tensors())

        files = tensor_files.TensorFiles(folder)
        for name, (entry, variable) in self._rows.items():
            found = entry.layout.read(*(files[theirs] for theirs in entry.theirs))
            expected = np.asarray(read(name), np.float32)
            if not np.array_equal(found.reshape(variable.shape), expected, equal_nan=True):
                raise RunError(f"{name} does not come back as it was written. Nothing was kept.")

    def WriteAdapter(self, folder: Path, changes: Mapping[str, Change]) -> None:
        """Writes the change to each weight, by its name. All have one rank and one scale."""
        if not (source := self._model.source):
            raise NoAdapterError("the run did not start from a published model")
        if self._model.why_no_adapter:
            raise NoAdapterError(self._model.why_no_adapter)
        tensors, modules = {}, []
        for name, change in changes.items():
            for module, down, up in self._Factors(name, change):
                modules.append(module)
                tensors[f"base_model.model.{module}.lora_A.weight"] = np.asarray(down, np.float32)
                tensors[f"base_model.model.{module}.lora_B.weight"] = np.asarray(up, np.float32)
        first = next(iter(changes.values()))
        if not hub.IsName(source):
            source = str(Path(source).expanduser().absolute())
        fields = {
            "peft_type": "LORA",
            "task_type": self._model.kind.peft_task,
            "base_model_name_or_path": source,
            "r": len(first.b),
            "lora_alpha": first.scale * len(first.b),
            "target_modules": modules,
            "fan_in_fan_out": self.architecture.STORES_INPUTS_FIRST,
            "inference_mode": True,
        }
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2) + "\n")
        tensor_files.WriteFile(folder / "adapter_model.safetensors", tensors)

    def _Factors(self, name: str, change: Change) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yields `(module, lora_A, lora_B)` for each published module that the weight is part of.

        The two factors are `[r, inputs]` and `[outputs, r]`.
        """
        if name not in self._rows or self._rows[name][0].embeds:
            raise NoAdapterError(f"{name} is adapted, and is not the matrix of a linear layer")
        entry, variable = self._rows[name]
        if len(change.a) != variable.shape[0]:
            raise NoAdapterError(f"the change to {name} is not of low rank in the published layout")
        # B has the weight's shape but for the first axis, so it is taken apart as the weight is.
        parts = entry.layout.write(change.b.reshape(-1, *variable.shape[1:]))
        for theirs, part in zip(entry.theirs, parts, strict=True):
            left, right = (part, change.a.T) if entry.layout.transposes else (change.a, part)
            module = theirs.removesuffix(".weight")
            if self.architecture.STORES_INPUTS_FIRST and module != "lm_head":
                yield module, left.T, right.T
            else:
                yield module, right, left


def _MatchArchitecture(model: ModelToExport) -> tuple[Architecture, dict[str, Any]]:
    """Returns the first architecture and config that reproduce the network's params."""
    nearest: tuple[Architecture, list[str]] | None = None
    for fields in _CandidateConfigs(model):
        with contextlib.suppress(UserError):  # The network has sizes that this one cannot have.
            candidate, checked = architecture.Identify(fields, hub.CONFIG, model.kind)
            theirs = model.network.Params()
            candidate.Configure(checked, theirs)
            differences = list(_Differences(model, theirs))
            if not differences:
                return candidate, fields
            if not nearest or len(differences) < len(nearest[1]):
                nearest = candidate, differences
    message = f"No architecture of Hugging Face's is the same as {model.key}."
    if nearest:
        lines = "".join(f"\n  {line}" for line in nearest[1])
        message += f" The nearest is {nearest[0].MODEL_TYPE}. For that, train with:{lines}"
    raise UserError(message)


def _CandidateConfigs(model: ModelToExport) -> Iterator[dict[str, Any]]:
    """Yields the configs to try, starting with the published model's, if the run kept it.

    Each of the others is what one architecture derives from the network's params.
    """
    if model.config:
        published = config.ReadJson(Path(model.config), assets.Read(model.config))
        if "id2label" in model.fields:
            published.pop("num_labels", None)
        yield published | dict(model.fields)
    for candidate in architecture.OfKind(model.kind):
        if not model.source and not candidate.TAKES_ANY_TOKENIZER:
            continue
        try:
            fields = candidate.Describe(model.network.params)
        except AttributeError:
            continue  # A layer's class lacks a param that `Describe` reads.
        if fields:
            no_ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
            yield {"model_type": candidate.MODEL_TYPE, **no_ids, **fields}


def _Differences(model: ModelToExport, theirs: Params) -> Iterator[str]:
    """Yields a `key:value` override for each param that must change to compute as `theirs` does."""
    ours = model.network.params
    for key, value in trees.Changes(ours, theirs, model.key):
        owner, _, name = key.removeprefix(f"{model.key}.").rpartition(".")
        if name == "scale_by_dim_per_head" and not ours.Get(owner).atten_tpl.dim_per_head:
            continue  # It has no effect without `dim_per_head`.
        if not _IGNORED_PARAMS.search(key):
            yield f"{key}:{values.Format(value.cls if trees.IsParams(value) else value)}"
