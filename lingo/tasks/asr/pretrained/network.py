"""Whisper's encoder and decoder, on the batch-major layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from lingo.core.base import compilation, shapes
from lingo.core.base.initializers import WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.layers.attention import masks
from lingo.core.layers.attention.batch_major import StackedTransformerLayers
from lingo.core.layers.convolution import ConvolutionLayer
from lingo.core.layers.embedding import SimpleEmbeddingLayer
from lingo.core.layers.softmax import SimpleFullSoftmax
from lingo.core.params import Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr.pretrained import features

_MAX_RECORDINGS, _MAX_SOURCE_BYTES = 16, 1 << 30
LONG_SECONDS = 10  # From here on, the attention's logits take most of the encoder's memory.


class WhisperEncoder(BaseLayer):
    """A spectrogram of a fixed number of seconds, two convolutions, and a Transformer."""

    class Params(BaseLayer.Params):
        num_bins: Size = 80
        """The number of mel filters."""
        seconds: Size = 30
        """The window: how much it hears at once. Shorter audio is filled up with silence."""
        stack: StackedTransformerLayers.Params = StackedTransformerLayers.Params()
        """The layers."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, dim = self.params, self.params.stack.mdl_dim
        conv = ConvolutionLayer.Params(bias=True, padding="VALID")
        self.CreateChild("conv1", conv.Copy().Set(filter_shape=(3, p.num_bins, dim)))
        self.CreateChild("conv2", conv.Copy().Set(filter_shape=(3, dim, dim), filter_stride=2))
        shape = [p.seconds * features.POSITIONS_PER_SECOND, dim]
        self.CreateVariable("positions", WeightParams(shape), trainable=False)
        self.CreateChild("stack", p.stack)

    def FProp(self, theta: NestedMap, samples: tf.Tensor) -> tf.Tensor:
        """`[batch, time]` samples at 16 kHz, to `[batch, 50 * seconds, dim]`."""
        is_large = self.params.seconds > LONG_SECONDS and self.do_eval
        if not is_large or compilation.IsPortable() or tf.executing_eagerly():
            return self._Encode(theta, samples)
        # One window at a time is no slower, and the memory then does not grow with the batch.
        spec = tf.TensorSpec(theta.positions.shape, self.fprop_dtype)
        encode = functools.partial(self._EncodeOne, theta)
        return tf.map_fn(encode, samples, parallel_iterations=2, fn_output_signature=spec)

    def _EncodeOne(self, theta: NestedMap, samples: tf.Tensor) -> tf.Tensor:
        return self._Encode(theta, samples[None])[0]

    def _Encode(self, theta: NestedMap, samples: tf.Tensor) -> tf.Tensor:
        p = self.params
        x = tf.cast(features.LogMel(samples, p.num_bins, p.seconds), self.fprop_dtype)
        for name in ("conv1", "conv2"):
            padded = tf.pad(x, [[0, 0], [1, 1], [0, 0]])
            x = tf.nn.gelu(self.children[name].FProp(theta[name], padded))
        return self.stack.FProp(theta.stack, x + theta.positions)[0]


class WhisperDecoder(BaseLayer):
    """A causal Transformer that attends to the encoder, and whose softmax is its embedding."""

    class Params(BaseLayer.Params):
        vocab_size: Size = 0
        """The number of tokens, with those of the languages and the times."""
        context: Size = 448
        """The most tokens for one window, with its prompt."""
        stack: StackedTransformerLayers.Params = StackedTransformerLayers.Params()
        """The layers. The decoder makes them causal, and gives them cross-attention."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, dim = self.params, self.params.stack.mdl_dim
        positions = SimpleEmbeddingLayer.Params(vocab_size=p.context, embedding_dim=dim)
        self.CreateChild("position_emb", positions)
        self.CreateChild("stack", p.stack.Copy().Set(mask_self_atten=True, has_aux_atten=True))
        softmax = SimpleFullSoftmax.Params(input_dim=dim, num_classes=p.vocab_size, use_bias=False)
        softmax.Set(use_num_classes_major_weight=True, skip_unweighted=True)
        self.CreateChild("softmax", softmax)

    def FProp(self, theta: NestedMap, ids: tf.Tensor, encoded: tf.Tensor) -> tf.Tensor:
        """The softmax's input after each of `[batch, time]` ids, as `[batch, time, dim]`."""
        return self.stack.FProp(theta.stack, self._Embed(theta, ids, 0), None, encoded)[0]

    def Logits(self, theta: NestedMap, outputs: tf.Tensor) -> tf.Tensor:
        """`[..., dim]` to `[..., vocab_size]`, in float32."""
        return tf.cast(self.softmax.Logits(theta.softmax, outputs), tf.float32)

    def PackSource(self, theta: NestedMap, encoded: tf.Tensor) -> NestedMap:
        """The cross-attention's keys and values, which are computed once for all steps."""
        source: NestedMap = self.stack.PackSource(theta.stack, encoded, None)
        return source

    def InitStates(
        self, theta: NestedMap, batch: int | tf.Tensor, length: int | tf.Tensor
    ) -> NestedMap:
        """An empty cache, with room for `length` tokens."""
        cache: NestedMap = self.stack.InitStates(theta.stack, batch, length, batch_major=True)
        return cache

    def ExtendStep(
        self,
        theta: NestedMap,
        ids: tf.Tensor,
        source: NestedMap,
        cache: NestedMap,
        start: int | tf.Tensor,
    ) -> tuple[tf.Tensor, NestedMap]:
        """`FProp` for `[batch, steps]` ids from position `start` on, and the new cache."""
        x = self._Embed(theta, ids, start)
        x, cache = self.stack.ExtendStep(theta.stack, x, source, None, cache, start)
        return x, cache

    def CrossAttention(
        self, theta: NestedMap, ids: tf.Tensor, source: NestedMap, heads: Sequence[tuple[int, int]]
    ) -> list[tf.Tensor]:
        """Returns some heads' attention over the audio, for each of `[batch, time]` ids.

        Returns:
            `[batch, heads, time, positions]` for each layer that has some of the `heads`, which
            are pairs of a layer and a head.
        """
        x, found = self._Embed(theta, ids, 0), []
        cache = self.InitStates(theta, *shapes.GetShape(ids))
        for index in range(max(layer for layer, _ in heads) + 1):
            weights, layer_source, empty = (
                one.x_layers[index] for one in (theta.stack, source, cache)
            )
            x, probs, _ = self.stack.x_layers[index].ExtendStep(
                weights, x, layer_source, None, empty, 0, compute_atten_probs=True
            )
            if chosen := [head for layer, head in heads if layer == index]:
                found.append(tf.cast(tf.gather(probs, chosen, axis=1), tf.float32))
        return found

    def _Embed(self, theta: NestedMap, ids: tf.Tensor, start: int | tf.Tensor) -> tf.Tensor:
        positions = masks.Positions(shapes.GetShape(ids)[1], start)
        tokens = self.softmax.EmbLookup(theta.softmax, ids)
        return tokens + self.position_emb.EmbLookup(theta.position_emb, positions)


class WhisperNetwork(BaseLayer):
    """The encoder and the decoder, which a published model's config describes."""

    class Params(BaseLayer.Params):
        name: str = "network"
        encoder: WhisperEncoder.Params = WhisperEncoder.Params()
        """Hears one window."""
        decoder: WhisperDecoder.Params = WhisperDecoder.Params()
        """Writes what is said in it."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("encoder", self.params.encoder)
        self.CreateChild("decoder", self.params.decoder)

    def FProp(self, theta: NestedMap, samples: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """The logits after each of `[batch, time]` ids, for `[batch, samples]` audio."""
        encoded = self.encoder.FProp(theta.encoder, samples)
        return self.decoder.Logits(theta.decoder, self.decoder.FProp(theta.decoder, ids, encoded))


def WindowsThatFit(p: WhisperNetwork.Params) -> int:
    """How many windows may be transcribed at once. Each holds keys and values for every layer."""
    positions, stack = p.encoder.seconds * features.POSITIONS_PER_SECOND, p.decoder.stack
    size = 2 * stack.num_layers * positions * stack.mdl_dim * tf.float32.size
    return int(max(_MAX_SOURCE_BYTES // size, 1))


def RecordingsPerBatch(p: WhisperNetwork.Params) -> int:
    """How many short recordings to transcribe at once, of which some may need two windows."""
    return min(max(WindowsThatFit(p) // 2, 1), _MAX_RECORDINGS)
