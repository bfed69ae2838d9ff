"""The task of transcribing with Whisper, and of tuning it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from lingo.core import decoding, pretrained
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers.marks import TRAIN
from lingo.core.model.metrics import BaseMetric, Metrics
from lingo.core.model.serving_functions import ServingFunction, Stepwise, Tensors
from lingo.core.params import Count, ParamsError, Probability
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr import transcripts
from lingo.tasks.asr.handler import SAMPLES, ExampleSamples
from lingo.tasks.asr.metrics import WerMetric
from lingo.tasks.asr.pretrained import features, handler, settings, windows
from lingo.tasks.asr.pretrained.input_generator import WhisperInput
from lingo.tasks.asr.pretrained.network import RecordingsPerBatch, WhisperNetwork, WindowsThatFit
from lingo.tasks.asr.pretrained.tokenizer import WhisperTokenizer
from lingo.tasks.asr.pretrained.transcriber import DETECT, Transcriber
from lingo.tasks.asr.segmenter import SpeechSegmenter

__all__ = ["WhisperModel"]

_MAX_UNREAD_SECONDS = 3
_DOUBTFUL_LOG_PROB = -1.0  # For each token. Both thresholds are those of Radford et al.
_SURE_PROBABILITY, _SURE_SECONDS = 0.9, 5  # What a window needs to keep its own language.
_ABOUT_A_WINDOW = ("rows", "starts", "ends", "languages", "no_speech_probs")


class WhisperModel(pretrained.PretrainedTask):
    """A published Whisper on a `WhisperInput`. The loss is the cross-entropy of each token."""

    KIND = pretrained.SPEECH_RECOGNIZER

    class Params(pretrained.PretrainedTask.Params):
        pretrained: str = "openai/whisper-small"
        network: WhisperNetwork.Params = WhisperNetwork.Params()
        """The layers, which the model's config describes."""
        language: str | None = None
        """What is spoken, as `fr` or `French`. None detects it in each recording."""
        segmenter: SpeechSegmenter.Params = SpeechSegmenter.Params(longest_pause=5.0)
        """Finds the speech, and the pauses at which to cut a long recording."""
        decode: decoding.Decoder.Params = decoding.Decoder.Params(max_steps=448)
        """The search for each window's text."""
        no_speech_threshold: Probability = 0.6
        """A doubtful text is dropped if the model gives "no speech" more than this probability."""
        alignment_heads: list[tuple[Count, Count]] = []
        """The layer and number of each of the decoder's heads whose attention gives the times.

        If there are none, all those of the later half of the layers do.
        """

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, stack = self.params, self.params.network.decoder.stack
        if any(a >= stack.num_layers or b >= stack.num_atten_heads for a, b in p.alignment_heads):
            raise ParamsError(
                f"alignment_heads is {p.alignment_heads}, but the decoder has {stack.num_layers} "
                f"layers of {stack.num_atten_heads} heads, which count from 0."
            )
        if p.decode.num_hyps > 1:
            raise ParamsError("decode.num_hyps must be 1, since a recording gets one transcript.")
        self.CreateChild("network", p.network)
        self._seconds = p.network.encoder.seconds
        longest = min(p.segmenter.longest_piece, float(self._seconds))
        segmenter = p.segmenter.Copy().Set(sample_rate=features.RATE, longest_piece=longest)
        self.CreateChild("segmenter", segmenter)
        self.search = p.decode.Instantiate()

    @property
    def tokens(self) -> WhisperTokenizer:
        self.RequireFiles()
        tokenizer: WhisperTokenizer = self.input_generator.tokenizer
        return tokenizer

    @property
    def language_code(self) -> str | None:
        """The code of `language`, or None if the language is to be detected."""
        language = self.params.language
        return self.tokens.LanguageCode(language) if language else None

    def _Transcriber(self, theta: NestedMap) -> Transcriber:
        return Transcriber(self.network, theta.network, self.tokens)

    def CheckData(self, generator: BaseInputGenerator) -> None:
        if not isinstance(generator, WhisperInput):
            return
        generator.Catalogue(generator.params)  # Without data, say so before asking for the model.
        if generator.params.sample_rate != features.RATE:
            raise ParamsError(f"input.sample_rate must be {features.RATE}, as Whisper hears that.")
        _ = self.language_code
        if generator.params.split == TRAIN and self.params.train.max_steps:
            generator.CheckFits(self._seconds, self._Transcriber(self.theta).max_tokens - 1)
        self.CreateDecoderMetrics()  # A missing library would otherwise show only after training.

    # Tuning.

    def FixShapes(self, input_batch: NestedMap) -> NestedMap:
        padded: NestedMap = self.input_generator.PadToBucket(input_batch)
        return padded

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """Encodes `samples`, `[batch, time]` from -1 to 1 and filled up with zeros."""
        return NestedMap(encoded=self._Transcriber(theta).Encode(input_batch.samples))

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, Mapping[str, tf.Tensor]]:
        transcriber, encoded = self._Transcriber(theta), predictions.encoded
        if (language := self._FixedLanguage()) == DETECT:
            probs, _ = transcriber.Listen(transcriber.PackSource(tf.stop_gradient(encoded)))
            languages = tf.argmax(probs, 1, tf.int32)
        else:
            languages = tf.fill(tf.shape(input_batch.lengths), language)
        text, lengths = input_batch.labels[:, : transcriber.max_tokens], input_batch.label_lengths
        ids = tf.concat([transcriber.Prompts(languages), text], 1)
        decoder, weights = self.network.decoder, theta.network.decoder
        outputs = decoder.FProp(weights, ids, encoded)[:, transcriber.prompt_length - 1 :]

        positions, ends = tf.range(tf.shape(outputs)[1]), lengths[:, None]
        labels = tf.where(positions < ends, tf.pad(text, [[0, 0], [0, 1]]), self.tokens.eos_id)
        # A row that is too long, as a held-out or an augmented one may be, has no loss.
        fits = input_batch.lengths <= tf.cast((self._seconds + 0.1) * features.RATE, tf.int32)
        if "is_example" in input_batch:
            fits &= input_batch.is_example
        counts = (positions <= ends) & (ends < transcriber.max_tokens) & fits[:, None]
        xent = decoder.softmax.FProp(weights.softmax, outputs, tf.cast(counts, tf.float32), labels)
        per_example = {"loss": tf.reduce_sum(xent.per_example_xent, 1)}
        return {"loss": (xent.avg_xent, xent.total_weight)}, per_example

    # Transcribing.

    def _FixedLanguage(self) -> int:
        """Returns the index of the language among the tokenizer's, or DETECT."""
        codes = list(self.tokens.languages)
        code = self.language_code or (codes[0] if len(codes) == 1 else None)
        return codes.index(code) if code else DETECT

    def _Hear(
        self, transcriber: Transcriber, samples: tf.Tensor, lengths: tf.Tensor, languages: tf.Tensor
    ) -> tuple[NestedMap, NestedMap]:
        """The windows of a batch, each with its language, and what the decoder attends to.

        `languages` has each row's prevailing one, or DETECT. Unless the task has a fixed language,
        a window that `is_sure` of its own keeps that.

        The layers need a row. So if there is no speech, there is one empty window of row 0.
        """
        heard = windows.Cut(self.segmenter, samples, lengths, self._seconds * features.RATE)
        filler = [0, tf.maximum(1 - tf.size(heard.rows), 0)]
        heard = heard.Transform(lambda x: tf.pad(x, [filler] + [[0, 0]] * (x.shape.rank - 1)))
        source = transcriber.PackSource(transcriber.Encode(heard.samples))
        probs, heard.no_speech_probs = transcriber.Listen(source)
        # Each window votes on the prevailing language by its length. One that may be dropped as
        # noise counts only where there is no other.
        heard.sizes = heard.ends - heard.starts
        may_be_noise = heard.no_speech_probs > self.params.no_speech_threshold
        shares = tf.where(may_be_noise, 1e-6, 1.0)
        votes = probs * (shares * tf.cast(heard.sizes, tf.float32))[:, None]
        votes = tf.math.unsorted_segment_sum(votes, heard.rows, tf.size(lengths))
        chosen = tf.where(tf.equal(languages, DETECT), tf.argmax(votes, 1, tf.int32), languages)
        has_enough = ~may_be_noise & (heard.sizes >= _SURE_SECONDS * features.RATE)
        is_confident = tf.reduce_max(probs, 1) >= _SURE_PROBABILITY
        heard.is_sure = has_enough & is_confident & (self._FixedLanguage() == DETECT)
        own = tf.argmax(probs, 1, tf.int32)
        heard.languages = tf.where(heard.is_sure, own, tf.gather(chosen, heard.rows))
        return heard, source

    def _TranscribeWindows(
        self,
        theta: NestedMap,
        samples: tf.Tensor,
        lengths: tf.Tensor,
        languages: tf.Tensor | None = None,
        aligns: bool = False,
    ) -> NestedMap:
        """For each window with text, in order: its place, its language and what the search gives.

        If it `aligns`, there is the `alignment` too.
        """
        if languages is None:
            languages = tf.fill(tf.shape(lengths), self._FixedLanguage())
        pending = {"samples": samples, "lengths": lengths, "languages": languages}
        pending |= {"rows": tf.range(tf.size(lengths)), "starts": tf.zeros_like(lengths)}
        found = dict.fromkeys(["rows", "starts", "ends", "languages", "lengths"], _Empty(tf.int32))
        found |= {"log_probs": _Empty(tf.float32), "ended": _Empty(tf.bool)}
        found |= {"is_sure": _Empty(tf.bool)}
        found |= {"ids": _Empty(tf.int32, rank=2)}
        found |= {"alignment": _Empty(tf.float32, rank=3)} if aligns else {}

        def Next(pending: Tensors, found: Tensors) -> tuple[Tensors, Tensors]:
            halves, new = self._TranscribeOnce(theta, NestedMap(pending), aligns)
            return dict(halves), {name: _Concat(old, new[name]) for name, old in found.items()}

        state = tf.nest.map_structure(tf.convert_to_tensor, (pending, found))
        shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), state)
        _, found = tf.while_loop(
            lambda pending, _: tf.size(pending["rows"]) > 0, Next, state, shapes
        )
        order = tf.argsort(found["rows"] * tf.shape(samples)[1] + found["starts"])
        return NestedMap(found).Transform(lambda x: tf.gather(x, order))

    def _TranscribeOnce(
        self, theta: NestedMap, parts: NestedMap, aligns: bool
    ) -> tuple[NestedMap, NestedMap]:
        """Transcribes `parts` of recordings, which lie at their `rows` and `starts`.

        Returns:
            As such parts, the halves of the windows whose text stops before their speech does.
            Then the other windows that have text.
        """
        p, transcriber = self.params, self._Transcriber(theta)
        heard, source = self._Hear(transcriber, parts.samples, parts.lengths, parts.languages)
        prompts = transcriber.Prompts(heard.languages)
        found = transcriber.Search(self.search, prompts, source, heard.sizes)
        heads = p.alignment_heads or _LaterHeads(p.network.decoder.stack)
        alignment = transcriber.Alignment(prompts, found, source, heard.sizes, heads)
        if aligns:
            found.alignment = alignment
        is_doubtful = found.log_probs < _DOUBTFUL_LOG_PROB * tf.cast(found.lengths + 1, tf.float32)
        is_noise = is_doubtful & (heard.no_speech_probs > p.no_speech_threshold)
        has_text = (heard.sizes > 0) & (found.lengths > 0) & ~is_noise
        unread = heard.sound_ends - heard.starts - _LastSampleRead(alignment, found.lengths)
        is_cut_short = ~found.ended | (unread > _MAX_UNREAD_SECONDS * features.RATE)
        is_redone = has_text & is_cut_short & (heard.sizes > windows.LONG_SECONDS * features.RATE)

        found.rows, found.languages = tf.gather(parts.rows, heard.rows), heard.languages
        found.starts = tf.gather(parts.starts, heard.rows) + heard.starts
        found.ends, found.is_sure = found.starts + heard.sizes, heard.is_sure
        halves = windows.Halve(heard.samples, heard.sizes, is_redone)
        halves.starts += tf.gather(found.starts, halves.rows)
        halves.languages = tf.gather(found.languages, halves.rows)
        halves.rows = tf.gather(found.rows, halves.rows)
        return halves, found.Transform(lambda x: tf.boolean_mask(x, has_text & ~is_redone))

    def Transcribe(self, theta: NestedMap, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """Transcribes `[batch, time]` samples at 16 kHz, of `[batch]` lengths, window by window.

        Returns:
            As `[batch]`: each recording's `text`, main `language` and `log_prob`, and whether the
            text was `truncated` at a limit. As `[batch, pieces]`, for each window: `piece_texts`,
            `piece_languages`, and the seconds of `piece_starts` and `piece_ends`, of which
            `num_pieces` are not padding.
        """
        found = self._TranscribeWindows(theta, samples, lengths)

        def ByRow(values: tf.Tensor) -> tf.RaggedTensor:
            return tf.RaggedTensor.from_value_rowids(
                values, found.rows, tf.size(lengths), validate=False
            )

        texts = ByRow(tf.strings.strip(self.tokens.IdsToStrings(found.ids, found.lengths)))
        codes = list(self.tokens.languages)
        starts, ends = (tf.cast(x, tf.float32) / features.RATE for x in (found.starts, found.ends))
        spoken = tf.one_hot(found.languages, len(codes)) * (ends - starts)[:, None]
        main = tf.argmax(tf.math.unsorted_segment_sum(spoken, found.rows, tf.size(lengths)), 1)
        return NestedMap(
            text=tf.strings.reduce_join(texts, 1, separator=" "),
            language=tf.where(texts.row_lengths() > 0, tf.gather(codes, main), ""),
            log_prob=tf.reduce_sum(ByRow(found.log_probs), 1),
            truncated=tf.reduce_any(ByRow(~found.ended), 1),
            num_pieces=texts.row_lengths(),
            piece_texts=texts.to_tensor(),
            piece_languages=ByRow(tf.gather(codes, found.languages)).to_tensor(),
            piece_starts=ByRow(starts).to_tensor(),
            piece_ends=ByRow(ends).to_tensor(),
        )

    # Scoring.

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        found = self.Transcribe(theta, input_batch.samples, input_batch.lengths)
        wholes = {key: found[key] for key in ("text", "language", "log_prob", "truncated")}
        return NestedMap(wholes, name=input_batch.sample_ids, truth=input_batch.transcripts)

    def MainMetric(self) -> tuple[str, str]:
        return "decoder", "wer"

    def DecodingWork(self) -> float:
        return 0.6  # The encoder, which runs once, is most of it.

    def CreateDecoderMetrics(self) -> dict[str, BaseMetric]:
        plain = WerMetric().WithTheOtherFigures()
        normalized = {f"normalized_{name}": plain[name] for name in ("wer", "cer")}
        # The reports of the later metric take the place of those of the earlier.
        return normalized | WerMetric().WithTheOtherFigures()

    def PostProcessDecodeOut(
        self, decode_out: NestedMap, metrics: Mapping[str, Any]
    ) -> list[tuple[Any, Any]]:
        predictions = []
        for row, log_prob in enumerate(decode_out.log_prob):
            fields = {key: decode_out[key][row].decode() for key in ("text", "truth", "language")}
            fields["text"] = transcripts.Normalize(fields["text"])
            name, pair = decode_out.name[row].decode(), (fields["truth"], fields["text"])
            metrics["wer"].Update(name, *pair)
            metrics["normalized_wer"].Update(name, *map(transcripts.WithoutCaseOrPunctuation, pair))
            fields["log_prob"] = log_prob
            if decode_out.truncated[row]:
                fields["truncated"] = True
            predictions.append((name, fields))
        return predictions

    # Serving.

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        _ = self.tokens, self.language_code  # Either may be refused, which needs no tracing.
        example = functools.partial(ExampleSamples, features.RATE)
        feeds = {**SAMPLES, "languages": tf.TensorSpec([None], tf.int32)}
        return {
            "samples": ServingFunction(self.TranscribeSamples, SAMPLES, example),
            "aligned": ServingFunction(self._AlignedTokens, feeds, exported=False),
            **Stepwise(self._Prefill, self._Step, SAMPLES, example),
        }

    def ServingMetadata(self) -> dict[str, Any]:
        return {
            "sample_rate": features.RATE,
            "window_seconds": self._seconds,
            "max_tokens": self._Transcriber(self.theta).max_tokens,
            "languages": list(self.tokens.languages),
            "no_speech_threshold": self.params.no_speech_threshold,
            **self.tokens.Metadata(),
        }

    def CreatePredictHandler(self) -> handler.TimedTranscripts:
        p, segmenter = self.params, self.segmenter.params
        # At worst, there is a window for each pause and a word.
        seconds = WindowsThatFit(p.network) * (segmenter.longest_pause + 0.5)
        sizes = RecordingsPerBatch(p.network), max(seconds, 2 * segmenter.longest_piece)
        return handler.TimedTranscripts(self.tokens, self._FixedLanguage(), *sizes)

    def TranscribeSamples(self, samples: tf.Tensor, lengths: tf.Tensor) -> Tensors:
        """`Transcribe` with the task's own weights."""
        return dict(self.Transcribe(self.theta, samples, lengths))

    def _AlignedTokens(
        self, samples: tf.Tensor, lengths: tf.Tensor, languages: tf.Tensor
    ) -> Tensors:
        """Each window's tokens and their `alignment`, of which `predict` makes timed text."""
        return dict(self._TranscribeWindows(self.theta, samples, lengths, languages, aligns=True))

    def _Prefill(self, samples: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
        """For each window, the first token's logits, and a state with its place and language."""
        transcriber = self._Transcriber(self.theta)
        languages = tf.fill(tf.shape(lengths), self._FixedLanguage())
        heard, source = self._Hear(transcriber, samples, lengths, languages)
        logits, cache = transcriber.Prefill(transcriber.Prompts(heard.languages), source)
        positions = tf.fill(tf.shape(heard.rows), transcriber.prompt_length)
        about = {name: heard[name] for name in _ABOUT_A_WINDOW}
        return logits, NestedMap(about, source=source, cache=cache, positions=positions)

    def _Step(self, ids: tf.Tensor, state: NestedMap) -> tuple[tf.Tensor, NestedMap]:
        transcriber = self._Transcriber(self.theta)
        logits, cache = transcriber.Step(ids, state.source, state.cache, state.positions)
        return logits, NestedMap(state, cache=cache, positions=state.positions + 1)

    def HuggingFaceFiles(self) -> Mapping[str, bytes]:
        return settings.Files(self.params, self.tokens, self.language_code)

    def HuggingFaceFields(self) -> Mapping[str, Any]:
        # Older configs hold generation settings too, which tuning may have changed.
        stale = dict.fromkeys(["forced_decoder_ids", "suppress_tokens", "begin_suppress_tokens"])
        return {**stale, "max_source_positions": self._seconds * features.POSITIONS_PER_SECOND}

    def HuggingFaceModel(self) -> pretrained.ModelToExport:
        model = super().HuggingFaceModel()
        if settings.PublishedSeconds(self.params) == self._seconds:
            return model
        reason = f"the run's window of {self._seconds} s is shorter than the published model's"
        return dataclasses.replace(model, why_no_adapter=reason)


def _Empty(dtype: tf.DType, rank: int = 1) -> tf.Tensor:
    return tf.zeros([0] * rank, dtype)


def _Concat(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The rows of both. Along the other axes, the smaller is filled up with zeros."""
    shape, padded = tf.maximum(tf.shape(first), tf.shape(second)), []
    for x in (first, second):
        spare = [[0, shape[axis] - tf.shape(x)[axis]] for axis in range(1, first.shape.rank)]
        padded.append(tf.pad(x, [[0, 0], *spare]) if spare else x)
    return tf.concat(padded, 0)


def _LastSampleRead(alignment: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns, for each window, the latest sample that any of its tokens attends to most.

    The last token does not count, since a full stop may attend to anything after its sentence.
    """
    positions = tf.argmax(alignment, 2, tf.int32)
    positions *= tf.sequence_mask(tf.maximum(lengths - 1, 1), tf.shape(positions)[1], tf.int32)
    return tf.reduce_max(positions, 1) * (features.RATE // features.POSITIONS_PER_SECOND)


def _LaterHeads(stack: Any) -> list[tuple[int, int]]:
    """All the heads of the later half of a stack's layers."""
    layers = range(stack.num_layers // 2, stack.num_layers)
    return [(layer, head) for layer in layers for head in range(stack.num_atten_heads)]
