"""Objects of torchvision and albumentations. Each pipeline starts a trial, which imports torch."""

import numpy as np
import pytest

from batchwell.wire.errors import InvalidInput
from tests.harness.batches import coco_entry, digests
from tests.transforms.scenes import RECIPE, SOURCE, assert_together

WITHOUT_JOINTS = {"source": SOURCE["source"] | {"with_joints": False}}


def v2(name, **arguments):
    arguments["name"] = name
    return {"type": "library", "factory": "tests.harness.vision:make_v2", "args": arguments}


def albumentations(name, **arguments):
    return {"type": "library", "factory": f"albumentations:{name}", "args": arguments}


def composed():
    import albumentations as a

    steps = [a.Affine(rotate=(-90, 90), translate_px=(-5, 5), p=1), a.InvertImg(p=0)]
    return a.Compose(steps, seed=137)


@pytest.fixture(autouse=True)
def with_torch(preload):
    preload("torch")


@pytest.mark.parametrize(
    "entry",
    [
        v2("RandomAffine", degrees=90, translate=[0.1, 0.1]),
        pytest.param(
            {"type": "library", "factory": f"{__name__}:composed"}, marks=pytest.mark.slow
        ),
    ],
    ids=["torchvision", "albumentations"],
)
def test_fields_follow_and_each_sample_has_its_own_seed(batches_of, entry):
    first, again = (batches_of([entry], 24, RECIPE, WITHOUT_JOINTS, epochs=2) for _ in range(2))
    assert len(assert_together(first[0])) > 12
    assert np.array_equal(first[0]["image"], first[0]["other"])
    assert digests(first) == digests(again) and len(set(digests(first))) == 2


@pytest.mark.parametrize(
    ("colors", "moves"),
    [
        (v2("RandomInvert", p=1), v2("RandomHorizontalFlip", p=1)),
        pytest.param(
            albumentations("InvertImg", p=1),
            albumentations("HorizontalFlip", p=1),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["torchvision", "albumentations"],
)
def test_a_pose_recipe_takes_colours_and_refuses_geometry(batches_of, figures, colors, moves):
    entry = coco_entry(figures, size=64)
    plain, inverted = (batches_of(each, 99, entry=entry)[0] for each in ([], [colors]))
    assert np.array_equal(inverted["image"], 255 - plain["image"])
    with pytest.raises(InvalidInput, match=r"moves the picture, and pafs, .*could not follow"):
        batches_of([moves], entry=entry)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        (albumentations("Normalize"), {}, "float32 .*recipe's mean and std"),
        (v2("RandomInvert"), {"augment": False}, "draws random numbers.*when: augment"),
        ({"type": "library", "factory": "collections:Counter"}, {}, "gives a Counter; name a"),
    ],
)
def test_mistakes(batches_of, flat_classes, entry, options, message):
    with pytest.raises(InvalidInput, match=message):
        batches_of([entry], options=options)


@pytest.mark.parametrize(
    ("entry", "axis"),
    [
        (v2("RandomVerticalFlip", p=1), 0),
        (v2("RandomHorizontalFlip", p=1), 1),
        (v2("RandAugment"), None),
        pytest.param(albumentations("VerticalFlip", p=1), 0, marks=pytest.mark.slow),
    ],
)
def test_under_buckets_a_flip_counts_the_crop_from_the_new_corner(
    batches_of, flat_classes, entry, axis
):
    size = [64, 32] if axis else [32, 64]
    buckets = {"recipe": {"type": "buckets", "buckets": [size], "crop": "random"}}
    plain, changed = (
        batches_of(each, 8, entry=buckets)[0]["crop_top_left"] for each in ([], [entry])
    )
    assert len(np.unique(plain)) > 3
    assert np.array_equal(changed, plain if axis is None else np.subtract(64, size) - plain)


def test_a_transform_that_takes_no_masks(batches_of, flat_classes):
    (batch,) = batches_of([v2("RandAugment", magnitude=20)], 8)
    assert batch["image"].shape == (8, 3, 16, 16)
    assert (batch["image"] != 30 * batch["label"][:, None, None, None]).any()
