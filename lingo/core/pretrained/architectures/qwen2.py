"""Qwen2 and Qwen2.5 (Yang et al., 2024)."""

from __future__ import annotations

from typing import Any

from lingo.core.pretrained.architecture import Register
from lingo.core.pretrained.architectures import decoders
from lingo.core.pretrained.architectures.llama import Attention, Llama
from lingo.core.pretrained.config import Config


@Register
class Qwen2(Llama):
    """Llama with biases on the queries, keys and values only. Later layers may have a window."""

    MODEL_TYPE = "qwen2"
    CLASSES = ("Qwen2ForCausalLM", "Qwen2Model")
    DEFAULTS = {
        **Llama.DEFAULTS,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    BIAS_FIELDS = ()
    TAKES_ANY_TOKENIZER = False

    def Configure(self, config: Config, p: Any) -> None:
        super().Configure(config, p)
        Attention(p).Set(use_bias=True, without_bias=["post"])
        ReadWindow(config, p.stack)

    def Describe(self, p: Any) -> dict[str, Any]:
        return super().Describe(p) | WriteWindow(p.stack)


def ReadWindow(config: Config, stack: Any) -> None:
    """Gives a stack the window of a Qwen config, if that turns it on."""
    layers = list(range(stack.num_layers))
    if not config.Flag("use_sliding_window") or config.Get("sliding_window") is None:
        if decoders.ReadGlobalLayers(config, layers) != layers:
            config.Refuse("layer_types", "there is no window. Set use_sliding_window")
        return
    first_with_window = config.Size("max_window_layers") if config.Get("max_window_layers") else 0
    stack.sliding_window = config.Size("sliding_window")
    stack.global_layers = decoders.ReadGlobalLayers(config, layers[:first_with_window])


def WriteWindow(stack: Any) -> dict[str, Any]:
    return {
        "use_sliding_window": bool(stack.sliding_window),
        "sliding_window": stack.sliding_window,
        "layer_types": decoders.WriteLayerTypes(stack),
    }
