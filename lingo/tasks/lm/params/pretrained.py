"""Open language models, as they were published or tuned on the user's text or conversations."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import Any

from lingo import model_registry
from lingo.core import decoding, pretrained
from lingo.core.model import optimizer
from lingo.core.pretrained.chat import ChatTemplate
from lingo.errors import DataError
from lingo.tasks.lm.layers import DecoderLm
from lingo.tasks.lm.pretrained import conversations
from lingo.tasks.lm.pretrained.input_generator import TRAINING_DATE, TuningInput
from lingo.tasks.lm.pretrained.model import PretrainedLm

_log = logging.getLogger(__name__)


@model_registry.RegisterSingleTaskModel
class Decoder(pretrained.PretrainedModelParams):
    """An open language model, named by --pretrained: ask it, or tune it on chats or text."""

    LORA_RATE = 1e-3
    FULL_RATE = 1e-4
    WIDTH = 576
    """The width of network that `LORA_RATE` and `FULL_RATE` suit. A wider one gets lower rates."""
    MIN_STEPS = 30
    USUAL_STEPS = 300
    """A set that gives fewer steps is read up to `MAX_EPOCHS` times, and a larger one once."""
    MAX_EPOCHS = 3
    WINDOWS_PER_BATCH = 4
    MAX_KEPT_BYTES = 4e9
    """If a step's activations would take more than this, the layers are rematerialised."""

    def Train(self) -> TuningInput.Params:
        return TuningInput.Params()

    def Task(self) -> PretrainedLm.Params:
        p = PretrainedLm.Params(name="decoder", lm=pretrained.DefaultDecoder(DecoderLm.Params()))
        p.lm.softmax.Set(chunk_size=256, skip_unweighted=True)
        p.decode = decoding.Decoder.Params(max_steps=256)
        p.train.lora.Set(rank=8, pattern="/stack/")
        p.train.Set(optimizer=optimizer.AdamW.Params(), learning_rate=self.LORA_RATE)
        p.train.Set(l2_regularizer_weight=None, grad_norm_to_clip_to_zero=0)
        self.SetShortRun(p.train, final_value=0.02, checkpoints=2)
        p.train.Set(max_steps=self.USUAL_STEPS)
        p.eval.samples_per_summary = 128
        return p

    def ProposeFor(
        self, published: pretrained.PretrainedModel, p: Any
    ) -> Iterator[tuple[str, Any]]:
        yield from published.ProposeTokenizer("input.tokenizer")
        yield from published.ProposeDecoding("task.decode")
        yield from self._ProposeInput(p)
        if p.input.data_dir:
            yield "task.train.learning_rate", self._LearningRate(p)
            generator = p.input.Instantiate()
            per_epoch = generator.batches_per_epoch / p.train.accumulation_steps
            yield "task.train.max_steps", self._Steps(math.ceil(per_epoch))
            kept = (_ActivationBytes(p.task.lm.stack, *shape) for shape in generator.batch_shapes)
            if any(size > self.MAX_KEPT_BYTES for size in kept):
                yield "task.lm.stack.remat", True

    def _ProposeInput(self, p: Any) -> Iterator[tuple[str, Any]]:
        tokenizer = p.input.tokenizer.Instantiate()
        if p.input.data_dir:
            yield "input.conversations", conversations.AreIn(p.input)
        else:
            yield "input.conversations", tokenizer.chat_template is not None
        if p.input.conversations:
            yield from self._ProposeChat(p, tokenizer)
            yield from _ProposeSystemPrompt(p.input)
        else:
            yield "input.batch_size", self.WINDOWS_PER_BATCH
            yield "input.length", min(p.input.length, p.task.lm.context)

    def _ProposeChat(self, p: Any, tokenizer: pretrained.HubTokenizer) -> Iterator[tuple[str, Any]]:
        """Proposes a chat template and an end of turn that the model can use."""
        template = ChatTemplate(tokenizer, TRAINING_DATE)
        try:
            end_id = template.end_id
        except DataError as error:
            raise DataError(
                f"{p.task.pretrained} cannot hold even a short conversation: {error} For "
                "running text and bare prompts, set input.conversations=False."
            ) from None
        if not tokenizer.chat_template:  # So that an export has the run's template too.
            yield "input.tokenizer.chat_template", template.source
        if end_id in tokenizer.end_ids:
            return
        # This is a base model with the template of its chat version. It never learned the token
        # that ends a turn there, and LoRA, which leaves the softmax alone, cannot teach it.
        if p.input.data_dir:
            turn_end, text_end = (tokenizer.Decode([i]) for i in (end_id, tokenizer.eos_id))
            yield "input.tokenizer.chat_template", template.source.replace(turn_end, text_end)
        else:
            yield "input.conversations", False
        if p.input.conversations:
            yield "input.tokenizer.end_ids", [*p.input.tokenizer.end_ids, end_id]

    def _LearningRate(self, p: Any) -> float:
        """Returns a rate that falls with the width, as Adam moves a wide layer's outputs more."""
        narrowness = min(self.WIDTH / p.task.lm.stack.mdl_dim, 1.0)
        rate = (
            self.LORA_RATE * narrowness**0.5 if p.train.lora.rank else self.FULL_RATE * narrowness
        )
        return float(f"{rate:.2g}")

    def _Steps(self, per_epoch: int) -> int:
        return max(per_epoch, min(self.MAX_EPOCHS * per_epoch, self.USUAL_STEPS), self.MIN_STEPS)


def _ProposeSystemPrompt(p: TuningInput.Params) -> Iterator[tuple[str, Any]]:
    """Makes the data's one system prompt the template's default, for `predict` and the exports."""
    if p.data_dir and (prompt := conversations.SharedSystemPrompt(TuningInput.ExamplesFor(p))):
        template = ChatTemplate(p.tokenizer.Instantiate(), TRAINING_DATE)
        _log.info("Most conversations share a system prompt, so it is the default: %.60r", prompt)
        yield "input.tokenizer.chat_template", template.WithSystemPrompt(prompt)


def _ActivationBytes(stack: Any, rows: int, length: int) -> int:
    """Estimates the bytes of float32 activations that a batch keeps for the backward pass."""
    per_token = 8 * stack.mdl_dim + 5 * stack.hidden_dim + stack.num_atten_heads * length
    return int(4 * stack.num_layers * rows * length * per_token)
