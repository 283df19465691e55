"""With fixed parameters a transform is within 40 dB of torchvision's, and it draws as that does."""

import collections

import numpy as np
import pytest

from batchwell_service.data.draws import sample_rng
from tests.harness.vision import import_torchvision
from tests.transforms.painting import DRAWS, SIZE, assert_alike, build, draws_of, least_psnr

THEIR_NAMES = {
    **{name: name.title().replace("_", "") for name in ("shear_x", "shear_y", "rotate")},
    **{name: name.title().replace("_", "") for name in ("translate_x", "translate_y")},
    **{name: name.title() for name in ("brightness", "contrast", "sharpness", "equalize")},
    "posterize": "Posterize",
    "solarize": "Solarize",
    "saturation": "Color",
    "autocontrast": "AutoContrast",
}


@pytest.fixture(scope="module")
def torch():
    import_torchvision()
    import torch

    return torch


@pytest.fixture
def v2(torch):
    from torchvision.transforms import v2

    torch.manual_seed(0)
    return v2


@pytest.mark.parametrize(
    ("name", "options", "theirs"),
    [
        *(
            (
                "color_jitter",
                {key: [value] * 2},
                lambda v2, k=key, v=value: v2.ColorJitter(**{k: (v, v)}),
            )
            for key in ("brightness", "contrast", "saturation", "hue")
            for value in ((-0.3, 0.1) if key == "hue" else (0.4, 1.7))
        ),
        ("grayscale", {}, lambda v2: v2.Grayscale(3)),
        ("solarize", {"threshold": 100}, lambda v2: v2.RandomSolarize(100, 1)),
        ("gaussian_blur", {"sigma": 0.2}, lambda v2: v2.GaussianBlur(9, 0.2)),
        ("gaussian_blur", {"sigma": 0.5}, lambda v2: v2.GaussianBlur(9, 0.5)),
        ("gaussian_blur", {"sigma": 2}, lambda v2: v2.GaussianBlur(23, 2)),
        ("gaussian_blur", {"sigma": 2}, lambda v2: v2.GaussianBlur(9, 2)),
        ("gaussian_blur", {"sigma": 3, "kernel_size": 3}, lambda v2: v2.GaussianBlur(3, 3)),
        ("vflip", {}, lambda v2: v2.RandomVerticalFlip(1)),
        ("rotate90", {"turns": 1}, lambda v2: v2.RandomRotation((90, 90))),
        ("rotate90", {"turns": 3}, lambda v2: v2.RandomRotation((270, 270))),
    ],
)
def test_fixed_options(torch, v2, name, options, theirs):
    made = theirs(v2)
    assert least_psnr(build(name, **options), lambda it: made(torch.from_numpy(it))) >= 40


def test_a_whole_jitter(torch, v2):
    drawn = [("hue", 0.07), ("contrast", 1.3), ("brightness", 0.8), ("saturation", 1.2)]

    def theirs(planes):
        image = torch.from_numpy(planes)
        for name, value in drawn:
            image = getattr(v2.functional, f"adjust_{name}")(image, value)
        return image

    assert least_psnr(build("color_jitter"), theirs, drawn) >= 40


@pytest.mark.parametrize("fill", [0, 200])
@pytest.mark.parametrize("how", ["nearest", "bilinear"])
def test_affine(torch, v2, how, fill):
    from batchwell_service.transforms.affine import Drawn

    def theirs(planes):
        image, mode = torch.from_numpy(planes), v2.InterpolationMode(how)
        return v2.functional.affine(image, 17, [22, -11], 0.83, [9, -5], mode, fill)

    ours = build("affine", interpolation=how, fill=fill)
    assert least_psnr(ours, theirs, Drawn(17, 0.83, 9, -5, 0.1, -0.05)) >= 40


def their_magnitude(name, value):
    is_factor = name in ("brightness", "contrast", "sharpness", "saturation")
    return value - 1 if is_factor else value / 255 if name == "solarize" else value


@pytest.mark.parametrize("how", ["nearest", "bilinear"])
@pytest.mark.parametrize("name", THEIR_NAMES)
def test_each_operation_of_trivial_augment(torch, v2, name, how):
    ours, mode = build("trivial_augment", interpolation=how), v2.InterpolationMode(how)
    values = sorted(each[0][1] for each in draws_of(ours) if each and each[0][0] == name)
    for value in {values[len(values) // 4], values[-1]}:

        def theirs(planes, value=value):
            arguments = THEIR_NAMES[name], their_magnitude(name, value), mode, {"others": None}
            made = v2.TrivialAugmentWide()
            return made._apply_image_or_video_transform(torch.from_numpy(planes), *arguments)

        assert least_psnr(ours, theirs, [(name, value)]) >= 40, value


def test_trivial_augment_draws_as_torchvision_does(torch, v2):
    ours, theirs, made = (
        collections.defaultdict(list),
        collections.defaultdict(list),
        v2.TrivialAugmentWide(),
    )
    made._apply_image_or_video_transform = lambda it, name, value, **_: (
        theirs[name].append(value) or it
    )
    for drawn in draws_of(build("trivial_augment")):
        made(torch.zeros(3, 8, 8, dtype=torch.uint8))
        name, value = drawn[0] if drawn else ("", 0)
        ours[THEIR_NAMES.get(name, "Identity")].append(their_magnitude(name, value))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert len(ours[name]) == pytest.approx(DRAWS / len(theirs), rel=0.25)
        assert_alike(ours[name], theirs[name])


def their_draws(torch, made, count=DRAWS):
    image = [torch.zeros(3, *SIZE, dtype=torch.uint8)]
    return [made.make_params(image) for _ in range(count)]


def test_color_jitter_draws_as_torchvision_does(torch, v2):
    options = {"brightness": 1.4, "contrast": 0.4, "saturation": (0.5, 1.1), "hue": 0.1}
    ours = [
        [*map(dict(each).get, options), *map(list(dict(each)).index, options)]
        for each in draws_of(build("color_jitter", **options))
    ]
    theirs = [
        [*(each[f"{name}_factor"] for name in options), *each["fn_idx"].argsort().tolist()]
        for each in their_draws(torch, v2.ColorJitter(**options))
    ]
    assert_alike(ours, theirs)


def test_affine_and_blur_draw_as_torchvision_does(torch, v2):
    options = {"degrees": 30, "translate": (0.1, 0.3), "scale": (0.5, 2), "shear": 10}
    ours = [
        (*each[:4], *np.round(np.multiply(each[4:], SIZE)))
        for each in draws_of(build("affine", **options))
    ]
    drawn = their_draws(torch, v2.RandomAffine(**options))
    assert_alike(ours, [(it["angle"], it["scale"], *it["shear"], *it["translate"]) for it in drawn])
    drawn = their_draws(torch, v2.GaussianBlur(9))
    assert_alike(draws_of(build("gaussian_blur")), [each["sigma"][0] for each in drawn])


def test_random_erasing(torch, v2):
    ours, rng = build("random_erasing"), sample_rng(0, 0, 1)
    boxes = [ours.box(rng, SIZE) for _ in range(DRAWS)]
    theirs = their_draws(torch, v2.RandomErasing())
    assert_alike(boxes, [[each[key] for key in "ijhw"] for each in theirs])
    box = ours.box(sample_rng(0, 0, 0), SIZE)
    assert least_psnr(ours, lambda it: v2.functional.erase(torch.from_numpy(it), *box, 0)) > 90
