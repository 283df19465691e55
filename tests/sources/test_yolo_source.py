import os

import numpy as np
import pytest

from batchwell import Error
from tests.harness.batches import coco_entry
from tests.harness.image_sets import pixels_of
from tests.harness.pose_sets import Opened, write_photo, write_yolo_copy

LINE = "0 0.5 0.5 0.5 0.5 0.25 0.5 2 0.75 0.25 1 0.1 0.1 0"
KEYPOINTS = [[40, 60, 2], [120, 30, 1], [0, 0, 0]]
SETTINGS = "kpt_shape: [3, 3]\nnames: [cat, dog]\n"
SOURCE = {"type": "yolo", "path": "set"}


def write_set(
    folder, labels=LINE, settings=SETTINGS, paths="train: images/train", at="images/train"
):
    write_photo(folder / "set" / at / "a.v2.png")
    file = folder / "set" / at.replace("images", "labels") / "a.v2.txt"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(labels if isinstance(labels, bytes) else labels.encode())
    (folder / "set/data.yaml").write_text(f"{paths}\n{settings}")
    return file


@pytest.mark.parametrize("recipe", ["topdown", "openpose"])
def test_a_yolo_copy_gives_the_samples_of_its_coco_set(figures, tmp_path, recipe):
    write_yolo_copy(figures, tmp_path / "set")
    coco = Opened(tmp_path / "coco", coco_entry(figures)["source"], recipe, size=64, min_area=0)
    yolo = Opened(tmp_path, SOURCE, recipe, size=64, min_area=0)
    assert yolo.skeleton["flip_pairs"] == coco.skeleton["flip_pairs"]
    ours, theirs = yolo.batch(), coco.batch()
    assert np.array_equal(ours["image_id"], theirs["image_id"])
    np.testing.assert_allclose(ours["keypoints"], theirs["keypoints"], atol=0.01)
    assert np.abs(ours["image"].astype(int) - theirs["image"]).mean() < 0.01


@pytest.mark.parametrize(
    ("paths", "at"),
    [
        ("train: ../train/images", "train/images"),
        ("path: ../datasets/set\ntrain: images/train", "images/train"),
        ("path: /content/set\ntrain: [images/train]", "images/train"),
        ("train: C:\\sets\\cats\\train\\images", "train/images"),
        ("train: 'photos\\train'", "photos/train"),
        ("path: a\\new\ntrain: 'b\\val'", "a/new/b/val"),
        ('train: "train\\\\images"', "train/images"),
        ("train: /content/cats/train", "train"),
        ("path: D:\\cats\ntrain: D:\\cats\\train.txt", "images/train"),
        ("path: below\ntrain: images", "below/images/nested"),
        ("train: photos", "photos"),
        ("train: train.txt", "images/train"),
        ("train: cvat.txt", "images/train"),
    ],
)
def test_the_layouts_of_exporters(tmp_path, paths, at):
    write_set(tmp_path, paths=paths, at=at)
    (tmp_path / "set" / at / "._a.v2.png").write_text("junk")
    (tmp_path / "set/train.txt").write_text("./images/train/a.v2.png\r\n\r\n")
    (tmp_path / "set/cvat.txt").write_text("data/images/train/a.v2.png")
    source = Opened(tmp_path, SOURCE).source
    assert source.poses.people.keypoints.tolist() == [KEYPOINTS]
    assert source.poses.people.boxes.tolist() == [[40, 30, 80, 60]]
    assert (len(source), pixels_of(source, 0).shape) == (1, (120, 160, 3))


@pytest.mark.parametrize(
    "paths",
    ['train: "images\\train"', 'path: "a\\new"\ntrain: images/train', 'train: ["images\\t"]'],
)
def test_a_windows_path_in_double_quotes_is_refused_with_the_fix(tmp_path, paths):
    write_set(tmp_path, paths=paths)
    with pytest.raises(Error, match=r"data.yaml: .* control character.* in single quotes"):
        Opened(tmp_path, SOURCE)


def test_an_absent_split_is_not_replaced_by_another(tmp_path):
    write_set(tmp_path, paths="train: images\nval: ../valid/images", at="images")
    with pytest.raises(Error, match=r"'\.\./valid/images' under 'val', which does not exist"):
        Opened(tmp_path, SOURCE | {"split": "val"})
    with pytest.raises(Error, match=r"option 'split' to one that it has \(train, val\)"):
        Opened(tmp_path, SOURCE | {"split": "test"})


@pytest.mark.parametrize(
    "labels",
    [
        f"{LINE}\r\n\r\n".encode("utf-8-sig"),
        f"{LINE}\r\n".encode("utf-16"),
        "  " + LINE.replace(" ", "\t") + " ",
        f"{LINE}\n{LINE}\n",
        "0.0" + LINE[1:],
        LINE.replace("0.1 0.1 0", "0 0 0.003"),
        LINE.replace("0.1 0.1 0", "999 999 0"),
    ],
)
def test_labels_as_people_save_them(tmp_path, labels):
    write_set(tmp_path, labels)
    assert Opened(tmp_path, SOURCE).source.poses.people.keypoints.tolist() == [KEYPOINTS]


def test_two_values_a_joint(tmp_path):
    write_set(tmp_path, "0 .5 .5 .5 .5 .25 .5 -1 -1 0 0", "kpt_shape: [3, 2]")
    keypoints = Opened(tmp_path, SOURCE).source.poses.people.keypoints
    assert keypoints.tolist() == [[[40, 60, 2], [0, 0, 0], [0, 0, 0]]]


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (
            f"\n{LINE} 0.9",
            SETTINGS,
            r"a.v2.txt, line 2 has 15 values, but kpt_shape \[3, 3\] needs 14",
        ),
        (LINE.replace(".", ","), SETTINGS, "line 1: .*decimal point"),
        ("2" + LINE[1:], SETTINGS, "the class 2"),
        (LINE.replace("0.5", "80"), SETTINGS, "not in shares of the photo"),
        (LINE.replace("0.25 0.5", "40 60"), SETTINGS, "line 1: the keypoints are not in shares"),
        (LINE, "names: [cat]", "no kpt_shape"),
        (LINE, "kpt_shape: [3, 4]", "kpt_shape"),
        (LINE, SETTINGS + "flip_idx: [1, 2, 0]", "flip_idx.*'flip_pairs'"),
        (LINE, SETTINGS + "flip_idx: [[2, 3]]", r"flip_idx in .* is \[\[2, 3\]\], but"),
        (LINE, SETTINGS + "flip_idx: [[0, 1], [1, 2]]", "flip_idx.*'flip_pairs'"),
        (LINE, SETTINGS + "kpt_names: {0: [a, b]}", "kpt_names has 2 names"),
        ("", SETTINGS, "no annotations.*point it at"),
    ],
)
def test_bad_files_are_refused(tmp_path, labels, settings, message):
    write_set(tmp_path, labels, settings)
    with pytest.raises(Error, match=message):
        Opened(tmp_path, SOURCE)


@pytest.mark.parametrize(
    ("settings", "pairs", "notice"),
    [
        ("flip_idx: [0, 2, 1]", [[1, 2]], "names no joints"),
        ("flip_idx: [[1, 2]]", [[1, 2]], "names no joints"),
        ("flip_idx: [0, [1, 2], [2, 1]]", [[1, 2]], "names no joints"),
        ("flip_idx: [[0, 2, 1]]", [[1, 2]], "names no joints"),
        ("flip_idx: {1: 2}", [[1, 2]], "names no joints"),
        ("flip_idx: [[a, c]]\nkpt_names: [a, b, c]", [[0, 2]], ""),
        ("flip_idx: [0, 1, 2]", [], "flip_idx swaps no joints"),
        ("flip_idx: [0, 1, 2]\nkpt_names: {cat: [l_ear, r_ear, nose]}", [[0, 1]], "l_ear/r_ear"),
        ("", [], "no sample is flipped"),
    ],
)
def test_flip_pairs(tmp_path, settings, pairs, notice):
    write_set(tmp_path, settings=SETTINGS + settings)
    pipeline = Opened(tmp_path, SOURCE)
    assert pipeline.skeleton["flip_pairs"] == pairs
    assert notice in pipeline.notices


def test_what_is_left_out_is_counted_and_a_box_alone_is_masked(tmp_path):
    write_set(tmp_path, f"1{LINE[1:]}\n1 0.1 0.1 0.2 0.2\n{LINE}")
    write_photo(tmp_path / "set/images/train/empty.png")
    pipeline = Opened(tmp_path, SOURCE | {"category": "dog"}, "openpose", min_keypoints=1)
    assert "other categories and are left out (such as a.v2.txt, line 3)" in pipeline.notices
    assert "no label file, so they show nobody (such as 'empty.png')" in pipeline.notices
    mask = pipeline.batch(augment=False)["ignore_mask"][0]
    assert (mask[8, 4], mask[23, 23]) == (0, 1)


def test_a_broken_photo_is_a_bad_sample(tmp_path):
    write_set(tmp_path).with_name("b.txt").write_text(LINE)
    (tmp_path / "set/images/train/b.png").write_text("not a photo")
    assert Opened(tmp_path, SOURCE).batch()["valid"].tolist() == [True, False]


def test_the_index_is_kept_until_a_label_changes(tmp_path):
    file = write_set(tmp_path)
    first, second = (Opened(tmp_path, SOURCE).source.index for _ in range(2))
    assert len({os.fstat(index.file.fileno()).st_ino for index in (first, second)}) == 1
    file.write_text(f"{LINE}\n1{LINE[1:]}")
    assert Opened(tmp_path, SOURCE).batch()["category_id"].tolist() == [0, 1]


def test_the_fingerprints_in_checkpoints_are_pinned(tmp_path):
    """Stored checkpoints hold these values. They must never be edited."""
    write_set(tmp_path)
    (tmp_path / "set/images/train/a.v2.png").write_bytes(b"P5 4 2 255 " + bytes(8))
    pipeline = Opened(tmp_path, SOURCE).pipeline
    assert pipeline.source.index.identity == "5c959c77cb8c9a88c6d2f2b9b5785709"
    assert pipeline.default.plan_fingerprint == "ad6d0751ac7a99dc9b1cc65efb236783"


@pytest.mark.parametrize("names", ["", "kpt_names: [nose, left_ear, left_paw]"])
def test_a_flip_idx_that_swaps_nothing_flips_nothing(tmp_path, names):
    write_set(tmp_path, settings=f"{SETTINGS}flip_idx: [0, 1, 2]\n{names}")
    pipeline = Opened(tmp_path, SOURCE)
    assert "set 'flip_pairs', to [] if no joint has a side" in pipeline.notices
    assert np.linalg.det(pipeline.batch(flip_probability=1)["transform"][0, :, :2]) > 0
    told = Opened(tmp_path, SOURCE | {"flip_pairs": []})
    assert np.linalg.det(told.batch(flip_probability=1)["transform"][0, :, :2]) < 0


def test_joints_may_not_reorder_the_files_names(tmp_path):
    write_set(tmp_path, settings=SETTINGS + "kpt_names: {0: [a, b, c]}")
    with pytest.raises(Error, match="in another order"):
        Opened(tmp_path, SOURCE | {"joints": ["b", "a", "c"]})


@pytest.mark.parametrize(("key", "split"), [("Train", "train"), ("Validation", "val")])
def test_cvats_names_of_splits(tmp_path, key, split):
    write_set(tmp_path, paths=f"path: .\n{key}: {key}.txt", at=f"images/{key}")
    (tmp_path / f"set/{key}.txt").write_text(f"data/images/{key}/a.v2.png")
    assert len(Opened(tmp_path, SOURCE | {"split": split}).source) == 1
    with pytest.raises(Error, match=rf"one that it has \({key}\)"):
        Opened(tmp_path, SOURCE | {"split": "test"})


def test_an_absent_set_in_a_list_is_not_replaced_by_its_neighbour(tmp_path):
    write_set(tmp_path, paths="train: [images/train, ./images/train, ../more/images/train]")
    with pytest.raises(Error, match=r"'images/train' and '\.\./more/images/train', but only"):
        Opened(tmp_path, SOURCE)


def test_label_files_without_a_photo_are_counted(tmp_path):
    file = write_set(tmp_path)
    for name in ("gone.txt", "classes.txt", "._a.v2.txt"):
        file.with_name(name).write_text(LINE)
    notice = "1 label files have no photo of their name, and are left out (such as 'gone.txt')"
    assert notice in Opened(tmp_path, SOURCE).notices
    file.with_name("gone.txt").unlink()
    assert "no photo" not in Opened(tmp_path, SOURCE).notices


@pytest.mark.parametrize("written", ["[[1, 2]]", "[9]", "none"])
def test_flip_pairs_replace_any_flip_idx(tmp_path, written):
    write_set(tmp_path, settings=f"{SETTINGS}flip_idx: {written}")
    assert Opened(tmp_path, SOURCE | {"flip_pairs": [[0, 1]]}).skeleton["flip_pairs"] == [[0, 1]]


@pytest.mark.parametrize(
    ("paths", "line", "at"),
    [
        ("train: ImageSets/train.txt", "images/a.v2.png", "images"),
        ("train: ImageSets/train.txt", "./images/train/a.v2.png", "images/train"),
        ("train: ImageSets/train.txt", "../images/a.v2.png", "images"),
        ("train: ImageSets/train.txt", "a.v2.png", "."),
        ("train: ImageSets/train.txt", "D:\\sets\\d\\images\\a.v2.png", "images"),
        ("train: below/ImageSets/train.txt", "images/a.v2.png", "below/images"),
        ("path: below\ntrain: ImageSets/train.txt", "images/a.v2.png", "below/images"),
        ("path: below\ntrain: ../ImageSets/train.txt", "images/a.v2.png", "below/images"),
    ],
)
def test_a_lists_lines_may_start_at_the_sets_root(tmp_path, paths, line, at):
    write_set(tmp_path, paths=paths, at=at)
    for folder in (tmp_path / "set/ImageSets", tmp_path / "set/below/ImageSets"):
        (folder / "images").mkdir(parents=True)  # an empty namesake
        (folder / "train.txt").write_text(f"{line}\n{line}\n")
    pipeline = Opened(tmp_path, SOURCE)
    assert pipeline.source.poses.people.keypoints.tolist() == [KEYPOINTS]
    assert "1 photos are listed more than once" in pipeline.notices


@pytest.mark.parametrize("has_root", [True, False])
@pytest.mark.parametrize("val", ["D:\\sets\\d\\images", "D:\\sets\\d\\valid\\images"])
def test_a_moved_set_with_absolute_paths(tmp_path, has_root, val):
    write_set(tmp_path, paths=f"train: D:\\sets\\d\\images\nval: {val}", at="images")
    source = SOURCE
    if has_root:
        (tmp_path / "set/data.yaml").rename(tmp_path / "data.yaml")
        source = {"type": "yolo", "path": "data.yaml", "root": "set"}
    assert Opened(tmp_path, source).source.poses.people.keypoints.tolist() == [KEYPOINTS]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("train: images/all\nval: /other/images/all", "but only .* exists for both"),
        ("train: images\nval: /other/images", "but only .* exists for both"),
        ("train: images/all\nval: /other/images", "but only .* exists for both"),
        ("val: twice.txt", "twice.txt lists .* but only"),
        ("val: absent.txt", "none of the 1 photos"),
    ],
)
def test_a_moved_path_never_takes_anothers_photos(tmp_path, paths, message):
    write_set(tmp_path, paths=paths, at="images/all")
    write_photo(tmp_path / "set/images/b.png")
    (tmp_path / "set/twice.txt").write_text("/x/images/all/a.v2.png\n/y/images/all/a.v2.png")
    (tmp_path / "set/absent.txt").write_text("/x/valid/images/b.png")
    with pytest.raises(Error, match=message):
        Opened(tmp_path, SOURCE | {"split": "val"})


def test_every_text_file_is_read_in_the_given_encoding(tmp_path):
    write_set(tmp_path, f"{LINE} # кот".encode("cp1251"), at="images/кот")
    (tmp_path / "set/train.txt").write_text("images/кот/a.v2.png", "cp1251")
    (tmp_path / "set/data.yaml").write_text(
        "train: train.txt\nkpt_shape: [3, 3]\nnames: [кот]", "cp1251"
    )
    with pytest.raises(Error, match=r"data.yaml, line 3: .* not UTF-8.*option 'encoding'"):
        Opened(tmp_path, SOURCE)
    source = Opened(tmp_path, SOURCE | {"encoding": "cp1251", "category": "кот"}).source
    assert source.poses.people.keypoints.tolist() == [KEYPOINTS]


def test_names_may_differ_in_case_and_in_the_form_of_accents(tmp_path):
    file = write_set(tmp_path, paths="train: train.txt")
    file.rename(file.with_name("E\u0301.TXT"))
    file.with_name("b.txt").write_text(LINE)
    for name in ("\u00e9.png", "b.png", "B.png"):
        write_photo(tmp_path / "set/images/train" / name)
    lines = (f"images/train/{name}\n" for name in ("e\u0301.PNG", "b.png", "B.png"))
    (tmp_path / "set/train.txt").write_text("".join(lines))
    pipeline = Opened(tmp_path, SOURCE)
    assert pipeline.batch()["valid"].tolist() == [True, True]
    assert "1 photos have no label file, so they show nobody (such as 'B.png')" in pipeline.notices


@pytest.mark.parametrize("folder", ["d\\train", "test"])
def test_a_given_root_may_stand_for_a_folder_with_a_splits_name(tmp_path, folder):
    write_set(tmp_path, paths=f"train: D:\\sets\\{folder}\\images", at="images")
    assert len(Opened(tmp_path, SOURCE | {"root": "set"}).source) == 1
    with pytest.raises(Error, match=r"mend it, or the option 'root'$"):
        Opened(tmp_path, SOURCE | {"root": "set/labels"})


def test_a_root_that_two_splits_could_claim_goes_to_the_one_of_its_name(tmp_path):
    write_set(tmp_path, paths="train: /d/train/images\nval: /d/valid/images", at="train/images")
    source = SOURCE | {"root": "set/train"}
    assert len(Opened(tmp_path, source).source) == 1
    with pytest.raises(Error, match="exists for both"):
        Opened(tmp_path, source | {"split": "val"})
