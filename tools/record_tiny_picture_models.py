"""Writes the tiny random encoders of pictures that the tests read, and what they compute.

    PYTHON tools/record_tiny_picture_models.py

PYTHON has torch, torchvision and transformers, and needs no lingo. Each model goes into its own
folder of tests/core/pretrained/tiny, with its image processor. Beside it, `expected.npz` holds what
transformers makes of the files in tiny/pictures: `pixels` after scaling, `embedding` and any
`logits`. Every weight is random, the norms' statistics too, so that none can be left out unnoticed.
"""

# It runs beside transformers, with other libraries than those that mypy finds here.
# mypy: ignore-errors

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

FOLDER = Path(__file__).parents[1] / "tests/core/pretrained/tiny"
PICTURES = {"large.jpg": (150, 211), "small.png": (9, 14), "tall.jpg": (61, 37)}
CLASSES = {0: "ant", 1: "bee", 2: "cat"}

VIT = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "layer_norm_eps": 1e-2}
VIT |= {"patch_size": 4}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1]}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
WIDE = {"height": 16, "width": 24}

# Each has its class, its config's fields, its processor's class, and that one's fields.
MODELS = {
    "vit": (
        "ViTForImageClassification",
        {**VIT, "intermediate_size": 10, "image_size": 16, "id2label": CLASSES},
        "ViTImageProcessor",
        {"size": 16},
    ),
    "dinov2": (
        "Dinov2Model",
        {**VIT, "mlp_ratio": 2, "image_size": 36},
        "BitImageProcessor",
        {"size": {"shortest_edge": 19}, "crop_size": 16, **IMAGENET},
    ),
    "dinov2_gated": (
        "Dinov2ForImageClassification",
        {**VIT, "use_swiglu_ffn": True, "qkv_bias": False, "image_size": 12, "id2label": CLASSES},
        "BitImageProcessor",
        {"size": {"max_height": 16, "max_width": 24}, "crop_size": WIDE},
    ),
    "resnet": (
        "ResNetForImageClassification",
        {**RESNET, "id2label": CLASSES},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, **IMAGENET},
    ),
    "resnet_basic": (
        "ResNetModel",
        {**RESNET, "layer_type": "basic", "downsample_in_first_stage": True},
        "ViTImageProcessor",
        {"size": {"height": 30, "width": 23}, "do_normalize": False},
    ),
}


def WritePictures(folder: Path) -> list[Image.Image]:
    """Blocks of strong colour with noise, whose edges make a cubic filter overshoot."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for name, (height, width) in PICTURES.items():
        blocks = 255 * random.integers(2, size=[5, 5, 3])
        pixels = blocks[np.arange(height) * 5 // height][:, np.arange(width) * 5 // width]
        pixels = (pixels + random.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / name)
    return [Image.open(folder / name) for name in PICTURES]


def Record(name: str, folder: Path, pictures: list[Image.Image]) -> None:
    class_name, fields, processor_name, processor_fields = MODELS[name]
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**fields)).eval()
    torch.manual_seed(0)
    for key, weight in model.state_dict().items():
        if key.endswith("running_var"):
            weight.uniform_(0.002, 2).pow_(2)
        elif weight.is_floating_point():
            is_scale = weight.ndim == 1 and key.endswith(("weight", "lambda1"))
            weight.normal_(float(is_scale), 0.3)
    model.save_pretrained(folder)
    getattr(transformers, processor_name)(**processor_fields).save_pretrained(folder)

    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    raw = processor(pictures, do_rescale=False, do_normalize=False, return_tensors="pt")
    batch = processor(pictures, return_tensors="pt")
    expected = {"pixels": raw.pixel_values.permute(0, 2, 3, 1).to(torch.uint8)}
    outputs = model.base_model(**batch)
    tokens = outputs.last_hidden_state
    if name.startswith("resnet"):
        expected["embedding"] = outputs.pooler_output.flatten(1)
    elif name.startswith("dinov2"):
        expected["embedding"] = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    else:
        expected["embedding"] = tokens[:, 0]
    if model is not model.base_model:
        expected["logits"] = model(**batch).logits
    np.savez_compressed(folder / "expected.npz", **expected)


def main() -> None:
    torch.set_grad_enabled(False)
    for name in ("pictures", *MODELS):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
    pictures = WritePictures(FOLDER / "pictures")
    for name in MODELS:
        Record(name, FOLDER / name, pictures)


if __name__ == "__main__":
    main()
