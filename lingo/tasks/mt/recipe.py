"""A small Transformer that trains on a CPU, and what follows for it from the data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lingo.core.base.initializers import WeightInit
from lingo.core.layers.attention.transformer import TransformerLayer
from lingo.core.layers.softmax.single_shard import SharedSoftmaxLayer
from lingo.core.layers.softmax.smoothing import UniformLabelSmoother
from lingo.core.model import optimizer, schedule
from lingo.core.model.model_params import SingleTaskModelParams
from lingo.tasks.mt.input_generator import LENGTH_MARGIN, BasePairInput
from lingo.tasks.mt.model import TransformerModel

__all__ = ["SmallTransformer"]


class SmallTransformer(SingleTaskModelParams):
    """The base of the registered models. A subclass implements `Train`."""

    VOCAB_SIZE = 5000
    MODEL_DIM = 192
    HIDDEN_DIM = 512
    NUM_HEADS = 4
    ENCODER_LAYERS = 4
    DECODER_LAYERS = 2
    DROPOUT = 0.2
    STEPS = 6000

    def Train(self) -> BasePairInput.Params:
        raise NotImplementedError

    def Dev(self) -> BasePairInput.Params:
        return self.Train().Set(split="dev")

    def Test(self) -> BasePairInput.Params:
        return self.Train().Set(split="test")

    def Task(self) -> TransformerModel.Params:
        p = TransformerModel.Params(name="mt")
        table = SharedSoftmaxLayer.Params(num_classes=self.VOCAB_SIZE, scale_sqrt_depth=True)
        table.softmax.Set(
            use_num_classes_major_weight=True,
            use_bias=False,
            params_init=WeightInit.Gaussian(self.MODEL_DIM**-0.5),
        )
        for part in (p.encoder, p.decoder):
            part.Set(model_dim=self.MODEL_DIM, input_dropout_prob=self.DROPOUT, packed_input=True)
        p.encoder.shared_emb = table
        p.encoder.transformer_stack.Set(
            num_transformer_layers=self.ENCODER_LAYERS,
            transformer_tpl=self._Layer(),
            ln_output=True,
        )
        p.decoder.Set(
            source_dim=self.MODEL_DIM,
            num_trans_layers=self.DECODER_LAYERS,
            trans_tpl=self._Layer(),
            ln_output=True,
            softmax=table.Copy(),
            label_smoothing=UniformLabelSmoother.Params(uncertainty=0.1),
            per_word_avg_loss=True,
        )
        p.decode.beam_size = 5
        p.train.Set(max_steps=self.STEPS, learning_rate=3e-3, clip_gradient_norm_to_value=1.0)
        p.train.save_interval_steps = 500
        p.train.optimizer = optimizer.AdamW.Params(beta2=0.98, epsilon=1e-8, weight_decay=0.1)
        p.train.lr_schedule = schedule.LinearRampupCosineSchedule.Params(
            warmup_init=0.01, warmup_steps=None, warmup_share=1 / 12
        )
        return p

    def _Layer(self) -> TransformerLayer.Params:
        p = TransformerLayer.Params()
        p.tr_fflayer_tpl.Set(hidden_dim=self.HIDDEN_DIM, residual_dropout_prob=self.DROPOUT)
        p.tr_atten_tpl.Set(
            num_attention_heads=self.NUM_HEADS,
            residual_dropout_prob=self.DROPOUT,
            add_unnormalized_input=True,
        )
        p.tr_atten_tpl.atten_tpl.Set(enable_ctx_pre_proj=True, enable_per_dim_scale=False)
        return p

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        yield "task.decoder.model_dim", p.task.encoder.model_dim
        yield "task.decoder.source_dim", p.task.encoder.model_dim
        if p.input.data_dir:
            yield "input.most_sentences", p.input.cls.MostSentences(p.input)
            yield from self._FromData(p)
            yield from self._Range(p)
        if p.input.max_length > p.task.decode.max_steps:  # Or long translations would be cut off.
            yield "task.decode.max_steps", p.input.max_length

    def _FromData(self, p: Any) -> Iterator[tuple[str, Any]]:
        pairs = p.input.cls.Catalogue(p.input).Set(p.input.split)
        yield from pairs.ProposeVocabulary("input.tokenizer", p.input.tokenizer)
        size = p.input.tokenizer.Instantiate().vocab_size
        if p.task.encoder.shared_emb:
            yield "task.encoder.shared_emb.num_classes", size
        yield "task.decoder.softmax.num_classes", size

    def _Range(self, p: Any) -> Iterator[tuple[str, Any]]:
        """Proposes the range of the training sources, and a long enough limit on translations."""
        generator = p.input.Instantiate()
        for name, value in generator.SourceRange().items():
            yield f"input.{name}", value
        sources, targets = generator.lengths.T
        # The limit counts the end of the translation, but not that of the source.
        needed = np.max(targets - p.task.max_length_ratio * (sources - 1))
        extra = math.ceil(LENGTH_MARGIN * needed)
        # A run that began before lengths were stored keeps its limit.
        if p.input.longest_source and extra > p.task.max_length_extra:
            yield "task.max_length_extra", extra
