"""Transformer language models."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit
from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.base.tshape import Shape
from lingo.core.layers.attention.transformer import TransformerLayer
from lingo.core.layers.dropout import DropoutLayer, DropoutRate
from lingo.core.layers.embedding import EmbeddingLayer
from lingo.core.layers.positions import PositionalEmbeddingLayer
from lingo.core.params import Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.lm.layers.base import BaseLanguageModel, Fit, Frames, Positions


class TransformerLmNoEmbedding(BaseLanguageModel):
    """Sinusoids, a stack of causal Transformer layers and a softmax, on vectors."""

    class Params(BaseLanguageModel.Params):
        model_dim: Size = 512
        """The width of the inputs and of every layer."""
        num_trans_layers: Size = 6
        """The number of layers."""
        trans_tpl: TransformerLayer.Params = TransformerLayer.Params(mask_self_atten=True).Set(
            **{"tr_atten_tpl.atten_tpl.enable_ctx_pre_proj": True}
        )
        """The template of the layers. The model sets their width and dropout."""
        position_emb: PositionalEmbeddingLayer.Params = PositionalEmbeddingLayer.Params()
        """Added to the inputs."""
        input_dropout_prob: DropoutRate = 0.0
        """Dropout on that sum."""
        residual_dropout_prob: DropoutRate = 0.0
        """Dropout on what each attention and feed-forward layer adds."""
        atten_dropout_prob: DropoutRate = 0.0
        """Dropout on the attention probabilities."""
        relu_dropout_prob: DropoutRate = 0.0
        """Dropout within the feed-forward layers."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, layer = self.params, _LayerParams(self.params)
        positions = Fit(p.position_emb, "position_emb", embedding_dim=p.model_dim)
        self.CreateChild("position_emb", positions)
        self.CreateChild("input_dropout", DropoutLayer.Params(keep_prob=1 - p.input_dropout_prob))
        self.CreateChildren(
            "trans", [layer.Copy().Set(name=f"layer_{i}") for i in range(p.num_trans_layers)]
        )
        self.CreateChild("softmax", self._SoftmaxParams(p))

    @classmethod
    def _HiddenDim(cls, p: Params) -> int:
        return p.model_dim

    def _Vectors(self, theta: NestedMap, inputs: Any, paddings: tf.Tensor | None) -> tf.Tensor:
        return self.CheckInput(inputs, "inputs", ["time", "batch", "model_dim"])

    def _AddPositions(self, theta: NestedMap, x: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        x += self.position_emb.FPropWithPosition(theta.position_emb, positions)
        return self.input_dropout.FProp(theta.input_dropout, x)

    def zero_state(self, theta: NestedMap, batch_size: tf.Tensor | int) -> NestedMap:
        """`layer_<i>`: each layer's `key` and `value` so far, `[0, batch, dim]`."""
        return self.InitStates(theta, batch_size, 0)

    def FProp(
        self,
        theta: NestedMap,
        inputs: tf.Tensor,
        paddings: tf.Tensor | None,
        state0: NestedMap | None = None,
        labels: NestedMap | None = None,
        segment_id: tf.Tensor | None = None,
    ) -> tuple[NestedMap, None]:
        """As `RnnLm.FProp`, on vectors `[time, batch, model_dim]` or for `TransformerLm` on ids.

        It returns no state, and `state0` must be None or `zero_state`: only `Step` can go on from
        earlier tokens. With `packed_input`, positions restart in each segment.
        """
        if state0 and any(cached.shape[0] for cached in state0.Flatten()):
            raise InputError("state0 holds earlier tokens, from which only Step can go on.")
        x = self._Vectors(theta, inputs, paddings)
        if paddings is not None:
            paddings = self.CheckPaddings(paddings, "paddings", Frames(x))
        segment_id = self._CheckSegments(segment_id, x)
        x = self._AddPositions(theta, x, Positions(shapes.GetShape(x, 1)[0], segment_id))
        for layer, weights in zip(self.trans, theta.trans, strict=True):
            x, _ = layer.FProp(weights, x, paddings, source_segment_id=segment_id)
        return self._Predict(theta, x, labels), None

    def Step(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None, state0: NestedMap
    ) -> tuple[NestedMap, NestedMap]:
        """`FProp` for one step, on tensors without the time axis. The state grows by that step.

        Later steps attend to padded ones too, so only the end of a row may be padded.
        """
        paddings = None if paddings is None else tf.expand_dims(paddings, 0)
        x = self._Vectors(theta, tf.expand_dims(inputs, 0), paddings)[0]
        x, state1 = self._Extend(theta, x, state0, None)
        return self._Predict(theta, x), state1

    STATE_ROW_AXIS = 1

    def InitStates(
        self, theta: NestedMap, batch_size: tf.Tensor | int, max_length: tf.Tensor | int
    ) -> NestedMap:
        layers = zip(self.trans, theta.trans, strict=True)
        return NestedMap(
            {x.params.name: x.InitStates(w, batch_size, max_length) for x, w in layers}
        )

    def Prefill(
        self, theta: NestedMap, ids: tf.Tensor, paddings: tf.Tensor, state: NestedMap
    ) -> NestedMap:
        x = self._Vectors(theta, tf.transpose(ids), tf.transpose(paddings))

        def Read(t: tf.Tensor, old: NestedMap) -> tuple[tf.Tensor, NestedMap]:
            new = self._Extend(theta, x[t], old, t)[1]
            return t + 1, tf.nest.map_structure(lambda a, b: tf.ensure_shape(b, a.shape), old, new)

        _, state = tf.while_loop(lambda t, _: t < tf.shape(x)[0], Read, (tf.constant(0), state))
        return state

    def ExtendStep(
        self, theta: NestedMap, ids: tf.Tensor, state: NestedMap, position: tf.Tensor
    ) -> tuple[tf.Tensor, NestedMap]:
        x, state = self._Extend(theta, self._Vectors(theta, ids[None], None)[0], state, position)
        return self.softmax.Logits(theta.softmax, x), state

    def _Extend(
        self, theta: NestedMap, x: tf.Tensor, state0: NestedMap, t: tf.Tensor | None
    ) -> tuple[tf.Tensor, NestedMap]:
        """Runs `[batch, dim]` at step `t` of a cache of fixed size. With None, the cache grows."""
        x = self._AddPositions(theta, x, tf.shape(state0.layer_0.key)[0] if t is None else t)
        state1 = NestedMap()
        for layer, weights in zip(self.trans, theta.trans, strict=True):
            name = layer.params.name
            x, _, state1[name] = layer.ExtendStep(weights, x, state0[name], t=t)
        return x, state1

    @classmethod
    def FPropMeta(
        cls,
        p: Params,
        inputs: Shape,
        paddings: Shape | None = None,
        state0: NestedMap | None = None,
        labels: NestedMap | None = None,
        segment_id: Shape | None = None,
    ) -> NestedMap:
        layer = _LayerParams(p)
        each = layer.cls.FPropMeta(layer, Shape([*inputs[:2], p.model_dim])).flops
        flops, outputs = cls._PredictMeta(p, inputs[:2], labels)
        return NestedMap(flops=p.num_trans_layers * each + flops, out_shapes=(outputs, None))


class TransformerLm(TransformerLmNoEmbedding):
    """An embedding, sinusoids, a stack of causal Transformer layers and a softmax.

    >>> p = TransformerLm.Params(name="lm", vocab_size=10, model_dim=16, num_trans_layers=1)
    >>> outputs, _ = p.Instantiate().FPropDefaultTheta(tf.zeros([5, 2], tf.int32), paddings=None)
    >>> outputs.logits.shape.as_list()
    [5, 2, 10]
    """

    class Params(TransformerLmNoEmbedding.Params):
        emb: BaseLayer.Params = EmbeddingLayer.Params(max_num_shards=1)
        """The embedding. Sizes that are left at 0 are filled in."""

    @classmethod
    def CommonParams(
        cls,
        model_dim: int,
        hidden_dim: int,
        num_heads: int,
        num_layers: int,
        learning_rate: float,
        warmup_steps: int,
        vocab_size: int,
        input_dropout_prob: float = 0.0,
        residual_dropout_prob: float = 0.1,
        atten_dropout_prob: float = 0.0,
        relu_dropout_prob: float = 0.0,
        softmax_max_alloc: int | None = None,
    ) -> Params:
        """Lingvo's usual settings. The vocabulary comes in 16 shards, so 16 must divide it.

        With `softmax_max_alloc`, at most that many logits are made at a time. As in Lingvo,
        `learning_rate` and `warmup_steps` are not used: set those in the task's `train`.
        """
        p = cls.Params(
            name="transformerlm",
            vocab_size=vocab_size,
            model_dim=model_dim,
            num_trans_layers=num_layers,
            input_dropout_prob=input_dropout_prob,
            residual_dropout_prob=residual_dropout_prob,
            atten_dropout_prob=atten_dropout_prob,
            relu_dropout_prob=relu_dropout_prob,
        )
        init = WeightInit.Gaussian(model_dim**-0.5)
        p.emb.Set(vocab_size=vocab_size, embedding_dim=model_dim, params_init=init.Copy())
        p.emb.Set(max_num_shards=16, scale_sqrt_depth=True)
        p.position_emb.embedding_dim = model_dim
        atten = p.trans_tpl.tr_atten_tpl
        atten.Set(num_attention_heads=num_heads, params_init=WeightInit.Xavier(1.0))
        atten.atten_tpl.Set(enable_ctx_post_proj=True)
        p.trans_tpl.tr_fflayer_tpl.Set(hidden_dim=hidden_dim, params_init=WeightInit.Xavier(1.0))
        p.softmax.Set(num_classes=vocab_size, num_shards=16, params_init=init)
        if softmax_max_alloc:
            p.softmax.Set(chunk_size=max(1, softmax_max_alloc // vocab_size))
        return p

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self.CreateChild(
            "emb", Fit(p.emb, "emb", vocab_size=p.vocab_size, embedding_dim=p.model_dim)
        )

    def _Vectors(self, theta: NestedMap, inputs: Any, paddings: tf.Tensor | None) -> tf.Tensor:
        return self._Lookup(theta, inputs, paddings)


def _LayerParams(p: TransformerLmNoEmbedding.Params) -> Any:
    layer = Fit(p.trans_tpl, "trans_tpl", source_dim=p.model_dim).Set(packed_input=p.packed_input)
    residual = {"residual_dropout_prob": p.residual_dropout_prob}
    layer.tr_atten_tpl.Set(atten_dropout_prob=p.atten_dropout_prob, **residual)
    layer.tr_fflayer_tpl.Set(relu_dropout_prob=p.relu_dropout_prob, **residual)
    return layer
