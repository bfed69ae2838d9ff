"""Low-rank adaptation (Hu et al., 2021) as a rule on `theta`: a matrix W is read as W + s·A·B."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Container, Mapping

import numpy as np
import tensorflow as tf

from lingo.core import params as hyperparams
from lingo.core.base import compilation
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer, Weight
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

    def _UnusedParams(self) -> UnusedParams:
        if not self.rank:
            yield ["alpha", "pattern", "also_train"], "LoRA is off. Set train.lora.rank."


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

    def FProp(self, theta: NestedMap, weight: tf.Tensor) -> tf.Tensor:
        """`weight` with the change."""

        @compilation.CustomGradient
        def Add(
            w: tf.Tensor, a: tf.Tensor, b: tf.Tensor
        ) -> tuple[tf.Tensor, Callable[..., object]]:
            return w + tf.reshape(a @ b, w.shape), lambda dw: (dw, *_FactorGradients(dw, a, b))

        a = theta.lora_a * theta.lora_scale[..., None, None]
        return Add(tf.convert_to_tensor(weight), a, tf.convert_to_tensor(theta.lora_b))


def Adapt(root: BaseLayer, p: LoraParams) -> list[Weight]:
    """Adapts the chosen matrices beneath `root`, and returns the weights that are not frozen.

    A model that is built for serving gets no adapters: `Merged` adds them to what it loads.
    """
    if not p.rank:
        return root.Weights()
    own = [weight for weight in root.Weights() if not IsAdapters(weight.name)]
    trainable = [weight for weight in own if weight.variable.trainable]
    whole = _Find(trainable, "also_train", p.also_train, "weight") if p.also_train else []
    taken = {weight.name for weight in whole}
    matrices = [w for w in trainable if len(_Shape(w)) > 1 and not _BIAS.search(w.name)]
    chosen = _Find([w for w in matrices if w.name not in taken], "pattern", p.pattern, "matrix")
    if root.params.is_inference:
        return whole
    adapters = root._AdaptWeights({weight.name: _AdapterParams(weight, p) for weight in chosen})
    unfrozen = whole + [weight for adapter in adapters for weight in adapter.Weights()]
    count = sum(w.variable.shape.num_elements() for w in unfrozen if w.variable.trainable)
    _log.info("LoRA adapts %s matrices. All but %s weights are frozen.", len(chosen), f"{count:,}")
    return unfrozen


def IsAdapters(name: str) -> bool:
    """Whether the weight of this name is an adapter's."""
    return name.endswith(tuple(f"/{part}/var" for part in _PARTS))


def HasAdapter(name: str, names: Container[str]) -> bool:
    """Whether `names` include those of an adapter for the weight of this name."""
    return f"{name.removesuffix('/var')}/{_PARTS[0]}/var" in names


def Merged(tensors: Mapping[str, np.ndarray], keep: Container[str] = ()) -> dict[str, np.ndarray]:
    """A checkpoint with each adapter added to its weight, except those that `keep` names."""
    merged = dict(tensors)
    for match in map(_FIRST_PART.fullmatch, tensors):
        if match and f"{match[1]}/{_PARTS[0]}/var" not in keep:
            stem, end = match.groups("")
            a, b = (merged.pop(f"{stem}/{part}/var{end}") for part in _PARTS[:2])
            scale = np.asarray(tensors[f"{stem}/{_PARTS[2]}/var"])
            merged.pop(f"{stem}/{_PARTS[2]}/var{end}", None)
            weight = tensors[f"{stem}/var{end}"]
            change = (a * scale[..., None, None]) @ b
            merged[f"{stem}/var{end}"] = weight + change.reshape(weight.shape)
    return merged


def _Find(weights: list[Weight], param: str, pattern: str, kind: str) -> list[Weight]:
    try:
        found = [weight for weight in weights if re.search(pattern, weight.name)]
    except re.error as error:
        raise ParamsError(f"train.lora.{param} is not a regular expression: {error}.") from None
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
    """Cuts the axes where the matrix is most nearly square, which takes the fewest weights."""
    shape = _Shape(weight)
    cuts = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
    rows, columns = min(cuts, key=sum)
    adapter = Adapter.Params(name="lora", rows=rows, columns=columns, rank=p.rank)
    return adapter.Set(scale=p.alpha / p.rank, dtype=weight.variable.dtype)


def _FactorGradients(dw: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The gradients of A and B, from that of A·B.

    Where the graph has `dw` as a product Xᵀ·Y, multiplying in another order gives both at a small
    part of its cost. Nothing then uses `dw` itself, so it is never computed.
    """
    shape = [*a.shape[:-1], b.shape[-1]]
    if factors := _Factors(dw, shape):
        x, y = factors
        a_, b_ = tf.cast(a, x.dtype), tf.cast(b, x.dtype)
        da = tf.matmul(x, tf.matmul(y, b_, transpose_b=True), transpose_a=True)
        db = tf.matmul(tf.matmul(x, a_), y, transpose_a=True)
        return tf.cast(da, a.dtype), tf.cast(db, b.dtype)
    dw = tf.reshape(dw, shape)
    return tf.matmul(dw, b, transpose_b=True), tf.matmul(a, dw, transpose_a=True)


def _Factors(dw: tf.Tensor, shape: list[int]) -> tuple[tf.Tensor, tf.Tensor] | None:
    """X and Y, if `dw` is made as the matrix Xᵀ·Y of this shape."""
    if tf.executing_eagerly():
        return None
    while dw.op.type in ("Cast", "Identity", "Reshape"):
        dw = dw.op.inputs[0]
    op = dw.op
    if op.type != "MatMul" or dw.shape != shape:
        return None
    is_plain = op.get_attr("transpose_a") and not op.get_attr("transpose_b")
    return (op.inputs[0], op.inputs[1]) if is_plain else None
