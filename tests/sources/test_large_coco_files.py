"""A COCO file is read with little memory beyond its text, and with the same outcome."""

import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data import spilled
from batchwell_service.sources.coco import annotation_file
from batchwell_service.sources.coco import annotations as coco_annotations
from batchwell_service.sources.coco.annotation_file import read_coco, read_json
from batchwell_service.sources.objects import object_targets
from tests.data.test_plan import seeded


@pytest.fixture
def spilling(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(spilled, "_IN_MEMORY", 1 << 20)


def write(folder, count, encoding="utf-8", **fields):
    annotations = [
        {"id": n, "image_id": 1, "keypoints": [n, 1, 2], "segmentation": [[n + 0.25] * 100]}
        for n in range(count)
    ]
    annotations[-1] |= fields
    content = {"images": [{"id": 1, "file_name": "NaN é.jpg"}], "annotations": annotations}
    (path := folder / "large.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    return path


@pytest.mark.parametrize(
    ("encoding", "area"), [("utf-8", 1), ("utf-8-sig", float("nan")), ("cp1252", 1)]
)
def test_it_takes_less_than_twice_the_files_size(tmp_path, spilling, encoding, area):
    path = write(tmp_path, 12_000, encoding, area=area)
    tracemalloc.start()
    try:
        coco = read_coco(path, encoding.removesuffix("-sig"))
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * path.stat().st_size and kept < path.stat().st_size / 3
    assert coco.images[0].file_name == "NaN é.jpg"
    for number in (*range(0, 12_000, 97), 1023, 1024, 11_999):
        assert json.loads(coco.annotations.points(number)) == [number, 1, 2]
        assert json.loads(coco.annotations.segmentations[number]) == [[number + 0.25] * 100]


@pytest.mark.parametrize("indent", [None, 1])
def test_the_list_is_cut_only_between_annotations(tmp_path, monkeypatch, indent):
    annotations = [
        {"id": n, "image_id": n, "caption": '},{"id"' * n, "attributes": [{"id": 1}] * (n % 4)}
        for n in range(40)
    ]
    annotations += [{"image_id": 0, "id": odd} for odd in (2**63, "a", 7.0, None)]
    images = [{"id": n, "file_name": "},{"} for n in range(40)]
    content = json.dumps({"annotations": annotations, "images": images}, indent=indent)
    (path := tmp_path / "nested.json").write_text(content)
    monkeypatch.delattr(annotation_file, "read_json")  # which parses it whole
    monkeypatch.setattr(coco_annotations, "_AT_ONCE", 7)
    for size in (1, 17, 60, 333):
        monkeypatch.setattr(annotation_file, "_PIECE_BYTES", size)
        coco = read_coco(path, "utf-8")
        assert [image.id for image in coco.images] == list(range(40))
        assert repr(coco.annotations.ids) == repr([each["id"] for each in annotations])
        assert coco.annotations.captions == [(n, '},{"id"' * n) for n in range(40)]


def test_objects_are_named_in_checkpoints_as_by_one_table():
    boxes, labels = np.random.default_rng(0).random((30_000, 4), np.float32), np.arange(30_000)
    targets = object_targets(SimpleNamespace(boxes=boxes, category_ids=labels))
    assert fingerprint(targets) == fingerprint(np.column_stack([boxes, labels]))


def test_a_fault_is_named_by_its_place_in_the_whole_file(tmp_path):
    with pytest.raises(InvalidInput, match=r"\$\.annotations\[1499\]\.bbox"):
        read_coco(write(tmp_path, 1500, bbox="wide"), "utf-8")


def test_a_cache_folder_that_takes_no_file_is_named(tmp_path, spilling, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "gone"))
    with pytest.raises(InvalidInput, match=r"cannot write to the cache folder .*gone"):
        read_coco(write(tmp_path, 2000), "utf-8")


_TEXTS = st.lists(st.sampled_from(["NaN", "-Infinity", '"', "\\", "é"])).map("".join)
_NUMBERS = st.sampled_from([float("nan"), float("inf"), -float("inf"), -1.5e-9, None])


@seeded
@given(st.lists(_NUMBERS | st.dictionaries(_TEXTS, _NUMBERS | _TEXTS, max_size=3)))
def test_nan_and_infinity_are_null_except_in_text(tmp_path_factory, values):
    text = json.dumps(values, separators=(",", ":"))
    (path := tmp_path_factory.getbasetemp() / "constants.json").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(annotation_file, "_as_strict_json")  # which takes many times the memory
        found = read_json(path, list, "test", "path", "utf-8")
    assert found == json.loads(text, parse_constant=lambda _: None)
