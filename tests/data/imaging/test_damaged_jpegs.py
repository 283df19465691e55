"""Damage is a bad sample, and untidiness is not, in every kind of JPEG."""

import contextlib
import io
import re
import struct

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from batchwell import BadSample
from batchwell_service.data.imaging.decode import decode_image, open_plain_jpeg
from tests.data.imaging.odd_jpegs import odd_jpeg
from tests.harness.image_sets import encoded
from tests.harness.pictures import texture

KINDS = {
    "plain": ("RGB", {}),
    "optimized": ("RGB", {"optimize": True, "subsampling": "4:2:2"}),
    "restarts": ("RGB", {"restart_marker_rows": 1}),
    "grey": ("L", {}),
    "cmyk": ("CMYK", {}),
    "progressive": ("RGB", {"progressive": True}),
}
RARE = {
    "progressive restarts": ("RGB", {"progressive": True, "restart_marker_rows": 1}),
    "subsampled cmyk": ("CMYK", {"subsampling": "4:2:0", "progressive": True}),
}
KINDS |= RARE
END = b"\xff\xd9"


def jpeg(kind, size=(150, 200)):
    mode, settings = KINDS[kind]
    return encoded(Image.fromarray(texture(size)).convert(mode), "JPEG", **settings)


def pixels(data):
    picture = open_plain_jpeg(data)
    return picture.whole() if picture else decode_image(data).pixels


def untidy_headers(data):
    tables, scan = data.index(b"\xff\xdb"), data.index(b"\xff\xda")
    for extra in (
        b"stray",
        b"\xff\x12\xff\xd3",
        b"\xff\xf3\0\4ab",
        b"\xff\xe2\0\x10ICC_PROFILE\0\7\0",
    ):
        yield data[:tables] + extra + data[tables:]
    yield data[:scan] + bytes(3) + data[scan:]
    yield data.replace(b"JFIF\0\1", b"JFIF\0\7")


def warning_of(data):
    try:
        simplejpeg.decode_jpeg(data, "BGR", strict=True)
    except ValueError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("kind", KINDS)
def test_untidiness_changes_no_pixel(kind):
    whole = jpeg(kind)
    body = whole[:-2]
    variants = [body, whole[:-1], body + bytes(50), body + bytes(50) + END, whole + b"trailer"]
    variants += [body + b"\xff" * 9 + END, *untidy_headers(whole), *untidy_headers(body)]
    variants += [body + stray + END for stray in (b"\x12\x34\x56" * 9, b"written by a camera")]
    # Between scans, and before a restart marker.
    variants += [re.sub(rb"(?=\xff[\xc4\xd2])", stray, whole) for stray in (bytes(12), b"\r\n")]
    variants += [b"abcdefgh\xff\xc4".join(whole.rsplit(b"\xff\xc4", 3))]
    variants += [whole.replace(b"\xff\xd2", b"abcdefgh\xff\xd2", 1)]
    if "progressive" not in KINDS[kind][1]:
        variants += [whole.replace(b"\0\x3f\0", b"\0\0\0", 1)]  # the scan's range of coefficients
        variants += [re.sub(rb"(?=\xff[\xd0-\xd7])", bytes(12), whole)]
    for number, data in enumerate(variants):
        assert np.array_equal(pixels(data), pixels(whole)), number
        assert decode_image(data, needed=(8, 8)).pixels.shape == (19, 25, 3), number


def test_a_frame_of_motion_jpeg_may_lack_its_tables_and_have_stray_bytes():
    whole = jpeg("plain")
    frame = whole[: whole.index(b"\xff\xc4")] + whole[whole.index(b"\xff\xda") : -2]
    assert np.array_equal(pixels(frame + b"written by a camera" + END), pixels(whole))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in RARE])
def test_damage_that_leaves_bytes_over_is_bad_even_behind_an_untidy_header(kind):
    rng, whole, found = np.random.default_rng(0), jpeg(kind), 0
    while found < 12:
        at = int(rng.integers(len(whole) // 4, len(whole) * 3 // 4))
        damaged = whole[:at] + bytes(rng.integers(255, size=8).tolist()) + whole[at + 8 :]
        if "extraneous" in warning_of(damaged):
            found += 1
            for data in (damaged, damaged[:-2], next(untidy_headers(damaged))):
                with pytest.raises(BadSample, match="damaged"):
                    pixels(data)


@pytest.mark.parametrize("kind", KINDS)
def test_missing_data_are_bad_however_the_file_ends(kind):
    whole = jpeg(kind)
    for cut in (whole[:-3], whole[:-400], whole[: len(whole) // 2]):
        for data in (cut, cut + END, next(untidy_headers(cut + END))):
            with pytest.raises(BadSample, match="cut short"):
                pixels(data)
    for end in (b"", END):
        with pytest.raises(BadSample, match="cut short"):
            pixels(whole[: len(whole) // 2].ljust(9 * len(whole), b"\0") + end)


def test_a_progressive_file_that_is_cut_between_scans_is_bad():
    whole = jpeg("progressive")
    for scan in re.finditer(rb"\xff\xda", whole):
        with pytest.raises(BadSample, match="cut short"):
            pixels(whole[: scan.start()])


def test_rare_sampling_is_read_and_checked():
    data = odd_jpeg(np.random.default_rng(0), sampling=(1, 3))
    assert "subsampling" in warning_of(data)
    assert np.array_equal(pixels(data), cv2.imdecode(np.frombuffer(data, np.uint8), 1))
    with pytest.raises(BadSample, match="cut short"):
        pixels(data[:-40] + END)


def test_a_jpeg_of_12_bits_says_so():
    with pytest.raises(BadSample, match="JPEG of 12 bits is not supported"):
        pixels(jpeg("plain").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"))


@pytest.mark.parametrize("kind", RARE)
def test_damage_to_a_rare_progressive_file_is_bad_unless_it_is_slight(kind):
    rng, whole, errors = np.random.default_rng(0), jpeg(kind), []
    for at in np.linspace(len(whole) // 4, len(whole) * 3 // 4, 20, dtype=int):
        damaged = whole[:at] + bytes(rng.integers(255, size=32).tolist()) + whole[at + 32 :]
        with contextlib.suppress(BadSample):
            errors.append(cv2.absdiff(pixels(damaged), pixels(whole)).mean())
    assert len(errors) <= 4 and max(errors, default=0) < 1


def grey_ink_profile():
    """Every ink darkens alike, and none has a colour."""
    corners = [(255 - 60 * inks.bit_count(), 128, 128) for inks in range(16)]
    table = b"mft1\0\0\0\0\4\3\2\0" + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += bytes(range(256)) * 4 + np.uint8(corners).tobytes() + bytes(range(256)) * 3
    head = struct.pack(">I4x16s12x4s", 144 + len(table), b"\2\x10\0\0prtrCMYKLab ", b"acsp")
    head += struct.pack(">28x3i48x", 63190, 65536, 54061)
    return head + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_a_subsampled_cmyk_file_has_pillows_pixels_and_keeps_its_profile():
    data = jpeg("subsampled cmyk")
    image = Image.open(io.BytesIO(data))
    assert np.array_equal(pixels(data)[..., ::-1], image.convert("RGB"))
    grey = pixels(encoded(image, "JPEG", subsampling="4:2:0", icc_profile=grey_ink_profile()))
    assert np.ptp(grey, axis=2).max() <= 2 < np.ptp(pixels(data), axis=2).max()
