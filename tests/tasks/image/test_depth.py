"""Pictures of over 8 bits keep their depth, and are read as the same values in any container."""

import functools
import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from lingo.errors import DataError
from lingo.tasks.image import depth, pictures
from tests.tasks.image import made_up

pytestmark = pytest.mark.unseeded

RAMP = np.linspace(0, 1, 96).reshape(8, 12, 1)
COLOUR = np.random.default_rng(0).integers(4096, size=[8, 12, 3], dtype=np.uint16)


@functools.cache
def _Decoder(value_range, least_contrast=0.0):
    decode = made_up.Decoder((8, 12, 3), value_range=value_range, least_contrast=least_contrast)
    return lambda path: decode(pictures.Read(path))


def _Save(path, values):
    Image.fromarray(values[..., 0]).save(path)
    return path


def _Png(values):
    return tf.io.encode_png(values).numpy()


def _Tiff(values, order, compress=False):
    """RGB of 16 bits, which Pillow cannot write."""
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compress else data
    tags = {256: 12, 257: 8, 258: 16, 259: 8 if compress else 1, 262: 2, 273: 122, 277: 3, 278: 8}
    entries = [struct.pack(f"{order}HHIHH", *(k, 3, 1, v, 0)) for k, v in tags.items()]
    entries.append(struct.pack(f"{order}HHII", 279, 4, 1, len(data)))
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 9)
    return header + b"".join(entries) + bytes(4) + data


def _PlanarTiff(values, order, compress=False):
    """The same, with one colour after another."""
    planes = [values[..., index].astype(f"{order}u2").tobytes() for index in range(3)]
    planes = [zlib.compress(plane) if compress else plane for plane in planes]
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8)
    sizes, tags = tuple(map(len, planes)), TiffImagePlugin.ImageFileDirectory_v2(header)
    tags.update({256: 12, 257: 8, 258: (16,) * 3, 259: 8 if compress else 1, 262: 2, 277: 3})
    tags.update({273: (0, sizes[0], sizes[0] + sizes[1]), 278: 8, 279: sizes, 284: 2})
    return header + tags.tobytes(8) + b"".join(planes)


def _Batch(p):
    generator = p.input.Set(augment=None, random_seed=1).Instantiate()
    generator.Seek(0, once=True)
    return generator.GetPreprocessedInputBatch()


@pytest.mark.slow
def test_the_same_values_in_16_bits_give_the_same_batches_and_sets(tmp_path):
    def Read(dtype):
        def Draw(label, random):
            return random.integers(10, 121, [random.integers(8, 12), 9]).astype(dtype)

        folder = made_up.WriteClasses(tmp_path / dtype, Draw, count=6)
        return _Batch(made_up.Proposed(folder, dev_share=0.3))

    deep, ordinary = Read("uint16"), Read("uint8")
    np.testing.assert_array_equal(deep.sample_ids, ordinary.sample_ids)
    np.testing.assert_array_equal(deep.data, ordinary.data)


@pytest.mark.parametrize(
    "data",
    [
        _Png(COLOUR),
        _Tiff(COLOUR, "<"),
        _Tiff(COLOUR, ">"),
        _Tiff(COLOUR, "<", compress=True),
        _PlanarTiff(COLOUR, "<"),
        _PlanarTiff(COLOUR, ">"),
        b"P6 12 8 65535\n" + COLOUR.astype(">u2").tobytes(),
    ],
    ids=["png", "tiff", "big-endian tiff", "deflated tiff", "planes", "big-endian planes", "ppm"],
)
def test_colour_of_12_bits_keeps_every_level(tmp_path, data):
    (path := tmp_path / "scan").write_bytes(data)
    np.testing.assert_allclose(_Decoder((0, 4095))(path), COLOUR / 4095 * 255, atol=1e-3)
    assert pictures.Inspect(path)[0].levels == (COLOUR.min(), COLOUR.max(), 4095, False)


def test_compressed_planes_of_16_bits_are_refused(tmp_path):
    (path := tmp_path / "scan").write_bytes(_PlanarTiff(COLOUR, "<", compress=True))
    with pytest.raises(DataError, match="compressed in separate planes"):
        pictures.Inspect(path)


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("float32", 1)])
def test_a_deep_tiff_in_which_zero_is_white(tmp_path, dtype, white):
    stored = (RAMP * white).astype(dtype)
    path = _Save(tmp_path / "scan.tif", stored)
    black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, x) for x in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))
    np.testing.assert_allclose(_Decoder((0, white))(path)[..., :1], 255 * (1 - RAMP), atol=0.01)
    np.testing.assert_array_equal(np.load(io.BytesIO(pictures.Read(path, 1))), stored)


def test_deep_grey_with_alpha_is_laid_on_white(tmp_path):
    alpha = np.where(RAMP < 0.5, 65535, 0).astype(np.uint16)
    (path := tmp_path / "scan").write_bytes(_Png(np.concatenate([COLOUR[..., :1], alpha], 2)))
    expected = np.where(alpha, COLOUR[..., :1] / 4095 * 255, 255)
    np.testing.assert_allclose(_Decoder((0, 4095))(path)[..., :1], expected, atol=1e-3)
    assert pictures.Inspect(path)[0].levels.highlight == COLOUR[..., 0].max()


@pytest.mark.parametrize("trained_on", [None, (0, 4095)])
@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("8.png", "u1", 255),
        ("8_in_16.png", "u2", 255),
        ("12.tif", "u2", 4095),
        ("16.png", "u2", 65535),
        ("unit.tif", "f4", 1),
        ("float.tif", "f4", 4095),
    ],
)
def test_another_depth_is_brought_into_range(tmp_path, trained_on, name, dtype, white):
    path = _Save(tmp_path / name, (0.9 * white * RAMP).astype(dtype))
    decoded = _Decoder(trained_on, 100.0)(path)[..., :1]
    np.testing.assert_allclose(decoded, 0.9 * 255 * RAMP, atol=1)


@pytest.mark.parametrize(("mark", "dtype"), [(-9999, "f4"), (-3.4e38, "f4"), (-32768, "i4")])
def test_a_mark_for_no_data_does_not_count_as_black(tmp_path, mark, dtype):
    values = np.round(255 * RAMP).astype(dtype)
    marked = values.copy()
    values[2:4], marked[2:4] = 0, mark
    plain, path = _Save(tmp_path / "a.tif", values), _Save(tmp_path / "b.tif", marked)
    assert pictures.Read(path) == pictures.Read(plain)
    np.testing.assert_allclose(_Decoder((0, 255))(path)[..., :1], values, atol=1e-3)


def test_a_dark_picture_is_not_brightened(tmp_path):
    dark = np.round(40 * RAMP).astype(np.uint16)
    for value_range, values in [(None, 257 * dark), ((0, 4095), 16 * dark)]:
        decoded = _Decoder(value_range, 100.0)(_Save(tmp_path / "dark.png", values))
        np.testing.assert_allclose(decoded[..., :1], dark, atol=0.2)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ([np.uint16([10, 120])], (0, 255)),
        ([np.uint16([0, 200]), np.uint16([100, 3000])], (0, 4095)),
        ([np.uint16([2570, 30840])], (0, 65535)),
        ([np.uint16([29000, 29500]), np.uint16([29200, 31000])], (29000, 31000)),
        ([np.int32([-1000, 3000])], (-1000, 3000)),
        ([np.float32([0.1, 0.7]), np.float32([0, 1.01]), np.uint16([0, 60000])], (0, 1)),
        ([np.float32([0.5, 7.5])], (0.5, 7.5)),
        ([np.uint16([0, 65535, *range(4000)])], (0, 4095)),
    ],
    ids=["8 bits", "12 bits", "widened", "thermal", "signed", "mixed", "floats", "hot pixel"],
)
def test_the_range_follows_from_the_data(arrays, expected):
    assert depth.RangeOf(list(map(depth.Measure, arrays)))[0] == expected


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.integers(0, 99), st.sampled_from([0.004, 0.03, 1, 16, 257, 300]), st.sampled_from([0, -9])
)
def test_the_check_and_the_graph_measure_alike(seed, scale, offset):
    random = np.random.default_rng(seed)
    values = np.float32(scale * random.integers(offset, 256, [random.integers(1, 700), 200, 1]))
    assert tuple(map(float, depth._MeasureInGraph(values))) == depth.Measure(values)[:3]


def test_outliers_are_drawn_in_and_stay_apart():
    drawn = depth.CompressOutliers(tf.constant([-9e3, 0, 100, 255, 1e3, 5e3, 6e4])).numpy()
    assert drawn[1:4].tolist() == [0, 100, 255]
    assert (np.diff(drawn) > 30).all() and abs(drawn - 128).max() < 400


@pytest.mark.slow
def test_a_picture_on_another_scale_is_refused_by_name(tmp_path):
    def Thermal(label, random):
        return random.integers(29000, 31000, [8, 8], np.uint16)

    made_up.WriteClasses(tmp_path / "train", Thermal, count=2)
    (tmp_path / "test/a").mkdir(parents=True)
    _Save(tmp_path / "test/a/celsius.tif", np.float32(20 + 15 * RAMP))
    p = made_up.Proposed(tmp_path)
    assert p.input.value_range == pytest.approx((29000, 31000), abs=50)
    assert p.input.least_contrast > 200
    with pytest.raises(DataError, match=r"celsius\.tif: its values are on another scale"):
        _ = p.input.Set(split="test").Instantiate().pixels
