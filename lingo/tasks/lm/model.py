"""The task of predicting the next token."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core import decoding, left_out, pretrained
from lingo.core.base import compilation, shapes
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.layers import experts
from lingo.core.model import named_axes, schedule, serving_functions, train_params
from lingo.core.model.metrics import Metrics
from lingo.core.model.named_axes import NamedAxis
from lingo.core.model.serving_functions import ServingFunction, Tensors
from lingo.core.model.task import BaseTask
from lingo.core.params import Count, InstantiableParams, NonNegative, ParamsError, UnusedParams
from lingo.core.params.nested_map import NestedMap
from lingo.core.params.trees import AllParams
from lingo.tasks.lm import prompts
from lingo.tasks.lm.corpus_input import CorpusInput
from lingo.tasks.lm.layers import BaseLanguageModel, DecoderLm, RnnLm

__all__ = ["LanguageModel"]
left_out.ExplainIn(__name__)

_ROOM_MULTIPLE = 128
_IDS = tf.TensorSpec([None, None], tf.int32)
_LENGTHS = tf.TensorSpec([None], tf.int32)
_SEED = tf.TensorSpec([], tf.int64)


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
        before_step: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
    ) -> NestedMap:
        """Continues the first `lengths` `[batch]` of `ids` `[batch, time]`, as `Decoder` does.

        The ids that each step reads, which are those just chosen, pass through `before_step`.
        """
        lm, lengths = self.lm, tf.cast(lengths, tf.int32)
        longest = tf.maximum(tf.reduce_max(lengths), 1)
        longest = _CheckedLength(longest, lm.max_prompt_length, "prompt")
        ids = tf.cast(ids, tf.int32)[:, :longest]
        batch, time = shapes.GetShape(ids)
        room, limits = time + self.search.max_steps, None
        if compilation.CompilesSteps():  # Each size of cache is compiled anew.
            room += -room % _ROOM_MULTIPLE
        if lm.max_length:  # The last token is predicted, but never read.
            room, limits = tf.minimum(room, lm.max_length), lm.max_length + 1 - lengths
        return self.search.Decode(
            lambda last_ids, *rest: lm.ExtendStep(theta.lm, before_step(last_ids), *rest),
            lm.InitStates(theta.lm, batch, room),
            ids,
            lengths,
            eos_id=self.input_generator.tokenizer.end_ids,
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

    def HuggingFaceModel(self) -> pretrained.ModelToExport:
        """What `--export_format=huggingface` writes."""
        if type(self.lm) is not DecoderLm:
            raise ParamsError(
                f"task.lm is a {type(self.lm).__name__}, and only a DecoderLm can be written in "
                "Hugging Face's format. Try --export_format=onnx."
            )
        return pretrained.ModelToExport(
            pretrained.DECODER, self.lm, "task.lm", self.HuggingFaceFiles()
        )

    def HuggingFaceFiles(self) -> Mapping[str, bytes]:
        """The tokenizer's files, for that export."""
        if "tokenizer" not in self.input_generator.children:
            return {}
        encoder = self._prompts
        return pretrained.TokenizerFiles(
            encoder.tokenizer,
            keeps_class=False,
            adds_start=encoder.always_starts,
            composes_accents=encoder.normalizes,
            repetition_penalty=self.params.decode.repetition_penalty,
        )

    # Serving.

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        """Returns the functions on ids, after those on text if the tokenizer runs in a graph."""
        ids = {"ids": _IDS}
        numeric = {
            "logits": ServingFunction(self.LogitsOfIds, ids, self._ExampleIds, portable=True),
            **serving_functions.Stepwise(
                self._Prefill,
                self._Step,
                {**ids, "lengths": _LENGTHS, "room": tf.TensorSpec([], tf.int32)},
                self._ExampleIds,
            ),
        }
        if "tokenizer" not in self.input_generator.children:
            return numeric
        feeds = {**ids, "lengths": _LENGTHS, "seed": _SEED}
        on_ids = ServingFunction(self._continue_ids, feeds, self._ExampleIds, defaults={"seed": 0})
        if not self.input_generator.tokenizer.encodes_in_graph:
            return {"ids": on_ids, **numeric}

        def OnText(method: Any, name: str, **more: tf.TensorSpec) -> ServingFunction:
            specs = {name: tf.TensorSpec([None], tf.string), **more}
            defaults = dict.fromkeys(more, 0)
            return ServingFunction(
                method, specs, lambda n: {name: self._ExampleTexts(n)}, defaults=defaults
            )

        return {
            "generate": OnText(self.ContinueText, "prompt"),
            "sample": OnText(self.ContinueText, "prompt", seed=_SEED),
            "default": OnText(self.ScoreText, "text"),
            **numeric,
            "ids": on_ids,
        }

    def ServingMetadata(self) -> dict[str, Any]:
        limits: dict[str, Any] = {
            "max_prompt_length": self.lm.max_prompt_length,
            "max_length": self.lm.max_length,
        }
        limits |= {"max_steps": self.search.max_steps, "cache_row_axis": self.lm.STATE_ROW_AXIS}
        if (penalty := self.params.decode.repetition_penalty) != 1:
            limits["repetition_penalty"] = penalty
        if "tokenizer" not in self.input_generator.children:
            return limits
        encoder = self._prompts
        start = {"start_id": encoder.start_id, "always_starts": encoder.always_starts}
        return limits | start | {"normalizes": encoder.normalizes} | encoder.tokenizer.Metadata()

    def CreatePredictHandler(self) -> prompts.PromptHandler:
        column = getattr(self.input_generator.params, "text_column", "text")
        return prompts.PromptHandler(self._prompts, self.lm.max_prompt_length, column)

    @functools.cached_property
    def _prompts(self) -> prompts.PromptEncoder:
        return prompts.PromptEncoder(self.input_generator)

    def ContinueText(self, prompt: tf.Tensor, seed: tf.Tensor | int = 0) -> Tensors:
        """`ContinueIds` for `[batch]` strings."""
        ids, lengths = self._prompts.EncodeInGraph(prompt)
        seed = tf.convert_to_tensor(seed, tf.int64)
        return dict(self._continue_ids(ids=ids, lengths=lengths, seed=seed))

    @functools.cached_property
    def _continue_ids(self) -> Callable[..., Tensors]:
        specs = {"ids": _IDS, "lengths": _LENGTHS, "seed": _SEED}
        return serving_functions.TracedOnce(self.ContinueIds, specs)

    def ContinueIds(
        self, ids: tf.Tensor, lengths: tf.Tensor, seed: tf.Tensor, **options: Any
    ) -> Tensors:
        """Runs `Generate`, and returns its hypotheses both as ids and as text."""
        hyps = self.Generate(self.theta, ids, lengths, seed, **options)
        tokenizer = self._prompts.tokenizer
        batch, count, steps = tf.unstack(tf.shape(hyps.ids))
        # A tokenizer drops the space before a first word, so a token goes before, and is cut off.
        before = tokenizer.Encode("a")
        rows = tf.reshape(hyps.ids, [batch * count, steps])
        rows = tf.concat([tf.tile([before], [batch * count, 1]), rows], 1)
        texts = tokenizer.IdsToStrings(rows, tf.reshape(hyps.lengths, [-1]) + len(before))
        texts = tf.strings.substr(texts, len(tokenizer.Decode(before).encode()), -1)
        texts = tf.reshape(texts, [batch, count])
        return {
            "continuation": texts[:, 0],
            "continuations": texts,
            "truncated": ~hyps.ended[:, 0],
            "ended": hyps.ended,
            "new_ids": hyps.ids,
            "new_lengths": hyps.lengths,
            "log_probs": hyps.log_probs,
        }

    def LogitsOfIds(self, ids: tf.Tensor) -> Tensors:
        """Returns the `[batch, time, vocab]` logits for `[batch, time]` ids."""
        ids = tf.transpose(ids)
        packed = {"segment_id": tf.ones_like(ids)} if self.lm.params.packed_input else {}
        return {
            "logits": tf.transpose(self.lm.Logits(self.theta.lm, ids, None, **packed), [1, 0, 2])
        }

    def _Prefill(
        self, ids: tf.Tensor, lengths: tf.Tensor, room: tf.Tensor
    ) -> tuple[tf.Tensor, NestedMap]:
        """Reads the prompts, and returns the next logits and the state for `_Step`.

        As in `Generate`, each prompt's last token is read by a step.
        """
        lm, theta, (batch, time) = self.lm, self.theta.lm, shapes.GetShape(ids)
        paddings = 1 - tf.sequence_mask(lengths - 1, time, tf.float32)
        cache = lm.Prefill(theta, ids, paddings, lm.InitStates(theta, batch, room))
        last_ids = tf.gather(ids, lengths - 1, batch_dims=1)
        return self._Step(last_ids, NestedMap(cache=cache, position=lengths - 1))

    def _Step(self, ids: tf.Tensor, state: NestedMap) -> tuple[tf.Tensor, NestedMap]:
        logits, cache = self.lm.ExtendStep(self.theta.lm, ids, state.cache, state.position)
        return logits, NestedMap(cache=cache, position=state.position + 1)

    def ScoreText(self, text: tf.Tensor) -> Tensors:
        """The loss of each token of `[batch]` whole texts, under Lingvo's names."""
        encoder, tokenizer = self._prompts, self._prompts.tokenizer
        tokens = tokenizer.Tokenize(encoder.NormalizeInGraph(text))
        # A model that saw a start before each text saw an end after it too.
        lengths = tf.cast(tokens.row_lengths(), tf.int32) + int(encoder.always_starts)
        padded = tokens.to_tensor(tokenizer.eos_id)
        ids = tf.pad(padded, [[0, 0], [1, 0]], constant_values=encoder.start_id)
        labels = tf.pad(padded, [[0, 0], [0, 1]], constant_values=tokenizer.eos_id)
        width = _CheckedLength(tf.maximum(tf.reduce_max(lengths), 1), self.lm.max_length, "text")
        ids, labels = ids[:, :width], labels[:, :width]
        weights = tf.sequence_mask(lengths, tf.shape(ids)[1], tf.float32)
        batch = NestedMap(ids=ids, labels=labels, weights=weights, segment_ids=tf.ones_like(ids))
        losses = tf.transpose(self.ComputePredictions(self.theta, batch).per_example_xent) * weights
        is_unknown = tf.equal(labels, tokenizer.unk_id) & (weights > 0)
        return {
            "log_pplx_per_token": losses,
            "log_pplx_per_sample": tf.math.divide_no_nan(
                tf.reduce_sum(losses, 1), tf.reduce_sum(weights, 1)
            ),
            "num_oovs_per_sample": tf.math.count_nonzero(is_unknown, 1, dtype=tf.int32),
            "tokens_from_labels": tokenizer.IdsToStrings(labels, lengths),
            "ids": ids,
            "paddings": 1 - weights,
            "lengths": lengths,
        }

    def _ExampleIds(self, size: int) -> dict[str, Any]:
        """Made-up prompts of different lengths, with room for one more token."""
        width = max(min(size + 2, (self.lm.max_prompt_length or size + 3) - 1), 1)
        ids = np.random.default_rng(size).integers(self.lm.params.vocab_size, size=[size, width])
        return {"ids": ids, "lengths": width - np.arange(size) % width, "room": width + 1}

    def _ExampleTexts(self, size: int) -> list[str]:
        """Made-up texts that fit any context."""
        known = getattr(self.input_generator.params, "characters", None) or "ab"
        return ([known[0], "", known[len(known) // 2]] * size)[:size]


def _CheckedLength(length: tf.Tensor, limit: int | None, what: str) -> tf.Tensor:
    """Returns `length`, with an assertion that it is within `limit` if there is one."""
    message = f"A {what} is longer than the model's context of {limit} tokens."
    return shapes.Checked(length, length <= limit, message) if limit else length


def _MayHaveExperts(p: object) -> bool:
    """Whether `p` is for a mixture of experts, or for a user's own layer, which may build one."""
    if not isinstance(p, InstantiableParams):
        return False
    is_users_own = not p.cls.__module__.startswith("lingo.")
    return is_users_own or issubclass(p.cls, experts.TransformerShardedMoeLayer)
