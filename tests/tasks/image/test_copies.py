"""A picture that was resized or compressed again is never both trained on and scored."""

import json

import numpy as np
import pytest
from PIL import Image

import lingo
from lingo.core.data.catalogue import run_sets
from lingo.errors import DataError
from lingo.tasks.image import copies
from lingo.tasks.image.own_input import PictureInput
from tests.tasks import catalogues


def _Scene(number):
    coarse = np.random.default_rng(number).integers(256, size=[6, 8, 3], dtype=np.uint8)
    return Image.fromarray(coarse).resize([160, 120], Image.Resampling.BICUBIC)


def _Save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def _Names(examples):
    return {example.path.stem for example in examples}


@pytest.fixture
def folder(tmp_path):
    for number in range(20):
        _Save(tmp_path / f"own/train/{'ab'[number % 2]}/{number}.png", _Scene(number))
    return tmp_path / "own"


def test_altered_copies_of_test_pictures_are_not_trained_on(folder):
    turned = Image.Exif()
    turned[0x0112] = 6
    _Save(folder / "test/a/small.png", _Scene(0).resize([64, 48]))
    _Save(folder / "test/a/square.webp", _Scene(2).resize([224, 224]))
    _Save(folder / "test/a/coarse.jpg", _Scene(4), quality=30)
    _Save(folder / "test/a/turned.jpg", _Scene(6).rotate(90, expand=True), exif=turned)
    _Save(folder / "test/b/of_another_class.jpg", _Scene(8))
    marked = _Scene(10)
    marked.paste("white", (70, 50, 76, 56))
    marked.paste("black", (76, 50, 82, 56))
    _Save(folder / "test/a/marked.jpg", marked)
    sets = catalogues.Sets(PictureInput, folder)
    assert len(sets["test"]) == 6
    assert set(map(str, range(20))) - _Names(sets["train"]) == {"0", "2", "4", "6"}


def test_a_picture_with_many_altered_copies_is_not_trained_on(tmp_path):
    for number in range(100):
        _Save(tmp_path / f"train/{'ab'[number < 5]}/{number}.png", _Scene(number))
    for number in range(20):
        copy = _Scene(500).resize([80 + 4 * number, 60 + 3 * number])
        _Save(tmp_path / f"{'test' if number == 7 else 'train'}/a/copy{number}.jpg", copy)
    assert _Names(catalogues.Sets(PictureInput, tmp_path)["train"]) == set(map(str, range(100)))


@pytest.mark.parametrize("seed", range(3))
def test_altered_copies_are_held_out_together(folder, seed):
    for number in range(20):
        _Save(folder / f"train/{'ab'[number % 2]}/{number}.jpg", _Scene(number).resize([80, 60]))
    sets = catalogues.Sets(PictureInput, folder, dev_share=0.3, split_seed=seed)
    assert sets["dev"] and not _Names(sets["dev"]) & _Names(sets["train"])


def test_an_altered_copy_in_another_folder_is_not_scored(folder, tmp_path):
    _Save(tmp_path / "other/a/copy.jpg", _Scene(0).resize([80, 60]))
    _Save(tmp_path / "other/a/new.jpg", _Scene(99))
    training = PictureInput.Params(data_dir=str(folder), dev_share=0)
    other = training.Copy().Set(data_dir=str(tmp_path / "other"), split="test")
    with pytest.raises(DataError, match=r"1 of the 2 examples to score .*copy\.jpg"):
        run_sets.RunSets(training).Open(other).Set("test")


@pytest.mark.slow
def test_a_warm_start_does_not_score_an_altered_copy_of_what_it_has_seen(folder, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    lingo.Train("image.own.Classifier", data_dir=folder, logdir=first, max_steps=1)
    for number in range(100, 110):
        _Save(
            second / f"{'train' if number < 106 else 'test'}/{'ab'[number % 2]}/{number}.png",
            _Scene(number),
        )
    for number in (0, 2, 4):
        _Save(second / f"test/a/copy{number}.jpg", _Scene(number).resize([80, 60]))
    held_out = {x["key"] for x in map(json.loads, (first / "decoder_dev/predictions.jsonl").open())}
    run = lingo.Train(
        "image.own.Classifier",
        data_dir=second,
        logdir=tmp_path / "warm",
        max_steps=1,
        init_from=first,
        reset_trainer=True,
    )
    unseen = sum(f"a/{number}.png" in key for number in (0, 2, 4) for key in held_out)
    assert run.result["eval_test"]["num_samples"] == 4 + unseen < 7


@pytest.mark.parametrize(("count", "cameras"), [(6, 2), (30, 2), (260, 10)])
def test_the_pictures_of_a_fixed_camera_are_no_copies(tmp_path, count, cameras):
    random = np.random.default_rng(0)
    for split, number in ((x, n) for x in ("train", "test") for n in range(count)):
        noisy = np.clip(random.normal(_Scene(number % cameras), 3), 0, 255).astype(np.uint8)
        _Save(tmp_path / f"{split}/{'ab'[number % 2]}/{number}.jpg", Image.fromarray(noisy))
    assert len(catalogues.Sets(PictureInput, tmp_path)["train"]) == count


def test_tiny_pictures_that_differ_in_fine_detail_are_no_copies():
    stroke = np.zeros([28, 28], np.uint8)
    stroke[4:24, 12:15] = 255
    other = stroke.copy()
    other[10, 15] = 120
    first, second = Image.fromarray(stroke), Image.fromarray(other)
    assert copies._AreSamePicture(first, first) and not copies._AreSamePicture(first, second)
