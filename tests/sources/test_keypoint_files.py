"""COCO files as tools and people write them."""

import json

import numpy as np
import pytest
from PIL import Image

from batchwell import Error, pose
from batchwell_service.sources.coco.locating import locate
from tests.harness.batches import digest
from tests.harness.image_sets import pixels_of, sizes_of
from tests.harness.pose_sets import EARS, Opened, person, write_coco, write_photo
from tests.harness.processes import run_batchwell

POINTS = np.reshape(person()["keypoints"], (3, 3))


def listing(file_name, **size):
    return [{"id": 1, "file_name": file_name, **size}]


def test_k1_an_empty_annotation_is_left_out_and_check_names_it(tmp_path):
    annotations = [person(id=7, keypoints=[], area=0), person(id=8, area=...)]
    pipeline = Opened(tmp_path, write_coco(tmp_path, annotations))
    assert pipeline.batch()["annotation_id"].tolist() == [8]
    report = run_batchwell("check", pipeline.file).stdout
    assert "left out: 1 people with under 1 keypoints (min_keypoints)" in report
    assert "left out: annotation 7 of 'a.png'" in report
    assert "have no area, so it is estimated from their box (such as annotation 8 of" in report


@pytest.mark.parametrize("keypoints", [[20, 50, 2, 60, 50, 2, 90, 50, 2], [20, 50, 2] * 3])
@pytest.mark.parametrize("recipe", [{}, {"type": "openpose", "min_keypoints": 1, "min_area": 0}])
def test_k2_a_box_without_area_gets_a_size(tmp_path, keypoints, recipe):
    annotation = person(keypoints=keypoints, area=0, bbox=[20, 50, keypoints[6] - 20, 0])
    pipeline = Opened(tmp_path, write_coco(tmp_path, [annotation]), **recipe)
    assert "gets a minimum size" in pipeline.notices
    batch = pipeline.batch(augment=False)
    assert 1 < batch["transform"][0, 0, 0] < 20
    assert (batch["heatmaps"][0, :3].max(axis=(1, 2)) > 0.5).all()


@pytest.mark.parametrize("recipe", ["topdown", "openpose"])
@pytest.mark.parametrize(("option", "value"), [("min_keypoints", 4), ("min_area", 5000)])
def test_k2_the_filter_that_removes_everybody_is_named(tmp_path, recipe, option, value):
    with pytest.raises(Error, match=rf"leave no person.*{value}.*\({option}\)"):
        Opened(tmp_path, write_coco(tmp_path), recipe, **{"min_keypoints": 1, option: value})


@pytest.mark.parametrize("recipe", ["topdown", "openpose"])
@pytest.mark.parametrize(
    ("annotations", "reason"),
    [
        ([], "no annotations"),
        ([person(keypoints=...)], "no labelled keypoints"),
        ([person(keypoints=[0.2, 0.5, 2] * 3)], "shares of the photo"),
        ([person(keypoints=[0.2, 0.5, 2] * 2 + [1.002, 0.5, 2])], "shares of the photo"),
    ],
)
def test_k3_a_file_without_usable_keypoints_is_refused(tmp_path, recipe, annotations, reason):
    with pytest.raises(Error, match=reason):
        Opened(tmp_path, write_coco(tmp_path, annotations, joints=[]), recipe)


def test_k4_annotations_with_one_id_stay_with_their_photos(tmp_path):
    annotations = [person(image_id=2, keypoints=[40, 40, 1] * 3), person()]
    batch = Opened(tmp_path, write_coco(tmp_path, annotations)).batch(augment=False)
    assert batch["image_id"].tolist() == [1, 2]
    assert batch["annotation_id"].tolist() == [1, 1]
    assert batch["keypoints"][:, 0, 2].tolist() == [2, 1]


@pytest.mark.parametrize("options", [{}, {"category": "cat"}])
def test_k5_the_category_with_keypoints_is_used(tmp_path, options):
    categories = [{"id": 0, "name": "cat"}, {"id": 4, "name": "cat", "keypoints": EARS}]
    annotations = [person(category_id=4), person(id=2, category_id=0, keypoints=...)]
    pipeline = Opened(tmp_path, write_coco(tmp_path, annotations, categories=categories) | options)
    assert pipeline.batch()["category_id"].tolist() == [4]
    assert "1 annotations belong to other categories" in pipeline.notices


def test_categories_with_different_joints_need_a_choice(tmp_path):
    categories = [
        {"id": 1, "name": "cat", "keypoints": EARS},
        {"id": 2, "name": 7, "keypoints": [1]},
    ]
    source = write_coco(tmp_path, [person(), person(1, category_id=2)], categories=categories)
    with pytest.raises(Error, match="option 'category'"):
        Opened(tmp_path, source)
    assert Opened(tmp_path, source | {"category": 7}).batch()["keypoints"].shape == (1, 1, 3)


@pytest.mark.parametrize(
    "file_name",
    ["..\\..\\media\\a.png", "../a.png", "C:\\set\\A.PNG", "/data/local-files/?d=%61.png"],
)
def test_k6_a_path_from_elsewhere_is_followed_only_inside_the_root(tmp_path, file_name):
    folder = tmp_path / "deep"
    for decoy in (tmp_path / "media/a.png", folder / "a.png"):
        write_photo(decoy, 50, 50)
    pipeline = Opened(folder, write_coco(folder, images=listing(file_name)))
    assert pixels_of(pipeline.source, 0).shape == (120, 160, 3)
    assert sizes_of(pipeline.source).tolist() == [[120, 160]]
    assert "found under another path" in pipeline.notices


def test_k7_what_is_absent_is_derived(tmp_path):
    keypoints = [10.25, 20.5, 2, 50.25, 70.5, 1, 150, 110, 0]
    annotation = person(keypoints=keypoints, area=..., iscrowd=..., bbox=...)
    pipeline = Opened(tmp_path, write_coco(tmp_path, [annotation]))
    people = pipeline.source.poses.people
    assert people.keypoints.tolist() == [[[10.25, 20.5, 2], [50.25, 70.5, 1], [0, 0, 0]]]
    assert people.boxes.tolist() == [[10.25, 20.5, 40, 50]]
    assert people.areas[0] == pytest.approx(0.53 * 2000)
    assert pipeline.batch(augment=False)["keypoint_weights"].tolist() == [[1, 1, 0]]
    for what in ("no usable box", "no area", "no segmentation", "coordinates at visibility 0"):
        assert f"1 annotations have {what}" in pipeline.notices


@pytest.mark.parametrize(
    ("orientation", "declared", "exif", "turns"),
    [
        (6, (160, 120), "auto", -1), (6, (120, 160), "auto", 0), (6, (None, None), "auto", -1),
        (6, (120, 160), "upright", -1), (6, (160, 120), "stored", 0),
        (3, (120, 160), "auto", 2), (3, (120, 160), "stored", 0),
    ],
)  # fmt: skip
def test_k8_exif_turns_are_chosen_and_named(tmp_path, orientation, declared, exif, turns):
    source = write_coco(tmp_path, images=listing("a.jpg", height=declared[0], width=declared[1]))
    tags, stored = Image.Exif(), Image.open(tmp_path / "images/a.png")
    tags[0x0112] = orientation
    stored.save(tmp_path / "images/a.jpg", exif=tags, quality=95)
    pipeline = Opened(tmp_path, source | {"exif": exif})
    expected = np.rot90(np.asarray(stored)[..., ::-1], turns)
    assert np.abs(pixels_of(pipeline.source, 0) - expected.astype(int)).mean() < 2
    assert sizes_of(pipeline.source).tolist() == [list(expected.shape[:2])]
    assert f"set exif: {'stored' if turns else 'upright'} (such as 'a.jpg')" in pipeline.notices


def test_a_photo_that_was_resized_after_labelling_is_named(tmp_path):
    pipeline = Opened(tmp_path, write_coco(tmp_path, images=listing("a.png", height=60, width=80)))
    assert "they are bad samples (such as 'a.png')" in pipeline.notices


@pytest.mark.parametrize(
    "fields",
    [
        {"keypoints": POINTS.tolist()},
        {"keypoints": POINTS[:, :2].tolist()},
        {"keypoints": POINTS[:, :2].ravel().tolist()},
        {"keypoints": list(map(str, POINTS.ravel()))},
        {"bbox": [125, 95, -100, -80]},
        {"image_id": "1", "category_id": 1.0, "iscrowd": 0.0},
        {"iscrowd": "0", "category_id": ..., "segmentation": None, "num_keypoints": 0},
        {"area": float("nan")},
    ],
)
def test_other_forms_of_an_annotation_read_the_same(tmp_path, fields):
    clean = digest(Opened(tmp_path, write_coco(tmp_path)).batch())
    assert digest(Opened(tmp_path, write_coco(tmp_path, [person(**fields)])).batch()) == clean


def test_too_few_joints_are_not_mistaken_for_pairs(tmp_path):
    with pytest.raises(Error, match="annotation 1 has 6 keypoint values, but 3 joints need 9"):
        Opened(tmp_path, write_coco(tmp_path, [person(2)]))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("// cats\n" + text.replace('"images"', '/* , ] */ "images"')).encode(),
        lambda text: text.replace("\n ]", ",\n ]").replace("\n}", ",\n}").encode(),
    ],
)
def test_a_file_saved_on_windows_or_typed_reads_like_a_clean_one(tmp_path, save):
    source, file = write_coco(tmp_path, joints=["a//b", "c,]", "d"]), tmp_path / "labels.json"
    clean = Opened(tmp_path, source)
    expected = digest(clean.batch())
    file.write_bytes(save(file.read_text()))
    resaved = Opened(tmp_path, source)
    assert (digest(resaved.batch()), resaved.meta) == (expected, clean.meta)


@pytest.mark.parametrize(
    ("file", "people", "joints", "limbs", "pairs"),
    [
        ("aic/test_aic.json", 9, 14, 14, 6),
        ("animalpose/test_animalpose.json", 2, 20, 20, 8),
        ("ap10k/test_ap10k.json", 2, 17, 17, 7),
        ("coco_wholebody/test_coco_wholebody.json", 12, 17, 19, 8),
        ("crowdpose/test_crowdpose.json", 4, 14, 0, 6),
        ("datumaro/annotations/person_keypoints_train.json", 1, 3, 2, 0),
        ("datumaro/annotations/person_keypoints_val.json", 1, 3, 2, 0),
        ("yolo_pose_datumaro/data.yaml", 1, 3, 0, 0),
        ("yolo_pose_xy_datumaro/data.yaml", 1, 3, 0, 0),
    ],
)
def test_real_dialects_need_only_their_paths(data, tmp_path, file, people, joints, limbs, pairs):
    path, folder = data / "dialects" / file, data / "dialects" / file.split("/")[0]
    source = {"type": "coco", "annotations": str(path), "images": str(folder)}
    source = {"type": "yolo", "path": str(path)} if "yolo" in file else source
    pipeline = Opened(tmp_path, source)
    assert list(map(len, pipeline.skeleton.values())) == [joints, limbs, pairs]
    assert pipeline.batch()["valid"].tolist() == [True] * people
    filters = {"min_keypoints": 1, "min_area": 0} if joints == 3 else {}
    if filters:
        with pytest.raises(Error, match=r"\(min_keypoints\).*\(min_area\)"):
            Opened(tmp_path, source, "openpose")
    assert Opened(tmp_path, source, "openpose", **filters).batch()["pafs"].shape[1] == 2 * limbs


@pytest.mark.parametrize("recipe", ["topdown", "openpose"])
def test_a_real_detection_export_is_refused(data, tmp_path, recipe):
    file = data / "dialects/roboflow_no_keypoints/_annotations.coco.json"
    assert json.loads(file.read_text())["annotations"]
    with pytest.raises(Error, match="no labelled keypoints"):
        Opened(
            tmp_path, {"type": "coco", "annotations": str(file), "images": str(file.parent)}, recipe
        )


def test_a_low_confidence_is_unlabelled(tmp_path):
    source = write_coco(tmp_path, [person(keypoints=[0, 0, 0.003, 40, 50, 0.5, 60, 70, 2])])
    keypoints = Opened(tmp_path, source).source.poses.people.keypoints
    assert keypoints.tolist() == [[[0, 0, 0], [40, 50, 0.5], [60, 70, 2]]]


@pytest.mark.parametrize("values", [2, 3])
def test_unnamed_joints_are_counted_with_or_without_visibility(tmp_path, values):
    points = np.reshape(person(6)["keypoints"], (6, 3))
    written = points[:, :values].ravel()
    annotations = [person(keypoints=each.tolist()) for each in (0 * written, written)]
    people = Opened(tmp_path, write_coco(tmp_path, annotations, joints=[])).source.poses.people
    assert people.keypoints[1].tolist() == points.tolist()


def test_a_missing_photo_is_not_served_from_another_split(tmp_path):
    names = ["train/c.png", "train/d.png", "train/E.PNG"]
    images = [{"id": number, "file_name": name} for number, name in enumerate(names, 1)]
    for name in ("val/c.png", "train/d.png", "train/e.png"):
        write_photo(tmp_path / "images" / name)
    source = write_coco(tmp_path, [person(image_id=n) for n in (1, 2, 3)], images=images)
    pipeline = Opened(tmp_path, source)
    assert "1 photos, such as 'train/c.png', are missing" in pipeline.notices
    assert pipeline.batch()["valid"].tolist() == [False, True, True]


def located(folder, written, on_disk):
    """The file that serves each written name, or None."""
    for name in on_disk:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    found = locate(folder, written)
    sizes = found.states[:, 0]
    return [name if size > 0 else None for name, size in zip(found.names, sizes, strict=True)]


@pytest.mark.parametrize(
    ("written", "on_disk", "expected"),
    [
        ("1 2", "1 old/2", ["1", None]),
        ("1 extra/2", "1 2", ["1", None]),
        ("train/1 train/2", "val/1 val/2", [None, None]),
        ("train/1 val/2", "val/2 1", [None, "val/2"]),
        ("/set/train/images/1", "val/images/1", [None]),
        ("1 2 3", "train/1 train/2 val/3", ["train/1", "train/2", None]),
        ("1 2 3", "val/1", [None] * 3),
        ("1 2", "train/1 train/2 val/1 val/2", [None, None]),
        ("a/1 b/1 b/2", "1 2", [None] * 3),
        ("A a", "a", [None, "a"]),
    ],
)
def test_a_namesake_never_stands_in_for_a_missing_photo(tmp_path, written, on_disk, expected):
    assert located(tmp_path, written.split(), on_disk.split()) == expected


@pytest.mark.parametrize(
    ("written", "on_disk"),
    [
        ("D:\\set\\a\\1 D:\\set\\b\\1", "a/1 b/1"),
        ("a/1 b/1", "images/a/1 images/b/1"),
        ("upload/1/x upload/2/y", "x y"),
        ("1 /home/me/2", "1 2"),
        ("Cats/A.JPG Cats/b%20c Cats/d%20e", "cats/a.jpg cats/b\\c cats/d%20e"),
        ("/x/A /x/a", "A a"),
        ("?d=cats%2Fe\u0301", "cats/\u00e9"),
    ],
)
def test_the_folders_of_a_moved_set_are_found(tmp_path, written, on_disk):
    files = [name.replace("\\", " ") for name in on_disk.split()]
    assert located(tmp_path, written.split(), files) == files


def test_the_refusal_of_a_namesake_names_it(tmp_path):
    source = write_coco(tmp_path, images=listing("train/c.png"))
    write_photo(tmp_path / "images/val/c.png")
    with pytest.raises(
        Error, match=r"'val/c.png' may be another photo than 'train/c.png'.*'images'"
    ):
        Opened(tmp_path, source)
    assert Opened(tmp_path, source | {"images": "images/val"}).batch()["valid"].all()


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "нос"), ("cp1252", "tête")])
def test_an_encoding_is_never_guessed(tmp_path, encoding, word):
    source = write_coco(tmp_path) | {"detections": "boxes.json"}
    file, box = tmp_path / "labels.json", {"image_id": 1, "bbox": [1, 2, 30, 40], "note": word}
    file.write_text(file.read_text().replace("nose", word), encoding)
    (tmp_path / "boxes.json").write_text(json.dumps([box], ensure_ascii=False), encoding)
    with pytest.raises(Error, match=r"labels.json, line \d+: .* not UTF-8.*option 'encoding'"):
        Opened(tmp_path, source)
    assert Opened(tmp_path, source | {"encoding": encoding}).skeleton["joints"][0] == word


def test_transparency_is_laid_over_the_image_recipes_background(tmp_path):
    source = write_coco(tmp_path)
    Image.new("RGBA", (160, 120)).save(tmp_path / "images/a.png")
    batch = Opened(tmp_path, source, "image", size=8, background=[10, 20, 30]).batch()
    assert batch["image"][0, :, 4, 4].tolist() == [10, 20, 30]


@pytest.mark.parametrize("odd", [..., "b7"])
def test_renumbered_annotations_are_announced(tmp_path, odd):
    pipeline = Opened(tmp_path, write_coco(tmp_path, [person(id=7), person(id=odd)]))
    assert pipeline.batch()["annotation_id"].tolist() == [0, 1]
    assert "1 annotations have no whole number as id" in pipeline.notices


def test_a_detectors_nan_leaves_out_only_its_box(tmp_path):
    box, nan = {"image_id": 1, "bbox": [10, 20, 90, 40], "score": 0.5}, float("nan")
    boxes = [box | {"bbox": [nan, 20, 90, 40]}, box | {"bbox": None}, box | {"score": nan}, box]
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    opened = Opened(tmp_path, write_coco(tmp_path) | {"detections": "boxes.json"})
    assert opened.batch()["annotation_id"].tolist() == [3]
    assert "2 detections have no box" in opened.notices
    assert "1 detections have a score that is no number" in opened.notices


def test_a_category_needs_no_name(tmp_path):
    source = write_coco(tmp_path, categories=[{"id": 1, "name": None, "keypoints": EARS}])
    assert Opened(tmp_path, source).skeleton["joints"] == EARS


@pytest.mark.parametrize("empty", [{}, [], [[]], None])
def test_any_empty_segmentation_is_masked_by_its_box(tmp_path, empty):
    crowd = person(id=2, iscrowd=1, bbox=[0, 100, 20, 20], segmentation=empty)
    source = Opened(tmp_path, write_coco(tmp_path, [person(), crowd])).source
    mask = source.poses.region([1], (120, 160))
    assert mask[100:, :20].all() and mask.sum() == 400


@pytest.mark.parametrize("recipe", ["topdown", "openpose"])
@pytest.mark.parametrize(
    ("annotations", "options", "cause"),
    [
        ([person(category_id=0)], {}, r"category_id 0, which is not among .*1 for 'thing'"),
        ([person(category_id=0)], {"category": "thing"}, "category_id 0, which is not among"),
        ([person(), person(category_id="x")], {}, "category_id 'x', which is not among"),
        ([person(), person(category_id=2)], {}, "category_id 2, whose category names no joints"),
        ([person()], {"category": "other"}, "no annotation .* has the category 'other'"),
        ([person(image_id="a.png")], {}, "their image_id is 'a.png', and the images' id is 1, 2"),
    ],
)
def test_annotations_that_would_be_lost_are_refused_with_the_cause(
    tmp_path, recipe, annotations, options, cause
):
    categories = [{"id": 1, "name": "thing", "keypoints": EARS}, {"id": 2, "name": "other"}]
    source = write_coco(tmp_path, annotations, categories=categories)
    with pytest.raises(Error, match=cause):
        Opened(tmp_path, source | options | {"joints": EARS}, recipe)


def test_an_unknown_category_may_be_left_out_and_does_not_stop_the_photos(tmp_path):
    source = write_coco(tmp_path, [person(), person(id=2, category_id=9)])
    assert Opened(tmp_path, source | {"category": "thing"}).batch()["annotation_id"].tolist() == [1]
    assert Opened(tmp_path, source, "image", size=8).batch()["valid"].tolist() == [True, True]


def test_results_carry_the_files_own_image_ids(tmp_path):
    images = [{"id": "cam-1", "file_name": "a.png"}, {"id": 0, "file_name": "b.png"}]
    source = write_coco(tmp_path, [person(image_id="cam-1"), person(image_id=0)], images=images)
    batch = Opened(tmp_path, source).batch(augment=False)
    results = pose.coco_results(batch["keypoints"], batch)
    assert [each["image_id"] for each in results] == ["cam-1", 0]


@pytest.mark.parametrize(("declared", "turns"), [((120, 160), 0), ((160, 120), 2)])
def test_a_photo_whose_size_cannot_tell_is_turned_like_the_others(tmp_path, declared, turns):
    images = [
        {"id": 1, "file_name": "3.jpg", "height": 120, "width": 160},
        {"id": 2, "file_name": "6.jpg", "height": declared[0], "width": declared[1]},
    ]
    source, stored = write_coco(tmp_path, images=images), Image.open(tmp_path / "images/a.png")
    for orientation in (3, 6):
        tags = Image.Exif()
        tags[0x0112] = orientation
        stored.save(tmp_path / f"images/{orientation}.jpg", exif=tags, quality=95)
    expected = np.rot90(np.asarray(stored)[..., ::-1], turns).astype(int)
    assert np.abs(pixels_of(Opened(tmp_path, source).source, 0) - expected).mean() < 2


@pytest.mark.parametrize(
    "outline",
    [
        [["0", "0", "1.0", "0", "1", "120", "0", "120"]],
        {"size": ["120", 160.0], "counts": ["0", 120.0, "19080"]},
    ],
)
def test_an_outlines_numbers_may_be_text(tmp_path, outline):
    crowd = person(id=2, iscrowd=1, segmentation=outline)
    source = Opened(tmp_path, write_coco(tmp_path, [person(), crowd])).source
    mask = source.poses.region([1], (120, 160))
    assert mask[:, 0].all() and mask.sum() == 120


def test_options_find_names_whose_accents_are_stored_apart(tmp_path):
    categories = [{"id": 1, "name": "e\u0301", "keypoints": ["a", "b", "e\u0301"]}]
    options = {"category": "\u00e9", "limbs": [["a", "\u00e9"]]}
    source = write_coco(tmp_path, categories=categories) | options
    assert Opened(tmp_path, source).skeleton["limbs"] == [[0, 2]]
