"""UniTransformer: a decoder-only language model on packed rows, and its loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import precision, shapes, tensors
from lingo.core.decoding import Decoder
from lingo.core.devices import memory, replicas
from lingo.core.layers import experts
from lingo.core.layers.attention import cache, masks
from lingo.core.layers.softmax import entmax
from lingo.core.model import serving_functions
from lingo.core.model.gshard import options
from lingo.core.model.gshard.options import Options
from lingo.core.model.gshard.parts import Context, Embedding, InRange
from lingo.core.model.metrics import Metrics
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.model.task import BaseTask
from lingo.core.params.nested_map import NestedMap


class UniTransformer(BaseTask):
    """GShard's language model: T5's decoder, with experts in it if `moe` is set.

    A batch has `[batch, time]` int fields, under `tgt` or at its top: `ids`, their `labels`, and
    for packed rows `segment_ids` (0 is padding) and `segment_pos`. A label of 0 does not count in
    the loss, unless the batch has `paddings`, which then alone say what counts.
    """

    class Params(options.Options):
        pass

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, b = self.params, self.params.builder
        if tf.executing_eagerly() and precision.IsCpu():  # A graph allocates nothing yet.
            memory.Require(options.CountMatrixWeights(p), p.dtype, trains=not self.do_eval)
        dtypes = {"dtype": b.dtype, "fprop_dtype": b.fprop_dtype}
        table = Embedding.Params(builder=b, **dtypes)
        self.CreateChild("dec_emb", table.Copy().Set(vocab_size=p.vocab_size))
        if p.positional_embedding:
            self.CreateChild("dec_pos_emb", table.Copy().Set(vocab_size=p.max_length))
        self.CreateChild("dec", options.StackParams(p).Set(**dtypes))
        self._search: Decoder = p.decode.Instantiate()

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt, its start and its continuation together."""
        p = self.params
        length = p.sequence_length or p.max_length
        return min(length, p.max_length) if p.positional_embedding else length

    # Training.

    def ComputePredictions(
        self, theta: NestedMap, input_batch: NestedMap
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits, `[batch, time, vocab_size]`, and the sum of the experts' balance losses."""
        tgt = self._Targets(input_batch)
        p, position, is_padding = self.params, tgt.segment_pos, tf.equal(tgt.segment_ids, 0)
        ids = InRange(tgt.ids, ~is_padding, p.vocab_size, "tgt.ids", "vocab_size")
        if p.positional_embedding:
            position = InRange(position, ~is_padding, p.max_length, "tgt.segment_pos", "max_length")
        mask = masks.SegmentPadding(tgt.segment_ids, tgt.segment_ids)
        mask |= position[:, :, None] < position[:, None, :]
        bias_position = position
        if p.builder.relative_attention_use_universal_1d_position:
            bias_position = masks.Positions(shapes.GetShape(position)[1])
        paddings, mask = tf.cast(is_padding, tf.float32), tf.cast(mask, tf.float32)
        with experts.CollectRouting() as routings:
            x = self._Embed(theta, ids, position)
            x = self.dec.FProp(theta.dec, x, Context(paddings, mask, bias_position, bias_position))
        balance = sum((routing.balance_loss for routing in routings), tf.constant(0.0))
        return self._Logits(theta, x), balance

    def ComputeLoss(
        self, theta: NestedMap, predictions: tuple[tf.Tensor, tf.Tensor], input_batch: NestedMap
    ) -> tuple[Metrics, dict[str, tf.Tensor]]:
        """`log_pplx` is in nats a token. `loss` adds smoothing, `z_loss` and `aux_loss`."""
        (logits, balance), tgt = predictions, self._Targets(input_batch)
        tgt.labels = self.CheckIds(tgt.get("labels"), "tgt.labels", self._Axes(tgt.ids))
        metrics, row_losses = _TokenLoss(self.params, logits, tgt)
        value, weight = metrics["loss"]
        aux_loss = self.params.aux_loss_coef * tf.cast(balance, value.dtype)
        metrics |= {"loss": (value + aux_loss, weight), "aux_loss": (aux_loss, weight)}
        return metrics, {"loss": row_losses}

    def FPropTower(self, theta: NestedMap, input_batch: NestedMap) -> tuple[Metrics, Any]:
        """Runs `ComputePredictions` and `ComputeLoss`, and adds the experts' routing metrics."""
        with experts.CollectRouting() as routings:
            metrics, per_example = super().FPropTower(theta, input_batch)
        return metrics | (experts.RoutingMetrics(routings) if routings else {}), per_example

    def _Targets(self, input_batch: NestedMap) -> NestedMap:
        tgt = NestedMap(input_batch.get("tgt", input_batch))
        ids = tgt.ids = self.CheckIds(tgt.get("ids"), "tgt.ids", ["batch", "time"])
        if "segment_ids" not in tgt:
            tgt.segment_ids = 1 - tf.cast(tgt.get("paddings", tf.zeros_like(ids)), tf.int32)
            tgt.segment_pos = tf.cumsum(tgt.segment_ids, 1, exclusive=True) * tgt.segment_ids
        for name in ("segment_ids", "segment_pos"):
            tgt[name] = self.CheckIds(tgt.get(name), f"tgt.{name}", self._Axes(ids))
        return tgt

    @staticmethod
    def _Axes(ids: tf.Tensor) -> list[shapes.Axis]:
        return [("batch", ids.shape[0]), ("time", ids.shape[1])]

    def _Embed(self, theta: NestedMap, ids: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
        x = self.dec_emb.FProp(theta.dec_emb, ids)
        if self.params.positional_embedding:
            x += self.dec_pos_emb.FProp(theta.dec_pos_emb, position)
        return x

    def _Logits(self, theta: NestedMap, x: tf.Tensor) -> tf.Tensor:
        p = self.params
        scale = p.builder.model_dim**-0.5 if p.scale_decoder_outputs else 1
        logits, limit = self.dec_emb.Logits(theta.dec_emb, x * scale), p.logits_abs_max
        return tf.clip_by_value(logits, -limit, limit) if limit else logits

    # Decoding.

    def Continue(
        self,
        theta: NestedMap,
        prompts: tf.Tensor,
        lengths: tf.Tensor | None = None,
        seed: int | tf.Tensor | None = None,
    ) -> NestedMap:
        """Continues prompts as `p.decode` says, up to `context_length`. No expert drops a token.

        Args:
            theta: The weights.
            prompts: `[batch, time]` ids, padded on the right. `decoder_bos_id` is put before them.
            lengths: `[batch]`, which may be 0. None is `time`.
            seed: Varies the samples.

        Returns:
            What `decoding.Decoder.Decode` does.
        """
        p, limit = self.params, self.context_length
        prompts = tf.cast(self.CheckIds(prompts, "prompts", ["batch", "time"]), tf.int32)
        batch, time = shapes.GetShape(prompts)
        lengths = tf.fill([batch], time) if lengths is None else tf.cast(lengths, tf.int32)
        message = f"a prompt may have at most {limit - 1} tokens: the context is {limit}."
        prompts = shapes.Checked(prompts, tf.reduce_all(lengths < limit), message)[:, : limit - 1]
        prompts = tf.pad(prompts, [[0, 0], [1, 0]], constant_values=p.decoder_bos_id)
        room = tf.minimum(time + 1 + self._search.max_steps, limit)
        extend = self._Extender(theta, room)

        def Step(ids: tf.Tensor, state: NestedMap, position: tf.Tensor) -> Any:
            x, state = extend(
                ids[:, None], tf.zeros_like(ids[:, None], tf.float32), state, position
            )
            return self._NextLogits(theta, x), state

        return self._search.Decode(
            Step,
            self.dec.InitStates(batch, room),
            prompts,
            lengths + 1,
            eos_id=p.decoder_eos_id,
            prefill=lambda ids, paddings, state: extend(ids, paddings, state, 0)[1],
            limits=limit - lengths,
            seed=seed,
        )

    def _NextLogits(self, theta: NestedMap, x: tf.Tensor) -> tf.Tensor:
        """Maps `[batch, 1, dim]` to `[batch, vocab]` logits. With entmax they are its log probs."""
        p, logits = self.params, self._Logits(theta, x)[:, 0]
        if not p.use_entmax:
            return logits
        return tf.math.log(entmax.entmax_support(logits, p.entmax_alpha, -1, p.entmax_n_iters))

    def FPropByStep(self, theta: NestedMap, input_batch: NestedMap) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the first logits step by step and by a full pass, for `--mode=check`."""
        ids = self._Targets(input_batch).ids[:, : min(8, self.context_length)]
        batch, time = ids.shape
        extend, state, steps = self._Extender(theta, time), self.dec.InitStates(batch, time), []
        for t in range(time):
            x, state = extend(ids[:, t : t + 1], tf.zeros([batch, 1]), state, t)
            steps.append(self._Logits(theta, x))
        return tf.concat(steps, 1), self.ComputePredictions(theta, NestedMap(ids=ids))[0]

    def _Extender(self, theta: NestedMap, room: int | tf.Tensor) -> Callable[..., Any]:
        """Returns a function that runs the stack on further ids, with a cache of `room` steps."""
        stack = self.dec.Bind(theta.dec)

        def Extend(ids: tf.Tensor, paddings: tf.Tensor, state: NestedMap, start: Any) -> Any:
            position, keys = cache.StepPositions(start, ids), masks.Positions(room)
            causal_mask = tf.cast(position[:, :, None] < keys, tf.float32)
            context = Context(paddings, causal_mask, position, keys, start)
            return stack(self._Embed(theta, ids, position), context, state)

        return Extend

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        """`default` gives what `Continue` does. `prefill` and `step` go one token at a time."""
        ids, lengths = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)
        feeds = {"ids": ids, "lengths": lengths}
        return {
            "default": ServingFunction(self._ContinueIds, feeds, self._ExampleFeeds),
            **serving_functions.Stepwise(
                self._Prefill,
                self._Step,
                feeds | {"room": tf.TensorSpec([], tf.int32)},
                lambda size: self._ExampleFeeds(size) | {"room": min(6, self.context_length)},
            ),
        }

    def ServingMetadata(self) -> dict[str, Any]:
        eos_id = self.params.decoder_eos_id
        return {"max_length": self.context_length, "eos_id": eos_id, "cache_row_axis": 0}

    def _ContinueIds(self, ids: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        return self.Continue(self.theta, ids, lengths)

    def _Prefill(
        self, ids: tf.Tensor, lengths: tf.Tensor, room: tf.Tensor
    ) -> tuple[tf.Tensor, NestedMap]:
        ids = tf.pad(ids, [[0, 0], [1, 0]], constant_values=self.params.decoder_bos_id)
        batch, time = shapes.GetShape(ids)
        paddings = 1 - tf.sequence_mask(lengths + 1, time, tf.float32)
        extend = self._Extender(self.theta, room)
        x, cache = extend(ids, paddings, self.dec.InitStates(batch, room), 0)
        last = tf.gather(x, lengths[:, None], batch_dims=1)
        state = NestedMap(cache=cache, position=lengths + 1, room=room)
        return self._NextLogits(self.theta, last), state

    def _Step(self, ids: tf.Tensor, state: NestedMap) -> tuple[tf.Tensor, NestedMap]:
        extend, ids = self._Extender(self.theta, state.room), ids[:, None]
        x, cache = extend(ids, tf.zeros_like(ids, tf.float32), state.cache, state.position)
        new = NestedMap(cache=cache, position=state.position + 1, room=state.room)
        return self._NextLogits(self.theta, x), new

    def _ExampleFeeds(self, size: int) -> dict[str, Any]:
        width = min(3, self.context_length - 1)
        ids = np.arange(size * width, dtype=np.int32).reshape(size, width) % self.params.vocab_size
        return {"ids": ids, "lengths": width - np.arange(size, dtype=np.int32) % (width + 1)}


def _TokenLoss(p: Options, logits: tf.Tensor, tgt: NestedMap) -> tuple[Metrics, tf.Tensor]:
    """The metrics of `[batch, time, vocab_size]` logits, and each row's summed loss."""
    logits = tensors.Widen(logits)
    dtype = logits.dtype
    is_real = tf.not_equal(tgt.segment_ids, 0)
    token_weights = tf.cast(is_real & tf.not_equal(tgt.labels, 0), dtype)
    if "paddings" in tgt:
        token_weights = 1 - tf.cast(tgt.paddings, dtype)
    labels = InRange(tgt.labels, token_weights > 0, p.vocab_size, "tgt.labels", "vocab_size")

    # Shifted, so that a large logit loses no precision. With one-hot labels, unlike a gather, a
    # vocabulary that is split over devices stays split.
    top = tf.stop_gradient(tf.reduce_max(logits, -1))
    shifted = logits - top[:, :, None]
    log_total = tf.math.log(tf.reduce_sum(tf.exp(shifted), -1))
    one_hot = tf.one_hot(labels, p.vocab_size, dtype=dtype)
    label_logit = tf.reduce_sum(one_hot * shifted, -1)
    xent = log_total - label_logit
    if p.use_entmax:
        options = p.entmax_alpha, p.entmax_n_iters, p.entmax_ensure_sum_one
        xent = entmax.entmax_loss(one_hot, shifted, *options)
    # Both losses are linear in the labels.
    soft_xent = xent + p.label_smoothing * (label_logit - tf.reduce_mean(shifted, -1))
    z_loss = p.z_loss * tf.square(log_total + top) * token_weights
    losses = soft_xent * token_weights + z_loss

    num_positions, tokens = tf.cast(tf.size(token_weights), dtype), tf.reduce_sum(token_weights)
    size = num_positions if p.use_tgt_labels_size_as_loss_denominator else tokens
    # The loss has weight 1, as in Lingvo. Replicas each have their part of that.
    weight: tf.Tensor | float = 1.0
    if replicas.CanSum() or (replicas.HasPeers() and p.loss_denominator):
        weight = tf.math.divide_no_nan(size, replicas.Sum(size))
    elif replicas.HasPeers():
        # Under jit_compile the replicas cannot sum their sizes, but only the ratios matter.
        weight = size
    denominator = p.loss_denominator * weight if p.loss_denominator else size

    def Mean(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | float]:
        return tf.math.divide_no_nan(tf.reduce_sum(values), denominator), weight

    is_right = tf.equal(tf.argmax(logits, -1, labels.dtype), labels)
    metrics = {
        "loss": Mean(losses),
        "avg_z_loss_increment": Mean(z_loss),
        "mean_xent": tensors.WeightedMean(xent, token_weights),
        "soft_labels_xent": tensors.WeightedMean(soft_xent, token_weights),
        "log_pplx": tensors.WeightedMean(log_total - label_logit, token_weights),
        "acc1": tensors.WeightedMean(is_right, token_weights),
        "batch_utilized_ratio": (tf.reduce_mean(tf.cast(is_real, dtype)), num_positions),
    }
    return metrics, tf.reduce_sum(losses, 1)
