"""With fixed parameters a transform is within 40 dB of timm's, and it draws as that does."""

import collections
import random

import numpy as np
import pytest
from PIL import Image

from batchwell_service.transforms.mixup_cutmix import Mix, _box
from tests.harness.vision import import_torchvision
from tests.transforms.painting import (
    DRAWS,
    SIZE,
    as_image,
    assert_alike,
    build,
    draws_of,
    least_psnr,
    photos,
)

pytestmark = pytest.mark.slow
NAMES = {
    "AutoContrast": "autocontrast",
    "ColorIncreasing": "saturation",
    "SolarizeAdd": "solarize_add",
    **{name: name.lower() for name in ("Equalize", "Invert", "Rotate")},
    **{f"{it.title()}Increasing": it for it in ("posterize", "solarize", "contrast")},
    **{f"{it.title()}Increasing": it for it in ("brightness", "sharpness")},
    **{f"Shear{axis.upper()}": f"shear_{axis}" for axis in "xy"},
    **{f"Translate{axis.upper()}Rel": f"translate_{axis}" for axis in "xy"},
}


@pytest.fixture
def timm():
    import_torchvision()
    import timm.data

    random.seed(0)
    np.random.seed(0)
    return timm.data


@pytest.mark.parametrize("how", ["bicubic", "bilinear"])
@pytest.mark.parametrize("name", NAMES)
def test_each_operation_of_rand_augment(timm, name, how):
    settings = {"interpolation": Image.Resampling[how.upper()], "img_mean": (124, 116, 104)}
    ours = build("rand_augment", interpolation=how, fill=settings["img_mean"])
    theirs = timm.auto_augment.AugmentOp(name, hparams=settings)
    for level in (3.3, 9, 9, 9):  # a sign is drawn each time
        values = theirs.level_fn(level, settings) if theirs.level_fn else ()

        def run(planes, values=values):
            return theirs.aug_fn(as_image(planes), *values, **theirs.kwargs)

        assert least_psnr(ours, run, [(NAMES[name], values[0] if values else 0)]) >= 40, values


@pytest.mark.parametrize(("magnitude", "std"), [(9, 0.5), (4, 3)])
def test_rand_augment_draws_as_timm_does(timm, magnitude, std):
    made = timm.rand_augment_transform(f"rand-m{magnitude}-mstd{std}-inc1", {})
    ours, theirs = collections.defaultdict(list), collections.defaultdict(list)
    for op in made.ops:
        op.aug_fn = lambda _, value=0, name=NAMES[op.name], **__: theirs[name].append(value)
    drawn = draws_of(build("rand_augment", magnitude=magnitude, magnitude_std=std))
    for operations in drawn:
        made(None)
        for name, value in operations:
            ours[name].append(value)
    assert ours.keys() == theirs.keys()
    assert np.bincount(list(map(len, drawn))) / DRAWS == pytest.approx([0.25, 0.5, 0.25], abs=0.03)
    for name in ours:
        assert len(ours[name]) == pytest.approx(DRAWS / len(theirs), rel=0.25)
        assert_alike(ours[name], theirs[name])


def test_mixing_draws_as_timm_does(timm):
    made, theirs = timm.Mixup(0.8, 1.0, prob=0.7), []
    for _ in range(DRAWS):
        share, is_cut = made._params_per_batch()
        box, share = timm.mixup.cutmix_bbox_and_lam(SIZE, share) if is_cut else ((0,) * 4, share)
        theirs.append([share, is_cut, *box])
    ours = []
    for mix in draws_of(build("mixup_cutmix", classes="ab", p=0.7)):
        share, box = _box(mix, SIZE) if mix.centre else (mix.share, [slice(0, 0)] * 2)
        ours.append([share, bool(mix.centre), *(end for it in box for end in (it.start, it.stop))])
    assert_alike(ours, theirs)


def test_mixup_gives_timms_pixels_and_labels(timm):
    made, batch = (
        timm.FastCollateMixup(0.8, num_classes=7),
        list(zip(photos()[:2], (5, 1), strict=True)),
    )
    made._params_per_batch = lambda: (0.3, False)
    images, labels = made(batch)
    samples = [({"image": image, "label": label}, True) for image, label in batch]
    ours = build("mixup_cutmix", classes="abcdefg").apply(samples, Mix(0.3))
    assert (
        np.abs(np.stack([each["image"] for each in ours]) - images.numpy().astype(int)).max() <= 1
    )
    np.testing.assert_allclose([each["soft_label"] for each in ours], labels, rtol=1e-5)
