"""A UniTransformer's causal self-attention."""

from __future__ import annotations

import functools

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit
from lingo.core.base.tshape import Shape
from lingo.core.devices import sharding
from lingo.core.layers.attention import cache, kernel, masks
from lingo.core.layers.attention.batch_major.relative_bias import BucketedRelativeBias
from lingo.core.layers.dense import Project
from lingo.core.model.gshard.parts import Context, Part
from lingo.core.params.nested_map import NestedMap


class BaseAttention(Part):
    """The base of the layers that have attention, however they store their projections.

    The logits are not scaled: the queries' weights start smaller instead.
    """

    def __init__(self, params: Part.Params) -> None:
        super().__init__(params)
        b = self.builder.params
        self._CreateDropout("atten_dropout", b.attention_dropout_prob)
        if b.relative_attention_type:
            heads, buckets = b.attention_num_heads, b.relative_attention_num_buckets
            bias = BucketedRelativeBias.Params(
                num_heads=heads,
                num_buckets=buckets,
                max_distance=b.relative_attention_max_distance,
                params_init=WeightInit.Gaussian((heads * buckets) ** -0.5),
            )
            self.CreateChild("wrb", bias)

    def _Projections(self) -> dict[str, tuple[int, WeightInit, list[int]]]:
        """The heads, initialiser and `[m, h, d]` split of each of attention's four weights."""
        b, width = self.builder, self.builder.params.model_dim
        query_split, key_split = b.HeadSplit(for_keys=False), b.HeadSplit(for_keys=True)
        return {
            "wq": (b.heads, WeightInit.Gaussian((width * b.head_dim) ** -0.5), query_split),
            "wk": (b.kv_heads, WeightInit.Gaussian(width**-0.5), key_split),
            "wv": (b.kv_heads, WeightInit.Gaussian(width**-0.5), key_split),
            "wo": (b.heads, WeightInit.Gaussian((b.heads * b.head_dim) ** -0.5), query_split),
        }

    def InitStates(self, batch: int | tf.Tensor, length: int | tf.Tensor) -> NestedMap:
        shape = [batch, self.builder.kv_heads, length, self.builder.head_dim]
        return cache.EmptyBatchMajor(shape, self.fprop_dtype)

    def _Attend(
        self, theta: NestedMap, w: NestedMap, x: tf.Tensor, context: Context, state: NestedMap
    ) -> tuple[tf.Tensor, NestedMap]:
        """Attention over `[batch, time, model_dim]`, with the four weights in `w` as matrices."""
        b, size = self.builder.params, self.builder.head_dim
        batch, time = shapes.GetShape(x, 2)

        def Heads(matrix: tf.Tensor) -> tf.Tensor:
            heads = tf.reshape(Project(x, matrix), [batch, time, matrix.shape[1] // size, size])
            return sharding.Split(heads, b.qkv_split)

        def Swap(heads: tf.Tensor) -> tf.Tensor:
            return tf.transpose(heads, [0, 2, 1, 3])

        new = NestedMap(key=Heads(w.wk), value=Heads(w.wv))
        if context.time_step is None:
            key, value = Swap(new.key), Swap(new.value)
        else:
            state, key, value = cache.ExtendHeads(state, new, context.time_step)
        bias = None
        if b.relative_attention_type:
            bias = self.wrb.FProp(theta.wrb, context.query_position, context.key_position)
        attended, _ = kernel.Attend(
            Swap(Heads(w.wq)),
            key,
            value,
            # As part of the mask, the bias is added after the cap.
            masks.Mask(per_step_padding=context.per_step_padding, segment_mask=bias),
            logit_cap=b.atten_logit_cap,
            extra_logit=b.attention_extra_logit,
            dropout=functools.partial(self.atten_dropout.FProp, theta.atten_dropout),
        )
        attended = sharding.Split(Swap(attended), b.qkv_split)
        return Project(tf.reshape(attended, [batch, time, w.wo.shape[0]]), w.wo), state

    @classmethod
    def FPropMeta(cls, p: Part.Params, x: Shape, *unused: object) -> NestedMap:
        b = p.builder.Instantiate()
        flops = 4 * x.size * (b.heads + b.kv_heads) * b.head_dim
        flops += kernel.Flops(x[0] * b.heads * x[1] * x[1], b.head_dim)
        return NestedMap(flops=flops, out_shapes=(x,))


class SelfAttention(BaseAttention):
    """Attention with its four weights under `w`."""

    def __init__(self, params: Part.Params) -> None:
        super().__init__(params)
        b, size = self.builder.params, self.builder.head_dim
        for name, (heads, init, split) in self._Projections().items():
            axes = list(zip([b.model_dim, heads, size], split, strict=True))
            if b.attention_combine_dims:
                axes[1:] = [(heads * size, split[1])]
            if name == "wo":
                axes = [*axes[1:], axes[0]]
            shape, split = map(list, zip(*axes, strict=True))
            self._CreateWeight(f"w/{name}", shape, init, split)

    def FProp(
        self, theta: NestedMap, x: tf.Tensor, context: Context, state: NestedMap
    ) -> tuple[tf.Tensor, NestedMap]:
        """Attends over `[batch, time, model_dim]`. Returns the outputs and the next state."""
        width = self.builder.params.model_dim
        matrices = {
            name: tf.reshape(w, [-1, width] if name == "wo" else [width, -1])
            for name, w in theta.w.items()
        }
        return self._Attend(theta, NestedMap(matrices), x, context, state)
