"""A picture with an ICC profile must come out as Little CMS, by way of Pillow, shows it in sRGB."""

import io
import itertools
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageCms

from lingo.tasks.image import pictures
from tests.tasks.image import made_up

pytestmark = pytest.mark.unseeded

RGB = np.random.default_rng(0).integers(256, size=[24, 40, 3], dtype=np.uint8)
DECODE = made_up.Decoder(RGB.shape)
SRGB = ImageCms.createProfile("sRGB")
DISPLAY_P3 = [[0.5151, 0.2412, -0.0011], [0.292, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]]


def _Fixed(*numbers):
    return b"".join(struct.pack(">i", round(65536 * x)) for x in numbers)


def _Parametric(form, *numbers):
    return b"para" + struct.pack(">IHH", 0, form, 0) + _Fixed(*numbers)


def _Table(*values):
    return b"curv" + struct.pack(f">II{len(values)}H", 0, len(values), *values)


CURVES = {
    "as in sRGB": _Parametric(3, 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
    "linear": _Table(),
    "gamma": _Table(461),
    "table": _Table(*np.round(65535 * np.linspace(0, 1, 37) ** 1.8).astype(int)),
    "form 0": _Parametric(0, 2.2),
    "form 1": _Parametric(1, 2.2, 1.1, -0.1),
    "form 2": _Parametric(2, 2.0, 0.95, 0.02, 0.05),
    "form 4": _Parametric(4, 2.2, 0.9, 0.08, 0.1, 0.1, 0.02, 0.01),
}


def _Profile(tags, kind=b"mntrRGB XYZ "):
    tags = {b"wtpt": b"XYZ " + _Fixed(0, 0.9642, 1, 0.8249), **tags}
    table, data = b"", b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    header = struct.pack(">III", 132 + len(table + data), 0, 0x02100000) + kind + bytes(12)
    header = (header + b"acsp").ljust(68, b"\0") + _Fixed(0.9642, 1, 0.8249)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def _P3(curve=CURVES["as in sRGB"], filler=0):
    tags = {b"cprt": b"text" + bytes(5 + filler)}
    for letter, primary in zip("rgb", DISPLAY_P3, strict=True):
        tags[f"{letter}XYZ".encode()] = b"XYZ " + _Fixed(0, *primary)
        tags[f"{letter}TRC".encode()] = curve
    return _Profile(tags)


def _ForPrint():
    """Inks that leave paper grey, so that no plain formula gives the same."""
    corners = itertools.product([0, 1], repeat=4)
    lab = [
        (200 - 30 * (c + m) - 100 * k, 128 + 40 * (m - c), 128 + 50 * y) for c, m, y, k in corners
    ]
    ramp = bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + _Fixed(*np.eye(3).ravel())
    return _Profile(
        {b"A2B0": table + 4 * ramp + np.uint8(lab).tobytes() + 3 * ramp}, b"prtrCMYKLab "
    )


def _Saved(path, profile, image=None):
    (image or Image.fromarray(RGB)).save(path, icc_profile=profile, lossless=True)
    return path


def _Gap(path, intent=ImageCms.Intent.RELATIVE_COLORIMETRIC):
    image = Image.open(path)
    profile = io.BytesIO(image.info["icc_profile"])
    shown = np.asarray(ImageCms.profileToProfile(image, profile, SRGB, intent, "RGB"), int)
    assert np.abs(shown - np.asarray(image.convert("RGB"))).max() > 20
    return np.abs(DECODE(pictures.Read(path)) - shown).max()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_display_p3_in_every_format(tmp_path, suffix):
    assert _Gap(_Saved(tmp_path / f"p3.{suffix}", _P3())) <= 2


@pytest.mark.parametrize("curve", CURVES)
def test_every_form_of_tone_curve(tmp_path, curve):
    assert _Gap(_Saved(tmp_path / "a.png", _P3(CURVES[curve]))) <= 2


def test_a_profile_in_several_segments_of_a_jpeg(tmp_path):
    assert _Gap(_Saved(tmp_path / "a.jpg", _P3(filler=140_000))) <= 2


def test_a_deep_picture_is_converted_like_one_of_8_bits(tmp_path):
    shallow = DECODE(pictures.Read(_Saved(tmp_path / "a.png", _P3())))
    file = io.BytesIO()
    np.save(file, np.float32(RGB) * 257)
    assert np.abs(DECODE(file.getvalue() + _P3()) - shallow.astype(int)).max() <= 1


def test_a_profile_for_print_is_applied_to_a_file_and_refused_by_the_graph(tmp_path):
    path = _Saved(tmp_path / "a.jpg", _ForPrint(), Image.fromarray(RGB).convert("CMYK"))
    assert _Gap(path, ImageCms.Intent.PERCEPTUAL) == 0
    with pytest.raises(tf.errors.InvalidArgumentError, match="Convert it to sRGB"):
        DECODE(path.read_bytes())


def test_srgb_and_older_runs_keep_every_pixel(tmp_path):
    srgb = _Saved(tmp_path / "srgb.png", ImageCms.ImageCmsProfile(SRGB).tobytes())
    np.testing.assert_array_equal(DECODE(pictures.Read(srgb)), RGB)
    as_before = made_up.Decoder(RGB.shape, reading_version=1)
    np.testing.assert_array_equal(
        as_before(pictures.Read(_Saved(tmp_path / "a.png", _P3()), 1)), RGB
    )


def test_a_profile_that_is_not_the_pictures_own_changes_nothing(tmp_path):
    def Decoded(name, profile, mode="RGB", appended=b""):
        path = _Saved(tmp_path / name, profile, Image.fromarray(RGB).convert(mode))
        path.write_bytes(path.read_bytes() + appended)
        return DECODE(pictures.Read(path)).astype(int)

    second_picture = _Saved(tmp_path / "second.jpg", _P3()).read_bytes()
    plain = Decoded("a.jpg", None)
    assert (Decoded("a.jpg", None, appended=second_picture) == plain).all()
    assert (Decoded("a.jpg", _ForPrint()) == plain).all()
    assert np.abs(Decoded("a.jpg", _P3()[:300]) - plain).max() <= 2  # Pillow decodes this one.
    for name in ("a.png", "a.tif"):
        assert (Decoded(name, _ForPrint()) == RGB).all()
    for name in ("a.jpg", "a.png", "a.tif"):
        assert (Decoded(name, _P3(), "L") == Decoded(name, None, "L")).all()


def test_a_profile_with_unaligned_tags_goes_to_pillow(tmp_path):
    profile = bytearray(_P3())
    end = 132 + 12 * profile[131]
    for place in range(136, end, 12):
        struct.pack_into(">I", profile, place, struct.unpack_from(">I", profile, place)[0] + 1)
    profile.insert(end, 0)
    struct.pack_into(">I", profile, 0, len(profile))
    path = _Saved(tmp_path / "a.png", bytes(profile))
    assert _Gap(path, ImageCms.Intent.PERCEPTUAL) == 0
    with pytest.raises(tf.errors.InvalidArgumentError, match="Convert it to sRGB"):
        DECODE(path.read_bytes())


@pytest.mark.parametrize("count", [0, 3, 1000, 0x55555556, 0x80000000, 0xFFFFFFFF])
def test_a_file_is_read_whatever_number_of_tags_its_profile_claims(tmp_path, count):
    profile = bytearray(_P3())
    struct.pack_into(">I", profile, 128, count)
    path = _Saved(tmp_path / "a.png", bytes(profile))
    with tf.Graph().as_default():
        encoded = pictures.Read(path)
    assert DECODE(encoded).shape == RGB.shape


def test_format_1_knows_a_deep_tiff_by_its_png(tmp_path):
    deep, png = Image.fromarray(np.uint16(RGB[..., 0]) * 200), io.BytesIO()
    deep.save(tmp_path / "a.tif")
    deep.save(png, "PNG", compress_level=0)
    assert pictures.BytesInFormat1(tmp_path / "a.tif") == png.getvalue()
