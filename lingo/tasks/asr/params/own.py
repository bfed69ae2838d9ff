"""Recognisers of the user's own recordings."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lingo import model_registry
from lingo.core.data import tokenizers
from lingo.core.data.catalogue import Examples
from lingo.core.layers.spectrum_augmenter import SpectrumAugmenter
from lingo.core.model import optimizer
from lingo.tasks.asr import audio, loudness
from lingo.tasks.asr.batch_augmenter import JOINED_SECONDS
from lingo.tasks.asr.input_generator import SpeechInput
from lingo.tasks.asr.model import AsrModel
from lingo.tasks.asr.params.base import Recognizer, SampleFeatures
from lingo.tasks.asr.streaming.input_generator import StreamingInput
from lingo.tasks.asr.streaming.model import StreamingAsrModel

_log = logging.getLogger(__name__)


@model_registry.RegisterSingleTaskModel
class Conformer(Recognizer):
    """A small Conformer with CTC for your own speech: --data_dir holds train.csv (path, text)."""

    STEPS = 500
    """The fewest steps that the data is given."""
    BATCH_SECONDS = 20
    """About how much audio a batch has."""
    SECONDS_PER_ROOT = 1500
    """Training hears this many seconds of audio times the root of the data's seconds."""
    LITTLE_HOURS = 10
    """With less audio than this, it points to the pretrained model."""
    INPUT: type[SpeechInput] = SpeechInput

    def Train(self) -> SpeechInput.Params:
        bounds = [50, 100, 200, 300, 450, 650, 1000, 1400, 2000, 6000]
        return self.INPUT.Params(
            tokenizer=tokenizers.CharTokenizer.Params(vocab_size=8000, byte_fallback=False),
            bucket_upper_bound=bounds,
            bucket_batch_limit=[math.ceil(100 * self.BATCH_SECONDS / bound) for bound in bounds],
            dev_share=0.1,
        )

    def Task(self) -> AsrModel.Params:
        p = super().Task()
        p.frontend.num_bins = 64
        p.frontend.lower_edge_hertz = 60.0
        p.augmenter = SpectrumAugmenter.Params(
            freq_mask_max_bins=10,
            freq_mask_count=2,
            time_mask_max_frames=15,
            time_mask_max_ratio=0.2,
            time_mask_count=10,
            time_masks_per_frame=0.005,
        )
        p.encoder.Set(conv_channels=[16, 32], model_dim=128, hidden_dim=384, num_layers=3)
        # With Adam, CTC spends hundreds of steps on guessing letters by their frequency.
        p.train.optimizer = optimizer.Muon.Params(
            weight_decay=0.05, adam_variables="conv_0|depthwise|decoder"
        )
        p.train.learning_rate = 4e-3
        return p

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        yield from super().ProposeParams(p)
        if p.input.data_dir:
            yield from SpeechInput.ProposeWholePass(p)

    def _ProposeFromAudio(self, p: Any, facts: Sequence[audio.Facts]) -> Iterator[tuple[str, Any]]:
        is_wideband = statistics.median_low(recording.rate for recording in facts) >= 16000
        yield "input.sample_rate", 16000 if is_wideband else 8000
        # More audio is given more steps, but fewer passes: 80 over 5 minutes, 8 over 10 hours.
        seconds = sum(recording.seconds for recording in facts)
        if seconds < 3600 * self.LITTLE_HOURS:
            _log.info(
                "With so little speech, a model that has heard other voices and words will likely "
                "do better: --model=asr.pretrained.Whisper takes the same data."
            )
        heard = self.SECONDS_PER_ROOT * math.sqrt(seconds)
        steps = max(int(round(heard / self.BATCH_SECONDS, -1)), self.STEPS)
        if p.input.joined_share and 2 * seconds / len(facts) < JOINED_SECONDS:
            steps *= 2  # Short utterances are joined, and runs of them take longer to fit.
        yield "task.train.max_steps", steps


@model_registry.RegisterSingleTaskModel
class StreamingConformer(Conformer):
    """A Conformer that transcribes audio as it arrives: --data_dir holds train.csv (path, text)."""

    SECONDS_PER_ROOT = 3000  # It must also learn what a segmenter would do.
    INPUT = StreamingInput
    TASK = StreamingAsrModel

    def Task(self) -> AsrModel.Params:
        p = super().Task()
        p.frontend.num_bins = 40
        p.frontend.lower_edge_hertz = 125.0  # Otherwise mains hum would turn the gain down.
        p.augmenter = SpectrumAugmenter.Params(
            freq_mask_max_bins=7,
            freq_mask_count=2,
            time_mask_max_frames=9,
            time_mask_count=20,
            time_masks_per_frame=0.015,
        )
        p.encoder.Set(model_dim=96, hidden_dim=192, kernel_size=7)
        return p

    def _WritesSpaces(self, p: Any) -> bool:
        return True

    def _ProposeNormalisation(self, p: Any, utterances: Examples) -> Iterator[tuple[str, Any]]:
        if loudness.TellsTranscriptsApart(utterances, p.input.sample_rate):
            power = np.exp(2 * SampleFeatures(p.task, utterances)).mean()
            yield "task.gain_control.fixed_level", float(round(10 * np.log10(power)))
            if p.input.joined_share:
                yield "input.quieter_share", 0.0
