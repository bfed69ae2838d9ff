"""Merging the contexts of several sources into one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal, get_args

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.layers.attention.time_major.base import BaseAttentionLayer
from lingo.core.layers.attention.time_major.single_headed import AdditiveAttention
from lingo.core.layers.dense import ProjectionLayer
from lingo.core.layers.mixing import GatedAverageLayer, WeightedSum
from lingo.core.params import REQUIRED, Count, ParamsError, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

_MergerOp = Literal["mean", "atten", "concat", "sum", "weighted_sum", "gated_avg"]


class MergerLayer(BaseLayer):
    """Merges a list of tensors into one, with optional projections before and after."""

    class Params(BaseLayer.Params):
        merger_op: _MergerOp = REQUIRED
        """How. `atten` attends over the list, and `weighted_sum` learns a weight for each."""
        source_dim: Count = 0
        """For `atten` and `gated_avg`, the width of the tensors."""
        query_dim: Count = 0
        """For `atten`, the width of the query."""
        hidden_dim: Count = 0
        """For `atten`, the width in which they are compared."""
        num_sources: Count = 0
        """For `weighted_sum` and `gated_avg`, the length of the list."""
        attention_tpl: BaseAttentionLayer.Params = AdditiveAttention.Params()
        """The template for `atten`."""
        gated_avg_tpl: GatedAverageLayer.Params = GatedAverageLayer.Params()
        """The template for `gated_avg`."""
        pre_proj_input_dims: list[Size] | None = None
        """The width of each tensor, if they are to be projected first."""
        pre_proj_output_dims: list[Size] | None = None
        """The width of each after that."""
        proj_tpl: ProjectionLayer.Params = ProjectionLayer.Params(
            batch_norm=False, has_bias=True, weight_norm=True
        )
        """The template of those projections."""
        post_proj: BaseLayer.Params | None = None
        """A layer to apply to the result."""

        def _UnusedParams(self) -> UnusedParams:
            if self.merger_op != "atten":
                yield ["query_dim", "hidden_dim"], f"merger_op is {self.merger_op}, not atten."

    MERGER_OPS: ClassVar[list[str]] = list(get_args(_MergerOp))
    _SCOPES_CHILDREN = False

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.merger_op == "atten":
            widths = {name: p.Get(name) for name in ("source_dim", "query_dim", "hidden_dim")}
            self.CreateChild("atten", p.attention_tpl.Copy().Set(**widths))
        elif p.merger_op in ("weighted_sum", "gated_avg") and not p.num_sources:
            raise ParamsError(f"merger_op {p.merger_op} needs num_sources.")
        elif p.merger_op == "weighted_sum":
            equal = WeightInit.Constant(1 / p.num_sources)
            self.CreateVariable("sum_weight", WeightParams([p.num_sources], equal))
        elif p.merger_op == "gated_avg":
            average = p.gated_avg_tpl.Copy().Set(num_nodes=p.source_dim, num_inputs=p.num_sources)
            self.CreateChild("gated_average", average.Set(name="g_avg_merger"))
        inputs, outputs = p.pre_proj_input_dims or [], p.pre_proj_output_dims or []
        if len(inputs) != len(outputs):
            raise ParamsError("pre_proj_input_dims and pre_proj_output_dims must be equally long.")
        if inputs:
            projections = [
                p.proj_tpl.Copy().Set(name=f"merger_pre_proj_{i}", input_dim=a, output_dim=b)
                for i, (a, b) in enumerate(zip(inputs, outputs, strict=True))
            ]
            self.CreateChildren("pre_proj", projections)
        if p.post_proj:
            scope = f"{p.name}/{p.post_proj.name or 'post_proj'}"
            self.CreateChild("post_proj", p.post_proj, scope=scope)

    def FProp(
        self, theta: NestedMap, inputs: Sequence[tf.Tensor], query_vec: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Merges tensors `[..., dim]`. A list of one gives that tensor, with no projection.

        `atten` needs a `query_vec`, `[..., query_dim]`.
        """
        p = self.params
        inputs = [self.CheckInput(x, "inputs", [..., "dim"]) for x in inputs]
        count = len(p.pre_proj_input_dims or inputs)
        if not inputs or len(inputs) != count:
            raise InputError(f"inputs must be a list of {count or 'some'}, but has {len(inputs)}.")
        if len(inputs) == 1:
            return inputs[0]
        if p.pre_proj_input_dims:
            inputs = [self.pre_proj[i].FProp(theta.pre_proj[i], x) for i, x in enumerate(inputs)]
        merged = self._Merge(theta, inputs, query_vec)
        return self.post_proj.FProp(theta.post_proj, merged) if p.post_proj else merged

    def _Merge(self, theta: NestedMap, inputs: list[tf.Tensor], query: tf.Tensor) -> tf.Tensor:
        match self.params.merger_op:
            case "concat":
                return tf.concat(inputs, -1)
            case "sum":
                return tf.reduce_sum(tf.stack(inputs), 0)
            case "mean":
                return tf.reduce_mean(tf.stack(inputs), 0)
            case "weighted_sum":
                return WeightedSum(theta.sum_weight, inputs)
            case "gated_avg":
                return self.gated_average.FProp(theta.gated_average, inputs)
        query = self.CheckInput(query, "query_vec", [..., "query_dim"])
        *leading, width = shapes.GetShape(inputs[0])
        source = tf.reshape(tf.stack(inputs), [len(inputs), -1, width])
        query = tf.reshape(query, [-1, self.params.query_dim])
        context, _ = self.atten.FProp(theta.atten, query, source, source)
        return tf.reshape(context, [*leading, context.shape[-1]])
