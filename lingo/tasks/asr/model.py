"""The task of speech recognition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.data.catalogue import Example
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.layers.spectrum_augmenter import SpectrumAugmenter
from lingo.core.model import named_axes
from lingo.core.model.metrics import BaseMetric, Metrics
from lingo.core.model.named_axes import NamedAxis
from lingo.core.model.predict_handler import PredictHandler
from lingo.core.model.serving_functions import ServingFunction, Stepwise, Tensors, TracedOnce
from lingo.core.model.task import BaseTask
from lingo.core.params import Count, ParamsError, Probability
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.asr import audio, handler, transcripts, vocabulary
from lingo.tasks.asr.decoder import BaseDecoder, CtcDecoder, Speller
from lingo.tasks.asr.encoder import BaseEncoder, ConformerEncoder
from lingo.tasks.asr.frontend import MelAsrFrontend
from lingo.tasks.asr.input_generator import FactsOf, SpeechInput
from lingo.tasks.asr.metrics import WerMetric
from lingo.tasks.asr.segmenter import SpeechSegmenter

__all__ = ["AsrModel"]

_ABOUT_A_PIECE = ("rows", "starts", "ends")
_SEGMENTER_FIGURES = (
    "lowest_hertz",
    "quietest_level",
    "fixed_level",
    "speech_range",
    "longest_pause",
    "longest_piece",
)
_FRONTEND_FIGURES = (
    *("frame_size_ms", "frame_step_ms", "num_bins", "lower_edge_hertz", "upper_edge_hertz"),
    *("per_bin_mean", "per_bin_stddev"),
)


class AsrModel(BaseTask):
    """A segmenter, a front end, SpecAugment, an encoder and a decoder, on a `SpeechInput`.

    The loss is the decoder's, for each token.
    """

    class Params(BaseTask.Params):
        segmenter: SpeechSegmenter.Params | None = SpeechSegmenter.Params()
        """Trims silence, evens out the level, and cuts long recordings at pauses."""
        frontend: MelAsrFrontend.Params = MelAsrFrontend.Params()
        """Makes the spectrogram."""
        augmenter: BaseLayer.Params | None = SpectrumAugmenter.Params()
        """Changes it in training."""
        encoder: BaseEncoder.Params = ConformerEncoder.Params()
        """Encodes it."""
        decoder: BaseDecoder.Params = CtcDecoder.Params()
        """Gives the loss and the transcripts."""
        lowest_rate: Count = 0
        """`predict` refuses a recording at fewer hertz, which lacks what the network listens to."""
        piece_separator: str = " "
        """Joins the texts of a recording's pieces."""
        known_words: list[str] = []
        """If there are any, every other word is written as `<unk>`."""
        least_probability: Probability = 0.0
        """A piece whose text is less likely than this, for each word, is written as `<unk>`."""

        _IN_OLDER_RUNS = {
            "segmenter": None,
            "lowest_rate": 0,
            "piece_separator": " ",
            "known_words": [],
            "least_probability": 0.0,
        }

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.segmenter:
            self.CreateChild("segmenter", p.segmenter.Copy().Set(sample_rate=self._rate))
        self.CreateChild("frontend", p.frontend)
        if p.augmenter:
            self.CreateChild("augmenter", p.augmenter)
        self.CreateChild("encoder", p.encoder.Copy().Set(input_dim=self.frontend.output_dim))
        self.CreateChild("decoder", p.decoder.Copy().Set(input_dim=p.encoder.model_dim))

    @property
    def speech(self) -> SpeechInput:
        """The input, which has the tokenizer and the rate."""
        if not isinstance(generator := self.input_generator, SpeechInput):
            raise ParamsError(f"{self.path} needs a SpeechInput, not a {type(generator).__name__}.")
        return generator

    @property
    def _rate(self) -> int:
        return round(self.params.frontend.sample_rate)

    def CheckData(self, generator: BaseInputGenerator) -> None:
        if not isinstance(generator, SpeechInput):
            return
        # Without data, say so before asking for a vocabulary.
        generator.Catalogue(generator.params)
        tokenizer, rate = generator.tokenizer, generator.params.sample_rate
        agreed = {"frontend.sample_rate": rate, "decoder.vocab_size": tokenizer.vocab_size}
        if isinstance(self.decoder, Speller):
            agreed |= {"decoder.sos_id": tokenizer.sos_id, "decoder.eos_id": tokenizer.eos_id}
        for key, value in agreed.items():
            if self.params.Get(key) != value:
                raise ParamsError(
                    f"task.{key} is {self.params.Get(key)}, but the input's is {value}."
                )

        def CheckLength(utterance: Example) -> None:
            samples, labels = FactsOf(utterance).SamplesAt(rate), tokenizer.Encode(utterance.label)
            frames = self.encoder.CountFrames(self.frontend.CountFrames(samples))
            if frames < (needed := self.decoder.FramesNeeded(labels)):
                raise DataError(
                    f"{utterance.path}: it is too short for its transcript: {samples / rate:.2f} s "
                    f"give {frames:,} frames, and its {len(labels):,} tokens need {needed:,}."
                )

        generator.CheckAll(CheckLength)
        self.CreateDecoderMetrics()  # A missing library would otherwise show only after training.

    def FixShapes(self, input_batch: NestedMap) -> NestedMap:
        return self.speech.PadToBucket(input_batch)

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """Encodes `samples`, `[batch, time]` from -1 to 1, of `[batch]` `lengths`."""
        samples, lengths = input_batch.samples, input_batch.lengths
        if "labels" not in input_batch:
            return self._Encode(theta, *self._Trim(theta, samples, lengths))
        # Trimming or joining utterances may leave too few frames for the labels. The padding is
        # for the worst labels of this shape, so that it does not depend on their values.
        labels = input_batch.labels
        enough = self._SamplesNeeded(labels, input_batch.label_lengths)
        if "is_example" in input_batch:  # Filler rows get no frames, which batch norm would count.
            enough = tf.where(input_batch.is_example, enough, 0)
        most = self._SamplesNeeded(
            tf.zeros([1, tf.shape(labels)[1]], tf.int32), tf.shape(labels)[1:]
        )
        samples = tf.pad(samples, [[0, 0], [0, tf.maximum(most[0] - tf.shape(samples)[1], 0)]])
        return self._Encode(theta, *self._Trim(theta, samples, lengths, enough))

    def _SamplesNeeded(self, labels: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """`[batch]`: the fewest from which each row's labels can be learnt."""
        p, frames = self.frontend.params, self.decoder.FramesNeededByBatch(labels, lengths)
        steps = (frames - 1) * self.encoder.stride * p.frame_stride + p.stack_right_context
        return steps * self.frontend.window_frame_step + self.frontend.window_frame_size

    def _Trim(
        self,
        theta: NestedMap,
        samples: tf.Tensor,
        lengths: tf.Tensor,
        min_lengths: tf.Tensor | int = 0,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """As `SpeechSegmenter.FProp`. Without a segmenter, each recording stays whole."""
        if not self.params.segmenter:
            return samples, tf.maximum(lengths, min_lengths)
        trimmed: tuple[tf.Tensor, tf.Tensor] = self.segmenter.FProp(
            theta.segmenter, samples, lengths, min_lengths
        )
        return trimmed

    def _Encode(self, theta: NestedMap, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        samples *= audio.FULL_SCALE
        paddings = 1 - tf.sequence_mask(lengths, tf.shape(samples)[1], samples.dtype)
        frames = self.frontend.FProp(
            theta.frontend, NestedMap(src_inputs=samples, paddings=paddings)
        )
        x, paddings = frames.src_inputs, frames.paddings
        if self.params.augmenter:
            x, paddings = self.augmenter.FProp(theta.augmenter, x, paddings)
        encoded: NestedMap = self.encoder.FProp(theta.encoder, x, paddings)
        return encoded

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, Mapping[str, tf.Tensor]]:
        labels = input_batch.labels, input_batch.label_lengths
        losses, tokens = self._RowLosses(theta, predictions, *labels)
        if "is_example" in input_batch:
            losses = tf.where(input_batch.is_example, losses, 0)
            tokens = tf.where(input_batch.is_example, tokens, 0)
        count = tf.cast(tf.reduce_sum(tokens), losses.dtype)
        loss = tf.math.divide_no_nan(tf.reduce_sum(losses), count)
        return {"loss": (loss, count)}, {"loss": losses}

    def _RowLosses(
        self, theta: NestedMap, encoded: NestedMap, labels: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each row's loss and its number of tokens."""
        losses, tokens = self.decoder.FProp(theta.decoder, encoded, labels, lengths)
        return losses, tokens

    def Transcribe(self, theta: NestedMap, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """Transcribes a batch of recordings, piece by piece.

        Returns:
            As `[batch]`: each one's `text` and `log_probs`, and whether the text was `truncated`
            at the decoder's limit. As `[batch, pieces]`: `piece_texts`, and the seconds of
            `piece_starts` and `piece_ends`, of which `num_pieces` are not padding.
        """
        pieces = self._Cut(samples, lengths)
        found = self._DecodePieces(theta, pieces)
        starts, ends = (tf.cast(pieces[key], tf.float32) / self._rate for key in ("starts", "ends"))

        def ByRow(values: tf.Tensor) -> tf.RaggedTensor:
            return tf.RaggedTensor.from_value_rowids(
                values, pieces.rows, tf.size(lengths), validate=False
            )

        texts = ByRow(found.text)
        spoken = tf.ragged.boolean_mask(texts, ByRow(tf.not_equal(found.text, "")))
        return NestedMap(
            text=tf.strings.reduce_join(spoken, 1, separator=self.params.piece_separator),
            log_probs=tf.reduce_sum(ByRow(found.log_probs), 1),
            truncated=tf.reduce_any(ByRow(found.truncated), 1),
            num_pieces=texts.row_lengths(),
            piece_texts=texts.to_tensor(),
            piece_starts=ByRow(starts).to_tensor(),
            piece_ends=ByRow(ends).to_tensor(),
        )

    def _Cut(self, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """As `SpeechSegmenter.Cut`. Without a segmenter, each recording is one piece."""
        if self.params.segmenter:
            pieces: NestedMap = self.segmenter.Cut(samples, lengths)
            return pieces
        return NestedMap(
            samples=samples,
            lengths=lengths,
            rows=tf.range(tf.size(lengths)),
            starts=tf.zeros_like(lengths),
            ends=lengths,
        )

    def _EncodePieces(self, theta: NestedMap, pieces: NestedMap) -> NestedMap:
        """The encoder's output. If there are no pieces it has an empty row, which layers need."""
        filler = [0, tf.maximum(1 - tf.size(pieces.lengths), 0)]
        samples, lengths = self._Trim(
            theta, tf.pad(pieces.samples, [filler, [0, 0]]), tf.pad(pieces.lengths, [filler])
        )
        # With a frame of padding after it, the longest row ends as it would in any other batch,
        # and the layers have a frame even if every row is shorter than a window.
        spare = max(self.frontend.window_frame_size, self.frontend.window_frame_step)
        return self._Encode(theta, tf.pad(samples, [[0, 0], [0, spare]]), lengths)

    def _DecodePieces(self, theta: NestedMap, pieces: NestedMap) -> NestedMap:
        """Each piece's `text` and `log_probs`, and whether it is `truncated`."""
        p, encoded = self.params, self._EncodePieces(theta, pieces)
        found = self.decoder.Decode(theta.decoder, encoded)
        texts = self.speech.tokenizer.IdsToStrings(found.ids, found.lengths)
        texts = tf.strings.regex_replace(texts, vocabulary.REPLACEMENT, vocabulary.UNKNOWN)
        if p.known_words or p.least_probability:
            scores = self.decoder.LogConfidence(theta.decoder, encoded, found)
            texts = vocabulary.MarkUnrecognised(texts, scores, p.known_words, p.least_probability)
        count = tf.size(pieces.lengths)
        return NestedMap(
            text=texts[:count],
            log_probs=found.log_probs[:count],
            truncated=found.get("truncated", tf.zeros_like(found.lengths, tf.bool))[:count],
        )

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        found = self.Transcribe(theta, input_batch.samples, input_batch.lengths)
        wholes = {key: found[key] for key in ("text", "log_probs", "truncated")}
        return NestedMap(wholes, names=input_batch.sample_ids, truths=input_batch.transcripts)

    def MainMetric(self) -> tuple[str, str]:
        return "decoder", "wer"

    def CreateDecoderMetrics(self) -> dict[str, BaseMetric]:
        return WerMetric().WithTheOtherFigures()

    def PostProcessDecodeOut(
        self, decode_out: NestedMap, metrics: Mapping[str, Any]
    ) -> list[tuple[Any, Any]]:
        predictions = []
        for row, log_prob in enumerate(decode_out.log_probs):
            name, truth, text = (decode_out[k][row].decode() for k in ("names", "truths", "text"))
            text = transcripts.Normalize(text)
            metrics["wer"].Update(name, truth, text)
            fields = {"text": text, "truth": truth, "log_prob": log_prob}
            if decode_out.truncated[row]:
                fields["truncated"] = True
            predictions.append((name, fields))
        return predictions

    def NamedAxes(self) -> list[NamedAxis]:
        if not (tokens := self._TokenNames()):
            return []
        decoder: BaseDecoder = self.decoder
        return decoder.NamedAxes(named_axes.Padded(tokens, decoder.params.vocab_size))

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        example = functools.partial(handler.ExampleSamples, self._rate)
        functions = {
            "samples": ServingFunction(self._transcribe_samples, handler.SAMPLES, example),
            "default": ServingFunction(
                self.TranscribeWav,
                {"wav": tf.TensorSpec([], tf.string)},
                functools.partial(handler.ExampleWav, self._rate),
            ),
        }
        if isinstance(self.decoder, CtcDecoder):
            scores = ServingFunction(self.ScoreFrames, handler.SAMPLES, example, portable=True)
            functions["frames"] = scores
        if isinstance(self.decoder, Speller):
            functions |= Stepwise(self._Prefill, self._Step, handler.SAMPLES, example)
        return functions

    def ServingMetadata(self) -> dict[str, Any]:
        p, tokenizer = self.params, self.speech.tokenizer
        about: dict[str, Any] = {
            "sample_rate": self._rate,
            "lowest_rate": p.lowest_rate,
            "piece_separator": p.piece_separator,
            "known_words": p.known_words,
            "least_probability": p.least_probability,
            "frontend": {name: p.frontend.Get(name) for name in _FRONTEND_FIGURES},
            **tokenizer.Metadata(),
            **self.decoder.Metadata(),
        }
        tokens, unk_id = about["tokens"], tokenizer.unk_id
        tokens[unk_id] = tokens[unk_id].replace(vocabulary.REPLACEMENT, vocabulary.UNKNOWN)
        if p.segmenter:
            about["segmenter"] = {name: p.segmenter.Get(name) for name in _SEGMENTER_FIGURES}
        return about

    def CreatePredictHandler(self) -> PredictHandler:
        p = self.params
        # Without a segmenter, the network is given whole what the handler cuts.
        seconds = handler.BATCH_SECONDS if p.segmenter else self.speech.max_seconds
        is_older = not p.segmenter  # Runs of format 1 have none, and keep their resampling.
        return handler.AudioHandler(
            self._rate,
            seconds,
            p.lowest_rate,
            p.piece_separator,
            is_older,
            checks_speed=not is_older,
        )

    def TranscribeSamples(self, samples: tf.Tensor, lengths: tf.Tensor) -> Tensors:
        """`Transcribe`, with the names that the exports give its results."""
        fetches = dict(self.Transcribe(self.theta, samples, lengths))
        fetches["log_prob"] = fetches.pop("log_probs")
        return fetches

    @functools.cached_property
    def _transcribe_samples(self) -> Callable[..., Tensors]:
        return TracedOnce(self.TranscribeSamples, handler.SAMPLES)

    def TranscribeWav(self, wav: tf.Tensor) -> Tensors:
        """`TranscribeSamples` for the bytes of one file."""
        samples = handler.DecodeWav(wav, self._rate)
        fetches = self._transcribe_samples(samples=samples[None], lengths=tf.shape(samples))
        return {name: values[0] for name, values in fetches.items()}

    def ScoreFrames(self, samples: tf.Tensor, lengths: tf.Tensor) -> Tensors:
        """Returns each piece's CTC `log_probs` and `num_frames`, and its place in its recording."""
        theta, pieces = self.theta, self._Cut(samples, lengths)
        logits, frames = self.decoder.Logits(theta.decoder, self._EncodePieces(theta, pieces))
        count = tf.size(pieces.lengths)
        scores = {"log_probs": tf.nn.log_softmax(logits)[:count], "num_frames": frames[:count]}
        return scores | {name: pieces[name] for name in _ABOUT_A_PIECE}

    def _Prefill(self, samples: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
        """Returns the speller's first logits for each piece, and a state with the piece's place."""
        theta, pieces = self.theta, self._Cut(samples, lengths)
        logits, state = self.decoder.Prefill(theta.decoder, self._EncodePieces(theta, pieces))
        return logits, NestedMap(state, **{name: pieces[name] for name in _ABOUT_A_PIECE})

    def _Step(self, ids: tf.Tensor, state: NestedMap) -> tuple[tf.Tensor, NestedMap]:
        logits, new_state = self.decoder.Step(self.theta.decoder, ids, state)
        return logits, new_state
