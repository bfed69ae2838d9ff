"""Normalisation, patches and their order."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.errors import DataError
from lingo.tasks.volume import preparation
from lingo.tasks.volume.input_generator import VolumeInput
from lingo.tasks.volume.patches import Augmentation, Volume
from tests.tasks.volume import made_up

STILL = Augmentation(shift=0, warp_share=0, degrees=0, zoom=0, contrast=0, brightness=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return made_up.Write(tmp_path_factory.mktemp("volumes"))


def Input(folder, **params):
    p = VolumeInput.Params(data_dir=str(folder), label_values=[0, 2, 7], dev_share=0)
    return p.Set(patch_shape=(8, 8, 8), **params).Instantiate()


def Patches(generator, position, batches):
    stream = generator.Stream(position, once=False).take(batches)
    return np.concatenate([batch.image for _, batch in stream])


def test_a_patch_follows_from_the_seed_and_its_number_alone(folder):
    options = {"patches_per_visit": 2, "pool_size": 2}
    whole = Patches(Input(folder, **options), 0, 12)
    assert len({patch.tobytes() for patch in whole}) == 24
    later = Input(folder, batch_size=3, cache_megabytes=0, **options)
    np.testing.assert_array_equal(Patches(later, 9, 5), whole[9:])
    assert len(later._volumes) == 2
    tf.random.set_seed(1)
    assert not np.array_equal(Patches(Input(folder, **options), 0, 1), whole[:2])


def test_each_case_is_read_once_for_all_the_patches_of_its_visit(folder, monkeypatch):
    generator, loaded = Input(folder, patches_per_visit=5, pool_size=2, cache_megabytes=0), []
    load = generator._Read
    monkeypatch.setitem(vars(generator), "_Read", lambda x: loaded.append(x.name) or load(x))
    # Stream would read ahead, into the next visit.
    for _, indices in generator.Order(0, once=False).take(30 // generator.params.batch_size):
        for example in generator.examples.Take(indices.numpy()):
            generator.Load(example, 0, once=False)
    assert sorted(loaded) == [f"case_{n}" for n in range(6)] != loaded


def test_every_so_many_cases_are_the_test_set(folder):
    def Names(split):
        return [case.name for case in Input(folder, split=split, test_every=3).examples]

    assert Names("test") == ["case_2", "case_5"]
    assert Names("train") == ["case_0", "case_1", "case_3", "case_4"]


def test_a_share_of_the_patches_is_sure_to_hold_foreground(folder):
    def Hits(share):
        p = VolumeInput.Params(data_dir=str(folder), label_values=[0, 2, 7], dev_share=0)
        p.Set(patch_shape=(2, 2, 2), batch_size=40, augment=None, foreground_share=share)
        _, batch = next(iter(p.Instantiate().Stream(0, once=False)))
        return np.reshape(batch.classes, [40, -1]).any(1).sum()

    assert Hits(0.0) < 30 and Hits(1.0) == 40


def test_a_file_that_is_spoilt_during_the_run_is_named(tmp_path):
    generator = Input(made_up.Write(tmp_path, 1))
    generator.Fingerprint()
    (tmp_path / "imagesTr/case_0.nii.gz").write_bytes(b"")
    with pytest.raises(DataError, match="Case case_0"), generator.ExplainingErrors():
        generator.GetPreprocessedInputBatch()
    generator.Close()


def test_voxels_outside_the_mask_and_the_volume_do_not_count(tmp_path):
    p = VolumeInput.Params(data_dir=str(made_up.WriteTable(tmp_path, 1)), label_values=[0, 2, 7])
    p.Set(num_channels=2, use_mask=True, spacing=(2, 1, 1), patch_shape=(12, 20, 20), margin=1)
    ((_, batch),) = p.Instantiate().Stream(0, once=True)
    assert batch.image.shape == [1, 14, 22, 22, 2]
    _, labels = made_up.Arrays(0)
    counts = np.bincount(batch.classes.numpy().ravel())
    assert counts[:3].tolist() == [(labels[..., :-1] == value).sum() for value in made_up.LABELS]
    assert counts[preparation.IGNORED] == 12 * 20 * 20 - 16 * 14 * 7


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_rare_classes_are_sampled_as_often_as_common_ones(share):
    classes = np.zeros([30, 30, 30], np.uint8)
    classes[:4, :4, :4], classes[29, 20, 9] = 1, 2
    volume = Volume(np.zeros([30, 30, 30, 1], np.float32), classes, np.ones(3))
    random = np.random.default_rng(0)
    found = [volume.Patch((3, 3, 3), 0, share, None, random)[1].max() for _ in range(400)]
    shares = np.bincount(found, minlength=3) / 400
    np.testing.assert_allclose(shares, [1 - share, share / 2, share / 2], atol=0.06)


def Positions(augment, seed, spacing=(1.0, 1.0, 3.0)):
    """A patch of a volume whose channels are each voxel's position in millimetres."""
    indices = np.moveaxis(np.indices([31] * 3), 0, 3)
    classes = np.zeros([31] * 3, np.uint8)
    classes[15, 15, 15] = 1
    volume = Volume(((indices + 1) * spacing).astype(np.float32), classes, np.array(spacing))
    return volume.Patch((5, 5, 5), 2, 1.0, augment, np.random.default_rng(seed))


def Steps(image):
    return np.array([np.diff(image, axis=axis)[3, 3, 3] for axis in range(3)])


def test_rotation_is_rigid_in_millimetres_and_turns_labels_with_the_image():
    image, classes = Positions(STILL.Copy().Set(warp_share=1, degrees=30), 0)
    steps = Steps(image)
    np.testing.assert_allclose(steps @ steps.T, np.diag([1, 1, 9]), atol=1e-4)
    assert np.abs(steps - np.diag([1, 1, 3])).max() > 0.1
    nearest = np.rint(image[2:-2, 2:-2, 2:-2] / [1, 1, 3])
    np.testing.assert_array_equal(classes, (nearest == 16).all(axis=3))


@pytest.mark.parametrize(
    ("change", "measure", "low", "high"),
    [
        ({"warp_share": 1, "zoom": 0.2}, lambda x: Steps(x)[0, 0], 0.8, 1.2),
        ({"flip_axes": [1]}, lambda x: Steps(x).trace(), 3, 5),
        ({"shift": 0.5}, lambda x: x[4, 4, 4, 0], 14, 18),
        ({"contrast": 0.3}, lambda x: Steps(x)[0, 0], 0.7, 1.3),
        ({"brightness": 2}, lambda x: x[4, 4, 4, 0], 14, 18),
    ],
)
def test_each_change_spans_its_range(change, measure, low, high):
    seen = [measure(Positions(STILL.Copy().Set(**change), seed)[0]) for seed in range(20)]
    assert low - 1e-4 <= min(seen) and max(seen) <= high + 1e-4
    assert np.ptp(seen) > 0.6 * (high - low)
