"""Recurrent language models."""

from __future__ import annotations

from typing import Annotated, Any

import tensorflow as tf

from lingo.core.base.initializers import WeightInit
from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.base.tshape import Shape
from lingo.core.layers.dropout import DropoutLayer
from lingo.core.layers.embedding import EmbeddingLayer
from lingo.core.layers.recurrent.lstm import LayerNormalizedLSTMCellSimple, LSTMCellSimple
from lingo.core.layers.recurrent.rnn_layers import StackedFRNNLayerByLayer
from lingo.core.layers.softmax import FocalFullSoftmax
from lingo.core.params import Count, ParamsError, Range, UnusedParams
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.lm.layers.base import BaseLanguageModel, Fit, Frames


class RnnLmNoEmbedding(BaseLanguageModel):
    """A stack of recurrent layers and a softmax, on vectors."""

    class Params(BaseLanguageModel.Params):
        rnns: StackedFRNNLayerByLayer.Params = StackedFRNNLayerByLayer.Params()
        """The recurrent layers."""
        softmax: BaseLayer.Params = FocalFullSoftmax.Params()
        direct_features_dim: Count = 0
        """The width of `direct_features`, which the softmax reads after the last layer's output."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("rnns", params.rnns.Copy().Set(packed_input=params.packed_input))
        self.CreateChild("softmax", self._SoftmaxParams(params))

    @classmethod
    def _HiddenDim(cls, p: Params) -> int:
        return _RnnWidths(p.rnns)[1] + p.direct_features_dim

    def _Vectors(self, theta: NestedMap, inputs: Any, paddings: tf.Tensor | None) -> tf.Tensor:
        width = ("num_input_nodes", _RnnWidths(self.params.rnns)[0])
        return self.CheckInput(inputs, "inputs", ["time", "batch", width])

    def zero_state(self, theta: NestedMap, batch_size: tf.Tensor | int) -> NestedMap:
        """`rnn`, a list of each layer's state before the first token."""
        state: NestedMap = self.rnns.zero_state(theta.rnns, batch_size)
        return state

    def FProp(
        self,
        theta: NestedMap,
        inputs: tf.Tensor,
        paddings: tf.Tensor | None,
        state0: NestedMap | None = None,
        labels: NestedMap | None = None,
        direct_features: tf.Tensor | None = None,
        segment_id: tf.Tensor | None = None,
    ) -> tuple[NestedMap, NestedMap]:
        """Predicts the token after each step.

        Args:
            theta: The weights.
            inputs: Vectors `[time, batch, dim]`, or for `RnnLm` ids `[time, batch]`.
            paddings: `[time, batch]`, or None if nothing is padded.
            state0: The state to start from, if not `zero_state`.
            labels: `class_weights` and `class_ids`, `[time, batch]`; or in place of the ids,
                `class_probabilities`, `[time, batch, vocab_size]`.
            direct_features: `[time, batch, direct_features_dim]`, if that is set.
            segment_id: With `packed_input`, `[time, batch]`: which sequence a step belongs to.

        Returns:
            The outputs that `BaseLanguageModel` lists, and the state after the last step.
        """
        x = self._Vectors(theta, inputs, paddings)
        if paddings is not None:
            paddings = self.CheckPaddings(paddings, "paddings", Frames(x))[..., None]
        segment_id = _WithAxis(self._CheckSegments(segment_id, x), -1)
        hidden, state1 = self.rnns.FProp(theta.rnns, x, paddings, state0, segment_id)
        if self.params.direct_features_dim:
            axes = [*Frames(x), "direct_features_dim"]
            features = self.CheckInput(direct_features, "direct_features", axes)
            hidden = tf.concat([hidden, features], axis=-1)
        elif direct_features is not None:
            raise InputError("it was given direct_features, but direct_features_dim is 0.")
        return self._Predict(theta, hidden, labels), state1

    def Step(
        self,
        theta: NestedMap,
        inputs: tf.Tensor,
        paddings: tf.Tensor | None,
        state0: NestedMap,
        direct_features: tf.Tensor | None = None,
    ) -> tuple[NestedMap, NestedMap]:
        """`FProp` for one step, on tensors without the time axis. A padded row keeps its state."""
        inputs, paddings, features = (_WithAxis(x, 0) for x in (inputs, paddings, direct_features))
        outputs, state1 = self.FProp(theta, inputs, paddings, state0, direct_features=features)
        return outputs.Transform(lambda x: x[0]), state1

    def CombineStates(
        self, state0: NestedMap, state1: NestedMap, switch_cond: tf.Tensor
    ) -> NestedMap:
        """The rows of `state0` where `switch_cond`, `[batch]`, is true, and else of `state1`."""
        is_first = tf.reshape(switch_cond, [-1, 1])
        pairs = zip(state0.Flatten(), state1.Flatten(), strict=True)
        return state0.Pack([tf.where(is_first, first, second) for first, second in pairs])

    @classmethod
    def FPropMeta(
        cls,
        p: Params,
        inputs: Shape,
        paddings: Shape | None = None,
        state0: NestedMap | None = None,
        labels: NestedMap | None = None,
        direct_features: Shape | None = None,
        segment_id: Shape | None = None,
    ) -> NestedMap:
        rnns = p.rnns.cls.FPropMeta(p.rnns, Shape([*inputs[:2], _RnnWidths(p.rnns)[0]]), None)
        flops, outputs = cls._PredictMeta(p, inputs[:2], labels)
        return NestedMap(flops=rnns.flops + flops, out_shapes=(outputs, rnns.out_shapes[1]))


class RnnLm(RnnLmNoEmbedding):
    """An embedding, a stack of recurrent layers and a softmax."""

    class Params(RnnLmNoEmbedding.Params):
        emb: BaseLayer.Params | None = EmbeddingLayer.Params(max_num_shards=1)
        """The embedding. Sizes that are left at 0 are filled in. None ties it to the softmax."""
        embedding_dropout_keep_prob: Annotated[float, Range(above=0, at_most=1)] = 1.0
        """The chance that an entry of an embedding is kept in training."""
        embedding_dropout_seed: int | None = None
        """Seeds that dropout."""

        def _UnusedParams(self) -> UnusedParams:
            if self.embedding_dropout_keep_prob == 1:
                yield (
                    ["embedding_dropout_seed"],
                    "nothing is dropped. Lower embedding_dropout_keep_prob.",
                )

    @classmethod
    def CommonParams(
        cls,
        vocab_size: int,
        emb_dim: int = 1024,
        num_layers: int = 2,
        *,
        rnn_dims: int = 2048,
        rnn_hidden_dims: int = 0,
        residual_start: int = 1,
        layer_norm: bool = False,
        softmax_max_alloc: int | None = None,
        couple_input_forget_gates: bool = False,
    ) -> Params:
        """The usual stack of LSTMs, which project from `rnn_hidden_dims` units if that is set.

        With `softmax_max_alloc`, the softmax makes at most that many logits at a time.
        """
        p, init = cls.Params(vocab_size=vocab_size), WeightInit.Uniform(rnn_dims**-0.5)
        emb = p.Get("emb").Set(vocab_size=vocab_size, embedding_dim=emb_dim)
        emb.Set(params_init=init.Copy(), scale_sqrt_depth=True)
        cell = (LayerNormalizedLSTMCellSimple if layer_norm else LSTMCellSimple).Params(
            num_output_nodes=rnn_dims,
            num_hidden_nodes=rnn_hidden_dims,
            couple_input_forget_gates=couple_input_forget_gates,
        )
        cells = [cell.Copy().Set(num_input_nodes=dim) for dim in (emb_dim, rnn_dims)[:num_layers]]
        p.rnns.Set(num_layers=num_layers, skip_start=residual_start, cell_tpl=cells)
        p.softmax.Set(input_dim=rnn_dims, num_classes=vocab_size, params_init=init)
        if softmax_max_alloc:
            p.softmax.Set(chunk_size=max(1, softmax_max_alloc // vocab_size))
        return p

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        sizes = {"vocab_size": p.vocab_size, "embedding_dim": _RnnWidths(p.rnns)[0]}
        if p.emb:
            self.CreateChild("emb", Fit(p.emb, "emb", **sizes))
        elif sizes["embedding_dim"] != self._HiddenDim(p):
            raise ParamsError(
                f"with no emb, the layers' inputs ({sizes['embedding_dim']}) must be as wide as "
                f"the softmax's ({self._HiddenDim(p)})."
            )
        dropout = DropoutLayer.Params(
            keep_prob=p.embedding_dropout_keep_prob, random_seed=p.embedding_dropout_seed
        )
        self.CreateChild("emb_dropout", dropout)

    def _Vectors(self, theta: NestedMap, inputs: Any, paddings: tf.Tensor | None) -> tf.Tensor:
        return self.emb_dropout.FProp(theta.emb_dropout, self._Lookup(theta, inputs, paddings))


def _RnnWidths(p: StackedFRNNLayerByLayer.Params) -> tuple[int, int]:
    """The widths of a stack's inputs and outputs."""
    cells = p.cell_tpl if isinstance(p.cell_tpl, list) else [p.cell_tpl]
    return (
        p.num_input_nodes if p.num_input_nodes > 0 else cells[0].num_input_nodes,
        p.num_output_nodes if p.num_output_nodes > 0 else cells[-1].num_output_nodes,
    )


def _WithAxis(x: tf.Tensor | None, axis: int) -> tf.Tensor | None:
    return None if x is None else tf.expand_dims(x, axis)
