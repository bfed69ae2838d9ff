"""The layouts of a user's pictures, their split, and the check before training."""

import io

import numpy as np
import pytest
from PIL import Image

from lingo.errors import DataError
from lingo.tasks.image.own_input import PictureInput
from tests.tasks import catalogues
from tests.tasks.image import made_up


def _Picture(size=(8, 8), mode="L", kind="PNG", name="", **options):
    file = io.BytesIO()
    noise = np.random.default_rng(list(name.encode())).integers(256, size=size[::-1], dtype="u1")
    Image.fromarray(noise).convert(mode).save(file, kind, **options)
    return file.getvalue()


PNG = _Picture()


def _Write(root, files):
    """A list of names stands for pictures that all differ."""
    files = files if isinstance(files, dict) else {name: _Picture(name=name) for name in files}
    return catalogues.WriteFiles(root, files)


def _Sets(location, share=0.0, seed=0):
    sets = catalogues.Sets(PictureInput, location, dev_share=share, split_seed=seed)
    return {split: {x.name: x.label for x in examples} for split, examples in sets.items()}


def _Proposed(location, share=0.0):
    return made_up.Proposed(location, dev_share=share).input


@pytest.mark.parametrize("dev", ["dev", "val", "Valid", "validation"])
def test_folders_for_sets(tmp_path, dev):
    files = ["Train/a/1.png", "Train/b/more/1.png", f"{dev}/a/2.png", "test/b/3.png"]
    _Write(tmp_path, [*files, "Train/cover.png", "__MACOSX/Train/a/1.png", "extra/b/1.png"])
    _Write(tmp_path, {"Train/c/notes.txt": "none yet", "scores.csv": "day,score\n1,2"})
    assert _Sets(tmp_path, 0.5) == {
        "train": {files[0]: "a", files[1]: "b"},
        "dev": {files[2]: "a"},
        "test": {files[3]: "b"},
    }


@pytest.mark.parametrize("classes", [["car", "train"], ["2", "10", "é"]])
def test_bare_folders_for_classes(tmp_path, classes):
    _Write(tmp_path, [f"{name}/x.png" for name in classes])
    assert _Proposed(tmp_path).class_names == classes


@pytest.mark.parametrize(
    "files",
    [
        ["seg_train/seg_train/a/1.png", "seg_train/seg_train/b/2.png", "segTest/segTest/a/3.png"],
        ["test run/train/a/1.png", "test run/train/b/2.png", "test run/test/a/3.png"],
        ["train/images/a/1.png", "train/images/b/2.png", "test/images/a/3.png"],
        ["trainimages/a/1.png", "trainimages/b/2.png", "testimages/a/3.png"],
        ["a/train/1.png", "b/train/2.png", "a/test/3.png"],
        ["a/1.png", "b/2.png", "test/a/3.png"],
        ["train1/a/1.png", "train2/b/2.png", "test/a/train_3.png"],
    ],
)
def test_sets_and_classes_at_any_depth(tmp_path, files):
    assert _Sets(_Write(tmp_path, files)) == {
        "train": {files[0]: "a", files[1]: "b"},
        "test": {files[2]: "a"},
    }


def test_the_names_of_files_mark_sets_if_they_do_in_two_classes(tmp_path):
    _Write(tmp_path, ["a/1.png", "b/2.png", "a/test_3.png"])
    assert list(_Sets(tmp_path)) == ["train"]
    assert _Sets(_Write(tmp_path, ["b/test_4.png"]))["test"] == {
        "a/test_3.png": "a",
        "b/test_4.png": "b",
    }


def test_a_contests_test_pictures_have_no_labels_and_are_passed_over(tmp_path):
    _Write(tmp_path, ["train/a/1.png", "train/test/2.png", *(f"test/{n}.png" for n in range(5))])
    assert _Sets(tmp_path) == {"train": {"train/a/1.png": "a", "train/test/2.png": "test"}}
    assert "Passing over 5 other file(s)" in catalogues.Notes(PictureInput, tmp_path)
    _Write(tmp_path, {"test.csv": "path,label\ntest/0.png,a"})
    assert _Sets(tmp_path)["test"] == {"test/0.png": "a"}


def test_a_test_set_may_be_folders_beside_a_training_table(tmp_path):
    _Write(tmp_path, ["1.png", "2.png", "test/b/3.png"])
    _Write(tmp_path, {"train.csv": "path,label\n1.png,a\n2.png,b"})
    assert _Sets(tmp_path)["test"] == {"test/b/3.png": "b"}


def test_classes_that_differ_only_in_case_are_refused_unless_named_or_letters(tmp_path):
    _Write(tmp_path, {"1.png": PNG, "train.csv": "path,label\n1.png,cat\n2.png,Cat"})
    with pytest.raises(DataError, match="has the classes 'Cat' and 'cat'"):
        _Proposed(_Write(tmp_path, ["2.png"]))
    assert made_up.Proposed(tmp_path, class_names=["Cat", "cat"]).task.softmax.num_classes == 2
    _Write(tmp_path, {"train.csv": "path,label\n1.png,a\n2.png,A"})
    assert _Proposed(tmp_path).class_names == ["A", "a"]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_row_without_a_split_takes_that_of_its_folder(tmp_path, is_absolute):
    rows = {"x/test/1.png": "test", "x/b/2.png": "b", "val/b/3.png": "b"}
    table = "path,label\n" + "\n".join(
        f"{tmp_path / k if is_absolute else k},{v}" for k, v in rows.items()
    )
    _Write(_Write(tmp_path, list(rows)), {"labels.csv": table})
    assert _Sets(tmp_path)["dev"] == {"val/b/3.png": "b"} and len(_Sets(tmp_path)["train"]) == 2
    (tmp_path / "labels.csv").rename(tmp_path / "train.csv")
    with pytest.raises(DataError, match=r"line 4 could belong to train \(.*\) or dev \("):
        _Sets(tmp_path)


def test_a_picture_in_another_format_is_a_copy(tmp_path):
    _Write(tmp_path, ["train/a/1.png", "train/b/2.png"])
    _Write(tmp_path, {"train/a/3.png": PNG, "test/a/3.bmp": _Picture(mode="RGB", kind="BMP")})
    assert list(_Sets(tmp_path)["train"]) == ["train/a/1.png", "train/b/2.png"]


@pytest.mark.parametrize(
    ("tables", "location"),
    [
        (
            {
                "train.csv": "path,label\np/1.png,a\np/2.png,b",
                "val.tsv": "file\tclass\np\\3.png\ta",
            },
            "",
        ),
        (
            {
                "train.csv": "path,label,split\np/1.png,a,train\np/2.png,b,train\np/3.png,a,val",
                "dev.csv": "path,label",
            },
            "",
        ),
        ({"all.csv": "image;label;split\np/1.png;a;train\np/2.png;b;train\np/3.png;a;val"}, ""),
        ({"x.txt": "path,label,set\n./p/1.png,a,train\np/2.png,b,Train\np/3.png,a,dev"}, "x.txt"),
    ],
)
def test_tables(tmp_path, tables, location):
    _Write(_Write(tmp_path, ["p/1.png", "p/2.png", "p/3.png"]), tables)
    assert _Sets(tmp_path / location) == {
        "train": {"p/1.png": "a", "p/2.png": "b"},
        "dev": {"p/3.png": "a"},
    }


def test_hugging_faces_metadata_gives_the_labels(tmp_path):
    _Write(tmp_path, ["train/1.png", "train/2.png", "test/3.png"])
    _Write(tmp_path, {"train/metadata.csv": "file_name,id,label\n1.png,7,a\n2.png,8,b"})
    _Write(tmp_path, {"test/metadata.jsonl": '{"file_name": "3.png", "label": "a"}'})
    assert _Sets(tmp_path) == {
        "train": {"train/1.png": "a", "train/2.png": "b"},
        "test": {"test/3.png": "a"},
    }


def test_kaggles_ids_have_no_folder_or_suffix(tmp_path):
    _Write(tmp_path, ["train/1.png", "train/2.png", "test/1.png", "test/2.png"])
    _Write(tmp_path, {"trainLabels.csv": "id,label\n1,a\n2.png,b", "train/1.xml": "<box/>"})
    _Write(tmp_path, {"sampleSubmission.csv": "id,label\n1,a\n2,a"})
    assert _Sets(tmp_path) == {"train": {"train/1.png": "a", "train/2.png": "b"}}
    with pytest.raises(DataError, match=r"line 2: '1' could be .*1\.png or .*1\.png"):
        _Sets(_Write(tmp_path, ["masks/1.png"]))


def test_a_class_id_is_the_label_if_nothing_else_is(tmp_path):
    _Write(_Write(tmp_path, ["1.png"]), {"Train.csv": "Width,ClassId,Path\n8,20,1.png"})
    assert _Sets(tmp_path) == {"train": {"1.png": "20"}}


def test_fastais_is_valid_marks_the_dev_set(tmp_path):
    _Write(tmp_path, ["1.png", "2.png", "3.png"])
    table = "fname,label,is_valid\n1.png,a,False\n2.png,b,0\n3.png,a,True"
    assert _Sets(_Write(tmp_path, {"labels.csv": table}))["dev"] == {"3.png": "a"}
    _Write(tmp_path, {"labels.csv": table.replace("fname", "path")})
    assert list(catalogues.Sets(PictureInput, tmp_path, dev_share=0, reading_version=1)) == [
        "train"
    ]
    with pytest.raises(DataError, match="line 3: is_valid is 'maybe'"):
        _Sets(_Write(tmp_path, {"labels.csv": table.replace("0", "maybe")}))


def test_a_table_whose_first_file_is_missing_still_gives_the_labels(tmp_path):
    _Write(tmp_path, ["monday/1.png", "tuesday/2.png"])
    _Write(tmp_path, {"labels.csv": "path,label\ngone.png,a\nmonday/1.png,a\ntuesday/2.png,b"})
    assert _Proposed(tmp_path).class_names == ["a", "b"]
    with pytest.raises(DataError, match="line 2: there is no file 'gone"):
        _Sets(tmp_path)


@pytest.mark.parametrize("table", ["path,label\n1.png,x", "path,breed\na/1.png,x"])
def test_a_table_that_lists_no_labelled_pictures_is_passed_over(tmp_path, table):
    _Write(_Write(tmp_path, ["a/1.png", "b/2.png"]), {"labels.csv": table})
    assert _Proposed(tmp_path).class_names == ["a", "b"]
    assert "labels.csv" in catalogues.Notes(PictureInput, tmp_path)


@pytest.mark.parametrize("mark", ["params.txt", "lock"])
def test_a_run_among_the_data_is_no_class(tmp_path, mark):
    _Write(tmp_path, ["a/1.png", "b/1.png", "runs/x/decoder_dev/confusion-300.png"])
    _Write(tmp_path, {f"runs/x/control/{mark}": ""})
    assert _Proposed(tmp_path).class_names == ["a", "b"]


def test_the_split_keeps_its_share_and_stays_put(tmp_path):
    names = [f"{'ab'[i % 2]}/{i}.png" for i in range(1200)]
    before = _Sets(_Write(tmp_path / "old", names[:600]), 0.25)
    after = _Sets(_Write(tmp_path / "moved", names), 0.25)
    assert len(after["dev"]) == pytest.approx(300, abs=45)  # Three standard deviations.
    assert sorted([*after["train"], *after["dev"]]) == sorted(names)
    assert all(before[split].keys() < after[split].keys() for split in ("train", "dev"))
    assert _Sets(tmp_path / "moved", 0.25, seed=1)["dev"] != after["dev"]


@pytest.mark.parametrize("share", [0.001, 1.0])
def test_a_tiny_split_has_every_class_and_a_dev_set(tmp_path, share):
    sets = _Sets(_Write(tmp_path, ["a/1.png", "b/1.png", "b/2.png"]), share)
    assert (list(sets["train"].values()), list(sets["dev"].values())) == (["a", "b"], ["b"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no pictures to train on"),
        (["1.png", "2.png"], "no pictures to train on"),
        (["cats/1.png"], "one class, 'cats'"),
        (["test/a/1.png", "test/b/1.png"], "no pictures to train on, only test"),
        (["control/1.png", "test/1.png"], "test could be a class, or a set without labels"),
        (["train/cat.1.png", "test1/1.png"], "test1 could be a class, or a set without labels"),
        (["a/1.png", "b/1.png", "all/a/1.png", "all/b/1.png"], "all could be a class, or a folder"),
        ([f"day{n}/{c}/1.png" for n in "12" for c in "ab"], "day1 could be a class, or a folder"),
        ({"a/1.png": PNG, "b/1.png": PNG, "testing_list.txt": "a/1.png"}, "named for the test set"),
        (["train/a/val/1.png"], r"could belong to train \(by the name 'train'\) or dev"),
        (["train/a/1.png", "more/a/1.png", "more/b/1.png"], "Most of the data"),
        ({"1.png": PNG, "2.png": PNG, "3.png": PNG, "a.csv": "path,label\n1.png,a"}, "Most of"),
        (["train/a/1.png", "val/a/1.png", "dev/a/1.png"], "could each be the dev set"),
        ({"1.png": PNG, "a.csv": "path,label\n1.png,a", "b.csv": "path,label\n1.png,b"}, "each"),
        ({"train.csv": "path,label\n1.png,a"}, "line 2: there is no file '1.png'"),
    ],
)
def test_a_layout_that_cannot_train_is_refused(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        _Proposed(_Write(tmp_path / "data", files), 0.1)


def test_the_shape_is_the_median_pictures_scaled_down(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    _Write(tmp_path, {"a/1.png": _Picture((20, 10)), "b/1.png": _Picture((20, 10)), "b/x.png": ""})
    assert _Proposed(tmp_path).data_shape == (10, 20, 1)
    _Write(tmp_path, {f"b/{i}.jpg": _Picture((400, 100), "RGB", "JPEG", exif=exif) for i in "234"})
    assert _Proposed(tmp_path).data_shape == (128, 32, 1)  # Their three channels are equal.
    assert _Proposed(tmp_path).aspect_ratios == (0.25, 2)
    Image.new("RGB", (100, 400), "red").save(tmp_path / "b/5.png")
    assert _Proposed(tmp_path).data_shape == (128, 32, 3)
    assert not _Proposed(tmp_path).needs_colour


def test_one_check_names_every_fault(tmp_path):
    files = {name: _Picture(name=name) for name in ("ok.png", "b.png", "new.png")}
    files |= {"empty.png": "", "page.jpg": "<html>"}
    files |= {"cut.png": PNG[:-40], "cut.jpg": _Picture((64, 64), kind="JPEG")[:-900]}
    files |= {"cut.tif": _Picture(kind="TIFF")[:-9]}
    rows = "ok.png,cat b.png,dog gone.png,cat empty.png,cat page.jpg,cat cut.png,dog cut.jpg,dog"
    files["train.csv"] = "\n".join(f"path,label {rows} cut.tif,dog ok.png,dog b.png,".split())
    files["test.csv"] = "path,label\nnew.png,cats"
    with pytest.raises(DataError, match="has 9 faults") as caught:
        _Proposed(_Write(tmp_path, files)).Instantiate().Summary()
    for fault in [
        "4: there is no file 'gone.png'",
        "5: .*empty.png: it is empty",
        "6: .*page.jpg: it is damaged, or not",
        "7: .*cut.png: it is damaged",
        "8: .*cut.jpg: it is damaged",
        "9: .*cut.tif: it is damaged",
        "10: ok.png is labelled 'dog', but 'cat' at .*line 2",
        "11: it has no label",
        "2: .*class 'cats' is not among .* to train on. Did you mean cat",
    ]:
        caught.match(f"csv, line {fault}")


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("a/a (1).png", "a/a (1)_mask.png"),
        ("a/images/1.jpg", "a/masks/1.png"),
        ("Images/a/1.png", "Masks/a/1.png"),
    ],
)
def test_masks_are_not_learnt_as_pictures(tmp_path, picture, mask):
    with pytest.raises(DataError, match=r"(?i)mask.* seems to be the mask of"):
        _Sets(_Write(tmp_path, [picture, mask, "b/2.png"]))


def test_faces_with_masks_are_a_class(tmp_path):
    _Write(tmp_path, ["mask/1.png", "mask/2_mask.png", "bare/1.png", "bare/2.png"])
    assert _Proposed(tmp_path).class_names == ["bare", "mask"]


def test_the_parts_of_a_download_are_no_classes(tmp_path):
    _Write(tmp_path, ["HAM_images_part_1/x.png", "HAM_images_part_2/y.png"])
    _Write(tmp_path, {"metadata.csv": "image_id,dx\nx,a\ny,b"})
    with pytest.raises(DataError, match="HAM_images_part_1, seem to be parts"):
        _Sets(tmp_path)
    _Write(tmp_path, {"metadata.csv": "image_id,label\nx,a\ny,b"})
    assert _Proposed(tmp_path).class_names == ["a", "b"]


def test_the_patient_who_has_most_of_a_class_is_trained_on(tmp_path):
    rows = [(f"{n}.png", "common", n) for n in range(30)]
    rows += [(f"r{n}.png", "rare", "anna" if n else "ben") for n in range(8)]
    _Write(tmp_path, [row[0] for row in rows])
    lines = "".join(f"{path},{label},{patient}\n" for path, label, patient in rows)
    _Write(tmp_path, {"all.csv": f"path,label,patient\n{lines}"})
    for seed in range(6):
        held_out = _Sets(tmp_path, 0.1, seed)["dev"]
        assert [name for name, label in held_out.items() if label == "rare"] == ["r0.png"]
