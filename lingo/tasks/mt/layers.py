"""The stack of Transformer layers in an encoder."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.layers.attention.transformer import TransformerLayer
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.params import Size
from lingo.core.params.nested_map import NestedMap

__all__ = ["TransformerStack"]


def _WideLayer() -> TransformerLayer.Params:
    p = TransformerLayer.Params()
    p.tr_fflayer_tpl.Set(hidden_dim=8192)
    return p


class TransformerStack(BaseLayer):
    """Transformer layers in a row, and optionally a norm, on `[time, batch, model_dim]`."""

    class Params(BaseLayer.Params):
        model_dim: Size = 1024
        """The width of inputs and outputs."""
        num_transformer_layers: Size = 6
        """The number of layers."""
        transformer_tpl: TransformerLayer.Params = _WideLayer()
        """The layers. Their width is set from here."""
        ln_output: bool = False
        """Normalises the outputs."""
        ln_tpl: BaseLayer.Params = LayerNorm.Params()
        """The norm that `ln_output` applies."""
        packed_input: bool = False
        """Rows hold several sentences, which segment ids keep apart."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        layer = p.transformer_tpl.Copy().Set(source_dim=p.model_dim, packed_input=p.packed_input)
        names = [f"trans_{i}" for i in range(p.num_transformer_layers)]
        self.CreateChildren("trans", [layer.Copy().Set(name=name) for name in names])
        if p.ln_output:
            norm = p.ln_tpl.Copy().Set(name="enc_out_ln", input_dim=p.model_dim)
            self.CreateChild("layer_norm_out", norm)

    def FProp(
        self,
        theta: NestedMap,
        transformer_input: tf.Tensor,
        paddings: tf.Tensor,
        src_segment_id: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """The outputs, and the `[time, batch]` paddings and segment ids as they came."""
        x = transformer_input
        for layer, weights in zip(self.trans, theta.trans, strict=True):
            x, _ = layer.FProp(weights, x, paddings, source_segment_id=src_segment_id)
        if self.params.ln_output:
            x = self.layer_norm_out.FProp(theta.layer_norm_out, x)
        return x, paddings, src_segment_id
