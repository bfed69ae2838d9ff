"""Additive, dot-product and location-sensitive attention."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.tshape import Shape
from lingo.core.layers import convolution_ops
from lingo.core.layers.attention import kernel, masks
from lingo.core.layers.attention.time_major.base import Attended, BaseAttentionLayer
from lingo.core.layers.dense import Project
from lingo.core.layers.dropout import DropoutLayer
from lingo.core.params import NonNegative, ParamsError, Size
from lingo.core.params.nested_map import NestedMap


class _SingleHeadedAttention(BaseAttentionLayer):
    """Adapts time-major arguments to `kernel`. Subclasses compute the logits in `_Attend`."""

    def __init__(self, params: BaseAttentionLayer.Params) -> None:
        super().__init__(params)
        self.CreateChild("dropout", DropoutLayer.Params(keep_prob=1 - params.atten_dropout_prob))

    def PackSource(
        self,
        theta: NestedMap,
        source_vecs: tf.Tensor,
        source_contexts: tf.Tensor,
        source_padding: tf.Tensor | None,
        source_segment_id: tf.Tensor | None = None,
    ) -> NestedMap:
        vecs, contexts = self._CheckSource(source_vecs, source_contexts)
        return NestedMap(
            self._CheckSourceMasks(vecs, source_padding, source_segment_id),
            source_vecs=self._Keys(theta, vecs),
            source_contexts=tf.transpose(contexts, [1, 0, 2]),
        )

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
        query = query_vec, per_step_source_padding, query_segment_id, causal
        return (*self._Query(self._Attend, theta, packed_src, *query), attention_state)

    def _Query(
        self,
        attend: Callable[..., tuple[tf.Tensor, tf.Tensor]],
        theta: NestedMap,
        packed_src: NestedMap,
        query_vec: tf.Tensor,
        per_step_source_padding: tf.Tensor | None,
        query_segment_id: tf.Tensor | None,
        causal: bool,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the context and the probabilities that `attend`, such as `_Attend`, computes."""
        keys = packed_src.source_vecs
        query, per_step_padding, segment_id = self._CheckQuery(
            keys.shape[:2], query_vec, per_step_source_padding, query_segment_id
        )
        batch = shapes.GetShape(keys)[1]
        if per_step_padding is not None:
            per_step_padding = _GroupBySource(per_step_padding, batch)
        padding = packed_src.get("source_padding")
        padding = None if padding is None else tf.transpose(padding)
        segment_mask = None
        if segment_id is not None:
            is_masked = masks.SegmentPadding(
                _GroupBySource(segment_id[:, None], batch)[..., 0],
                tf.transpose(packed_src.source_segment_id),
            )
            if padding is not None:
                is_masked = is_masked | (padding[:, None] > 0)
            segment_mask = masks.AsLogits(is_masked)
        query, keys = _GroupBySource(query, batch), tf.transpose(keys, [1, 0, 2])
        context, probs = attend(
            theta,
            # The gradient of `x[:, None]` would be a copy.
            *(tf.expand_dims(x, 1) for x in (query, keys, packed_src.source_contexts)),
            masks.Mask(padding, per_step_padding, segment_mask, causal),
            functools.partial(self.dropout.FProp, theta.dropout),
        )
        return _Ungroup(context), _Ungroup(probs)

    def _Keys(self, theta: NestedMap, source_vecs: tf.Tensor) -> tf.Tensor:
        return source_vecs

    @abc.abstractmethod
    def _Attend(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        mask: masks.Mask,
        dropout: kernel.Dropout,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """As `kernel.Attend`, with one head."""


class AdditiveAttention(_SingleHeadedAttention):
    """Bahdanau attention: logits are `hidden_var`·tanh(source·`source_var` + query·`query_var`)."""

    class Params(BaseAttentionLayer.Params):
        params_init: WeightInit = WeightInit.GaussianSqrtDim()
        """How weights start."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self.CreateVariable("source_var", WeightParams([p.source_dim, p.hidden_dim]))
        self.CreateVariable("query_var", WeightParams([p.query_dim, p.hidden_dim]))
        self.CreateVariable("hidden_var", WeightParams([p.hidden_dim]))

    def _TakesNoise(self, key: str) -> bool:
        return True

    def _Keys(self, theta: NestedMap, source_vecs: tf.Tensor) -> tf.Tensor:
        return Project(source_vecs, theta.source_var)

    def _Attend(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        mask: masks.Mask,
        dropout: kernel.Dropout,
        offset: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        summed = Project(query, theta.query_var)[:, :, :, None] + key[:, :, None]
        hidden = tf.tanh(summed if offset is None else summed + offset)
        logits = Project(hidden, theta.hidden_var[:, None])[..., 0]
        return kernel.Pool(logits, value, mask, dropout=dropout)

    @classmethod
    def FPropMeta(
        cls, p: Params, query: Shape, source: Shape, contexts: Shape, padding: Shape | None = None
    ) -> NestedMap:
        flops = 2 * (query.size + source.size) * p.hidden_dim
        flops += kernel.Flops(query[0] * source[0], p.hidden_dim)
        return cls._Meta(flops, query, source, contexts[-1])


class DotProductAttention(_SingleHeadedAttention):
    """Attention whose logits are query·source / √dim. The three widths must be equal."""

    class Params(BaseAttentionLayer.Params):
        use_dim_scale: bool = True
        """Learns a scale for each dimension of the query."""
        atten_logit_cap: NonNegative | None = None
        """A cap c turns each logit into c·tanh(logit / c)."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if not p.source_dim == p.query_dim == p.hidden_dim:
            raise ParamsError(
                "source_dim, query_dim and hidden_dim must be equal, but are "
                f"{p.source_dim}, {p.query_dim} and {p.hidden_dim}."
            )
        if p.use_dim_scale:
            self.CreateVariable(
                "per_dim_scale", WeightParams([p.hidden_dim], WeightInit.Constant(0.0))
            )

    def _Attend(
        self,
        theta: NestedMap,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        mask: masks.Mask,
        dropout: kernel.Dropout,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        query = kernel.ScaleQuery(query, theta.get("per_dim_scale"))
        cap = self.params.atten_logit_cap
        return kernel.Attend(query, key, value, mask, logit_cap=cap, dropout=dropout)

    @classmethod
    def FPropMeta(
        cls, p: Params, query: Shape, source: Shape, contexts: Shape, padding: Shape | None = None
    ) -> NestedMap:
        flops = kernel.Flops(query[0] * source[0], p.hidden_dim)
        return cls._Meta(flops, query, source, contexts[-1])


def _GroupBySource(x: tf.Tensor, batch: int | tf.Tensor) -> tf.Tensor:
    """`[n * batch, dim]` to `[batch, n, dim]`."""
    queries, dim = shapes.GetShape(x)
    return tf.transpose(tf.reshape(x, [queries // batch, batch, dim]), [1, 0, 2])


def _Ungroup(x: tf.Tensor) -> tf.Tensor:
    """`[batch, 1, n, dim]` to `[n * batch, dim]`."""
    batch, _, n, dim = shapes.GetShape(x)
    return tf.reshape(tf.transpose(x, [2, 0, 1, 3]), [n * batch, dim])


class LocationSensitiveAttention(AdditiveAttention):
    """Additive attention that also reads its earlier probabilities (Chorowski et al., 2015).

    Its state is `[queries, features, time]`. That is convolved along time, projected by
    `location_var`, and added within the tanh.
    """

    class Params(AdditiveAttention.Params):
        location_filter_size: Size = 0
        """The convolution's length, which is odd."""
        location_num_filters: Size = 0
        """The number of its filters."""
        location_features: list[Literal["PREV_PROBS", "CUMULATIVE_PROBS"]] = ["PREV_PROBS"]
        """What the state holds: the last step's probabilities, their sum so far, or both."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, init = self.params, WeightInit.Uniform(0.05)
        if p.location_filter_size % 2 == 0:
            raise ParamsError(f"location_filter_size must be odd, not {p.location_filter_size}.")
        if not p.location_features:
            raise ParamsError("location_features is empty. Name one, or use AdditiveAttention.")
        if p.packed_input:
            raise ParamsError("packed_input is not supported: the filter would cross segments.")
        shape = [p.location_filter_size, len(p.location_features), p.location_num_filters]
        self.CreateVariable("location_filter_var", WeightParams(shape, init))
        self.CreateVariable("location_var", WeightParams([shape[-1], p.hidden_dim], init))

    def ZeroAttentionState(
        self, source_length: int | tf.Tensor, decoder_batch_size: int | tf.Tensor
    ) -> tf.Tensor:
        """Returns the initial state, which puts all the probability on the first frame."""
        first = tf.zeros([decoder_batch_size, len(self.params.location_features)], tf.int32)
        return tf.one_hot(first, source_length, dtype=self.fprop_dtype)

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
        features, keys = self.params.location_features, packed_src.source_vecs
        if attention_state is None:
            sizes = shapes.GetShape(keys)[0], shapes.GetShape(query_vec)[0]
            attention_state = self.ZeroAttentionState(*sizes)
        axes: list[shapes.Axis] = ["queries", ("features", len(features)), ("time", keys.shape[0])]
        state = self.CheckInput(attention_state, "attention_state", axes)
        history = tf.transpose(state, [0, 2, 1])
        filtered = convolution_ops.Convolve(history, theta.location_filter_var, [1], [1], "SAME")
        location = Project(filtered, theta.location_var)
        queries, time, hidden_dim = shapes.GetShape(location)
        batch = shapes.GetShape(keys)[1]
        location = tf.reshape(location, [1, queries // batch, batch, time, hidden_dim])
        attend = functools.partial(self._Attend, offset=tf.transpose(location, [2, 0, 1, 3, 4]))
        context, probs = self._Query(
            attend, theta, packed_src, query_vec, per_step_source_padding, query_segment_id, causal
        )
        new = [probs if x == "PREV_PROBS" else probs + state[:, i] for i, x in enumerate(features)]
        return context, probs, tf.stack(new, 1)

    @classmethod
    def FPropMeta(  # type: ignore[override]
        cls, p: Params, query: Shape, source: Shape, contexts: Shape, padding: Shape | None = None
    ) -> NestedMap:
        meta = super().FPropMeta(p, query, source, contexts, padding)
        per_filter = p.location_filter_size * len(p.location_features) + p.hidden_dim
        meta.flops += 2 * query[0] * source[0] * p.location_num_filters * per_filter
        return meta
