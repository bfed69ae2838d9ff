"""The convolutional LSTM."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import precision, tensors
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.shapes import Axis, InputError
from lingo.core.layers import convolution_ops
from lingo.core.layers.recurrent.cell import Clip, RNNCell, ZoneOut
from lingo.core.params import ParamsError, Positive, Probability, Size
from lingo.core.params.nested_map import NestedMap


class ConvLSTMCell(RNNCell):
    """An LSTM over pictures, whose gates are a SAME convolution of `[x, m]` (Shi et al., 2015)."""

    class Params(RNNCell.Params):
        inputs_shape: list[Size | None] = [None, None, None, None]
        """`[None, height, width, channels]` of the inputs."""
        cell_shape: list[Size | None] = [None, None, None, None]
        """The same of `c` and `m`, which may differ in the channels only."""
        filter_shape: list[Size | None] = [None, None]
        """The filter's height and width."""
        cell_value_cap: Positive | None = 10.0
        """`c` is clipped to plus or minus this."""
        output_nonlinearity: bool = True
        """False leaves out the tanh of `c`."""
        zo_prob: Probability = 0.0
        """Zoneout: the chance that an entry of the state stays as it was. Evaluation blends."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        inputs, cell, window = (
            [size for size in shape if size]
            for shape in (p.inputs_shape[1:], p.cell_shape[1:], p.filter_shape)
        )
        if (len(inputs), len(cell), len(window)) != (3, 3, 2) or inputs[:2] != cell[:2]:
            raise ParamsError(
                "inputs_shape and cell_shape must be [None, height, width, channels], with the "
                "same height and width, and filter_shape must be [height, width]."
            )
        self._input_sizes, self._cell_sizes = inputs, cell
        self.CreateVariable("wm", WeightParams([*window, inputs[2] + cell[2], 4 * cell[2]]))
        self.CreateVariable("b", WeightParams([4 * cell[2]], WeightInit.Constant(0.0)))

    @property
    def output_size(self) -> list[int]:
        """The height, width and channels of `m`."""
        return list(self._cell_sizes)

    @property
    def hidden_size(self) -> list[int]:
        """The height, width and channels of `c`."""
        return list(self._cell_sizes)

    @property
    def _input_axes(self) -> list[Axis]:
        height, width, _ = self._input_sizes
        return [("height", height), ("width", width), "channels"]

    def _TakesNoise(self, key: str) -> bool:
        return True

    def zero_state(self, theta: NestedMap, batch_size: tf.Tensor | int) -> NestedMap:
        """`c` and `m`, each of `cell_shape`."""
        shape = [batch_size, *self._cell_sizes]
        return NestedMap(c=self._StartingState(shape), m=self._StartingState(shape))

    def GetOutput(self, state: NestedMap) -> tf.Tensor:
        return state.m

    def FProp(
        self, theta: NestedMap, state0: NestedMap, inputs: NestedMap
    ) -> tuple[NestedMap, NestedMap]:
        """As `RNNCell.FProp`, where `inputs.act` joins to `inputs_shape` along the channels."""
        p = self.params
        if not isinstance(inputs.get("act"), list | tuple):
            raise InputError("inputs.act must be a list.")
        x = self.CheckInput(tf.concat(inputs.act, -1), "inputs.act", ["batch", *self._input_sizes])
        axes: list[Axis] = [("batch", x.shape[0]), *self._cell_sizes]
        state0 = NestedMap({k: self.CheckInput(state0.get(k), f"state0.{k}", axes) for k in "cm"})
        if p.reset_cell_state:
            is_new = (
                tf.reshape(self.CheckPaddings(inputs.reset_mask, "reset_mask", [...]), [-1]) < 1
            )
            state0 = state0.Transform(lambda old: tensors.ApplyPadding(is_new, old))
        padding = tf.reshape(self.CheckPaddings(inputs.get("padding", 0), "padding", [...]), [-1])
        both = tf.concat([tensors.ApplyPadding(padding, x), state0.m], -1)
        gates = convolution_ops.Convolve(both, theta.wm, [1, 1], [1, 1], "SAME")
        gates = precision.AddBias(gates, theta.b)
        candidate, input_gate, forget_gate, output = tf.split(gates, 4, -1)
        c = tf.sigmoid(forget_gate) * state0.c + tf.sigmoid(input_gate) * tf.tanh(candidate)
        c = Clip(c, p.cell_value_cap)
        state1 = NestedMap(c=c, m=tf.sigmoid(output) * (tf.tanh(c) if p.output_nonlinearity else c))
        for key, old in state0.items():
            new = ZoneOut(self, p.zo_prob, old, state1[key])
            state1[key] = tensors.ApplyPadding(padding, new, old)
        return state1, NestedMap()
