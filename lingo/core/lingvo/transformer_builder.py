"""The builder of Transformer encoders: Lingvo's `batch_major_attention.Builder`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated

import tensorflow as tf

from lingo.core.layers import activations
from lingo.core.layers.activations import Activation, GatedActivation
from lingo.core.layers.attention.batch_major import MultiHeadedAttention, PaddingLayer, StrideLayer
from lingo.core.layers.dropout import DropoutRate
from lingo.core.layers.experts import TransformerShardedMoeLayer
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.layers.pipelining import PipeliningLayer
from lingo.core.layers.residual import ResidualAddLayer, StochasticResidualLayer
from lingo.core.lingvo import conv_layers_builder
from lingo.core.lingvo.builder import Base, LayerParams, Wire
from lingo.core.params import Count, NonNegative, ParamsError, Range, Size


class Builder(conv_layers_builder.GatedConvolutionParts):
    """Makes blocks that take and return a NestedMap, and stacks of them.

    That holds `vec`, `[batch, time, model_dim]`, and `paddings`, `[batch, time]`. With
    `packed_input` it also holds a `segment_mask`. Each block normalises its input.

    >>> from lingo.core.params.nested_map import NestedMap
    >>> builder = Builder.Params(model_dim=8, num_heads=2, ff_hidden_dim=16).Instantiate()
    >>> encoder = builder.TransformerEncoderStack("encoder", 2).Instantiate()
    >>> frames = NestedMap(vec=tf.ones([2, 5, 8]), paddings=tf.zeros([2, 5]))
    >>> encoder.FPropDefaultTheta(frames).vec.shape.as_list()
    [2, 5, 8]
    """

    class Params(Base.Params):
        model_dim: Size = 4
        """The width of `vec`."""
        num_heads: Size = 1
        """The heads of the attention, and of the lightweight convolution."""
        packed_input: bool = False
        """Rows hold several sequences, which `segment_mask` keeps apart."""
        residual_dropout_prob: DropoutRate = 0.0
        """Dropout on what each block adds to its input."""
        survival_prob: Annotated[float, Range(above=0, at_most=1)] = 1.0
        """The chance that a block adds anything to an example in training."""
        layernorm_tpl: LayerParams = LayerNorm.Params()
        """The blocks' norm."""
        ln_use_bias: bool = True
        """Gives it a bias."""

        atten_tpl: MultiHeadedAttention.Params | list[MultiHeadedAttention.Params] = (
            MultiHeadedAttention.Params()
        )
        """The attention, or one for each layer of a stack. The next params replace its own."""
        attention_hidden_dim: Size | None = None
        """The width of all heads together. None is `model_dim`."""
        atten_dropout_prob: DropoutRate = 0.0
        """Dropout on the probabilities, and on the lightweight convolution's filters."""
        enable_query_scale: bool = True
        """Divides the logits by the root of a head's width."""
        enable_per_dim_scale: bool = True
        """Learns a scale for each dimension of the query."""
        use_bias: bool = True
        """Gives the attention's projections a bias."""
        default_enable_qkv_proj_in_onestep: bool = False
        """Makes queries, keys and values by one projection, in layers that keep every frame."""
        selfatten_enable_value_proj: bool = True
        """Projects the values."""
        selfatten_add_unnormalized_input: bool = True
        """The skip connection carries the raw input, and not the normalised one."""

        ff_hidden_dim: Size = 4
        """The width within the feed-forward blocks."""
        ff_activation_fn: Activation = "RELU"
        """The activation of the feed-forward blocks."""
        relu_dropout_prob: DropoutRate = 0.0
        """Dropout after it."""
        ff_residual_weight: float = 1.0
        """Scales what they add to their input."""
        ff_apply_residual: bool = True
        """False leaves out their skip connection."""
        ff_use_paddings: bool = True
        """Zeroes their padded outputs. If false, they neither take nor return `paddings`."""

        glu_with_tanh: bool = False
        """Applies tanh to the values of the gated unit in `LConv`."""
        conv_activation: Activation = "RELU"
        """The activation in `_DepthwiseConv2D`."""
        norm_layer_tpl: LayerParams | None = None
        """The norm in `_DepthwiseConv2D`. None is batch norm."""

        num_experts: Count = 0
        """The experts of `MoE`. See `TransformerShardedMoeLayer` for this and the next four."""
        num_groups: Size = 1
        """The groups in which frames compete for them."""
        expert_capacity_dim: Count = 0
        """The minimum capacity of an expert, in tokens."""
        expert_capacity_factor: NonNegative = 1.0
        """An expert's capacity, as a multiple of an even share of the tokens."""
        moe_activation: Activation | GatedActivation = "RELU"
        """The experts' activation."""

        num_splits: Size = 1
        """Above 1, makes a stack a pipeline of this many stages. Their names replace its own."""
        num_micro_batches: Size = 1
        """How many parts that pipeline cuts the batch into."""

    @classmethod
    def SetCanonicalShardingParams(cls, params: Params) -> None:
        """Leaves `params` as they are. Where a weight lies on a mesh changes no number."""

    # Stacks.

    def TransformerEncoderStack(self, name: str, num_layers: int = 1) -> LayerParams:
        """Returns a stack of `num_layers` of `TransformerEncoderLayer`."""
        layers = [
            self.TransformerEncoderLayer(f"iter_{i:03d}", layer_idx=i) for i in range(num_layers)
        ]
        return self.Stack(name, layers)

    def LConvStack(
        self, name: str, kernel_sizes: Sequence[int], is_causal: bool = False
    ) -> LayerParams:
        """An `LconvBlock` for each kernel size."""
        sizes = enumerate(kernel_sizes)
        return self.Stack(
            name, [self.LconvBlock(f"block_{i}", k, is_causal, None) for i, k in sizes]
        )

    def Stack(
        self, name: str, blocks: Sequence[LayerParams], output_all_layer_hiddens: bool = False
    ) -> LayerParams:
        """The blocks in a row. It returns the last one's output, or a tuple of all of theirs."""
        if not output_all_layer_hiddens:
            return self._MaybeSplit(name, blocks) or self._Seq(name, *blocks)
        values = ["input", *(f"output_{i}" for i in range(len(blocks)))]
        wires = [(f"{values[i]}->{values[i + 1]}", block) for i, block in enumerate(blocks)]
        return self._Graph(name, values[:1], values[1:], *wires)

    def Seq(self, name: str, *subs: LayerParams) -> LayerParams:
        return self._Seq(name, *subs)

    def _MaybeSplit(self, name: str, blocks: Sequence[LayerParams]) -> LayerParams | None:
        """Returns the blocks as a pipeline, or None if the params ask for none."""
        p = self.params
        if p.num_splits == p.num_micro_batches == 1:
            return None
        size = math.ceil(len(blocks) / p.num_splits)
        stages = [blocks[i * size : (i + 1) * size] for i in range(p.num_splits)]
        if not stages[-1]:
            raise ParamsError(
                f"{len(blocks)} blocks, {size} to a stage, do not fill num_splits={p.num_splits}."
            )
        return PipeliningLayer.Params(
            name=name,
            cell_tpl=[self._Seq(f"cell_{i}", *stage) for i, stage in enumerate(stages)],
            num_micro_batches=p.num_micro_batches,
            nested_map_fprop=True,
        )

    # Blocks. Those that treat each frame alone accept `is_causal` only to share one signature.

    def TransformerEncoderLayer(
        self,
        name: str,
        stride: int = 1,
        first_n: int | None = None,
        ff_hidden_dim: int | None = None,
        num_heads: int | None = None,
        use_moe: bool = False,
        layer_idx: int | None = None,
    ) -> LayerParams:
        """Self-attention, then `Feedforward` or `MoE`.

        Its outputs are the frames that a `StrideLayer` with `stride` and `first_n` keeps.
        `layer_idx` picks from a list in `atten_tpl`.
        """
        atten = self._StridedAttention("self_atten", stride, first_n, num_heads, layer_idx)
        if use_moe:
            second = self.MoE("moe", ff_hidden_dim=ff_hidden_dim)
        else:
            second = self.Feedforward("ff", ff_hidden_dim=ff_hidden_dim)
        return self._Seq(name, self._Seq("block", atten, second))

    def Feedforward(
        self,
        name: str,
        is_causal: bool = False,
        ff_hidden_dim: int | None = None,
        qdomain: None = None,
        use_paddings: bool | None = None,
    ) -> LayerParams:
        """Two linear layers with biases, and the activation between them."""
        p = self.params
        hidden_dim = ff_hidden_dim or p.ff_hidden_dim
        branch = self._Seq(
            "feedforward",
            self._DefaultLN("ln"),
            self._Linear("linear01", p.model_dim, hidden_dim, qdomain=qdomain),
            self._Bias("bias01", hidden_dim),
            self._Activation("act", p.ff_activation_fn),
            self._Dropout("relu_dropout", p.relu_dropout_prob),
            self._Linear("linear02", hidden_dim, p.model_dim, qdomain=qdomain),
            self._Bias("bias02", p.model_dim),
            self._Dropout("dropout", p.residual_dropout_prob),
        )
        return self._FeedforwardBlock(name, [("i.vec->y", branch)], use_paddings)

    def GatedFeedforward(
        self,
        name: str,
        is_causal: bool = False,
        ff_hidden_dim: int | None = None,
        activation_fn: Callable[[tf.Tensor], tf.Tensor] = tf.nn.relu,
        use_paddings: bool | None = None,
    ) -> LayerParams:
        """(`activation_fn`(x·`wi0`) ⊙ x·`wi1`)·`wo`, without biases (Shazeer, 2020)."""
        p = self.params
        hidden_dim = ff_hidden_dim or p.ff_hidden_dim
        gate = self._Fn("gelu", lambda gates, values: activation_fn(gates) * values, lambda x, _: x)
        branch = self._Graph(
            "feedforward",
            ["x"],
            ["y"],
            ("x->normalized", self._DefaultLN("ln")),
            ("normalized->gates", self._Linear("wi0", p.model_dim, hidden_dim)),
            ("normalized->gated", self._Linear("wi1", p.model_dim, hidden_dim)),
            ("gates,gated->hidden", gate),
            ("hidden->kept", self._Dropout("dropout", p.relu_dropout_prob)),
            ("kept->y", self._Linear("wo", hidden_dim, p.model_dim)),
        )
        dropout = self._Dropout("dropout", p.residual_dropout_prob)
        return self._FeedforwardBlock(name, [("i.vec->x", branch), ("x->y", dropout)], use_paddings)

    def GatedGeluFeedforward(
        self, name: str, is_causal: bool = False, ff_hidden_dim: int | None = None
    ) -> LayerParams:
        """`GatedFeedforward` with the tanh approximation of GELU."""
        gelu = activations.GetFn("GELU_APPROXIMATE")
        return self.GatedFeedforward(name, is_causal, ff_hidden_dim, gelu)

    def MoE(
        self, name: str, is_causal: bool = False, ff_hidden_dim: int | None = None
    ) -> LayerParams:
        """A `TransformerShardedMoeLayer`."""
        p = self.params
        experts = TransformerShardedMoeLayer.Params(
            name=name,
            input_dim=p.model_dim,
            output_dim=p.model_dim,
            hidden_dim=ff_hidden_dim or p.ff_hidden_dim,
            activation=p.moe_activation,
            residual_weight=p.ff_residual_weight,
            residual_dropout_prob=p.residual_dropout_prob,
            relu_dropout_prob=p.relu_dropout_prob,
            num_experts=p.num_experts,
            num_groups=p.num_groups,
            expert_capacity_dim=p.expert_capacity_dim,
            expert_capacity_factor=p.expert_capacity_factor,
            fprop_dtype=p.fprop_dtype,
        )
        paddings = "i.paddings->o.paddings", self._Id("id")
        return self._Block(name, ("i.vec,i.paddings->o.vec", experts), paddings)

    def LConv(
        self,
        name: str,
        kernel_size: int,
        is_causal: bool = False,
        convolution_fn: Callable[..., LayerParams] | None = None,
        linear_qdomain: None = None,
        conv_qdomain: None = None,
    ) -> LayerParams:
        """A gated unit, a convolution and a linear layer (Wu et al., 2019).

        `convolution_fn` is `_NormalizedDepthwiseConv2D`, unless it is another such method.
        """
        if self.params.packed_input:
            raise ParamsError(
                "LConv would mix the frames of neighbouring packed sequences. Unset packed_input."
            )
        dim = self.params.model_dim
        before = self._Seq(
            "pre_conv",
            self._DefaultLN("ln"),
            self._Linear("linear", dim, 2 * dim, qdomain=linear_qdomain),
            self._Bias("bias", 2 * dim),
            self._Glu("glu"),
            self._ExpandDims("expand"),
        )
        convolution_fn = convolution_fn or self._NormalizedDepthwiseConv2D
        conv = convolution_fn("conv", kernel_size, is_causal, qdomain=conv_qdomain)
        after = self._Seq(
            "post_conv",
            self._Squeeze("squeeze"),
            self._Linear("linear", dim, dim, qdomain=linear_qdomain),
            self._Bias("bias", dim),
            self._Dropout("dropout", self.params.residual_dropout_prob),
        )
        wires = conv_layers_builder.ResidualWires(before, conv, after, self._Add("add"))
        return self._Block(name, *wires)

    def LconvBlock(
        self,
        name: str,
        kernel_size: int,
        is_causal: bool,
        convolution_fn: Callable[..., LayerParams] | None,
    ) -> LayerParams:
        """`LConv`, then `Feedforward`."""
        lconv = self.LConv("lconv", kernel_size, is_causal, convolution_fn)
        return self._Seq(name, lconv, self.Feedforward("ff", is_causal))

    def MeshSplit(self, name: str, tensor_split_dims_mapping: object) -> LayerParams:
        """Passes its input on. Where a tensor lies on a mesh changes no number."""
        return self._Id(name)

    def _StridedAttention(
        self,
        name: str,
        stride: int = 1,
        first_n: int | None = None,
        num_heads: int | None = None,
        layer_idx: int | None = None,
    ) -> LayerParams:
        """Self-attention from the frames that a `StrideLayer` keeps, to all frames."""
        p = self.params
        template, keeps_all = self._AttentionTemplate(layer_idx), stride == 1 and first_n is None
        atten = self._MultiHeadedAtten(
            "atten",
            num_heads,
            enable_qkv_proj_in_onestep=keeps_all and p.default_enable_qkv_proj_in_onestep,
            enable_qk_proj_in_onestep=keeps_all and template.enable_qk_proj_in_onestep,
            query_stride=stride,
            query_first_n=first_n,
            atten_tpl=template,
        )
        keep = functools.partial(self._Stride, stride=stride, first_n=first_n)
        skip = "i.vec" if p.selfatten_add_unnormalized_input else "normalized"
        arguments, masks = "query,normalized,normalized,i.paddings", []
        if p.packed_input:
            arguments += ",mask"
            masks = [
                ("i.segment_mask->mask", keep("segment_mask_query_stride", axis=2)),
                ("mask->o.segment_mask", keep("segment_mask_context_stride", axis=3)),
            ]
        return self._Graph(
            name,
            ["i"],
            ["o"],
            *masks,
            ("i.vec->normalized", self._DefaultLN("LN")),
            ("normalized->query", keep("query_after_stride")),
            (f"{arguments}->context,probs", atten),
            ("context->y", self._Dropout("dropout", p.residual_dropout_prob)),
            (f"{skip}->skip", keep("before_add")),
            ("skip,y->o.vec", self._Add("add")),
            ("i.paddings->o.paddings", keep("padding_after_Stride")),
        )

    def _Block(self, name: str, *wires: Wire) -> LayerParams:
        """A graph from `i` to `o`, which passes on the segment mask if there is one."""
        if self.params.packed_input:
            wires += (("i.segment_mask->o.segment_mask", self._Id("segment_mask")),)
        return self._Graph(name, ["i"], ["o"], *wires)

    def _FeedforwardBlock(
        self, name: str, branch: list[Wire], use_paddings: bool | None
    ) -> LayerParams:
        """Adds `y`, which `branch` makes, to the input."""
        p = self.params
        if use_paddings is None:
            use_paddings = p.ff_use_paddings
        if use_paddings:
            finish = [
                ("added,i.paddings->o.vec", self._Pad("pad")),
                ("i.paddings->o.paddings", self._Id("id")),
            ]
        else:
            finish = [("added->o.vec", self._Id("id_vec"))]
        add = "i.vec,y->added", self._Add("add", p.ff_residual_weight, p.ff_apply_residual)
        return self._Block(name, *branch, add, *finish)

    # Single layers.

    def _AttentionTemplate(self, layer_idx: int | None) -> MultiHeadedAttention.Params:
        given: MultiHeadedAttention.Params | list[MultiHeadedAttention.Params] = (
            self.params.atten_tpl
        )
        if not isinstance(given, list):
            return given
        if layer_idx is None or layer_idx >= len(given):
            raise ParamsError(f"atten_tpl has {len(given)} entries, but layer_idx is {layer_idx}.")
        return given[layer_idx]

    def _MultiHeadedAtten(
        self,
        name: str,
        num_heads: int | None = None,
        enable_qkv_proj_in_onestep: bool = False,
        enable_qk_proj_in_onestep: bool = False,
        query_stride: int = 1,
        query_first_n: int | None = None,
        atten_tpl: MultiHeadedAttention.Params | None = None,
    ) -> LayerParams:
        p, atten = self.params, (atten_tpl or self._AttentionTemplate(None)).Copy()
        uses_positions = atten.rope_tpl or atten.relative_bias_tpl or atten.sliding_window
        if atten.cls is not MultiHeadedAttention or uses_positions:
            # Such attention would take query i for frame i, so it refuses any stride but 1.
            atten.Set(query_stride=query_stride)
        return atten.Set(
            name=name,
            input_dim=p.model_dim,
            hidden_dim=p.attention_hidden_dim or p.model_dim,
            num_heads=num_heads or p.num_heads,
            atten_dropout_prob=p.atten_dropout_prob,
            enable_value_proj=p.selfatten_enable_value_proj,
            enable_query_scale=p.enable_query_scale,
            enable_per_dim_scale=p.enable_per_dim_scale,
            enable_qkv_proj_in_onestep=enable_qkv_proj_in_onestep,
            enable_qk_proj_in_onestep=enable_qk_proj_in_onestep,
            packed_input=p.packed_input,
            use_bias=p.use_bias,
            fprop_dtype=p.fprop_dtype,
        )

    def _Dropout(self, name: str, drop_prob: float) -> LayerParams:  # type: ignore[override]
        return super()._Dropout(name, 1 - drop_prob)

    def _Add(
        self, name: str, residual_weight: float = 1.0, apply_residual: bool = True
    ) -> LayerParams:
        settings = {"name": name, "residual_weight": residual_weight}
        if self.params.survival_prob == 1:
            return ResidualAddLayer.Params(apply_residual=apply_residual).Set(**settings)
        if not apply_residual:
            raise ParamsError("a survival_prob under 1 needs the skip connection.")
        return StochasticResidualLayer.Params(survival_prob=self.params.survival_prob).Set(
            **settings
        )

    def _DefaultLN(self, name: str, input_dim: int | None = None) -> LayerParams:
        p = self.params
        norm: LayerParams = p.layernorm_tpl.Copy().Set(name=name, fprop_dtype=p.fprop_dtype)
        return norm.Set(input_dim=input_dim or p.model_dim, bias=p.ln_use_bias)

    def _Glu(self, name: str) -> LayerParams:
        return self._GatedUnit(name, self.params.glu_with_tanh)

    def _Pad(self, name: str) -> LayerParams:
        return PaddingLayer.Params(name=name)

    def _Stride(
        self, name: str, stride: int, first_n: int | None = None, axis: int = 1
    ) -> LayerParams:
        return StrideLayer.Params(name=name, stride=stride, first_n=first_n, axis=axis)

    def _DepthwiseConv2D(
        self, name: str, filter_size: int, is_causal: bool = False, qdomain: None = None
    ) -> LayerParams:
        p = self.params
        return self._ConvolutionBuilder().DepthwiseConv2D(
            name,
            p.model_dim,
            1,
            (filter_size, 1),
            activation=p.conv_activation,
            is_causal=is_causal,
            qdomain=qdomain,
        )

    def _NormalizedDepthwiseConv2D(
        self, name: str, kernel_size: int, is_causal: bool = False, qdomain: None = None
    ) -> LayerParams:
        p = self.params
        sizes = kernel_size, p.num_heads, p.model_dim
        return self._ConvolutionBuilder().NormalizedDepthwiseConv2D(
            name, *sizes, p.atten_dropout_prob, is_causal=is_causal, qdomain=qdomain
        )

    def _ConvolutionBuilder(self) -> conv_layers_builder.Builder:
        p = conv_layers_builder.Builder.Params(fprop_dtype=self.params.fprop_dtype)
        p.norm_layer_tpl = self.params.norm_layer_tpl or p.norm_layer_tpl
        return conv_layers_builder.Builder(p)
