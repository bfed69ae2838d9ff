"""Residual connections: the norm, dropout and skip connection around a Transformer's parts."""

from __future__ import annotations

from typing import Annotated

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Dim, Shape
from lingo.core.layers.bernoulli import Bernoulli
from lingo.core.layers.combinators.children import Meta
from lingo.core.layers.dropout import DropoutRate
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.params import ParamsError, Range, UnusedParams
from lingo.core.params.nested_map import NestedMap


class ResidualLayer(BaseLayer):
    """The base of layers that compute x + dropout(f(norm(x))), or norm(x + dropout(f(x))).

    A subclass calls `_CreateResidual` when it is built, and computes f between `_PreNorm` and
    `_AddResidual`.
    """

    class Params(BaseLayer.Params):
        ln_tpl: BaseLayer.Params | None = LayerNorm.Params()
        """The norm: any layer with an `input_dim`. None leaves it out."""
        pre_layer_norm: bool = True
        """Normalises the input. False normalises the output, after the skip connection."""
        primer_hybrid_norm: bool = False
        """Normalises the input, and also the result before the skip connection."""
        add_skip_connection: bool = True
        """Adds the input to the result."""
        residual_dropout_prob: DropoutRate = 0.0
        """Dropout on the result, before the skip connection."""

        def _UnusedParams(self) -> UnusedParams:
            if self.ln_tpl is None:
                yield ["pre_layer_norm"], "the layer has no norm. Set its ln_tpl."

    @classmethod
    def SetFPropDtype(cls, p: Params, fprop_dtype: tf.DType | None) -> Params:
        """Has the layer compute in this dtype, and returns `p`."""
        return p.Set(fprop_dtype=fprop_dtype)

    def _CreateResidual(
        self, norm_name: str, dropout_tpl: BaseLayer.Params, input_dim: int, output_dim: int
    ) -> None:
        p = self.params
        if p.primer_hybrid_norm and not (p.pre_layer_norm and p.ln_tpl):
            raise ParamsError("primer_hybrid_norm needs pre_layer_norm and an ln_tpl.")
        for prefix, norm in _Norms(p, input_dim, output_dim).items():
            self.CreateChild(f"{prefix}layer_norm", norm.Set(name=prefix + norm_name))
        keep_prob = 1 - p.residual_dropout_prob
        self.CreateChild("residual_dropout", dropout_tpl.Copy().Set(keep_prob=keep_prob))

    def _PreNorm(self, theta: NestedMap, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the input of f: `inputs`, normalised if the norm comes first."""
        p = self.params
        if p.primer_hybrid_norm:
            return self.pre_layer_norm.FProp(theta.pre_layer_norm, inputs)
        if p.ln_tpl and p.pre_layer_norm:
            return self.layer_norm.FProp(theta.layer_norm, inputs)
        return inputs

    def _AddResidual(
        self, theta: NestedMap, skip: tf.Tensor, result: tf.Tensor, weight: float = 1.0
    ) -> tf.Tensor:
        """Applies dropout to the `result` of f and adds `skip`, with any norm that follows f."""
        p = self.params
        if p.primer_hybrid_norm:
            result = self.post_layer_norm.FProp(theta.post_layer_norm, result)
        result = self.residual_dropout.FProp(theta.residual_dropout, result)
        if p.add_skip_connection:
            result = skip + (result if weight == 1 else result * weight)
        if p.ln_tpl and not p.pre_layer_norm:
            return self.layer_norm.FProp(theta.layer_norm, result)
        return result

    @staticmethod
    def _ResidualFlops(p: Params, inputs: Shape, outputs: Shape) -> Dim:
        norms = _Norms(p, inputs[-1], outputs[-1]).values()
        flops = sum(
            Meta(norm, Shape([*inputs[:-1], norm.Get("input_dim")])).flops for norm in norms
        )
        return flops + (outputs.size if p.add_skip_connection else 0)


def _Norms(p: ResidualLayer.Params, input_dim: int, output_dim: int) -> dict[str, BaseLayer.Params]:
    """The params of each norm, by the prefix of its name."""
    if p.ln_tpl is None:
        return {}
    if p.primer_hybrid_norm:
        dims = {"pre_": input_dim, "post_": output_dim}
    else:
        dims = {"": input_dim if p.pre_layer_norm else output_dim}
    return {prefix: p.ln_tpl.Copy().Set(input_dim=dim) for prefix, dim in dims.items()}


class _Join(BaseLayer):
    """The base of layers that add a residual branch `y` to a skip connection `x`."""

    @classmethod
    def FPropMeta(cls, p: BaseLayer.Params, x: Shape, y: Shape) -> NestedMap:
        return NestedMap(flops=2 * x.size, out_shapes=(x,))

    def _Sum(self, x: tf.Tensor, branch: tf.Tensor) -> tf.Tensor:
        """Adds the two in the branch's dtype, which may be narrower than that of `x`."""
        return tf.cast(x, branch.dtype) + branch


class ResidualAddLayer(_Join):
    """x + `residual_weight`·y."""

    class Params(BaseLayer.Params):
        residual_weight: float = 1.0
        """Scales the branch y."""
        apply_residual: bool = True
        """False leaves out x."""

    def FProp(self, theta: NestedMap, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Adds the scaled branch `y` to `x`, which has the same shape."""
        p = self.params
        branch = tf.convert_to_tensor(y) * p.residual_weight
        return self._Sum(x, branch) if p.apply_residual else branch


class ReZeroAddLayer(_Join):
    """x + `scale`·y, where `scale` is one learned number (Bachlechner et al., 2020)."""

    class Params(BaseLayer.Params):
        trainable_scaling_init: float = 1.0
        """Where `scale` starts. The paper's is 0."""
        apply_residual: bool = True
        """False leaves out x."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        start = WeightInit.Constant(params.trainable_scaling_init)
        self.CreateVariable("scale", WeightParams([1], start))

    def FProp(self, theta: NestedMap, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Adds the scaled branch `y` to `x`, which has the same shape."""
        branch = self.CheckInput(y, "y", [...]) * theta.scale
        return self._Sum(x, branch) if self.params.apply_residual else branch


class StochasticResidualLayer(_Join):
    """x + `residual_weight`·y, where training drops y for whole examples (Huang et al., 2016)."""

    class Params(BaseLayer.Params):
        residual_weight: float = 1.0
        """Scales the branch y."""
        survival_prob: Annotated[float, Range(above=0, at_most=1)] = 1.0
        """The chance that an example keeps its branch, which is then divided by this."""

    def FProp(self, theta: NestedMap, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Adds the branch `y` to `x`, both `[batch, ...]`. Training drops some rows of `y`."""
        p = self.params
        branch = tf.convert_to_tensor(y) * p.residual_weight
        if p.survival_prob < 1 and not self.do_eval:
            batch, *others = shapes.GetShape(branch)
            shape = tf.stack([batch, *[1] * len(others)])
            is_kept = Bernoulli(shape, self.NextSeed(), p.survival_prob)
            branch *= tf.cast(is_kept, branch.dtype) / p.survival_prob
        return self._Sum(x, branch)
