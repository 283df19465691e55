"""PNG, TIFF and the rarer formats: right pixels, or a bad sample with the true reason."""

import itertools
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from batchwell import BadSample
from batchwell_service.data.imaging import decode
from batchwell_service.data.imaging.decode import decode_image
from batchwell_service.data.imaging.header import upright_size
from tests.data.imaging.odd_files import chunk, raw_png, raw_tiff
from tests.harness.image_sets import encoded, pattern

PICTURE = pattern(48, 64)
RGB = np.asarray(PICTURE)
GREY = RGB[..., :1]
LONG = bytes(1_800_000)


def seen(data, **settings):
    """RGB, at the size that a scan finds."""
    pixels = decode_image(data, **settings).upright()[..., ::-1]
    assert upright_size(lambda length: data[:length], len(data)) == pixels.shape[:2]
    return pixels


def refused(data, reason):
    with pytest.raises(BadSample, match=reason):
        decode_image(data)


def interlaced_rows(pixels):
    steps = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    passes = [pixels[y::dy, x::dx] for x, y, dx, dy in [*steps, (0, 1, 1, 2)]]
    return [row.tobytes() for each in passes if each.size for row in each]


@pytest.mark.parametrize("rows", [2, 63])
def test_a_png_whose_data_end_early_is_bad(rows):
    refused(raw_png(48, 64, RGB[:rows]), "cut short")
    refused(raw_png(48, 64, interlaced_rows(RGB)[:-rows], is_interlaced=True), "cut short")
    refused(raw_png(48, 64, [bytes(6)] * rows, bits=1, colours=0), "cut short")


@pytest.mark.parametrize("size", [(64, 48), (1, 1), (3, 9), (9, 2)])
def test_a_whole_png_passes_the_count(size):
    for pixels in (RGB[: size[0], : size[1]], np.zeros((*size, 3), np.uint8)):
        data = raw_png(*size[::-1], interlaced_rows(pixels), is_interlaced=True)
        assert np.array_equal(seen(data), pixels)
        assert np.array_equal(seen(raw_png(*size[::-1], [row.tobytes() for row in pixels])), pixels)


def test_damage_anywhere_in_a_pngs_pixels_is_bad_and_a_spoilt_end_is_not():
    whole = raw_png(48, 64, RGB)
    for at in range(60, len(whole) - 30, 23):
        refused(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :], "damaged|short|decoded")
    refused(whole[: len(whole) // 2].ljust(len(whole), b"\0"), "damaged|short|decoded")
    wrong_crc = whole[:-16] + bytes(4) + whole[-12:]
    for data in (whole[:-12], whole[:-16], whole + b"trailer", wrong_crc):
        assert np.array_equal(seen(data), RGB)


@pytest.mark.parametrize(
    "odd",
    [
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(LONG)),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(LONG)),
        chunk(b"iCCP", b"large\0\0" + zlib.compress(LONG)),
        chunk(b"iCCP", b"damaged\0\7xyz"),
        chunk(b"iTXt", b"XML:com.adobe.xmp"),
        chunk(b"tEXt", b"a\0b")[:-4] + bytes(4),
        chunk(b"pHYs", b"\1") + chunk(b"gAMA", b"") + chunk(b"tRNS", b"\1"),
        chunk(b"fcTL", b"\1") + chunk(b"a 1?", b"x"),
    ],
    ids=range(8),
)
def test_odd_metadata_cost_a_png_neither_pixels_nor_orientation(odd):
    exif = Image.Exif()
    exif[0x0112] = 6
    turn = chunk(b"eXIf", exif.tobytes()[6:])
    assert np.array_equal(seen(raw_png(48, 64, RGB, after=odd)), RGB)
    turned = raw_png(48, 64, RGB, before=odd + turn)
    assert np.array_equal(seen(turned, color_profiles=True), np.rot90(RGB, -1))


def test_a_long_text_still_turns_a_png_and_a_long_profile_still_applies():
    xmp = zlib.compress(LONG + b'tiff:Orientation="3"')
    text = chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + xmp)
    assert np.array_equal(seen(raw_png(48, 64, RGB, before=text)), np.rot90(RGB, 2))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    pixels = seen(encoded(PICTURE, icc_profile=swapped + LONG), color_profiles=True)
    assert np.abs(pixels.astype(int) - RGB[..., ::-1]).mean() < 1


def test_a_pngs_clear_colour_is_that_of_its_own_depth():
    clear = chunk(b"tRNS", b"\0\5")
    grey = raw_png(2, 1, [b"\x5f"], bits=4, colours=0, before=clear)
    assert seen(grey, background=(1, 2, 3)).tolist() == [[[1, 2, 3], [255, 255, 255]]]
    row = struct.pack(">6H", 0x1234, 0, 0, 0x1235, 0, 0)
    deep = raw_png(2, 1, [row], bits=16, before=chunk(b"tRNS", row[:6]))
    assert seen(deep, background=(1, 2, 3)).tolist() == [[[1, 2, 3], [18, 0, 0]]]


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF"])
def test_damaged_exif_data_cost_no_pixels(kind):
    exif = Image.Exif()
    exif[0x010F] = "maker"
    whole = encoded(PICTURE, kind, exif=exif)
    assert whole.count(b"MM\0*") == 1
    assert np.array_equal(seen(whole.replace(b"MM\0*", b"????")), seen(whole))


def test_odd_tags_cost_a_tiff_no_pixels():
    data = raw_tiff(RGB, tags={270: [1, 2, 3], 700: [5], 34665: [1 << 30], 34675: [7]})
    at = data.rindex(struct.pack("<HHI", 270, 4, 3)) + 8
    beyond = data[:at] + struct.pack("<I", 1 << 30) + data[at + 4 :]
    assert np.array_equal(seen(beyond, color_profiles=True), RGB)


def stored_as(levels, dtype):
    white = 1 if dtype[1] == "f" else 65535 if dtype[2] != "1" else 255
    values = levels / 255 * white
    return (values if white == 1 else values.round()).astype(dtype)


@pytest.mark.parametrize("kind", ["u1", "u2", "u4", "i4", "f4", "f8"])
def test_tiff_samples_are_right_in_any_byte_order_and_arrangement(kind):
    opaque = np.dstack([RGB, np.full_like(GREY, 255)])
    for order, is_compressed, levels in itertools.product("<>", (False, True), (GREY, RGB, opaque)):
        values, expected = stored_as(levels, order + kind), levels[..., :3]
        assert (seen(raw_tiff(values, False, is_compressed)) == expected).all()
        if kind in ("u1", "u2"):
            assert (seen(raw_tiff(values, True, is_compressed)) == expected).all()
    turned = raw_tiff(stored_as(GREY, "<" + kind), tags={274: [6]})
    assert (seen(turned) == np.rot90(GREY, -1)).all()
    if kind not in ("u4", "i4"):
        white_is_zero = raw_tiff(stored_as(255 - GREY, "<" + kind), tags={262: [0]})
        assert (seen(white_is_zero) == GREY).all()


@pytest.mark.parametrize(
    ("values", "in_planes", "reason"),
    [
        (GREY.clip(9, 200).astype("f4"), False, "floats from .* to 200, and nothing says"),
        (RGB.clip(9, 200).astype("f4"), False, "floats from 9 to 200, and nothing says"),
        (GREY.astype("i4"), False, "32-bit integers from"),
        (GREY.astype("i2"), False, "one channel of 16-bit signed integers"),
        (GREY.astype("f2"), False, "one channel of 16-bit floats"),
        (RGB.astype("f4") / 255, True, "3 separate planes of 32-bit floats"),
        (RGB[..., :2], True, "2 separate planes of 8-bit integers"),
        (np.dstack([RGB] * 3), False, "9 channels of 8-bit integers"),
    ],
    ids=range(8),
)
def test_other_tiff_samples_are_refused_with_the_reason(values, in_planes, reason):
    data = raw_tiff(values, in_planes)
    refused(data, reason)
    assert upright_size(lambda length: data[:length], len(data)) == (64, 48)


def test_a_tiff_with_missing_or_damaged_strips_is_bad():
    refused(raw_tiff(RGB[:8], tags={257: [64]}), "1 of 8 strips")
    refused(raw_tiff(RGB[:8], tags={257: [64], 278: [64]}) + bytes(RGB.size), "cut short")
    refused(raw_tiff(RGB)[:-40], "directory is missing")
    whole = raw_tiff(RGB, is_compressed=True)
    for at in range(100, 5000, 50):
        refused(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :], "damaged|decoded")
    whole = encoded(PICTURE, "TIFF", compression="jpeg")
    assert np.abs(seen(whole).astype(int) - RGB).mean() < 3
    refused(whole[:400] + b"\xff\xd9" + whole[402:], "JPEG is damaged or cut short")


def test_jpeg_2000_keeps_its_brightest_levels_and_needs_every_tile():
    deep = np.full((64, 64, 3), (65535, 25700, 0), np.uint16)
    data = cv2.imencode(".jp2", deep, [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])[1].tobytes()
    assert (seen(data) == (0, 100, 255)).all()
    whole = encoded(PICTURE, "JPEG2000", tile_size=(32, 32), no_jp2=True)
    assert np.array_equal(seen(whole), RGB)
    refused(whole[: whole.rindex(b"\xff\x90\0\x0a")] + b"\xff\xd9", "cut short")


@pytest.mark.parametrize("kind", ["PNG", "BMP", "GIF", "PPM"])
def test_the_users_own_setting_of_pillow_lets_no_short_file_pass(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    refused(encoded(PICTURE, kind)[:-500], "truncated")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\0\0\0\x18ftypheic" + bytes(40), "is HEIC"),
        (b"\xff\x0a" + bytes(40), "is JPEG XL"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (encoded(PICTURE, "JPEG")[:100], "JPEG is damaged or cut short"),
        (encoded(PICTURE)[:36], "PNG is damaged or cut short"),
        (encoded(PICTURE, "GIF")[:9], "header is damaged or cut short"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_opened_says_what_it_is(data, reason):
    refused(data, reason)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_small_file_that_declares_a_huge_picture_is_refused_from_its_header():
    def resized(kind, layout, **settings):
        small = encoded(PICTURE.crop((0, 0, 33, 33)).convert("L").convert("RGB"), kind, **settings)
        return small.replace(struct.pack(layout, 33, 33), struct.pack(layout, 12_000, 12_000))

    for data in (
        raw_png(12_000, 12_000, [bytes(36_000)] * 2),
        raw_tiff(RGB, tags={256: [12_000], 257: [12_000]}),
        raw_tiff(RGB, tags={322: [12_000], 323: [12_000]}),
        resized("JPEG", ">HH"),
        resized("JPEG", ">HH", progressive=True),
        resized("GIF", "<HH"),
        resized("WEBP", "<HH"),
        resized("BMP", "<II"),
        resized("AVIF", ">II"),
        resized("JPEG2000", ">II"),
    ):
        refused(data, "declares 12000x12000 pixels in only")


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16", "1"])
def test_a_picture_is_converted_in_bands_as_it_is_whole(mode, monkeypatch):
    image = Image.fromarray(np.dstack([RGB, GREY]))
    image = (
        Image.fromarray(GREY[..., 0] * np.uint16(250)) if mode == "I;16" else image.convert(mode)
    )
    whole = seen(encoded(image))
    monkeypatch.setattr(decode, "_PIXELS_AT_ONCE", 500)
    assert np.array_equal(seen(encoded(image)), whole)


@pytest.mark.parametrize("is_big", [False, True])
def test_a_tiffs_orientation_may_be_in_xmp_alone(is_big):
    tags = {700: b'<x tiff:Orientation="6"/>'}
    turned = encoded(PICTURE, "TIFF", tiffinfo=tags, big_tiff=is_big)
    assert np.array_equal(seen(turned), np.rot90(RGB, -1))
    overruled = encoded(PICTURE, "TIFF", tiffinfo=tags | {274: 1}, big_tiff=is_big)
    assert np.array_equal(seen(overruled), RGB)


def test_a_big_endian_bigtiff_is_refused_as_such():
    refused(b"MM\0+" + struct.pack(">HHQQQ", 8, 0, 16, 0, 0), "big-endian BigTIFF")


def test_a_png_with_a_false_size_is_not_told_to_become_a_png():
    refused(raw_png(12_000, 12_000, [bytes(36_000)] * 2), "so it is damaged$")
