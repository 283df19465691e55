"""The kernels that reach memory without checks, between guard pages and at awkward sizes."""

import cv2
import numpy as np
import pytest
from PIL import Image

from batchwell_service.data.imaging.color import shift_hsv
from batchwell_service.transforms.kernels import cubic, planes
from tests.data.imaging.fences import fence_arrays, fenced, fenced_copy


@pytest.fixture
def rng(monkeypatch):
    dot, rng = np.zeros((3, 1, 1), np.uint8), np.random.default_rng(0)
    planes.blurred(dot, 1.0, 1), cubic.warped(dot, np.eye(2, 3), (0, 0, 0))
    fence_arrays(monkeypatch, rng, planes, cubic)
    return rng


def noise(rng):
    return fenced(rng, (3, *rng.integers(1, rng.choice([5, 100]), 2)))


def moving_sums(count, weights):
    """A matrix with the weights in each row, one place further than in the row above."""
    matrix = np.zeros((count, count + len(weights) - 1))
    for row in range(count):
        matrix[row, row : row + len(weights)] = weights
    return matrix


def test_a_blur_is_exact_up_to_the_edges_however_far_it_reaches(rng):
    for _ in range(300):
        picture, reach, sigma = noise(rng), int(rng.choice([1, 2, 4, 150])), rng.uniform(0.3, 9)
        padded = np.pad(picture, [(0, 0), *[(reach, reach)] * 2], "reflect").astype("f")
        weights = cv2.getGaussianKernel(2 * reach + 1, sigma).ravel()
        down, across = (moving_sums(length, weights) for length in picture.shape[1:])
        exact = down @ padded @ across.T
        assert np.abs(planes.blurred(picture, sigma, reach) - exact).max() < 0.51


def test_a_cubic_warp_is_pillows_up_to_the_edges(rng, monkeypatch):
    pad, fill = cv2.copyMakeBorder, (10, 130, 250)
    monkeypatch.setattr(cv2, "copyMakeBorder", lambda *given: fenced_copy(rng, pad(*given)))
    for _ in range(300):
        picture, linear = noise(rng), rng.normal(size=(2, 2))
        middle = np.divide(size := picture.shape[:0:-1], 2)
        of_corners = np.c_[linear, middle - linear @ middle + rng.normal(size=2)]
        theirs = Image.fromarray(picture.transpose(1, 2, 0)).transform(
            size, Image.AFFINE, of_corners.ravel(), Image.BICUBIC, fillcolor=fill
        )
        of_centres = np.c_[linear, of_corners @ [0.5, 0.5, 1] - 0.5]
        ours = cubic.warped(picture, of_centres, fill).transpose(1, 2, 0)
        assert np.abs(ours - np.asarray(theirs, int)).max() <= 2


@pytest.mark.parametrize("shift", [1e6, -1e9, 1e300, np.nan])
def test_a_warp_far_from_the_picture_stays_in_its_memory(rng, shift):
    inverse = np.array([[1, 0.1, shift], [-0.1, 1, shift]])
    ours = cubic.warped(np.full((3, 40, 40), 7, np.uint8), inverse, (7, 7, 7))
    assert (ours == 7).all()


@pytest.mark.parametrize("turns", [-0.5, -0.07, -1e-20, 0.0, 0.1, 0.5])
def test_a_turn_of_the_hue_is_within_a_level_of_the_way_through_hsv(turns):
    ours = np.mgrid[0:256:3, 0:256:3, 0:256:3].astype(np.uint8).reshape(3, -1)
    shift_hsv((exact := ours.copy())[::-1], 180 * turns, 0, 0)
    planes.turn_hue(*ours, turns)
    assert np.abs(ours.astype(int) - exact).max() <= (1 if turns else 0)
