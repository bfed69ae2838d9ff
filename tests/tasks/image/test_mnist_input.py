import struct

import numpy as np
import pytest
import tensorflow as tf

from lingo.core.runtime import bundles
from lingo.errors import DataError
from lingo.tasks.image import input_generator

IMAGES = np.random.default_rng(0).integers(256, size=(10, 28, 28), dtype=np.uint8)
LABELS = np.arange(10, dtype=np.uint8)[::-1]
ARRAYS = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS}


def Npz(folder):
    np.savez(folder / "mnist.npz", **ARRAYS)
    return {"data_dir": folder}


def Idx(folder):
    for split in ("train", "t10k"):
        for kind, array in (("images", IMAGES), ("labels", LABELS)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
    return {"data_dir": folder}


def Checkpoint(folder):
    bundles.Write(
        folder / "ckpt", {k: v[..., None] if v.ndim > 1 else v for k, v in ARRAYS.items()}
    )
    return {"ckpt": folder / "ckpt"}


@pytest.fixture
def train(tmp_path):
    p = input_generator.MnistTrainInput.Params(batch_size=4, random_seed=5, **Npz(tmp_path))
    return lambda **settings: p.Copy().Set(**settings).Instantiate()


def Ids(generator, batches):
    read = generator.GetPreprocessedInputBatch
    return [int(index) for _ in range(batches) for index in read().sample_ids]


@pytest.mark.parametrize("write", [Npz, Idx, Checkpoint])
def test_the_test_set_comes_once_with_a_padded_last_batch(tmp_path, write):
    generator = input_generator.MnistTestInput.Params(batch_size=4, **write(tmp_path)).Instantiate()
    batches = [generator.GetPreprocessedInputBatch() for _ in range(3)]
    with pytest.raises(tf.errors.OutOfRangeError):
        generator.GetPreprocessedInputBatch()
    rows = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
    ids = rows.sample_ids[:10]
    assert (sorted(ids), list(rows.weight)) == (list(range(10)), [1] * 10 + [0] * 2)
    assert [int(generator.CountExamples(batch)) for batch in batches] == [4, 4, 2]
    assert not any(field[10:].any() for field in rows.Flatten())
    np.testing.assert_array_equal(rows.label[:10], LABELS[ids])
    images = IMAGES[ids, ..., None]
    np.testing.assert_array_equal(rows.raw[:10], images)
    mean, deviation = (f(images, (1, 2, 3), keepdims=True) for f in (np.mean, np.std))
    np.testing.assert_allclose(rows.data[:10], (images - mean) / deviation, atol=1e-5)


def test_each_epoch_has_every_example_once_in_an_order_of_its_own(train):
    epochs = np.reshape(Ids(train(), 10), (4, 10))
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(set(map(tuple, epochs))) == 4
    assert Ids(train(random_seed=6), 5) != list(epochs[:2].flat)


@pytest.mark.parametrize("batch_size", [4, 3])
def test_seeking_equals_reading_on(train, batch_size):
    order, generator = Ids(train(), 9), train(batch_size=batch_size)
    for position in (23, 0, 7, 9, 10, 20):
        generator.Seek(position)
        assert Ids(generator, 3) == order[position : position + 3 * batch_size]
        assert generator.position == position + 3 * batch_size


def test_a_far_position_is_reached_without_reading_up_to_it(train):
    generator = train(batch_size=5)
    generator.Seek(10**15)  # Reading up to here would take years.
    epoch = Ids(generator, 2)
    assert sorted(epoch) == list(range(10))
    generator.Seek(10**15 + 3)
    assert Ids(generator, 1) == epoch[3:8]


def test_evaluation_reads_the_training_set_once(train):
    generator = train(num_samples=8)
    generator.Seek(0, once=True)
    assert sorted(Ids(generator, 2)) == list(range(8))
    with pytest.raises(tf.errors.OutOfRangeError):
        Ids(generator, 1)
    assert generator.Summary().startswith("the first 8 (input.num_samples) of 10 examples")
    assert generator.Fingerprint() != train().Fingerprint()


def test_data_of_another_shape_names_the_param(train):
    with pytest.raises(DataError, match=r"input\.data_shape is \(32, 32, 1\)"):
        Ids(train(data_shape=(32, 32, 1)), 1)


def test_fake_data_has_lingvos_labels(tmp_path):
    prefix = input_generator.FakeMnistData(tmp_path, train_size=1, test_size=6)
    labels = input_generator.MnistTestInput.Params(ckpt=prefix).Instantiate().labels
    assert list(labels) == [3, 6, 2, 9, 9, 4]
