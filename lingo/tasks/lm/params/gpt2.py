"""GPT-2, as it was published or fine-tuned on the user's text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lingo import model_registry
from lingo.core import decoding, pretrained
from lingo.core.model import optimizer, schedule
from lingo.errors import UserError
from lingo.tasks.lm import recipes
from lingo.tasks.lm.corpus_input import CorpusInput
from lingo.tasks.lm.gpt2 import model, tokenizer


@model_registry.RegisterSingleTaskModel
class Small(recipes.CorpusModelParams):
    """GPT-2 (124M weights): continues a --prompt as it is, or fine-tunes on text in --data_dir."""

    STEPS = 50
    """Only a text that needs more for one pass gets more."""
    RATE = 1e-4
    LORA_RATE = 1e-3

    def Train(self) -> CorpusInput.Params:
        return CorpusInput.Params(
            tokenizer=tokenizer.Gpt2Tokenizer.Params(), batch_size=4, length=128
        )

    def Test(self) -> CorpusInput.Params:
        return self.Train().Set(split="test")

    def Task(self) -> model.Gpt2.Params:
        p = model.Gpt2.Params(name="gpt2", lm=model.Network())
        p.decode = decoding.Decoder.Params(max_steps=50)
        p.train.Set(max_steps=self.STEPS, l2_regularizer_weight=None, grad_norm_to_clip_to_zero=0)
        p.train.Set(optimizer=optimizer.AdamW.Params(), learning_rate=self.RATE)
        p.train.lr_schedule = schedule.LinearRampupCosineSchedule.Params(
            warmup_init=0.1, warmup_steps=None, warmup_share=5 / self.STEPS, final_value=0.1
        )
        # A checkpoint is 0.5 GB, and 1.5 GB with Adam's moments.
        p.train.Set(save_max_to_keep=1, save_keep_checkpoint_every_n_hours=None)
        p.eval.samples_per_summary = 64
        return p

    def Download(self, p: Any) -> None:
        pretrained.Download(p.task.pretrained, model.MODEL_TYPE, p.task.lm)

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        if p.train.lora.rank:
            yield "task.train.learning_rate", self.LORA_RATE
            yield "task.train.lora.pattern", p.train.lora.pattern or "/stack/"
        try:
            published = pretrained.Open(p.task.pretrained, model.MODEL_TYPE)
        except UserError:
            if p.task.pretrained != self.Task().pretrained:
                raise
            return  # The defaults are that model's, so it can be inspected before it is fetched.
        yield from published.ProposeNetwork("task.lm", p.task.lm)
        yield from published.ProposeDecoding("task.decode")
        if p.input.length > p.task.lm.context:
            yield "input.length", p.task.lm.context
        if "tokenizer_json" in p.input.tokenizer and not p.input.tokenizer.tokenizer_json:
            yield "input.tokenizer.tokenizer_json", tokenizer.ReadFrom(published.folder)
        if p.input.data_dir:
            yield from CorpusInput.ProposeWholePass(p)
