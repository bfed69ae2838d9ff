"""The translation task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from lingo.core import decoding, left_out
from lingo.core.base import shapes
from lingo.core.data import catalogue
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.model import named_axes, serving_functions
from lingo.core.model.metrics import NUM_SAMPLES, BaseMetric, Metrics
from lingo.core.model.named_axes import NamedAxis
from lingo.core.model.serving_functions import ServingFunction, Tensors
from lingo.core.model.task import BaseTask
from lingo.core.params import Count, NonNegative, ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.mt import handler, layouts, scores, sentences
from lingo.tasks.mt.decoder import CountSentences, TransformerDecoder
from lingo.tasks.mt.encoder import TransformerEncoder
from lingo.tasks.mt.input_generator import BasePairInput

__all__ = ["TransformerModel"]
left_out.ExplainIn(__name__)

_IDS = tf.TensorSpec([None, None], tf.int32)
_LENGTHS = tf.TensorSpec([None], tf.int32)


class TransformerModel(BaseTask):
    """An encoder and a decoder, on batches of `src` and `tgt` as a `BasePairInput` makes them."""

    class Params(BaseTask.Params):
        encoder: TransformerEncoder.Params = TransformerEncoder.Params()
        """The encoder. Its `shared_emb`, if any, must equal the decoder's `softmax`, because they
        are one table."""
        decoder: TransformerDecoder.Params = TransformerDecoder.Params()
        """The decoder."""
        decode: decoding.Decoder.Params = decoding.Decoder.Params(strategy="beam", max_steps=300)
        """How a translation is searched for."""
        max_length_ratio: NonNegative = 2.0
        """A translation has at most this many tokens for each of its source's..."""
        max_length_extra: Count = 10
        """...and this many more. The registered models raise it if the training pairs need that."""
        bleu_tokenizer: scores.BleuTokenizer = "13a"
        """How sacrebleu splits words. `none` is for tokenised text.

        `13a` gives way to `zh` or `char` if spaces do not separate the references' words.
        """

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        encoder, decoder, shared = p.encoder.Copy(), p.decoder.Copy(), {}
        if encoder.model_dim != decoder.source_dim:
            raise ParamsError(
                f"decoder.source_dim ({decoder.source_dim}) must equal encoder.model_dim "
                f"({encoder.model_dim})."
            )
        if encoder.shared_emb:
            encoder.shared_emb.name = decoder.softmax.name = "shared_emb/softmax"  # As in Lingvo.
            table = encoder.shared_emb.Copy().Set(input_dim=encoder.model_dim)
            self.CreateChild("shared_emb", table)
            shared = {"softmax": self.shared_emb}
        self.CreateChild("enc", encoder, shared=shared)
        self.CreateChild("dec", decoder, shared=shared)
        self._search: decoding.Decoder = p.decode.Instantiate()
        self._length_limit = p.max_length_ratio, p.max_length_extra
        self._bleu_tokenizer = p.bleu_tokenizer

    @property
    def tokenizer(self) -> Any:
        """The input's tokenizer."""
        return self.input_generator.tokenizer

    def CheckData(self, generator: BaseInputGenerator) -> None:
        if "tokenizer" not in generator.children:
            return
        generator.Summary()  # Faults of the data come first: without any, there is no vocabulary.
        self.CreateDecoderMetrics()  # A missing library shows now, and not after training.
        size = generator.tokenizer.vocab_size
        tables = {self.enc.vocab_size, self.dec.vocab_size, self.dec.num_classes}
        if tables != {size}:
            raise DataError(
                f"The vocabulary of input.tokenizer has {size:,} tokens, but the model's tables "
                f"have {' and '.join(f'{n:,}' for n in sorted(tables))}. Use the vocabulary that "
                "the model was made for, or train in a new --logdir."
            )
        if isinstance(generator, BasePairInput) and generator.params.split == "train":
            generator.CheckTranslationsCanBeWritten()

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        encoded = self.enc.FProp(theta.enc, input_batch.src)
        predictions: NestedMap = self.dec.ComputePredictions(theta.dec, encoded, input_batch.tgt)
        return predictions

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, dict[str, tf.Tensor]]:
        metrics, per_sequence = self.dec.ComputeLoss(theta.dec, predictions, input_batch.tgt)
        return metrics | {NUM_SAMPLES: (CountSentences(input_batch.tgt), 1)}, per_sequence

    def Translate(self, theta: NestedMap, source: NestedMap) -> NestedMap:
        """Searches for translations of `ids`, which end with the end of sequence, and `paddings`.

        Returns:
            `topk_ids`, `[batch, num_hyps, time]`, and as `[batch, num_hyps]` their `topk_lens`,
            `topk_scores`, text, `topk_decoded`, and whether they stopped at the limit on their
            length, `topk_truncated`. A source without text has an empty translation.
        """
        search, tokenizer, (ratio, extra) = self._search, self.tokenizer, self._length_limit
        encoded = self.enc.FProp(theta.enc, source)

        batch = shapes.GetShape(source.ids)[0]
        # Where sizes are open, the caches start empty and grow, so a beam reorders no empty slots.
        grows = not isinstance(batch, int)

        def StepFor(rows: tf.Tensor) -> Callable[..., Any]:
            chosen = {key: tf.gather(encoded[key], rows, axis=1) for key in ("encoded", "padding")}
            packed = self.dec.PackSource(theta.dec, NestedMap(chosen))
            return functools.partial(self.dec.ExtendStep, theta.dec, packed, grows=grows)

        lengths = tf.reduce_sum(1 - tf.cast(source.paddings, tf.float32), 1) - 1
        limits = tf.where(lengths > 0, tf.cast(lengths * ratio, tf.int32) + extra, 0)
        room = tf.clip_by_value(tf.reduce_max(limits), 1, search.max_steps)
        if grows:
            room *= 0  # As a tensor, it leaves the length of the caches open.
        hyps = search.Decode(
            StepFor(tf.range(batch)),
            self.dec.InitStates(theta.dec, batch, room),
            tf.fill([batch, 1], tokenizer.sos_id),
            eos_id=tokenizer.eos_id,
            limits=limits,
            row_axis=1,
            step_for=StepFor,
        )
        _, count, time = shapes.GetShape(hyps.ids)
        ids, lens = tf.reshape(hyps.ids, [batch * count, time]), tf.reshape(hyps.lengths, [-1])
        return NestedMap(
            topk_ids=hyps.ids,
            topk_lens=hyps.lengths,
            topk_scores=hyps.scores,
            topk_truncated=~hyps.ended & (hyps.lengths > 0),
            topk_decoded=tf.reshape(tokenizer.IdsToStrings(ids, lens), [batch, count]),
        )

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        texts = {"source": input_batch.src.text, "reference": input_batch.tgt.text}
        if not isinstance(self.input_generator, BasePairInput):
            return NestedMap(self.Translate(theta, input_batch.src), **texts)
        # A score counts every source, even one that `predict` would refuse.
        parts, ids, lengths = self._Encode(input_batch.src.text, checked=False)
        found = self.Translate(theta, self._Source(ids, lengths))
        return NestedMap(sentences.JoinTranslations(found, parts), **texts)

    def MainMetric(self) -> tuple[str, str]:
        return "decoder", "bleu"

    def CreateDecoderMetrics(self) -> dict[str, BaseMetric]:
        return scores.Scores(self._bleu_tokenizer)

    def PostProcessDecodeOut(
        self, decode_out: NestedMap, metrics: Mapping[str, Any]
    ) -> list[tuple[str, dict[str, Any]]]:
        out, predictions = decode_out, []
        results = handler.Results(out)
        for source, reference, result in zip(out.source, out.reference, results, strict=True):
            for metric in metrics.values():
                metric.Update(result["translation"], reference.decode())
            predictions.append((source.decode(), result | {"reference": reference.decode()}))
        return predictions

    def NamedAxes(self) -> list[NamedAxis]:
        if not (tokens := self._TokenNames()):
            return []
        tables = [
            children[key]
            for children in (self.enc.children, self.dec.children)
            for key in ("token_emb", "softmax")
            if key in children
        ]
        return [axis for table in tables for axis in named_axes.Of(table, "tokens", tokens)]

    # Serving.

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        """`default` reads text. It is exported if the tokenizer is made of plain ops."""
        ids = {"src_ids": _IDS, "src_lens": _LENGTHS}
        return {
            "default": ServingFunction(
                self.TranslateText,
                {"src_strings": tf.TensorSpec([None], tf.string)},
                lambda size: {"src_strings": self._ExampleSources(size)},
                exported=self.tokenizer.encodes_in_graph,
            ),
            "ids": ServingFunction(self.TranslateIds, ids, self._ExampleIds),
            **serving_functions.Stepwise(
                self._Prefill,
                self._Step,
                ids | {"room": tf.TensorSpec([], tf.int32)},
                lambda size: self._ExampleIds(size) | {"room": 4},
            ),
        }

    def ServingMetadata(self) -> dict[str, Any]:
        p, source = self.params, self.input_generator.params
        names = ("strategy", "length_normalization", "max_steps")
        return {
            **{name: p.decode.Get(name) for name in names},
            "beam_size": self._search.width,
            "max_length_ratio": p.max_length_ratio,
            "max_length_extra": p.max_length_extra,
            "cache_row_axis": 1,
            **{
                name: source.Get(name)
                for name in ("longest_source", "characters")
                if name in source
            },
            **self.tokenizer.Metadata(),
        }

    def CreatePredictHandler(self) -> handler.SentenceHandler:
        p = self.input_generator.params
        given = {name: p.Get(name) for name in layouts.Languages._fields if name in p}
        return handler.SentenceHandler(layouts.Languages(**given))

    def TranslateText(self, src_strings: tf.Tensor) -> Tensors:
        """`Translate` for `[batch]` strings, with the best `translation` of each."""
        parts, ids, lengths = self._Encode(src_strings, checked=True)
        found = NestedMap(self._search_ids(src_ids=ids, src_lens=lengths))
        return _WithBest(sentences.JoinTranslations(found, parts))

    def TranslateIds(self, src_ids: tf.Tensor, src_lens: tf.Tensor) -> Tensors:
        """As `TranslateText`, for `[batch, time]` ids without the end, and their lengths."""
        return _WithBest(NestedMap(self._search_ids(src_ids=src_ids, src_lens=src_lens)))

    @functools.cached_property
    def _search_ids(self) -> Callable[..., Tensors]:
        def Search(src_ids: tf.Tensor, src_lens: tf.Tensor) -> Tensors:
            source = self._Source(self._Checked(src_ids, src_lens), src_lens)
            return dict(self.Translate(self.theta, source))

        return serving_functions.TracedOnce(Search, {"src_ids": _IDS, "src_lens": _LENGTHS})

    def _Prefill(
        self, src_ids: tf.Tensor, src_lens: tf.Tensor, room: tf.Tensor
    ) -> tuple[tf.Tensor, NestedMap]:
        theta, batch = self.theta, tf.shape(src_ids)[0]
        encoded = self.enc.FProp(
            theta.enc, self._Source(self._Checked(src_ids, src_lens), src_lens)
        )
        state = NestedMap(
            source=self.dec.PackSource(theta.dec, encoded),
            cache=self.dec.InitStates(theta.dec, batch, room),
            position=tf.zeros([batch], tf.int32),
        )
        return self._Step(tf.fill([batch], self.tokenizer.sos_id), state)

    def _Step(self, ids: tf.Tensor, state: NestedMap) -> tuple[tf.Tensor, NestedMap]:
        source, position = state.source, state.position
        logits, cache = self.dec.ExtendStep(self.theta.dec, source, ids, state.cache, position)
        return logits, NestedMap(source=source, cache=cache, position=position + 1)

    def _Encode(
        self, sources: tf.Tensor, *, checked: bool
    ) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
        """The sentences of each source, and the padded ids and the length of each sentence."""
        if isinstance(self.input_generator, BasePairInput):
            parts = self.input_generator.Sentences(sources, checked=checked)
        else:
            parts = tf.RaggedTensor.from_tensor(sentences.Strip(sources)[:, None])
        rows = self.tokenizer.Tokenize(parts.values)
        return parts, rows.to_tensor(), tf.cast(rows.row_lengths(), tf.int32)

    def _Checked(self, ids: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Returns `ids`, with assertions that `lengths` fit them and `input.max_length`."""
        fits = tf.reduce_all((lengths >= 0) & (lengths <= tf.shape(ids)[1]))
        ids = shapes.Checked(ids, fits, "Each of src_lens must be at most src_ids' width.")
        if not (limit := getattr(self.input_generator.params, "max_length", None)):
            return ids
        message = (
            f"The source is over the limit of {limit:,} tokens (input.max_length). Split it, one "
            "sentence a line."
        )
        return shapes.Checked(ids, tf.reduce_all(lengths < limit), message)

    def _Source(self, ids: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """What the encoder takes: the ids with the end of sequence, and their paddings."""
        ids = tf.pad(ids, [[0, 0], [0, 1]])
        position, end = tf.range(tf.shape(ids)[1]), lengths[:, None]
        return NestedMap(
            ids=tf.where(position < end, ids, self.tokenizer.eos_id),
            paddings=tf.cast(position > end, tf.float32),
        )

    def _ExampleSources(self, size: int) -> list[str]:
        """Made-up sources of different lengths, which are within the model's range."""
        p = self.input_generator.params
        word = (getattr(p, "characters", None) or "man")[-3:]
        longest = getattr(p, "longest_source", 0) or None
        return [(word * (i % 3 + 1))[:longest] for i in range(size)]

    def _ExampleIds(self, size: int) -> dict[str, Any]:
        rows = [self.tokenizer.Encode(source) for source in self._ExampleSources(size)]
        return {"src_ids": catalogue.Stack(rows), "src_lens": [len(row) for row in rows]}


def _WithBest(found: NestedMap) -> Tensors:
    best = {"translation": found.topk_decoded[:, 0], "truncated": found.topk_truncated[:, 0]}
    return dict(found) | best
