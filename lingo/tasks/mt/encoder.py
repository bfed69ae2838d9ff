"""The encoder of a translation model."""

from __future__ import annotations

from lingo.core import left_out
from lingo.core.layers.softmax.single_shard import SharedSoftmaxLayer
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.mt.embedder import Embedder
from lingo.tasks.mt.layers import TransformerStack

__all__ = ["TransformerEncoder"]
left_out.ExplainIn(__name__)


class TransformerEncoder(Embedder):
    """Embeddings with sinusoids, then a stack of Transformer layers (Vaswani et al., 2017)."""

    class Params(Embedder.Params):
        shared_emb: SharedSoftmaxLayer.Params | None = None
        """A table in place of `token_emb`, which a `TransformerModel` shares with its decoder."""
        transformer_stack: TransformerStack.Params = TransformerStack.Params()
        """The layers. Their width is set from here."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.shared_emb:
            self.CreateChild("softmax", p.shared_emb.Copy().Set(input_dim=p.model_dim))
        self._CreateEmbeddings(is_shared=bool(p.shared_emb))
        stack = p.transformer_stack.Copy().Set(model_dim=p.model_dim, packed_input=p.packed_input)
        self.CreateChild("transformer_stack", stack, scope="")

    def FProp(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """Encodes `ids` with their `paddings`, `[batch, time]`.

        Returns:
            `encoded`, `[time, batch, model_dim]`; `padding`, `[time, batch]`; and `segment_id`,
            which is `[time, batch]` with `packed_input`, and else None.
        """
        source = self._TimeMajor(input_batch)
        embedded = self._Embed(theta, source.ids, source.positions)
        encoded, padding, segment_id = self.transformer_stack.FProp(
            theta.transformer_stack, embedded, source.paddings, source.segment_id
        )
        return NestedMap(encoded=encoded, padding=padding, segment_id=segment_id)
