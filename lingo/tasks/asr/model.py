"""The task of speech recognition."""

from __future__ import annotations

from collections.abc import Mapping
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
from lingo.core.model.task import BaseTask, Subgraphs
from lingo.core.params import Count, ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.asr import audio, inference, transcripts
from lingo.tasks.asr.decoder import BaseDecoder, CtcDecoder, Speller
from lingo.tasks.asr.encoder import BaseEncoder, ConformerEncoder
from lingo.tasks.asr.frontend import MelAsrFrontend
from lingo.tasks.asr.input_generator import FactsOf, SpeechInput
from lingo.tasks.asr.metrics import WerMetric
from lingo.tasks.asr.segmenter import SpeechSegmenter

__all__ = ["AsrModel"]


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

        _IN_OLDER_RUNS = {"segmenter": None, "lowest_rate": 0, "piece_separator": " "}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.segmenter:
            rate = round(p.frontend.sample_rate)
            self.CreateChild("segmenter", p.segmenter.Copy().Set(sample_rate=rate))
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

    def CheckData(self, generator: BaseInputGenerator) -> None:
        if not isinstance(generator, SpeechInput):
            return
        generator.Catalogue(
            generator.params
        )  # Without data, say so before asking for a vocabulary.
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

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """Encodes `samples`, `[batch, time]` from -1 to 1, of `[batch]` `lengths`."""
        tokens = input_batch.get("label_lengths", tf.zeros_like(input_batch.lengths))
        return self._Encode(theta, *self._Trim(theta, input_batch, tokens))

    def _Trim(
        self, theta: NestedMap, batch: NestedMap, tokens: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The `samples` and `lengths` of the speech, with room for so many tokens in each row."""
        if not self.params.segmenter:
            return batch.samples, batch.lengths
        p, step = self.frontend.params, self.frontend.window_frame_step
        frames = tf.math.ceil(self.decoder.frames_per_token * tf.cast(tokens, tf.float32))
        steps = tf.cast(frames, tf.int32) * self.encoder.stride * p.frame_stride
        enough = (steps + p.stack_right_context) * step + self.frontend.window_frame_size
        # `CheckData` has made sure that the whole recording is long enough.
        min_lengths = tf.minimum(enough, batch.lengths)
        trimmed: tuple[tf.Tensor, tf.Tensor] = self.segmenter.FProp(
            theta.segmenter, batch.samples, batch.lengths, min_lengths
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
        losses, tokens = self.decoder.FProp(theta.decoder, predictions, *labels)
        count = tf.cast(tf.reduce_sum(tokens), losses.dtype)
        loss = tf.math.divide_no_nan(tf.reduce_sum(losses), count)
        return {"loss": (loss, count)}, {"loss": losses}

    def Transcribe(self, theta: NestedMap, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """Transcribes a batch of recordings, piece by piece.

        Returns:
            As `[batch]`: each one's `text` and `log_probs`, whether the text was `truncated` at
            the decoder's limit, and whether a piece `is_too_long` for the network. As
            `[batch, pieces]`: `piece_texts`, and the seconds of `piece_starts` and `piece_ends`,
            of which `num_pieces` are not padding.
        """
        pieces = self._Cut(samples, lengths)
        found = self._DecodePieces(theta, pieces)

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
            is_too_long=tf.reduce_any(ByRow(pieces.is_too_long), 1),
            num_pieces=texts.row_lengths(),
            piece_texts=texts.to_tensor(),
            piece_starts=ByRow(pieces.starts).to_tensor(),
            piece_ends=ByRow(pieces.ends).to_tensor(),
        )

    def _Cut(self, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """As `SpeechSegmenter.Cut`. Without a segmenter, each recording is one piece."""
        if self.params.segmenter:
            pieces: NestedMap = self.segmenter.Cut(samples, lengths)
            return pieces
        seconds = tf.cast(lengths, tf.float32) / self.frontend.params.sample_rate
        return NestedMap(
            samples=samples,
            lengths=lengths,
            rows=tf.range(tf.size(lengths)),
            starts=tf.zeros_like(seconds),
            ends=seconds,
            is_too_long=tf.zeros_like(seconds, tf.bool),
        )

    def _DecodePieces(self, theta: NestedMap, pieces: NestedMap) -> NestedMap:
        """Each piece's `text` and `log_probs`, and whether it is `truncated`."""
        # A batch of silence has no pieces, and the layers need a row. So an empty one is added.
        count = tf.size(pieces.lengths)
        filler = [0, tf.maximum(1 - count, 0)]
        batch = NestedMap(
            samples=tf.pad(pieces.samples, [filler, [0, 0]]),
            lengths=tf.pad(pieces.lengths, [filler]),
        )
        samples, lengths = self._Trim(theta, batch, tf.zeros_like(batch.lengths))
        # With a frame of padding after it, the longest row ends as it would in any other batch,
        # and the layers have a frame even if every row is shorter than a window.
        spare = max(self.frontend.window_frame_size, self.frontend.window_frame_step)
        encoded = self._Encode(theta, tf.pad(samples, [[0, 0], [0, spare]]), lengths)
        found = self.decoder.Decode(theta.decoder, encoded)
        return NestedMap(
            text=self.speech.tokenizer.IdsToStrings(found.ids, found.lengths)[:count],
            log_probs=found.log_probs[:count],
            truncated=found.get("truncated", tf.zeros_like(lengths, tf.bool))[:count],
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

    def Inference(self) -> Subgraphs:
        return inference.Subgraphs(self)

    def InferenceExample(self, subgraph: str, size: int) -> Mapping[str, Any]:
        return inference.Example(self.speech.params.sample_rate, subgraph, size)

    def CreatePredictHandler(self) -> PredictHandler:
        p, rate = self.params, self.speech.params.sample_rate
        # Without a segmenter, the network is given whole what the handler cuts.
        seconds = inference.BATCH_SECONDS if p.segmenter else self.speech.max_seconds
        return inference.AudioHandler(rate, seconds, p.lowest_rate, p.piece_separator)
