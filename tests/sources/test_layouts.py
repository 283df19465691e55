import json

import pytest

from batchwell.wire.errors import InvalidInput
from tests.harness.image_sets import png, tar_bytes, write_files
from tests.harness.tables import IMAGE, Served, write_table

BUCKETS = {"type": "buckets", "buckets": [[8, 8]]}
PETS = ["train/cat/a", "train/dog/b", "train/emu/c", "val/cat/d", "val/emu/e"]


def pictures(*stems):
    return {f"{stem}.png": png() for stem in stems}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def folder(root, files=(), path="set", recipe=IMAGE, **options):
    write_files(root / "set", dict(files))
    return Served(root, {"type": "folder", "path": path, **options}, recipe)


def shard(root, files, **options):
    write_files(root, {"a.tar": tar_bytes(files)})
    return Served(root, {"type": "tar", "path": "a.tar", **options})


def labelled(served):
    batch = served.batch()
    return [
        (p.rpartition("/")[2][:-4], n) for p, n in zip(batch["path"], batch["label"], strict=True)
    ]


@pytest.mark.parametrize("source", [folder, shard])
def test_l1_a_root_of_splits_needs_split_or_layout_and_labels_agree(tmp_path, source):
    with pytest.raises(InvalidInput, match=r"look like splits; .*split.*'layout: classes'"):
        source(tmp_path, pictures(*PETS))
    with pytest.raises(InvalidInput, match="did you mean 'val'"):
        source(tmp_path, pictures(*PETS), split="valid")
    train, val = (source(tmp_path / s, pictures(*PETS), split=s) for s in ("train", "val"))
    assert train.classes == val.classes == ["cat", "dog", "emu"]
    assert (labelled(train), labelled(val)) == (
        [("a", 0), ("b", 1), ("c", 2)],
        [("d", 0), ("e", 2)],
    )
    assert source(tmp_path, pictures(*PETS), layout="classes").classes == ["train", "val"]


@pytest.mark.parametrize(
    "stems",
    [
        ["train2017/a", "val2017/b"],
        ["seg_train/cat/a", "seg_test/cat/b", "seg_pred/c"],
        ["Training/cat/a", "test1/b"],
        ["images/train/a", "images/val/b"],
        ["cat/train/a", "cat/test/b", "dog/train/c"],
        ["train/cat/a", "train/dog/b"],
        ["train/cat/a", "test_public/b", "test_private/c"],
    ],
)
def test_l1_splits_are_recognised_as_people_name_them(tmp_path, stems):
    with pytest.raises(InvalidInput, match="look like splits"):
        folder(tmp_path, pictures(*stems))


@pytest.mark.parametrize(
    ("train", "val", "names"),
    [
        ("train", "val", "012"),
        ("train", "val", "犬猫鳥"),
        ("seg_train/seg_train", "seg_test/seg_test", "abc"),
        ("training_set/training_set", "test_set", "abc"),
        ("train/images", "val/images", "abc"),
    ],
)
def test_l1_labels_agree_whatever_the_names_and_the_wrappers(tmp_path, train, val, names):
    write_files(
        tmp_path / "set", pictures(*(f"{train}/{n}/a" for n in names), f"{val}/{names[2]}/b")
    )
    ours, theirs = (folder(tmp_path, split=each.partition("/")[0]) for each in (train, val))
    assert (ours.classes, theirs.classes, labelled(theirs)) == ([*names], [*names], [("b", 2)])
    listed = [f"set/{train}/{name}" for name in names]
    assert folder(tmp_path, path=listed).batch()["label"] == [0, 1, 2]


def test_l1_a_split_without_the_others_metadata_has_no_label(tmp_path):
    files = pictures("train/a", "test/b") | {"train/metadata.csv": "file_name,label\na.png,cat\n"}
    served = folder(tmp_path, files, split="test")
    assert (served.classes, labelled(served)) == (["cat"], [("b", -1)])


def test_l1_classes_may_be_named_like_splits(tmp_path):
    names = ["bullet_train", "bus", "test_tube", "train"]
    assert folder(tmp_path, pictures(*(f"{name}/a" for name in names))).classes == names


def test_l1_an_unlabelled_split_adds_no_class(tmp_path):
    files = pictures("train/cat/a", "train/dog/b", "test/unknown/c", "annotations/x/d")
    assert folder(tmp_path, files, split="train").classes == ["cat", "dog"]
    assert labelled(folder(tmp_path, split="test")) == [("c", -1)]


def test_l1_shards_of_two_splits_are_not_mixed_unasked(tmp_path):
    write_files(tmp_path, {f"set/x-{s}-0.tar": tar_bytes(pictures(s)) for s in ("train", "test")})
    with pytest.raises(InvalidInput, match="look like splits; choose one with 'split'"):
        Served(tmp_path, {"type": "tar", "path": "set"})
    for source in ({"path": "set/*train*.tar"}, {"path": "set", "split": "train"}):
        assert labelled(Served(tmp_path, {"type": "tar", **source})) == [("train", 0)]


def test_l2_a_split_that_would_number_its_classes_otherwise_is_refused(tmp_path):
    train = folder(tmp_path, pictures(*PETS), "set/train")
    with pytest.raises(InvalidInput, match=r"such as 'dog'.*'split'.*'classes'"):
        folder(tmp_path, path="set/val")
    assert labelled(folder(tmp_path, path="set/val", classes=train.classes)) == [("d", 0), ("e", 2)]
    by_split = folder(tmp_path, split="train").pipeline.default
    assert by_split.plan_fingerprint == train.pipeline.default.plan_fingerprint
    (tmp_path / "set/val/dog").mkdir()
    assert labelled(folder(tmp_path, path="set/val")) == [("d", 0), ("e", 2)]


def test_l2_holds_for_labels_in_metadata_and_in_shards(tmp_path):
    files = pictures("train/a", "train/b", "train/c", "val/d", "val/e")
    files["train/metadata.csv"] = "file_name,label\na.png,cat\nb.png,dog\nc.png,emu\n"
    files["val/metadata.csv"] = "file_name,label\nd.png,cat\ne.png,emu\n"
    with pytest.raises(InvalidInput, match="such as 'dog'"):
        folder(tmp_path, files, "set/val")
    assert labelled(folder(tmp_path, split="val")) == [("d", 0), ("e", 2)]
    write_files(
        tmp_path, {f"{s}.tar": tar_bytes(pictures("cat/a", "emu/b")) for s in ("train", "val")}
    )
    with pytest.raises(InvalidInput, match=r"'train\.tar' has.*'classes'"):
        Served(tmp_path, {"type": "tar", "path": "val.tar"})


def test_l3_listed_folders_are_classes(tmp_path):
    paths = ["set/dog", {"path": "set/cat", "repeats": 3}]
    served = folder(tmp_path, pictures("cat/a", "dog/b"), paths)
    assert (served.classes, labelled(served)) == (["cat", "dog"], [("b", 1), *[("a", 0)] * 3])


def test_l4_kohya_gives_repeats_names_and_one_line_of_a_caption(tmp_path):
    files = pictures("10_red fox/a", "10_red fox/b", "1_owl/c") | {
        "10_red fox/b.txt": "one\n\ntwo\n"
    }
    with pytest.raises(InvalidInput, match=r"'10_red fox' is named as kohya.*'layout: kohya'"):
        folder(tmp_path, files, recipe=BUCKETS)
    assert folder(tmp_path).classes == ["10_red fox", "1_owl"]
    assert folder(tmp_path, recipe=BUCKETS, layout="classes").batch()["caption"][0] == ""
    served = folder(tmp_path, recipe=BUCKETS, layout="kohya")
    captions = served.batch()["caption"]
    assert (captions[:10], set(captions[10:20]), captions[20:]) == (
        ["red fox"] * 10,
        {"one", "two"},
        ["owl"],
    )
    assert served.batch(options={"augment": False})["caption"][10:20] == ["one"] * 10
    assert (
        folder(tmp_path, path="set/1_owl", layout="kohya", repeats=2).batch()["caption"]
        == ["owl"] * 2
    )
    with pytest.raises(InvalidInput, match="no folder is named like '10_red fox'"):
        folder(tmp_path / "other", pictures("fox/a"), layout="kohya")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("set/metadata.csv", "File Name;Text;Label\na.png;007;3\n"),
        ("set/metadata.csv", "file_name,text,label\na,007,3\n"),
        ("set/metadata.parquet", {"file_name": ["a.png"], "text": ["007"], "label": [3]}),
        ("set/metadata.jsonl", lines({"image_file_name": "a.png", "text": "007", "label": 3})),
        (
            "metadata.jsonl",
            lines(
                *(
                    {"file_name": f"{f}/a.png", "text": t, "label": 3}
                    for f, t in (("x", "no"), ("set", "007"))
                )
            ),
        ),
    ],
)
def test_l5_metadata_is_read_in_any_format_and_one_folder_up(tmp_path, name, content):
    write_table(tmp_path / name, content) if isinstance(content, dict) else write_files(
        tmp_path, {name: content}
    )
    served = folder(tmp_path, pictures("a"))
    assert (served.batch()["caption"], served.batch()["label"], served.notices) == (
        ["007"],
        [3],
        "",
    )


def test_l5_metadata_of_other_things_changes_nothing(tmp_path):
    write_files(tmp_path, {"metadata.jsonl": "not even JSON"})
    assert folder(tmp_path, pictures("a")).notices == ""
    served = folder(tmp_path, {"metadata.csv": b"patient,age\nJos\xe9,50,x\n"})
    assert "'metadata.csv' is not read" in served.notices and labelled(served) == [("a", 0)]


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        (["3", "10", None], [], [3, 10, -1]),
        (["dog", "cat", "dog"], ["cat", "dog"], [1, 0, 1]),
        (["007", "7", 7], ["007", "7"], [0, 1, 1]),
        ([True, False, True], [], [1, 0, 1]),
    ],
)
def test_l6_labels_may_be_text(tmp_path, labels, classes, numbers):
    records = [{"file_name": f"{n}.png", "label": label} for n, label in enumerate(labels)]
    members = {f"{n}.json": json.dumps({"label": label}) for n, label in enumerate(labels)}
    in_folder = folder(tmp_path / "a", pictures(0, 1, 2) | {"metadata.jsonl": lines(*records)})
    for served in (in_folder, shard(tmp_path, pictures(0, 1, 2) | members)):
        assert (served.classes, served.batch()["label"]) == (classes, numbers)


def test_l6_labels_that_are_no_classes_arrive_whole(tmp_path):
    metadata = "file_name,label\n0.png,3\n1.png,2.5\n"
    served = folder(tmp_path, pictures(0, 1) | {"metadata.csv": metadata})
    assert served.batch()["metadata_label"] == [3, 2.5] and "sets no label" in served.notices


def test_l6_folders_inside_a_shard_are_classes(tmp_path):
    served = shard(tmp_path, pictures("pets/dog/x/a", "pets/cat/b"))
    assert (served.classes, labelled(served), served.notices) == (
        ["cat", "dog"],
        [("a", 1), ("b", 0)],
        "",
    )


@pytest.mark.parametrize(
    "sample", ["{'image': image, 'text': 'a cat'}", "(image, ['a cat', 'a cat'])"]
)
def test_l7_a_datasets_text_is_its_caption(project, sample):
    body = f"image = __import__('numpy').zeros((8, 8, 3), 'uint8'); return {sample}"
    project.write(
        "pets.py",
        "class Pets:\n    def __len__(self): return 40\n    def __getitem__(self, i):\n        "
        f"{body}\n",
    )
    served = Served(
        project.folder,
        {"type": "python", "factory": "pets:Pets"},
        BUCKETS | {"caption_dropout": 0.5},
    )
    assert set(served.batch()["caption"]) == {"a cat", ""}


def coco(root, annotations, **recipe):
    write_files(root, pictures("images/a", "images/b"))
    images = [{"id": n, "file_name": f"{name}.png"} for n, name in enumerate("ab")]
    write_files(
        root, {"notes/mine.json": json.dumps({"images": images, "annotations": annotations})}
    )
    return Served(
        root,
        {"type": "coco", "annotations": "notes/mine.json", "images": "images"},
        BUCKETS | recipe,
    )


def test_l7_coco_gives_one_of_a_photos_captions(tmp_path):
    annotations = [
        {"image_id": 0, "id": n, "caption": text} for n, text in enumerate(["one ", "two"])
    ]
    captions = [each["caption"] for each in coco(tmp_path, annotations).batches(epochs=12)]
    assert {tuple(each) for each in captions} == {("one", ""), ("two", "")}
    assert coco(tmp_path, annotations, caption_dropout=1).batch()["caption"] == ["", ""]


@pytest.mark.parametrize(
    "name", ["set/labels.csv", "set/cat/a.tags", "captions.txt", "set/texts/a.txt"]
)
def test_l8_files_that_may_hold_the_missing_captions_are_named(tmp_path, name):
    write_files(tmp_path, {name: "a cat"})
    assert (
        f"but {tmp_path / name} may hold them"
        in folder(tmp_path, pictures("cat/a"), recipe=BUCKETS).notices
    )
    assert "may hold" not in folder(tmp_path).notices
    assert "may hold" not in folder(tmp_path, {"cat/a.txt": "a cat"}, recipe=BUCKETS).notices


def test_l8_cocos_captions_file_is_named(tmp_path):
    write_files(tmp_path, {"notes/captions_train.json": "{}"})
    assert "captions_train.json may hold them" in coco(tmp_path, []).notices


@pytest.mark.parametrize("source", [folder, shard])
@pytest.mark.parametrize(
    ("rows", "companions", "classes"),
    [
        (["images/a"], ["masks/a"], []),
        (["images/cat/a", "images/dog/b"], ["masks/cat/a"], ["cat", "dog"]),
        (["cat/images/a", "dog/images/b"], ["cat/masks/a"], ["cat", "dog"]),
        (["a", "face_mask"], ["a-masklabel", "a_mask"], []),
        (["mask/a", "no_mask/b"], [], ["mask", "no_mask"]),
    ],
)
def test_l9_companions_are_no_rows_unless_asked_for(tmp_path, source, rows, companions, classes):
    served = source(tmp_path, pictures(*rows, *companions))
    assert (served.batch()["path"], served.classes) == (list(pictures(*rows)), classes)
    assert ("'all_images: true'" in served.notices) == bool(companions)
    assert len(
        source(tmp_path, pictures(*rows, *companions), all_images=True).batch()["path"]
    ) == len(rows + companions)


def test_l9_a_file_that_a_field_names_is_no_row(tmp_path):
    records = [
        {"file_name": "a.png", "text": "a", "edges": "canny/a.png", "like": ["b.png"]},
        {"file_name": "b.png"},
    ]
    served = folder(tmp_path, pictures("a", "b", "canny/a") | {"metadata.jsonl": lines(*records)})
    assert (labelled(served), served.classes) == ([("a", 0), ("b", 0)], [])
    assert served.batch()["edges"] == ["canny/a.png", None]
