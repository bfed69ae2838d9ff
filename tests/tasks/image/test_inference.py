"""Each registered image model, served, against the same model run eagerly."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from lingo import model_registry
from lingo.core import cluster_factory
from lingo.core.nested_map import NestedMap
from lingo.core.serving import export, litert
from lingo.core.serving.live_model import LiveModel
from lingo.tasks.image import mnist_files

IMAGES = mnist_files.Load(None, "x_test", "y_test")[0][:5]


def Pair(params, folder, served=None, **options):
    """An eager model whose every variable is random, and a served one with the same values."""
    model, random = params.Instantiate(), np.random.default_rng(1)
    for name, variable in model.NetworkVariables().items():
        values = random.normal(0, 0.1, variable.shape)
        variable.assign(1 + values if "variance" in name else values)
    live = LiveModel(served or params, **options)
    live.Load(folder, {name: x.numpy() for name, x in model.NetworkVariables().items()})
    return model, live


def Standardized(images):
    axes = {"axis": (1, 2, 3), "keepdims": True}
    return ((images - images.mean(**axes)) / images.std(**axes)).astype(np.float32)


def Logits(task, images):
    with cluster_factory.SetEval(True):
        return task.ComputePredictions(task.theta, NestedMap(data=Standardized(images))).logits


def Png(image):
    Image.fromarray(image[..., 0]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.slow
def test_lenet_is_served_by_its_averages_in_float32_without_xla(tmp_path):
    params = model_registry.GetParams("image.mnist.LeNet5", "Train")
    params.input.data_dir = str(tmp_path / "gone")
    params.task.batch_norm, params.train.ema_decay = True, 0.9
    trained = params.Copy()
    trained.task.Set(jit_compile=True, fprop_dtype=tf.bfloat16).fc_tpl.fprop_dtype = tf.float16
    model, live = Pair(params, tmp_path, trained)
    expected = Logits(model.GetTask(), IMAGES).numpy()

    assert not export.Export(live, tmp_path, "litert")["unchecked"]
    loaded = tf.saved_model.load(str(tmp_path / export.SAVED_MODEL))
    names = [variable.name for variable in loaded.variables]
    assert "lenet5/fc/w/var/ExponentialMovingAverage:0" in names
    assert "lenet5/fc/w/var:0" not in names
    serve, pixels = loaded.signatures, IMAGES.astype(np.float32)
    for outputs in (
        serve["serving_default"](image_bytes=tf.constant([*map(Png, IMAGES)])),
        serve["pixels"](pixels=pixels),
        litert.Open(tmp_path / "export/model.tflite")("pixels", {"pixels": pixels}),
    ):
        np.testing.assert_allclose(outputs["logits"], expected, atol=1e-5 * abs(expected).max())
        np.testing.assert_array_equal(outputs["prediction"], expected.argmax(1))
    one = serve["default"](normalized_image=Standardized(IMAGES)[0])
    np.testing.assert_allclose(one["probs"], tf.nn.softmax(expected[0]), atol=1e-5)


@pytest.mark.slow
def test_several_tasks_prefix_their_subgraphs(tmp_path):
    params = model_registry.GetParams("image.mnist.DigitAndParity", "Train")
    model, live = Pair(params, tmp_path)
    export.Export(live, tmp_path, "litert")
    run = litert.Open(tmp_path / "export/model.tflite")
    for name in ("digit", "parity"):
        logits = run(f"{name}/pixels", {"pixels": IMAGES.astype(np.float32)})["logits"]
        np.testing.assert_allclose(logits, Logits(model.GetTask(name), IMAGES), atol=1e-5)
    assert list(LiveModel(params, "parity").functions) == ["encoded", "pixels", "default"]


@pytest.mark.slow
def test_the_gan_draws(tmp_path):
    model, live = Pair(model_registry.GetParams("image.mnist.Gan", "Train"), tmp_path)
    export.Export(live, tmp_path, "litert")
    loaded = tf.saved_model.load(str(tmp_path / export.SAVED_MODEL))
    assert {variable.name.split("/")[1] for variable in loaded.variables} == {"generator"}
    task, noise = model.GetTask(), np.random.default_rng(2).normal(size=(4, 32)).astype(np.float32)
    with cluster_factory.SetEval(True):
        expected = (task.generator.FProp(task.theta.generator, noise) + 1) * 127.5
    pixels = litert.Open(tmp_path / "export/model.tflite")("default", {"noise": noise})["pixels"]
    assert pixels == pytest.approx(expected.numpy(), abs=1e-3)
    first, other, again = live.Run("encoded", {"seeds": [7, 8, 7]})["image_bytes"]
    assert first == again != other
    assert Image.open(io.BytesIO(first)).size == (28, 28)
