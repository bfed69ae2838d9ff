"""The sizes of a UniTransformer's layers, and how their tensors lie on a mesh.

Splits are named after their tensors' axes: b batch, l length, m model width, h hidden width or
heads, d head size, e experts, g groups, c an expert's slots in a group, a its slots in all groups.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

import numpy as np
import tensorflow as tf

from lingo.core.devices.sharding import SplitDims
from lingo.core.layers.activations import Activation
from lingo.core.layers.dropout import DropoutRate
from lingo.core.params import Count, InstantiableParams, NonNegative, ParamsError, Range, Size


class DenseBuilder:
    """Layers that alternate attention with a feed-forward network or a mixture of experts."""

    class Params(InstantiableParams):
        dtype: tf.DType = tf.float32
        """The dtype of the variables. While it is float32, it is the task's."""
        fprop_dtype: tf.DType | None = None
        """The dtype to compute in. None is the task's."""
        model_dim: Size = 1024
        """The width between layers."""
        model_dim_reshape_segments: Size | list[Size] | None = None
        """A hint to Lingvo's compiler, which must divide `model_dim`. It changes no number."""
        ff_dim: Size | None = None
        """The width of a feed-forward network's hidden layer. Required."""
        layer_norm_epsilon: NonNegative = 1e-6
        """Added to the mean square in each norm."""
        dropout_rate: DropoutRate = 0.0
        """Dropout on the stack's input and output, on each layer's result and on hidden layers."""

        attention_num_heads: Size = 1
        """The number of heads."""
        attention_num_memory_heads: Size | None = None
        """The number of key and value heads, which the heads share evenly. None is one each."""
        attention_key_value_dim: Size | None = None
        """The size of a head. Required."""
        attention_combine_dims: bool = False
        """Stores attention's weights as matrices, with heads and head size in one axis."""
        attention_dropout_prob: DropoutRate = 0.0
        """Dropout on attention's probabilities."""
        attention_extra_logit: float | None = None
        """The logit of one more key, whose value is zero."""
        atten_logit_cap: NonNegative = 0.0
        """A cap c turns each attention logit into c·tanh(logit / c). 0 is off."""
        relative_attention_type: Literal["bias"] | None = None
        """`bias` learns a number for each layer, head and range of distances."""
        relative_attention_num_buckets: Size = 32
        """The number of those ranges."""
        relative_attention_max_distance: Size = 128
        """This distance and all beyond it share the last range."""
        relative_attention_use_universal_1d_position: bool = False
        """Measures distances along the row and not by `segment_pos`, so all rows share one bias."""

        e_dim: Annotated[int, Range(at_least=2)] | None = None
        """The number of experts in a layer."""
        moe_hidden_dim: Size | None = None
        """The width of an expert's hidden layer."""
        moe_activation: Activation = "RELU"
        """The activation of experts that are not gated."""
        moe_dropout_rate: DropoutRate = 0.0
        """Dropout on an expert's hidden layer."""
        num_groups: Size | None = None
        """The groups that a batch's tokens are routed in. None is `num_devices`.

        In evaluation each row is a group.
        """
        c_dim: Count | None = None
        """An expert has room for at least this many of a group's choices."""
        capacity_factor: NonNegative | None = None
        """An expert's capacity is this times the group's tokens, divided by `e_dim`. 2 is an even
        share."""

        num_devices: Size = 1
        """The default of `num_groups`."""
        device_mesh_shape: list[Size] | None = None
        """The mesh that the trainer lays its devices out in. None, or all ones, shards nothing."""
        device_mesh: Any = None
        """The devices' numbers, in an array of that shape. None takes them in order."""
        emb_w_split: SplitDims = None
        """The embeddings, `[vocabulary, m]`."""
        mhd_w_split: SplitDims = [0, 1, -1]
        """Attention's weights."""
        kv_mhd_w_split: SplitDims = None
        """The weights of keys and values. None is `mhd_w_split`, except that one head stays
        whole."""
        mh_wi_split: SplitDims = [0, 1]
        """A feed-forward network's first weights."""
        hm_wo_split: SplitDims = [1, 0]
        """A feed-forward network's second weights."""
        emh_split: SplitDims = [0, -1, -1]
        """The experts' first weights."""
        ehm_split: SplitDims = [0, -1, -1]
        """The experts' second weights."""
        one_hot_ids_split: SplitDims = None
        """If set, ids are embedded by a product with one-hot vectors, `[b, l, vocabulary]`."""
        emb_out_split: SplitDims = [0, -1, -1]
        """The embedded ids."""
        blm_split: SplitDims = [0, -1, -1]
        """What passes between layers."""
        blh_split: SplitDims = [0, -1, 1]
        """A feed-forward network's hidden layer."""
        qkv_split: SplitDims = [0, -1, 1, -1]
        """Queries, keys and values, `[b, l, h, d]`."""
        gecm_split: SplitDims = [0, -1, -1, -1]
        """Routed tokens, before they go to their experts' devices and after they come back."""
        eam_split: SplitDims = [0, -1, -1]
        """The experts' inputs and outputs."""
        eah_split: SplitDims = [0, -1, -1]
        """The experts' hidden layers."""
        logits_split: SplitDims = [0, -1, -1]
        """The logits, `[b, l, vocabulary]`."""

    def __init__(self, params: Params) -> None:
        params.Validate()
        self.params = p = params.Copy().Freeze()
        self.ff_dim, self.head_dim = self.Require("ff_dim"), self.Require("attention_key_value_dim")
        self.heads = p.attention_num_heads
        self.kv_heads = p.attention_num_memory_heads or self.heads
        RequireMultiple(
            "attention_num_heads", self.heads, "attention_num_memory_heads", self.kv_heads
        )
        segments = int(np.prod(p.model_dim_reshape_segments or 1))
        RequireMultiple("model_dim", p.model_dim, "model_dim_reshape_segments", segments)
        for name, split in p.IterParams():
            if name.endswith("_split") and split and len(split) != (rank := _Rank(name)):
                raise ParamsError(f"builder.{name} needs {rank} entries, but is {list(split)}.")

    def Require(self, name: str) -> int:
        """Returns the size param `name`, or raises ParamsError if it is not set."""
        if (size := self.params.Get(name)) is None:
            raise ParamsError(f"builder.{name} must be set.")
        return int(size)

    def HeadSplit(self, *, for_keys: bool) -> list[int]:
        """The split of `[m, h, d]` weights, for queries or for keys and values."""
        p = self.params
        if for_keys and p.kv_mhd_w_split:
            return list(p.kv_mhd_w_split)
        m, h, d = p.mhd_w_split or [-1] * 3
        return [m, -1 if for_keys and self.kv_heads == 1 else h, d]


class RecurrentDenseBuilderParallelDecode(DenseBuilder):
    """Layers whose attention and feed-forward network run side by side, for `parallel_ffn`.

    The layers' variables are stacked, and their matrices are stored in pieces.
    """

    class Params(DenseBuilder.Params):
        proj_weight_hdim: Size = 64
        """A piece is at most this many heads wide."""


def RequireMultiple(name: str, size: int, factor_name: str, factor: int) -> None:
    if size % factor:
        raise ParamsError(f"{name} ({size}) must be a multiple of {factor_name} ({factor}).")


def _Rank(split_name: str) -> int:
    ranks = {"emb_w_split": 2, "mh_wi_split": 2, "hm_wo_split": 2, "gecm_split": 4, "qkv_split": 4}
    return ranks.get(split_name, 3)
