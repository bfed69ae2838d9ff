"""Long short-term memory."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.layers.dense import Project
from lingo.core.layers.layer_norm import Normalize
from lingo.core.layers.recurrent.cell import GatedCell
from lingo.core.params import Positive
from lingo.core.params.nested_map import NestedMap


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

        _UNSUPPORTED = {
            **dict.fromkeys(["apply_pruning", "apply_pruning_to_projection"], False),
            **dict.fromkeys(["gradient_pruning", "no_wm_if_compress", "deterministic"], False),
            "pruning_hparams_dict": None,
        }

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        width = self._GatesWidth(p)
        self.CreateVariable("wm", WeightParams([p.num_input_nodes + p.num_output_nodes, width]))
        if p.num_hidden_nodes:
            self.CreateVariable("w_proj", WeightParams([p.num_hidden_nodes, p.num_output_nodes]))
        if p.enable_lstm_bias:
            self.CreateVariable("b", WeightParams([width], p.bias_init))

    @property
    def num_gates(self) -> int:
        """The number of gates, counting the candidate."""
        return self._GatesWidth(self.params) // self.hidden_size

    @classmethod
    def _GatesWidth(cls, p: Params) -> int:
        gates = 3 if p.couple_input_forget_gates else 4
        return gates * (p.num_hidden_nodes or p.num_output_nodes)

    def _Split(self, weights: NestedMap, x: tf.Tensor) -> tuple[NestedMap, NestedMap]:
        p = self.params
        w_x, w_m = tf.split(weights.wm, [p.num_input_nodes, p.num_output_nodes])
        gates = Project(x, w_x, self._InputBias(weights))
        return NestedMap(weights, wm=w_m), NestedMap(gates=gates)

    def _InputBias(self, weights: NestedMap) -> tf.Tensor | None:
        """The bias, if it can be added to the input's share and so outside the loop."""
        return weights.get("b")

    def _Gates(self, weights: NestedMap, mixed: tf.Tensor) -> tf.Tensor:
        """What becomes of the sum of the input's and the state's shares, before it is split."""
        return mixed

    def _Advance(self, weights: NestedMap, state0: NestedMap, share: NestedMap) -> NestedMap:
        p = self.params
        gates = self._Gates(weights, share.gates + tf.matmul(state0.m, weights.wm))
        candidate, *input_gate, forget, output = tf.split(gates, self.num_gates, 1)
        kept = tf.sigmoid(forget + p.forget_gate_bias if p.forget_gate_bias else forget)
        let_in = tf.sigmoid(input_gate[0]) if input_gate else 1 - kept
        c = self._Clip(kept * state0.c + let_in * tf.tanh(candidate))
        m = tf.sigmoid(output) * (tf.tanh(c) if p.output_nonlinearity else c)
        return NestedMap(c=c, m=tf.matmul(m, weights.w_proj) if p.num_hidden_nodes else m)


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

    def _Gates(self, weights: NestedMap, mixed: tf.Tensor) -> tf.Tensor:
        p = self.params
        normal = Normalize(tf.reshape(mixed, [-1, self.hidden_size]), p.layer_norm_epsilon)
        gates = tf.reshape(normal, [-1, self._GatesWidth(p)]) * weights.ln_scale
        return tf.nn.bias_add(gates, weights.b) if p.enable_lstm_bias else gates
