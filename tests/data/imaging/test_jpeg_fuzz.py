"""Feeds our JPEG decoder broken files between guard pages, and compares it with libjpeg.

An overstep crashes the process. For a long run, set BATCHWELL_TEST_FUZZ_ROUNDS.
"""

import os
import re

import cv2
import numpy as np
import pytest
from PIL import Image

from batchwell_service.data.imaging.baseline import decoder, scan, starts
from batchwell_service.data.imaging.baseline.layout import read_layout
from batchwell_service.data.imaging.decode import decode_image, warm_up_decoding
from tests.data.imaging.fences import fence_arrays, fenced_copy
from tests.data.imaging.odd_jpegs import odd_jpeg
from tests.harness.image_sets import encoded
from tests.harness.pictures import texture

ROUNDS = int(os.environ.get("BATCHWELL_TEST_FUZZ_ROUNDS", "1"))
MOST_PIXELS = 1 << 20


def sound_jpeg(rng):
    if rng.random() < 0.3:
        return odd_jpeg(rng)
    size = tuple(rng.integers(32, 90 if rng.integers(4) else 250, 2).tolist())
    pixels = texture(size, int(rng.integers(99))) // int(rng.choice([3, 3, 255])) + 85
    return encoded(
        Image.fromarray(pixels),
        "JPEG",
        subsampling=int(rng.integers(3)),
        quality=int(rng.choice([5, 75, 100])),
        optimize=bool(rng.integers(2)),
        restart_marker_blocks=int(rng.choice([0, 0, 0, 1, 4, 50])),
    )


def mutated(rng, data):
    """One to three changes: anywhere, among the coded data, or early in a segment."""
    segments = [found.start() for found in re.finditer(rb"\xff[\xc0-\xfe]", data)]
    broken, coded = bytearray(data), read_layout(data).start
    for _ in range(rng.choice([1, 1, 2, 3])):
        in_segment = rng.choice(segments[:9]) + rng.integers(1, 22)
        places = rng.integers(2, len(data)), rng.integers(coded, len(data)), in_segment
        at, length = int(places[rng.integers(3)]), int(2 ** rng.uniform(0, 9))
        old = bytes(broken[at : at + length])
        new, replaced = [
            (bytes(each ^ 1 << int(rng.integers(8)) for each in old[:1]), 1),
            (rng.bytes(1), 1),
            (bytes([rng.choice([0, 1, 0x11, 0x22, 0x7F, 0x80, 0xFF])]), 1),
            (rng.bytes(length), length),
            (bytes(length), length),
            (b"\xff\0" * length, 2 * length),  # all ones: the longest codes
            (bytes([0xFF, rng.integers(0xD0, 0xDA)]), 0),
            (old, 0),
            (b"", length),
            (b"\xff\xd9", len(broken)),
        ][rng.integers(10) if rng.integers(2) else rng.integers(3)]
        broken[at : at + replaced] = new
    return bytes(broken)


def is_same_but_for_overflow(ours, libjpegs):
    """A block whose inverse DCT overflows has glaring pixels, which depend on the processor."""
    is_glaring = ((ours == 0) | (ours == 255)).any(axis=2)
    is_near = cv2.dilate(is_glaring.view(np.uint8), np.ones((35, 35), np.uint8))
    return bool(is_near[(ours != libjpegs).any(axis=2)].all())


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_broken_file_is_left_to_libjpeg_or_has_its_pixels_whatever_the_crop(seed, monkeypatch):
    rng, refused, accepted, same = np.random.default_rng(seed), 0, 0, 0
    warm_up_decoding()
    fence_arrays(monkeypatch, rng, decoder, scan, starts)
    for number in range(1500):
        if number % 60 == 0:
            sound = sound_jpeg(rng)
        data = mutated(rng, sound)
        layout = read_layout(data)
        if not layout or layout.height * layout.width > MOST_PIXELS:
            continue
        layout = layout._replace(codes=fenced_copy(rng, layout.codes))
        guarded = fenced_copy(rng, np.frombuffer(data, np.uint8)).data
        size = layout.height, layout.width
        (top, bottom), (left, right) = (sorted(rng.integers(-9, s + 9, 2).tolist()) for s in size)
        whole = decoder.decode_part(guarded, layout, (0, 0, *size))
        part = decoder.decode_part(guarded, layout, (top, left, bottom, right))
        assert (whole is None) == (part is None), number
        if whole is None:
            refused += 1
            continue
        box = np.s_[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
        assert np.array_equal(part[box], whole[box]), number
        libjpegs = decode_image(data).pixels
        assert is_same_but_for_overflow(whole, libjpegs), number
        accepted, same = accepted + 1, same + np.array_equal(whole, libjpegs)
    assert refused > 200 and accepted > 100 and same > 0.9 * accepted
