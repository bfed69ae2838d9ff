"""A mixture of experts that takes the place of a Transformer's feed-forward layer."""

from __future__ import annotations

from typing import Annotated

import tensorflow as tf

from lingo.core.base import precision
from lingo.core.base.initializers import IsDefaultParamInit, WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers import activations
from lingo.core.layers.activations import Activation, GatedActivation
from lingo.core.layers.dropout import DropoutLayer, DropoutRate
from lingo.core.layers.experts import routing
from lingo.core.layers.residual import ResidualLayer
from lingo.core.params import Count, NonNegative, ParamsError, Range, Size
from lingo.core.params.nested_map import NestedMap


class TransformerShardedMoeLayer(ResidualLayer):
    """x + `residual_weight`·MoE(norm(x)): each frame goes to the two experts that it gates highest.

    In training an expert has a limited capacity, and padding takes none of it. In
    evaluation it takes all, so a frame's output depends on that frame alone, and decoding step by
    step equals the full pass. `CollectRouting` gives the loss that keeps the experts' loads even.
    """

    class Params(ResidualLayer.Params):
        input_dim: Size = 0
        """The width of the inputs."""
        hidden_dim: Size = 0
        """The width of each expert's hidden layer."""
        output_dim: Count = 0
        """The width of the outputs: `input_dim`, or 0 for the same."""
        num_experts: Annotated[int, Range(at_least=2)] = 0
        """The number of experts."""
        activation: Activation | GatedActivation = "RELU"
        """The hidden layer's activation. A gated one, such as `SWISH_GLU`, doubles its weights."""
        num_groups: Count = 0
        """The frames compete for the experts within this many equal groups. 0 is 1."""
        expert_capacity_factor: NonNegative = 1.5
        """An expert has room for this many times an even share of a group's choices."""
        expert_capacity_dim: Count = 0
        """An expert has room for at least this many of a group's choices."""
        relu_dropout_prob: DropoutRate = 0.0
        """Dropout on the hidden layer."""
        dropout_tpl: BaseLayer.Params = DropoutLayer.Params()
        """The layer that applies both kinds of dropout."""
        residual_weight: float = 1.0
        """Scales the result where it joins the skip connection."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.output_dim not in (0, p.input_dim):
            raise ParamsError(f"output_dim ({p.output_dim}) must be input_dim ({p.input_dim}).")
        if not (p.expert_capacity_factor or p.expert_capacity_dim):
            raise ParamsError("set expert_capacity_factor or expert_capacity_dim.")
        wide = p.hidden_dim * activations.DimMultiplier(p.activation)
        for name, shape in {
            "gate": [p.input_dim, p.num_experts],
            "wi_0": [p.num_experts, p.input_dim, wide],
            "wo_0": [p.num_experts, p.hidden_dim, p.input_dim],
        }.items():
            # Xavier would count the experts into each one's fan-in.
            init = FanInUniform(shape[-2]) if IsDefaultParamInit(p.params_init) else None
            self.CreateVariable(name, WeightParams(shape, init))
        self.CreateChild(
            "relu_dropout", p.dropout_tpl.Copy().Set(keep_prob=1 - p.relu_dropout_prob)
        )
        self._CreateResidual("layer_norm", p.dropout_tpl, p.input_dim, p.input_dim)

    @property
    def output_dim(self) -> int:
        return self.params.input_dim

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tf.Tensor:
        """`[..., input_dim]` inputs and `[...]` paddings to `[..., input_dim]`."""
        p = self.params
        inputs = self.CheckInput(inputs, "inputs", [..., "input_dim"])
        if paddings is not None:
            frames = [("frames", size) for size in inputs.shape[:-1]]
            paddings = self.CheckPaddings(paddings, "paddings", frames)

        def RunExperts(x: tf.Tensor) -> tf.Tensor:
            hidden = activations.GetFn(p.activation)(precision.MatMul(x, theta.wi_0))
            return precision.MatMul(self.relu_dropout.FProp(theta.relu_dropout, hidden), theta.wo_0)

        capacity = routing.Capacity(p.expert_capacity_dim, 2 * p.expert_capacity_factor)
        result = routing.Mix(
            self._PreNorm(theta, inputs),
            paddings,
            theta.gate,
            RunExperts,
            groups=1 if self.do_eval else p.num_groups or 1,
            capacity=None if self.do_eval else capacity,
            spans_replicas=not self.do_eval,
        )
        return self._AddResidual(theta, inputs, result, p.residual_weight)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:
        """Counts two experts for each frame, and no empty slots."""
        expert = p.hidden_dim * (activations.DimMultiplier(p.activation) + 1)
        flops = 2 * inputs.size * (p.num_experts + 2 * expert)
        return NestedMap(flops=flops + cls._ResidualFlops(p, inputs, inputs), out_shapes=(inputs,))


def FanInUniform(fan_in: int) -> WeightInit:
    """Uniform weights under which a sum of `fan_in` inputs keeps their variance."""
    return WeightInit.Uniform((3 / fan_in) ** 0.5)
