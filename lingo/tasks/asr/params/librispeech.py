"""Recognisers of LibriSpeech, sized for accelerators. They train on whichever subsets there are."""

from __future__ import annotations

from lingo import model_registry
from lingo.core.layers.spectrum_augmenter import SpectrumAugmenter
from lingo.tasks.asr.decoder import Speller
from lingo.tasks.asr.encoder import ConformerEncoder, Listener
from lingo.tasks.asr.input_generator import SpeechInput
from lingo.tasks.asr.model import AsrModel
from lingo.tasks.asr.params.base import Recognizer


class _LibriSpeech(Recognizer):
    """`Dev` and `Test` are the clean subsets."""

    STEPS = 400_000

    def Train(self) -> SpeechInput.Params:
        return SpeechInput.Params(
            layout="librispeech",
            bucket_upper_bound=[400, 800, 1200, 1400, 1550, 1750, 3600],
            bucket_batch_limit=[64, 32, 20, 18, 16, 14, 6],
        )

    def DevOther(self) -> SpeechInput.Params:
        return self.Train().Set(split="devother")

    def TestOther(self) -> SpeechInput.Params:
        return self.Train().Set(split="testother")

    def Task(self) -> AsrModel.Params:
        p = super().Task()
        p.augmenter = SpectrumAugmenter.Params(
            freq_mask_max_bins=27,
            freq_mask_count=2,
            time_mask_count=10,
            time_mask_max_ratio=0.05,
            use_dynamic_time_mask_max_frames=True,
        )
        p.train.learning_rate = 1e-3
        return p


@model_registry.RegisterSingleTaskModel
class ConformerCtc(_LibriSpeech):
    """The paper's small Conformer, with CTC on letters: --data_dir holds train-clean-100/ etc."""

    def Task(self) -> AsrModel.Params:
        p = super().Task()
        p.encoder = ConformerEncoder.Params(
            conv_channels=[64, 64], model_dim=144, num_layers=16, kernel_size=31
        )
        return p


@model_registry.RegisterSingleTaskModel
class Las(_LibriSpeech):
    """Listen-Attend-Spell on letters: --data_dir holds train-clean-100/ etc."""

    def Task(self) -> AsrModel.Params:
        p = super().Task()
        p.encoder = Listener.Params(model_dim=1024, num_layers=4)
        p.decoder = Speller.Params(embedding_dim=96, rnn_dim=512)
        p.decoder.decode.beam_size = 8
        return p
