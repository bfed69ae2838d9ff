"""An encoder of text with a head for classes: BERT and its kin."""

from __future__ import annotations

from typing import Literal

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit
from lingo.core.base.layer import BaseLayer
from lingo.core.layers.activations import Activation
from lingo.core.layers.attention.batch_major import StackedTransformerLayers
from lingo.core.layers.dense import FCLayer
from lingo.core.layers.embedding import SimpleEmbeddingLayer
from lingo.core.layers.layer_norm import LayerNorm, Normalize
from lingo.core.params import Count, Size
from lingo.core.params.nested_map import NestedMap


class TextEncoder(BaseLayer):
    """What an architecture of the kind `TEXT_ENCODER` configures."""

    class Params(BaseLayer.Params):
        vocab_size: Size = 0
        """The number of ids."""
        num_positions: Size = 0
        """The rows in the table of positions."""
        first_position: Count = 0
        """The row of the first token."""
        num_segments: Count = 0
        """The rows in the table that tells the two texts of a pair apart. With 0 there is none."""
        ln_tpl: BaseLayer.Params = LayerNorm.Params()
        """The norm on the sum of those embeddings."""
        stack: StackedTransformerLayers.Params = StackedTransformerLayers.Params()
        """The layers."""
        head_input: Literal["first", "mean"] = "first"
        """The first token's vector, as in published heads, or the standardised mean of them all."""
        pooler_activation: Activation = "TANH"
        """The activation of the pooler, the layer between `head_input` and the head."""
        num_classes: Count = 0
        """The outputs of the head, whose matrix starts at zero. With 0 there is none."""
        bias_init: float = 0.0
        """What the outputs of a new head start at."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, width = self.params, self.params.stack.mdl_dim
        rows = {"emb": p.vocab_size, "position_emb": p.num_positions, "segment_emb": p.num_segments}
        for name, size in rows.items():
            if size:
                table = SimpleEmbeddingLayer.Params(vocab_size=size, embedding_dim=width)
                self.CreateChild(name, table)
        self.CreateChild("emb_ln", p.ln_tpl.Copy().Set(input_dim=width))
        self.CreateChild("stack", p.stack)
        if p.num_classes:
            pooler = FCLayer.Params(input_dim=width, output_dim=width)
            pooler.params_init = WeightInit.Identity(0.5)  # Where tanh is nearly straight.
            self.CreateChild("pooler", pooler.Set(activation=p.pooler_activation))
            head = FCLayer.Params(input_dim=width, output_dim=p.num_classes, activation="NONE")
            head.Set(params_init=WeightInit.Constant(0.0), bias_init=p.bias_init)
            self.CreateChild("head", head)

    def FProp(
        self, theta: NestedMap, ids: tf.Tensor, paddings: tf.Tensor, segments: tf.Tensor
    ) -> NestedMap:
        """Encodes `[batch, time]` ids, paddings and segments.

        Returns `vectors` `[batch, time, dim]`, their `mean` over time and, with a head, `logits`.
        """
        p = self.params
        positions = p.first_position + tf.range(shapes.GetShape(ids)[1])
        x = self.emb.FProp(theta.emb, ids) + self.position_emb.FProp(theta.position_emb, positions)
        if p.num_segments:
            segments = segments if p.num_segments > 1 else tf.constant(0)
            x += self.segment_emb.FProp(theta.segment_emb, segments)
        x = self.emb_ln.FProp(theta.emb_ln, x)
        x = self.stack.FProp(theta.stack, x, paddings)[0]
        mask = 1 - tf.cast(paddings, x.dtype)[:, :, None]
        outputs = NestedMap(vectors=x, mean=tf.reduce_sum(x * mask, 1) / tf.reduce_sum(mask, 1))
        if p.num_classes:
            pooled = x[:, 0] if p.head_input == "first" else Normalize(outputs.mean, 1e-12)
            pooled = self.pooler.FProp(theta.pooler, pooled)
            outputs.logits = self.head.FProp(theta.head, pooled)
        return outputs
