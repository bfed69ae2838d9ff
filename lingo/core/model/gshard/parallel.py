"""A layer whose attention and feed-forward network read the same input, and add their results."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from lingo.core.base import shapes, tensors
from lingo.core.base.initializers import WeightInit
from lingo.core.base.tshape import Shape
from lingo.core.devices import sharding
from lingo.core.layers.dense import Project
from lingo.core.layers.experts.layer import FanInUniform
from lingo.core.model.gshard.attention import BaseAttention
from lingo.core.model.gshard.builder import RequireMultiple
from lingo.core.model.gshard.parts import Context, Gate, Norm, Part
from lingo.core.params import REQUIRED, ParamsError, Size
from lingo.core.params.nested_map import NestedMap


class Convolution(Part):
    """Σ w_d ⊙ x[t - d], along the row and so across the borders of packed segments."""

    class Params(Part.Params):
        dim: Size = 0
        """The width of the inputs."""
        kernel_size: Size = 0
        """The number of taps."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        for tap in range(params.kernel_size):
            init = WeightInit.Constant(0.5 / params.kernel_size if tap else 0.5)
            self._CreateWeight(f"w_{tap}/scale", [params.dim], init, None)

    def InitStates(self, batch: int | tf.Tensor, length: int | tf.Tensor) -> NestedMap:
        p = self.params
        return NestedMap(recent=tf.zeros([batch, p.kernel_size - 1, p.dim], self.fprop_dtype))

    def FProp(
        self, theta: NestedMap, x: tf.Tensor, context: Context, state: NestedMap
    ) -> tuple[tf.Tensor, NestedMap]:
        """Convolves `[batch, time, dim]`. Returns the outputs and the next state."""
        reach, time = self.params.kernel_size - 1, shapes.GetShape(x)[1]
        if context.time_step is None:
            extended = tf.pad(x, [[0, 0], [reach, 0], [0, 0]])
        else:
            extended = tf.concat([state.recent, x], 1)
            taken = tf.reduce_sum(tf.cast(context.paddings <= 0, tf.int32), 1, keepdims=True)
            state = NestedMap(recent=tf.gather(extended, taken + tf.range(reach), batch_dims=1))
        taps = (
            theta[f"w_{tap}"].scale * extended[:, reach - tap : reach - tap + time, :]
            for tap in range(reach + 1)
        )
        return sum(taps), state


class _ConvolvedNorm(Norm):
    """A norm with a convolution in place of its scale."""

    class Params(Norm.Params):
        has_scale: bool = False
        conv: Convolution.Params = REQUIRED
        """The convolution, which the block runs."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("conv", params.conv)


class ParallelBlock(BaseAttention):
    """x + (attention(y) + feed_forward(y)) / √2, where y is norm(x).

    A convolution, if there is one, follows the norm and the gate's activation.
    """

    class Params(BaseAttention.Params):
        gate: Gate = REQUIRED
        """The activation of the feed-forward network's gate."""
        conv_kernel_size: Size | None = None
        """The taps of both convolutions."""
        segments: Size = 1
        """A matrix's pieces are each cut into this many, and interleaved."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, b, ff_dim = self.params, self.builder.params, self.builder.ff_dim
        if not b.attention_combine_dims:
            raise ParamsError("parallel_ffn needs builder.attention_combine_dims.")
        self._pieces: dict[str, tuple[list[str], int]] = {}
        for name, (heads, init, (m, h, _)) in self._Projections().items():
            size = heads * self.builder.head_dim
            if name == "wo":
                self._CreatePieces("get_w_out/atten_wo", size, init, [h, m])
            else:
                self._CreatePieces(f"get_w_in/{name}", size, init, [m, h])
        for name in ("wi0", "wi1"):
            self._CreatePieces(f"get_w_in/{name}", ff_dim, FanInUniform(b.model_dim), b.mh_wi_split)
        self._CreatePieces("get_w_out/ffw_wo", ff_dim, FanInUniform(ff_dim), b.hm_wo_split)
        if p.conv_kernel_size:
            conv = Convolution.Params(builder=b, kernel_size=p.conv_kernel_size)
            self.CreateChild("ln", _ConvolvedNorm.Params(builder=b, conv=conv.Set(dim=b.model_dim)))
            self.CreateChild("conv", conv.Copy().Set(dim=ff_dim))
        else:
            self.CreateChild("ln", Norm.Params(builder=b))
        self._CreateDropout("dropout", b.dropout_rate)

    def _CreatePieces(
        self, name: str, size: int, init: WeightInit, split: Sequence[int] | None
    ) -> None:
        """Creates a weight of width `size` in pieces, each up to `proj_weight_hdim` heads wide."""
        b, axis = self.builder.params, int(name.startswith("get_w_in/"))
        heads = b.Get("proj_weight_hdim")
        piece = min(size, heads * self.builder.head_dim)
        RequireMultiple(f"the width of {name}", size, "proj_weight_hdim heads", piece)
        if piece < size:
            segments = self.params.segments
            RequireMultiple("proj_weight_hdim", heads, "hidden_dim_reshape_segments", segments)
        names = [f"{name}_{index}" for index in range(size // piece)]
        for one in names:
            self._CreateWeight(
                one, [b.model_dim, piece] if axis else [piece, b.model_dim], init, split
            )
        self._pieces[name.partition("/")[2]] = [one.replace("/", ".") for one in names], axis

    def Join(self, theta: NestedMap) -> NestedMap:
        """Returns `theta` as `FProp` needs it, with each matrix's pieces joined under `joined`."""
        width, segments = self.builder.params.model_dim, self.params.segments
        joined = NestedMap()
        for name, (keys, axis) in self._pieces.items():
            pieces = [theta.GetItem(key) for key in keys]
            cut, whole = (
                ([width, segments, -1], [width, -1]) if axis else ([segments, -1], [-1, width])
            )
            if len(pieces) > 1:
                pieces = [tf.reshape(tf.concat([tf.reshape(w, cut) for w in pieces], -1), whole)]
            joined[name.removeprefix("atten_")] = pieces[0]
        return NestedMap(theta, joined=joined)

    def InitStates(self, batch: int | tf.Tensor, length: int | tf.Tensor) -> NestedMap:
        state = NestedMap(atten=super().InitStates(batch, length))
        if self.params.conv_kernel_size:
            state.ln = self.ln.conv.InitStates(batch, length)
            state.gate = self.conv.InitStates(batch, length)
        return state

    def FProp(
        self, theta: NestedMap, x: tf.Tensor, context: Context, state: NestedMap
    ) -> tuple[tf.Tensor, NestedMap]:
        """Transforms `[batch, time, model_dim]`. Returns the outputs and the next state."""
        p, b, w, new = self.params, self.builder.params, theta.joined, NestedMap()
        x = tensors.ApplyPadding(context.paddings, x)
        y = self.ln.FProp(theta.ln, x)
        if p.conv_kernel_size:
            y, new.ln = self.ln.conv.FProp(theta.ln.conv, y, context, state.Get("ln"))
        attended, new.atten = self._Attend(theta, w, y, context, state.Get("atten"))
        gate, hidden = (sharding.Split(Project(y, wi), b.blh_split) for wi in (w.wi0, w.wi1))
        gate = p.gate(gate)
        if p.conv_kernel_size:
            gate, new.gate = self.conv.FProp(theta.conv, gate, context, state.Get("gate"))
        feed_forward = Project(self.dropout.FProp(theta.dropout, gate * hidden), w.ffw_wo)
        result = self.dropout.FProp(theta.dropout, (attended + feed_forward) * 2**-0.5)
        return sharding.Split(x + result, b.blm_split), new

    @classmethod
    def FPropMeta(cls, p: Part.Params, x: Shape, *unused: object) -> NestedMap:
        flops = super().FPropMeta(p, x).flops + 6 * x.size * p.builder.Get("ff_dim")
        return NestedMap(flops=flops, out_shapes=(x,))
