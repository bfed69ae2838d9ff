"""Pictures in every mode and format must come out as Pillow shows them."""

import io
import os
import struct
import sys
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, TiffImagePlugin

from lingo.core.data.readers import folders
from lingo.errors import DataError
from lingo.tasks.image import classifier, pictures
from tests.tasks.image import made_up

pytestmark = pytest.mark.unseeded

SHAPE = (24, 40, 3)
_ROWS, _COLUMNS = np.mgrid[:24, :40]
RGB = np.uint8(np.stack([_ROWS * 10, _COLUMNS * 6, 250 - _ROWS * 4 - _COLUMNS * 3], -1))


def _Decoder(shape, **options):
    decode = made_up.Decoder(shape, **options)
    return lambda data: decode(data).astype(int)


DECODE = _Decoder(SHAPE)


def _Bytes(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _AsShown(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


def _InMode(mode):
    image = Image.fromarray(RGB).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(np.uint8(_COLUMNS * 6)))
    return image


MODES = {
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA"],
    "JPEG": ["L", "RGB", "CMYK"],
    "GIF": ["L", "P"],
    "BMP": ["1", "L", "P", "RGB", "RGBA"],
    "WEBP": ["RGB", "RGBA"],
    "TIFF": ["1", "L", "P", "RGBA", "CMYK"],
    "PPM": ["1", "L", "RGB"],
}


@pytest.mark.parametrize(("kind", "mode"), [(k, m) for k, modes in MODES.items() for m in modes])
def test_every_mode_and_format(tmp_path, kind, mode):
    data = _Bytes(_InMode(mode), kind)
    (tmp_path / "misnamed.jpg").write_bytes(data)
    assert np.abs(DECODE(pictures.Read(tmp_path / "misnamed.jpg")) - _AsShown(data)).max() <= 2


@pytest.mark.parametrize("mode", ["L", "P", "RGBA"])
def test_an_export_reads_the_bmps_that_training_converts(mode):
    data = _Bytes(_InMode(mode), "BMP")
    np.testing.assert_array_equal(DECODE(data), _AsShown(data))


@pytest.mark.parametrize(("mode", "clear"), [("P", 40), ("L", 100), ("RGB", (0, 0, 250))])
def test_a_transparent_colour_becomes_white(mode, clear):
    image = _InMode(mode)
    image.putpixel((0, 0), clear)
    data = _Bytes(image, "PNG", transparency=clear)
    assert DECODE(data)[0, 0].tolist() == [255, 255, 255]
    np.testing.assert_array_equal(DECODE(data), _AsShown(data))


def _Drawing(ink, kind):
    """A bar of one grey level, on a transparent background that is of the same level."""
    drawing = Image.new("RGBA", (40, 24), (ink, ink, ink, 0))
    drawing.paste((ink, ink, ink, 255), (10, 0, 20, 24))
    return _Bytes(drawing, kind, lossless=True)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_does_not_vanish_into_its_background(kind, ink):
    assert DECODE(_Drawing(ink, kind))[0, [0, 15, 30], 0].tolist() == [255 - ink, ink, 255 - ink]


def test_an_older_run_keeps_its_backgrounds_and_its_top_8_bits():
    decode = _Decoder(SHAPE, reading_version=1)
    assert (decode(_Drawing(255, "PNG")) == 255).all() and not decode(_Drawing(0, "GIF")).any()
    assert (decode(_Bytes(Image.fromarray(np.full([24, 40], 4095, np.uint16)), "PNG")) == 15).all()


@pytest.mark.parametrize("kind", ["HEIF", "AVIF", "JPEG2000"])
def test_phones_photographs_are_read_upright(tmp_path, kind):
    pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = RGB if kind == "JPEG2000" else np.rot90(RGB)
    Image.fromarray(stored).save(tmp_path / "photo", kind, exif=exif.tobytes(), quality=95)
    assert pictures.IsPicture(tmp_path / "photo")
    assert pictures.Inspect(tmp_path / "photo")[0][:3] == (24, 40, True)
    assert np.abs(DECODE(pictures.Read(tmp_path / "photo")) - RGB).mean() < 4  # They are lossy.


def test_heic_without_its_library_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(DataError, match=r"a\.heic: Reading HEIC needs pillow-heif.*extra heif"):
        pictures.Read(tmp_path / "a.heic")


def test_padding_keeps_the_proportions():
    decode = _Decoder((8, 8, 1), keep_proportions=True)
    rows = decode(_Bytes(Image.new("L", (40, 10)), "PNG"))[..., 0]
    assert rows.tolist() == [[level] * 8 for level in (128, 128, 128, 0, 0, 128, 128, 128)]


def test_what_cannot_be_made_like_the_training_pictures_is_refused():
    decode = _Decoder(SHAPE, needs_colour=True, aspect_ratios=(1.0, 1.5))
    decode(_Bytes(_InMode("RGB").resize((9, 16)), "PNG"))
    for size in (10, 31), (46, 10):
        with pytest.raises(tf.errors.InvalidArgumentError, match="far wider or taller"):
            decode(_Bytes(_InMode("RGB").resize(size), "PNG"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="it is grey"):
        decode(_Bytes(_InMode("L").convert("RGB"), "JPEG"))


def test_a_thumbnail_and_other_light_are_refused(tmp_path):
    def Draw(number, random):  # Blue counts least in the grey level, which is 60 on average.
        return np.uint8(random.normal([48, 50, 143], 8, [32, 32, 3]))

    p = made_up.Proposed(made_up.WriteClasses(tmp_path, Draw, count=2), flat_below=0.0)
    assert p.input.least_pixels == 64
    assert p.input.mean_levels == pytest.approx((36, 94), abs=1)
    decode = made_up.InGraph(p.input.Set(name="input", flat_below=0.0).Instantiate().DecodePicture)
    pixels = Draw(0, np.random.default_rng(1))
    for usual in (pixels[:8, :8], pixels * 0.7, pixels * 1.4):
        assert decode(_Bytes(Image.fromarray(np.uint8(usual)), "PNG")).shape == (32, 32, 3)
    unusual = {"under 64 pixels": pixels[:7, :8], "darker": pixels // 2, "brighter": 255 - pixels}
    for fault, changed in unusual.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=fault):
            decode(_Bytes(Image.fromarray(changed), "PNG"))


@pytest.mark.slow
@pytest.mark.parametrize(("paper", "ink"), [(0, 60), (220, 180)])
def test_an_exports_examples_are_lit_like_the_training_pictures(tmp_path, paper, ink):
    def Draw(number, random):
        pixels = np.full([16, 16], paper, np.uint8)
        pixels[tuple(random.integers(16, size=2))] = ink
        return pixels

    p = made_up.Proposed(made_up.WriteClasses(tmp_path, Draw, count=2))
    assert not p.input.mean_levels[0] < 128 < p.input.mean_levels[1]
    decode = made_up.InGraph(p.input.Set(name="input").Instantiate().DecodePicture)
    for example in classifier._ExampleFiles(p.input.data_shape, 3, p.input.mean_levels):
        assert decode(example).shape == (16, 16, 1)


@pytest.mark.slow
def test_a_flat_picture_is_refused_unless_training_had_one(tmp_path):
    def Draw(number, random):
        return random.integers(256, size=[8, 8], dtype=np.uint8)

    def Server():
        p = made_up.Proposed(tmp_path)
        p.input.Set(name="input", mean_levels=None)
        return made_up.InGraph(p.input.Instantiate().DecodePicture)

    made_up.WriteClasses(tmp_path, Draw, count=2)
    decode, dark = Server(), Draw(0, np.random.default_rng(0)) // 64
    flat = [Image.new("RGB", (8, 8), colour) for colour in ("black", "white", "red")]
    flat += [Image.new("I;16", (8, 8)), Image.new("RGBA", (8, 8)), Image.fromarray(dark)]
    for image in flat:
        with pytest.raises(tf.errors.InvalidArgumentError, match="one flat colour"):
            decode(_Bytes(image, "PNG"))
    assert decode(_Bytes(Image.fromarray(dark * 5), "PNG")).max() == 15
    flat[1].save(tmp_path / "a/blank.png")
    assert not Server()(_Bytes(flat[0], "PNG")).any()


def _Tiff(path, *further):
    """`RGB`, and then a page for each `(width, height, NewSubfileType)`."""
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as file:
        for *size, purpose in [(40, 24, 0), *further]:
            Image.fromarray(RGB).resize(size).save(file, "TIFF", tiffinfo={254: purpose})
            file.newFrame()
    return path


@pytest.mark.parametrize("further", [[(20, 12, 0), (10, 6, 0)], [(9, 9, 1)], [(40, 24, 4)]])
def test_a_tiffs_pyramid_thumbnail_and_mask_are_no_pages(tmp_path, further):
    np.testing.assert_array_equal(DECODE(pictures.Read(_Tiff(tmp_path / "a", *further))), RGB)


@pytest.mark.parametrize("page", [(40, 24, 0), (39, 23, 2), (80, 48, 0), (12, 20, 0)])
def test_a_tiff_of_several_pages_is_refused_but_for_an_older_run(tmp_path, page):
    path = _Tiff(tmp_path / "scan.tif", (10, 6, 1), page)
    for read in pictures.Read, pictures.Inspect:
        with pytest.raises(DataError, match=r"scan\.tif: it is a TIFF of several pages"):
            read(path)
    np.testing.assert_array_equal(DECODE(pictures.Read(path, reading_version=1)), RGB)


@pytest.mark.parametrize("options", [{}, {"transparency": 1}])
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_png_of_few_colours(bits, options):
    data = _Bytes(_InMode("RGB").quantize(2**bits), "PNG", bits=bits, **options)
    np.testing.assert_array_equal(DECODE(data), _AsShown(data))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, kind):
    dtype = np.int32 if kind == "PPM" else np.uint16  # What Pillow 10 writes as 16 bits.
    Image.fromarray(RGB[..., 0].astype(dtype) * 257).save(tmp_path / "deep", kind)
    np.testing.assert_array_equal(DECODE(pictures.Read(tmp_path / "deep"))[..., 1], RGB[..., 0])


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_refused_except_by_an_older_run(tmp_path, kind):
    first = _InMode("RGB")
    data = _Bytes(first, kind, save_all=True, append_images=[ImageOps.invert(first)])
    (path := tmp_path / "film").write_bytes(data)
    for read in (pictures.Inspect, pictures.Read):
        with pytest.raises(DataError, match="film: it is an animation"):
            read(path)
    if kind != "AVIF":  # No graph reads that.
        with pytest.raises(tf.errors.InvalidArgumentError, match="it is an animation"):
            DECODE(data)
    older = _Decoder(SHAPE, reading_version=1)(pictures.Read(path, 1))
    assert np.abs(older - _AsShown(data)).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_picture_upright(tmp_path, kind, orientation):
    stored = Image.fromarray(RGB.transpose(1, 0, 2) if orientation > 4 else RGB)
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif.update({0x010F: "A camera", 0x0112: orientation})
    data = _Bytes(stored, kind, exif=exif)
    (tmp_path / "photo").write_bytes(data)
    assert np.abs(DECODE(pictures.Read(tmp_path / "photo")) - _AsShown(data)).max() <= 2
    assert pictures.Inspect(tmp_path / "photo")[0][:2] == (24, 40)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([b"", b"II*\0\x08\0\0\0", b"MM\0*"]), st.binary(max_size=40))
def test_damaged_exif_is_passed_over(start, rest):
    data = _Bytes(_InMode("RGB"), "JPEG")
    block = b"Exif\0\0" + start + rest
    damaged = data[:2] + b"\xff\xe1" + struct.pack(">H", len(block) + 2) + block + data[2:]
    np.testing.assert_array_equal(DECODE(damaged), DECODE(data))


@pytest.mark.parametrize(
    ("kind", "size"), [("JPEG", (1600, 960)), ("PNG", (333, 50)), ("PNG", (1, 1))]
)
def test_resizing_and_grey_agree_with_pillow(kind, size):
    image = Image.fromarray(RGB).resize(size)
    expected = image.resize((20, 12), Image.Resampling.BILINEAR).convert("L")
    assert np.abs(_Decoder((12, 20, 1))(_Bytes(image, kind))[..., 0] - expected).max() <= 2


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    small = _Bytes(_InMode("L"), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    path = tmp_path / "huge.png"
    path.write_bytes(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    with pytest.raises(DataError, match=r"huge\.png.*limit of 120,000,000 pixels"):
        pictures.Read(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not a JPEG"),
        (_Bytes(_InMode("RGB"), "TIFF")[:-200], "damaged"),
        (_Bytes(Image.new("F", (4, 4), np.nan), "TIFF"), "finite"),
    ],
    ids=["empty", "html", "truncated", "nan"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, data, cause):
    (tmp_path / "bad.png").write_bytes(data)
    with pytest.raises(DataError, match=rf"bad\.png: .*{cause}"):
        pictures.Read(tmp_path / "bad.png")


def test_find_tells_pictures_from_strays(tmp_path):
    folder = tmp_path / "cats"
    (folder / "more").mkdir(parents=True)
    (folder / "more" / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    for name in ["a [1]*.PNG", "no suffix", "more/ü.jpg", "._a.png", ".DS_Store", "Thumbs.db"]:
        _InMode("L").save(folder / name, "PNG")
    (folder / "notes.txt").write_text("P1 is the best of them")
    found, strays = folders.Find(folder, pictures.IsPicture)
    assert found == [folder / "a [1]*.PNG", folder / "more/ü.jpg", folder / "no suffix"]
    assert strays == [folder / "notes.txt", folder / "pipe"]


@pytest.mark.parametrize(("mode", "white"), [("RGBX", 256), ("RGBA", 256), ("RGBA", 2)])
def test_a_tiffs_fourth_band_is_not_dropped_but_for_an_older_run(tmp_path, mode, white):
    bands = np.random.default_rng(0).integers(white, size=(6, 8, 4), dtype=np.uint8)
    bands[:3] = 0  # As at the edge of a mosaic.
    Image.frombytes(mode, (8, 6), bands.tobytes()).save(path := tmp_path / "field.tif")
    with pytest.raises(DataError, match="a further band, such as infrared"):
        pictures.Inspect(path)
    assert pictures.Inspect(path, reading_version=1)[0].width == 8


@pytest.mark.parametrize(
    "alpha", [np.array([0, 90, 255, 160])[_COLUMNS % 4], 128 + 0 * _ROWS, 5.3 * _COLUMNS]
)
def test_a_tiffs_mask_or_even_transparency_is_no_band(tmp_path, alpha):
    pixels = np.dstack([RGB, np.uint8(alpha)])
    Image.fromarray(pixels).save(path := tmp_path / "cutout.tif")
    assert pictures.Inspect(path)[0].width == SHAPE[1]
