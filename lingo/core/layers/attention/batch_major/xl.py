"""Transformer-XL's relative attention."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import precision, shapes
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.tshape import Shape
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

    def _PositionBias(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        position: tf.Tensor,
        source_length: int | tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns q + `u`, to multiply by the keys, and (q + `v`)·r, to add to the logits."""
        query, other_bias = super()._PositionBias(theta, query, position, source_length)
        target = shapes.GetShape(query)[1]
        # Each distance is projected once, and not once for each pair that it separates.
        distance = position[:, -1:] - tf.range(target + source_length)
        sinusoids = self.pos_emb.FPropWithPosition(theta.pos_emb, distance)
        r = tf.transpose(self.pos_proj.FProp(theta.pos_proj, sinusoids), [0, 2, 3, 1])
        if self.params.skip_term_b:
            by_distance = tf.tile(precision.MatMul(theta.v[:, None], r), [1, 1, target, 1])
        else:
            by_distance = precision.MatMul(tf.transpose(query + theta.v, [0, 2, 1, 3]), r)
        bias = _RelativeShift(by_distance, source_length)
        return query + theta.u, bias if other_bias is None else bias + other_bias

    @classmethod
    def FPropMeta(  # type: ignore[override]
        cls, p: Params, query: Shape, key: Shape, value: Shape, *unused: Shape | None
    ) -> NestedMap:
        meta = super().FPropMeta(p, query, key, value)
        width = p.num_heads * p.dim_per_head if p.dim_per_head else p.hidden_dim
        queries = 1 if p.skip_term_b else query[:2].size
        meta.flops += 2 * (query[1] + key[1]) * width * (p.rel_pos_emb_dim + queries)
        return meta


def _RelativeShift(x: tf.Tensor, source: int | tf.Tensor) -> tf.Tensor:
    """Transformer-XL's relative shift: `y[..., t, s] = x[..., t, target - 1 - t + s]`.

    `x` is `[batch, heads, target, target + source]`. Reshaping it to rows that are one entry
    shorter shifts each row against the one before, with no gather.
    """
    batch, heads, target, width = shapes.GetShape(x)
    flat = tf.reshape(x, [batch, heads, target * width])[..., target - 1 : -1]
    return tf.reshape(flat, [batch, heads, target, width - 1])[..., :source]
