"""The warp and the resampling, and the parts of a picture that they ask for."""

import subprocess
import sys

import cv2
import numpy as np
import pytest

from batchwell import Error
from batchwell_service.data.imaging import resampling, warp
from batchwell_service.data.imaging.picture import Opened, Picture
from batchwell_service.data.imaging.resize import Window, cut
from tests.data.imaging.fences import fence_arrays, fenced
from tests.harness.processes import environment


@pytest.fixture(autouse=True)
def _fences(monkeypatch):
    dot = Opened(Picture.of(np.zeros((1, 1, 3), np.uint8)), (1, 1))
    cut(dot, Window((2, 2), (0, 0), (2, 2)), "bilinear")
    fence_arrays(monkeypatch, np.random.default_rng(0), resampling, warp)


def only_as_asked(pixels):
    """A picture that is wrong outside the box, and has a fence at one end."""

    def part(box):
        top, left, bottom, right = (max(side, 0) for side in box)
        shown = fenced(np.random.default_rng(pixels.size), pixels.shape)
        shown[top:bottom, left:right] = pixels[top:bottom, left:right]
        return shown

    return Picture(pixels.shape[:2], part)


def noise(rng, most):
    return rng.integers(0, 256, (*rng.integers(1, most, 2), 3), np.uint8)


def test_a_warp_is_within_a_level_or_two_of_exact_up_to_the_edges():
    rng = np.random.default_rng(0)
    for number in range(600):
        pixels, size = noise(rng, 120 if number % 4 else 5), tuple(rng.integers(1, 90, 2).tolist())
        degrees = rng.uniform(-180, 180) if number % 3 else 90 * rng.integers(4)
        linear = warp.scaled_rotation(rng.choice([0.2, 0.7, 1, 1, 1.9, 12]), degrees)
        middle = np.array(size[::-1]) / 2 + rng.uniform(-30, 30, 2)
        transform = np.c_[linear, middle - linear @ pixels.shape[1::-1] / 2].round(number % 2 * 9)
        if not np.linalg.det(transform[:, :2]):
            continue
        padding = (10, 130, 250)
        exact = cv2.warpAffine(pixels.astype("f"), transform, size[::-1], borderValue=padding)
        ours = warp.warp_planes(only_as_asked(pixels), transform, size, padding, antialias=False)
        assert np.abs(ours.transpose(1, 2, 0) - exact).max() < 1.6, number


def test_a_shift_by_whole_pixels_changes_none():
    pixels = np.random.default_rng(1).integers(0, 256, (50, 70, 3), np.uint8)
    shift = np.array([[1.0, 0, -3], [0, 1, -2]])
    ours = warp.warp_planes(Picture.of(pixels), shift, (48, 67), (0, 0, 0))
    assert np.array_equal(ours.transpose(1, 2, 0), pixels[2:, 3:])


@pytest.mark.parametrize("shift", [1e9, -1e18, 1e300])
def test_a_crop_far_from_the_picture_is_padding(shift):
    picture, transform = Picture.of(np.zeros((40, 40, 3), np.uint8)), np.eye(2, 3)
    transform[:, 2] = shift
    assert (warp.warp_planes(picture, transform, (16, 16), (7, 7, 7)) == 7).all()


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_a_crop_is_that_part_of_the_whole_resized_picture(name):
    rng = np.random.default_rng(2)
    for _ in range(300):
        pixels, resized = noise(rng, 150), tuple(rng.integers(1, 150, 2).tolist())
        shape, (top, left) = pixels.shape[:2], rng.integers(0, resized).tolist()
        size = tuple(rng.integers(1, (resized[0] - top + 1, resized[1] - left + 1)).tolist())
        whole = cut(Opened(Picture.of(pixels), shape), Window(resized, (0, 0), resized), name)
        part = cut(Opened(only_as_asked(pixels), shape), Window(resized, (top, left), size), name)
        assert np.array_equal(part, whole[:, top : top + size[0], left : left + size[1]])


@pytest.mark.parametrize("level", [0, 1, 128, 255])
def test_a_flat_picture_stays_flat_however_far_it_shrinks(level):
    photo = Opened(Picture.of(np.full((3000, 2000, 3), level, np.uint8)), (3000, 2000))
    assert (cut(photo, Window((3, 2), (0, 0), (3, 2)), "lanczos") == level).all()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((90, 90), "u1"),
        ((90, 90, 1), "u1"),
        ((90, 90, 4), "u1"),
        ((3, 90, 90), "u1"),
        ((90, 90, 3), "f4"),
        ((0, 90, 3), "u1"),
    ],
)
def test_an_array_that_the_kernels_would_misread_is_no_picture(shape, dtype):
    with pytest.raises(Error, match=r"pictures must be uint8 .*, not \w+ of shape"):
        Picture.of(np.zeros(shape, dtype))


_ALL_KERNELS = """
import numpy as np, simplejpeg, xxhash
from batchwell_service.data.imaging import decode, resize, runs, warp
from tests.harness.pictures import texture

for sampling in ("444", "420"):
    data = simplejpeg.encode_jpeg(texture((210, 330)), 90, "BGR", sampling)
    picture = decode.open_plain_jpeg(data)
    window = resize.Window((150, 235), (0, 0), (150, 235))
    resized = resize.cut(resize.Opened(picture, picture.shape), window, "bilinear")
    warped = warp.warp_planes(picture, np.array([[1, 0.2, 9], [-0.2, 1, 9]]), (300, 300), (1, 2, 3))
    print(xxhash.xxh3_64_hexdigest(b"".join([resized, runs.pack_runs(warped).blocks])))
"""


def test_no_kernel_reads_memory_that_it_has_freed(capsys):
    """numba frees an array after its last use, though its address may still be in use."""
    spoiling = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    exec(_ALL_KERNELS, {})
    plain, command = capsys.readouterr().out, [sys.executable, "-c", _ALL_KERNELS]
    spoilt = subprocess.check_output(command, env=environment(**spoiling), text=True)
    assert plain and spoilt == plain
