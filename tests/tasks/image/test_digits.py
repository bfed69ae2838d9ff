"""A picture that an MNIST model is given is made to look like MNIST."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw

from lingo import model_registry
from lingo.tasks.image import input_generator, mnist_files, pictures
from tests.tasks.image import made_up

pytestmark = pytest.mark.unseeded

DIGITS = mnist_files.Load(None, "x_test", "y_test")[0][..., 0]


def _Decoder(**params):
    generator = input_generator.MnistTestInput.Params(**params).Instantiate()
    decode = made_up.InGraph(generator.DecodePicture)

    def Decode(picture):
        Image.fromarray(np.asarray(picture)).save(file := io.BytesIO(), "PNG")
        return decode(file.getvalue())[..., 0]

    return Decode


@pytest.fixture(scope="module")
def decode():
    return _Decoder()


def _OnPaper(digit):
    page = Image.new("L", (400, 300))
    page.paste(Image.fromarray(digit).resize((140, 140), Image.Resampling.BICUBIC), (30, 120))
    shade = np.linspace(190, 210, 400)
    return np.uint8((shade - 0.6 * np.asarray(page))[..., None] * [1, 0.95, 0.8])


@pytest.mark.slow
def test_mnists_own_digits_are_left_alone_or_only_inverted(decode):
    for digit in DIGITS[:100]:
        np.testing.assert_array_equal(decode(digit), digit)
    np.testing.assert_array_equal(decode(255 - DIGITS[0]), DIGITS[0])
    np.testing.assert_array_equal(_Decoder(digit_box=None)(255 - DIGITS[0]), 255 - DIGITS[0])


@pytest.mark.parametrize(
    "present",
    [_OnPaper, lambda digit: np.pad(np.stack([0 * digit, digit], -1), [(9,), (30,), (0,)])],
)
def test_a_photograph_or_a_drawing_is_nearest_to_its_own_digit(decode, present):
    others = DIGITS[:30].astype(float)
    for index in range(10):
        distances = np.square(others - decode(present(DIGITS[index]))).sum((1, 2))
        assert distances.argmin() == index


def test_a_thin_stroke_is_as_thick_and_as_long_as_mnists(decode):
    page = Image.new("L", (300, 300), 255)
    ImageDraw.Draw(page).line([(50, 40), (50, 260)], 0, width=2)
    stroke = decode(page)
    assert np.count_nonzero(stroke.max(axis=1)) == 20
    assert 1.5 < stroke[14].sum() / 255 < 3.5


@pytest.mark.parametrize(
    ("picture", "cause"),
    [(np.full([28, 28], 255, np.uint8), "blank"), (np.hstack(DIGITS[:4]), "Crop it to one")],
)
def test_what_is_not_one_digit_is_refused(decode, picture, cause):
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        decode(picture)


@pytest.mark.parametrize(("images", "box"), [(DIGITS, 20), (DIGITS | 1, None)])
def test_other_data_in_mnists_form_is_not_taken_for_digits(tmp_path, images, box):
    labels = np.zeros(len(images), np.uint8)
    np.savez(tmp_path / "mnist.npz", x_train=images, y_train=labels)
    p = model_registry.GetParams("image.mnist.LeNet5", "Train")
    p.input.data_dir = str(tmp_path)
    proposed = dict(model_registry.GetClass("image.mnist.LeNet5")().ProposeParams(p))
    assert proposed.get("input.digit_box", p.input.digit_box) == box
    if box is None:
        decode = made_up.InGraph(p.Instantiate().GetTask().input.DecodePicture)
        with pytest.raises(tf.errors.InvalidArgumentError, match="one flat colour"):
            decode(pictures.FromArray(np.zeros([28, 28], np.uint8), "black"))
