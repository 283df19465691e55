"""Runs one transform on pictures, with parameters that the test fixes."""

import functools

import numpy as np
from PIL import Image

from batchwell_service.data import kinds
from batchwell_service.data.draws import sample_rng
from batchwell_service.transforms import TRANSFORMS
from batchwell_service.transforms.base import Setting
from batchwell_service.usercode.importing import load
from tests.harness.batches import real_data
from tests.harness.image_sets import pattern

SIZE = (224, 224)
DRAWS = 3000


@functools.cache
def photos():
    """RGB planes: of real photos if there are any."""
    images = [pattern(*SIZE, seed) for seed in range(3)]
    if data := real_data():
        files = sorted((data / "coco/images").iterdir())[::30]
        images = [Image.open(file).convert("RGB").resize(SIZE) for file in files]
    return [np.array(np.asarray(image).transpose(2, 0, 1), order="C") for image in images]


def build(name, classes=(), **options):
    found, picture = load(TRANSFORMS[name]), kinds.Picture(shape=(3, *SIZE))
    return found(found.options_type.parse(options, name), Setting({"image": picture}, classes))


def painted(transform, planes, drawn=None):
    drawn = transform.draw(sample_rng(0, 0, 0)) if drawn is None else drawn
    return transform.apply({"image": planes}, drawn)["image"].finished()


def least_psnr(transform, theirs, drawn=None):
    """`theirs` takes planes, and gives planes, a tensor or a Pillow image."""
    errors = []
    for planes in photos():
        expected = theirs(planes.copy())
        is_pillows = isinstance(expected, Image.Image)
        expected = np.asarray(expected).transpose((2, 0, 1) if is_pillows else (0, 1, 2))
        errors.append(np.mean((painted(transform, planes, drawn).astype(float) - expected) ** 2))
    psnr = 10 * np.log10(255**2 / max(*errors, 1e-5))
    print(f"{psnr:.1f} dB")
    return psnr


def as_image(planes):
    return Image.fromarray(planes.transpose(1, 2, 0))


def draws_of(transform):
    rng = sample_rng(0, 0, 0)
    return [transform.draw(rng) for _ in range(DRAWS)]


def assert_alike(ours, theirs):
    """Each column has one distribution in both. The draws are seeded, so this cannot flake."""
    from scipy import stats  # slow to import, and every runner collects this file

    ours, theirs = (
        np.array(each, float).reshape(len(each), -1).round(4) for each in (ours, theirs)
    )
    for column, pair in enumerate(zip(ours.T, theirs.T, strict=True)):
        assert stats.ks_2samp(*pair, method="asymp").pvalue > 1e-3, column
