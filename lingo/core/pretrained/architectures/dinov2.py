"""DINOv2 (Oquab et al., 2024)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lingo.core.pretrained.architecture import Register
from lingo.core.pretrained.architectures.vit import Vit
from lingo.core.pretrained.config import Config
from lingo.core.pretrained.tables import Entry, Layout


def _SwapHalves(x: np.ndarray) -> np.ndarray:
    return np.roll(x, x.shape[-1] // 2, axis=-1)


_GATES_FIRST = Layout(lambda x: _SwapHalves(x.T), lambda x: [_SwapHalves(x).T], transposes=True)
"""The published projection has its gates before its values, and lingo's after them."""


@Register
class Dinov2(Vit):
    """A ViT with layer scales that takes any size. Its head also sees the mean of the patches."""

    MODEL_TYPE = "dinov2"
    CLASSES = ("Dinov2ForImageClassification", "Dinov2Model")
    DEFAULTS = {**Vit.DEFAULTS, "layer_norm_eps": 1e-6, "patch_size": 14, "mlp_ratio": 4}
    PREFIX = "dinov2."
    LAYER = Vit.LAYER._replace(
        attention_norm="norm1", feed_forward=("mlp.fc1", "mlp.fc2"), feed_forward_norm="norm2"
    )

    def HiddenDim(self, config: Config) -> int:
        dim = int(config.Size("hidden_size") * config.Number("mlp_ratio"))
        return (int(dim * 2 / 3) + 7) // 8 * 8 if config.Flag("use_swiglu_ffn") else dim

    def Configure(self, config: Config, p: Any) -> None:
        super().Configure(config, p)
        p.encoder.Set(interpolate_positions=True, layer_scale=True, pool_patches=True)
        if config.Flag("use_swiglu_ffn"):
            p.encoder.activation = "SWISH_GLU"

    def Additions(self, p: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {"use_mask_token": False}, {}  # That token serves only in pretraining.

    def LayerTable(self, encoder: Any, ours: str, theirs: str) -> Iterator[Entry]:
        yield Entry(f"{ours}.self_atten.layer_scale", f"{theirs}.layer_scale1.lambda1")
        yield Entry(f"{ours}.fflayer.layer_scale", f"{theirs}.layer_scale2.lambda1")
        is_gated = encoder.activation == "SWISH_GLU"
        for entry in super().LayerTable(encoder, ours, theirs):
            [name] = entry.theirs
            if is_gated and ".fc1." in name:
                yield Entry(entry.ours, name.replace(".fc1.", ".weights_in."), _GATES_FIRST)
            elif is_gated:
                yield Entry(entry.ours, name.replace(".fc2.", ".weights_out."), entry.layout)
            else:
                yield entry
