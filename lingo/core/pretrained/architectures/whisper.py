"""Whisper (Radford et al., 2022)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lingo.core.pretrained.architecture import SPEECH_RECOGNIZER, Architecture, Register
from lingo.core.pretrained.architectures import encoders
from lingo.core.pretrained.config import ACTIVATIONS, Config
from lingo.core.pretrained.tables import Entry, Layout, Part

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_LAYER = encoders.LayerNames(
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"),
    "self_attn_layer_norm",
    ("fc1", "fc2"),
    "final_layer_norm",
)
_WITHOUT_BIAS = ["key"]
_FILTERS = Layout(np.transpose, lambda value: [value.T])
"""A published `[outputs, inputs, window]`, which lingo keeps the other way round."""


@Register
class Whisper(Architecture):
    """An encoder of spectrograms and a decoder of text, both with learned or stored positions."""

    MODEL_TYPE = "whisper"
    KIND = SPEECH_RECOGNIZER
    CLASSES = ("WhisperForConditionalGeneration", "WhisperModel")
    DEFAULTS = {
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "d_model": 384,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "activation_function": "gelu",
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 4),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 6),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 1536),
    }
    PREFIX = "model."

    def CountWeights(self, config: Config) -> int:
        dim = config.Size("d_model")
        rows = ("vocab_size", "max_source_positions", "max_target_positions")
        count = dim * (sum(map(config.Size, rows)) + 3 * config.Size("num_mel_bins") + 3 * dim + 6)
        for side in ("encoder", "decoder"):
            layer = encoders.CountLayer(dim, config.Size(f"{side}_ffn_dim")) - dim
            count += config.Size(f"{side}_layers") * layer
        return count + config.Size("decoder_layers") * dim * (4 * dim + 5)

    def Configure(self, config: Config, p: Any) -> None:
        config.Require("scale_embedding", False)
        config.Require("tie_word_embeddings", True)
        if config.Size("max_source_positions") % 50:
            config.Refuse("max_source_positions", "must be 50 for each second of the window")
        p.encoder.Set(
            num_bins=config.Size("num_mel_bins"), seconds=config.Size("max_source_positions") // 50
        )
        p.decoder.Set(
            vocab_size=config.Size("vocab_size"), context=config.Size("max_target_positions")
        )
        for side in ("encoder", "decoder"):
            stack = p.Get(side).stack
            encoders.ConfigureStack(
                stack,
                config,
                activation=config.Choice("activation_function", ACTIVATIONS),
                epsilon=1e-5,
                norm_first=True,
                layers=f"{side}_layers",
                width="d_model",
                heads=f"{side}_attention_heads",
                hidden_dim=config.Size(f"{side}_ffn_dim"),
            )
            stack.transformer_layer_params_tpl.tr_atten_tpl.atten_tpl.without_bias = _WITHOUT_BIAS

    def Table(self, p: Any) -> Iterator[Entry]:
        for name in ("conv1", "conv2"):
            yield Entry(f"encoder.{name}.w", f"model.encoder.{name}.weight", _FILTERS)
            yield Entry(f"encoder.{name}.b", f"model.encoder.{name}.bias")
        positions = "model.encoder.embed_positions.weight"
        yield Entry("encoder.positions", positions, embeds=True, part=Part.FIRST_ROWS)
        yield Entry("decoder.position_emb.wm", "model.decoder.embed_positions.weight", embeds=True)
        tokens = "model.decoder.embed_tokens.weight"
        yield Entry("decoder.softmax.weight_0", tokens, embeds=True, tied="proj_out.weight")
        for side in ("encoder", "decoder"):
            yield from encoders.Norm(f"{side}.stack.final_ln", f"model.{side}.layer_norm")
            for index in range(p.Get(side).stack.num_layers):
                ours, theirs = f"{side}.stack.x_layers[{index}]", f"model.{side}.layers.{index}"
                yield from encoders.Layer(ours, theirs, _LAYER, _WITHOUT_BIAS)
                if side == "decoder":
                    yield from _CrossAttention(f"{ours}.cross_atten", f"{theirs}.encoder_attn")


def _CrossAttention(ours: str, theirs: str) -> Iterator[Entry]:
    projections = [f"{theirs}.{name}" for name in _PROJECTIONS]
    yield from encoders.Attention(f"{ours}.atten", projections, _WITHOUT_BIAS)
    yield from encoders.Norm(f"{ours}.layer_norm", f"{theirs}_layer_norm")
