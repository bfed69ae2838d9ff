"""Time-major Transformer layers: Lingvo's `layers_with_attention` module."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers.attention.block import TransformerBlock
from lingo.core.layers.attention.feed_forward import TransformerFeedForwardLayer
from lingo.core.layers.attention.time_major.sublayer import TransformerAttentionLayer
from lingo.core.layers.combinators.children import Meta
from lingo.core.layers.experts import TransformerShardedMoeLayer
from lingo.core.layers.residual import StochasticResidualLayer
from lingo.core.params import Size
from lingo.core.params.nested_map import NestedMap

__all__ = [
    "StochasticResidualLayer",
    "TransformerAttentionLayer",
    "TransformerFeedForwardLayer",
    "TransformerLayer",
    "TransformerShardedMoeLayer",
]


class TransformerLayer(TransformerBlock):
    """Self-attention, optional cross-attention, then feed-forward, on `[time, batch, dim]`."""

    class Params(TransformerBlock.Params):
        source_dim: Size = 0
        """The width of the inputs, and of `aux_vecs`."""
        tr_atten_tpl: TransformerAttentionLayer.Params = TransformerAttentionLayer.Params()
        """The self-attention, and by default the cross-attention."""
        tr_aux_atten_tpl: TransformerAttentionLayer.Params | None = None
        """The cross-attention, if it differs."""
        tr_post_ln_tpl: BaseLayer.Params | None = None
        """A norm for the outputs."""
        is_decoder: bool = False
        """Short for `has_aux_atten` and `mask_self_atten`."""

    @classmethod
    def _Parts(cls, p: Params) -> dict[str, BaseLayer.Params]:
        shared = {"source_dim": p.source_dim, "packed_input": p.packed_input}
        parts: dict[str, BaseLayer.Params] = {}
        parts["self_atten"] = p.tr_atten_tpl.Copy().Set(
            name="multihead_self_atten", is_masked=p.mask_self_atten or p.is_decoder, **shared
        )
        if p.has_aux_atten or p.is_decoder:
            template = p.tr_aux_atten_tpl or p.tr_atten_tpl
            parts["atten"] = template.Copy().Set(name="multihead_atten", **shared)
        parts["fflayer"] = cls._FeedForwardParams(p, p.source_dim)
        if p.tr_post_ln_tpl:
            parts["layer_norm"] = p.tr_post_ln_tpl.Copy().Set(
                name="tr_post_layer_norm", input_dim=p.output_dim or p.source_dim
            )
        return parts

    @property
    def output_dim(self) -> int:
        return self.params.output_dim or self.params.source_dim

    def FProp(
        self,
        theta: NestedMap,
        source_vecs: tf.Tensor,
        source_paddings: tf.Tensor | None,
        aux_vecs: tf.Tensor | None = None,
        aux_paddings: tf.Tensor | None = None,
        source_segment_id: tf.Tensor | None = None,
        aux_segment_id: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Transforms every step at once.

        Args:
            theta: The weights.
            source_vecs: `[time, batch, source_dim]`.
            source_paddings: `[time, batch]`, or None.
            aux_vecs: `[aux_time, batch, source_dim]`, with `has_aux_atten`.
            aux_paddings: `[aux_time, batch]`, or None.
            source_segment_id: `[time, batch]`, with `packed_input`.
            aux_segment_id: `[aux_time, batch]`, with `packed_input` and `has_aux_atten`.

        Returns:
            The outputs `[time, batch, output_dim]`, and the probabilities of the last attention,
            `[time, batch, aux_time or time]`.
        """
        x = self.CheckInput(source_vecs, "source_vecs", ["time", "batch", "source_dim"])
        x, probs = self.self_atten.FProp(
            theta.self_atten, x, source_paddings, query_segment_id=source_segment_id
        )
        if "atten" in theta:
            self._RequireAux("aux_vecs", aux_vecs)
            x, probs = self.atten.FProp(
                theta.atten, x, aux_paddings, aux_vecs, source_segment_id, aux_segment_id
            )
        return self._FeedForward(theta, x, source_paddings), probs

    def InitStates(
        self, theta: NestedMap, batch_size: int | tf.Tensor, max_length: int | tf.Tensor = 0
    ) -> NestedMap:
        """An empty cache for `ExtendStep`. Leave out `max_length` for one that grows."""
        states: NestedMap = self.self_atten.InitStates(theta.self_atten, batch_size, max_length)
        return states

    def PackSource(
        self, theta: NestedMap, aux_vecs: tf.Tensor, aux_paddings: tf.Tensor | None
    ) -> NestedMap:
        """The keys and values of the cross-attention, which `ExtendStep` takes as `aux_vecs`."""
        source = self.atten.PackSource(theta.atten, aux_vecs, aux_paddings, _OneSegment(aux_vecs))
        return NestedMap(source=source, rows=shapes.GetShape(aux_vecs)[1])

    def ExtendStep(
        self,
        theta: NestedMap,
        source_vecs: tf.Tensor,
        prefix_states: NestedMap,
        aux_vecs: tf.Tensor | NestedMap | None = None,
        aux_paddings: tf.Tensor | None = None,
        t: int | tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor, NestedMap]:
        """One step, on `[batch, source_dim]`. See `TransformerAttentionLayer.ExtendStep`.

        `batch` may be a multiple of the number of sources in `aux_vecs`. Row i then reads source
        i modulo that number. If `aux_vecs` comes from `PackSource`, the hypotheses of one source
        are consecutive rows instead.

        Returns:
            The outputs `[batch, output_dim]`, the probabilities and the new cache. As in Lingvo,
            the probabilities are `[1, batch, aux_time]` with cross-attention, else `[batch, time]`.
        """
        x, probs, states = self.self_atten.ExtendStep(
            theta.self_atten, source_vecs, prefix_states, t
        )
        x = x[None]
        if "atten" in theta:
            self._RequireAux("aux_vecs", aux_vecs)
            if isinstance(aux_vecs, NestedMap):
                x, probs = self._AttendToPacked(theta, x, aux_vecs)
            else:
                packed = self.PackSource(theta, aux_vecs, aux_paddings).source
                x, probs = self.atten.FProp(theta.atten, x, None, packed, _OneSegment(x))
        return self._FeedForward(theta, x, None)[0], probs, states

    def _AttendToPacked(
        self, theta: NestedMap, x: tf.Tensor, aux: NestedMap
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Cross-attends from `[1, batch, dim]`, treating each source's hypotheses as time steps."""
        _, batch, dim = shapes.GetShape(x)
        x = tf.transpose(tf.reshape(x, [aux.rows, batch // aux.rows, dim]), [1, 0, 2])
        x, probs = (
            tf.reshape(tf.transpose(y, [1, 0, 2]), [1, batch, shapes.GetShape(y)[2]])
            for y in self.atten.FProp(theta.atten, x, None, aux.source, _OneSegment(x))
        )
        return x, probs

    def _FeedForward(self, theta: NestedMap, x: tf.Tensor, paddings: tf.Tensor | None) -> tf.Tensor:
        x = self.fflayer.FProp(theta.fflayer, x, paddings)
        return self.layer_norm.FProp(theta.layer_norm, x) if self.params.tr_post_ln_tpl else x

    @classmethod
    def FPropMeta(
        cls,
        p: Params,
        inputs: Shape,
        paddings: Shape | None = None,
        aux: Shape | None = None,
        *unused: Shape | None,
    ) -> NestedMap:
        flops, probs = 0, None
        for key, part in cls._Parts(p).items():
            meta = Meta(part, inputs, None, aux) if key == "atten" else Meta(part, inputs)
            flops = flops + meta.flops
            inputs, *others = meta.out_shapes
            probs = others[0] if others else probs
        return NestedMap(flops=flops, out_shapes=(inputs, probs))


def _OneSegment(x: tf.Tensor) -> tf.Tensor:
    """Returns segment ids of 0 for `[time, batch, dim]` inputs, as `packed_input` needs some."""
    return tf.zeros(shapes.GetShape(x, 2), tf.int32)
