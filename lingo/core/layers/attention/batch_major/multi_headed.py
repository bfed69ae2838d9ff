"""Multi-headed attention on `[batch, time, dim]`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.base.tshape import Shape
from lingo.core.layers.attention import cache, kernel, masks
from lingo.core.layers.attention.batch_major.projection import (
    MultiHeadedProjectionLayer,
    PerDimScaleLayer,
)
from lingo.core.layers.combinators.children import Meta
from lingo.core.layers.dropout import DropoutLayer, DropoutRate
from lingo.core.params import Count, NonNegative, ParamsError, Positive, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

Role = Literal["query", "key", "value"]

_HEADS_FIRST = [0, 2, 1, 3]  # Swaps the time and heads axes, in either direction.


class MultiHeadedAttention(BaseLayer):
    """Dot-product attention with projections for queries, keys, values and the result.

    >>> p = MultiHeadedAttention.Params(name="atten", input_dim=8, hidden_dim=8, num_heads=4)
    >>> x = tf.ones([2, 5, 8])
    >>> outputs, probs = p.Instantiate().FPropDefaultTheta(x, x, x, None, causal=True)
    >>> outputs.shape.as_list(), probs.shape.as_list()
    ([2, 5, 8], [2, 4, 5, 5])
    """

    class Params(BaseLayer.Params):
        input_dim: Size | dict[Role, Size] = 0
        """The width of the inputs, or one for each of `query`, `key` and `value`."""
        hidden_dim: Count = 0
        """The width of all heads together. Set this or `dim_per_head`."""
        output_dim: Size | None = None
        """The width of the outputs. None is that of the queries."""
        num_heads: Size = 1
        """The number of query heads."""
        dim_per_head: Size | None = None
        """The width of a head. None is `hidden_dim` / `num_heads`."""
        num_kv_heads: Size | None = None
        """Fewer key and value heads, each of which serves a group of consecutive query heads."""
        use_mqa: bool = False
        """Makes keys and values, in `num_kv_heads` heads, by one projection `kv` of `key_vec`.
        As in Lingvo, the results then list each group's first head, then each second one."""
        enable_qk_proj_in_onestep: bool = False
        """Makes queries and keys by one projection `qk` of `query_vec`, for self-attention."""
        enable_qkv_proj_in_onestep: bool = False
        """Makes all three by one projection `qkv` of `query_vec`, for self-attention."""
        enable_value_proj: bool = True
        """False takes `value_vec` itself, cut or filled with zeros to the width of all heads."""
        proj_tpl: BaseLayer.Params = MultiHeadedProjectionLayer.Params()
        """The projections."""
        use_bias: bool = True
        """Gives each projection a bias."""
        without_bias: list[Literal["query", "key", "value", "post"]] = []
        """The projections that have no bias even so. `post` is that of the result."""
        qk_norm_tpl: BaseLayer.Params | None = None
        """Normalises each head of the queries and keys, before `rope_tpl`: an `RMSNorm`, say."""
        enable_query_scale: bool = True
        """Divides the logits by the root of a head's width. As in Lingvo, that is `hidden_dim` /
        `num_heads` if `hidden_dim` is set and `enable_per_dim_scale` is off."""
        query_scale: Positive | None = None
        """What to multiply the logits by, in place of that. It excludes `enable_per_dim_scale`."""
        enable_per_dim_scale: bool = True
        """With `enable_query_scale`, also learns a scale for each dimension of the query."""
        rope_tpl: BaseLayer.Params | None = None
        """Rotates queries and keys by position: a `RotaryPositionalEmbeddingLayer`. Turn off
        `enable_per_dim_scale`, which comes after it, for logits that depend on distance alone."""
        relative_bias_tpl: BaseLayer.Params | None = None
        """Adds to the logits by position: a `BucketedRelativeBias`, or a layer called as it is."""
        sliding_window: Size | None = None
        """Lets a query see only this many keys up to its own position, its own among them."""
        atten_logit_cap: NonNegative = 0.0
        """A cap c above 0 turns each logit into c·tanh(logit / c)."""
        atten_extra_logit: float | None = None
        """The logit of one more key, whose value is zero, so that a head may attend to nothing."""
        atten_dropout_prob: DropoutRate = 0.0
        """Dropout on the probabilities."""
        dropout_tpl: BaseLayer.Params = DropoutLayer.Params()
        """The layer that applies it."""
        packed_input: bool = False
        """Rows hold several sequences, which the `segment_mask` keeps apart."""

        def _UnusedParams(self) -> UnusedParams:
            if self.enable_per_dim_scale and not self.enable_query_scale:
                yield (
                    ["enable_per_dim_scale"],
                    "the queries are not scaled. Set enable_query_scale.",
                )
            if not self.enable_query_scale:
                yield ["query_scale"], "the queries are not scaled. Set enable_query_scale."
            if not self.use_bias:
                yield ["without_bias"], "no projection has a bias. Set use_bias."
            if self.enable_qk_proj_in_onestep and self.enable_qkv_proj_in_onestep:
                yield ["enable_qk_proj_in_onestep"], "enable_qkv_proj_in_onestep takes its place."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        _CheckParams(p)
        for name, roles in _ProjectionRoles(p).items():
            self.CreateChild(name, _InputProjection(p, roles))
        self.CreateChild("post", _OutputProjection(p))
        if p.enable_query_scale and p.enable_per_dim_scale:
            self.CreateChild("per_dim_scale", PerDimScaleLayer.Params(dim=self.dim_per_head))
        if p.qk_norm_tpl:
            for name in ("query_norm", "key_norm"):
                self.CreateChild(name, _HeadNorm(p).Set(name=name))
        if p.rope_tpl:
            self.CreateChild("rope", p.rope_tpl.Copy().Set(embedding_dim=self.dim_per_head))
        if p.relative_bias_tpl:
            self.CreateChild("relative_bias", p.relative_bias_tpl.Copy().Set(num_heads=p.num_heads))
        dropout = p.dropout_tpl.Copy().Set(keep_prob=1 - p.atten_dropout_prob)
        self.CreateChild("atten_dropout", dropout)

    @property
    def dim_per_head(self) -> int:
        return _DimPerHead(self.params)

    @property
    def _window(self) -> int | None:
        """How many keys a query sees up to its own position, if not all."""
        return self.params.sliding_window

    def FProp(
        self,
        theta: NestedMap,
        query_vec: tf.Tensor,
        key_vec: tf.Tensor,
        value_vec: tf.Tensor,
        paddings: tf.Tensor | None,
        segment_mask: tf.Tensor | None = None,
        per_step_padding: tf.Tensor | None = None,
        *,
        causal: bool = False,
        time_step: int | tf.Tensor = 0,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Attends from every step at once.

        Args:
            theta: The weights.
            query_vec: `[batch, target, input_dim]`.
            key_vec: `[batch, source, input_dim]`.
            value_vec: `[batch, source, input_dim]`.
            paddings: `[batch, source]`, or None.
            segment_mask: `[batch, 1, target, source]`, from `SegmentMask`.
            per_step_padding: `[batch, target, source]`, 1 where this query does not see this key.
            causal: Hides the keys after each query's position.
            time_step: The position of the first query: a scalar, or `[batch]`.

        Returns:
            The outputs `[batch, target, output_dim]` and probabilities
            `[batch, num_heads, target, source]`.
        """
        query = self._CheckVec(query_vec, "query", "batch", "target")
        batch = ("batch", query.shape[0])
        is_one_sequence = "query" not in _ProjectionRoles(self.params)
        source = ("source", query.shape[1] if is_one_sequence else None)
        key = self._CheckVec(key_vec, "key", batch, source)
        value = self._CheckVec(value_vec, "value", batch, ("source", key.shape[1]))
        mask = self._Mask(query, key.shape[1], paddings, segment_mask, per_step_padding)
        position = cache.StepPositions(time_step, query)
        heads = self._Project(theta, {"query": query, "key": key, "value": value}, position, None)
        key, value = (tf.transpose(x, _HEADS_FIRST) for x in (heads.key, heads.value))
        window = self._window
        mask = dataclasses.replace(mask, causal=causal, query_position=position, window=window)
        return self._Attend(theta, heads.query, key, value, mask)

    def InitStates(
        self,
        theta: NestedMap,
        target_batch_size: int | tf.Tensor,
        target_max_length: int | tf.Tensor,
        *,
        batch_major: bool = False,
    ) -> NestedMap:
        """An empty cache: `key` and `value`, each `[max_length, batch, kv_heads, dim_per_head]`.

        With `batch_major`, it has `head_keys` and `head_values`, `[batch, kv_heads, max_length,
        dim_per_head]`. That is faster, since no step then copies it.
        """
        batch, time, dim = target_batch_size, target_max_length, self.dim_per_head
        heads = self.params.num_kv_heads or self.params.num_heads
        if batch_major:
            return cache.EmptyBatchMajor([batch, heads, time, dim], self.fprop_dtype)
        return cache.Empty([time, batch, heads, dim], self.fprop_dtype)

    def ExtendStep(
        self,
        theta: NestedMap,
        query_vec: tf.Tensor,
        cached_states: NestedMap,
        paddings: tf.Tensor | None,
        segment_mask: tf.Tensor | None,
        per_step_padding: tf.Tensor | None,
        time_step: int | tf.Tensor,
        use_short_seq_opt: bool = False,
    ) -> tuple[tf.Tensor, NestedMap]:
        """Causal self-attention for the next step, or for several, such as a whole prompt.

        Args:
            theta: The weights.
            query_vec: `[batch, steps, input_dim]`.
            cached_states: From `InitStates` or the last call. Its size does not change.
            paddings: `[batch, max_length]`, or None.
            segment_mask: `[batch, 1, steps, max_length]`, or None.
            per_step_padding: `[batch, steps, max_length]`, or None. Later keys are always hidden.
            time_step: The position of the first step: a scalar, or `[batch]`.
            use_short_seq_opt: In Lingvo, picks between two ways to the same result. Ignored.

        Returns:
            The outputs `[batch, steps, output_dim]` and the new cache.
        """
        query = self._CheckVec(query_vec, "query", "batch", "steps")
        position = cache.StepPositions(time_step, query)
        inputs: dict[Role, tf.Tensor] = {"query": query, "key": query, "value": query}
        heads = self._Project(theta, inputs, position, position)
        new = NestedMap(key=heads.key, value=heads.value)
        states, key, value = cache.ExtendHeads(cached_states, new, time_step)
        mask = self._Mask(query, key.shape[2], paddings, segment_mask, per_step_padding)
        window = self._window
        mask = dataclasses.replace(mask, causal=True, query_position=position, window=window)
        return self._Attend(theta, heads.query, key, value, mask)[0], states

    def PackSource(
        self, theta: NestedMap, source_vecs: tf.Tensor, paddings: tf.Tensor | None
    ) -> NestedMap:
        """The keys and values of `[batch, source, input_dim]`, made once for `AttendSource`."""
        if "query" not in _ProjectionRoles(self.params):
            raise InputError("enable_qk(v)_proj_in_onestep is for self-attention, not a source.")
        if self._window:
            raise InputError("left_context or sliding_window is for self-attention, not a source.")
        source = self._CheckVec(source_vecs, "key", "batch", "source")
        if paddings is None:
            paddings = tf.zeros(shapes.GetShape(source, 2))
        mask = self._Mask(source, source.shape[1], paddings, None, None)
        heads = self._Project(theta, {"key": source, "value": source}, None, None)
        key, value = (
            mask.ZeroPadded(tf.transpose(x, _HEADS_FIRST)) for x in (heads.key, heads.value)
        )
        return NestedMap(head_keys=key, head_values=value, paddings=mask.padding)

    def AttendSource(
        self,
        theta: NestedMap,
        query_vec: tf.Tensor,
        source: NestedMap,
        time_step: int | tf.Tensor = 0,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Attends to a source from `PackSource`. Each source may serve several consecutive rows."""
        query = self._CheckVec(query_vec, "query", "batch", "target")
        have, need = source.paddings.shape[0], query.shape[0]
        if have and need and need % have:
            raise InputError(f"the source has {have} rows, which must divide the batch of {need}.")
        position = cache.StepPositions(time_step, query)
        query = self._Project(theta, {"query": query}, position, None).query
        # Passing it as `padding` would zero the padded values again at each step.
        mask = masks.Mask(per_step_padding=source.paddings[:, None], query_position=position)
        key, value = source.head_keys, source.head_values
        return self._Attend(theta, query, key, value, mask, kernel.AttendShared)

    def _CheckVec(self, value: tf.Tensor, role: Role, *axes: shapes.Axis) -> tf.Tensor:
        width = ("input_dim", _InputDim(self.params, role))
        return self.CheckInput(value, f"{role}_vec", [*axes, width])

    def _Mask(
        self,
        query: tf.Tensor,
        source_length: int | None,
        paddings: tf.Tensor | None,
        segment_mask: tf.Tensor | None,
        per_step_padding: tf.Tensor | None,
    ) -> masks.Mask:
        """Checks the shapes of the paddings and the segment mask, and bundles them as a `Mask`."""
        batch, target = ("batch", query.shape[0]), ("target", query.shape[1])
        source = ("source", source_length)
        if paddings is not None:
            paddings = self.CheckPaddings(paddings, "paddings", [batch, source])
        if per_step_padding is not None:
            axes = [batch, target, source]
            per_step_padding = self.CheckPaddings(per_step_padding, "per_step_padding", axes)
        if segment_mask is None:
            return masks.Mask(paddings, per_step_padding)
        segment_mask = self._CheckShape(
            segment_mask, "segment_mask", [batch, "heads", target, source], None
        )
        return masks.Mask(paddings, per_step_padding, segment_mask)

    def _Project(
        self,
        theta: NestedMap,
        inputs: dict[Role, tf.Tensor],
        query_position: tf.Tensor | None,
        key_position: tf.Tensor | None,
    ) -> NestedMap:
        """Projects each input to `[batch, time, heads, dim]`, with its norm, rotation and scale."""
        p, heads = self.params, NestedMap()
        for name, roles in _ProjectionRoles(p).items():
            if roles[0] not in inputs:
                continue
            projected = getattr(self, name).FProp(theta[name], inputs[roles[0]])
            parts = tf.split(projected, len(roles), -1) if len(roles) > 1 else [projected]
            heads.update(zip(roles, parts, strict=True))
        if "value" in inputs and not p.enable_value_proj:
            heads.value = self._SplitIntoHeads(inputs["value"])
        if p.qk_norm_tpl and "key" in heads:
            heads.key = self.key_norm.FProp(theta.key_norm, heads.key)
        if p.rope_tpl and "key" in heads:
            heads.key = self.rope.FProp(theta.rope, heads.key, key_position)
        if "query" not in heads:
            return heads
        if p.qk_norm_tpl:
            heads.query = self.query_norm.FProp(theta.query_norm, heads.query)
        if p.rope_tpl:
            heads.query = self.rope.FProp(theta.rope, heads.query, query_position)
        if p.enable_query_scale and p.enable_per_dim_scale:
            heads.query = self.per_dim_scale.FProp(theta.per_dim_scale, heads.query)
        elif p.enable_query_scale:
            heads.query *= (
                p.query_scale or (p.hidden_dim // p.num_heads or self.dim_per_head) ** -0.5
            )
        return heads

    def _SplitIntoHeads(self, value: tf.Tensor) -> tf.Tensor:
        """`[batch, time, any]` to `[batch, time, kv_heads, dim_per_head]`, with no projection."""
        heads = self.params.num_kv_heads or self.params.num_heads
        width = heads * self.dim_per_head
        value = tf.pad(value[..., :width], [[0, 0], [0, 0], [0, max(0, width - value.shape[-1])]])
        return tf.reshape(value, [*shapes.GetShape(value, 2), heads, self.dim_per_head])

    def _Attend(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        mask: masks.Mask,
        attend: Callable[..., tuple[tf.Tensor, tf.Tensor]] = kernel.Attend,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Attends and applies the output projection. Returns the outputs and the probabilities.

        `query` is `[batch, target, heads, dim]`. `key` and `value` are `[batch, kv_heads, source,
        dim]`.
        """
        p = self.params
        query, bias = self._PositionBias(theta, query, mask.query_position, shapes.GetShape(key)[2])
        context, probs = attend(
            tf.transpose(query, _HEADS_FIRST),
            key,
            value,
            mask,
            bias=bias,
            logit_cap=p.atten_logit_cap,
            extra_logit=p.atten_extra_logit,
            dropout=functools.partial(self.atten_dropout.FProp, theta.atten_dropout),
        )
        if p.use_mqa and p.num_kv_heads != 1:
            order = np.arange(p.num_heads).reshape(p.num_kv_heads or 1, -1).T.flatten()
            context, probs = (tf.gather(x, order, axis=1) for x in (context, probs))
        return self.post.FProp(theta.post, tf.transpose(context, _HEADS_FIRST)), probs

    def _PositionBias(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        position: tf.Tensor,
        source_length: int | tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the query to multiply by the keys, and the logits' position bias or None."""
        if not self.params.relative_bias_tpl:
            return query, None
        key_position = masks.Positions(source_length)
        return query, self.relative_bias.FProp(theta.relative_bias, position, key_position)

    @classmethod
    def FPropMeta(
        cls, p: Params, query: Shape, key: Shape, value: Shape, *unused: Shape | None
    ) -> NestedMap:
        probs = Shape([query[0], p.num_heads, query[1], key[1]])
        post = Meta(_OutputProjection(p), Shape([*query[:2], p.num_heads, _DimPerHead(p)]))
        flops = post.flops + kernel.Flops(probs.size, _DimPerHead(p))
        for roles in _ProjectionRoles(p).values():
            flops += Meta(_InputProjection(p, roles), query if "query" in roles else key).flops
        if p.qk_norm_tpl:
            for x, heads in ((query, p.num_heads), (key, p.num_kv_heads or p.num_heads)):
                flops += Meta(_HeadNorm(p), Shape([*x[:2], heads, _DimPerHead(p)])).flops
        return NestedMap(flops=flops, out_shapes=(*post.out_shapes, probs))


def _CheckParams(p: MultiHeadedAttention.Params) -> None:
    if isinstance(p.input_dim, dict) and len(p.input_dim) < 3:
        raise ParamsError("input_dim must be one size, or one for each of query, key and value.")
    if not p.dim_per_head and (not p.hidden_dim or p.hidden_dim % p.num_heads):
        raise ParamsError(
            f"hidden_dim ({p.hidden_dim}) must be a positive multiple of num_heads "
            f"({p.num_heads}), unless dim_per_head is set."
        )
    if p.num_heads % (p.num_kv_heads or 1):
        raise ParamsError(f"num_kv_heads ({p.num_kv_heads}) must divide num_heads ({p.num_heads}).")
    if p.use_mqa and not p.num_kv_heads:
        raise ParamsError("use_mqa needs num_kv_heads.")
    shares_heads = p.use_mqa or p.num_kv_heads not in (None, p.num_heads)
    if shares_heads and (p.enable_qk_proj_in_onestep or p.enable_qkv_proj_in_onestep):
        raise ParamsError("enable_qk(v)_proj_in_onestep excludes use_mqa and num_kv_heads.")
    if not p.enable_value_proj and (p.use_mqa or p.enable_qkv_proj_in_onestep):
        raise ParamsError("use_mqa and enable_qkv_proj_in_onestep need enable_value_proj.")
    if p.query_scale and p.enable_per_dim_scale:
        raise ParamsError("query_scale excludes enable_per_dim_scale. Turn that off.")
    for name, roles in _ProjectionRoles(p).items():
        if len({role in p.without_bias for role in roles}) > 1:
            raise ParamsError(f"without_bias must name all of {', '.join(roles)}, or none.")
        if len({_InputDim(p, role) for role in roles}) > 1:
            raise ParamsError(f"the projection {name} needs one input_dim for {', '.join(roles)}.")


def _InputDim(p: MultiHeadedAttention.Params, role: Role) -> int:
    return p.input_dim[role] if isinstance(p.input_dim, dict) else p.input_dim


def _DimPerHead(p: MultiHeadedAttention.Params) -> int:
    return p.dim_per_head or p.hidden_dim // p.num_heads


def _ProjectionRoles(p: MultiHeadedAttention.Params) -> dict[str, tuple[Role, ...]]:
    """Maps each projection's name to the roles that it computes.

    One with several, as in `{"kv": ("key", "value")}`, reads the input of the first.
    """
    value: dict[str, tuple[Role, ...]] = {"value": ("value",)} if p.enable_value_proj else {}
    if p.enable_qkv_proj_in_onestep:
        return {"qkv": ("query", "key", "value")}
    if p.enable_qk_proj_in_onestep:
        return {"qk": ("query", "key"), **value}
    if p.use_mqa:
        return {"query": ("query",), "kv": ("key", "value")}
    return {"query": ("query",), "key": ("key",), **value}


def _InputProjection(p: MultiHeadedAttention.Params, roles: tuple[Role, ...]) -> BaseLayer.Params:
    return p.proj_tpl.Copy().Set(
        input_dim=_InputDim(p, roles[0]),
        num_heads=p.num_heads if "query" in roles else p.num_kv_heads or p.num_heads,
        dim_per_head=_DimPerHead(p) * len(roles),
        use_bias=p.use_bias and roles[0] not in p.without_bias,
    )


def _OutputProjection(p: MultiHeadedAttention.Params) -> BaseLayer.Params:
    width = p.output_dim or _InputDim(p, "query")
    post = _InputProjection(p, ("query",)).Set(input_dim=width, is_output_projection=True)
    return post.Set(use_bias=p.use_bias and "post" not in p.without_bias)


def _HeadNorm(p: MultiHeadedAttention.Params) -> BaseLayer.Params:
    assert p.qk_norm_tpl is not None
    return p.qk_norm_tpl.Copy().Set(input_dim=_DimPerHead(p))
