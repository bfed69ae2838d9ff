"""Encoders of spectrograms: a Conformer, one that streams, and Listen-Attend-Spell's listener."""

from __future__ import annotations

import abc
from typing import Any

import tensorflow as tf

from lingo.core import left_out
from lingo.core.base import shapes, tensors
from lingo.core.base.initializers import WeightInit
from lingo.core.base.layer import BaseLayer
from lingo.core.layers.conformer import ConformerLayer
from lingo.core.layers.convolution.time_padded import Conv2DLayerWithPadding
from lingo.core.layers.dense import FCLayer
from lingo.core.layers.dropout import DropoutLayer, DropoutRate
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.layers.recurrent.lstm import LSTMCellSimple
from lingo.core.layers.recurrent.rnn_layers import StackedBiFRNNLayerByLayer
from lingo.core.params import Count, ParamsError, Size
from lingo.core.params.nested_map import NestedMap

__all__ = ["BaseEncoder", "ConformerEncoder", "Listener", "StreamingEncoder"]
left_out.ExplainIn(__name__)

_BRANCH_SCALE = 0.5  # Each block ends in a norm, after which large branches would drown the audio.


class BaseEncoder(BaseLayer):
    """Shortens a spectrogram by strided convolutions. A subclass implements `_Transform`."""

    class Params(BaseLayer.Params):
        input_dim: Size = 80
        """The bins of the spectrogram. The task sets it."""
        conv_channels: list[Size] = [32, 32]
        """The channels of each 3x3 convolution. Each halves the frames and the bins."""
        model_dim: Size = 144
        """The width of the outputs."""
        num_layers: Size = 4
        """How many layers follow the convolutions."""
        dropout_prob: DropoutRate = 0.1
        """Dropout on their input, and on what each of them adds."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        channels = [1, *p.conv_channels]
        self.stride = 1 << len(p.conv_channels)
        conv = Conv2DLayerWithPadding.Params(filter_stride=(2, 2), bias=True)
        pairs = zip(channels, p.conv_channels, strict=False)
        self.CreateChildren("conv", [conv.Copy().Set(filter_shape=(3, 3, *n)) for n in pairs])
        self._width = -(-p.input_dim // self.stride) * channels[-1]
        projection = FCLayer.Params(input_dim=self._width, output_dim=p.model_dim)
        self.CreateChild("projection", projection.Set(activation="NONE"))
        self.CreateChild("norm", LayerNorm.Params(input_dim=p.model_dim))
        self.CreateChild("dropout", DropoutLayer.Params(keep_prob=1 - p.dropout_prob))

    def CountFrames(self, frames: int) -> int:
        """Returns the number of output frames for this number of input frames."""
        return -(-frames // self.stride)

    def FProp(self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor) -> NestedMap:
        """Encodes `[batch, time, input_dim, 1]`, whose `[batch, time]` padding comes last.

        Returns:
            `features`, `[batch, frames, model_dim]`, and `paddings`, `[batch, frames]`.
        """
        x, paddings = self._Subsample(theta, inputs, paddings)
        return NestedMap(features=self._Transform(theta, x, paddings), paddings=paddings)

    def _Subsample(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Frame i of the result is made of the `2 * stride - 1` inputs from `i * stride` on."""
        x = self.CheckInput(inputs, "inputs", ["batch", "time", "input_dim", 1])
        paddings = self.CheckPaddings(paddings, "paddings", ["batch", "time"])
        # Otherwise the strided windows' positions would depend on the length of the batch.
        spare = (self.stride - shapes.GetShape(x)[1] % self.stride) % self.stride
        x = tf.pad(x, [[0, 0], [0, spare], [0, 0], [0, 0]])
        paddings = tf.pad(paddings, [[0, 0], [0, spare]], constant_values=1)
        for conv, weights in zip(self.conv, theta.conv, strict=True):
            x = tf.nn.relu(conv.FProp(weights, x, paddings)[0])
            paddings = paddings[:, ::2]
        x = tensors.ApplyPadding(paddings, tf.reshape(x, [*shapes.GetShape(x, 2), self._width]))
        x = self.norm.FProp(theta.norm, self.projection.FProp(theta.projection, x))
        return self.dropout.FProp(theta.dropout, x), paddings

    @abc.abstractmethod
    def _Transform(self, theta: NestedMap, x: tf.Tensor, paddings: tf.Tensor) -> tf.Tensor:
        """`[batch, frames, model_dim]` to the same shape."""


class ConformerEncoder(BaseEncoder):
    """Conformer blocks (Gulati et al., 2020), with layer norm in place of batch norm."""

    class Params(BaseEncoder.Params):
        num_heads: Size = 4
        """The number of self-attention heads."""
        kernel_size: Size = 15
        """How many frames the depthwise convolution sees."""
        hidden_dim: Count = 0
        """The width within the feed-forward layers. 0 is four times `model_dim`."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChildren("blocks", [self._Block(n) for n in range(self.params.num_layers)])

    def _Block(self, index: int, **options: Any) -> ConformerLayer.Params:
        """The params of a block. `options` are further arguments of `CommonParams`."""
        p = self.params
        block = ConformerLayer.CommonParams(
            input_dim=p.model_dim,
            atten_num_heads=p.num_heads,
            kernel_size=p.kernel_size,
            fflayer_hidden_dim=p.hidden_dim or 4 * p.model_dim,
            conv_norm_layer_tpl=LayerNorm.Params(),
            **options,
        ).Set(dropout_prob=None, params_init=WeightInit.Xavier(_BRANCH_SCALE))
        # Masks within the branches are four times as large, or more, and slow to draw.
        for branch in (block.fflayer_start_tpl, block.trans_atten_tpl, block.fflayer_end_tpl):
            assert branch is not None
            branch.Set(residual_dropout_prob=p.dropout_prob)
        assert block.lconv_tpl is not None
        block.lconv_tpl.Set(dropout_prob=p.dropout_prob)
        return block

    def _Transform(self, theta: NestedMap, x: tf.Tensor, paddings: tf.Tensor) -> tf.Tensor:
        frames = NestedMap(features=x, paddings=paddings)
        for block, weights in zip(self.blocks, theta.blocks, strict=True):
            frames = block.FProp(weights, frames)
        return frames.features


class StreamingEncoder(ConformerEncoder):
    """Causal Conformer blocks with local attention, which can also take their input in chunks."""

    class Params(ConformerEncoder.Params):
        left_context: Size = 16
        """How many frames back each block's attention sees, counting the current one."""
        right_context: Count = 3
        """How many frames ahead the blocks see in all. They share them out evenly."""

    def _Block(self, index: int, **options: Any) -> ConformerLayer.Params:
        p = self.params
        each, spare = divmod(p.right_context, p.num_layers)
        return super()._Block(
            index,
            is_causal=True,
            atten_left_context=p.left_context,
            atten_right_context=each + (index < spare),
            **options,
        )

    def zero_state(self, batch_size: int) -> NestedMap:
        """The state before a stream's first frame."""
        return NestedMap(blocks=[block.zero_state(batch_size) for block in self.blocks])

    def StreamStep(
        self, theta: NestedMap, inputs: tf.Tensor, state0: NestedMap
    ) -> tuple[NestedMap, NestedMap]:
        """`FProp` on the next frames of a stream. Returns its result and the next state.

        For n frames it takes `(n + 1) * stride - 1` inputs, the last `stride - 1` of which also
        start the next call. The results lag by `right_context` frames, which are padding at first.
        """
        x, paddings = self._Subsample(theta, inputs, tf.zeros_like(inputs[:, :, 0, 0]))
        if self.stride > 1:  # The last frame lacks some of its inputs.
            x, paddings = x[:, :-1], paddings[:, :-1]
        states = []
        for block, weights, state in zip(self.blocks, theta.blocks, state0.blocks, strict=True):
            frames = NestedMap(features=x, paddings=paddings)
            x, paddings, state = block.StreamStep(weights, frames, state)
            states.append(state)
        return NestedMap(features=x, paddings=paddings), NestedMap(blocks=states)


class Listener(BaseEncoder):
    """Bidirectional LSTMs (Chan et al., 2016). The convolutions take the place of the pyramid."""

    def __init__(self, params: BaseEncoder.Params) -> None:
        super().__init__(params)
        p = self.params
        if p.model_dim % 2:
            raise ParamsError(f"model_dim must be even, for two directions, not {p.model_dim}.")
        cell = LSTMCellSimple.Params(
            num_input_nodes=p.model_dim, num_output_nodes=p.model_dim // 2, forget_gate_bias=1.0
        )
        stack = StackedBiFRNNLayerByLayer.Params(num_layers=p.num_layers, cell_tpl=cell)
        stack.dropout.keep_prob = 1 - p.dropout_prob
        self.CreateChild("rnn", stack)

    def _Transform(self, theta: NestedMap, x: tf.Tensor, paddings: tf.Tensor) -> tf.Tensor:
        x = self.rnn.FProp(theta.rnn, tf.transpose(x, [1, 0, 2]), tf.transpose(paddings)[..., None])
        return tf.transpose(x, [1, 0, 2])
