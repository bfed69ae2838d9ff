"""One block of a Conformer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers.activations import Activation, GatedActivation
from lingo.core.layers.attention.batch_major import TransformerAttentionLayer, local
from lingo.core.layers.attention.feed_forward import TransformerFeedForwardLayer
from lingo.core.layers.combinators.children import SetFPropDtypes
from lingo.core.layers.combinators.rematerialization import Rematerialize
from lingo.core.layers.conformer.lconv import LConvLayer
from lingo.core.layers.dropout import DropoutRate
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.params import REQUIRED, Count, ParamsError, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

LayerOrder = Literal["mhsa_before_conv", "conv_before_mhsa", "mhsa", "conv"]

_MIXERS = {
    "mhsa_before_conv": ("trans_atten", "lconv"),
    "conv_before_mhsa": ("lconv", "trans_atten"),
    "mhsa": ("trans_atten",),
    "conv": ("lconv",),
}
_STATES = {"trans_atten": "atten_state", "lconv": "lconv_state"}


class ConformerLayer(BaseLayer):
    """Half a feed-forward step, self-attention, convolution, another half step, then layer norm.

    >>> p = ConformerLayer.CommonParams(
    ...     input_dim=8, atten_num_heads=2, kernel_size=3, fflayer_hidden_dim=16
    ... )
    >>> frames = NestedMap(features=tf.ones([2, 5, 8]), paddings=tf.zeros([2, 5]))
    >>> p.Set(name="block").Instantiate().FPropDefaultTheta(frames).features.shape.as_list()
    [2, 5, 8]
    """

    class Params(BaseLayer.Params):
        input_dim: Size = REQUIRED
        """The width of the inputs and outputs."""
        is_causal: bool = False
        """Makes the convolution causal, and the attention but for a local one's right context."""
        layer_order: LayerOrder = "mhsa_before_conv"
        """The order of self-attention (`mhsa`) and convolution, or the only one of them."""
        atten_left_context: Size | None = None
        """Masks all but this many frames back, counting the current one. None is no mask."""
        atten_right_context: Count | None = None
        """Masks all but this many frames ahead. A local attention needs neither mask."""
        dropout_prob: DropoutRate | None = None
        """Replaces both dropout rates of `trans_atten_tpl`."""
        fflayer_start_tpl: BaseLayer.Params | None = TransformerFeedForwardLayer.Params()
        """The first feed-forward layer, or None for none."""
        trans_atten_tpl: BaseLayer.Params | None = TransformerAttentionLayer.Params()
        """The self-attention."""
        lconv_tpl: BaseLayer.Params | None = LConvLayer.Params()
        """The convolution block."""
        fflayer_end_tpl: BaseLayer.Params = TransformerFeedForwardLayer.Params()
        """The second feed-forward layer."""
        fflayer_weight_sharing: bool = False
        """Runs the first feed-forward layer again in place of the second."""
        final_ln_tpl: BaseLayer.Params = LayerNorm.Params()
        """The last norm."""
        remat: bool = False
        """Recomputes the block's activations for the gradient, so as not to keep them."""

        def _UnusedParams(self) -> UnusedParams:
            if self.layer_order == "conv":
                keys = ["atten_left_context", "atten_right_context", "dropout_prob"]
                yield keys, "the block has no attention. Choose a layer_order with mhsa."

    @classmethod
    def CommonParams(
        cls,
        *,
        input_dim: int = REQUIRED,
        is_causal: bool = False,
        atten_num_heads: int | None = None,
        atten_local_context: int | None = None,
        atten_left_context: int | None = None,
        atten_right_context: int | None = None,
        atten_logit_cap: float = 0.0,
        use_relative_atten: bool = True,
        kernel_size: int = REQUIRED,
        fflayer_hidden_dim: int | None = None,
        fflayer_activation: Activation | GatedActivation = "SWISH",
        fflayer_residual_weight: float = 0.5,
        layer_order: LayerOrder = "mhsa_before_conv",
        dropout_prob: float = 0.0,
        conv_norm_layer_tpl: BaseLayer.Params | None = None,
        fprop_dtype: tf.DType | None = None,
        fflayer_start_tpl: BaseLayer.Params | None = None,
        fflayer_end_tpl: BaseLayer.Params | None = None,
        trans_atten_tpl: BaseLayer.Params | None = None,
        lconv_tpl: BaseLayer.Params | None = None,
        **settings: Any,
    ) -> Params:
        """Params as in the paper: Transformer-XL attention and half-weighted swish layers.

        `atten_local_context` lets attention see that many frames to either side. Attention that is
        limited on both sides becomes a `LocalSelfAttention`, and `is_causal` counts as a limit on
        the right. A template that is given replaces the one that the other arguments describe.
        `settings` are further params.
        """
        left, right = local.Contexts(
            atten_local_context, atten_left_context, atten_right_context, "atten_"
        )
        window: tuple[int | None, int | None] = None, None
        if left is not None and (right is not None or is_causal) and not trans_atten_tpl:
            window = left, right or 0
            left = right = None
        fflayer = cls.ConfigFFLayer(
            tpl=TransformerFeedForwardLayer.Params(),
            input_dim=input_dim or 0,
            hidden_dim=fflayer_hidden_dim or 0,
            activation=fflayer_activation,
            residual_weight=fflayer_residual_weight,
            dropout_prob=dropout_prob,
        )
        atten = TransformerAttentionLayer.Params()
        if atten_num_heads is not None:
            atten.num_heads = atten_num_heads
        atten.atten_tpl = local.SelfAttentionParams(*window, use_relative_atten)
        if use_relative_atten:
            atten.atten_tpl.Set(rel_pos_emb_dim=input_dim)
        atten.atten_tpl.atten_logit_cap = atten_logit_cap
        lconv = (lconv_tpl or LConvLayer.Params(kernel_size=kernel_size)).Copy()
        if conv_norm_layer_tpl:
            lconv.Set(conv_norm_layer_tpl=conv_norm_layer_tpl.Copy())
        return cls.Params(
            input_dim=input_dim,
            is_causal=is_causal,
            layer_order=layer_order,
            atten_left_context=left,
            atten_right_context=right,
            dropout_prob=dropout_prob,
            fprop_dtype=fprop_dtype,
            fflayer_start_tpl=(fflayer_start_tpl or fflayer).Copy(),
            fflayer_end_tpl=(fflayer_end_tpl or fflayer).Copy(),
            trans_atten_tpl=(trans_atten_tpl or atten).Copy(),
            lconv_tpl=lconv,
        ).Set(**settings)

    @classmethod
    def ConfigFFLayer(
        cls,
        *,
        tpl: BaseLayer.Params,
        input_dim: int,
        hidden_dim: int,
        activation: Activation | GatedActivation,
        residual_weight: float,
        dropout_prob: float,
    ) -> BaseLayer.Params:
        """A copy of a feed-forward template, with these settings."""
        return tpl.Copy().Set(
            input_dim=input_dim,
            hidden_dim=hidden_dim,
            activation=activation,
            residual_weight=residual_weight,
            residual_dropout_prob=dropout_prob,
            relu_dropout_prob=dropout_prob,
        )

    @classmethod
    def SetFPropDtype(cls, p: Params, fprop_dtype: tf.DType | None) -> Params:
        """Has the block and its templates compute in this dtype, and returns `p`."""
        templates = p.fflayer_start_tpl, p.trans_atten_tpl, p.lconv_tpl, p.fflayer_end_tpl
        SetFPropDtypes(templates, fprop_dtype)
        return p.Set(fprop_dtype=fprop_dtype)

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.is_causal and p.atten_right_context:
            raise ParamsError(
                f"is_causal rules out atten_right_context={p.atten_right_context}. To look ahead "
                "even so, give CommonParams both contexts."
            )
        attention = getattr(p.trans_atten_tpl, "atten_tpl", None)
        for name in ("left_context", "right_context"):
            mask, window = p.Get(f"atten_{name}"), getattr(attention, name, None)
            if mask is not None and window is not None and mask > window:
                raise ParamsError(
                    f"atten_{name} is {mask}, but the local attention sees only {window} frames. "
                    f"Set trans_atten_tpl.atten_tpl.{name} in its place."
                )
        if p.fflayer_weight_sharing and not p.fflayer_start_tpl:
            raise ParamsError("fflayer_weight_sharing needs an fflayer_start_tpl.")
        for key, child in _ChildParams(p).items():
            if key == "fflayer_end" and p.fflayer_weight_sharing:
                self.AddChild(key, self.fflayer_start)
            else:
                self.CreateChild(key, child)

    def FProp(self, theta: NestedMap, in_nmap: NestedMap) -> NestedMap:
        """Transforms `features`, `[batch, time, input_dim]`, with `paddings`, `[batch, time]`.

        Returns a copy of `in_nmap` with the new `features`.
        """
        x = self._Features(in_nmap)
        if self.params.remat:
            x = Rematerialize(self._Transform, theta, x, in_nmap["paddings"], layer=self)
        else:
            x = self._Transform(theta, x, in_nmap["paddings"])
        return NestedMap(in_nmap, features=x)

    def zero_state(self, batch_size: int | tf.Tensor) -> NestedMap:
        """The state before a stream's first frame. It is empty if the block is not causal."""
        p = self.params
        if not p.is_causal:
            return NestedMap()
        state = NestedMap(atten_state=NestedMap(), lconv_state=NestedMap())
        for key in _MIXERS[p.layer_order]:
            state[_STATES[key]] = self._children[key].zero_state(batch_size)
        return state

    def StreamStep(
        self, theta: NestedMap, in_nmap: NestedMap, state0: NestedMap
    ) -> tuple[tf.Tensor, tf.Tensor, NestedMap]:
        """`FProp` on the next frames of a stream. Returns features, paddings and the next state.

        The block must be causal, and its attention local. The outputs lag by the attention's
        `right_context`: see `LocalSelfAttention.StreamStep`. The state is a nest of tensors whose
        shapes never change.
        """
        p = self.params
        if not p.is_causal:
            raise ParamsError("streaming needs is_causal=True.")
        has_mask = (p.atten_left_context, p.atten_right_context) != (None, None)
        if has_mask and p.layer_order != "conv":
            raise ParamsError(
                "a stream cannot be masked by atten_left_context or atten_right_context. Give them "
                "to CommonParams, or to a LocalSelfAttention."
            )
        x, paddings, state1 = self._Features(in_nmap), in_nmap["paddings"], NestedMap(state0)
        if p.fflayer_start_tpl:
            x = self.fflayer_start.FProp(theta.fflayer_start, x, paddings)
        for key in _MIXERS[p.layer_order]:
            x, paddings, state1[_STATES[key]] = self._children[key].StreamStep(
                theta[key], x, paddings, state0[_STATES[key]]
            )
        x = self.fflayer_end.FProp(theta.fflayer_end, x, paddings)
        return self.final_ln.FProp(theta.final_ln, x), paddings, state1

    def _Features(self, in_nmap: NestedMap) -> tf.Tensor:
        if not isinstance(in_nmap, Mapping) or not {"features", "paddings"} <= in_nmap.keys():
            raise shapes.InputError("in_nmap must be a NestedMap with features and paddings.")
        return self.CheckInput(in_nmap["features"], "features", ["batch", "time", "input_dim"])

    def _Transform(self, theta: NestedMap, x: tf.Tensor, paddings: tf.Tensor | None) -> tf.Tensor:
        p = self.params
        if p.fflayer_start_tpl:
            x = self.fflayer_start.FProp(theta.fflayer_start, x, paddings)
        for key in _MIXERS[p.layer_order]:
            if key == "lconv":
                x, _ = self.lconv.FProp(theta.lconv, x, paddings)
            else:
                mask = self._ContextMask(x)
                x, _ = self.trans_atten.FProp(theta.trans_atten, x, None, paddings, mask)
        x = self.fflayer_end.FProp(theta.fflayer_end, x, paddings)
        return self.final_ln.FProp(theta.final_ln, x)

    def _ContextMask(self, x: tf.Tensor) -> tf.Tensor | None:
        """`[batch, time, time]`, true where a frame is too far from another to attend to it."""
        p = self.params
        if p.atten_left_context is None and p.atten_right_context is None:
            return None
        batch, time = shapes.GetShape(x, 2)
        ahead = tf.range(time) - tf.range(time)[:, None]
        right_context = 0 if p.is_causal else p.atten_right_context
        is_masked = ahead <= -(p.atten_left_context or time)
        if right_context is not None:
            is_masked |= ahead > right_context
        return tf.broadcast_to(is_masked, [batch, time, time])

    @classmethod
    def FPropMeta(cls, p: Params, in_nmap: NestedMap) -> NestedMap:
        features: Shape = in_nmap.features
        flops = sum(
            child.cls.FPropMeta(child, features).flops for child in _ChildParams(p).values()
        )
        return NestedMap(flops=flops, out_shapes=(NestedMap(in_nmap),))


def _ChildParams(p: ConformerLayer.Params) -> dict[str, BaseLayer.Params]:
    """The children, in the order in which they run."""
    start = ["fflayer_start"] if p.fflayer_start_tpl else []
    children = {}
    for key in (*start, *_MIXERS[p.layer_order], "fflayer_end", "final_ln"):
        is_shared = key == "fflayer_end" and p.fflayer_weight_sharing
        template = p.fflayer_start_tpl if is_shared else p.Get(f"{key}_tpl")
        if template is None:
            raise ParamsError(f"layer_order {p.layer_order!r} needs {key}_tpl to be set.")
        children[key] = template.Copy().Set(name=key, input_dim=p.input_dim)
    if lconv := children.get("lconv"):
        lconv.Set(is_causal=p.is_causal or lconv.Get("is_causal"))
    if atten := children.get("trans_atten"):
        atten.Set(is_masked=p.is_causal or atten.Get("is_masked"))
        if p.dropout_prob is not None:
            atten.Set(atten_dropout_prob=p.dropout_prob, residual_dropout_prob=p.dropout_prob)
    return children
