"""Any skeleton, for both pose recipes."""

import numpy as np
import pytest

from batchwell import Error
from batchwell_service.data.poses.joint_names import (
    COCO_JOINTS,
    WHOLEBODY_PARTS,
    body_halves,
    mirror_by_names,
)
from tests.harness.pose_sets import EARS, Opened, person, write_coco

RECIPES = {"topdown": {}, "openpose": {"min_keypoints": 1, "size": 96}}


@pytest.fixture(params=RECIPES)
def opened(request, tmp_path):
    return lambda source: Opened(tmp_path, source, request.param, **RECIPES[request.param])


def first_pose_in_photo(batch):
    keypoints, transform = batch["keypoints"][0], batch["transform"][0]
    pose = keypoints[0] if keypoints.ndim == 3 else keypoints
    return (pose[:, :2] - transform[:, 2]) @ np.linalg.inv(transform[:, :2]).T


@pytest.mark.parametrize(
    "pair",
    [
        "left_ear right_ear", "LeftEar RightEar", "L_Eye R_Eye", "LShoulder RShoulder", "eyeL eyeR",
        "lwrist rwrist", "leftear rightear", "ear.l ear.r", "L_F_Paw R_F_Paw", "LF_paw RF_paw",
        "RL_wheel RR_wheel", "top-left top-right", "left_eye_right_end right_eye_left_end",
    ],
)  # fmt: skip
def test_sides_are_told_in_many_spellings(pair):
    assert mirror_by_names(["lip", *pair.split(), "root"]) == [0, 2, 1, 3]


@pytest.mark.parametrize(
    "names",
    [
        ["1", "2", "3"],
        ["nose", "left_ear", "right_ear", "left_paw"],
        ["leftear", "rightear", "leftpaw"],
        ["earleft", "earright", "pawleft"],
        ["left_ear", "right_ear", "left ear"],
        ["left_ear", "right_ear", *(f"jaw_{number}" for number in range(12))],
    ],
)
def test_names_that_leave_a_doubt_give_no_pairs(names):
    assert mirror_by_names(names) is None


def test_k9_a_flip_swaps_the_pairs_that_the_names_give(tmp_path, opened):
    pipeline = opened(write_coco(tmp_path, skeleton=[[1, 2], [1, 3]]))
    assert pipeline.skeleton == {"joints": EARS, "limbs": [[0, 1], [0, 2]], "flip_pairs": [[1, 2]]}
    batch = pipeline.batch(flip_probability=1)
    assert np.linalg.det(batch["transform"][0, :, :2]) < 0
    written = np.reshape(person()["keypoints"], (3, 3))[:, :2]
    np.testing.assert_allclose(first_pose_in_photo(batch), written[[0, 2, 1]], atol=1e-3)


def test_k9_numbered_joints_are_not_flipped_until_pairs_are_given(tmp_path, opened):
    source = write_coco(tmp_path, joints=["1", "2", "3"])
    pipeline = opened(source)
    assert "no sample is flipped; set 'flip_pairs'" in pipeline.notices
    assert np.linalg.det(pipeline.batch(flip_probability=1)["transform"][0, :, :2]) > 0
    for given, places in (([[2, 3]], [[1, 2]]), ([], [])):
        pipeline = opened(source | {"flip_pairs": given})
        assert pipeline.skeleton["flip_pairs"] == places
        assert np.linalg.det(pipeline.batch(flip_probability=1)["transform"][0, :, :2]) < 0


def test_k10_seventeen_other_joints_are_not_cocos(tmp_path, opened):
    names = [*COCO_JOINTS[1:], "tail"]
    pipeline = opened(write_coco(tmp_path, joints=names, skeleton=[[1, 17]]))
    assert (pipeline.skeleton["joints"], pipeline.skeleton["limbs"]) == (names, [[0, 16]])
    assert "do not have COCO's names" in pipeline.notices


def test_k10_seventeen_unnamed_joints_are_cocos_only_when_told(tmp_path):
    source = write_coco(tmp_path, [person(17)], joints=[])
    assert "neck" not in Opened(tmp_path, source, "openpose").skeleton["joints"]
    told = Opened(tmp_path, source | {"joints": "coco"}, "openpose")
    assert told.skeleton["joints"][1] == "neck"
    assert told.meta["shapes"]["pafs"][0] == 38


def test_cocos_joints_are_found_in_any_order_and_spelling(tmp_path):
    order, written = np.roll(np.arange(17), 5), np.reshape(person(17)["keypoints"], (17, 3))
    names = [COCO_JOINTS[at].replace("left_", "L ").replace("right_", "R ").title() for at in order]
    usual = Opened(tmp_path, write_coco(tmp_path, joints=COCO_JOINTS), "openpose")
    expected = usual.batch(flip_probability=1)["keypoints"]
    source = write_coco(tmp_path, [person(keypoints=written[order].ravel().tolist())], names)
    batch = Opened(tmp_path, source, "openpose").batch(flip_probability=1)
    assert np.array_equal(batch["keypoints"], expected)


def test_given_limbs_replace_openposes_and_make_the_pafs(tmp_path):
    source = write_coco(tmp_path, joints=COCO_JOINTS) | {"limbs": [["nose", "left_eye"]]}
    batch = Opened(tmp_path, source, "openpose").batch(augment=False)
    assert (batch["pafs"].shape[1], batch["heatmaps"].shape[1]) == (2, 18)
    direction = np.array([37, 23]) / np.hypot(37, 23)
    np.testing.assert_allclose(batch["pafs"][0].max(axis=(1, 2)), direction, atol=1e-5)


@pytest.mark.parametrize(
    ("written", "limbs", "notice"),
    [
        ([[0, 1], [1, 2]], [[0, 1], [1, 2]], "counting from 0"),
        ([["1", "2"]], [[0, 1]], None),
        ([["nose", "right_ear"]], [[0, 2]], None),
        ([[1, 2], [16, 14]], [], "none of its limbs is used; set 'limbs'"),
        ([1, 2], [], "none of its limbs is used"),
    ],
)
def test_the_files_limbs(tmp_path, opened, written, limbs, notice):
    pipeline = opened(write_coco(tmp_path, skeleton=written))
    assert pipeline.skeleton["limbs"] == limbs
    if notice:
        assert notice in pipeline.notices
    else:
        assert "the category's skeleton" not in pipeline.notices
    assert pipeline.batch()["valid"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limbs": [["nose", "left_era"]]}, "limbs names 'left_era'.*did you mean 'left_ear'"),
        ({"limbs": [[0, 3]]}, "limbs names '3'"),
        ({"flip_pairs": [[0, 1], [1, 2]]}, "two partners"),
        ({"joints": ["a", "a", "b"]}, "each joint once"),
        ({"joints": ["Nose", "RightEar", "LeftEar"]}, "in another order"),
        ({"joints": "coco"}, "9 keypoint values, but 17 joints"),
        ({"wholebody": True}, "adds to COCO's 17"),
    ],
)
def test_a_skeleton_that_does_not_fit_is_refused(tmp_path, options, message):
    with pytest.raises(Error, match=message):
        Opened(tmp_path, write_coco(tmp_path) | options)


def test_wholebody_points_are_switched_on(tmp_path, opened):
    values, parts, at = person(133)["keypoints"], {}, 51
    for field, names in WHOLEBODY_PARTS.items():
        parts[field], at = values[at : at + 3 * len(names)], at + 3 * len(names)
    source = write_coco(tmp_path, [person(17, **parts)], COCO_JOINTS)
    assert "set wholebody: true" in opened(source).notices
    pipeline = opened(source | {"wholebody": True})
    joints = pipeline.skeleton["joints"]
    pairs = {joints[a]: joints[b] for a, b in pipeline.skeleton["flip_pairs"]}
    assert (len(joints), len(pairs)) == (133, 61)
    assert [pairs[name] for name in ("face-0", "face-36", "face-40", "left_thumb2")] == [
        "face-16", "face-45", "face-47", "right_thumb2",
    ]  # fmt: skip
    found = first_pose_in_photo(pipeline.batch(augment=False))
    np.testing.assert_allclose(found, np.reshape(values, (133, 3))[:, :2], atol=1e-3)
    write_coco(tmp_path, joints=COCO_JOINTS)
    with pytest.raises(Error, match="no points in foot_kpts"):
        opened(source | {"wholebody": True})


def test_joints_may_rename_but_not_reorder(tmp_path):
    names = [name.replace("left_", "L ").replace("right_", "R ") for name in COCO_JOINTS]
    source = write_coco(tmp_path, joints=names) | {"joints": "coco"}
    assert Opened(tmp_path, source).skeleton["joints"] == COCO_JOINTS
    write_coco(tmp_path, joints=names[::-1])
    with pytest.raises(Error, match="in another order"):
        Opened(tmp_path, source)


def test_a_word_that_only_ends_like_a_lower_joint_is_not_one():
    upper = ["wheel", "left_flank", "detail", "whip", "shock"]
    lower = ["lhip", "leftheel", "rank", "RAnkle", "tailbase", "root_of_tail", "bigtoe", "L_B_Paw"]
    assert body_halves(upper + lower) == (list(range(5)), list(range(5, 13)))
