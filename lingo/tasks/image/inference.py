"""How image classifiers are served: their subgraphs, and their handler for picture files."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from lingo.core.base import tensors
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.model.task import BaseTask, Subgraphs
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.image import decoding, pictures

_PICTURE_CHANNELS = (1, 3)


def ClassifierSubgraphs(task: BaseTask) -> Subgraphs:
    """`encoded` and `pixels`, for batches, and Lingvo's `default`, for one preprocessed image."""
    shape, placeholder = _ImageShape(task), tf.compat.v1.placeholder
    subgraphs = {}
    if shape[2] in _PICTURE_CHANNELS:
        with tf.name_scope("encoded"):
            encoded = placeholder(tf.string, [None], "image_bytes")
            decode = getattr(task.input_generator, "DecodePicture", None)
            decode = decode or functools.partial(decoding.Decode, shape=shape)
            decoded = tf.map_fn(
                lambda one: tf.cast(decode(one), tf.float32),
                encoded,
                fn_output_signature=tf.TensorSpec(shape, tf.float32),
            )
            fetches = _FromPixels(task, decoded)
            subgraphs["encoded"] = (fetches, {"image_bytes": encoded})
    with tf.name_scope("pixels"):
        pixels = placeholder(tf.float32, [None, *shape], "pixels")
        subgraphs["pixels"] = (_FromPixels(task, pixels), {"pixels": pixels})
    with tf.name_scope("default"):
        image = placeholder(tf.float32, shape, "normalized_image")
        batched = _Classify(task, image[None])
        fetches = {key: batched[key][0] for key in ("logits", "probs", "prediction")}
        subgraphs["default"] = (fetches, {"normalized_image": image})
    return subgraphs


def _ImageShape(task: BaseTask) -> tuple[int, ...]:
    p = task.input_generator.params
    shape = tuple(p.Get("data_shape")) if "data_shape" in p else ()
    if len(shape) != 3 or not all(shape):
        raise ParamsError(
            f"To serve {task.path}, input.data_shape must be (height, width, channels)."
        )
    return shape


def _FromPixels(task: BaseTask, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
    generator = task.input_generator
    preprocess = getattr(generator, "_Preprocess", tf.identity)
    fetches = _Classify(task, preprocess(pixels))
    if "class_names" in generator.params:
        names = list(generator.params.Get("class_names"))
        fetches["label"] = tf.gather(names, fetches["prediction"])
    return fetches


def _Classify(task: BaseTask, data: tf.Tensor) -> dict[str, tf.Tensor]:
    logits = tensors.Widen(task.ComputePredictions(task.theta, NestedMap(data=data)).logits)
    return {"logits": logits, "probs": tf.nn.softmax(logits), "prediction": tf.argmax(logits, 1)}


def ClassifierExample(task: BaseTask, subgraph: str, size: int) -> dict[str, Any]:
    """Feeds of `size` made-up pictures: patches of colour, more like real ones than noise is."""
    height, width, channels = _ImageShape(task)
    coarse = np.random.default_rng(size).normal(128, 128, (size, 7, 7, channels))
    rows, columns = (np.arange(n) * 7 // n for n in (height, width))
    images = coarse[:, rows][:, :, columns].clip(0, 255).astype(np.uint8)
    if subgraph == "encoded":
        return {"image_bytes": [_Png(image) for image in images]}
    return {"pixels": images} if subgraph == "pixels" else {}


def _Png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return file.getvalue()


class PictureHandler(PredictHandler):
    """Gives each picture's `label`, which is its class's name or else its number."""

    def __init__(self, task: BaseTask) -> None:
        if (channels := _ImageShape(task)[2]) not in _PICTURE_CHANNELS:
            raise ParamsError(f"{task.path} takes {channels} channels, which no picture file has.")
        p = task.input_generator.params
        self._reading_version = p.Get("reading_version") if "reading_version" in p else 2

    def Accepts(self, path: Path) -> bool:
        return pictures.IsPicture(path)

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        yield str(path), pictures.Read(path, self._reading_version)

    def ReadArray(self, array: np.ndarray, name: str) -> bytes:
        return pictures.FromArray(array, name)

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        # An array of dtype S would drop a file's trailing zero bytes.
        fetches = run("encoded", image_bytes=np.array(examples, object))
        labels = fetches.get("label", fetches["prediction"])
        for label, probs in zip(labels, fetches["probs"], strict=True):
            yield {"label": label, "probability": probs.max()}
