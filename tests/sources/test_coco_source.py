import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

import batchwell
from batchwell_service.cli.figures import COCO_JOINTS
from tests.harness.batches import coco_entry, digests, open_pipeline, undisturbed
from tests.harness.image_sets import pixels_of
from tests.harness.toy import write_pipelines

ANNOTATIONS = "annotations/person_keypoints.json"


@pytest.fixture
def folder(figures, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(figures, tmp_path / "data")


def opened(folder, **source):
    return open_pipeline(write_pipelines(folder, pose=coco_entry(".", source)), "pose")


def index_file(pipeline):
    return os.fstat(pipeline.source.index.file.fileno()).st_ino


def test_the_index_is_built_once_even_by_many_at_once(folder):
    file = folder / "pipelines.yaml"
    with ThreadPoolExecutor(4) as threads:
        pipelines = list(threads.map(lambda _: open_pipeline(file, "pose"), range(4)))
    assert len({index_file(pipeline) for pipeline in pipelines}) == 1


def test_changed_photos_and_annotations_are_scanned_again(folder):
    seen = [opened(folder)]
    with (folder / "images/000000000002.jpg").open("ab") as photo:
        photo.write(b"\0")
    seen.append(opened(folder))
    content = json.loads((folder / ANNOTATIONS).read_text())
    content["annotations"][0]["keypoints"][0] += 1
    (folder / ANNOTATIONS).write_text(json.dumps(content))
    seen.append(opened(folder))
    assert len({pipeline.default.plan_fingerprint for pipeline in seen}) == 3
    assert pixels_of(seen[0].source, 0).shape[2] == 3  # an open index outlives its replacement


@pytest.mark.parametrize("kept_bytes", [0, 10, 200, 5000])
def test_a_damaged_index_is_rebuilt(folder, kept_bytes):
    expected = opened(folder).queue
    (path,) = (folder.parent / "cache").rglob("*.index")
    path.with_suffix(".cut").write_bytes(path.read_bytes()[:kept_bytes])
    path.with_suffix(".cut").replace(path)
    assert opened(folder).queue == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_reads_the_same(folder, encoding):
    expected = opened(folder).queue
    text = json.dumps(json.loads((folder / ANNOTATIONS).read_text()), indent="\t")
    (folder / ANNOTATIONS).write_text(text, encoding, newline="\r\n")
    assert opened(folder).queue == expected


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
def test_regions_are_pycocotools_own(folder):
    source, coco = opened(folder).source, COCO(folder / ANNOTATIONS)
    for number, annotation_id in enumerate(source.poses.people.ids):
        expected = coco.annToMask(coco.anns[annotation_id])
        assert np.array_equal(source.poses.region([number], expected.shape), expected)


def test_a_masks_folder_replaces_the_masks_of_the_photos_that_it_has(folder):
    (folder / "masks").mkdir()
    shape = cv2.imread(str(folder / "images/000000000001.jpg")).shape[:2]
    cv2.imwrite(str(folder / "masks/000000000001.png"), np.full(shape, 255, np.uint8))
    file = write_pipelines(folder, pose=coco_entry(".", {"masks": "masks"}, augment=False))
    (batch,) = undisturbed(file, "pose", 24, shuffle=False)
    assert batch["ignore_mask"][0, 23, 23] == 0
    file = write_pipelines(folder, pose=coco_entry(".", augment=False))
    (derived,) = undisturbed(file, "pose", 24, shuffle=False)
    assert not derived["ignore_mask"][1:].all()
    assert np.array_equal(batch["ignore_mask"][1:], derived["ignore_mask"][1:])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"masks": "nowhere"}, "nowhere does not exist.*'masks'"),
        ({"masks": "annotations"}, "holds no mask.*'masks'"),
        ({"images": "imgs"}, "imgs does not exist.*'images'"),
        ({"images": "annotations"}, "holds none of the 24 photos.*'images'"),
        ({"annotations": "a.json"}, "a.json is not a file.*'annotations'"),
        ({"annotations": "pipelines.yaml"}, "line 1.*not valid JSON"),
    ],
)
def test_a_wrong_path_names_its_option(folder, source, message):
    with pytest.raises(batchwell.Error, match=message):
        opened(folder, **source)


def test_missing_photos_are_reported_and_can_be_left_out(folder):
    (folder / "images/000000000005.jpg").unlink()
    kept, skipped = opened(folder), opened(folder, skip_missing=True)
    assert (len(kept.default), len(skipped.default)) == (24, 23)
    assert all("000000000005.jpg" in " ".join(each.notices()) for each in (kept, skipped))


def test_the_bytes_do_not_depend_on_the_cache(folder):
    before = digests(undisturbed(folder / "pipelines.yaml", "pose", 4), 2)
    shutil.rmtree(folder.parent / "cache")
    assert digests(undisturbed(folder / "pipelines.yaml", "pose", 4), 2) == before


def test_the_fingerprint_in_checkpoints_is_pinned(tmp_path):
    """Stored checkpoints hold this value. It must never be edited."""
    for name in ("images", "annotations"):
        (tmp_path / name).mkdir()
    (tmp_path / "images/a.jpg").write_bytes(bytes(10))
    person = {"id": 1, "image_id": 9, "category_id": 1, "area": 2e3, "keypoints": [1.5, 2, 2] * 17}
    content = {
        "images": [{"id": 9, "file_name": "a.jpg"}],
        "annotations": [person],
        "categories": [{"id": 1, "name": "person", "keypoints": COCO_JOINTS}],
    }
    (tmp_path / ANNOTATIONS).write_text(json.dumps(content))
    with batchwell.Loader(write_pipelines(tmp_path, pose=coco_entry(".")), "pose", 1) as loader:
        stored = "301ccfe34281db25ee07d13b184b57b8 bytes=ece7c74c893529c7"
        state = loader.state_dict()
        assert state["fingerprint"].partition(" version=")[0] == stored
        loader.load_state_dict(state | {"fingerprint": stored})
