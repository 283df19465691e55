import numpy as np
import pytest

from batchwell.wire.batch import Envelope
from batchwell.wire.encode import encode_batch
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.draws import sample_rng
from batchwell_service.preview.panels import pictures
from tests.harness.object_sets import CLASSES, COLORS, edit_json, shade_of, write_objects
from tests.harness.tables import Served

PLAIN = {"augment": False}
PER_OBJECT = ("boxes", "labels", "annotation_ids", "iscrowd", "masks", "keypoints")


def served(folder, source=None, entry=(), **recipe):
    recipe = {"type": "detection", "size": 128, "masks": True, "keypoints": True, **recipe}
    return Served(folder, source or write_objects(folder), recipe, **dict(entry))


def samples(it, epochs=1, **arguments):
    for batch in it.batches(epochs=epochs, normalize=False, **arguments):
        for at in range(len(batch["index"])):
            yield {key: values[at] for key, values in batch.items()}


def assert_on_their_pixels(sample, classes=CLASSES, least_side=1):
    image, size = sample["image"].transpose(1, 2, 0).astype(int), sample["image"].shape[1:]
    assert len({len(sample[key]) for key in PER_OBJECT}) == 1
    assert sample["masks"].shape[1:] == size and sample["masks"].dtype == np.uint8
    columns = (sample[key] for key in ("boxes", "labels", "masks", "keypoints"))
    for box, label, mask, points in zip(*columns, strict=True):
        assert (box >= 0).all() and (box[2:] <= size[::-1]).all()
        assert (box[2:] - box[:2] >= 0.99 * least_side).all()
        has_color = np.abs(image - COLORS[classes[label]]).max(axis=2) < 160
        ys, xs = np.nonzero(mask)
        assert np.abs(box - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).max() <= 1.5
        assert (~has_color[ys, xs]).sum() <= 0.1 * (np.ptp(xs) + np.ptp(ys)) + 0.05 * len(xs) + 2
        for x, y, visibility in points:
            place = np.clip([round(y), round(x)], 0, np.subtract(size, 1))
            assert has_color[*place] if visibility else x == y == 0


def test_without_augmentation_a_photo_is_letterboxed_with_all_its_objects(tmp_path):
    it = served(tmp_path, size=[192, 256], min_box_size=100)
    first, second, *_, empty = samples(it, options=PLAIN)
    assert it.classes == CLASSES
    assert it.pipeline.meta(it.pipeline.default)["category_ids"] == [2, 4, 7]
    assert first["image_id"] == 10 and first["original_size"].tolist() == [120, 80]
    assert (first["image"][..., :64] == 114).all() and (first["image"][..., 192:] == 114).all()
    assert np.allclose(first["transform"], [[1.6, 0, 64.3], [0, 1.6, 0.3]])
    assert first["annotation_ids"].tolist() == [3, 2, 1]
    assert first["iscrowd"].tolist() == [True, False, False]
    assert first["labels"].tolist() == [1, 0, 2] and first["labels"].dtype == np.int64
    assert second["boxes"].tolist() == [[88, 102, 152, 150], [10, 12, 70, 84]]
    # Drawn at the output's size, a polygon has just its area.
    assert second["masks"][1].sum() == 4 * 0.75 * 30 * 36
    shapes = [empty[key].shape for key in PER_OBJECT]
    assert shapes == [(0, 4), (0,), (0,), (0,), (0, 192, 256), (0, 3, 3)]
    assert_on_their_pixels(first)


@pytest.mark.parametrize(
    ("recipe", "transforms"),
    [
        ({"scale": [0.5, 3], "min_box_size": 4}, []),
        ({"mosaic": 1, "size": [96, 160]}, []),
        ({}, [{"type": "vflip"}, {"type": "rotate90"}]),
        ({"mosaic": 0.5}, [{"type": "affine", "degrees": 40, "translate": 0.3, "shear": 10}]),
    ],
)
def test_boxes_masks_and_keypoints_stay_on_their_pixels(tmp_path, recipe, transforms):
    made = list(samples(served(tmp_path, entry={"transforms": transforms}, **recipe), epochs=5))
    assert sum(len(each["boxes"]) for each in made) > 25
    for sample in made:
        assert_on_their_pixels(sample, least_side=recipe.get("min_box_size", 1))


def test_transform_maps_the_rows_own_photo_and_a_flip_swaps_the_ears(tmp_path):
    moves = [{"type": "affine", "degrees": 30}, {"type": "vflip", "p": 0.5}]
    it, flips = served(tmp_path, entry={"transforms": moves}, mosaic=0.5, scale=[0.3, 0.5]), []
    for sample in samples(it, epochs=6):
        row, matrix = int(sample["index"]), sample["transform"]
        own = sample["keypoints"][sample["annotation_ids"] == 100 * row + 1]
        if len(own) and own[0, :, 2].all() and row < 5:
            points = np.array([[9 + row, 37, 1], [29 + row, 11, 1], [9 + row, 11, 1]]) @ matrix.T
            flips.append(np.linalg.det(matrix[:, :2]) < 0)
            assert np.allclose(own[0, :, :2], points[[0, 2, 1] if flips[-1] else ...], atol=1e-3)
    assert 3 < sum(flips) < len(flips) - 3


def test_slivers_leave(tmp_path):
    def areas(**recipe):
        it = served(tmp_path, scale=2, masks=False, **recipe)
        boxes = np.concatenate([each["boxes"] for each in samples(it, epochs=8)])
        return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)

    loose, strict = areas(min_visibility=0), areas(min_visibility=0.5)
    assert loose.min() < 400 and strict.min() >= 0.5 * 400 * 4 and len(strict) < len(loose)


def photos_shown(sample):
    grey = sample["image"][0][(sample["image"] == sample["image"][0]).all(axis=0)]
    counts = np.bincount(grey, minlength=256)
    return {photo for photo in range(20) if counts[shade_of(photo)] > 200}


def test_a_mosaic_shows_only_the_loaders_own_rows(tmp_path):
    entry = {"where": "image_id <> 13", "splits": {"train": 0.5, "val": 0.5}}
    it, shown = served(tmp_path, write_objects(tmp_path, 12), entry, mosaic=1, scale=1), []
    for split in ("train", "val"):
        made = list(samples(it, epochs=3, split=split))
        rows = {int(each["image_id"]) - 10 for each in made}
        assert set().union(*map(photos_shown, made)) == rows
        assert {int(n) // 100 for each in made for n in each["annotation_ids"]} <= rows
        assert max(len(photos_shown(each)) for each in made) >= 3
        shown += rows
    assert sorted(shown) == [0, 1, 2, *range(4, 12)]
    with pytest.raises(InvalidInput, match="outside the subset"):
        it.batches(split="train", subset_first=2)
    assert len(it.batch(split="train", subset_first=2, options=PLAIN)["index"]) == 2


def test_a_bad_photo_spoils_only_its_own_row(tmp_path):
    source = write_objects(tmp_path)
    (tmp_path / "images/1.png").write_bytes(b"no picture")

    def spoil(content):
        content["annotations"][0]["segmentation"]["size"] = [5, 5]

    edit_json(tmp_path / "instances.json", spoil)
    it = served(tmp_path, source, mosaic=1, scale=0.2)
    for batch in it.batches(epochs=3):
        assert batch["valid"].tolist() == [True, False, True, True, False, True]


def test_a_mix_joins_classes_by_name_and_keeps_a_mosaic_within_one_source(tmp_path):
    first = write_objects(tmp_path, 3, {1: "red", 2: "green"}, "a.json")
    second = write_objects(tmp_path, 3, {1: "blue", 2: "red"}, "b.json", first=3)
    mix = {"type": "mix", "sources": [first | {"weight": 1}, second | {"weight": 2}]}
    it = served(tmp_path, mix, mosaic=0.7)
    assert it.classes == ["blue", "green", "red"]
    assert it.pipeline.meta(it.pipeline.default)["category_ids"] == [None] * 3
    for sample in samples(it, epochs=3):
        assert_on_their_pixels(sample, it.classes)
        assert {photo // 3 for photo in photos_shown(sample)} <= {sample["source"]}
    only_red = served(tmp_path, mix | {"classes": ["red"]})
    assert np.concatenate(only_red.batch(options=PLAIN)["labels"]).tolist() == [0] * 6
    with pytest.raises(InvalidInput, match="'boxes' follows the picture, so all sources"):
        served(tmp_path, {"type": "mix", "sources": [first, {"type": "folder", "path": "images"}]})


def test_classes_chooses_and_orders(tmp_path):
    it = served(tmp_path, classes=["red", "pink", "green"])
    assert it.pipeline.meta(it.pipeline.default)["category_ids"] == [7, None, 2]
    assert "are left out: blue (4)" in it.notices and "lacks: pink" in it.notices
    first = next(samples(it, options=PLAIN))
    assert first["labels"].tolist() == [2, 0]
    assert_on_their_pixels(first, it.classes)
    with pytest.raises(InvalidInput, match="did you mean 'red'"):
        served(tmp_path, classes=["rad"])


def test_what_cannot_follow_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="cannot mix boxes, masks, keypoints"):
        served(tmp_path, entry={"transforms": [{"type": "mixup_cutmix"}]})
    source = write_objects(tmp_path) | {"joints": ["a", "b", "c"]}
    with pytest.raises(InvalidInput, match="needs a 'mirror'"):
        served(tmp_path, source, {"transforms": [{"type": "vflip"}]})
    unflipped = served(tmp_path, source)
    assert "no sample is flipped" in unflipped.notices
    assert all(each["transform"][0, 0] > 0 for each in samples(unflipped, epochs=2))
    with pytest.raises(InvalidInput, match="needs boxes with labels"):
        served(tmp_path, {"type": "folder", "path": "images"})


def test_masks_travel_packed(tmp_path):
    maker = served(tmp_path, size=512).pipeline.variant(PLAIN).maker
    sample = maker.packed(maker.sample(0, sample_rng(0, 0, 0)))
    masks = maker.batch([sample], np.array([0]), np.array([True]), (0, 0, 0))["masks"]
    assert sum(map(len, encode_batch(Envelope([0], [True], [], masks)))) < 3 * 512 * 512 / 20


def test_a_preview_draws_boxes_masks_and_keypoints(tmp_path):
    it = served(tmp_path)
    (batch,) = it.batches(normalize=False, options=PLAIN)
    _, panels, *_, empty = pictures(batch, it.pipeline.meta(it.pipeline.variant(PLAIN)))
    image = batch["image"][1].transpose(1, 2, 0)[..., ::-1]
    changed = {key: (panel != image).any(axis=2) for key, panel in panels.items()}
    left, top, right, bottom = batch["boxes"][1][0].astype(int)
    assert changed["boxes"][bottom - 1, left:right].all() and not changed["boxes"][-5:].any()
    assert len({tuple(panels["masks"][mask > 0][0]) for mask in batch["masks"][1]}) == 2
    assert changed["keypoints"][top + 5, left + 5]
    assert set(empty) == set(panels)


SCENES = """
import numpy as np
from batchwell_service import extend as bw

class Scenes(bw.Source):
    field_kinds = {
        "image": bw.kinds.Picture(),
        "boxes": bw.kinds.Boxes(),
        "labels": bw.kinds.ObjectValues(),
        "masks": bw.kinds.ObjectMasks(),
    }
    scan = classmethod(lambda cls, options, previous: bw.Scan("scenes"))
    __len__ = lambda self: 1
    name = lambda self, item: "scene"
    set_facts = lambda self: {"classes": ["cat", "dog"]}

    def read_item(self, item):
        masks = np.zeros((1, 64, 64), bool)
        masks[0, 8:24, 4:12] = True
        photo = bw.Photo.of(np.zeros((64, 64, 3), np.uint8))
        return {"image": photo, "boxes": [[4, 8, 12, 24]], "labels": [1], "masks": masks}
"""


def test_a_users_source_needs_only_the_kinds(tmp_path):
    (tmp_path / "object_scenes.py").write_text(SCENES)
    it = served(tmp_path, {"type": "object_scenes:Scenes"}, keypoints=False)
    (sample,) = samples(it, options=PLAIN)
    assert sample["boxes"].tolist() == [[8, 16, 24, 48]] and sample["labels"].tolist() == [1]
    assert sample["masks"][0, 16:48, 8:24].sum() == sample["masks"].sum() == 16 * 32
