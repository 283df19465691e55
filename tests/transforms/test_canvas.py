import io

import cv2
import numpy as np
import pytest
from PIL import Image

from batchwell_service.data import kinds
from batchwell_service.transforms import colors
from batchwell_service.transforms.canvas import Canvas
from tests.contract.examples.transforms import PLAIN
from tests.transforms.painting import as_image, build, least_psnr, painted, photos

TABLES = [
    (colors.solarize, 99),
    (colors.brightness, 1.3),
    (colors.equalize, 0),
    (colors.posterize, 5),
]


def test_neighbouring_tables_take_one_pass_in_place_and_give_the_same_levels(monkeypatch):
    one_by_one = photos()[0]
    for operation, value in TABLES:
        operation(canvas := Canvas(one_by_one, kinds.Picture()), value)
        one_by_one = canvas.finished()
    passes, look_up, own = [], cv2.LUT, photos()[0].copy()
    monkeypatch.setattr(cv2, "LUT", lambda *given: passes.append(1) or look_up(*given))
    canvas = Canvas(own, kinds.Picture(), is_own=True)
    for operation, value in TABLES:
        operation(canvas, value)
    assert np.shares_memory(canvas.finished(), own) and len(passes) == 3
    assert np.array_equal(own, one_by_one)


@pytest.mark.parametrize("name", PLAIN)
def test_a_picture_that_is_not_its_own_is_never_written_to(name):
    options = {"color_jitter": {"hue": 0.1}, "rand_augment": {"ops": 16}}.get(name, {})
    planes = photos()[0].copy()
    painted(build(name, **options), planes)
    assert np.array_equal(planes, photos()[0])


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 3)])
def test_the_smallest_pictures_pass(name, size):
    transform = build(name, **({"ops": 16, "op_probability": 1} if name == "rand_augment" else {}))
    assert painted(transform, np.full((3, *size), 9, np.uint8)).shape == (3, *size)


def test_jpeg_gives_what_pillow_saves():
    def theirs(planes):
        as_image(planes).save(file := io.BytesIO(), "JPEG", quality=35)
        return Image.open(file)

    assert least_psnr(build("jpeg", quality=35), theirs) >= 40


def test_noise_is_normal_and_apart_in_each_channel():
    noise = painted(build("noise", sigma=12), np.full((3, 200, 200), 128, np.uint8)) - 128.0
    assert (noise.mean(), noise.std()) == pytest.approx((0, 12), abs=0.1)
    assert np.mean(np.abs(noise) <= 12) == pytest.approx(0.70, abs=0.01)
    assert np.abs(np.corrcoef(noise.reshape(3, -1)) - np.eye(3)).max() < 0.02


@pytest.mark.parametrize(("value", "std"), [("mean", 0), ("random", 1)])
def test_erasing_can_fill_in_normalised_numbers(batches_of, flat_classes, value, std):
    recipe = {"size": 128, "mean": [0.3, 0.5, 0.6], "std": 0.1, "channel_order": "bgr"}
    entry = {"type": "random_erasing", "value": value, "scale": 0.3}
    image = batches_of([entry], 1, recipe, shuffle=False, normalize=True)[0]["image"][0]
    erased = image[:, image[2] > -5]
    assert erased.shape[1] == pytest.approx(0.3 * 128**2, rel=0.03)
    assert (erased.mean(), erased.std()) == pytest.approx((0, std), abs=0.04)
