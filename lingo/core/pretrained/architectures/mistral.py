"""Mistral (Jiang et al., 2023)."""

from __future__ import annotations

from typing import Any

from lingo.core.pretrained.architecture import Register
from lingo.core.pretrained.architectures.llama import Llama
from lingo.core.pretrained.config import Config


@Register
class Mistral(Llama):
    """Llama without biases, whose attention may see only a window of the latest tokens."""

    MODEL_TYPE = "mistral"
    CLASSES = ("MistralForCausalLM", "MistralModel")
    DEFAULTS = {
        **Llama.DEFAULTS,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    BIAS_FIELDS = ()

    def Configure(self, config: Config, p: Any) -> None:
        super().Configure(config, p)
        config.Require("layer_types", None)
        if config.Get("sliding_window") is not None:
            p.stack.sliding_window = config.Size("sliding_window")

    def Describe(self, p: Any) -> dict[str, Any]:
        return super().Describe(p) | {"sliding_window": p.stack.sliding_window}
