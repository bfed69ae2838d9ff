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
from lingo.core.model.task import BaseTask, Subgraphs
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.core.serving.predict_handler import PredictHandler
from lingo.errors import DataError
from lingo.tasks.asr import audio, inference, transcripts
from lingo.tasks.asr.decoder import BaseDecoder, CtcDecoder, Speller
from lingo.tasks.asr.encoder import BaseEncoder, ConformerEncoder
from lingo.tasks.asr.frontend import MelAsrFrontend
from lingo.tasks.asr.input_generator import FactsOf, SpeechInput
from lingo.tasks.asr.metrics import WerMetric

__all__ = ["AsrModel"]


class AsrModel(BaseTask):
    """A front end, SpecAugment, an encoder and a decoder, on a `SpeechInput`.

    The loss is the decoder's, for each token.
    """

    class Params(BaseTask.Params):
        frontend: MelAsrFrontend.Params = MelAsrFrontend.Params()
        """Makes the spectrogram."""
        augmenter: BaseLayer.Params | None = SpectrumAugmenter.Params()
        """Changes it in training."""
        encoder: BaseEncoder.Params = ConformerEncoder.Params()
        """Encodes it."""
        decoder: BaseDecoder.Params = CtcDecoder.Params()
        """Gives the loss and the transcripts."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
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
        samples = input_batch.samples * audio.FULL_SCALE
        paddings = 1 - tf.sequence_mask(input_batch.lengths, tf.shape(samples)[1], samples.dtype)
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
        """The decoder's `ids`, `lengths` and `log_probs` for a batch of audio, and the `text`."""
        # With a frame of padding after it, the longest row ends as it would in any other batch,
        # and the layers have a frame even if every row is shorter than a window.
        spare = max(self.frontend.window_frame_size, self.frontend.window_frame_step)
        batch = NestedMap(samples=tf.pad(samples, [[0, 0], [0, spare]]), lengths=lengths)
        found: NestedMap = self.decoder.Decode(theta.decoder, self.ComputePredictions(theta, batch))
        found.text = self.speech.tokenizer.IdsToStrings(found.ids, found.lengths)
        return found

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        found = self.Transcribe(theta, input_batch.samples, input_batch.lengths)
        return NestedMap(found, names=input_batch.sample_ids, truths=input_batch.transcripts)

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
            predictions.append((name, {"text": text, "truth": truth, "log_prob": log_prob}))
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
        return inference.AudioHandler(self.speech.params.sample_rate, self.speech.max_seconds)
