"""What tells the classes apart survives the defaults that `image.own.Classifier` chooses."""

import numpy as np
import pytest
from PIL import Image

from lingo.errors import DataError
from lingo.tasks.image import mnist_files, pictures
from lingo.tasks.image.augmentation import Augmentation
from tests.tasks.image import made_up

CHANGES = {"brightness", "degrees", "shift", "zoom"}
ROWS, COLUMNS = np.mgrid[-16:16, -16:16]


def _Noisy(levels, random):
    return np.uint8(np.clip(levels + random.normal(0, 3, np.shape(levels)), 0, 255))


def _Disc(random, x=0.0, y=0.0, radius=6.0, level=200):
    return _Noisy(20 + level * np.clip(radius - np.hypot(COLUMNS - x, ROWS - y), 0, 1), random)


def _Brightness(label, random):
    return _Disc(random, *random.uniform(-6, 6, 2), random.uniform(4, 8), 180 + 20 * label)


def _Size(label, random):
    return _Disc(random, *random.uniform(-6, 6, 2), 7 + label, random.uniform(100, 220))


def _Place(label, random):
    return _Disc(random, 3 * label, 0, random.uniform(4, 8), random.uniform(100, 220))


def _Tilt(label, random):
    distance = ROWS - 0.12 * label * COLUMNS - random.uniform(-6, 6)
    return _Noisy(20 + random.uniform(100, 220) * np.exp(-(distance**2) / 8), random)


def _Zeroed(p):
    return {name for name in CHANGES if not p.input.augment.Get(name)}


@pytest.mark.parametrize(
    ("draw", "harmful"),
    [
        (_Brightness, {"brightness"}),
        (_Size, {"zoom"}),
        (_Place, {"shift", "zoom", "degrees"}),
        (_Tilt, {"degrees"}),
    ],
)
def test_a_change_that_would_mix_up_the_classes_is_not_made(tmp_path, draw, harmful):
    assert _Zeroed(made_up.Proposed(made_up.WriteClasses(tmp_path, draw))) == harmful
    assert not _Zeroed(made_up.Proposed(tmp_path, adapt_to_labels=False))


@pytest.mark.parametrize(("ratio", "brightness"), [(1.0, 0.4), (1.1, 0.0), (1.7, 0.1)])
def test_the_light_varies_as_much_as_the_classes_allow(tmp_path, ratio, brightness):
    def Lit(label, random):
        return _Noisy(np.full([32, 32], 100 * ratio**label * random.uniform(0.99, 1.01)), random)

    assert (
        made_up.Proposed(made_up.WriteClasses(tmp_path, Lit)).input.augment.brightness == brightness
    )


def test_a_brightness_that_a_model_sets_is_kept(tmp_path):
    made_up.WriteClasses(tmp_path, _Size)
    p = made_up.Proposed(tmp_path, augment=Augmentation.Params(brightness=0.05))
    assert p.input.augment.brightness == 0.05


@pytest.mark.parametrize("pair", [(0, 1), (4, 9)])
def test_handwriting_keeps_every_change_but_flipping(tmp_path, pair):
    images, labels = mnist_files.Load(None, "x_test", "y_test")
    digits = [iter(images[labels == digit, ..., 0]) for digit in pair]
    p = made_up.Proposed(made_up.WriteClasses(tmp_path, lambda label, _: next(digits[label])))
    assert not _Zeroed(p) and not p.input.augment.flip and not p.input.keep_proportions


@pytest.mark.parametrize(("width", "side"), [(1, 256), (16, 64)])
def test_pictures_stay_large_enough_for_their_stripes(tmp_path, width, side):
    def Stripes(label, random):
        return _Noisy(100 + 40 * (np.indices([256, 256])[label] // width % 2), random)

    p = made_up.Proposed(made_up.WriteClasses(tmp_path, Stripes, count=8))
    assert p.input.data_shape == (side, side, 1)


def test_tall_and_wide_crops_are_not_stretched_alike(tmp_path):
    def Crop(label, random):
        return _Noisy(np.full([10, 30][:: 1 - 2 * label], 30), random)

    p = made_up.Proposed(made_up.WriteClasses(tmp_path, Crop))
    assert p.input.keep_proportions and p.input.data_shape == (30, 30, 1)


def test_twill_stays_large_and_is_not_mirrored(tmp_path):
    rows, columns = np.indices([256, 256])

    def Twill(label, random):
        phase = np.pi / 2 * (columns + (2 * label - 1) * rows) + random.uniform(0, 2 * np.pi)
        return _Noisy(random.uniform(100, 150) + 40 * np.sin(phase), random)

    made_up.WriteClasses(tmp_path, Twill, count=8)
    p = made_up.Proposed(tmp_path, augment=Augmentation.Params(flip=True))
    assert p.input.data_shape == (256, 256, 1) and not p.input.augment.flip


def test_mirroring_stays_on_where_it_does_no_harm(tmp_path):
    made_up.WriteClasses(tmp_path, _Size)
    assert made_up.Proposed(tmp_path, augment=Augmentation.Params(flip=True)).input.augment.flip


@pytest.mark.parametrize(
    ("level", "depth", "harmful"),
    [(250, 0, {"shift", "zoom", "degrees"}), (0, 0, {"shift", "zoom", "degrees"}), (0, 20, set())],
)
def test_a_chip_on_the_edge_is_not_moved_out_of_the_frame(tmp_path, level, depth, harmful):
    def Tile(label, random):
        tile = np.full([64, 64], random.uniform(80, 110))
        if label:
            start = random.integers(depth, 61 - depth)
            tile[depth : depth + 3, start : start + 3] = level
        return _Noisy(np.rot90(tile, random.integers(4)), random)

    assert _Zeroed(made_up.Proposed(made_up.WriteClasses(tmp_path, Tile))) == harmful


def _WriteUnequalClasses(folder, draw, counts):
    random = np.random.default_rng(0)
    for label, count in enumerate(counts):
        (folder / str(label)).mkdir()
        for index in range(count):
            Image.fromarray(draw(label, random)).save(folder / str(label) / f"{index}.png")
    return folder


@pytest.mark.parametrize("rare", [1, 2, 3, 7])
def test_a_rare_class_keeps_its_proportions(tmp_path, rare):
    def Crop(label, random):
        return _Noisy(np.full([12, 24 if label == 2 else 12], 100), random)

    p = made_up.Proposed(_WriteUnequalClasses(tmp_path, Crop, [20, 20, rare]))
    assert p.input.keep_proportions


@pytest.mark.parametrize("counts", [[1, 1], [20, 1], [2, 2]])
def test_classes_of_one_or_two_pictures_are_measured(tmp_path, counts):
    def Lit(label, random):
        return _Disc(random, level=180 + 20 * label)

    assert "brightness" in _Zeroed(made_up.Proposed(_WriteUnequalClasses(tmp_path, Lit, counts)))


@pytest.mark.parametrize("counts", [[3] * 40, [1, 2, 20] * 10])
def test_small_classes_that_differ_by_chance_change_nothing(tmp_path, counts):
    def Anything(label, random):
        disc = _Disc(
            random, *random.uniform(-6, 6, 2), random.uniform(4, 8), random.uniform(90, 220)
        )
        return disc[: random.integers(20, 33), : random.integers(20, 33)]

    p = made_up.Proposed(_WriteUnequalClasses(tmp_path, Anything, counts))
    assert not _Zeroed(p) and not p.input.keep_proportions


def test_a_trace_of_colour_is_kept(tmp_path):
    def Tinted(label, random):
        return np.uint8(_Noisy(np.full([8, 8, 1], 100), random) + np.eye(3)[label])

    p = made_up.Proposed(made_up.WriteClasses(tmp_path, Tinted, count=2))
    assert p.input.data_shape == (8, 8, 3) and p.input.needs_colour


def _Cell(side, random, level=200):
    """A crop that a disc fills, whatever its size."""
    disc = Image.fromarray(_Disc(random, radius=12, level=level * random.uniform(0.9, 1.1)))
    return np.asarray(disc.resize([round(side * random.uniform(0.95, 1.05))] * 2))


def test_classes_that_differ_only_in_size_are_asked_about(tmp_path):
    made_up.WriteClasses(tmp_path, lambda label, random: _Cell(20 + 20 * label, random))
    with pytest.raises(DataError, match=r"'b' are larger than those of 'a'.*input.canvas=4\d"):
        made_up.Proposed(tmp_path)
    assert made_up.Proposed(tmp_path, canvas=None).input.data_shape[0] < 44

    p = made_up.Proposed(tmp_path, canvas=44).input
    assert p.data_shape == (44, 44, 1) and not p.augment.zoom
    decode = made_up.InGraph(p.Set(name="input").Instantiate().DecodePicture)
    small = np.asarray(Image.open(tmp_path / "a/0.png").resize((20, 20)))
    padded = np.pad(small, 12, constant_values=128)
    np.testing.assert_array_equal(decode(pictures.FromArray(small, "small"))[..., 0], padded)


@pytest.mark.parametrize(
    ("sides", "levels"), [((20, 40), (100, 200)), ((40, 42), (200, 200)), ((40, 600), (200, 200))]
)
def test_a_size_that_is_not_needed_or_is_a_cameras_is_scaled_away(tmp_path, sides, levels):
    made_up.WriteClasses(tmp_path, lambda label, random: _Cell(sides[label], random, levels[label]))
    assert made_up.Proposed(tmp_path).input.canvas is None


def test_a_dim_picture_is_brightened_unless_the_classes_differ_in_light(tmp_path):
    def Lit(label, random):
        return _Noisy(np.full([32, 32], 100 * ratio**label), random)

    ratio = 1.0
    p = made_up.Proposed(made_up.WriteClasses(tmp_path / "alike", Lit)).input
    assert p.dim_level == pytest.approx(99.5, abs=0.3)  # The cast to bytes rounds down.
    pixels = np.float32([[40, 60], [140, 160], [0, 150]]).reshape([3, 1, 2, 1])
    data = p.Set(name="input", dim_level=140.0).Instantiate()._Preprocess(pixels)
    # The second is light enough, and the third reaches white before it reaches that level.
    expected = [[112, 168], [140, 160], [0, 255]]
    np.testing.assert_allclose(127.5 * (data[:, 0, :, 0] + 1), expected, atol=1e-3)

    for ratio in (1.7, 0.1):
        assert not made_up.Proposed(
            made_up.WriteClasses(tmp_path / str(ratio), Lit)
        ).input.dim_level
