"""Long short-term memory."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from lingo.core.base import compilation, precision, random_streams, tensors
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.layers.dense import Project
from lingo.core.layers.layer_norm import Normalize
from lingo.core.layers.recurrent import fused_loop
from lingo.core.layers.recurrent.cell import Clip, GatedCell
from lingo.core.layers.recurrent.scan import UnpaddedSpan
from lingo.core.params import Positive, UnusedParams
from lingo.core.params.nested_map import NestedMap


@dataclasses.dataclass(frozen=True)
class _Gating:
    """The element-wise part of a step. Cells with equal options share its compiled loops."""

    num_gates: int
    forget_gate_bias: float
    cell_value_cap: float | None
    output_nonlinearity: bool

    def __call__(self, preactivations: tf.Tensor, state0: NestedMap, masks: NestedMap) -> NestedMap:
        candidate, *input_gate, forget, output = tf.split(preactivations, self.num_gates, 1)
        if self.forget_gate_bias:
            forget = forget + self.forget_gate_bias
        forget_weight = tf.sigmoid(forget)
        input_weight = tf.sigmoid(input_gate[0]) if input_gate else 1 - forget_weight
        c = Clip(forget_weight * state0.c + input_weight * tf.tanh(candidate), self.cell_value_cap)
        state1 = NestedMap(
            c=c, m=tf.sigmoid(output) * (tf.tanh(c) if self.output_nonlinearity else c)
        )
        if "padding" not in masks:
            return state1
        return state1.TransformWithKey(lambda key, new: tf.where(masks.padding, state0[key], new))


class LSTMCellSimple(GatedCell):
    """An LSTM cell, with an optional projection.

    `[x, m]·wm + b` splits into the candidate and the input, forget and output gates. Then
    c ← sigmoid(forget)·c + sigmoid(input)·tanh(candidate), and m ← sigmoid(output)·tanh(c).
    """

    class Params(GatedCell.Params):
        forget_gate_bias: float = 0.0
        """A constant added to the forget gate, beside its bias."""
        output_nonlinearity: bool = True
        """False leaves out the tanh of `c`."""
        enable_lstm_bias: bool = True
        """Whether the gates have a bias."""
        couple_input_forget_gates: bool = False
        """Has no input gate, and lets in as much as it forgets."""

        def _UnusedParams(self) -> UnusedParams:
            if not self.enable_lstm_bias:
                yield ["bias_init"], "the cell has no bias. Set its enable_lstm_bias."

    _VECTORS_IN_BIAS = 1

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        width = self._GatesWidth(p)
        self.CreateVariable("wm", WeightParams([p.num_input_nodes + p.num_output_nodes, width]))
        if p.num_hidden_nodes:
            self.CreateVariable("w_proj", WeightParams([p.num_hidden_nodes, p.num_output_nodes]))
        if p.enable_lstm_bias:
            self.CreateVariable("b", WeightParams([width * self._VECTORS_IN_BIAS], p.bias_init))

    @property
    def num_gates(self) -> int:
        """The number of gates, counting the candidate."""
        return self._GatesWidth(self.params) // self.hidden_size

    @classmethod
    def _GatesWidth(cls, p: Params) -> int:
        gates = 3 if p.couple_input_forget_gates else 4
        return gates * (p.num_hidden_nodes or p.num_output_nodes)

    def _ProjectInputs(self, weights: NestedMap, x: tf.Tensor) -> tuple[NestedMap, NestedMap]:
        p = self.params
        w_x, w_m = tf.split(weights.wm, [p.num_input_nodes, p.num_output_nodes])
        gates = Project(x, w_x, self._InputBias(weights))
        return NestedMap(weights, wm=w_m), NestedMap(gates=gates)

    def _InputBias(self, weights: NestedMap) -> tf.Tensor | None:
        """Returns the bias if it can be added to the input projection, outside the loop."""
        return weights.get("b")

    def _NormalizeGates(self, weights: NestedMap, preactivations: tf.Tensor) -> tf.Tensor:
        """Normalises the gates' pre-activations. This cell has no norm, but subclasses do."""
        return preactivations

    def _NextState(self, weights: NestedMap, state0: NestedMap, projected: NestedMap) -> NestedMap:
        preactivations = projected.gates + precision.MatMul(state0.m, weights.wm)
        preactivations = self._NormalizeGates(weights, preactivations)
        state1 = self._gating(preactivations, state0, NestedMap())
        if self.params.num_hidden_nodes:
            state1.m = precision.MatMul(state1.m, weights.w_proj)
        return state1

    @property
    def _gating(self) -> _Gating:
        p = self.params
        return _Gating(self.num_gates, p.forget_gate_bias, p.cell_value_cap, p.output_nonlinearity)

    def _Scan(
        self, weights: NestedMap, state0: NestedMap, inputs: NestedMap
    ) -> tuple[NestedMap, NestedMap]:
        """Returns every step's state and the last, from one fused loop where that is possible."""
        p, input_projections = self.params, inputs.projected.gates
        can_fuse = type(self) is LSTMCellSimple and not p.num_hidden_nodes and not p.zo_prob
        if not (can_fuse and compilation.ShouldFuse(input_projections)):
            return super()._Scan(weights, state0, inputs)
        # The unfused loop forks the random stream, and later layers must draw the same either way.
        random_streams.Fork()
        masks = NestedMap({key: inputs[key] for key in inputs if key != "projected"})
        is_in_span = None
        if "padding" in masks:  # `Recurrent` skips the steps at either end that are all padding.
            begin, end = UnpaddedSpan(masks.padding)
            steps = tf.range(input_projections.shape[0])[:, None, None]
            is_in_span = (begin <= steps) & (steps < end)
            if "reset" in masks:
                masks.reset &= is_in_span
        states = fused_loop.Run(self._gating, weights.wm, input_projections, state0, masks)
        final = states.Transform(lambda x: x[-1])
        if is_in_span is not None:
            states = states.Transform(lambda x: tensors.ApplyPadding(~is_in_span, x))
        return states, final


class LayerNormalizedLSTMCellSimple(LSTMCellSimple):
    """An LSTM cell that normalises each gate, multiplies it by `ln_scale` and then adds `b`."""

    class Params(LSTMCellSimple.Params):
        layer_norm_epsilon: Positive = 1e-8
        """Added to the variance."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        scale = WeightParams([self._GatesWidth(params)], WeightInit.Constant(1.0))
        self.CreateVariable("ln_scale", scale)

    def _InputBias(self, weights: NestedMap) -> None:
        return None

    def _NormalizeGates(self, weights: NestedMap, preactivations: tf.Tensor) -> tf.Tensor:
        p = self.params
        normal = Normalize(tf.reshape(preactivations, [-1, self.hidden_size]), p.layer_norm_epsilon)
        gates = tf.reshape(normal, [-1, self._GatesWidth(p)]) * weights.ln_scale
        return precision.AddBias(gates, weights.b) if p.enable_lstm_bias else gates


class LayerNormalizedLSTMCell(LSTMCellSimple):
    """As `LayerNormalizedLSTMCellSimple`, but `b` holds the biases, then the scales less 1.

    So `bias_init` sets both, and `enable_lstm_bias=False` removes both.
    """

    class Params(LSTMCellSimple.Params):
        layer_norm_epsilon: Positive = 1e-8
        """Added to the variance."""

    _VECTORS_IN_BIAS = 2

    def _InputBias(self, weights: NestedMap) -> None:
        return None

    def _NormalizeGates(self, weights: NestedMap, preactivations: tf.Tensor) -> tf.Tensor:
        p = self.params
        normal = Normalize(tf.reshape(preactivations, [-1, self.hidden_size]), p.layer_norm_epsilon)
        gates = tf.reshape(normal, [-1, self._GatesWidth(p)])
        if not p.enable_lstm_bias:
            return gates
        bias, scale = tf.split(weights.b, 2)
        return gates * (1 + scale) + bias
