"""Our own JPEG decoder, against libjpeg."""

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile

from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.data.imaging.baseline import decoder, scan, starts
from batchwell_service.data.imaging.baseline.decoder import decode_part
from batchwell_service.data.imaging.baseline.layout import read_layout
from batchwell_service.data.imaging.decode import open_plain_jpeg, warm_up_decoding
from tests.data.imaging.fences import fence_arrays
from tests.data.imaging.odd_jpegs import odd_jpeg
from tests.harness.image_sets import encoded
from tests.harness.pictures import Stream, folder_entry, texture, write_photos

SAMPLINGS = ["4:4:4", "4:2:2", "4:2:0"]


@pytest.fixture(autouse=True)
def _fences(monkeypatch):
    warm_up_decoding()
    fence_arrays(monkeypatch, np.random.default_rng(0), decoder, scan, starts)


def jpeg(pixels, **settings):
    return encoded(Image.fromarray(pixels), "JPEG", **settings)


def ours(data, box=(0, 0, 1 << 16, 1 << 16)):
    layout = read_layout(data)
    return layout and decode_part(data, layout, box)


def libjpeg(data):
    return simplejpeg.decode_jpeg(data, "BGR", strict=True)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_pixels_are_libjpegs_for_any_size_quality_table_and_restart_interval(sampling, monkeypatch):
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1 << 20)  # Pillow's guess is too small for noise
    rng = np.random.default_rng(0)
    for number in range(150):
        size = tuple(rng.integers(32, 200, 2).tolist())
        extremes = rng.integers(0, 2, (*size, 3), np.uint8) * 255
        pixels = (texture(size, number), extremes, np.full_like(extremes, number))[number % 3]
        data = jpeg(
            pixels,
            subsampling=sampling,
            quality=int(rng.choice([1, 30, 75, 95, 100])),
            optimize=bool(number % 2),
            restart_marker_blocks=int(rng.choice([0, 0, 1, 3, 8, 50, 5000])),
        )
        assert np.array_equal(ours(data), libjpeg(data)), number


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_part_has_the_pixels_of_the_whole(sampling):
    rng = np.random.default_rng(1)
    for size in [(32, 33), (97, 301), (160, 144)]:
        data = jpeg(texture(size), subsampling=sampling, quality=92)
        whole = libjpeg(data)
        for _ in range(300):
            (top, bottom), (left, right) = (sorted(rng.integers(-20, s + 20, 2)) for s in size)
            part = np.s_[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
            found = ours(data, tuple(map(int, (top, left, bottom, right))))
            assert np.array_equal(found[part], whole[part])


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("interval", [0, 700])
def test_pixels_are_libjpegs_whether_or_not_a_guess_falls_into_step(sampling, interval):
    """Alike units can keep a walker out of step for good, and flat ones fill its notes early."""
    busy, flat = texture((640, 1024)), np.full((2048, 1024, 3), 99, np.uint8)
    alike = np.tile(texture((16, 16)), (40, 64, 1))
    for pixels in (busy, flat, alike, np.vstack([flat, busy]), np.vstack([busy, alike, flat])):
        data = jpeg(pixels, subsampling=sampling, quality=90, restart_marker_blocks=interval)
        assert np.array_equal(ours(data), libjpeg(data))


def test_a_wrong_code_is_found_in_any_walkers_share():
    data = jpeg(texture((480, 640)), quality=90)
    for at in range(read_layout(data).start, len(data) - 2, 997):
        at += data[at - 1] == 0xFF
        assert ours(data[:at] + b"\xff\0" * 6 + data[at:], (0, 0, 8, 8)) is None, at


def test_pixels_are_libjpegs_for_any_prefix_code():
    rng = np.random.default_rng(3)
    for number in range(100):
        data = odd_jpeg(rng)
        assert np.array_equal(ours(data), libjpeg(data)), number


def test_coded_data_that_end_early_are_refused_whatever_lies_behind_them():
    rng = np.random.default_rng(4)
    for _ in range(20):
        data = odd_jpeg(rng)
        start, end = read_layout(data).start, len(data) - 2
        for cut in (start, *rng.integers(start, end, 30), *range(end - 20, end)):
            assert ours(data[:cut]) is None and ours(data[:cut] + b"\xff\xd9") is None


def test_real_photos_are_libjpegs(data):
    for file in sorted((data / "coco/images").iterdir()):
        content = file.read_bytes()
        assert np.array_equal(ours(content), libjpeg(content)), file.name


def test_a_file_that_is_cut_short_is_bad_even_if_the_crop_is_whole():
    whole = jpeg(texture((200, 200)))
    for content in (whole[:-300], whole[:-300] + b"\xff\xd9"):
        with pytest.raises(BadSample, match="cut short"):
            open_plain_jpeg(content).part((0, 0, 8, 8))


def test_stray_bytes_at_the_end_are_left_to_libjpeg():
    whole = jpeg(texture((64, 64)))
    untidy = whole[:-2] + bytes(20) + whole[-2:]
    assert ours(untidy) is None
    assert np.array_equal(open_plain_jpeg(untidy).whole(), libjpeg(whole))


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("L", {}),
        ("CMYK", {}),
        ("RGB", {"progressive": True}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"orientation": 6}),
    ],
)
def test_other_kinds_are_not_taken_for_plain(mode, settings):
    image = Image.fromarray(texture((64, 64))).convert(mode)
    assert open_plain_jpeg(encoded(image, "JPEG", **settings)) is None


def test_a_variable_turns_the_decoder_off(monkeypatch, tmp_path):
    write_photos(tmp_path / "images", [(64, 80)], suffix="jpg")
    stream = Stream(tmp_path, folder_entry("image"))
    (expected,) = stream.pixels()
    monkeypatch.delattr(decoder, "decode_part")
    monkeypatch.setenv("BATCHWELL_JPEG_DECODER", "libjpeg")
    warm_up_decoding()
    assert np.array_equal(stream.pixels()[0], expected)
    monkeypatch.setenv("BATCHWELL_JPEG_DECODER", "turbo")
    with pytest.raises(InvalidInput, match="BATCHWELL_JPEG_DECODER is 'turbo'; set it to"):
        stream.pixels()
