"""Recognisers of the Free Spoken Digit Dataset, which spell each digit letter by letter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lingo import model_registry
from lingo.core.layers.spectrum_augmenter import SpectrumAugmenter
from lingo.tasks.asr.decoder import Speller
from lingo.tasks.asr.encoder import ConformerEncoder, Listener
from lingo.tasks.asr.input_generator import SpeechInput
from lingo.tasks.asr.model import AsrModel
from lingo.tasks.asr.params.base import Recognizer


class _Digits(Recognizer):
    """The official split. With `input.dev_share`, a part of its training set is `Dev`."""

    LEAST_PROBABILITY = 0.25  # These small networks give a right text as little, now and then.

    def Train(self) -> SpeechInput.Params:
        return SpeechInput.Params(
            layout="fsdd",
            sample_rate=8000,
            bucket_upper_bound=[36, 48, 68, 112, 300],
            bucket_batch_limit=[32, 32, 32, 32, 16],
        )

    def Task(self) -> AsrModel.Params:
        p = super().Task()
        p.frontend.Set(sample_rate=8000.0, num_bins=40, lower_edge_hertz=60.0)
        p.frontend.upper_edge_hertz = 3600.0
        p.augmenter = SpectrumAugmenter.Params(
            freq_mask_max_bins=8,
            freq_mask_count=2,
            time_mask_count=2,
            time_mask_max_ratio=0.2,
            use_dynamic_time_mask_max_frames=True,
            time_warp_max_ratio=0.2,
            time_warp_bound="dynamic",
        )
        return p

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        yield from super().ProposeParams(p)
        if not p.input.joined_share:
            return
        # Runs of words take longer to fit, and a mask that grew with them would hide whole words.
        yield "task.train.max_steps", 2 * self.STEPS
        if isinstance(p.task.augmenter, SpectrumAugmenter.Params):
            yield "task.augmenter.use_dynamic_time_mask_max_frames", False
            yield "task.augmenter.time_mask_max_frames", 9
            yield "task.augmenter.time_mask_count", 12
            yield "task.augmenter.time_masks_per_frame", 0.04


@model_registry.RegisterSingleTaskModel
class ConformerCtc(_Digits):
    """A small Conformer with CTC on spoken digits: --data_dir holds recordings/."""

    STEPS = 3000

    def Task(self) -> AsrModel.Params:
        p = super().Task()
        p.encoder = ConformerEncoder.Params(
            conv_channels=[16, 32], model_dim=96, hidden_dim=192, num_layers=2, kernel_size=7
        )
        return p


@model_registry.RegisterSingleTaskModel
class Las(_Digits):
    """Listen-Attend-Spell on spoken digits: --data_dir holds recordings/."""

    STEPS = 2000

    def Train(self) -> SpeechInput.Params:
        # Attention loses its place in a long run of words, which is therefore cut into short ones.
        return super().Train().Set(most_joined=3)

    def Task(self) -> AsrModel.Params:
        p = super().Task()
        p.encoder = Listener.Params(conv_channels=[16, 32], model_dim=128, num_layers=1)
        p.decoder = Speller.Params(embedding_dim=32, rnn_dim=96, atten_dim=64)
        p.train.learning_rate = 3e-3
        return p
