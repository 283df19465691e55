"""COCO's and YOLO's files, as the detection recipe reads them."""

import numpy as np
import pytest

from batchwell.wire.errors import InvalidInput
from tests.harness.batches import real_data
from tests.harness.object_sets import edit_json, write_objects
from tests.harness.pose_sets import Opened, write_photo

needs_data = pytest.mark.skipif(not real_data(), reason="BATCHWELL_TEST_DATA is not set")


def opened(folder, source, **recipe):
    return Opened(folder, source, "detection", **{"size": [120, 160], "augment": False, **recipe})


def edited(folder, change):
    source = write_objects(folder, 2)
    edit_json(folder / "instances.json", change)
    return source


def for_all(**fields):
    return lambda content: [each.update(fields) for each in content["annotations"]]


def yolo(folder, labels, settings="names: [cat, dog, bird]"):
    for name in ("a", "b"):
        write_photo(folder / f"images/{name}.png")
    (folder / "labels").mkdir(exist_ok=True)
    (folder / "labels/a.txt").write_text(labels)
    (folder / "data.yaml").write_text(f"train: images\n{settings}\n")
    return {"type": "yolo", "path": "data.yaml"}


def test_yolo_boxes_and_polygons_may_share_a_file(tmp_path):
    it = opened(tmp_path, yolo(tmp_path, "2 .5 .5 .25 .5\n1 0 0 .5 0 0 .5\n"), masks=True)
    batch = it.batch()
    assert it.meta["classes"] == ["cat", "dog", "bird"] and it.meta["category_ids"] == [0, 1, 2]
    assert batch["boxes"][0].tolist() == [[60, 30, 100, 90], [0, 0, 80, 60]]
    assert batch["labels"][0].tolist() == [2, 1] and batch["boxes"][1].shape == (0, 4)
    assert np.allclose(batch["masks"][0].sum(axis=(1, 2)), [40 * 60, 80 * 60 / 2], rtol=0.01)
    assert "1 annotations have no segmentation" in it.notices


def test_yolo_poses_keep_their_box(tmp_path):
    settings = "names: {3: cat}\nkpt_shape: [2, 3]\nflip_idx: [1, 0]"
    it = opened(tmp_path, yolo(tmp_path, "3 .5 .5 .25 .5 .5 .5 2 0 0 0", settings), keypoints=True)
    batch = it.batch()
    assert batch["boxes"][0].tolist() == [[60, 30, 100, 90]]
    assert batch["keypoints"][0].tolist() == [[[80, 60, 2], [0, 0, 0]]]
    assert batch["labels"][0].tolist() == [0] and it.meta["category_ids"] == [3]


def test_yolo_classes_never_depend_on_a_splits_labels(tmp_path):
    it = opened(tmp_path, yolo(tmp_path, "1 .5 .5 .2 .2", "nc: 4"))
    assert it.meta["classes"] == ["0", "1", "2", "3"] and it.batch()["labels"][0].tolist() == [1]
    with pytest.raises(InvalidInput, match="names no classes"):
        opened(tmp_path, yolo(tmp_path, "1 .5 .5 .2 .2", ""))


@pytest.mark.parametrize(
    ("line", "recipe", "message"),
    [
        ("0 .5 .5 .2 .2 .9", {}, "a.txt, line 1 has 6 values"),
        ("0 10 10 50 10 50 40", {}, "line 1: the polygon is not in shares"),
        ("0 .5 .5 .2 .2 .5 .5 2 .4 .4 2", {}, "add kpt_shape"),
        ("0 .1 .1 nan .2 .5 .5", {}, "line 1: the polygon"),
        ("3 .5 .5 .2 .2", {}, "the class 3"),
        ("0 .5 .5 .2 .2", {"masks": True}, "no annotation has a polygon"),
        ("0 .5 .5 .2 .2", {"keypoints": True}, "no kpt_shape"),
    ],
)
def test_unusable_yolo_labels_are_refused(tmp_path, line, recipe, message):
    with pytest.raises(InvalidInput, match=message):
        opened(tmp_path, yolo(tmp_path, line), **recipe)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (for_all(category_id=9), "category_id 9, which is not among"),
        (for_all(image_id=99), "belongs to one of its photos"),
        (for_all(bbox=[0.1, 0.1, 0.5, 0.5], keypoints=[]), "shares of the photo"),
        (for_all(bbox=None, segmentation=None, keypoints=[]), "has a bbox or a segmentation"),
        (for_all(bbox=[40, 40, 20, 10, 30]), r"oriented box \(its bbox has five"),
        (for_all(attributes={"rotation": 30.5}, segmentation=[]), r"oriented box \(it has a rot"),
        (lambda content: content.pop("categories"), "lists no categories"),
    ],
)
def test_unusable_coco_files_are_refused(tmp_path, change, message):
    with pytest.raises(InvalidInput, match=message):
        opened(tmp_path, edited(tmp_path, change))


def test_oriented_boxes_are_served_only_as_masks(tmp_path):
    upright, turned = "0 0 0 .5 0 .5 .5 0 .5\n", "1 .5 0 1 .5 .5 1 0 .5\n"
    assert opened(tmp_path, yolo(tmp_path, upright)).batch()["boxes"][0].tolist() == [
        [0, 0, 80, 60]
    ]
    source = yolo(tmp_path, upright + turned)
    with pytest.raises(InvalidInput, match=r"a.txt, line 2\), so they look like oriented boxes"):
        opened(tmp_path, source)
    batch = opened(tmp_path, source, masks=True).batch()
    assert batch["boxes"][0][1].tolist() == [0, 0, 160, 120]
    assert np.isclose(batch["masks"][0][1].mean(), 0.5, atol=0.01)
    unturned = edited(tmp_path, for_all(attributes={"rotation": 0.0}, segmentation=[]))
    assert len(opened(tmp_path, unturned).batch()["boxes"][0]) == 3


def test_a_segmentation_gives_a_missing_box(tmp_path):
    whole = opened(tmp_path, write_objects(tmp_path, 2)).batch()
    it = opened(tmp_path, edited(tmp_path, for_all(bbox=[])))
    assert it.batch()["boxes"][0].tolist() == whole["boxes"][0].tolist()
    assert "3 annotations have no box" in it.notices


def test_categories_with_different_joints_matter_only_for_keypoints(tmp_path):
    source = edited(tmp_path, lambda content: content["categories"][0].update(keypoints=["tip"]))
    assert len(opened(tmp_path, source).batch()["boxes"][0]) == 3
    with pytest.raises(InvalidInput, match="different joints"):
        opened(tmp_path, source, keypoints=True)
    blue = opened(tmp_path, source | {"category": "blue"}, keypoints=True).batch()
    assert blue["labels"][0].tolist() == [1] and blue["keypoints"][0].shape == (1, 3, 3)


def test_a_file_without_annotations_serves_its_photos(tmp_path):
    batch = opened(tmp_path, edited(tmp_path, lambda it: it.pop("annotations"))).batch()
    assert batch["image_id"].tolist() == [10, 11] and not any(map(len, batch["boxes"]))


@pytest.mark.parametrize("names", [("train.json", "val.json"), ("train/a.json", "valid/a.json")])
def test_splits_that_would_number_their_classes_differently_are_refused(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
    train = write_objects(tmp_path, 2, name=names[0])
    assert opened(tmp_path, train).meta["classes"] == ["green", "blue", "red"]
    val = write_objects(tmp_path, 2, {1: "red", 2: "blue"}, names[1], first=2)
    for source in (train, val):
        with pytest.raises(InvalidInput, match=r"label 0 would be .* the same 'classes'"):
            opened(tmp_path, source)
    it = opened(tmp_path, val, classes=["green", "blue", "red"])
    assert it.batch()["labels"][0].tolist() == [2, 1, 2] and it.meta["category_ids"] == [None, 2, 1]


@needs_data
def test_cvats_exports(tmp_path):
    def of_yolo(name, **recipe):
        source = {"type": "yolo", "path": str(real_data() / f"objects/yolov8_{name}")}
        return opened(tmp_path, source, size=[10, 15], **recipe)

    for name in ("detection", "detection_with_subset_txt"):
        batch = of_yolo(name).batch()
        assert np.allclose(batch["boxes"][0], [[0, 2, 4, 4], [3, 3, 5, 6]], atol=1e-4)
        assert batch["labels"][0].tolist() == [2, 4]
    batch = of_yolo("segmentation", masks=True).batch()
    assert np.allclose(batch["boxes"][0], [[1.5, 1, 6, 5], [3, 1.5, 6, 7.5]], atol=1e-4)
    assert np.allclose(batch["masks"][0].sum(axis=(1, 2)), [9, 12], atol=2)
    with pytest.raises(InvalidInput, match="oriented boxes"):
        of_yolo("oriented_boxes")
    coco = real_data() / "objects/coco_instances"
    source = {
        "annotations": f"{coco}/annotations/instances_val.json",
        "images": f"{coco}/images/val",
    }
    it = opened(tmp_path, {"type": "coco", **source}, size=[10, 5], masks=True)
    batch = it.batch()
    assert it.meta["category_ids"] == [1, 2, 4] and batch["iscrowd"][0].tolist() == [False, True]
    assert batch["masks"][0].sum(axis=(1, 2)).tolist() == [2, 20]
