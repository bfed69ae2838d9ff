"""Gemma 3's text model (Gemma Team, 2025)."""

from __future__ import annotations

from typing import Any

from lingo.core.pretrained.architecture import Register
from lingo.core.pretrained.architectures import decoders
from lingo.core.pretrained.architectures.llama import Attention, Llama
from lingo.core.pretrained.config import Config


@Register
class Gemma3(Llama):
    """Llama with norms before and after each part, and on the queries and keys.

    Most layers see a window. The others see everything, and turn their rotary positions slower.
    """

    MODEL_TYPE = "gemma3_text"
    CLASSES = ("Gemma3ForCausalLM", "Gemma3TextModel")
    DEFAULTS = {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    }
    ACTIVATION_FIELD = "hidden_activation"
    BIAS_FIELDS = ("attention_bias",)
    NORMS = {
        "self_atten.pre_layer_norm": "input_layernorm",
        "self_atten.post_layer_norm": "post_attention_layernorm",
        "fflayer.pre_layer_norm": "pre_feedforward_layernorm",
        "fflayer.post_layer_norm": "post_feedforward_layernorm",
    }

    def Configure(self, config: Config, p: Any) -> None:
        super().Configure(config, p)
        config.Require("use_bidirectional_attention", False)
        config.Require("attn_logit_softcapping", None)
        p.scale_sqrt_depth = True
        if config.Get("final_logit_softcapping") is not None:
            p.softmax.logits_soft_max = config.Number("final_logit_softcapping")
        layer = p.stack.transformer_layer_params_tpl
        layer.tr_atten_tpl.primer_hybrid_norm = layer.tr_fflayer_tpl.primer_hybrid_norm = True
        scale = config.Number("query_pre_attn_scalar") ** -0.5
        Attention(p).Set(qk_norm_tpl=self.Norm(config), query_scale=scale)

        period = config.Size("sliding_window_pattern")
        last_of_each_period = list(range(period - 1, p.stack.num_layers, period))
        p.stack.sliding_window = config.Size("sliding_window")
        p.stack.global_layers = decoders.ReadGlobalLayers(config, last_of_each_period)
        section = decoders.RopeSection(config)
        if not config.Get("rope_scaling"):
            section = section.Section(decoders.FULL)
        p.stack.global_rope_tpl = decoders.ReadRope(section, config.Number("rope_theta"))

    def Norm(self, config: Config) -> Any:
        return super().Norm(config).Set(direct_scale=False)

    def Rope(self, config: Config) -> Any:
        by_layer_type = config.Section("rope_parameters")
        for key in sorted(by_layer_type.values.keys() - {decoders.FULL, decoders.SLIDING}):
            by_layer_type.Require(key, None)
        section = by_layer_type.Section(decoders.SLIDING)
        return decoders.ReadRope(section, config.Number("rope_local_base_freq"))

    def Describe(self, p: Any) -> dict[str, Any]:
        fields, atten = super().Describe(p), Attention(p)
        fields["rope_local_base_freq"] = fields.pop("rope_theta", 10_000.0)
        scalar = round(atten.query_scale**-2) if atten.query_scale else fields["head_dim"]
        return fields | {
            "query_pre_attn_scalar": scalar,
            "final_logit_softcapping": p.softmax.logits_soft_max or None,
            "sliding_window": p.stack.sliding_window or p.context,
            "layer_types": decoders.WriteLayerTypes(p.stack),
            **decoders.WriteRope(p.stack.global_rope_tpl),
        }
