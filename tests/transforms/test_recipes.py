"""Transforms under each recipe: what moves with the picture, and what is refused."""

import numpy as np
import pytest

from batchwell.wire.errors import InvalidInput
from tests.contract.examples.transforms import PLAIN
from tests.harness.batches import coco_entry, digests
from tests.harness.image_sets import png, write_files
from tests.transforms.scenes import RECIPE, SOURCE, assert_together

MOVING = ["affine", "rand_augment", "rotate90", "trivial_augment", "vflip"]
COLORS = [{"type": name} for name in PLAIN if name not in MOVING]
COLORS += [{"type": name, "geometric": False} for name in ("rand_augment", "trivial_augment")]
BUCKETS = {"type": "buckets", "buckets": [[32, 64]]}


@pytest.mark.parametrize(
    "entry",
    [
        {
            "type": "affine",
            "degrees": 180,
            "translate": 0.1,
            "shear": 10,
            "interpolation": "bilinear",
        },
        {"type": "rand_augment", "magnitude": 4, "op_probability": 1, "fill": 0},
        {"type": "rotate90"},
        {"type": "vflip", "p": 0.5},
    ],
    ids=lambda entry: entry["type"],
)
def test_every_field_follows_a_geometric_transform(batches_of, entry):
    (batch,) = batches_of([entry], 24, RECIPE, SOURCE)
    assert len(assert_together(batch)) > 2
    assert entry["type"] == "rand_augment" or np.array_equal(batch["image"], batch["other"])


def test_a_flip_swaps_the_joints_and_colours_leave_the_other_fields_alone(batches_of):
    plain, flipped, colored = (
        batches_of(each, 24, {"size": 64}, SOURCE)[0] for each in ([], [{"type": "vflip"}], COLORS)
    )
    assert flipped["joints"][0].tolist() == [[[0, 0, 0], [33.5, 38.5, 2]]]
    assert not np.array_equal(colored.pop("image"), plain.pop("image"))
    assert digests([colored]) == digests([plain])


@pytest.mark.parametrize("recipe", ["openpose", "topdown"])
def test_a_pose_recipe_takes_colours_and_refuses_geometry(batches_of, figures, recipe):
    entry = coco_entry(figures, type=recipe, size=64)
    plain, colored = (batches_of(each, 99, entry=entry)[0] for each in ([], COLORS))
    assert not np.array_equal(colored.pop("image"), plain.pop("image"))
    assert digests([colored]) == digests([plain])
    for name in MOVING:
        with pytest.raises(InvalidInput, match=rf"transforms\[0\] \({name}\): it moves .*heatmaps"):
            batches_of([{"type": name}], entry=entry)


def test_under_buckets_a_flip_counts_the_crop_from_the_new_top(batches_of):
    entry = SOURCE | {"recipe": BUCKETS}
    plain, flipped = (batches_of(each, 24, entry=entry)[0] for each in ([], [{"type": "vflip"}]))
    assert np.array_equal(flipped["image"], plain["image"][:, :, ::-1])
    assert (flipped["crop_top_left"] + plain["crop_top_left"]).tolist() == [[32, 0]] * 24
    with pytest.raises(InvalidInput, match="would change the picture's shape"):
        batches_of([{"type": "rotate90"}], entry=entry)


def test_a_mask_that_a_function_has_added_is_not_left_behind(batches_of, flat_classes):
    with pytest.raises(InvalidInput, match=r"'mask' .*would not follow"):
        batches_of([f"{__name__}:with_mask", {"type": "vflip"}])


def with_mask(sample, rng):
    return sample | {"mask": sample["image"][0]}


@pytest.mark.parametrize("recipe", [{"channel_order": "bgr"}, {"layout": "hwc"}, {"size": None}])
def test_order_and_layout_change_no_pixel(batches_of, tmp_path, recipe):
    write_files(tmp_path, {f"images/{n}.png": png(n, 16, 16) for n in range(4)})
    entries = [{"type": name} for name in PLAIN if name != "rotate90"]
    entries[1] |= {"hue": 0.2, "saturation": 0.5, "contrast": 0.5}
    entries = [
        each | ({"value": [9, 99, 199]} if "erasing" in each["type"] else {}) for each in entries
    ]
    expected, found = (batches_of(entries, recipe=each)[0]["image"] for each in ({}, recipe))
    found = found[:, ::-1] if "channel_order" in recipe else found
    assert np.array_equal(found.transpose(0, 3, 1, 2) if "layout" in recipe else found, expected)


def test_a_half_turn_counts_the_crop_from_the_other_corner(batches_of):
    entry, turn = SOURCE | {"recipe": BUCKETS}, {"type": "rotate90", "turns": 2}
    plain, turned = (batches_of(each, 24, entry=entry)[0] for each in ([], [turn]))
    assert (turned["crop_top_left"] + plain["crop_top_left"]).tolist() == [[32, 0]] * 24


def halved_with_views(sample, rng):
    return sample | {"image": sample["image"][:, :8], "views": [1, 2]}


def test_built_in_transforms_take_what_a_function_has_made_or_refuse_it(batches_of, flat_classes):
    function = f"{__name__}:halved_with_views"
    assert batches_of([function, {"type": "grayscale"}])[0]["image"].shape == (4, 3, 8, 16)
    with pytest.raises(InvalidInput, match="cannot override 'function'"):
        batches_of([function], options={"transforms": {"0": {"function": "os:abort"}}})
    with pytest.raises(InvalidInput, match="would change the picture's shape"):
        batches_of([function, {"type": "rotate90", "turns": 1}])
