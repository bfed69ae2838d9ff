"""Several heads of any time-major attention."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.tshape import Shape
from lingo.core.layers.attention.time_major.base import Attended, BaseAttentionLayer
from lingo.core.layers.attention.time_major.single_headed import DotProductAttention
from lingo.core.layers.combinators.children import Meta
from lingo.core.layers.dense import Project
from lingo.core.params import Count, ParamsError, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap


class MultiHeadedAttention(BaseAttentionLayer):
    """Projects source and query, and runs an inner attention on each head's share of them.

    By default the projected keys serve as values too, and the context is `hidden_dim` wide. The
    probabilities are the mean over the heads.
    """

    class Params(BaseAttentionLayer.Params):
        num_attention_heads: Size = 2
        """The number of heads, which must divide `hidden_dim`."""
        inner_atten_params: BaseAttentionLayer.Params = DotProductAttention.Params()
        """The attention of each head. The heads share its weights."""
        enable_per_dim_scale: bool = True
        """False turns off `use_dim_scale` in an inner `DotProductAttention`."""
        enable_source_proj: bool = True
        """Projects the source vectors. Without it, `source_dim` must be `hidden_dim`."""
        enable_query_proj: bool = True
        """Projects the queries. Without it, `query_dim` must be `hidden_dim`."""
        use_source_vec_as_attention_value: bool = True
        """Averages the projected source vectors, and ignores `source_contexts`."""
        enable_ctx_pre_proj: bool = False
        """Projects `source_contexts` from `context_dim` to `hidden_dim`, if they are averaged."""
        context_dim: Count = 0
        """The width of `source_contexts`. `enable_ctx_pre_proj` needs it."""
        enable_ctx_post_proj: bool = False
        """Projects the context from `hidden_dim` to `ctx_post_proj_dim`."""
        ctx_post_proj_dim: Count = 0
        """The width of the projected context."""
        use_bias: bool = True
        """Gives each projection a bias."""
        attention_head_prob_index: int = -1
        """Returns the probabilities of this head. -1 returns the mean."""
        params_init: WeightInit = WeightInit.Xavier(1.0)
        """How weights start."""

        def _UnusedParams(self) -> UnusedParams:
            if self.enable_ctx_pre_proj and self.use_source_vec_as_attention_value:
                yield (
                    ["enable_ctx_pre_proj"],
                    "the contexts are ignored. Turn use_source_vec_as_attention_value off.",
                )
            if not self.enable_ctx_post_proj:
                yield (
                    ["ctx_post_proj_dim"],
                    "the context is not projected. Set enable_ctx_post_proj.",
                )

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        _CheckParams(p)
        for name, shape in _Projections(p).items():
            self.CreateVariable(name, WeightParams(shape))
            if p.use_bias:
                self.CreateVariable(f"{name}_b", WeightParams(shape[1:], WeightInit.Constant(0.0)))
        self.CreateChild("atten", _InnerParams(p))

    def PackSource(
        self,
        theta: NestedMap,
        source_vecs: tf.Tensor,
        source_contexts: tf.Tensor,
        source_padding: tf.Tensor | None,
        source_segment_id: tf.Tensor | None = None,
    ) -> NestedMap:
        projected = self.ProjectSource(theta, source_vecs, source_contexts)
        return self.PackProjectedSource(theta, projected, source_padding, source_segment_id)

    def ProjectSource(
        self, theta: NestedMap, source_vecs: tf.Tensor, source_contexts: tf.Tensor
    ) -> NestedMap:
        """Returns the projected `key` and `value`, `[time, batch, dim]`, for a cache to hold.

        This is the first half of `PackSource`.
        """
        p = self.params
        if p.use_source_vec_as_attention_value:
            vecs, _ = self._CheckSource(source_vecs, source_vecs)
            key = _Project(theta, "source_proj", vecs)
            return NestedMap(key=key, value=key)
        projected = "context_dim" if p.enable_ctx_pre_proj else None
        axis = projected or ("hidden_dim" if p.enable_ctx_post_proj else "dim")
        vecs, contexts = self._CheckSource(source_vecs, source_contexts, axis)
        if contexts.shape[-1] % p.num_attention_heads and not projected:
            raise shapes.InputError(
                f"source_contexts is {contexts.shape[-1]} wide, which "
                f"{p.num_attention_heads} heads cannot share. Set enable_ctx_pre_proj."
            )
        key = _Project(theta, "source_proj", vecs)
        return NestedMap(key=key, value=_Project(theta, "ctx_proj", contexts))

    def PackProjectedSource(
        self,
        theta: NestedMap,
        projected: NestedMap,
        source_padding: tf.Tensor | None = None,
        source_segment_id: tf.Tensor | None = None,
    ) -> NestedMap:
        """The second half of `PackSource`, in which each head becomes a row of the batch."""
        checked = self._CheckSourceMasks(projected.key, source_padding, source_segment_id)
        packed: NestedMap = self.atten.PackSource(
            theta.atten,
            self._SplitHeads(projected.key),
            self._SplitHeads(projected.value),
            self._ForEachHead(checked.get("source_padding"), axis=1),
            self._ForEachHead(checked.get("source_segment_id"), axis=1),
        )
        return packed

    def ComputeContextVectorWithSource(
        self,
        theta: NestedMap,
        packed_src: NestedMap,
        query_vec: tf.Tensor,
        attention_state: Any = None,
        per_step_source_padding: tf.Tensor | None = None,
        query_segment_id: tf.Tensor | None = None,
        *,
        causal: bool = False,
    ) -> Attended:
        p = self.params
        heads = p.num_attention_heads
        time, rows = packed_src.source_vecs.shape[:2]
        query, padding, segment_id = self._CheckQuery(
            [time, rows and rows // heads], query_vec, per_step_source_padding, query_segment_id
        )
        queries = shapes.GetShape(query)[0]
        inner_state = None if attention_state is None else self._SplitState(attention_state.inner)
        context, probs, inner_state = self.atten.ComputeContextVectorWithSource(
            theta.atten,
            packed_src,
            self._SplitHeads(_Project(theta, "query_proj", query)),
            inner_state,
            self._ForEachHead(padding, axis=0),
            self._ForEachHead(segment_id, axis=0),
            # An inner attention that was written for Lingvo does not take this keyword.
            **({"causal": True} if causal else {}),
        )
        context = _Project(theta, "ctx_post_proj", self._JoinHeads(context))
        probs = tf.reshape(probs, [queries, heads, shapes.GetShape(probs)[1]])
        head = p.attention_head_prob_index
        probs = tf.reduce_mean(probs, 1) if head == -1 else probs[:, head]
        if attention_state is not None:
            attention_state = NestedMap(inner=self._JoinState(inner_state))
        return context, probs, attention_state

    def ExtendSourcePacked(
        self,
        theta: NestedMap,
        new_source_vecs: tf.Tensor,
        new_source_contexts: tf.Tensor,
        new_source_paddings: tf.Tensor | None,
        new_source_segment_id: tf.Tensor | None,
        cached_packed_src: NestedMap,
        t: int | tf.Tensor | None = None,
    ) -> NestedMap:
        """Adds one frame to a source that is packed step by step.

        Args:
            theta: The weights.
            new_source_vecs: `[batch, source_dim]`.
            new_source_contexts: `[batch, dim]`.
            new_source_paddings: `[batch]`, or None for a frame that is real.
            new_source_segment_id: `[batch]`, or None for segment 0.
            cached_packed_src: `source_vecs` and `source_contexts`, `[time, batch, hidden_dim]`, and
                `source_padding` and `source_segment_id`, `[time, batch, heads]` or None.
            t: Where the frame goes, in a cache of fixed size. None appends it.

        Returns:
            The new cache, for `ComputeContextVectorWithCachedSource`.
        """
        if new_source_paddings is not None and cached_packed_src.get("source_padding") is None:
            raise shapes.InputError(
                "cached_packed_src has no source_padding to keep new_source_paddings in. Start it "
                "with one, `[time, batch, heads]`."
            )
        vecs = tf.expand_dims(new_source_vecs, 0)
        contexts = vecs if new_source_contexts is None else tf.expand_dims(new_source_contexts, 0)
        projected = self.ProjectSource(theta, vecs, contexts)
        batch, heads = shapes.GetShape(vecs)[1], self.params.num_attention_heads
        zeros = tf.zeros([batch], self.fprop_dtype)
        inner = self.atten.PackSource(
            theta.atten,
            self._SplitHeads(projected.key),
            self._SplitHeads(projected.value),
            None,
            self._ForEachHead(zeros[None], axis=1),
        )
        frame = {
            "source_vecs": self._JoinHeads(inner.source_vecs[0]),
            "source_contexts": self._JoinHeads(inner.source_contexts[:, 0]),
        }
        masks = {"source_padding": new_source_paddings, "source_segment_id": new_source_segment_id}
        for key, mask in masks.items():
            frame[key] = tf.repeat(
                tf.reshape(zeros if mask is None else mask, [batch, 1]), heads, 1
            )
        extended = NestedMap(dict.fromkeys(frame))
        for key, new in frame.items():
            if (old := cached_packed_src.get(key)) is not None:
                new = tf.cast(new[None], old.dtype)
                if t is None:
                    extended[key] = tf.concat([old, new], 0)
                else:
                    extended[key] = tf.tensor_scatter_nd_update(old, tf.reshape(t, [1, 1]), new)
        return extended

    def PackCachedSource(self, cached_src: NestedMap) -> NestedMap:
        """Converts a cache from `ExtendSourcePacked` to the form that `PackSource` returns."""
        packed = NestedMap(
            source_vecs=self._SplitHeads(cached_src.source_vecs),
            source_contexts=tf.transpose(self._SplitHeads(cached_src.source_contexts), [1, 0, 2]),
        )
        for key in ("source_padding", "source_segment_id"):
            if cached_src.get(key) is not None:
                packed[key] = self._SplitHeads(cached_src[key])[:, :, 0]
        return packed

    def ComputeContextVectorWithCachedSource(
        self,
        theta: NestedMap,
        cached_src: NestedMap,
        query_vec: tf.Tensor,
        attention_state: Any = None,
        per_step_source_padding: tf.Tensor | None = None,
        query_segment_id: tf.Tensor | None = None,
    ) -> Attended:
        """`ComputeContextVectorWithSource` on a cache from `ExtendSourcePacked`."""
        query = query_vec, attention_state, per_step_source_padding, query_segment_id
        return self.ComputeContextVectorWithSource(theta, self.PackCachedSource(cached_src), *query)

    def ZeroAttentionState(
        self, source_length: int | tf.Tensor, decoder_batch_size: int | tf.Tensor
    ) -> NestedMap:
        rows = decoder_batch_size * self.params.num_attention_heads
        inner = self.atten.ZeroAttentionState(source_length, rows)
        return NestedMap(inner=self._JoinState(inner))

    def _SplitState(self, state: Any) -> Any:
        return tf.nest.map_structure(lambda x: self._SplitHeads(x) if x.ndim == 2 else x, state)

    def _JoinState(self, state: Any) -> Any:
        """Joins the heads of each matrix in the state. As in Lingvo, other ranks stay split."""
        return tf.nest.map_structure(lambda x: self._JoinHeads(x) if x.ndim == 2 else x, state)

    def _SplitHeads(self, x: tf.Tensor) -> tf.Tensor:
        """`[..., rows, heads * dim]` to `[..., rows * heads, dim]`."""
        heads = self.params.num_attention_heads
        *leading, rows, width = shapes.GetShape(x)
        return tf.reshape(x, [*leading, rows * heads, width // heads])

    def _JoinHeads(self, x: tf.Tensor) -> tf.Tensor:
        """`[rows * heads, dim]` to `[rows, heads * dim]`."""
        heads = self.params.num_attention_heads
        rows, dim = shapes.GetShape(x)
        return tf.reshape(x, [rows // heads, heads * dim])

    def _ForEachHead(self, x: tf.Tensor | None, axis: int) -> tf.Tensor | None:
        """As `tf.repeat`, which makes five times as many ops."""
        if x is None:
            return None
        heads, shape = self.params.num_attention_heads, shapes.GetShape(x)
        shape[axis] *= heads
        return tf.reshape(tf.stack([x] * heads, axis + 1), shape)

    @classmethod
    def FPropMeta(
        cls, p: Params, query: Shape, source: Shape, contexts: Shape, padding: Shape | None = None
    ) -> NestedMap:
        heads, projections = p.num_attention_heads, _Projections(p)
        as_given = not (p.use_source_vec_as_attention_value or p.enable_ctx_pre_proj)
        value_dim = contexts[-1] if as_given else p.hidden_dim
        frames = Shape([source[0], source[1] * heads])
        flops = Meta(
            _InnerParams(p),
            Shape([query[0] * heads, p.hidden_dim // heads]),
            Shape([*frames, p.hidden_dim // heads]),
            Shape([*frames, value_dim // heads]),
        ).flops
        for name, (inputs, outputs) in projections.items():
            rows = source[:2].size if name in ("source_proj", "ctx_proj") else query[0]
            flops += 2 * rows * inputs * outputs
        context_dim = p.ctx_post_proj_dim if p.enable_ctx_post_proj else value_dim
        return cls._Meta(flops, query, source, context_dim)


def _CheckParams(p: MultiHeadedAttention.Params) -> None:
    heads = p.num_attention_heads
    if p.hidden_dim % heads:
        raise ParamsError(f"num_attention_heads ({heads}) must divide hidden_dim ({p.hidden_dim}).")
    if not -1 <= p.attention_head_prob_index < heads:
        raise ParamsError(f"attention_head_prob_index must be -1, or one of the {heads} heads.")
    for side in ("source", "query"):
        if not p.Get(f"enable_{side}_proj") and p.Get(f"{side}_dim") != p.hidden_dim:
            raise ParamsError(f"without enable_{side}_proj, {side}_dim must equal hidden_dim.")
    if "ctx_proj" in _Projections(p) and not p.context_dim:
        raise ParamsError("enable_ctx_pre_proj needs context_dim.")
    if p.enable_ctx_post_proj and not p.ctx_post_proj_dim:
        raise ParamsError("enable_ctx_post_proj needs ctx_post_proj_dim.")


def _Projections(p: MultiHeadedAttention.Params) -> dict[str, list[int]]:
    """The shape of each projection that is enabled."""
    has_values = p.enable_ctx_pre_proj and not p.use_source_vec_as_attention_value
    table = [
        ("source_proj", p.enable_source_proj, [p.source_dim, p.hidden_dim]),
        ("query_proj", p.enable_query_proj, [p.query_dim, p.hidden_dim]),
        ("ctx_proj", has_values, [p.context_dim, p.hidden_dim]),
        ("ctx_post_proj", p.enable_ctx_post_proj, [p.hidden_dim, p.ctx_post_proj_dim]),
    ]
    return {name: shape for name, enabled, shape in table if enabled}


def _InnerParams(p: MultiHeadedAttention.Params) -> BaseAttentionLayer.Params:
    """Returns the params of the attention that each head computes, at the width of one head."""
    dim = p.hidden_dim // p.num_attention_heads
    inner = p.inner_atten_params.Copy().Set(
        name=p.inner_atten_params.name or "inner_att",
        source_dim=dim,
        query_dim=dim,
        hidden_dim=dim,
        atten_dropout_prob=p.atten_dropout_prob,
        packed_input=p.packed_input,
    )
    if isinstance(inner, DotProductAttention.Params) and not p.enable_per_dim_scale:
        inner.use_dim_scale = False
    return inner


def _Project(theta: NestedMap, name: str, x: tf.Tensor) -> tf.Tensor:
    """Applies the projection `name` to `x`, or returns `x` if the layer has no such projection."""
    return Project(x, theta[name], theta.get(f"{name}_b")) if name in theta else x
