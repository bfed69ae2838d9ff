"""The task of a language model that starts from published weights."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core import pretrained
from lingo.core.base import compilation, precision
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.devices import memory
from lingo.core.model.serving_functions import ServingFunction, Tensors
from lingo.core.pretrained.chat import ChatTemplate, WithoutGenerationTags
from lingo.errors import DataError
from lingo.tasks.lm import prompts
from lingo.tasks.lm.model import LanguageModel
from lingo.tasks.lm.pretrained import handler
from lingo.tasks.lm.pretrained.input_generator import TuningInput

__all__ = ["PretrainedLm"]


class PretrainedLm(LanguageModel, pretrained.PretrainedTask):
    """A published decoder, which is tuned on a `TuningInput` and replies to conversations."""

    KIND = pretrained.DECODER
    NETWORK = "lm"

    class Params(LanguageModel.Params, pretrained.PretrainedTask.Params):
        pretrained: str = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def PretrainedWeights(self) -> Mapping[str, np.ndarray]:
        published = pretrained.Open(self.params.pretrained)
        ours, theirs = self.input_generator.tokenizer, published.Tokenizer()
        is_same_file = ours.params.tokenizer_json == theirs.tokenizer_json
        if not is_same_file and ours.TokenNames() != theirs.Instantiate().TokenNames():
            raise DataError(
                f"The weights of {published.source} were trained with other tokens than those of "
                "input.tokenizer. Leave that as it is."
            )
        return published.Weights(self.lm)

    def CheckData(self, generator: BaseInputGenerator) -> None:
        self.RequireFiles()
        if isinstance(generator, TuningInput) and generator.params.conversations:
            context = self.lm.max_prompt_length
            generator.CheckLengths(context, f"the model's context is {context:,}")
            if precision.IsCpu() and (total := memory.Total()):
                # A layer holds about four copies of its heads' logits, of four bytes each.
                longest = math.isqrt(total // (16 * self.lm.params.stack.num_atten_heads))
                reason = f"this machine's {total / 1e9:,.0f} GB can attend over about {longest:,}"
                generator.CheckLengths(longest, reason)
            self._CheckVocabulary(generator)
        else:
            super().CheckData(generator)

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        self.RequireFiles()
        functions = super().ServingFunctions()
        functions["ids"] = dataclasses.replace(functions["ids"], example=self._ExamplePrompts)
        predict = dataclasses.replace(functions["ids"], method=self._PredictIds, exported=False)
        return functions | {handler.ChatHandler.function: predict}

    def _ExamplePrompts(self, size: int) -> dict[str, Any]:
        """Returns prompts to check an export with, which a chat model answers in a few tokens."""
        replier = self.CreatePredictHandler()
        texts = (["Say yes.", "Say no, and no more."] * size)[:size]
        ids = tf.ragged.constant([replier.ReadPrompt(text).ids for text in texts])
        return {"ids": ids.to_tensor().numpy(), "lengths": ids.row_lengths().numpy()}

    def ServingMetadata(self) -> dict[str, Any]:
        tokenizer = self.input_generator.tokenizer
        if not self.input.params.conversations:
            return super().ServingMetadata()
        template = WithoutGenerationTags(ChatTemplate(tokenizer, datetime.date.today()).source)
        chat = {"chat_template": template, "special_tokens": tokenizer.special_tokens}
        return super().ServingMetadata() | chat

    def CreatePredictHandler(self) -> handler.ChatHandler:
        self.RequireFiles()
        return handler.ChatHandler(
            self._prompts, self.lm.max_prompt_length, self.input, self._streamer
        )

    def HuggingFaceModel(self) -> pretrained.ModelToExport:
        return pretrained.PretrainedTask.HuggingFaceModel(self)

    @functools.cached_property
    def _prompts(self) -> prompts.PromptEncoder:
        """The prompt encoder, set to give the ids that the model's own tokenizer gives."""
        encoder = prompts.PromptEncoder(self.input_generator)
        encoder.normalizes = False
        if prefix := encoder.tokenizer.prefix_ids:
            encoder.start_id, encoder.always_starts = prefix[0], True
        return encoder

    @functools.cached_property
    def _streamer(self) -> handler.TextStreamer | None:
        """Shows tokens as they are generated. It is None if several hypotheses are decoded."""
        is_single = self.search.width == 1 and self.params.decode.strategy != "beam"
        return handler.TextStreamer(self.input_generator.tokenizer) if is_single else None

    def _PredictIds(self, ids: tf.Tensor, lengths: tf.Tensor, seed: tf.Tensor) -> Tensors:
        """`ContinueIds` for this process alone, which may use XLA and write to the terminal."""

        def Show(last_ids: tf.Tensor) -> tf.Tensor:
            if not self._streamer:
                return last_ids
            shown = tf.numpy_function(self._streamer.Add, [last_ids], last_ids.dtype)
            return tf.ensure_shape(shown, last_ids.shape)

        with compilation.CompilingSteps():
            return self.ContinueIds(ids, lengths, seed, before_step=Show)
