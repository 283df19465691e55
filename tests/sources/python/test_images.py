"""Image recipes over a python source."""

import numpy as np
import pytest

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.followers import bound_to_picture
from tests.harness.batches import open_pipeline, undisturbed

BUCKETS = {"type": "buckets", "density": [2048], "factor": 8, "ratios": [0.5], "crop": "center"}
PIXELS = """
import PIL.Image
print(index, file=open(__file__ + '.read', 'a'))
pixels = np.zeros((128, 64, 3) if index % 2 else (64, 128, 3), np.uint8) + np.uint8([index, 0, 255])
"""
TRIED = 2 * 16 + 32  # the reads of every start: for the content, and for the fields' shapes
SIZES = "Data.sizes = lambda self: [{} if n % 2 else {} for n in range(len(self))]"


def write(project, sample, length=8, more=""):
    more += "\nimport torch" if "torch" in sample else ""
    project.dataset(f"{PIXELS}return {sample}", length, more)
    (project.folder / "mine.py.read").write_text("")


def reads(project):
    """Since the last call, in any process."""
    log = project.folder / "mine.py.read"
    items = list(map(int, log.read_text().split()))
    log.write_text("")
    return items


@pytest.mark.parametrize(
    ("sample", "field"),
    [
        ("{'images': torch.tensor(pixels).permute(2, 0, 1) / 255, 'n': index}", "n"),
        ("{'mask': pixels[..., 0], 'image': pixels, 'n': torch.tensor(index)}", "n"),
        ("PIL.Image.fromarray(pixels).convert('RGBA'), index", "label"),
        ("{'photo': pixels.transpose(2, 0, 1), 'n': np.float32(index)}", "n"),
    ],
)
def test_buckets_find_the_image_and_carry_the_other_fields(project, preload, sample, field):
    preload(*["torch"] * ("torch" in sample))
    write(project, sample)
    file = project.file({"unrelated": "mask"}, recipe=BUCKETS)
    batches = list(undisturbed(file, "it", 4, normalize=False))
    assert {batch["image"].shape for batch in batches} == {(4, 3, 64, 32), (4, 3, 32, 64)}
    for batch in batches:
        assert batch["image"][:, :, 5, 5].tolist() == [[n, 0, 255] for n in batch["index"]]
        assert batch[field].tolist() == batch["index"].tolist()
        assert set(batch["index"] % 2) == {batch["image"].shape[2] == 64}


def test_sizes_come_from_one_scan(project):
    write(project, "pixels", 200)
    first = open_pipeline(project.file(recipe=BUCKETS), "it")
    assert len(reads(project)) == TRIED + 200
    assert open_pipeline(project.file(recipe=BUCKETS), "it").queue == first.queue
    assert len(reads(project)) == TRIED + 16  # a second start only makes spot checks


def test_sizes_come_from_the_dataset_if_it_has_them(project):
    write(project, "pixels", 200)
    scanned = open_pipeline(project.file(recipe=BUCKETS), "it").default
    write(project, "pixels", 200, SIZES.format((128, 64), (64, 128)))
    declared = open_pipeline(project.file(recipe=BUCKETS), "it").default
    assert len(reads(project)) == TRIED + 16
    assert declared.plan_fingerprint == scanned.plan_fingerprint


def test_the_image_recipe_needs_no_scan_and_reads_a_sample_once(project):
    write(project, "{'image': pixels * 0 + (n := random.randrange(256)), 'n': n}", 200)
    batches = undisturbed(
        project.file(recipe={"type": "image", "size": 8}), "it", 8, normalize=False
    )
    next(batches)
    assert len(reads(project)) <= TRIED + 16 + 8
    batch = next(batches)
    assert np.array_equal(batch["image"][:, 0, 0, 0], batch["n"])
    assert reads(project) == batch["index"].tolist()


@pytest.mark.parametrize(
    ("sample", "more", "message"),
    [
        ("pixels", SIZES.format((64, 128), (128, 64)), "gives the width first"),
        ("pixels", "Data.sizes = lambda self: [(1, 1)]", "must return 8 pairs"),
        ("{'a': pixels, 'b': pixels}", "", r"\['a', 'b'\]; set 'image_field'"),
        ("pixels", SIZES.format((64, 64), (64, 64)), r"had \(64, 64\) in the scan.*sort sets"),
        ("pixels / 127.5 - 1", "", "from -1 to 1; return uint8 or floats from 0 to 1"),
    ],
)
def test_what_would_be_misread_is_refused(project, sample, more, message):
    write(project, sample, more=more)
    with pytest.raises(InvalidInput, match=message):
        next(undisturbed(project.file(recipe=BUCKETS), "it", 4))


def test_a_transforms_label_and_caption_replace_the_datasets(project):
    change = """def change(sample, rng):
        label = sample["fields"]["label"]
        return sample | {"caption": "new"} | ({"label": 100} if label % 2 else {})
    """
    write(project, "{'image': pixels, 'label': index, 'caption': 'old', 'd': {'a': 1}}", 4, change)
    file = project.file(recipe={"type": "image", "size": 8}, transforms="mine:change")
    (batch,) = undisturbed(file, "it", 4, shuffle=False)
    assert (batch["label"].tolist(), batch["caption"]) == ([0, 100, 2, 100], ["new"] * 4)
    assert batch["d"] == [{"a": 1}] * 4


@pytest.mark.parametrize("key", ["index", "valid"])
def test_a_transform_may_not_add_a_reserved_key(project, key):
    write(project, "pixels", more=f"def change(sample, rng): return sample | {{{key!r}: 1}}")
    with pytest.raises(InvalidInput, match=f"'{key}', which is reserved"):
        next(undisturbed(project.file(recipe=BUCKETS, transforms="mine:change"), "it", 4))


@pytest.mark.parametrize(
    ("sample", "recipe", "field"),
    [
        ("{'image': pixels, 'mask': pixels[..., 0]}", {"size": 8, "crop": "random"}, "mask"),
        ("pixels, PIL.Image.new('P', (5, 7))", {"hflip": True}, "label"),
        ("{'image': pixels, 'low': pixels[::4, ::4]}", BUCKETS, "low"),
        ("pixels, [{'bbox': [1, 2, 3, 4]}]", {"resize": 8}, "label.bbox"),
    ],
)
def test_a_field_that_would_not_follow_the_picture_is_refused(project, sample, recipe, field):
    write(project, sample)
    recipe = {"type": "image"} | recipe
    with pytest.raises(InvalidInput, match=rf"would not follow.*'unrelated: \[{field}\]'"):
        next(undisturbed(project.file(recipe=recipe), "it", 1))
    batch = next(undisturbed(project.file({"unrelated": field}, recipe=recipe), "it", 1))
    assert len(batch[field.partition(".")[0]]) == 1


@pytest.mark.parametrize(
    ("fields", "recipe"),
    [
        ("'mask': pixels[..., 0]", {}),
        ("'text': np.zeros((77, 768)), 'camera': np.eye(3), 'size': (4, 2)", {"size": 8}),
    ],
)
def test_other_fields_and_an_unmoved_picture_need_no_declaration(project, fields, recipe):
    write(project, f"{{'image': pixels, {fields}}}")
    (batch,) = undisturbed(project.file(recipe={"type": "image"} | recipe), "it", 8)
    assert {len(column) for column in batch.values()} == {8}


def test_a_field_named_like_one_of_the_recipes_keys_arrives_with_a_prefix(project):
    write(project, "{'img': pixels, 'image': 'a name', 'original_size': index, 'index': 7}", 2)
    batch = next(undisturbed(project.file(recipe=BUCKETS), "it", 1, shuffle=False))
    assert (batch["source_image"], batch["source_original_size"].tolist()) == (["a name"], [0])
    assert batch["original_size"].tolist() == [[64, 128]]
    assert (batch["index"].tolist(), batch["source_index"].tolist()) == ([0], [7])


@pytest.mark.parametrize(
    ("name", "value", "is_bound"),
    [
        ("label", np.zeros((3, 4)), True),
        ("labels", [[0, 0.5, 0.5, 0.1, 0.1]], True),
        ("bbox_xyxy", [1, 2, 3, 4], True),
        ("keypoints_2d", np.zeros((17, 2)), True),
        ("landmark", np.zeros(10), True),
        ("mask", [[0] * 128] * 64, True),
        ("label", np.zeros(4), False),
        ("boxes_count", np.int64(3), False),
        ("tokens", [[1, 2, 3]], False),
    ],
)
def test_places_in_the_picture_are_told_by_name_and_shape(name, value, is_bound):
    assert bool(bound_to_picture(name, value, (64, 128), ())) == is_bound
