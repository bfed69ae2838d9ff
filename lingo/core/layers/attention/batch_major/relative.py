"""Attention with an embedding of each distance, and making a Transformer's attention relative."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.tshape import Shape
from lingo.core.layers.attention import kernel, masks
from lingo.core.layers.attention.batch_major.local import LocalSelfAttention, LocalSelfAttentionXL
from lingo.core.layers.attention.batch_major.multi_headed import MultiHeadedAttention
from lingo.core.layers.attention.batch_major.sublayer import TransformerAttentionLayer
from lingo.core.layers.attention.batch_major.transformer import TransformerLayer
from lingo.core.layers.attention.batch_major.xl import MultiHeadedAttentionXL
from lingo.core.layers.positions import RelativePositionalEmbeddingLayer
from lingo.core.params import REQUIRED, CopyFieldsTo, ParamsError, Size
from lingo.core.params.nested_map import NestedMap


class MultiHeadedAttentionRPE(MultiHeadedAttention):
    """Adds an embedding of its distance from the query to each key and value (Shaw, 2018)."""

    class Params(MultiHeadedAttention.Params):
        rel_pos_radius: Size = REQUIRED
        """Distances beyond this share an embedding."""
        rel_pos_emb_dim: Size | None = None
        """The width of the embeddings, which are then projected. None is that of all heads."""
        skip_value_emb: bool = False
        """Adds to the keys only."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, width = self.params, params.num_heads * self.dim_per_head
        embedding = RelativePositionalEmbeddingLayer.Params(
            radius=p.rel_pos_radius, dim=p.rel_pos_emb_dim or width
        )
        projection = p.proj_tpl.Copy().Set(
            input_dim=embedding.dim,
            num_heads=p.num_heads,
            dim_per_head=self.dim_per_head,
            use_bias=False,
        )
        for role in ("key",) if p.skip_value_emb else ("key", "value"):
            self.CreateChild(f"{role}_emb", embedding)
            if embedding.dim != width:
                self.CreateChild(f"{role}_pos_proj", projection)

    def _Table(self, theta: NestedMap, role: str) -> tf.Tensor:
        """Returns the `[distances, heads, dim]` embeddings, for distances in ±`rel_pos_radius`."""
        p, embedding, projection = self.params, f"{role}_emb", f"{role}_pos_proj"
        distances = tf.range(-p.rel_pos_radius, p.rel_pos_radius + 1)
        table = self._children[embedding].FProp(theta[embedding], distances)
        if projection in self._children:
            return self._children[projection].FProp(theta[projection], table)
        return tf.reshape(table, [-1, p.num_heads, self.dim_per_head])

    def _Distances(self, position: tf.Tensor, source_length: int | tf.Tensor) -> tf.Tensor:
        """Returns each query's distance to each key, one-hot.

        The shape is `[batch or 1, target, source, distances]`.
        """
        radius = self.params.rel_pos_radius
        distance = position[:, :, None] - tf.range(source_length)
        row = tf.clip_by_value(distance, -radius, radius) + radius
        return tf.one_hot(row, 2 * radius + 1, dtype=self.fprop_dtype)

    def _PositionBias(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        position: tf.Tensor,
        source_length: int | tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        query, other_bias = super()._PositionBias(theta, query, position, source_length)
        by_distance = tf.einsum("btnh,dnh->btnd", query, self._Table(theta, "key"))
        bias = tf.matmul(by_distance, self._Distances(position, source_length), transpose_b=True)
        bias = tf.transpose(bias, [0, 2, 1, 3])
        return query, bias if other_bias is None else bias + other_bias

    def _Attend(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        mask: masks.Mask,
        attend: Callable[..., tuple[tf.Tensor, tf.Tensor]] = kernel.Attend,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if self.params.skip_value_emb:
            return super()._Attend(theta, query, key, value, mask, attend)

        def AttendWithEmbeddings(*args: Any, **options: Any) -> tuple[tf.Tensor, tf.Tensor]:
            context, probs = attend(*args, **options)
            distances = self._Distances(mask.query_position, shapes.GetShape(key)[2])
            by_distance = tf.matmul(tf.transpose(probs, [0, 2, 1, 3]), distances)
            table = self._Table(theta, "value")[::-1]  # Lingvo stores it in the opposite order.
            return context + tf.einsum("btnd,dnh->bnth", by_distance, table), probs

        return super()._Attend(theta, query, key, value, mask, AttendWithEmbeddings)

    @classmethod
    def FPropMeta(  # type: ignore[override]
        cls, p: Params, query: Shape, key: Shape, value: Shape, *unused: Shape | None
    ) -> NestedMap:
        meta = super().FPropMeta(p, query, key, value)
        width = p.num_heads * p.dim_per_head if p.dim_per_head else p.hidden_dim
        each = 2 * query[:2].size * (2 * p.rel_pos_radius + 1) * (width + p.num_heads * key[1])
        meta.flops += each if p.skip_value_emb else 2 * each
        return meta


_RELATIVE: dict[tuple[type, str], type[MultiHeadedAttention]] = {
    (MultiHeadedAttention, "transformer_xl"): MultiHeadedAttentionXL,
    (MultiHeadedAttention, "rpe"): MultiHeadedAttentionRPE,
    (LocalSelfAttention, "transformer_xl"): LocalSelfAttentionXL,
}


def UseRelativeAttentionInTransformerLayer(
    transformer_params: TransformerLayer.Params,
    rel_pos_emb_dim: int,
    atten_type: Literal["transformer_xl", "rpe"] = "transformer_xl",
) -> TransformerLayer.Params:
    """Returns a copy of a `TransformerLayer`'s params that has relative self-attention.

    The self-attention becomes a `MultiHeadedAttentionXL` or `LocalSelfAttentionXL`. With `rpe` it
    becomes a `MultiHeadedAttentionRPE`, whose `rel_pos_radius` the caller must set. If it is
    relative already, only `rel_pos_emb_dim` changes.
    """
    if atten_type not in ("transformer_xl", "rpe"):
        raise ParamsError(f"Relative attention type: {atten_type} unsupported.")
    p, self_atten = _WithOwnSelfAttention(transformer_params)
    atten = self_atten.atten_tpl
    if atten.cls not in _RELATIVE.values():
        if (atten.cls, atten_type) not in _RELATIVE:
            raise ParamsError(f"Unsupported attention: {atten.cls.__name__} has no {atten_type}.")
        atten = CopyFieldsTo(atten, _RELATIVE[atten.cls, atten_type].Params())
    self_atten.atten_tpl = atten.Set(rel_pos_emb_dim=rel_pos_emb_dim)
    return p


def ClearRelativeAttentionInTransformerLayer(
    transformer_params: TransformerLayer.Params,
) -> TransformerLayer.Params:
    """A copy of a `TransformerLayer`'s params, with plain self-attention in place of relative."""
    p, self_atten = _WithOwnSelfAttention(transformer_params)
    atten = self_atten.atten_tpl
    plain_classes = {relative: plain for (plain, _), relative in _RELATIVE.items()}
    if atten.cls not in plain_classes:
        raise ParamsError(f"Unsupported attention params: {atten.cls.__name__} is not relative.")
    plain = plain_classes[atten.cls].Params()  # type: ignore[attr-defined]
    relative_only = set(atten.GetKeys()) - set(plain.GetKeys())
    self_atten.atten_tpl = CopyFieldsTo(atten, plain, skip=relative_only)
    return p


def _WithOwnSelfAttention(
    given: TransformerLayer.Params,
) -> tuple[TransformerLayer.Params, TransformerAttentionLayer.Params]:
    """Returns a copy of the params, and the copy's self-attention template.

    That template can be changed without affecting the cross-attention.
    """
    if not issubclass(given.cls, TransformerLayer):
        raise ParamsError(f"Unsupported input transformer layer: {given.cls.__name__}.")
    p = given.Copy()
    p.tr_self_atten_tpl = p.tr_self_atten_tpl or p.tr_atten_tpl.Copy()
    return p, p.tr_self_atten_tpl
