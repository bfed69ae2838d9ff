"""Qwen3 (Yang et al., 2025), without its mixtures of experts."""

from __future__ import annotations

from typing import Any

from lingo.core.pretrained.architecture import Register
from lingo.core.pretrained.architectures import qwen2
from lingo.core.pretrained.architectures.llama import Attention, Llama
from lingo.core.pretrained.config import Config


@Register
class Qwen3(Llama):
    """Llama with a norm on each head of the queries and keys, and with Qwen2's window."""

    MODEL_TYPE = "qwen3"
    CLASSES = ("Qwen3ForCausalLM", "Qwen3Model")
    DEFAULTS = {**qwen2.Qwen2.DEFAULTS, "head_dim": 128}
    BIAS_FIELDS = ("attention_bias",)

    def Configure(self, config: Config, p: Any) -> None:
        super().Configure(config, p)
        Attention(p).qk_norm_tpl = self.Norm(config)
        qwen2.ReadWindow(config, p.stack)

    def Describe(self, p: Any) -> dict[str, Any]:
        return super().Describe(p) | qwen2.WriteWindow(p.stack)
