"""Reading cases: what is ordinary, and what is named before training."""

import gzip
import shutil
import sys

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingo import model_registry
from lingo.errors import DataError, UserError
from lingo.tasks.volume import layouts, nifti
from lingo.tasks.volume.cases import Case
from lingo.tasks.volume.input_generator import VolumeInput
from tests.tasks import catalogues
from tests.tasks.volume import made_up
from tests.tasks.volume.made_up import AFFINE, Save

IMAGE, LABELS = made_up.Arrays(0)


def Check(folder, **params):
    p = VolumeInput.Params(data_dir=str(folder), label_values=list(made_up.LABELS))
    return p.Set(**params).Instantiate().Fingerprint()


def Cases(folder, **params):
    sets = catalogues.Sets(VolumeInput, folder, **{"dev_share": 0} | params)
    return {split: [Case.FromFiles(x.name, x.files) for x in own] for split, own in sets.items()}


def Names(sets):
    return {split: [case.name for case in cases] for split, cases in sets.items()}


def With(voxels, value):
    changed = voxels.astype(np.float32)
    changed[3, 2, 1] = value
    return changed


def Cut(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def FlipChecksum(path):
    data = bytearray(path.read_bytes())
    data[-6] ^= 1
    path.write_bytes(data)


FAULTS = {
    "shape": ("labelsTr", lambda p: Save(p, LABELS[1:]), "shape is 15x14x8, not 16x14x8"),
    "affine": ("labelsTr", lambda p: Save(p, LABELS, AFFINE + np.eye(4, k=3)), "affine differs"),
    "infinite": ("imagesTr", lambda p: Save(p, With(IMAGE, np.inf)), "(3, 2, 1), that are inf"),
    "all nan": ("imagesTr", lambda p: Save(p, IMAGE * np.nan), "all NaN"),
    "huge": ("imagesTr", lambda p: Save(p, IMAGE.astype(float) * 1e300), "infinite"),
    "nan label": ("labelsTr", lambda p: Save(p, With(LABELS, np.nan)), "NaN"),
    "fraction": ("labelsTr", lambda p: Save(p, With(LABELS, 1.5)), "whole numbers, such as 1.5"),
    "new label": ("labelsTr", lambda p: Save(p, With(LABELS, 9)), "has the labels [9]"),
    "one-hot": ("labelsTr", lambda p: Save(p, np.stack([LABELS] * 2, 3)), "has 2 channels"),
    "image as label": ("labelsTr", lambda p: Save(p, (IMAGE * 1e4).round()), "not an image"),
    "channels": ("imagesTr", lambda p: Save(p, np.stack([IMAGE] * 2, 3)), "has 2 channel(s)"),
    "complex": ("imagesTr", lambda p: Save(p, IMAGE.astype(np.complex64)), "complex"),
    "truncated": ("imagesTr", lambda p: Cut(p, 0.6), "truncated"),
    "no trailer": ("imagesTr", lambda p: Cut(p, 0.9995), "truncated"),
    "checksum": ("imagesTr", FlipChecksum, "damaged"),
    "empty": ("labelsTr", lambda p: Cut(p, 0), "not a NIfTI volume"),
}


@pytest.mark.parametrize(("folder", "spoil", "phrase"), FAULTS.values(), ids=FAULTS)
def test_a_fault_names_its_case_and_file(tmp_path, folder, spoil, phrase):
    path = made_up.Write(tmp_path, 2) / folder / "case_1.nii.gz"
    Check(tmp_path)
    spoil(path)
    with pytest.raises(DataError) as error:
        Check(tmp_path)
    assert all(part in str(error.value) for part in ("Case case_1:", str(path), phrase)), error


def test_all_faults_are_named_together(tmp_path):
    made_up.Write(tmp_path, 4)
    (tmp_path / "labelsTr/case_0.nii.gz").unlink()
    (tmp_path / "imagesTr/case_1.nii.gz").unlink()
    Cut(tmp_path / "imagesTr/case_3.nii.gz", 0.5)
    with pytest.raises(DataError, match=r"(?s)3 faults.*1.* no image.*0.* no label.*3.*truncated"):
        Check(tmp_path)


def test_the_case_that_lacks_a_channel_is_the_one_named(tmp_path):
    made_up.Write(tmp_path, 3, channels=2)
    Save(tmp_path / "imagesTr/case_0.nii.gz", IMAGE)
    p = model_registry.GetParams("volume.own.UNet", "Train")
    p.input.data_dir = str(tmp_path)
    proposals = model_registry.GetClass("volume.own.UNet")().ProposeParams(p)
    assert next(proposals) == ("input.num_channels", 2)
    with pytest.raises(DataError, match=r"^Case case_0: .* has 1 channel\(s\), but .* is 2"):
        Check(tmp_path, num_channels=2)


def test_a_header_that_claims_too_much_or_has_no_size_is_refused(tmp_path):
    path = Save(tmp_path / "a.nii", IMAGE)
    for field, value, phrase in (("dim", [3, *[30000] * 7], "crop it"), ("srow_x", 0, "no size")):
        header = nibabel.Nifti1Image(IMAGE, AFFINE).header
        header[field] = value
        path.write_bytes(header.binaryblock + path.read_bytes()[348:])
        with pytest.raises(DataError, match=phrase):
            nifti.Read(path)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return Save(tmp_path_factory.mktemp("sound") / "a.nii", IMAGE[:4, :3, :2])


@pytest.mark.filterwarnings("ignore")
@given(st.dictionaries(st.integers(0, 351), st.integers(0, 255), max_size=12), st.integers(0, 900))
def test_any_damage_is_a_data_error_or_harmless(sound, changes, length):
    data, path = bytearray(sound.read_bytes()), sound.with_name("damaged.nii")
    for offset, byte in changes.items():
        data[offset] = byte
    path.write_bytes(data[: 900 - length])
    try:
        voxels, grid = nifti.Read(path, np.float32)
    except DataError as error:
        assert str(path) in str(error)
    else:
        assert voxels.shape[:3] == grid.shape and not np.isinf(voxels).any() and grid.spacing.all()


def test_other_ways_to_save_a_case_read_alike(tmp_path):
    scaled = nibabel.Nifti1Image(LABELS.astype(np.float32), AFFINE, dtype=np.int16)
    scaled.to_filename(tmp_path / "scaled.nii")
    nibabel.Nifti2Image(IMAGE, AFFINE).to_filename(tmp_path / "second.nii")
    in_metres = nibabel.Nifti1Image(IMAGE, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    in_metres.header.set_xyzt_units("meter")
    in_metres.to_filename(tmp_path / "metres.nii")
    unpacked = Save(tmp_path / "unpacked.nii.gz", IMAGE)
    unpacked.write_bytes(gzip.decompress(unpacked.read_bytes()))
    for image, label in (
        (Save(tmp_path / "a.nii", IMAGE[..., None]), Save(tmp_path / "b.nii", LABELS[..., None])),
        (unpacked, Save(tmp_path / "float.nii", LABELS.astype(float), AFFINE * (1 + 1e-6))),
        (tmp_path / "second.nii", tmp_path / "scaled.nii"),
        (tmp_path / "metres.nii", tmp_path / "b.nii"),
    ):
        scan = Case("a", (image,), label).Read()
        np.testing.assert_array_equal(scan.image, IMAGE[..., None])
        np.testing.assert_array_equal(scan.labels, LABELS)
        np.testing.assert_allclose(scan.grid.affine, AFFINE, atol=1e-5)


def test_results_keep_the_inputs_shape_and_forms_but_not_its_scaling(tmp_path):
    source = nibabel.Nifti1Image(IMAGE[..., None], None, dtype=np.int16)
    source.set_qform(AFFINE, "scanner")
    source.header["cal_max"] = 900
    source.to_filename(tmp_path / "in.nii")
    nifti.Read(tmp_path / "in.nii")[1].Write(tmp_path / "out.nii.gz", LABELS)
    out = nibabel.load(tmp_path / "out.nii.gz")
    assert (out.header["qform_code"], out.header["sform_code"], out.header["cal_max"]) == (1, 0, 0)
    assert np.asarray(out.dataobj).dtype == np.uint8
    np.testing.assert_array_equal(out.affine, nibabel.load(tmp_path / "in.nii").affine)
    np.testing.assert_array_equal(out.dataobj, LABELS[..., None])


def test_a_moved_and_cluttered_folder_is_the_same_data(tmp_path):
    before = Check(made_up.Write(tmp_path / "a", 3))
    task = made_up.Write(tmp_path / "my data" / "Task04", 3, ("Images", "labels"))
    (task / "Images/case_1.nii.gz").rename(task / "Images/case_1.NII.GZ")
    for name in ("Images/._case_0.nii.gz", "labels/.DS_Store", "Images/notes.txt"):
        (task / name).write_text("x")
    Save(task / "imagesTs/unlabelled.nii.gz", IMAGE)
    assert Check(tmp_path / "my data") == before
    for number in range(3):
        Save(task / f"labels/case_{number}.nii.gz", LABELS[::-1])
    assert Check(task) != before


def test_a_file_for_each_channel(tmp_path):
    Save(tmp_path / "labelsTr/a.nii.gz", LABELS)
    paths = [Save(tmp_path / f"imagesTr/a_000{n}.nii.gz", IMAGE + n) for n in range(3)]
    (case,) = Cases(tmp_path)["train"]
    np.testing.assert_array_equal(
        case.Read().image[0, 0, 0], [IMAGE[0, 0, 0] + n for n in range(3)]
    )
    assert [x.images for x in layouts.Unlabelled(paths[0], 3)] == [tuple(paths)]
    assert [layouts.IsLaterChannel(path, 3) for path in paths] == [False, True, True]
    # For a model of one channel, these are three cases.
    assert [x.images for x in layouts.Unlabelled(paths[0], 1)] == [(paths[0],)]
    assert not layouts.IsLaterChannel(paths[1], 1)
    paths[1].unlink()
    with pytest.raises(DataError, match=r"Case a: .* no channel a_0001"):
        Check(tmp_path)


def test_tables_and_masks(tmp_path):
    table = made_up.WriteTable(tmp_path, 3) / "train.csv"
    header, *rows = table.read_text().splitlines()
    (tmp_path / "test.csv").write_text(f"{header}\n{rows[2]}")
    table.write_text(f"{header},split\n{rows[0]},train\n{rows[1]},val")
    sets = Cases(tmp_path, test_every=5, dev_share=0.5)
    assert Names(sets) == {"train": ["s0"], "dev": ["s1"], "test": ["s2"]}
    for old, phrase in (("s1/t2.nii.gz", "line 3 lacks the channel"), ("s1/roi.nii.gz", "no mask")):
        table.write_text("\n".join([header, *rows[:2]]).replace(old, ""))
        with pytest.raises(DataError, match=f"Case s1: .*{phrase}"):
            Check(tmp_path, num_channels=2, use_mask=True)
    Save(tmp_path / "s0/roi.nii.gz", 0 * LABELS)
    with pytest.raises(DataError, match=r"Case s0: the mask .*roi.nii.gz is empty"):
        Check(tmp_path, num_channels=2)


def test_masks_and_test_cases_in_folders(tmp_path):
    made_up.Write(made_up.Write(tmp_path, 2), 1, ("imagesTs", "labelsTs"), shape=(9, 9, 8))
    for end in ("Tr", "Ts"):
        shutil.copytree(tmp_path / f"labels{end}", tmp_path / f"masks{end}")
    sets = Cases(tmp_path)
    assert [case.mask.name for case in sets["train"]] == ["case_0.nii.gz", "case_1.nii.gz"]
    assert next(layouts.Unlabelled(sets["train"][1].images[0], 1)).mask == sets["train"][1].mask
    assert sets["test"][0].mask == tmp_path / "masksTs/case_0.nii.gz"


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "{kind}/{split}", "data/{kind}_{split}"])
def test_sets_at_any_depth(tmp_path, pattern):
    for split, side in (("train", 8), ("val", 9)):
        folders = [pattern.format(split=split, kind=kind) for kind in ("images", "labels")]
        made_up.Write(tmp_path, 1, folders, shape=(side, 8, 8))
    shapes = {split: own[0].Read().labels.shape for split, own in Cases(tmp_path).items()}
    assert shapes == {"train": (8, 8, 8), "dev": (9, 8, 8)}


def test_every_fifth_case_is_test_and_dev_comes_from_the_rest(tmp_path):
    made_up.Write(tmp_path, 10)
    sets = Names(Cases(tmp_path, test_every=5, dev_share=0.2))
    assert sets["test"] == ["case_4", "case_9"]
    assert sorted(sets["train"] + sets["dev"] + sets["test"]) == [f"case_{n}" for n in range(10)]


def test_a_missing_library_is_named_before_training(tmp_path, monkeypatch):
    made_up.Write(tmp_path, 1)
    monkeypatch.setitem(sys.modules, "scipy.ndimage", None)
    with pytest.raises(UserError, match="pip install scipy"):
        Check(tmp_path)


def test_a_folder_without_volumes_gets_advice(tmp_path):
    with pytest.raises(DataError, match=r"no cases to train on.*imagesTr"):
        Check(tmp_path)
