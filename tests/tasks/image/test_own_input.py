"""Batches of a user's pictures: their content, order and augmentation."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from lingo.core.base import random_streams
from lingo.core.devices import cluster_factory
from lingo.errors import DataError
from lingo.tasks.image.augmentation import Augmentation
from lingo.tasks.image.own_input import PictureInput
from tests.slow import SlowExcept

# Each picture is flat, at ten times its index. Only Linux has names that are not Unicode.
NAMES = ["a/*.png", "a/[1].tif", "a/new\nline.bmp", "a/猫.png", "b/%20.gif", "b/;#'\".png"]
NAMES.append("b/\udce9.png" if sys.platform == "linux" else "b/é.png")


def _Write(root):
    for index, name in enumerate(NAMES):
        (root / name).parent.mkdir(exist_ok=True)
        Image.new("L", (5 + index, 9), 10 * index).save(root / name)
    return root


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return _Write(tmp_path_factory.mktemp("pictures"))


def _Input(folder, **settings):
    p = PictureInput.Params(data_dir=str(folder), class_names=["b", "a"], data_shape=(8, 6, 3))
    return (
        p.Set(dev_share=0, batch_size=3, random_seed=1, augment=None).Set(**settings).Instantiate()
    )


def _Levels(generator, batches):
    read = [generator.GetPreprocessedInputBatch() for _ in range(batches)]
    return np.concatenate([batch.raw[:, 0, 0, 0] for batch in read]).tolist()


@pytest.mark.parametrize("cache_megabytes", SlowExcept([1, 0], 1))
def test_a_pass_has_each_picture_with_its_label_and_resumes_exactly(folder, cache_megabytes):
    generator = _Input(folder, cache_megabytes=cache_megabytes)
    generator.Seek(0, once=True)
    batches = [generator.GetPreprocessedInputBatch() for _ in range(3)]
    whole = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
    indices = np.int32(whole.raw[:, 0, 0, 0] // 10)
    assert sorted(indices) == list(range(7)) != list(indices)
    assert whole.label.tolist() == [int(NAMES[i][0] == "a") for i in indices]
    assert whole.sample_ids.tolist() == [
        NAMES[i].encode(errors="backslashreplace") for i in indices
    ]
    expected = np.broadcast_to(indices[:, None, None, None] * 10 / 127.5 - 1, (7, 8, 6, 3))
    np.testing.assert_allclose(whole.data, expected, atol=1e-6)

    generator.Seek(0)
    levels = _Levels(generator, 6)
    assert generator.position == 18
    resumed = _Input(folder, cache_megabytes=cache_megabytes, batch_size=2)
    resumed.Seek(9)
    assert _Levels(resumed, 4) == levels[9:17]


def test_a_class_that_the_params_lack_is_refused(folder):
    with pytest.raises(DataError, match=r"its class 'b' is not among input\.class_names"):
        _Input(folder, class_names=["a", "c"], cache_megabytes=0).Summary()


@pytest.mark.slow
def test_a_file_that_goes_bad_during_training_is_named(tmp_path):
    generator = _Input(_Write(tmp_path), cache_megabytes=0)
    assert generator.pixels is None
    (tmp_path / NAMES[3]).write_bytes(b"")
    with pytest.raises(DataError, match=r"猫\.png: it is empty"), generator.ExplainingErrors():
        _Levels(generator, 3)


def _Augment(images, step=0, **settings):
    p = Augmentation.Params(name="augment", shift=0, zoom=0, degrees=0, brightness=0, random_seed=1)
    with random_streams.GlobalStepContext(step):
        return p.Set(**settings).Instantiate().FPropDefaultTheta(tf.constant(images)).numpy()


DOTS = np.zeros([300, 41, 61, 1], np.float32)
DOTS[:, 19:22, 44:47] = 200  # 15 pixels to the right of the middle.


def _Spots(images):
    """Where each picture's light is, as a complex number from its middle."""
    rows, columns = np.mgrid[-20:21, -30:31]
    return (images[..., 0] * (columns + 1j * rows)).sum((1, 2)) / images.sum((1, 2, 3))


@pytest.mark.parametrize(
    ("settings", "measure", "low", "high"),
    [
        ({"shift": 0.1}, lambda x: _Spots(x).real, 15 - 6.1, 15 + 6.1),
        ({"shift": 0.1}, lambda x: _Spots(x).imag, -4.1, 4.1),
        ({"zoom": 0.5}, lambda x: _Spots(x).real, 10, 22.5),
        ({"degrees": 30}, lambda x: np.angle(_Spots(x), deg=True), -30, 30),
        ({"brightness": 0.5}, lambda x: x.max((1, 2, 3)), 100, 255),
        ({"flip": True}, lambda x: _Spots(x).real, -15, 15),
    ],
)
def test_each_augmentation_spans_its_range(settings, measure, low, high):
    values = measure(_Augment(DOTS, **settings))
    assert [values.min(), values.max()] == pytest.approx([low, high], abs=0.03 * (high - low))


def test_augmentation_follows_the_step_and_spares_evaluation():
    dots = DOTS[:4]
    np.testing.assert_array_equal(_Augment(dots), dots)
    np.testing.assert_array_equal(_Augment(dots, 5, shift=0.1), _Augment(dots, 5, shift=0.1))
    assert not np.array_equal(_Augment(dots, 5, shift=0.1), _Augment(dots, 6, shift=0.1))
    with cluster_factory.SetEval(True):
        np.testing.assert_array_equal(_Augment(dots, shift=0.1), dots)
