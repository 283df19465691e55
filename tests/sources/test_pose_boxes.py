"""Boxes that are written wrongly, or apart from their keypoints."""

import numpy as np
import pytest

from tests.harness.pose_sets import Opened, person, write_coco, write_photo

SIZE = np.array([160, 120])
BOXES = np.array([[10, 10, 40, 60], [90, 20, 50, 80], [100, 60, 44, 50], [84, 70, 60, 40]], float)
SPOTS = np.array([[0.5, 0.1], [0.1, 0.4], [0.9, 0.4], [0.2, 0.9], [0.8, 0.9]])
JOINTS = list("abcde")


def points_in(box):
    return np.hstack([box[:2] + SPOTS * box[2:], np.full((len(SPOTS), 1), 2)])


def posed(box, **fields):
    return person(**{"keypoints": points_in(box).ravel().tolist(), "area": ..., **fields})


def bare(box, **fields):
    return person(**{"id": 9, "keypoints": ..., "bbox": list(box), "area": ..., **fields})


def write_yolo(folder, lines):
    """Each line is a box in pixels, and the box around its keypoints or None."""
    write_photo(folder / "images/a.png")
    (folder / "data.yaml").write_text("train: images\nkpt_shape: [5, 3]")
    rows = (
        [0, *written / np.tile(SIZE, 2), *([] if box is None else points_in(box) / [*SIZE, 1])]
        for written, box in lines
    )
    text = "\n".join(" ".join(map(str, np.hstack(row))) for row in rows)
    (folder / "images/a.txt").write_text(text)
    return {"type": "yolo", "path": "."}


def centred(box):
    return np.hstack([box[:2] + box[2:] / 2, box[2:]])


def cornered(box):
    return np.hstack([box[:2], box[:2] + box[2:]])


@pytest.mark.parametrize(
    ("kind", "write", "cause"),
    [
        ("yolo", lambda box: box, "their corner is written where the centre belongs"),
        ("coco", centred, "their centre is written where the corner belongs"),
        ("coco", lambda box: box / np.tile(SIZE, 2), "in shares of the photo, and"),
        ("coco", lambda box: centred(box) / np.tile(SIZE, 2), "shares of the photo, centre first"),
        ("coco", cornered, "written as two corners"),
    ],
)
def test_an_exporters_mistake_is_named_and_undone(tmp_path, kind, write, cause):
    if kind == "yolo":
        source = write_yolo(tmp_path, [(write(box), box) for box in BOXES[:3]] + [(BOXES[3], None)])
    else:
        annotations = [posed(box, bbox=write(box).tolist()) for box in BOXES[:3]]
        source = write_coco(tmp_path, [*annotations, bare(write(BOXES[3]))], JOINTS)
    pipeline = Opened(tmp_path, source)
    np.testing.assert_allclose(pipeline.source.poses.people.boxes, BOXES, atol=1e-3)
    assert cause in pipeline.notices
    assert pipeline.notices.count("are corrected") == 1


@pytest.mark.parametrize(
    ("written", "notice"),
    [
        (centred(BOXES[0]), "1 boxes miss their own keypoints because their centre"),
        (np.array([0, 0, 3, 3]), "1 boxes miss most of their own keypoints"),
        (BOXES[1], "1 boxes miss most of their own keypoints"),
        (np.array([22, 10, 16, 12]), "1 boxes miss most of their own keypoints"),
    ],
)
def test_one_wrong_box_is_made_to_hold_its_joints(tmp_path, written, notice):
    annotations = [posed(box, bbox=box.tolist()) for box in BOXES]
    annotations[0]["bbox"] = written.tolist()
    pipeline = Opened(tmp_path, write_coco(tmp_path, annotations, JOINTS))
    assert notice in pipeline.notices
    assert np.array_equal(pipeline.source.poses.people.boxes[1:], BOXES[1:])
    keypoints = pipeline.batch(augment=False)["keypoints"][..., :2]
    assert ((keypoints >= 0) & (keypoints < [192, 256])).all()
    assert np.ptp(keypoints[0, :, 1]) > 128


def test_hidden_joints_may_lie_outside_the_box(tmp_path):
    points = points_in(BOXES[0])
    points[1:, 2] = 1
    annotation = person(keypoints=points.ravel().tolist(), bbox=[22, 10, 16, 12])
    pipeline = Opened(tmp_path, write_coco(tmp_path, [annotation], JOINTS))
    assert pipeline.source.poses.people.boxes.tolist() == [[22, 10, 16, 12]]


def weights_at_joints(pipeline):
    batch = pipeline.batch(augment=False)
    x, y = (batch["keypoints"][0, 0, :, :2] // 8).astype(int).T
    return batch["ignore_mask"][0, y, x].tolist()


BOX = BOXES[0]
OUTLINE = [[10, 10, 30, 10, 50, 10, 50, 70, 30, 70, 10, 70]]


@pytest.mark.parametrize(
    "annotations",
    [
        [bare(BOX), posed(BOX, bbox=...)],
        [posed(BOX, bbox=[14, 16, 32, 48], area=0), bare(BOX, keypoints=[0] * 15)],
        [bare(BOX, segmentation=OUTLINE), posed(BOX, bbox=[], segmentation=[])],
        [bare(BOX + 1), posed(BOX, bbox=BOX.tolist())],
        [bare(BOX, segmentation=OUTLINE), posed(BOX, bbox=BOX.tolist(), segmentation=OUTLINE)],
    ],
)
def test_a_box_apart_from_its_keypoints_is_the_same_person(tmp_path, annotations):
    source = write_coco(tmp_path, annotations, JOINTS)
    pipeline = Opened(tmp_path, source, "openpose")
    assert weights_at_joints(pipeline) == [1] * 5
    assert "joined to it (such as annotation 9 of 'a.png')" in pipeline.notices
    (tmp_path / "clean").mkdir()
    clean = write_coco(tmp_path / "clean", [posed(BOX, bbox=BOX.tolist())], JOINTS)
    split, whole = Opened(tmp_path, source), Opened(tmp_path / "clean", clean)
    assert np.array_equal(split.batch()["image"], whole.batch()["image"])


def test_a_yolo_line_with_only_a_persons_box_is_joined(tmp_path):
    source = write_yolo(tmp_path, [(centred(BOX), None), (centred(BOX), BOX)])
    assert weights_at_joints(Opened(tmp_path, source, "openpose")) == [1] * 5


@pytest.mark.parametrize(
    "others",
    [
        [bare([0, 0, 150, 110])],
        [bare(BOX + 1, segmentation=OUTLINE)],
        [bare(BOX, iscrowd=1)],
        [bare(BOX), bare(BOX + 1)],
    ],
    ids=["larger", "outlined", "crowd", "second"],
)
def test_somebody_else_without_keypoints_stays_masked(tmp_path, others):
    annotations = [*others, posed(BOX, bbox=BOX.tolist(), segmentation=OUTLINE)]
    pipeline = Opened(tmp_path, write_coco(tmp_path, annotations, JOINTS), "openpose")
    assert weights_at_joints(pipeline) == [0] * 5


def test_the_box_of_a_person_who_does_not_count_is_masked(tmp_path):
    few = posed(BOX, bbox=..., keypoints=[30, 16, 2] + [0] * 12)
    annotations = [posed(BOXES[1], bbox=BOXES[1].tolist()), few, bare(BOX)]
    pipeline = Opened(tmp_path, write_coco(tmp_path, annotations, JOINTS), "openpose")
    assert pipeline.batch(augment=False)["ignore_mask"][0, 22, 8] == 0


def test_real_coco_boxes_are_left_as_they_are(data, tmp_path):
    source = {"type": "coco", "images": str(data / "coco/images")}
    source["annotations"] = str(data / "coco/annotations/person_keypoints.json")
    assert Opened(tmp_path, source).source.notices() == []


@pytest.mark.parametrize(
    ("own", "other"),
    [([12, 15, 40, 52], [5, 5, 80, 100]), ([9, 11, 42, 58], [14, 16, 80, 100])],
    ids=["inside", "evenly padded"],
)
def test_keypoints_with_a_padded_box_are_joined_to_a_larger_one(tmp_path, own, other):
    source = write_coco(tmp_path, [bare(other), posed(BOX, bbox=own, segmentation=[])], JOINTS)
    assert weights_at_joints(Opened(tmp_path, source, "openpose")) == [1] * 5
