"""Scans as they come: in any container, padded, on other scales, and in published layouts."""

import json
import runpy
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import scipy.ndimage
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from lingo import model_registry
from lingo.core import json_text
from lingo.core.nested_map import NestedMap
from lingo.core.params import ParamsError, settings, text
from lingo.errors import DataError, UserError
from lingo.runs import experiment
from lingo.tasks.volume import geometry, intensities, layouts, nifti, preparation
from lingo.tasks.volume.cases import Case, Scan
from lingo.tasks.volume.input_generator import VolumeInput
from lingo.tasks.volume.layers import BaseNetwork
from lingo.tasks.volume.model import Segmenter
from tests.docs import pages
from tests.tasks import catalogues
from tests.tasks.volume import made_up
from tests.tasks.volume.made_up import AFFINE, Save

IMAGE, LABELS = made_up.Arrays(0)
UPRIGHT = np.eye(4)


def Plan(folder, **overrides):
    """The params that `volume.own.UNet` takes from a folder."""
    p = model_registry.GetParams("volume.own.UNet", "Train")
    overrides |= {"data_dir": str(folder), "dev_share": 0}
    given = [settings.Setting(f"input.{key}", repr(x), "test") for key, x in overrides.items()]
    for setting in given:
        text.Override(p, setting)
    experiment.Derive(model_registry.GetClass("volume.own.UNet")(), p, given, {})
    return p.input


def Write(folder, cases, description=None):
    """Each case is an image and its labels, and perhaps their affine."""
    for number, (image, labels, *affine) in enumerate(cases):
        Save(folder / f"imagesTr/c{number:02}_0000.nii", image, *affine or [UPRIGHT])
        Save(folder / f"labelsTr/c{number:02}.nii", labels, *affine or [UPRIGHT])
    if description:
        (folder / "dataset.json").write_text(json.dumps(description, ensure_ascii=False), "utf-8")
    return folder


def AsScan(image, labels=None, mask=None):
    grid = nifti.Grid(nibabel.Nifti1Image(image, UPRIGHT).header)
    return Scan(image.astype(np.float32).reshape(*grid.shape, -1), labels, mask, grid)


def Prepared(image, p):
    return preparation.Image(AsScan(image), p)[0][..., 0]


class Thresholds(BaseNetwork):
    """Gives bright voxels the second class and dark ones the third, as `made_up` does."""

    def FProp(self, theta, image):
        logits = tf.concat([0 * image + 1.5, image + 0.5, -image - 0.5], -1)
        return NestedMap(logits=logits[..., : self.params.output_dim], maps=NestedMap())


def Task(p):
    p = Segmenter.Params(name="task", input=p, network=Thresholds.Params(), write_probs=True)
    return p.Instantiate()


def Predict(task, path):
    """The line that `--mode=predict` gives, with its files loaded."""
    (line,) = task.CreatePredictHandler().Predict(
        [Case("a", (path,))], lambda _, image: task.LabelWindows(tf.constant(image))
    )
    for key in ("output", "probs"):
        line[key].write(path.with_name(f"{key}.nii"))
        line[key] = nibabel.load(path.with_name(f"{key}.nii"), mmap=False)
    return line


@pytest.fixture(scope="module")
def mri(tmp_path_factory):
    return Task(Plan(made_up.Write(tmp_path_factory.mktemp("mri"), 3)))


# Containers.


def InUnits(name, per_millimetre):
    image = nibabel.Nifti1Image(IMAGE, np.diag([*[per_millimetre] * 3, 1]) @ AFFINE)
    image.header.set_xyzt_units(name)
    return image


def WithForms(qform, sform, voxels=IMAGE):
    image = nibabel.Nifti1Image(voxels, None)
    image.set_qform(qform, None if qform is None else "scanner")
    image.set_sform(sform, None if sform is None else "aligned")
    return image


CONTAINERS = {
    "int16": nibabel.Nifti1Image(np.rint(IMAGE * 5000).astype(np.int16), AFFINE),
    "slope and intercept": nibabel.Nifti1Image(IMAGE, AFFINE, dtype=np.int16),
    "another scale": nibabel.Nifti1Image(IMAGE.astype(float) * 1e-6 - 3, AFFINE),
    "another orientation": nibabel.as_closest_canonical(nibabel.Nifti1Image(IMAGE, AFFINE)),
    "metres": InUnits("meter", 1e-3),
    "microns": InUnits("micron", 1e3),
    "qform": WithForms(AFFINE, None),
    "sform": WithForms(None, AFFINE),
    "trailing axes": nibabel.Nifti2Image(IMAGE[..., None, None], AFFINE),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_the_same_scan_in_another_container_gets_the_same_labels(mri, tmp_path, container):
    container.to_filename(tmp_path / "a.nii.gz")
    line = Predict(mri, tmp_path / "a.nii.gz")
    expected = nibabel.as_closest_canonical(nibabel.Nifti1Image(LABELS, AFFINE))
    found = np.squeeze(nibabel.as_closest_canonical(line["output"]).dataobj)
    np.testing.assert_array_equal(found, expected.dataobj)
    assert line["millilitres"]["7"] == pytest.approx((LABELS == 7).sum() * 2 / 1000)


def test_labels_in_another_container_than_their_image_lie_over_it(tmp_path):
    registered = AFFINE + 20 * np.eye(4, k=3)
    WithForms(AFFINE, registered).to_filename(tmp_path / "image.nii")
    for labels in (
        WithForms(AFFINE, None, LABELS),
        nibabel.as_closest_canonical(nibabel.Nifti1Image(LABELS, registered)),
        nibabel.Nifti1Image(np.where(LABELS, LABELS, np.nan), registered),
        nibabel.Nifti1Image(LABELS.astype(np.float32), registered, dtype=np.uint8),
    ):
        labels.to_filename(tmp_path / "labels.nii")
        scan = Case("a", (tmp_path / "image.nii",), tmp_path / "labels.nii").Read()
        np.testing.assert_array_equal(scan.labels, LABELS)


def test_a_foreground_of_255_is_one_class_and_is_not_mixed_with_1(tmp_path):
    cases = [(IMAGE + n, np.uint8(255) * (LABELS == 2)) for n in range(2)]
    p = Plan(Write(tmp_path, cases, {"labels": {"background": 0, "spleen": 1}}))
    assert (p.label_values, p.label_names) == ([0, 255], {"spleen": [255]})
    Write(tmp_path, [(IMAGE, LABELS // 7)])
    with pytest.raises(DataError, match=r"c00.nii marks its foreground with 1, and .*c01.nii with"):
        Plan(tmp_path)
    assert not Plan(tmp_path, label_values=[0, 1, 255], use_dataset_json=False).label_names


# Padding and range.


@pytest.mark.parametrize("fill", [0, np.nan, -1000])
def test_a_margin_changes_no_label_and_is_background(mri, tmp_path, fill):
    margins = [(30, 30), (0, 7), (3, 0)]
    line = Predict(mri, Save(tmp_path / "a.nii", np.pad(IMAGE, margins, constant_values=fill)))
    np.testing.assert_array_equal(line["output"].dataobj, np.pad(LABELS, margins))
    assert line["probs"].dataobj[0, 0, 0].tolist() == [1, 0, 0]


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=3))
def test_any_layers_of_padding_are_cut_off(layers):
    image = core = IMAGE[:3, :4, :2, None]
    for before, after, fill in layers:
        image = np.pad(
            image, [(before, after), (after, 0), (1, before), (0, 0)], constant_values=fill
        )
    np.testing.assert_array_equal(image[geometry.ContentBox(image)], core)


def test_a_blank_scan_has_no_foreground(mri, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_Normalised", lambda values, *_: values + 9)
    line = Predict(mri, Save(tmp_path / "a.nii", 0 * IMAGE))
    assert line["millilitres"] == {"2": 0, "7": 0}


def test_noisy_air_around_the_tissue_does_not_change_its_scale():
    random, p = np.random.default_rng(0), VolumeInput.Params()
    head = random.rayleigh(2, (30, 30, 30))
    head[5:25, 5:25, 5:25] = random.normal(100, 30, (20, 20, 20))
    close, wide = Prepared(head[4:26, 4:26, 4:26], p), Prepared(head, p)
    np.testing.assert_allclose(wide[4:26, 4:26, 4:26], close, atol=0.05)


@pytest.fixture(scope="module")
def cropped(tmp_path_factory):
    """A task whose training cases have no air round them."""
    return Task(Plan(Write(tmp_path_factory.mktemp("cropped"), map(made_up.Cropped, range(3)))))


NOISES = {
    "faint": lambda random, shape: random.rayleigh(2, shape),
    "strong": lambda random, shape: random.rayleigh(30, shape),
    "signed": lambda random, shape: random.normal(0, 12, shape),
    "smooth": lambda random, shape: scipy.ndimage.gaussian_filter(random.rayleigh(8, shape), 1),
    "specks": lambda random, shape: 90 * (random.random(shape) < 0.004),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_a_margin_of_noise_changes_no_probability(cropped, tmp_path, noise):
    image = made_up.Cropped(7)[0]
    wide = noise(np.random.default_rng(0), np.add(image.shape, (12, 5, 8))).astype(np.float32)
    wide[6:-6, :-5, 4:-4] = image
    plain = Predict(cropped, Save(tmp_path / "a.nii", image, UPRIGHT))["probs"].get_fdata()
    line = Predict(cropped, Save(tmp_path / "a.nii", wide, UPRIGHT))
    np.testing.assert_array_equal(line["probs"].dataobj[6:-6, :-5, 4:-4], plain)
    assert line["probs"].dataobj[0, 0, 0].tolist() == [1, 0, 0]


def test_air_is_kept_if_the_training_cases_had_it(ct):
    assert ct.trim_air_to is None and ct.seen.air_share == 1


def test_ct_loses_a_margin_of_air_but_not_of_tissue_that_is_darker_than_bone(tmp_path):
    cases = [(x - 60, labels) for x, labels in map(made_up.Cropped, range(3))]
    p = Plan(Write(tmp_path, cases, {"modality": {"0": "CT"}}))
    image = cases[0][0]
    wide = np.random.default_rng(0).normal(-1000, 10, np.add(image.shape, 8))
    wide[4:-4, 4:-4, 4:-4] = image
    np.testing.assert_array_equal(Prepared(wide, p), Prepared(image, p))
    image[2:-2, 2:-2, 2:-2] = 900
    assert Prepared(image, p).shape == image.shape


def test_air_that_cannot_be_cut_off_is_refused(cropped, tmp_path):
    corners = scipy.ndimage.rotate(made_up.Cropped(7)[0], 30, order=1)
    small = np.random.default_rng(0).rayleigh(2, (20, 20, 16))
    small[5:15, 5:15, 4:12] = made_up.Cropped(7)[0][:10, :10, :8]
    for image in (corners, small):
        with pytest.raises(DataError, match="% of it is as dark as air, but at most"):
            Predict(cropped, Save(tmp_path / "a.nii", image, UPRIGHT))


def Tilted(axis, degrees):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler(axis, degrees, degrees=True).as_matrix()
    return turn @ AFFINE


@pytest.mark.parametrize("axis", "xyz")
def test_a_scan_may_be_tilted_as_far_as_the_training_patches_were(mri, tmp_path, axis):
    line = Predict(mri, Save(tmp_path / "a.nii", IMAGE, Tilted(axis, -11)))
    np.testing.assert_array_equal(line["output"].dataobj, LABELS)
    with pytest.raises(DataError, match="Case a: its affine tilts its axes 35 degrees further"):
        Predict(mri, Save(tmp_path / "a.nii", IMAGE, Tilted(axis, 35)))


def test_tilt_is_measured_from_that_of_the_training_cases(tmp_path):
    task = Task(Plan(Write(tmp_path, [(IMAGE, LABELS, Tilted("x", 30))])))
    stored = nibabel.as_closest_canonical(nibabel.Nifti1Image(IMAGE, Tilted("x", 35)))
    assert Predict(task, Save(tmp_path / "a.nii", stored.get_fdata(), stored.affine))["millilitres"]
    for degrees, phrase in ((0, "30 degrees"), (-30, "60 degrees")):
        with pytest.raises(DataError, match=phrase):
            Predict(task, Save(tmp_path / "a.nii", IMAGE, Tilted("x", degrees)))


def test_an_array_is_refused_since_it_has_no_grid(mri):
    with pytest.raises(UserError, match=r"arrays\[0\]: .*which way its axes run.*Nifti1Image"):
        mri.CreatePredictHandler().ReadArray(IMAGE, "arrays[0]")


def test_padding_that_holds_labels_is_kept(tmp_path):
    image, labels = np.pad(IMAGE, 2), np.pad(LABELS, 2)
    assert Plan(Write(tmp_path, [(image, labels)])).patch_shape == (16, 16, 8)
    labels[0] = 2
    assert not Plan(Write(tmp_path, [(image, labels)])).trim_padding


def test_padding_is_kept_for_one_class_of_one_case(tmp_path):
    cases = [(np.pad(IMAGE + n, 2), np.pad(LABELS, 2)) for n in range(3)]
    cases[0][1][0, 0, 0] = 2
    assert not Plan(Write(tmp_path, cases)).trim_padding


def test_air_is_kept_if_one_case_has_a_drain_in_it(tmp_path):
    cases = [made_up.Cropped(number) for number in range(21)]
    air = np.random.default_rng(0).rayleigh(2, (8, 20, 16)).astype(np.float32)
    image, labels = (
        np.concatenate([cases[0][0], air]),
        np.pad(cases[0][1], [(0, 8), (0, 0), (0, 0)]),
    )
    image[20:26, 9:11, 7:9] = 220
    assert Plan(Write(tmp_path, [(image, labels), *cases[1:]])).trim_air_to
    labels[20:26, 9:11, 7:9] = 9
    p, scan = Plan(Write(tmp_path, [(image, labels)])), AsScan(image, labels)
    classes = preparation.TrainingClasses(scan, preparation.Image(scan, p)[1], p)
    assert np.count_nonzero(classes == p.label_values.index(9)) == 6 * 2 * 2
    assert p.seen.air_share < 0.5  # A scan that is mostly air is still refused.


UNLIKE = {
    "metres without units": (IMAGE, AFFINE / [1000, 1000, 1000, 1], "spans 0.016x0.016x0.014 mm"),
    "microns without units": (IMAGE, AFFINE * [1000, 1000, 1000, 1], "units in its header"),
    "thick slices": (IMAGE[::4], AFFINE * [4, 1, 1, 1], "voxels are 2x4x1 mm.* 2x1x1 at most"),
    "large voxels": (IMAGE[::3, ::3, ::3], AFFINE * [3, 3, 3, 1], "voxels are 6x3x3 mm"),
    "a wide view": (np.tile(IMAGE, (1, 3, 1)), AFFINE, "16x16x42 mm.*crop it"),
    "one slice": (IMAGE[:, :, 3:4], AFFINE, "give more of the scan"),
    "CT": (np.where(LABELS, -1000, IMAGE), AFFINE, "Hounsfield units of CT"),
}


@pytest.mark.parametrize(("image", "affine", "phrase"), UNLIKE.values(), ids=UNLIKE)
def test_a_scan_unlike_the_training_cases_is_refused(mri, tmp_path, image, affine, phrase):
    with pytest.raises(DataError, match=f"Case a: .*{phrase}.*input.seen:None"):
        Predict(mri, Save(tmp_path / "a.nii", image, affine))


def test_the_ranges_can_be_overruled(mri, tmp_path):
    task = Task(mri.volumes.params.Copy().Set(seen=None))
    line = Predict(task, Save(tmp_path / "a.nii", np.tile(IMAGE, (1, 3, 1))))
    np.testing.assert_array_equal(line["output"].dataobj, np.tile(LABELS, (1, 3, 1)))


@pytest.mark.parametrize("forms", [(None, None), (AFFINE * [-1, 1, 1, 1], AFFINE)])
def test_a_header_that_cannot_tell_left_from_right_is_refused(mri, tmp_path, forms):
    WithForms(*forms).to_filename(tmp_path / "a.nii")
    with pytest.raises(DataError, match="does not tell left from right"):
        Predict(mri, tmp_path / "a.nii")


def test_a_training_case_in_other_units_is_refused(tmp_path):
    Write(tmp_path, [(IMAGE + n, LABELS, np.diag([x, x, x, 1])) for n, x in enumerate([1, 0.1, 1])])
    with pytest.raises(DataError, match=r"^Case c01: .*0.1x0.1x0.1 mm, but most cases have 1x1x1"):
        Plan(tmp_path)


# Intensities.


def Ct(seed=0, tissue=40):
    """Air, a body, a labelled organ at 150 HU and a bone."""
    image, labels = np.full((20, 20, 12), -1000.0), np.zeros((20, 20, 12), np.uint8)
    image[3:17, 3:17], image[5:9, 5:9, 3:9], image[12:14, 12:14] = tissue, 150, 900
    labels[5:9, 5:9, 3:9] = 1
    noise = np.random.default_rng(seed).normal(0, 5, image.shape)
    return np.rint(image + noise).astype(np.int16), labels


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    return Plan(Write(tmp_path_factory.mktemp("ct"), map(Ct, range(3))))


def test_ct_is_recognised_and_keeps_its_absolute_values(ct):
    assert ct.modalities == ["CT"]
    image, labels = Ct()
    prepared = Prepared(image, ct)
    # The organ's 150 HU are in the middle of a range of 200, which maps to -2 to 2.
    np.testing.assert_allclose(prepared[labels == 1], (image[labels == 1] - 150) / 50, atol=0.03)
    np.testing.assert_array_equal(
        Prepared(Ct(tissue=300)[0], ct)[labels == 1], prepared[labels == 1]
    )
    assert prepared[0, 0, 0] < prepared[4, 4, 0] < prepared[5, 5, 5] < prepared[12, 12, 0]


@pytest.mark.parametrize(("value", "label"), [(2500, 2), (30000, 2), (-850, 2)])
def test_a_class_of_metal_or_lung_does_not_squeeze_soft_tissue(ct, tmp_path, value, label):
    cases = [Ct(seed) for seed in range(3)]
    for image, labels in cases:
        image[12:14, 5:7], labels[12:14, 5:7] = value, label
    image, labels = cases[0]
    prepared, is_soft = Prepared(image, Plan(Write(tmp_path, cases))), abs(image) < 200
    np.testing.assert_array_equal(prepared[is_soft], Prepared(image, ct)[is_soft])
    assert abs(prepared[12, 5, 0] - prepared[12, 12, 0]) > 1.5 and abs(prepared).max() < 15


def test_a_class_that_holds_some_metal_keeps_its_contrast(tmp_path):
    image, labels = Ct()
    image[6, 6, 3:9] = 3000
    prepared = Prepared(image, Plan(Write(tmp_path, [(image, labels)])))
    # 140 to 740 HU map to -2 to 2. The organ is at 150, and the body, at 40, is below that range.
    contrast = np.median(prepared[labels == 1]) - np.median(prepared[3:5, 3:17])
    assert contrast == pytest.approx(2 * (1 + np.log(400 / 300)) - 290 / 150, abs=0.02)


def WithCorners(image, fill):
    image = image.copy()
    image[:2, :2] = image[-2:, -2:] = fill
    return image


@pytest.mark.parametrize(("offset", "fill"), [(1024, -1024), (0, -3024), (1024, -3024)])
def test_ct_with_an_offset_or_a_scanners_padding_is_the_same(ct, tmp_path, offset, fill):
    plain, other = WithCorners(Ct()[0], -1024), WithCorners(Ct()[0], fill) + offset
    np.testing.assert_array_equal(Prepared(other, ct), Prepared(plain, ct))
    assert Predict(Task(ct), Save(tmp_path / "a.nii", other, UPRIGHT))["millilitres"]["1"]


@pytest.mark.parametrize("offsets", [(0, 1024, 0), (1024, 0, 1024), (1024, 1024, 1024)])
def test_training_cases_with_an_offset_give_the_same_scale(ct, tmp_path, offsets):
    cases = [(Ct(n)[0] + offset, Ct(n)[1]) for n, offset in enumerate(offsets)]
    p = Plan(Write(tmp_path, cases, {"modality": {"0": "CT"}}))
    np.testing.assert_array_equal(Prepared(Ct()[0], p), Prepared(Ct()[0], ct))


@pytest.mark.parametrize(
    "rescale",
    [lambda x: (x.clip(-160, 240) + 160) * 0.6375, lambda x: x / 1000, lambda x: x * 10.0],
    ids=["a window of 8 bits", "thousandths", "tenfold"],
)
def test_ct_on_another_scale_is_refused(ct, tmp_path, rescale):
    image = rescale(Ct()[0])
    with pytest.raises(DataError, match="Absolute values matter in CT"):
        Predict(Task(ct), Save(tmp_path / "a.nii", image, UPRIGHT))
    with pytest.raises(DataError, match=r"^Case c02: .*Absolute values matter in CT"):
        Plan(Write(tmp_path / "data", [Ct(1), Ct(2), (image, Ct()[1])]))


def test_an_mri_among_the_cases_of_ct_is_refused(tmp_path):
    mri = np.abs(Ct()[0] + 1000) // 2
    with pytest.raises(DataError, match=r"^Case c02: .*another modality"):
        Plan(Write(tmp_path, [Ct(1), Ct(2), (mri, Ct()[1])], {"modality": {"0": "CT"}}))


def test_ct_that_is_cropped_to_within_the_body_is_taken_as_it_is(ct, tmp_path):
    whole = Ct(tissue=-90)[0]
    inside = whole[3:17, 3:17]
    np.testing.assert_array_equal(Prepared(inside, ct), Prepared(whole, ct)[3:17, 3:17])
    Predict(Task(ct), Save(tmp_path / "a.nii", inside, UPRIGHT))


@pytest.mark.parametrize(
    ("lesion", "spot", "expected"),
    [(20, 5, 19 / 4), (20, 17, 19 / 16), (5, 20, 1 / (1 + np.log(19 / 4)))],
)
def test_a_small_lesion_stays_unlike_a_harmless_spot(tmp_path, lesion, spot, expected):
    """Above the tissue's 1, the scale is linear up to the lesion and logarithmic beyond."""
    image, labels = np.random.default_rng(0).normal(1, 0.1, [48] * 3), np.zeros([48] * 3, np.uint8)
    image[5:8, 5:8, 5:8], image[30:33, 30:33, 30:33], labels[5:8, 5:8, 5:8] = lesion, spot, 1
    p = Plan(Write(tmp_path, [(image.astype(np.float32), labels)]))
    prepared = Prepared(image, p)
    ratio = prepared[6, 6, 6] / prepared[31, 31, 31]
    assert ratio == pytest.approx(expected, rel=0.01)
    clipped = Prepared(image, p.Set(clip_outliers=True))
    assert clipped[6, 6, 6] == clipped[31, 31, 31]


@pytest.mark.parametrize(
    ("modality", "unit", "overrides", "expected"),
    [
        ("PET", 1, {}, (0, 2)),
        ("ADC", 300, {}, (0, 2)),
        ("T1 map", 300, {"quantitative": ["T1 map"]}, (0, 2)),
        ("PET", 5000, {}, (0, 2)),  # In becquerels.
        ("PET", 1, {"quantitative": []}, None),  # As in an older run.
    ],
)
def test_a_quantitative_scan_keeps_its_values(tmp_path, modality, unit, overrides, expected):
    """A spot of 6 in tissue of 2 is a lesion, and one of 3 in tissue of 1 is not."""
    image, labels = np.random.default_rng(0).normal(1, 0.05, [12] * 3), np.zeros([12] * 3, np.uint8)
    image[4:7, 4:7, 4:7], labels[4:7, 4:7, 4:7] = 3, 1
    cases = [(np.float32(unit * image), 0 * labels), (np.float32(2 * unit * image), labels)]
    p = Plan(Write(tmp_path, cases, {"modality": {"0": modality}}), **overrides)
    harmless, lesion = (Prepared(own, p)[5, 5, 5] for own, _ in cases)
    assert (harmless, lesion) == pytest.approx(expected or (lesion, lesion), abs=1e-3)


@pytest.mark.parametrize(("lesions_follow_gain", "modality"), [(False, "quantitative"), (True, "")])
def test_the_labels_show_whether_an_unnamed_scan_is_quantitative(
    tmp_path, lesions_follow_gain, modality
):
    cases = []
    for gain in np.linspace(1, 2.5, 8):
        image = gain * np.random.default_rng(0).normal(1, 0.05, [12] * 3)
        labels = np.zeros([12] * 3, np.uint8)
        image[4:7, 4:7, 4:7], labels[4:7, 4:7, 4:7] = 6 * gain if lesions_follow_gain else 6, 1
        cases.append((np.float32(image), labels))
    p = Plan(Write(tmp_path, cases))
    assert p.modalities == [modality]
    first, last = (Prepared(cases[index][0], p)[5, 5, 5] for index in (0, -1))
    assert first == pytest.approx(last, rel=0.02)


def test_pet_in_two_units_is_refused(tmp_path):
    image, labels = np.random.default_rng(0).normal(1, 0.05, [12] * 3), np.zeros([12] * 3, np.uint8)
    image[4:7, 4:7, 4:7], labels[4:7, 4:7, 4:7] = 3, 1
    cases = [(np.float32(unit * image), labels) for unit in (5000, 6000, 1)]
    with pytest.raises(DataError, match="Give all the scans in one unit"):
        Plan(Write(tmp_path, cases, {"modality": {"0": "PET"}}))


def test_each_channel_is_normalised_within_the_mask():
    image, mask = np.stack([IMAGE, 1e6 * IMAGE - 5], 3), np.ones(IMAGE.shape, bool)
    mask[-1], image[-1] = False, 1e9 * image[-1]
    p = VolumeInput.Params()
    prepared, _ = preparation.Image(AsScan(image, mask=mask), p)
    for channel in range(2):
        np.testing.assert_allclose(prepared[:-1, ..., channel], Prepared(IMAGE[:-1], p), atol=1e-5)
    assert not prepared[-1].any() and not Prepared(0 * IMAGE + 4, p).any()
    windowed = Prepared(IMAGE, p.Set(intensity_window=(2.5, 3.5)))
    np.testing.assert_allclose(windowed, np.clip(4 * (IMAGE - 3), -2, 2), atol=1e-5)


def test_the_opposite_contrast_is_refused(mri, tmp_path, monkeypatch):
    path = Save(tmp_path / "a.nii", 10 - IMAGE)
    with pytest.raises(DataError, match="channel 0 is bright where the training cases were dark"):
        Predict(mri, path)
    with pytest.raises(AssertionError, match="Unusual contrast"):
        RunScript(mri, path, monkeypatch)


def test_cases_that_share_no_layout_set_no_limit_on_it(tmp_path):
    cases = [(IMAGE, LABELS), (IMAGE + 1, LABELS), (IMAGE[::-1], LABELS[::-1])]
    assert Plan(Write(tmp_path, cases)).seen.layouts == [[]]


@pytest.mark.parametrize("same_histogram", [False, True])
def test_swapped_channels_are_refused(tmp_path, same_histogram):
    def TwoContrasts(number):
        image, labels = made_up.Arrays(number, (16, 16, 8))
        skewed = np.random.default_rng(number).exponential(size=image.shape)
        other = image.swapaxes(0, 1) if same_histogram else np.float32(skewed**2)
        return np.stack([image, other], -1), labels

    task = Task(Plan(Write(tmp_path / "data", map(TwoContrasts, range(3)))))
    image = TwoContrasts(3)[0]
    assert Predict(task, Save(tmp_path / "a.nii", image, UPRIGHT))["millilitres"]["7"]
    with pytest.raises(DataError, match="its channels 0 and 1 each have"):
        Predict(task, Save(tmp_path / "a.nii", image[..., ::-1], UPRIGHT))


def RunScript(task, path, monkeypatch):
    """The `probs` of the manual's script, with the live task in place of ONNX Runtime."""
    path.with_name("model.json").write_text(json_text.ToJson(task.ServingMetadata()), "utf-8")
    session = SimpleNamespace(run=lambda _, feeds: [task.LabelWindows(**feeds)["probs"].numpy()])
    monkeypatch.setattr("onnxruntime.InferenceSession", lambda _: session)
    monkeypatch.setattr("sys.argv", ["", path.parent, path, path.with_name("labels.nii")])
    path.with_name("label.py").write_text(pages.Block("volumes.md", "onnxruntime"), "utf-8")
    return runpy.run_path(str(path.with_name("label.py")))["probs"]


def test_the_manuals_script_prepares_ct_and_mri_as_predict_does(ct, cropped, tmp_path, monkeypatch):
    for task, image in ((Task(ct), WithCorners(Ct(9)[0], -3024)), (cropped, made_up.Cropped(9)[0])):
        path = Save(tmp_path / "a.nii", image, np.diag([1.3, 0.8, 1.5, 1]))
        expected = Predict(task, path)["probs"].get_fdata()
        np.testing.assert_allclose(RunScript(task, path, monkeypatch), expected, atol=1e-5)


def test_the_manuals_script_stops_where_predict_does_more(ct, cropped, tmp_path, monkeypatch):
    image = made_up.Cropped(9)[0]
    noisy = np.concatenate([image, np.random.default_rng(0).rayleigh(30, (20, 20, 1))], 2)
    for task, voxels, affine, phrase in (
        (Task(ct), Ct()[0] + 1024, UPRIGHT, "Unusual dark_0"),
        (cropped, noisy, UPRIGHT, "margin of air"),
        (cropped, image, Tilted("y", 35) @ np.linalg.inv(AFFINE), "Unusual tilts"),
    ):
        with pytest.raises(AssertionError, match=phrase):
            RunScript(task, Save(tmp_path / "a.nii", voxels, affine), monkeypatch)


# Thin and rare labels.


def test_resampling_keeps_thin_labels_and_does_not_thicken_others():
    labels = np.zeros([24] * 3, np.uint8)
    labels[0], labels[12:18, 6:12, 3:9], labels[21, 21, 21] = 1, 1, 2
    p = VolumeInput.Params(label_values=[0, 1, 2], spacing=(3, 3, 3))
    scan = AsScan(labels, labels)
    frame = geometry.Frame(scan.grid, p.spacing)
    expected = np.zeros([8] * 3)
    expected[4:6, 2:4, 1:3] = 1
    nearest = preparation.TrainingClasses(scan, frame, p.Copy().Set(keep_thin_labels=False))
    np.testing.assert_array_equal(nearest, expected)
    expected[0], expected[7, 7, 7] = 1, 2
    np.testing.assert_array_equal(preparation.TrainingClasses(scan, frame, p), expected)


def test_the_spacing_is_no_coarser_than_a_thin_class(tmp_path):
    sheet = LABELS.copy()
    sheet[:, :, 0] = 9
    thick = [(IMAGE + n, LABELS, np.diag([1, 1, 3, 1])) for n in (1, 2)]
    Write(tmp_path, [(IMAGE, sheet, np.diag([1, 1, 1.5, 1])), *thick])
    assert Plan(tmp_path).spacing == (1, 1, 1.5)
    assert Plan(tmp_path, keep_thin_labels=False).spacing == (1, 1, 3)


@pytest.mark.parametrize(("share", "repeats"), [(0.25, 3), (0, 1)])
def test_the_case_of_a_rare_class_is_visited_more_often(tmp_path, share, repeats):
    Write(tmp_path, [(IMAGE + n, LABELS % 7 if n else LABELS) for n in range(12)])
    order = Plan(tmp_path, rare_class_share=share, batch_size=11 + repeats).Instantiate().Order
    _, epoch = next(iter(order(0, once=False)))
    assert np.bincount(epoch).tolist() == [repeats] + [1] * 11


# dataset.json.

DECATHLON = {"modality": {"0": "MRI"}, "labels": {"0": "background", "2": "肝", "7": "cyst"}}
NNUNET = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "肝": 2, "cyst": "7"}}


def Score(task):
    metrics = task.CreateDecoderMetrics()
    ((_, batch),) = task.volumes.Stream(0, once=True)
    ((_, line),) = task.PostProcessDecodeOut(NestedMap(case=batch.case.numpy()), metrics)
    return {name: metric.value for name, metric in metrics.items()}, line, metrics["dice"]


@pytest.mark.parametrize("description", [DECATHLON, NNUNET])
def test_names_from_dataset_json_reach_scores_and_predictions(tmp_path, description):
    Write(tmp_path / "Task01", [(IMAGE, LABELS)], description)
    task = Task(Plan(tmp_path))
    assert "1 channel(s) (MRI), labels [0, 2, 7] (肝, cyst)" in task.volumes.Summary()
    assert "Passing over" not in task.volumes.Summary()
    figures, line, table = Score(task)
    assert figures["dice_肝"] == figures["dice_2"] == 1 and line["labels"]["7"]["name"] == "cyst"
    assert table.Reports()["cases.csv"].splitlines()[1] == "c00,2,1.0000,1.0000,1.0000,0.0000,肝"
    names = Predict(task, Save(tmp_path / "a.nii", IMAGE, UPRIGHT))["label_names"]
    assert names == {"2": "肝", "7": "cyst"}


def test_regions_are_scored_whole_and_the_ignore_label_counts_nowhere(tmp_path):
    labels = np.where(LABELS == 7, 2, LABELS)  # The network calls these 7.
    labels[:, :, :4], labels[0, 0, 7] = 8, 7
    named = {"background": 0, "kidney": [2, 7], "tumour": [7], "ignore": 8}
    p = Plan(Write(tmp_path, [(IMAGE, labels)], {"labels": named, "regions_class_order": [2, 7]}))
    assert p.label_values == [0, 2, 7]
    task = Task(p)
    figures, _, _ = Score(task)
    count = np.count_nonzero(LABELS[:, :, 4:])
    assert figures["dice_kidney"] == pytest.approx(2 * count / (2 * count + 1))
    assert (figures["dice_tumour"], figures["dice"]) == (0, figures["dice_2"] / 2)
    ((_, batch),) = task.volumes.Stream(0, once=True)
    assert np.count_nonzero(batch.classes != preparation.IGNORED) == 16 * 14 * 4


def test_the_modality_of_each_channel_chooses_its_scale(tmp_path):
    image = np.stack([IMAGE, IMAGE], 3)
    p = Plan(Write(tmp_path, [(image, LABELS)], {"modality": {"1": "noNorm", "0": "T2"}}))
    first, second = (preparation.Image(AsScan(x), p)[0] for x in (image, image + 0.1))
    np.testing.assert_allclose(first[..., 0], second[..., 0], atol=1e-4)
    assert (second[..., 1] > first[..., 1] + 0.1).all()


def test_cases_listed_for_validation_are_the_dev_set(tmp_path):
    made_up.Write(made_up.Write(tmp_path, 3), 1, ("imagesVa", "labelsVa"), shape=(9, 9, 8))
    for folder in ("imagesVa", "labelsVa"):
        (tmp_path / folder / "case_0.nii.gz").rename(tmp_path / folder / "other.nii.gz")
    listed = [{"label": "./labelsVa/other.nii.gz"}, {"label": "./labelsTr/case_1.nii.gz"}]
    (tmp_path / "dataset.json").write_text(json.dumps({"validation": listed}))
    assert [x.name for x in catalogues.Sets(VolumeInput, tmp_path)["dev"]] == ["case_1", "other"]


def test_the_only_case_of_a_class_is_not_held_out(tmp_path):
    Write(tmp_path, [made_up.Arrays(seed) for seed in range(6)])
    drawn = catalogues.Sets(VolumeInput, tmp_path, dev_share=0.1)["dev"][0].name
    Save(tmp_path / f"labelsTr/{drawn}.nii", np.where(LABELS, 9, 0).astype(np.uint8), UPRIGHT)
    sets = catalogues.Sets(VolumeInput, tmp_path, dev_share=0.1)
    assert drawn in [x.name for x in sets["train"]] and len(sets["dev"])


def test_a_lesion_that_few_cases_have_is_scored(tmp_path):
    Write(tmp_path, [(IMAGE + n, LABELS * (n < 3)) for n in range(20)])
    for seed in range(4):
        held_out = catalogues.Sets(VolumeInput, tmp_path, split_seed=seed)["dev"]
        assert {x.name for x in held_out} & {"c00", "c01", "c02"}


def test_dataset_json_pairs_files_and_lists_test_cases(tmp_path):
    made_up.Write(tmp_path, 3)
    pairs = [
        {"image": f"imagesTr/case_{n}.nii.gz", "label": f"labelsTr/label{9 - n}.nii.gz"}
        for n in range(3)
    ]
    for pair in pairs:
        (tmp_path / pair["image"].replace("images", "labels")).rename(tmp_path / pair["label"])
    (tmp_path / "dataset.json").write_text(json.dumps({"training": pairs[:2], "test": pairs[2:]}))
    [case] = catalogues.Sets(VolumeInput, tmp_path)["test"]
    assert case.files[:2] == tuple(str(tmp_path / file) for file in pairs[2].values())


def test_a_margin_with_the_ripples_of_a_spline_is_neither_content_nor_tissue():
    tissue = np.random.default_rng(0).normal(100, 30, [16, 16, 16])
    image = scipy.ndimage.shift(np.pad(tissue, 8), 0.3, order=3)
    for part in geometry.ContentBox(image[..., None]):
        assert 4 <= part.start <= 8 and 24 <= part.stop <= 28
    assert intensities.MeanAndDeviation(image.ravel())[0] == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ('{"labels": {"0": "background", "2": "liver"}}', r"hold \[7\], which .* does not name"),
        ('{"modality": {"0": "T1", "1": "T2"}}', "names 2 channel.*have 1"),
        ('{"file_ending": ".nrrd"}', "file_ending .nrrd"),
        ('{"labels": {"liver": "two"}}', "not as the Decathlon"),
        ('{\n"labels": }', "line 2, is not JSON"),
    ],
)
def test_a_dataset_json_that_does_not_fit_is_refused(tmp_path, content, phrase):
    (Write(tmp_path, [(IMAGE, LABELS)]) / "dataset.json").write_text(content)
    with pytest.raises(DataError, match=phrase):
        Plan(tmp_path)


@pytest.mark.parametrize("name", ["left kidney", "kidney_right", "Lung_L", "kidneyLeft"])
def test_a_label_on_one_side_is_not_mirrored(name):
    p = VolumeInput.Params(label_names={"bright cleft": [1]})
    p.augment.flip_axes = [0]
    p.Instantiate()
    with pytest.raises(ParamsError, match=f"{name}' is on one side"):
        p.Set(label_names={name: [1]}).Instantiate()


def test_nnunets_only_channel_gives_its_name_to_the_case(tmp_path):
    (case,) = layouts.Unlabelled(Save(tmp_path / "liver_7_0000.nii.gz", IMAGE), 1)
    assert case.name == "liver_7"
