"""Transformer-XL's relative attention."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.tshape import Shape
from lingo.core.layers.attention import masks
from lingo.core.layers.attention.batch_major.multi_headed import MultiHeadedAttention
from lingo.core.layers.positions import PositionalEmbeddingLayer
from lingo.core.params import REQUIRED, Size
from lingo.core.params.nested_map import NestedMap


class MultiHeadedAttentionXL(MultiHeadedAttention):
    """Attention whose logits are (q + `u`)·k + (q + `v`)·r (Dai et al., 2019).

    q is the scaled query, and r a projection of the sinusoids of its distance from the key.
    """

    class Params(MultiHeadedAttention.Params):
        rel_pos_emb_dim: Size = REQUIRED
        """The width of the sinusoids, which must be even."""
        skip_term_b: bool = False
        """Leaves out q·r, so that only `v`·r depends on the distance."""

        _UNSUPPORTED = {"pos_atten_logits_tpl": None}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, dim = self.params, self.dim_per_head
        self.CreateChild(
            "pos_emb", PositionalEmbeddingLayer.Params(embedding_dim=p.rel_pos_emb_dim)
        )
        projection = p.proj_tpl.Copy().Set(
            input_dim=p.rel_pos_emb_dim, num_heads=p.num_heads, dim_per_head=dim, use_bias=False
        )
        self.CreateChild("pos_proj", projection)
        for name in ("u", "v"):
            self.CreateVariable(name, WeightParams([p.num_heads, dim], WeightInit.Constant(0.0)))

    def _Locate(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        position: tf.Tensor | None,
        source_length: int | tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        query, other_bias = super()._Locate(theta, query, position, source_length)
        batch, target = shapes.GetShape(query, 2)
        # Each distance is projected once, and not once for each pair. A step sees no later key.
        least, most = (
            (1 - source_length, target - 1) if position is None else (0, source_length - 1)
        )
        position = masks.Positions(target) if position is None else position
        index = tf.maximum(position[:, :, None] - tf.range(source_length) - least, 0)
        sinusoids = self.pos_emb.FPropWithPosition(theta.pos_emb, tf.range(least, most + 1))
        r = self.pos_proj.FProp(theta.pos_proj, sinusoids)
        if self.params.skip_term_b:
            bias = tf.gather(tf.reduce_sum(theta.v * r, -1), index)
        else:
            by_distance = tf.einsum("btnh,rnh->btrn", query + theta.v, r)
            index = tf.broadcast_to(index, [batch, target, source_length])
            bias = tf.gather(by_distance, index, batch_dims=2)
        bias = tf.transpose(bias, [0, 3, 1, 2])
        return query + theta.u, bias if other_bias is None else bias + other_bias

    @classmethod
    def FPropMeta(  # type: ignore[override]
        cls, p: Params, query: Shape, key: Shape, value: Shape, *unused: Shape | None
    ) -> NestedMap:
        meta = super().FPropMeta(p, query, key, value)
        width = p.num_heads * p.dim_per_head if p.dim_per_head else p.hidden_dim
        queries = 1 if p.skip_term_b else query[:2].size
        meta.flops += 2 * (query[1] + key[1] - 1) * width * (p.rel_pos_emb_dim + queries)
        return meta
