"""A model's `preprocessor_config.json`, to the params of `PretrainedPictures` and back."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from lingo.core import pretrained
from lingo.core.params import ParamsError
from lingo.core.pretrained import config as configs
from lingo.errors import DataError
from lingo.tasks.image import resampling

FILE = "preprocessor_config.json"

_FILTERS: dict[int, resampling.Filter] = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_COMMON = {"do_resize": True, "do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {**_COMMON, "resample": 2, "size": 224},
    "ConvNext": {**_COMMON, "resample": 3, "size": 384, "crop_pct": 0.875},
    "Bit": {
        **_COMMON,
        "resample": 3,
        "size": 224,
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}
"""What each of transformers' processors takes for a field that the file leaves out."""
_FAMILIES = {
    f"{family}{suffix}": family
    for family in _DEFAULTS
    for suffix in ("ImageProcessor", "ImageProcessorFast", "FeatureExtractor")
}
_FAMILY_OF_MODEL_TYPE = {"vit": "ViT", "dinov2": "Bit", "resnet": "ConvNext"}
_UNCROPPED_FROM = 384  # From this size on, ConvNeXt's processor stretches and does not crop.


class Preprocessing(NamedTuple):
    """How a model's makers prepare a picture. The last five are params of `PretrainedPictures`."""

    frame: tuple[int, int]
    """The height and width that the network gets."""
    shortest_side: int | None
    keep_proportions: bool
    resample: resampling.Filter
    mean: tuple[float, ...]
    std: tuple[float, ...]


def Read(published: pretrained.PretrainedModel) -> Preprocessing:
    """Reads a model's preprocessing. A field that lingo cannot follow is refused by name."""
    path = published.folder / FILE
    if not path.is_file():
        raise DataError(
            f"{published.source} has no {FILE}, which says how to scale and normalise a picture. "
            "Save its image processor there too, with save_pretrained."
        )
    values = configs.ReadJson(path)
    family = _Family(pretrained.Config(values, path), published.architecture.MODEL_TYPE)
    config = pretrained.Config(values, path, _DEFAULTS[family])
    config.Require("do_resize", True)
    config.Require("do_rescale", True)
    config.Require("rescale_factor", 1 / 255)
    config.Require("do_pad", False)
    if (resample := _FILTERS.get(config.Size("resample"))) is None:
        config.Refuse("resample", "lingo has only 2, which is bilinear, and 3, which is bicubic")
    mean, std = _PerChannel(config, "image_mean"), _PerChannel(config, "image_std")
    if not config.Flag("do_normalize"):
        mean, std = (0.0,) * 3, (1.0,) * 3
    if min(std) <= 0:
        config.Refuse("image_std", "must be above 0")
    if not (framing := _Framing(config, family)):
        config.Refuse("size", "lingo has only a height and a width, or a shortest_edge with a crop")
    return Preprocessing(*framing, resample, mean, std)


def _Family(config: pretrained.Config, model_type: str) -> str:
    for key in ("image_processor_type", "feature_extractor_type"):
        if config.Get(key):
            return config.Choice(key, _FAMILIES)
    return _FAMILY_OF_MODEL_TYPE.get(model_type) or config.Choice("image_processor_type", _FAMILIES)


def _Framing(
    config: pretrained.Config, family: str
) -> tuple[tuple[int, int], int | None, bool] | None:
    """Returns `frame`, `shortest_side` and `keep_proportions`, or None if they cannot say it."""
    size = _Sizes(config, "size", is_square=family == "ViT")
    crop = _Sizes(config, "crop_size", is_square=True) if config.Flag("do_center_crop") else {}
    frame = (crop["height"], crop["width"]) if crop.keys() == {"height", "width"} else None
    if family == "ConvNext" and size.keys() == {"shortest_edge"} and not crop:
        side = size["shortest_edge"]
        scaled = int(side / config.Number("crop_pct")) if side < _UNCROPPED_FROM else None
        return (side, side), scaled, False
    if family != "ConvNext":
        if size.keys() == {"height", "width"} and crop in ({}, size):
            return (size["height"], size["width"]), None, False
        if frame and size.keys() == {"shortest_edge"}:
            return frame, size["shortest_edge"], False
        if frame and size == {"max_height": frame[0], "max_width": frame[1]}:
            return frame, None, True
    return None


def _Sizes(config: pretrained.Config, key: str, is_square: bool) -> dict[str, int]:
    """Reads a field of sizes as a dict. Older files have one number in place of an object."""
    if not isinstance(config.Get(key), dict):
        names = ("height", "width") if is_square else ("shortest_edge",)
        return dict.fromkeys(names, config.Size(key))
    section = config.Section(key)
    return {name: section.Size(name) for name, value in section.values.items() if value is not None}


def _PerChannel(config: pretrained.Config, key: str) -> tuple[float, ...]:
    value = config.Get(key)
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(type(x) in (int, float) and math.isfinite(x) for x in values):
        config.Refuse(key, "must be a number for each of red, green and blue")
    return tuple(map(float, values))


def Write(p: Any) -> bytes:
    """The file with which transformers prepares a picture as an input with these params does."""
    if p.canvas or p.dim_level:
        raise ParamsError(
            "transformers has no image processor that does what input.canvas or input.dim_level "
            "does. Export a SavedModel instead."
        )
    height, width, _ = p.data_shape
    frame = size = {"height": height, "width": width}
    if p.shortest_side:
        size = {"shortest_edge": p.shortest_side}
    elif p.keep_proportions:  # Cropping to a larger frame pads with black.
        size = {"max_height": height, "max_width": width}
    fields = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "size": size,
        "resample": next(number for number, name in _FILTERS.items() if name == p.resample),
        "do_center_crop": True,
        "crop_size": frame,
        "image_mean": p.mean,
        "image_std": p.std,
    }
    return (json.dumps(fields, indent=2) + "\n").encode()
