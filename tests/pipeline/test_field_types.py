"""A field has one type in every batch."""

import numpy as np
import pytest
from PIL import Image

from batchwell import Loader
from batchwell.wire.errors import InvalidInput
from tests.harness.batches import undisturbed
from tests.harness.toy import write_pipelines

BOXES = "np.ones((1 + (index % 5 == 0), 4))"
TRANSFORMS = """
def pad(sample, rng):
    return sample | {"boxes": np.resize(sample["boxes"], (3, 4))}
def find(sample, rng):
    return sample | {"found": np.ones(len(sample["fields"]["path"]))}
def shrink(sample, rng):
    return sample | {"image": sample["image"][:, :4, :4]}
"""


def types(file, batch_size=2):
    """Of each field, over an epoch."""
    batches = list(undisturbed(file, "it", batch_size))
    assert len({frozenset(batch) for batch in batches}) == 1
    return {key: {type(batch[key]) for batch in batches} for key in batches[0]}


@pytest.mark.parametrize("recipe", [{}, {"type": "image"}])
def test_a_field_whose_shapes_sometimes_agree_is_always_a_list(project, recipe):
    image = "np.zeros((4 + (index % 7 == 0), 4, 3), np.uint8)"
    fields = f"'boxes': {BOXES}, 'note': None if index % 3 else 1, 'n': index"
    project.dataset(f"return {{'image': {image}, {fields}}}", length=41)
    found = types(project.file(recipe=recipe))
    assert found["boxes"] == found["note"] == found["image"] == {list}
    assert found["n"] == {np.ndarray}


def test_a_field_that_a_transform_evens_out_is_stacked(project):
    project.dataset(f"return {{'boxes': {BOXES}}}", length=41, more=TRANSFORMS)
    assert types(project.file(transforms="mine:pad")) == {"boxes": {np.ndarray}}


def test_a_rare_shape_is_refused_until_its_field_is_named_ragged(project):
    project.dataset("return {'boxes': np.ones((1 + (index == 998), 4))}", length=1000)
    with pytest.raises(InvalidInput, match=r"'boxes' has values .*'ragged'"):
        types(project.file(), 100)
    assert types(project.file({"ragged": "boxes"}), 100) == {"boxes": {list}}


def folder_of(project, odd_size, **entry):
    project.dataset("pass", more=TRANSFORMS)
    (folder := project.folder / "photos").mkdir()
    for number in range(200):
        Image.new("RGB", odd_size if number == 77 else (8, 6)).save(folder / f"{number}.png")
    source = {"type": "folder", "path": "photos"}
    return write_pipelines(
        project.folder, it={"source": source, "recipe": {"type": "image"}} | entry
    )


@pytest.mark.parametrize(
    ("odd_size", "entry", "kind"),
    [
        ((8, 6), {}, np.ndarray),
        ((8, 7), {}, list),
        ((8, 7), {"recipe": {"type": "image", "resize": 12}}, list),
        ((16, 12), {"recipe": {"type": "image", "resize": 12}}, np.ndarray),
        ((8, 7), {"transforms": "mine:shrink"}, np.ndarray),
    ],
)
def test_images_are_stacked_only_if_the_whole_set_allows_it(project, odd_size, entry, kind):
    assert types(folder_of(project, odd_size, **entry), 7)["image"] == {kind}


def test_a_transforms_fields_and_a_trainers_size(project):
    file = folder_of(project, (8, 7), transforms="mine:find")
    found = types(file)
    assert found["found"] == found["image"] == {list}
    with Loader(file, "it", 2, workers=1, options={"size": 4}) as loader:
        assert next(iter(loader))["image"].shape == (2, 3, 4, 4)
