"""The decoder of a translation model."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from lingo.core import left_out
from lingo.core.base import shapes, tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.layers.attention.transformer import TransformerLayer
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.layers.softmax.base import SoftmaxLayer
from lingo.core.layers.softmax.cross_entropy import SparseCrossEntropy
from lingo.core.layers.softmax.full import SimpleFullSoftmax
from lingo.core.layers.softmax.single_shard import SharedSoftmaxLayer
from lingo.core.layers.softmax.smoothing import UniformLabelSmoother
from lingo.core.model.metrics import Metrics
from lingo.core.params import ParamsError, Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.mt.embedder import Embedder

__all__ = ["DecoderOutput", "TransformerDecoder"]
left_out.ExplainIn(__name__)


class DecoderOutput(NamedTuple):
    """The results of `ComputeLoss` and `ComputePredictions`."""

    metrics: Metrics
    predictions: NestedMap
    per_sequence: dict[str, tf.Tensor]


def _Layer() -> TransformerLayer.Params:
    p = TransformerLayer.Params(source_dim=1024)
    p.tr_atten_tpl.source_dim = 1024
    p.tr_fflayer_tpl.Set(input_dim=1024)
    return p


class TransformerDecoder(Embedder):
    """Predicts each token of a translation from those before it and from the encoder's outputs."""

    class Params(Embedder.Params):
        source_dim: Size = 1024
        """The width of the encoder's outputs, which must equal `model_dim`."""
        num_trans_layers: Size = 6
        """The number of layers."""
        trans_tpl: TransformerLayer.Params = _Layer()
        """The layers. Their width, masks and cross-attention are set from here."""
        ln_output: bool = False
        """Normalises the last layer's outputs."""
        ln_tpl: BaseLayer.Params = LayerNorm.Params()
        """The norm that `ln_output` applies."""
        softmax: SoftmaxLayer.Params | SharedSoftmaxLayer.Params = SimpleFullSoftmax.Params(
            num_classes=32000, num_shards=8
        )
        """The output layer. A `SharedSoftmaxLayer` takes the place of `token_emb` too."""
        label_smoothing: BaseLayer.Params | None = None
        """Turns labels into distributions, as a `UniformLabelSmoother` does."""
        per_word_avg_loss: bool = False
        """The loss is the mean over tokens, and not the mean over sentences of their sums."""
        per_example_tensors: bool = False
        """`ComputeLoss` also gives `per_example_loss` `[time, batch]`, `per_sequence_loss`
        `[batch]`, which is its weighted sum over each row, and `loss`."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.source_dim != p.model_dim:
            raise ParamsError(f"source_dim ({p.source_dim}) must equal model_dim ({p.model_dim}).")
        self._is_shared = isinstance(p.softmax, SharedSoftmaxLayer.Params)
        self._CreateEmbeddings(is_shared=self._is_shared)
        layer = p.trans_tpl.Copy().Set(
            source_dim=p.model_dim,
            has_aux_atten=True,
            mask_self_atten=True,
            packed_input=p.packed_input,
        )
        names = [f"trans_layer_{i}" for i in range(p.num_trans_layers)]
        self.CreateChildren("trans", [layer.Copy().Set(name=name) for name in names])
        if p.ln_output:
            norm = p.ln_tpl.Copy().Set(name="dec_out_ln", input_dim=p.model_dim)
            self.CreateChild("layer_norm_out", norm)
        self.CreateChild("softmax", p.softmax.Copy().Set(input_dim=p.model_dim))
        if p.label_smoothing:
            smoother = p.label_smoothing.Copy().Set(num_classes=self.num_classes)
            self.CreateChild("smoother", smoother)

    @property
    def num_classes(self) -> int:
        """The number of ids that it can write."""
        return int(self._output_layer.params.num_classes)

    @property
    def _output_layer(self) -> Any:
        return self.softmax.softmax if self._is_shared else self.softmax

    def FProp(
        self, theta: NestedMap, encoder_outputs: NestedMap, targets: NestedMap
    ) -> DecoderOutput:
        """`ComputePredictions`, then `ComputeLoss`."""
        predictions = self.ComputePredictions(theta, encoder_outputs, targets)
        metrics, per_sequence = self.ComputeLoss(theta, predictions, targets)
        return DecoderOutput(metrics, predictions, per_sequence)

    def ComputePredictions(
        self, theta: NestedMap, encoder_outputs: NestedMap, targets: NestedMap
    ) -> NestedMap:
        """`softmax_input`, `[time, batch, model_dim]`, for `ids` and `paddings` `[batch, time]`."""
        target, source = self._TimeMajor(targets), encoder_outputs
        x = self._Embed(theta, target.ids, target.positions)
        segments = target.segment_id, source.get("segment_id")
        for layer, weights in zip(self.trans, theta.trans, strict=True):
            x, _ = layer.FProp(
                weights, x, target.paddings, source.encoded, source.padding, *segments
            )
        return NestedMap(softmax_input=self._NormalizeOutput(theta, x))

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, targets: NestedMap
    ) -> tuple[Metrics, dict[str, tf.Tensor]]:
        """The cross-entropy with `labels`, which count by their `weights`, both `[batch, time]`.

        As in Lingvo, label smoothing is part of `log_pplx` too.
        """
        p = self.params
        xent = self._Xent(theta, predictions.softmax_input, targets)
        weights = tf.cast(tf.transpose(targets.weights), xent.dtype)
        per_row = tf.reduce_sum(tensors.ApplyPadding(tf.equal(weights, 0), xent) * weights, 0)
        total, tokens = tf.reduce_sum(per_row), tf.reduce_sum(weights)
        count = tokens if p.per_word_avg_loss else tf.cast(CountSentences(targets), total.dtype)
        metrics = {
            "loss": (tf.math.divide_no_nan(total, count), count),
            "log_pplx": (tf.math.divide_no_nan(total, tokens), tokens),
        }
        each = {"per_example_loss": xent, "per_sequence_loss": per_row, "loss": metrics["loss"][0]}
        return metrics, each if p.per_example_tensors else {}

    def _Xent(self, theta: NestedMap, x: tf.Tensor, targets: NestedMap) -> tf.Tensor:
        """Each token's loss, `[time, batch]`."""
        weights, labels = tf.transpose(targets.weights), tf.transpose(targets.labels)
        if not self.params.label_smoothing:
            return self.softmax.FProp(theta.softmax, x, weights, labels).per_example_xent
        if self._CanSmoothSparsely():
            logits = self.softmax.Logits(theta.softmax, x)
            return SparseCrossEntropy(logits, labels, self.smoother.params.uncertainty)
        probs = self.smoother.FProp(theta.smoother, targets.paddings, targets.labels, targets.ids)
        probs = tf.transpose(probs, [1, 0, 2])
        return self.softmax.FProp(theta.softmax, x, weights, None, probs).per_example_xent

    def _CanSmoothSparsely(self) -> bool:
        """Whether the loss is the usual one, which needs no label as wide as the vocabulary."""
        return (
            type(self.smoother) is UniformLabelSmoother
            and self.smoother.params.token_id_uncertainty_larger is None
            and type(self._output_layer) is SimpleFullSoftmax
            and not self._output_layer.params.chunk_size
        )

    def PackSource(self, theta: NestedMap, encoder_outputs: NestedMap) -> list[NestedMap]:
        """Each layer's keys and values of sources that are not packed, for `ExtendStep`."""
        source = encoder_outputs.encoded, encoder_outputs.padding
        layers = zip(self.trans, theta.trans, strict=True)
        return [layer.PackSource(weights, *source) for layer, weights in layers]

    def InitStates(
        self, theta: NestedMap, batch_size: int | tf.Tensor, max_length: int | tf.Tensor
    ) -> list[NestedMap]:
        """Each layer's empty cache, `[max_length, batch_size, dim]`."""
        layers = zip(self.trans, theta.trans, strict=True)
        return [layer.InitStates(weights, batch_size, max_length) for layer, weights in layers]

    def ExtendStep(
        self,
        theta: NestedMap,
        source: list[NestedMap],
        ids: tf.Tensor,
        states: list[NestedMap],
        position: tf.Tensor,
        *,
        grows: bool = False,
    ) -> tuple[tf.Tensor, list[NestedMap]]:
        """The logits of the token after `ids`, which stand at `position`, and the new caches.

        Args:
            theta: The weights.
            source: From `PackSource`. Each source may have several consecutive rows of `ids`.
            ids: `[batch]`.
            states: From `InitStates` or the last call.
            position: A scalar, or `[batch]`.
            grows: The caches hold just the earlier steps, and each gets one step longer.
        """
        x, new_states = self._Embed(theta, ids, position), []
        for layer, weights, aux, old in zip(self.trans, theta.trans, source, states, strict=True):
            x, _, new = layer.ExtendStep(weights, x, old, aux, None, None if grows else position)
            new_states.append(new)
        return self.softmax.Logits(theta.softmax, self._NormalizeOutput(theta, x)), new_states

    def FPropByStep(
        self, theta: NestedMap, encoder_outputs: NestedMap, targets: NestedMap
    ) -> tuple[tf.Tensor, tf.Tensor] | None:
        """For `--mode=check`: the first logits by `ExtendStep`, and by the full pass."""
        if self.params.packed_input:
            return None
        ids = targets.ids[:, :8]
        source, states = self.PackSource(theta, encoder_outputs), self.InitStates(theta, *ids.shape)
        steps = []
        for t in range(ids.shape[1]):
            logits, states = self.ExtendStep(theta, source, ids[:, t], states, tf.constant(t))
            steps.append(logits)
        short = NestedMap(ids=ids, paddings=tf.zeros(ids.shape))
        hidden = self.ComputePredictions(theta, encoder_outputs, short).softmax_input
        return tf.stack(steps), self.softmax.Logits(theta.softmax, hidden)

    def _NormalizeOutput(self, theta: NestedMap, x: tf.Tensor) -> tf.Tensor:
        return self.layer_norm_out.FProp(theta.layer_norm_out, x) if self.params.ln_output else x


def CountSentences(sentences: NestedMap) -> tf.Tensor:
    """The number of rows, or of the sentences that are packed into them."""
    if "segment_ids" in sentences:
        return tf.reduce_sum(tf.reduce_max(sentences.segment_ids, 1))
    return tf.convert_to_tensor(shapes.GetShape(sentences.ids)[0])
