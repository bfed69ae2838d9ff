"""From encoded frames to tokens: by CTC, or by the speller of Listen-Attend-Spell."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lingo.core import decoding, left_out
from lingo.core.base import compilation, shapes, tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.layers.attention.time_major import AdditiveAttention
from lingo.core.layers.dense import FCLayer
from lingo.core.layers.dropout import DropoutLayer, DropoutRate
from lingo.core.layers.embedding import SimpleEmbeddingLayer
from lingo.core.layers.recurrent import loop
from lingo.core.layers.recurrent.lstm import LSTMCellSimple
from lingo.core.model import named_axes
from lingo.core.model.named_axes import NamedAxis
from lingo.core.params import Count, ParamsError, Probability, Size
from lingo.core.params.nested_map import NestedMap

__all__ = ["BaseDecoder", "CtcDecoder", "Speller"]
left_out.ExplainIn(__name__)

_MAX_TOKENS_PER_FRAME = 2  # At 25 frames a second, over twice the letters of the fastest speech.


class BaseDecoder(BaseLayer):
    """Scores and finds transcripts. `encoded` is what an encoder gives."""

    class Params(BaseLayer.Params):
        input_dim: Size = 144
        """The width of the encoded frames. The task sets it."""
        vocab_size: Size = 76
        """The number of the tokenizer's ids."""

    def FramesNeeded(self, labels: Sequence[int]) -> int:
        """The fewest encoded frames from which these labels can be learnt."""
        return 1

    def FramesNeededByBatch(self, labels: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """`FramesNeeded` within the graph, for `[batch, tokens]` labels of `[batch]` lengths."""
        return tf.ones_like(lengths)

    def NamedAxes(self, tokens: list[str]) -> list[NamedAxis]:
        """The axes of its weights that are indexed by these tokens, of which each id has one."""
        return named_axes.Of(self, "tokens", tokens)

    def Metadata(self) -> dict[str, Any]:
        """What a client of an ONNX file needs to search as `Decode` does."""
        return {}

    @abc.abstractmethod
    def FProp(
        self, theta: NestedMap, encoded: NestedMap, labels: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """For `[batch, tokens]` labels of `[batch]` lengths, each row's loss and its tokens."""

    @abc.abstractmethod
    def Decode(self, theta: NestedMap, encoded: NestedMap) -> NestedMap:
        """The best `ids`, `[batch, tokens]`, with `[batch]` `lengths` and `log_probs`.

        A decoder that stops at a limit also gives `truncated`, `[batch]`: whether it did.
        """

    def LogConfidence(self, theta: NestedMap, encoded: NestedMap, found: NestedMap) -> tf.Tensor:
        """`[batch]`: the log of the probability that the texts which `Decode` found are right."""
        return found.log_probs


class CtcDecoder(BaseDecoder):
    """Connectionist temporal classification (Graves et al., 2006). The blank is the last class."""

    class Params(BaseDecoder.Params):
        outputs_per_frame: Size = 2
        """How many labels a frame emits. Letters need 50 a second, but the encoder only 25."""
        beam_size: Size = 8
        """How many texts the search keeps, each with the sum of its paths. 1 takes the likeliest
        single path, which doubles or drops a letter where its timing is uncertain."""

        _IN_OLDER_RUNS = {"beam_size": 1}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        width = p.outputs_per_frame * (p.vocab_size + 1)
        output = FCLayer.Params(input_dim=p.input_dim, output_dim=width, activation="NONE")
        self.CreateChild("output", output)

    def FramesNeeded(self, labels: Sequence[int]) -> int:
        blanks = sum(a == b for a, b in itertools.pairwise(labels))
        return max(-(-(len(labels) + blanks) // self.params.outputs_per_frame), 1)

    def FramesNeededByBatch(self, labels: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        is_real = tf.sequence_mask(lengths, tf.shape(labels)[1])[:, 1:]
        is_repeat = is_real & tf.equal(labels[:, 1:], labels[:, :-1])
        outputs = lengths + tf.reduce_sum(tf.cast(is_repeat, tf.int32), 1)
        return tf.maximum(-(-outputs // self.params.outputs_per_frame), 1)

    def NamedAxes(self, tokens: list[str]) -> list[NamedAxis]:
        outputs = [*tokens, "<blank>"] * self.params.outputs_per_frame
        return named_axes.Of(self.output, "tokens", outputs)

    def Metadata(self) -> dict[str, Any]:
        return {"blank_id": self.params.vocab_size, "beam_size": self.params.beam_size}

    def Logits(self, theta: NestedMap, encoded: NestedMap) -> tuple[tf.Tensor, tf.Tensor]:
        """`[batch, outputs, vocab_size + 1]`, and `[batch]`: how many are not padding."""
        p = self.params
        logits = tensors.Widen(self.output.FProp(theta.output, encoded.features))
        batch, frames = shapes.GetShape(logits, 2)
        logits = tf.reshape(logits, [batch, frames * p.outputs_per_frame, p.vocab_size + 1])
        # Most outputs are blanks. A network that has to learn so first learns to ignore its input.
        head_start = [0.0] * p.vocab_size + [math.log(2 * p.vocab_size)]
        return logits + head_start, _CountFrames(encoded) * p.outputs_per_frame

    def FProp(
        self, theta: NestedMap, encoded: NestedMap, labels: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        logits, outputs = self.Logits(theta, encoded)
        logits = tf.transpose(logits, [1, 0, 2])
        tokens = tf.maximum(lengths, 1)  # A blank transcript has a loss too.
        if compilation.IsCompiling():  # XLA lacks the kernel, so there it is a loop of plain ops.
            return tf.nn.ctc_loss(labels, logits, lengths, outputs, blank_index=-1), tokens
        # The kernel refuses a row without labels, but takes a lone blank to mean the same.
        labels = tf.where(
            lengths[:, None] > 0, tf.pad(labels, [[0, 0], [0, 1]]), self.params.vocab_size
        )
        indices = tf.where(tf.sequence_mask(tokens, tf.shape(labels)[1]))
        sparse = tf.SparseTensor(indices, tf.gather_nd(labels, indices), tf.shape(labels, tf.int64))
        outputs = tf.maximum(outputs, 1)  # It also refuses a filler row, which has no frames.
        return tf.compat.v1.nn.ctc_loss(sparse, logits, outputs), tokens

    def Decode(self, theta: NestedMap, encoded: NestedMap) -> NestedMap:
        logits, outputs = self.Logits(theta, encoded)
        if self.params.beam_size == 1:
            return self._LikeliestPath(logits, outputs)
        log_probs = tf.transpose(tf.nn.log_softmax(logits), [1, 0, 2])
        [best], scores = tf.nn.ctc_beam_search_decoder(log_probs, outputs, self.params.beam_size)
        lengths = tf.reduce_sum(tf.sparse.to_dense(best.with_values(tf.ones_like(best.values))), 1)
        return NestedMap(
            ids=tf.cast(tf.sparse.to_dense(best), tf.int32),
            lengths=tf.cast(lengths, tf.int32),
            log_probs=scores[:, 0],
        )

    def LogConfidence(self, theta: NestedMap, encoded: NestedMap, found: NestedMap) -> tf.Tensor:
        if self.params.beam_size > 1:
            return found.log_probs
        losses, _ = self.FProp(theta, encoded, found.ids, found.lengths)  # Of all a text's paths.
        return -losses

    def _LikeliestPath(self, logits: tf.Tensor, outputs: tf.Tensor) -> NestedMap:
        """The likeliest path, without its repeats and blanks."""
        path = tf.argmax(logits, 2, tf.int32)
        is_real = tf.sequence_mask(outputs, tf.shape(path)[1])
        before = tf.pad(path, [[0, 0], [1, 0]], constant_values=-1)[:, :-1]
        # In an export's graph, != would compare the tensors themselves.
        is_kept = is_real & tf.not_equal(path, self.params.vocab_size) & tf.not_equal(path, before)
        kept_first = tf.argsort(tf.cast(~is_kept, tf.int32), stable=True)
        best = tf.reduce_max(tf.nn.log_softmax(logits), 2)
        return NestedMap(
            ids=tf.gather(tf.where(is_kept, path, 0), kept_first, batch_dims=1),
            lengths=tf.reduce_sum(tf.cast(is_kept, tf.int32), 1),
            log_probs=tf.reduce_sum(tf.where(is_real, best, 0), 1),
        )


class Speller(BaseDecoder):
    """An LSTM that reads its last token and what it last attended to (Chan et al., 2016)."""

    class Params(BaseDecoder.Params):
        sos_id: Count = 1
        """The tokenizer's id that starts a text."""
        eos_id: Count = 2
        """The one that ends it."""
        embedding_dim: Size = 64
        """The width of a token's vector."""
        rnn_dim: Size = 256
        """The width of the LSTM."""
        atten_dim: Size = 128
        """The width in which its output is compared with the frames."""
        dropout_prob: DropoutRate = 0.1
        """Dropout before the output layer."""
        label_smoothing: Probability = 0.1
        """The share of each target that is spread over all tokens."""
        decode: decoding.Decoder.Params = decoding.Decoder.Params(strategy="beam", max_steps=2000)
        """The search."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.decode.num_hyps != 1:
            raise ParamsError("decode.num_hyps must be 1: only the best transcript is given.")
        self._search = p.decode.Instantiate()
        table = SimpleEmbeddingLayer.Params(vocab_size=p.vocab_size, embedding_dim=p.embedding_dim)
        self.CreateChild("embedding", table)
        cell = LSTMCellSimple.Params(num_output_nodes=p.rnn_dim, forget_gate_bias=1.0)
        self.CreateChild("cell", cell.Set(num_input_nodes=p.embedding_dim + p.input_dim))
        attention = AdditiveAttention.Params(source_dim=p.input_dim, query_dim=p.rnn_dim)
        self.CreateChild("attention", attention.Set(hidden_dim=p.atten_dim))
        self.CreateChild("dropout", DropoutLayer.Params(keep_prob=1 - p.dropout_prob))
        output = FCLayer.Params(input_dim=p.rnn_dim + p.input_dim, output_dim=p.vocab_size)
        self.CreateChild("output", output.Set(activation="NONE"))

    def NamedAxes(self, tokens: list[str]) -> list[NamedAxis]:
        tables = (self.embedding, self.output)
        return [axis for table in tables for axis in named_axes.Of(table, "tokens", tokens)]

    def Metadata(self) -> dict[str, Any]:
        names = ("strategy", "length_normalization", "max_steps")
        search = {name: self.params.decode.Get(name) for name in names}
        search |= {"beam_size": self._search.width, "surest_log_prob": self._surest_log_prob}
        return search | {"cache_row_axis": 0}

    @property
    def _surest_log_prob(self) -> float:
        """What label smoothing teaches the network to give a token of which it is certain."""
        p = self.params
        return math.log1p(-p.label_smoothing * (1 - 1 / p.vocab_size))

    def FProp(
        self, theta: NestedMap, encoded: NestedMap, labels: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        p = self.params
        is_text = tf.sequence_mask(lengths, tf.shape(labels)[1] + 1)
        ids = tf.pad(labels, [[0, 0], [1, 0]], constant_values=p.sos_id)
        targets = tf.where(is_text, tf.pad(labels, [[0, 0], [0, 1]]), p.eos_id)
        log_probs = tf.nn.log_softmax(self._LogitsAfter(theta, encoded, ids))
        right = tf.reduce_sum(
            log_probs * tf.one_hot(targets, p.vocab_size, dtype=log_probs.dtype), 2
        )
        smoothed = right + p.label_smoothing * (tf.reduce_mean(log_probs, 2) - right)
        is_target = tf.sequence_mask(lengths + 1, tf.shape(ids)[1])
        return -tf.reduce_sum(tf.where(is_target, smoothed, 0), 1), lengths + 1

    def Decode(self, theta: NestedMap, encoded: NestedMap) -> NestedMap:
        p = self.params
        source = self._Source(theta, self._search.Tile(encoded))
        frames = _CountFrames(encoded)
        found = self._search.Decode(
            lambda ids, state, _: self._Extend(theta, source, state, ids),
            self._ZeroState(theta, encoded),
            tf.fill([tf.size(frames), 1], p.sos_id),
            eos_id=p.eos_id,
            limits=_MostTokens(frames),
        )
        best = NestedMap({key: found[key][:, 0] for key in ("ids", "lengths", "log_probs")})
        return NestedMap(best, truncated=~found.ended[:, 0] & (frames > 0))

    def LogConfidence(self, theta: NestedMap, encoded: NestedMap, found: NestedMap) -> tf.Tensor:
        tokens = tf.cast(found.lengths + 1, found.log_probs.dtype)  # The end is one too.
        return found.log_probs - tokens * self._surest_log_prob

    def Prefill(self, theta: NestedMap, encoded: NestedMap) -> tuple[tf.Tensor, NestedMap]:
        """The first token's logits, and the state for `Step`.

        The state has the `source` to attend to, the `cache` that a step changes, and the `limits`
        on each row's number of tokens.
        """
        frames = _CountFrames(encoded)
        state = NestedMap(
            source=self._Source(theta, encoded),
            cache=self._ZeroState(theta, encoded),
            limits=_MostTokens(frames),
        )
        return self.Step(theta, tf.fill(tf.shape(frames), self.params.sos_id), state)

    def Step(
        self, theta: NestedMap, ids: tf.Tensor, state: NestedMap
    ) -> tuple[tf.Tensor, NestedMap]:
        """The logits of the tokens that follow these `[batch]` ids, and the new state."""
        logits, cache = self._Extend(theta, state.source, state.cache, ids)
        return logits, NestedMap(state, cache=cache)

    def FPropByStep(
        self, theta: NestedMap, encoded: NestedMap, labels: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """For `--mode=check`: the first logits as the search gets them, and as the loss does."""
        ids = tf.pad(labels[:, :7], [[0, 0], [1, 0]], constant_values=self.params.sos_id)
        source, state, steps = self._Source(theta, encoded), self._ZeroState(theta, encoded), []
        for column in tf.unstack(ids, axis=1):
            logits, state = self._Extend(theta, source, state, column)
            steps.append(logits)
        return tf.stack(steps, 1), self._LogitsAfter(theta, encoded, ids)

    def _LogitsAfter(self, theta: NestedMap, encoded: NestedMap, ids: tf.Tensor) -> tf.Tensor:
        """Returns the `[batch, tokens, vocab_size]` logits after each of `[batch, tokens]` ids."""
        source, state0 = self._Source(theta, encoded), self._ZeroState(theta, encoded)

        def Step(state: NestedMap, token: tf.Tensor) -> tuple[NestedMap, NestedMap]:
            state = self._Step(theta, source, state, token)
            return state, state

        tokens = self.embedding.EmbLookup(theta.embedding, tf.transpose(ids))
        states = loop.Scan(Step, state0, tokens, length=tf.shape(ids)[1], outputs_like=state0)
        return tf.transpose(self._Logits(theta, states.outputs), [1, 0, 2])

    def _Extend(
        self, theta: NestedMap, source: NestedMap, state: NestedMap, ids: tf.Tensor
    ) -> tuple[tf.Tensor, NestedMap]:
        state = self._Step(theta, source, state, self.embedding.EmbLookup(theta.embedding, ids))
        return self._Logits(theta, state), state

    def _Source(self, theta: NestedMap, encoded: NestedMap) -> NestedMap:
        frames, paddings = tf.transpose(encoded.features, [1, 0, 2]), tf.transpose(encoded.paddings)
        source: NestedMap = self.attention.PackSource(theta.attention, frames, frames, paddings)
        return source

    def _ZeroState(self, theta: NestedMap, encoded: NestedMap) -> NestedMap:
        batch = shapes.GetShape(encoded.features)[0]
        context = tf.zeros([batch, self.params.input_dim], self.fprop_dtype)
        return NestedMap(rnn=self.cell.zero_state(theta.cell, batch), context=context)

    def _Step(
        self, theta: NestedMap, source: NestedMap, state: NestedMap, token: tf.Tensor
    ) -> NestedMap:
        inputs = NestedMap(act=[tf.concat([token, state.context], 1)])
        rnn, _ = self.cell.FProp(theta.cell, state.rnn, inputs)
        context, *_ = self.attention.ComputeContextVectorWithSource(theta.attention, source, rnn.m)
        return NestedMap(rnn=rnn, context=tf.ensure_shape(context, state.context.shape))

    def _Logits(self, theta: NestedMap, state: NestedMap) -> tf.Tensor:
        x = self.dropout.FProp(theta.dropout, tf.concat([state.rnn.m, state.context], -1))
        return tensors.Widen(self.output.FProp(theta.output, x))


def _MostTokens(frames: tf.Tensor) -> tf.Tensor:
    return _MAX_TOKENS_PER_FRAME * frames + 4 * tf.sign(frames)


def _CountFrames(encoded: NestedMap) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(encoded.paddings < 0.5, tf.int32), 1)
