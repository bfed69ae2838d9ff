"""Low-rank adaptation (Hu et al., 2021) as a rule on `theta`: a matrix W is read as W + s·A·B.

Layers that multiply by W, or look up its rows, apply A and B apart from it: see `base/factored.py`.
"""

from __future__ import annotations

import functools
import logging
import math
import re
from collections.abc import Container, Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

from lingo.core import params as hyperparams
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer, Weight
from lingo.core.model import lazy_arrays
from lingo.core.model.lazy_arrays import Arrays
from lingo.core.params import Count, ParamsError, Positive, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

_log = logging.getLogger(__name__)
_PARTS = ("lora_a", "lora_b", "lora_scale")
_FIRST_PART = re.compile(rf"(.+)/{_PARTS[0]}/var(/ExponentialMovingAverage)?")
_BIAS = re.compile(r"/(b|bias)/var$")  # An attention's has a row for each head.


class LoraParams(hyperparams.Params):
    """Freezes the weights, and trains a low-rank change to some of the matrices."""

    rank: Count = 0
    """The rank of each change. 0 is off."""
    alpha: Positive = 16.0
    """A change is scaled by this over `rank`. A run keeps the scale that it started with."""
    pattern: str = ""
    """Adapts the matrices whose names this regular expression finds: by default, all."""
    also_train: str | None = None
    """Trains in full the weights whose names this regular expression finds, such as a new head."""
    frozen_dtype: Literal["bfloat16"] | None = None
    """Stores the frozen matrices in this dtype, in half the memory. Sums are not narrowed."""

    def _UnusedParams(self) -> UnusedParams:
        if not self.rank:
            yield (
                ["alpha", "pattern", "also_train", "frozen_dtype"],
                "LoRA is off. Set train.lora.rank.",
            )


class Adapter(BaseLayer):
    """The change to one weight, which it sees as a matrix of `rows` by `columns`."""

    class Params(BaseLayer.Params):
        rows: Size = 0
        """The product of the weight's first axes."""
        columns: Size = 0
        """The product of the others."""
        rank: Size = 0
        """The rank of the change."""
        scale: Positive = 1.0
        """What it is multiplied by."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, (a, b, scale) = self.params, _PARTS
        self.CreateVariable(a, WeightParams([p.rows, p.rank], WeightInit.Uniform(p.rows**-0.5)))
        self.CreateVariable(b, WeightParams([p.rank, p.columns], WeightInit.Constant(0.0)))
        # As a variable, so that a checkpoint can be merged without its params.
        self.CreateVariable(scale, WeightParams([], WeightInit.Constant(p.scale)), trainable=False)

    def FProp(self, theta: NestedMap) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns s·A and B, whose product is the change to the weight."""
        return theta.lora_a * theta.lora_scale[..., None, None], tf.convert_to_tensor(theta.lora_b)


def StorageDtype(p: LoraParams, name: str, shape: Sequence[int]) -> tf.DType | None:
    """The dtype to store a weight in, if it is a matrix that will be frozen in a narrower one."""
    if not p.rank or not p.frozen_dtype or not _IsMatrix(name, shape):
        return None
    is_trained = p.also_train and _Compile("also_train", p.also_train).search(name)
    return None if is_trained else tf.as_dtype(p.frozen_dtype)


def Adapt(root: BaseLayer, p: LoraParams) -> list[Weight]:
    """Adapts the chosen matrices beneath `root`, and returns the weights that are not frozen.

    A model that is built for serving gets no adapters: `Merged` adds them to what it loads.
    """
    if not p.rank:
        return root.Weights()
    base_weights = [weight for weight in root.Weights() if not IsAdapterWeight(weight.name)]
    trainable = [weight for weight in base_weights if weight.variable.trainable]
    fully_trained = _Find(trainable, "also_train", p.also_train, "weight") if p.also_train else []
    taken = {weight.name for weight in fully_trained}
    matrices = [w for w in trainable if _IsMatrix(w.name, _Shape(w))]
    chosen = _Find([w for w in matrices if w.name not in taken], "pattern", p.pattern, "matrix")
    if root.params.is_inference:
        return fully_trained
    adapters = root._AdaptWeights({weight.name: _AdapterParams(weight, p) for weight in chosen})
    unfrozen = fully_trained + [weight for adapter in adapters for weight in adapter.Weights()]
    count = sum(w.variable.shape.num_elements() for w in unfrozen if w.variable.trainable)
    _log.info("LoRA adapts %s matrices. All but %s weights are frozen.", len(chosen), f"{count:,}")
    return unfrozen


def IsAdapterWeight(name: str) -> bool:
    """Whether the weight of this name is an adapter's."""
    return name.endswith(tuple(f"/{part}/var" for part in _PARTS))


def HasAdapter(name: str, names: Container[str]) -> bool:
    """Whether `names` include those of an adapter for the weight of this name."""
    return f"{name.removesuffix('/var')}/{_PARTS[0]}/var" in names


def Merged(tensors: Arrays, keep: Container[str] = ()) -> Arrays:
    """A checkpoint with each adapter added to its weight, except those that `keep` names.

    Each sum is computed when it is read.
    """
    entries = lazy_arrays.Entries(tensors)
    for match in map(_FIRST_PART.fullmatch, tensors):
        if match and f"{match[1]}/{_PARTS[0]}/var" not in keep:
            stem, end = match.groups("")
            for part in _PARTS:
                entries.pop(f"{stem}/{part}/var{end}", None)
            if (name := f"{stem}/var{end}") in entries:
                read = functools.partial(_WithChange, tensors, stem, end)
                entries[name] = entries[name]._replace(read=read)
    return lazy_arrays.LazyArrays(entries)


def _WithChange(tensors: Arrays, stem: str, end: str) -> np.ndarray:
    """Returns a weight plus its adapter's change. `end` is the moving average's suffix, or ""."""
    weight = tensors[f"{stem}/var{end}"]
    a, b = (tensors[f"{stem}/{part}/var{end}"] for part in _PARTS[:2])
    scale = np.asarray(tensors[f"{stem}/{_PARTS[2]}/var"])
    change = ((a * scale[..., None, None]) @ b).reshape(weight.shape)
    return np.asarray(weight.astype(change.dtype, copy=False) + change)


def _IsMatrix(name: str, shape: Sequence[int]) -> bool:
    return len(shape) > 1 and not _BIAS.search(name)


def _Compile(param: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ParamsError(f"train.lora.{param} is not a regular expression: {error}.") from None


def _Find(weights: list[Weight], param: str, pattern: str, kind: str) -> list[Weight]:
    """Returns the weights whose names match `train.lora.<param>`, and raises if none does."""
    regex = _Compile(param, pattern)
    found = [weight for weight in weights if regex.search(weight.name)]
    if not found:
        names = ", ".join(weight.name for weight in weights[:4]) or "none"
        raise ParamsError(
            f"train.lora.{param} {pattern!r} finds no {kind}. The first are: {names}. "
            "--mode=inspect_model lists all."
        )
    return found


def _Shape(weight: Weight) -> list[int]:
    return list(weight.variable.shape[weight.stacked_axes :])


def _AdapterParams(weight: Weight, p: LoraParams) -> Adapter.Params:
    """Returns an adapter's params, viewing the weight as the most nearly square matrix.

    That view needs the fewest adapter weights.
    """
    shape = _Shape(weight)
    cuts = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
    rows, columns = min(cuts, key=sum)
    adapter = Adapter.Params(name="lora", rows=rows, columns=columns, rank=p.rank)
    return adapter.Set(scale=p.alpha / p.rank, dtype=weight.declared_dtype or weight.variable.dtype)
