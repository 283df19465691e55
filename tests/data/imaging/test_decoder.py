import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from batchwell import BadSample
from batchwell_service.data.imaging.decode import decode_image
from batchwell_service.data.imaging.header import upright_size
from tests.harness.image_sets import bgr, encoded, jpeg, pattern, png

KINDS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"]
# How a camera stores an upright picture under each orientation.
STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def seen(data, **settings):
    return decode_image(data, **settings).upright()


def size_of(data):
    return upright_size(lambda length: data[:length], len(data))


def error_of(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(int) - other).mean()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright_at_the_size_in_the_header(kind, orientation):
    upright = pattern(64, 96)
    data = encoded(Image.fromarray(STORED[orientation](np.asarray(upright))), kind, orientation)
    assert size_of(data) == (96, 64)
    assert error_of(seen(data), bgr(upright)) < 6


@pytest.mark.parametrize(
    ("kind", "mode", "settings"),
    [
        *((kind, "RGB", {}) for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM")),
        ("WEBP", "RGB", {"lossless": True}),
        ("WEBP", "RGBA", {}),
        ("PNG", "RGB", {"orientation": 3}),
    ],
)
def test_a_size_takes_only_the_beginning_of_the_file(kind, mode, settings):
    noise = np.random.default_rng(0).integers(0, 256, (300, 401, len(mode)), np.uint8)
    data, asked = encoded(Image.fromarray(noise), kind, **settings), []
    assert upright_size(lambda n: asked.append(n) or data[:n], len(data)) == (300, 401)
    assert sum(asked) <= 16384 < len(data)


def test_a_size_is_found_behind_a_long_header():
    assert size_of(jpeg(orientation=6, icc_profile=bytes(300_000))) == (48, 32)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [*((kind, {}) for kind in [*KINDS, "GIF", "BMP"]), ("JPEG", {"progressive": True})],
)
def test_i1_a_file_cut_at_60_percent_is_a_bad_sample(kind, settings):
    data = encoded(pattern(320, 240), kind, **settings)
    for needed in (None, (20, 20)):
        with pytest.raises(BadSample):
            decode_image(data[: len(data) * 6 // 10], needed=needed)


@pytest.mark.parametrize(("data", "reason"), [(b"", "is empty"), (b"<html>404", "not an image")])
def test_what_is_no_image_says_so(data, reason):
    assert size_of(data) == (0, 0)
    with pytest.raises(BadSample, match=reason):
        decode_image(data)


def _palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


@pytest.mark.parametrize(
    ("data", "rgb"),
    [
        (encoded(Image.new("RGBA", (8, 8), (255, 0, 0, 0))), (10, 20, 30)),
        (encoded(Image.new("RGBA", (8, 8), (210, 20, 230, 128))), (110, 20, 130)),
        (encoded(Image.new("LA", (8, 8), (255, 0))), (10, 20, 30)),
        (encoded(Image.new("L", (8, 8), 90), "JPEG"), (90, 90, 90)),
        (encoded(Image.new("1", (8, 8), 1)), (255, 255, 255)),
        (encoded(_palette()), (200, 100, 50)),
        (encoded(_palette(), transparency=1), (10, 20, 30)),
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(Image.new("I;16", (8, 8), 100 * 257)), (100, 100, 100)),
        (encoded(Image.new("I;16", (8, 8), 7), transparency=7), (10, 20, 30)),
        (cv2.imencode(".png", np.full((8, 8, 3), (0, 25700, 65535), "u2"))[1], (255, 100, 0)),
        (encoded(Image.new("F", (8, 8), 0.4), "TIFF"), (102, 102, 102)),
    ],
    ids=range(12),
)
def test_i3_every_mode_gives_three_right_channels(data, rgb):
    pixels = seen(bytes(data), background=(10, 20, 30))
    assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
    assert np.abs(pixels.astype(int) - rgb[::-1]).max() <= 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(side):
    small = jpeg()
    at = small.index(b"\xff\xc0") + 5
    chunk = b"IHDR" + struct.pack(">II", side, side) + png()[24:29]
    for data in (
        small[:at] + struct.pack(">HH", side, side) + small[at + 4 :],
        png()[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png()[33:],
    ):
        with pytest.raises(BadSample, match="over the limit of 150,000,000"):
            decode_image(data, needed=(8, 8))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize(
    ("needed", "scale"),
    [((161, 80), 1), ((160, 81), 1), ((160, 80), 2), ((81, 40), 2), ((80, 40), 4), ((8, 4), 8)],
)
def test_a_jpeg_is_reduced_only_to_twice_the_output_or_more(mode, needed, scale):
    data = encoded(pattern(640, 320).convert(mode), "JPEG", orientation=6, quality=95)
    reduced = seen(data, needed=needed)
    assert reduced.shape == (640 // scale, 320 // scale, 3)
    whole = cv2.resize(seen(data), reduced.shape[1::-1], interpolation=cv2.INTER_AREA)
    assert error_of(reduced, whole) < 3


def _srgb():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_an_rgb_profile_applies_when_asked_for(kind):
    swapped = _srgb().replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    data = encoded(pattern(), kind, icc_profile=swapped)
    assert np.array_equal(seen(data), seen(encoded(pattern(), kind)))
    assert error_of(seen(data, color_profiles=True), seen(data)[..., ::-1]) < 1


@pytest.mark.parametrize("profile", [_srgb(), b"damaged"], ids=["srgb", "damaged"])
def test_a_profile_that_says_nothing_changes_nothing(profile):
    assert np.array_equal(seen(jpeg(icc_profile=profile), color_profiles=True), seen(jpeg()))


def test_damaged_exif_data_do_not_spoil_a_picture():
    data = encoded(pattern(), exif=b"Exif\0\0not a directory")
    assert size_of(data) == (32, 48)
    assert np.array_equal(seen(data), bgr(pattern()))


def test_the_awkward_real_files_look_as_they_should(data):
    files = sorted((data / "images_odd").glob("*/*"))
    assert len(files) == 56
    pictures = {}
    for file in files:
        pixels = pictures[file.name] = seen(file.read_bytes())
        assert size_of(file.read_bytes()) == pixels.shape[:2], file
        with Image.open(file) as image:
            if image.mode.startswith("I;16"):
                expected = np.dstack([np.asarray(image) / 257] * 3)
                expected[np.asarray(image) == image.info.get("transparency")] = 255
            elif image.mode in ("LAB", "CMYK"):
                continue
            else:
                layer = ImageOps.exif_transpose(image).convert("RGBA")
                expected = bgr(Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer))
        assert error_of(pixels, expected) < 1, file
    for name in ("hopper.Lab.tif", "hopper_orientation_6.webp", "hopper.avif"):
        assert error_of(pictures[name], pictures["hopper.png"]) < 8, name
    for name in ("pil_sample_cmyk.jpg", "tiff_strip_cmyk_jpeg.tif"):  # a red corner on black
        assert error_of(pictures[name][2, 2], np.array([0, 0, 255])) < 25, name
        assert pictures[name][-2, -2].max() < 40, name


def test_a_jpeg_with_a_hole_is_bad_and_one_with_stray_bytes_is_not():
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    whole = cv2.imencode(".jpg", noise)[1].tobytes()
    cut = whole[: len(whole) * 6 // 10]
    for damaged in (cut + b"\xff\xd9", cut + bytes(len(whole) - len(cut))):
        with pytest.raises(BadSample, match="damaged or cut short"):
            decode_image(damaged)
    tables = whole.index(b"\xff\xdb")
    untidy = decode_image(whole[:tables] + b"ab" + whole[tables:])
    assert np.array_equal(untidy.pixels, decode_image(whole).pixels)
