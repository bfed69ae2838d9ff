"""The task of predicting the next token."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from lingo.core import decoding
from lingo.core.base import shapes
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.layers import experts
from lingo.core.model import named_axes, schedule, train_params
from lingo.core.model.metrics import Metrics
from lingo.core.model.named_axes import NamedAxis
from lingo.core.model.task import BaseTask, Subgraphs
from lingo.core.params import Count, InstantiableParams, NonNegative, ParamsError, UnusedParams
from lingo.core.params.nested_map import NestedMap
from lingo.core.params.trees import AllParams
from lingo.tasks.lm import inference
from lingo.tasks.lm.corpus_input import CorpusInput
from lingo.tasks.lm.layers import BaseLanguageModel, RnnLm

__all__ = ["LanguageModel"]


class _TrainParams(train_params.TrainParams):
    """How a language model is trained, with Lingvo's defaults for one."""

    learning_rate: NonNegative = 1e-3
    lr_schedule: schedule.BaseSchedule.Params = schedule.PiecewiseConstantSchedule.Params(
        boundaries=[350000, 500000, 600000], values=[1.0, 0.1, 0.01, 0.001]
    )
    l2_regularizer_weight: NonNegative | None = 1e-6
    clip_gradient_norm_to_value: NonNegative = 1.0
    grad_norm_to_clip_to_zero: NonNegative = 100.0
    vn_start_step: Count = 20000

    _UNSUPPORTED = {"max_lstm_gradient_norm": 0.0, "sum_loss_across_tokens_in_batch": False}


class LanguageModel(BaseTask):
    """Trains a network of `lm.layers`, reports `log_pplx` in nats a token, and continues text.

    A batch has `ids`, `labels` and `weights`, `[batch, time]`, and may have `paddings`. To be
    served, the input needs a `tokenizer`.
    """

    class Params(BaseTask.Params):
        lm: BaseLanguageModel.Params = RnnLm.Params()
        """The network."""
        packed_input: bool = False
        """Rows hold several texts, which the batch's `segment_ids` tell apart."""
        decode: decoding.Decoder.Params = decoding.Decoder.Params()
        """How a prompt is continued."""
        aux_loss_weight: NonNegative = 0.01
        """For a mixture of experts, the weight of the loss that balances their load."""
        train: train_params.TrainParams = _TrainParams()

        def _UnusedParams(self) -> UnusedParams:
            yield from super()._UnusedParams()
            if not any(map(_MayHaveExperts, AllParams(self.lm))):
                yield (
                    ["aux_loss_weight"],
                    "task.lm has no mixture of experts to balance.",
                )

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self.CreateChild("lm", p.lm.Copy().Set(packed_input=p.packed_input or p.lm.packed_input))
        self.search: decoding.Decoder = p.decode.Instantiate()

    def CheckData(self, generator: BaseInputGenerator) -> None:
        limit = self.lm.max_length
        if isinstance(generator, CorpusInput):
            generator.Summary()  # It reads the files, whose faults come first.
            if limit and generator.params.length > limit:
                raise ParamsError(
                    f"input.length is {generator.params.length}, but the context is {limit}."
                )
        self._CheckVocabulary(generator)

    def _CheckVocabulary(self, generator: BaseInputGenerator) -> None:
        tokenizer, size = generator.children.get("tokenizer"), self.lm.params.vocab_size
        if tokenizer and tokenizer.vocab_size > size:
            raise ParamsError(
                f"The tokenizer's vocabulary has {tokenizer.vocab_size:,} ids, but lm.vocab_size "
                f"is {size:,}. Raise it, or use the vocabulary that the model was made for."
            )

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """What the network's `FProp` gives, time-major, and `routing` metrics if it has experts."""

        def TimeMajor(name: str) -> tf.Tensor | None:
            return tf.transpose(input_batch[name]) if name in input_batch else None

        labels = NestedMap(class_ids=TimeMajor("labels"), class_weights=TimeMajor("weights"))
        packed = {"segment_id": TimeMajor("segment_ids")} if self.lm.params.packed_input else {}
        with experts.CollectRouting() as routings:
            outputs, _ = self.lm.FProp(
                theta.lm, TimeMajor("ids"), TimeMajor("paddings"), labels=labels, **packed
            )
        return NestedMap(outputs, routing=experts.RoutingMetrics(routings) if routings else {})

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, Mapping[str, tf.Tensor]]:
        loss, tokens = predictions.avg_xent, predictions.total_weight
        metrics = {"log_pplx": (loss, tokens), **predictions.routing}
        if predictions.routing:
            loss += self.params.aux_loss_weight * metrics["moe_balance_loss"][0]
        if (guesses := predictions.get("per_example_argmax")) is not None:
            is_right = tf.equal(guesses, tf.cast(tf.transpose(input_batch.labels), guesses.dtype))
            right = tf.reduce_sum(tf.where(is_right, predictions.per_example_weight, 0))
            share = tf.math.divide_no_nan(right, tokens)
            metrics["fraction_of_correct_next_step_preds"] = share, tokens
        if "word_count" in input_batch:  # The end of each text counts as a word.
            words = tf.cast(tf.reduce_sum(input_batch.word_count + 1), tokens.dtype)
            metrics["log_pplx_per_word"] = predictions.total_xent / words, words
        return metrics | {"loss": (loss, tokens)}, {}

    def Generate(
        self,
        theta: NestedMap,
        ids: tf.Tensor,
        lengths: tf.Tensor,
        seed: tf.Tensor | int | None = None,
    ) -> NestedMap:
        """Continues the first `lengths` `[batch]` of `ids` `[batch, time]`, as `Decoder` does."""
        lm, lengths = self.lm, tf.cast(lengths, tf.int32)
        longest = tf.maximum(tf.reduce_max(lengths), 1)
        longest = inference.CheckedLength(longest, lm.max_prompt_length, "prompt")
        ids = tf.cast(ids, tf.int32)[:, :longest]
        batch, time = shapes.GetShape(ids)
        room, limits = time + self.search.max_steps, None
        if lm.max_length:  # The last token is predicted, but never read.
            room, limits = tf.minimum(room, lm.max_length), lm.max_length + 1 - lengths
        return self.search.Decode(
            functools.partial(lm.ExtendStep, theta.lm),
            lm.InitStates(theta.lm, batch, room),
            ids,
            lengths,
            eos_id=self.input_generator.tokenizer.eos_id,
            prefill=functools.partial(lm.Prefill, theta.lm),
            limits=limits,
            seed=seed,
            row_axis=lm.STATE_ROW_AXIS,
        )

    def NamedAxes(self) -> list[NamedAxis]:
        if not (tokens := self._TokenNames()):
            return []
        names, children = named_axes.Padded(tokens, self.lm.params.vocab_size), self.lm.children
        tables = [children[key] for key in ("emb", "softmax") if key in children]
        layers = tables if "softmax" in children else [self.lm]
        return [axis for layer in layers for axis in named_axes.Of(layer, "tokens", names)]

    def Inference(self) -> Subgraphs:
        return inference.Subgraphs(self)

    def InferenceExample(self, subgraph: str, size: int) -> Mapping[str, Any]:
        return inference.Example(self, subgraph, size)

    def CreatePredictHandler(self) -> inference.Continuer:
        return inference.Continuer(self)


def _MayHaveExperts(p: object) -> bool:
    """Whether `p` is for a mixture of experts, or for a user's own layer, which may build one."""
    if not isinstance(p, InstantiableParams):
        return False
    is_users_own = not p.cls.__module__.startswith("lingo.")
    return is_users_own or issubclass(p.cls, experts.TransformerShardedMoeLayer)
