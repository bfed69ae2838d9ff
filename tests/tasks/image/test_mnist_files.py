import functools
import gzip
import hashlib
import http.server
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

from lingo.errors import DataError
from lingo.tasks.image import mnist_files

_random = np.random.default_rng(0)
DATA = {
    "x_train": _random.integers(256, size=(5, 28, 28), dtype=np.uint8),
    "y_train": np.uint8([3, 1, 4, 1, 5]),
    "x_test": _random.integers(256, size=(2, 28, 28), dtype=np.uint8),
    "y_test": np.uint8([9, 2]),
}
STANDARD = "{split}-{kind}-idx{rank}-ubyte"


def WriteIdx(folder, pattern=STANDARD, **changes):
    paths = {}
    for name, array in (DATA | changes).items():
        kind, rank = ("images", 3) if name[0] == "x" else ("labels", 1)
        test = "test" if "emnist" in pattern else "t10k"
        split = "train" if "train" in name else test
        path = paths[name] = folder / pattern.format(split=split, kind=kind, rank=rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + bytes(array)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return paths


def WriteCheckpoint(prefix, data):
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(data),
        shape_and_slices=[""] * len(data),
        tensors=list(data.values()),
    )


def LoadTrain(location):
    return mnist_files.Load(location, "x_train", "y_train")


def AssertLoads(location):
    for x, y in (("x_train", "y_train"), ("x_test", "y_test")):
        images, labels = mnist_files.Load(location, x, y)
        np.testing.assert_array_equal(images, DATA[x][..., None], strict=True)
        np.testing.assert_array_equal(labels, DATA[y].astype(np.int32), strict=True)


@pytest.mark.parametrize(
    "pattern",
    [
        STANDARD,
        f"{STANDARD}.gz",
        "{split}-{kind}.idx{rank}-ubyte",
        f"MNIST/raw/{STANDARD}",
        f"raw/{STANDARD}.gz",
        f"{STANDARD}/{STANDARD}",
        STANDARD + "/{split}-{kind}.idx{rank}-ubyte",
        f"emnist-digits-{STANDARD}.gz",
    ],
)
def test_idx_layouts(tmp_path, pattern):
    paths = WriteIdx(tmp_path, pattern)
    (paths["x_train"].parent / f"._{paths['x_train'].name}").write_text("left by macOS")
    AssertLoads(tmp_path)
    AssertLoads(paths["y_test"])


@pytest.mark.parametrize("name", ["mnist.npz", "digits.npz"])
def test_keras_archive(tmp_path, name):
    np.savez(tmp_path / name, **DATA)
    AssertLoads(tmp_path)
    AssertLoads(tmp_path / name)


@pytest.mark.parametrize(("name", "shape"), [("ckpt", (28, 28, 1)), ("v1.2", (28, 28))])
def test_lingvo_checkpoint(tmp_path, name, shape):
    images = {key: DATA[key].reshape(-1, *shape) for key in ("x_train", "x_test")}
    WriteCheckpoint(tmp_path / name, DATA | images)
    for location in ("", name, f"{name}.index", f"{name}.data-00000-of-00001"):
        AssertLoads(tmp_path / location)


def test_other_dtypes_are_converted_when_nothing_is_lost(tmp_path):
    np.savez(tmp_path / "mnist.npz", **{name: a.astype(np.float32) for name, a in DATA.items()})
    AssertLoads(tmp_path)


def test_several_sets_need_a_choice_unless_one_is_mnist_itself(tmp_path):
    other = {"y_train": np.zeros(5, np.uint8)}
    digits = WriteIdx(tmp_path, f"emnist-digits-{STANDARD}")
    WriteIdx(tmp_path, f"emnist-letters-{STANDARD}", **other)
    with pytest.raises(DataError, match=r"several data sets .*emnist-digits.*emnist-letters"):
        LoadTrain(tmp_path)
    AssertLoads(digits["x_train"])
    WriteIdx(tmp_path, f"emnist-digits-{STANDARD}", **other)
    WriteIdx(tmp_path)
    AssertLoads(tmp_path)


def test_several_archives_need_a_choice(tmp_path):
    for name in "ab":
        np.savez(tmp_path / name, **DATA)
    with pytest.raises(DataError, match=r"several data sets \(a.npz, b.npz\)"):
        LoadTrain(tmp_path)


def test_absent_data(tmp_path):
    with pytest.raises(DataError, match="typo does not exist"):
        LoadTrain(tmp_path / "typo")
    (tmp_path / "archive.zip").touch()
    with pytest.raises(DataError, match="holds no MNIST"):
        LoadTrain(tmp_path)
    with pytest.raises(DataError, match=r"archive\.zip is not an MNIST"):
        LoadTrain(tmp_path / "archive.zip")
    WriteIdx(tmp_path)["y_train"].unlink()
    with pytest.raises(DataError, match=r"train-labels-idx1-ubyte\S* is missing"):
        LoadTrain(tmp_path)
    with pytest.raises(DataError, match="no 'x_dev'"):
        mnist_files.Load(tmp_path, "x_dev", "y_dev")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y_train": DATA["y_test"]}, "images-idx3-ubyte holds 5 images.*idx1-ubyte holds 2 lab"),
        ({"x_train": DATA["y_train"], "y_train": DATA["x_train"]}, "idx3.*idx1.*Swap them"),
        ({"x_train": np.zeros((5, 32, 32), np.uint8)}, r"idx3-ubyte has the shape \[5, 32, 32\]"),
        ({"y_train": DATA["x_train"]}, r"idx1-ubyte has the shape \[5, 28, 28\]"),
        ({"x_train": DATA["x_train"][:0], "y_train": DATA["y_train"][:0]}, "holds no images"),
    ],
)
def test_files_that_do_not_fit(tmp_path, changes, words):
    WriteIdx(tmp_path, **changes)
    with pytest.raises(DataError, match=words):
        LoadTrain(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x_train": DATA["x_train"] / 255}, r"x_train in .*mnist\.npz must hold whole numbers"),
        ({"x_train": DATA["x_train"].astype(int) + 1}, "from 0 to 255"),
        ({"y_train": np.full(5, np.nan)}, r"y_train in .*mnist\.npz must hold whole"),
        ({"y_train": np.eye(10)[DATA["y_train"]]}, "one class number for each image"),
    ],
)
def test_preprocessed_arrays_are_refused(tmp_path, changes, words):
    np.savez(tmp_path / "mnist.npz", **DATA | changes)
    with pytest.raises(DataError, match=words):
        LoadTrain(tmp_path)


def test_sample_is_balanced_and_its_parts_are_disjoint():
    train, train_labels = LoadTrain(None)
    test, test_labels = mnist_files.Load(None, "x_test", "y_test")
    assert np.bincount(train_labels).tolist() == [400] * 10
    assert np.bincount(test_labels).tolist() == [100] * 10
    assert len({image.tobytes() for image in (*train, *test)}) == 5000


def test_loading_the_sample_does_not_import_tensorflow():
    script = (
        "import sys; from lingo.tasks.image import mnist_files;"
        "mnist_files.Load(None, 'x_test', 'y_test'); sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=mnist_files.SAMPLE.parents[4])


def test_fetch_fills_a_folder_that_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served = WriteIdx(tmp_path / "site" / "mnist", f"{STANDARD}.gz").values()
    checksums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in served}
    assert checksums.keys() == mnist_files.CHECKSUMS.keys()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/mnist"
            mnist_files.Fetch(tmp_path / "data", url, checksums)
        finally:
            server.shutdown()
    AssertLoads(tmp_path / "data")


def test_real_mnist_has_our_checksums_and_contains_the_sample(shared):
    folder = shared / "data" / "mnist"
    for name, checksum in mnist_files.CHECKSUMS.items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == checksum
    _, labels = mnist_files.Load(folder, "x_test", "y_test")
    assert labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]

    label_of = {image.tobytes(): label for image, label in zip(*LoadTrain(folder), strict=True)}
    for names in (("x_train", "y_train"), ("x_test", "y_test")):
        images, labels = mnist_files.Load(None, *names)
        assert [label_of[image.tobytes()] for image in images] == labels.tolist()
