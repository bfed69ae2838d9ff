"""DistilBERT (Sanh et al., 2019)."""

from __future__ import annotations

from typing import Any

from lingo.core.pretrained.architecture import Register
from lingo.core.pretrained.architectures import bert, encoders
from lingo.core.pretrained.config import ACTIVATIONS, Config

_EPSILON = 1e-12


@Register
class DistilBert(bert.Bert):
    """BERT without segments, under other names. Sinusoidal positions are stored as a table too."""

    MODEL_TYPE = "distilbert"
    CLASSES = bert.ClassesOf("DistilBert")
    DEFAULTS = {
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "dim": 768,
        "hidden_dim": 3072,
        "n_layers": 6,
        "n_heads": 12,
        "activation": "gelu",
    }
    PREFIX = "distilbert."
    NOT_WEIGHTS = r"^(vocab_\w+|qa_outputs)\.|\.position_ids$"
    NUM_LAYERS = "n_layers"
    LAYERS = "transformer.layer"
    LAYER_NAMES = encoders.LayerNames(
        ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        "sa_layer_norm",
        ("ffn.lin1", "ffn.lin2"),
        "output_layer_norm",
    )
    POOLER = "pre_classifier"

    def CountWeights(self, config: Config) -> int:
        width = config.Size("dim")
        rows = config.Size("vocab_size") + config.Size("max_position_embeddings") + width
        layer = encoders.CountLayer(width, config.Size("hidden_dim"))
        return rows * width + config.Size("n_layers") * layer

    def Configure(self, config: Config, p: Any) -> None:
        encoders.ConfigureStack(
            p.stack,
            config,
            activation=config.Choice("activation", ACTIVATIONS),
            epsilon=_EPSILON,
            norm_first=False,
            layers="n_layers",
            width="dim",
            heads="n_heads",
            hidden_dim=config.Size("hidden_dim"),
        )
        p.Set(
            vocab_size=config.Size("vocab_size"),
            num_positions=config.Size("max_position_embeddings"),
            first_position=0,
            num_segments=0,
            ln_tpl=encoders.NormParams(_EPSILON),
            pooler_activation="RELU",
        )
