"""Pictures in the layouts that the image models read, and ways to read them."""

import functools

import numpy as np
import tensorflow as tf
from PIL import Image

from lingo import model_registry
from lingo.tasks.image import decoding


def Write(folder):
    for index in range(12):
        (parent := folder / "train" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full([8, 8], 20 * index, np.uint8)).save(parent / f"{index}.png")
    return folder


def WriteMnist(folder):
    images = np.random.default_rng(0).integers(256, size=[20, 28, 28], dtype=np.uint8)
    labels = np.arange(20, dtype=np.uint8) % 10
    np.savez(folder / "mnist.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    return folder


def WriteClasses(folder, draw, count=12):
    """Two classes, of the arrays that `draw(class number, random generator)` gives."""
    random = np.random.default_rng(0)
    for index in range(2 * count):
        (parent := folder / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw(index % 2, random)).save(parent / f"{index}.png")
    return folder


def Proposed(location, **input_params):
    """The params of `image.own.Classifier`, with what it derives from the data."""
    p = model_registry.GetParams("image.own.Classifier", "Train")
    p.input.Set(data_dir=str(location), **{"dev_share": 0.0} | input_params)
    for key, value in model_registry.GetClass("image.own.Classifier")().ProposeParams(p):
        p.Set(**{key: value})
    return p


def InGraph(decode):
    """A function of a file's bytes, which runs as it does in an export."""
    graph = tf.function(decode, [tf.TensorSpec([], tf.string)], autograph=False)
    return lambda data: graph(data).numpy()


@functools.cache  # Tracing one takes seconds.
def Decoder(shape, **options):
    return InGraph(lambda data: decoding.Decode(data, shape, decoding.Options(**options)))
