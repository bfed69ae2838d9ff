"""What the registered recognisers have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.data.catalogue import Examples
from lingo.core.data.tokenizers import BaseTokenizer
from lingo.core.model import optimizer, schedule
from lingo.core.model.model_params import SingleTaskModelParams
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr import audio, augmentation, loudness, transcripts, vocabulary
from lingo.tasks.asr.batch_augmenter import JOINED_SECONDS
from lingo.tasks.asr.decoder import Speller
from lingo.tasks.asr.input_generator import FactsOf, ReadSamples, SpeechInput
from lingo.tasks.asr.model import AsrModel
from lingo.tasks.asr.segmenter import SpeechSegmenter

__all__ = ["Recognizer"]

_SAMPLED_UTTERANCES = 200
_SAMPLED_SECONDS = 30  # Of each.
_MEASURED_UTTERANCES = 1000
_SHORTEST_PAUSE = 0.25  # In seconds. Words have gaps within them that are nearly as long.
_MIN_STDDEV = 0.1  # A bin that is silent in training must not blow up on other audio.


class Recognizer(SingleTaskModelParams):
    """An `AsrModel` whose vocabulary, ranges and feature statistics come from the training set.

    A subclass implements `Train`, and adds its network to `Task`.
    """

    STEPS = 1000
    LEAST_PROBABILITY = 0.5
    """`task.least_probability`, if the vocabulary is closed."""
    TASK: type[AsrModel] = AsrModel

    def Train(self) -> SpeechInput.Params:
        raise NotImplementedError(f"{type(self).__name__} does not implement Train().")

    def Dev(self) -> SpeechInput.Params:
        return self.Train().Set(split="dev")

    def Test(self) -> SpeechInput.Params:
        return self.Train().Set(split="test")

    def Task(self) -> AsrModel.Params:
        p = self.TASK.Params(name="asr")
        p.frontend.Set(noise_scale=0.0, fft_overdrive=False)
        if p.segmenter:
            p.segmenter.lowest_hertz = 105.0
        p.train.Set(
            max_steps=self.STEPS,
            optimizer=optimizer.AdamW.Params(beta2=0.98, weight_decay=0.05),
            learning_rate=2e-3,
            clip_gradient_norm_to_value=5.0,
            lr_schedule=schedule.LinearRampupCosineSchedule.Params(
                warmup_init=0.05,
                warmup_steps=None,
                warmup_share=0.1,
                final_value=0.02,
            ),
        )
        return p

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        if not p.input.data_dir:
            return
        used = SpeechInput.ExamplesFor(p.input)
        yield from self._ProposeFromAudio(p, list(map(FactsOf, used)))
        between_utterances = [" "] if self._WritesSpaces(p) else []
        yield from used.ProposeVocabulary("input.tokenizer", p.input.tokenizer, between_utterances)
        tokenizer = p.input.tokenizer.Instantiate()
        yield "task.decoder.vocab_size", tokenizer.vocab_size
        if issubclass(p.task.decoder.cls, Speller):
            yield "task.decoder.sos_id", tokenizer.sos_id
            yield "task.decoder.eos_id", tokenizer.eos_id

        yield "task.frontend.sample_rate", float(p.input.sample_rate)
        if p.task.frontend.upper_edge_hertz > p.input.sample_rate / 2:
            # Above this, resamplers differ, and so would two copies of a recording.
            yield "task.frontend.upper_edge_hertz", 0.45 * p.input.sample_rate
        yield from _ProposeRanges(p, used)
        yield from self._ProposeWords(used, tokenizer)
        yield from self._ProposeNormalisation(p, used)

    def _WritesSpaces(self, p: Any) -> bool:
        """Whether the network needs the space even if no transcript has one."""
        return bool(p.input.joined_share)

    def _ProposeNormalisation(self, p: Any, utterances: Examples) -> Iterator[tuple[str, Any]]:
        if (features := SampleFeatures(p.task, utterances)).size:
            # Rounded, so that every machine records the same.
            mean, stddev = features.mean(0), np.maximum(features.std(0), _MIN_STDDEV)
            yield "task.frontend.per_bin_mean", mean.round(2).tolist()
            yield "task.frontend.per_bin_stddev", stddev.round(2).tolist()

    def _ProposeFromAudio(self, p: Any, facts: Sequence[audio.Facts]) -> Iterator[tuple[str, Any]]:
        """Lets a subclass propose further params from the training recordings."""
        return iter(())

    def _ProposeWords(
        self, utterances: Examples, tokenizer: BaseTokenizer
    ) -> Iterator[tuple[str, Any]]:
        """For a closed vocabulary, proposes the params that mark other speech as `<unk>`."""

        def AsWritten() -> Iterator[str]:
            return (tokenizer.Decode(tokenizer.Encode(x.label)) for x in utterances)

        if not vocabulary.IsClosed(AsWritten()):
            return
        yield "task.least_probability", self.LEAST_PROBABILITY
        words = sorted({word for text in AsWritten() for word in text.split()})
        if all(map(transcripts.IsSpaced, words)):  # Only spaces show where a word ends.
            yield "task.known_words", words


def _ProposeRanges(p: Any, utterances: Examples) -> Iterator[tuple[str, Any]]:
    """Proposes the ranges of the training audio, to which other recordings are held."""
    rate, sample = p.input.sample_rate, utterances.Sample(_MEASURED_UTTERANCES)
    imitated = augmentation.NARROW_RATES if p.input.narrowband_share else ()
    yield "task.lowest_rate", min(rate, *imitated, *(FactsOf(x).rate for x in utterances))
    texts = [x.label for x in sample if x.label]
    unspaced = sum(" " not in transcripts.Join([text, text]) for text in texts)
    if 2 * unspaced > len(texts):
        yield "task.piece_separator", ""
    if not p.task.segmenter:
        return

    # With the lowest of levels, no speech is too faint to be measured.
    measuring = SpeechSegmenter.Params(sample_rate=rate, quietest_level=-150.0)
    measured = _Measure(measuring.Set(lowest_hertz=p.task.segmenter.lowest_hertz), sample)
    if not measured:
        return
    longest, usual = float(measured.length.max()), float(np.median(measured.length))
    if p.input.joined_share and 2 * usual < JOINED_SECONDS:
        longest = max(longest, min(p.input.most_joined * usual, JOINED_SECONDS))
    pause, speech_range = (float(np.percentile(x, 99)) for x in (measured.pause, measured.range))
    yield "task.segmenter.quietest_level", float(round(measured.level.min()))
    yield "task.segmenter.longest_pause", round(max(1.5 * pause, _SHORTEST_PAUSE), 2)
    yield "task.segmenter.longest_piece", round(longest, 2)
    if speech_range + 5 > p.task.segmenter.speech_range:  # The transcripts have faint words too.
        yield "task.segmenter.speech_range", round(speech_range) + 5.0
    if loudness.TellsTranscriptsApart(utterances, rate):
        yield "task.segmenter.fixed_level", float(round(np.median(measured.level)))
        if p.input.joined_share:
            yield "input.quieter_share", 0.0


def _Measure(params: SpeechSegmenter.Params, sample: Examples) -> NestedMap:
    """Returns an array for each figure of `SpeechSegmenter.Measure`, or none without speech."""
    measure = tf.function(params.Instantiate().Measure, [tf.TensorSpec([None])], autograph=False)
    spoken = (x for x in sample.Tracked("Measuring speech") if x.label)
    found = [measure(ReadSamples(x, params.sample_rate)) for x in spoken]
    found = [x for x in found if x.length > 0]
    keys = found[0] if found else ()
    return NestedMap({key: np.array([x[key].numpy() for x in found]) for key in keys})


def SampleFeatures(task: AsrModel.Params, utterances: Examples) -> np.ndarray:
    """`[frames, num_bins]` of some of the utterances, neither normalised nor stacked."""
    params = task.frontend
    plain = params.Copy().Set(per_bin_mean=None, per_bin_stddev=None, is_eval=True)
    plain.Set(stack_left_context=0, stack_right_context=0, frame_stride=1, fprop_dtype=None)
    frontend, rate = plain.Instantiate(), round(params.sample_rate)
    segmenter = task.segmenter and task.segmenter.Copy().Set(sample_rate=rate).Instantiate()

    @tf.function(input_signature=[tf.TensorSpec([1, None])], autograph=False)
    def Run(samples: tf.Tensor) -> tf.Tensor:
        if segmenter:
            samples, lengths = segmenter.FPropDefaultTheta(samples, tf.shape(samples)[1:])
            samples = samples[:, : lengths[0]]
        batch = NestedMap(src_inputs=samples * audio.FULL_SCALE, paddings=tf.zeros_like(samples))
        return frontend.FPropDefaultTheta(batch).src_inputs[0, :, :, 0]

    found = [np.zeros([0, params.num_bins])]
    for utterance in utterances.Sample(_SAMPLED_UTTERANCES).Tracked("Measuring levels"):
        samples = ReadSamples(utterance, rate)[: _SAMPLED_SECONDS * rate]
        if frontend.CountFrames(len(samples)):
            found.append(Run(samples[None]).numpy())
    return np.concatenate(found)
