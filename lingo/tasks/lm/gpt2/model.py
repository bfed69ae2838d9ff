"""The task of `lm.gpt2.Small`: a language model that starts from a published GPT-2."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lingo.core import pretrained
from lingo.core.base.initializers import WeightInit
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.pretrained import architectures
from lingo.errors import DataError
from lingo.tasks.lm.gpt2 import tokenizer as gpt2_tokenizer
from lingo.tasks.lm.layers import DecoderLm
from lingo.tasks.lm.model import LanguageModel
from lingo.tasks.lm.prompts import PromptHandler

__all__ = ["Gpt2"]

MODEL_TYPE = architectures.Gpt2.MODEL_TYPE


def Network() -> DecoderLm.Params:
    """The smallest GPT-2."""
    p, architecture = DecoderLm.Params(params_init=WeightInit.Gaussian(0.02)), architectures.Gpt2()
    architecture.Configure(pretrained.Config({}, "GPT-2", architecture.DEFAULTS), p)
    return p


class Gpt2(LanguageModel):
    """A language model that starts from the weights of a GPT-2."""

    class Params(LanguageModel.Params):
        pretrained: str = "openai-community/gpt2"
        """A folder as `save_pretrained` writes it, or the name of a model on Hugging Face's hub."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._source = self.params.pretrained

    def PretrainedWeights(self) -> Mapping[str, np.ndarray]:
        published = pretrained.Open(self._source, MODEL_TYPE)
        self._CheckPublishedTokens(published.folder)
        return published.Weights(self.lm)

    def _CheckPublishedTokens(self, folder: Path) -> None:
        """Refuses a tokenizer whose ids stand for other tokens than those of the weights."""
        if not (tokens := self._TokenNames()) or not gpt2_tokenizer.IsIn(folder):
            return
        file = gpt2_tokenizer.ReadFrom(folder)
        published = (
            gpt2_tokenizer.Gpt2Tokenizer.Params(tokenizer_json=file).Instantiate().TokenNames()
        )
        for token_id, (ours, theirs) in enumerate(zip(tokens, published, strict=False)):
            if ours != theirs:
                raise DataError(
                    f"The weights in {folder} were trained with other tokens: id {token_id} is "
                    f"{ours} in input.tokenizer, but {theirs} in theirs. Leave input.tokenizer as "
                    "it is, or warm start from a run of this model, which matches tokens by name."
                )

    def CheckData(self, generator: BaseInputGenerator) -> None:
        self._CheckVocabulary(generator)  # Missing files are named before missing text.
        super().CheckData(generator)

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        self._CheckVocabulary(self.input_generator)
        return super().ServingFunctions()

    def CreatePredictHandler(self) -> PromptHandler:
        self._CheckVocabulary(self.input_generator)
        return super().CreatePredictHandler()

    def HuggingFaceModel(self) -> pretrained.ModelToExport:
        self._CheckVocabulary(self.input_generator)
        return dataclasses.replace(super().HuggingFaceModel(), source=self._source)

    def _CheckVocabulary(self, generator: BaseInputGenerator) -> None:
        """Also reports missing model files, without which there is no vocabulary to run with."""
        tokenizer = generator.params.Get("tokenizer")
        if "tokenizer_json" in tokenizer and not tokenizer.tokenizer_json:
            pretrained.Open(self._source, MODEL_TYPE)
        super()._CheckVocabulary(generator)
