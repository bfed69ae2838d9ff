"""The layouts of a user's pictures, their split, and the check before training."""

import io

import numpy as np
import pytest
from PIL import Image

from lingo.errors import DataError
from lingo.tasks.image.collection import Collection


def _Picture(size=(8, 8), mode="L", kind="PNG", **options):
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(256, size=size[::-1], dtype=np.uint8)
    Image.fromarray(noise).convert(mode).save(file, kind, **options)
    return file.getvalue()


PNG = _Picture()


def _Write(root, files):
    for name, data in (files if isinstance(files, dict) else dict.fromkeys(files, PNG)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def _Sets(location, share=0.0, seed=0):
    sets = Collection(location, share, seed).sets
    return {split: {x.name: x.label for x in examples} for split, examples in sets.items()}


@pytest.mark.parametrize("dev", ["dev", "val", "Valid", "validation"])
def test_folders_for_sets(tmp_path, dev):
    files = ["Train/a/1.png", "Train/b/more/1.png", f"{dev}/a/2.png", "test/b/3.png"]
    _Write(tmp_path, [*files, "Train/cover.png", "__MACOSX/Train/a/1.png", "extra/a/1.png"])
    _Write(tmp_path, {"Train/c/notes.txt": "none yet", "scores.csv": "day,score\n1,2"})
    assert _Sets(tmp_path, 0.5) == {
        "train": {files[0]: "a", files[1]: "b"},
        "dev": {files[2]: "a"},
        "test": {files[3]: "b"},
    }


@pytest.mark.parametrize("classes", [["car", "train"], ["control", "test"], ["2", "10", "é"]])
def test_bare_folders_for_classes(tmp_path, classes):
    _Write(tmp_path, [f"{name}/x.png" for name in classes])
    assert Collection(tmp_path, 0, 0).classes == classes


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


def test_a_table_whose_first_file_is_missing_still_gives_the_labels(tmp_path):
    _Write(tmp_path, ["monday/1.png", "tuesday/2.png"])
    _Write(tmp_path, {"labels.csv": "path,label\ngone.png,a\nmonday/1.png,a\ntuesday/2.png,b"})
    data = Collection(tmp_path, 0, 0)
    assert data.classes == ["a", "b"]
    with pytest.raises(DataError, match="line 2: there is no file 'gone"):
        data.Checked((8, 8, 1), 0)


@pytest.mark.parametrize(
    ("tables", "warning"),
    [
        ({"labels.csv": "path,label\n1.png,x"}, "line 2: there is no file '1.png'"),
        ({"labels.csv": "path,breed\na/1.png,x"}, "line 1: no column is named label"),
        (
            {"train.csv": "path,label\na/1.png,a\nb/2.png,b", "test.csv": "img,class\nb/2.png,b"},
            "test.csv, line 2, are trained on too",
        ),
    ],
)
def test_a_doubtful_table_brings_a_warning(tmp_path, caplog, tables, warning):
    _Write(_Write(tmp_path, ["a/1.png", "b/2.png"]), tables)
    assert Collection(tmp_path, 0, 0).classes == ["a", "b"]
    assert warning in caplog.text


@pytest.mark.parametrize("mark", ["params.txt", "lock"])
def test_a_run_among_the_data_is_no_class(tmp_path, mark):
    _Write(tmp_path, ["a/1.png", "b/1.png", "runs/x/decoder_dev/confusion-300.png"])
    _Write(tmp_path, {f"runs/x/control/{mark}": ""})
    assert Collection(tmp_path, 0, 0).classes == ["a", "b"]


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
        ([], "does not exist"),
        (["1.png", "2.png"], "no labelled pictures"),
        (["cats/1.png"], "one class, 'cats'"),
        (["test/a/1.png", "learn/a/1.png"], "test/, which could be sets or classes"),
        (["seg_train/a/1.png", "segTest/a/1.png"], "segTest/ and seg_train/, which could be"),
        (["train/cat.1.png", "test1/1.png"], "test1/ and train/, which could be"),
        (["train/a/1.png", "val/a/1.png", "dev/a/1.png"], "could each be the dev set"),
        ({"1.png": PNG, "a.csv": "path,label\n1.png,a", "b.csv": "path,label\n1.png,b"}, "both"),
        ({"train.csv": "path,label\n1.png,a"}, "line 2: there is no file '1.png'"),
    ],
)
def test_a_layout_that_cannot_train_is_refused(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        Collection(_Write(tmp_path / "data", files), 0.1, 0)


def test_the_shape_is_the_median_pictures_scaled_down(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    _Write(tmp_path, {"a/1.png": _Picture((20, 10)), "b/1.png": _Picture((20, 10)), "b/x.png": ""})
    assert Collection(tmp_path, 0, 0).ProposeShape(64) == (10, 20, 1)
    _Write(tmp_path, {f"b/{i}.jpg": _Picture((400, 100), "RGB", "JPEG", exif=exif) for i in "234"})
    assert Collection(tmp_path, 0, 0).ProposeShape(64) == (128, 32, 3)


def test_one_check_names_every_fault(tmp_path):
    files = {"ok.png": PNG, "b.png": PNG, "new.png": PNG, "empty.png": "", "page.jpg": "<html>"}
    files |= {"cut.png": PNG[:-40], "cut.jpg": _Picture((64, 64), kind="JPEG")[:-900]}
    files |= {"cut.tif": _Picture(kind="TIFF")[:-9]}
    rows = "ok.png,cat b.png,dog gone.png,cat empty.png,cat page.jpg,cat cut.png,dog cut.jpg,dog"
    files["train.csv"] = "\n".join(f"path,label {rows} cut.tif,dog ok.png,dog b.png,".split())
    files["test.csv"] = "path,label\nnew.png,cats"
    with pytest.raises(DataError, match="has 9 faults") as caught:
        Collection(_Write(tmp_path, files), 0, 0).Checked((8, 8, 1), 0)
    for fault in [
        "4: there is no file 'gone.png'",
        "5: .*empty.png: it is empty",
        "6: .*page.jpg: it is damaged, or not",
        "7: .*cut.png: it is damaged",
        "8: .*cut.jpg: it is damaged",
        "9: .*cut.tif: it is damaged",
        "10: ok.png is labelled 'dog', but 'cat' at .*line 2",
        "11: it has no label",
        "2: .*class 'cats' has no pictures to train on. Did you mean cat",
    ]:
        caught.match(f"csv, line {fault}")
