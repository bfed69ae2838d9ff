"""From a file's grid, through windows, and back."""

import itertools

import nibabel
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from lingo.core.nested_map import NestedMap
from lingo.tasks.volume import geometry, labelling, nifti, planning
from lingo.tasks.volume.cases import Case
from lingo.tasks.volume.input_generator import VolumeInput
from lingo.tasks.volume.layers import BaseNetwork
from lingo.tasks.volume.model import Segmenter
from tests.tasks.volume import made_up

UNEVEN = np.array([[0, -1.3, 0, 9], [0, 0, 2.9, -4], [0.7, 0, 0, 1], [0, 0, 0, 1]])


def Grid(shape, affine):
    return nifti.Grid(nibabel.Nifti1Image(np.zeros(shape, np.uint8), affine).header)


def Sizes(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@given(Sizes(1, 11), Sizes(3, 8), st.floats(0, 0.6), st.integers(0, 2))
def test_windows_of_the_identity_return_the_volume(size, shape, overlap, margin):
    image = np.random.default_rng(0).normal(size=(*size, 2)).astype(np.float32)
    middle = tuple(slice(margin, margin + n) for n in shape)
    out = labelling.Slide(image, lambda x: {"y": x[middle]}, shape, overlap=overlap, margin=margin)
    np.testing.assert_allclose(out["y"], image, atol=1e-5)


def test_windows_that_disagree_leave_no_stripe(caplog, monkeypatch):
    monkeypatch.setattr(labelling, "_LINE_SECONDS", -1)
    caplog.set_level("INFO", "lingo")
    votes = itertools.cycle([0.0, 1.0])

    def Vote(x):
        return {"y": np.full_like(x, next(votes))}

    line = labelling.Slide(np.zeros([96, 1, 1, 1]), Vote, (32, 1, 1), overlap=0.5)["y"].ravel()
    assert line.min() == 0 and line.max() > 0.99
    assert np.abs(np.diff(line)).max() < 0.11  # A plain average would jump by 0.5.
    assert "Volume: 4 of 5 windows." in caplog.text


class Identity(BaseNetwork):
    map_dims = property(lambda self: {"image": 3})

    def FProp(self, theta, image):
        return NestedMap(logits=image, maps=NestedMap(image=image))


@pytest.mark.parametrize(
    ("spacing", "overlap", "count"),
    [
        ((1.3, 2.9, 0.7), 0.25, 2 * 2 * 3),
        ((1.3, 2.9, 0.7), 0.5, 2 * 2 * 4),
        ((1.3, 2.9 / 3, 0.7 / 3), 0.25, 2 * 5 * 9),
    ],
    ids=["own", "more overlap", "finer"],
)
def test_an_identity_network_returns_a_volume_with_uneven_spacing_unchanged(
    tmp_path, spacing, overlap, count
):
    image = np.random.default_rng(0).uniform(-2, 2, (37, 41, 29, 3)).astype(np.float32)
    image[np.ptp(np.sort(image)[..., 1:], axis=3) < 1e-3] = [0, 1, -1]  # No ties.
    source = made_up.Save(tmp_path / "in.nii", image, UNEVEN)
    p = VolumeInput.Params(num_channels=3, label_values=[0, 2, 7], patch_shape=(32, 24, 16))
    p.Set(spacing=spacing, intensity_window=(-2, 2))  # This window maps each value to itself.
    p = Segmenter.Params(name="task", input=p, network=Identity.Params(), feature_maps=["image"])
    task, seen = p.Set(window_overlap=overlap).Instantiate(), []

    def Run(subgraph, image):
        seen.append(image.shape)
        return task.LabelWindows(tf.constant(image))

    (result,) = task.CreatePredictHandler().Predict([Case("a", (source,))], Run)
    assert seen == [(1, 32, 24, 16, 3)] * count
    for key, expected in (("image", image), ("output", np.take([0, 2, 7], image.argmax(axis=3)))):
        result[key].write(tmp_path / f"{key}.nii")
        written = nibabel.load(tmp_path / f"{key}.nii")
        np.testing.assert_array_equal(written.affine, nibabel.load(source).affine)
        np.testing.assert_allclose(written.get_fdata(), expected, rtol=0, atol=1e-6)


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_every_orientation_enters_upright_and_leaves_as_it_was(order, signs):
    affine = np.eye(4)
    affine[:3, :3] = (np.diag([1.0, 2.0, 3.0]) * signs)[list(order)]
    voxels = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    frame = geometry.Frame(Grid(voxels.shape, affine))
    expected = nibabel.as_closest_canonical(nibabel.Nifti1Image(voxels, affine))
    np.testing.assert_array_equal(frame.FromFileGrid(voxels), expected.dataobj)
    np.testing.assert_allclose(frame.spacing, expected.header.get_zooms())
    np.testing.assert_array_equal(frame.ToFileGrid(frame.FromFileGrid(voxels)), voxels)


@pytest.mark.parametrize("size", [5, 10, 45])
def test_resampling_moves_nothing(size):
    def Positions(count):
        return (np.arange(count) + 0.5) / count

    inner = slice(1, -1)  # The ends have neighbours on one side only.
    np.testing.assert_allclose(
        geometry.Resample(Positions(20), [size])[inner], Positions(size)[inner], atol=1e-9
    )


def test_shrinking_does_not_alias():
    np.testing.assert_allclose(geometry.Resample(np.tile([1.0, 0, 0], 8), [8])[1:-1], 1 / 3)


@given(Sizes(1, 600), st.tuples(*[st.floats(0.2, 8)] * 3))
def test_proposed_patches_suit_the_proposed_strides(shape, spacing):
    multiples = np.prod(planning.Strides(shape, spacing, 3), axis=0)
    patch = np.array(planning.PatchShape(shape, spacing, multiples, 64**3))
    assert not (patch % multiples).any() and 0 < patch.prod() <= 64**3
    assert (patch <= np.add(shape, multiples / 2)).all()
