import base64

import cv2
import numpy as np
import pytest

from batchwell import Loader
from tests.harness.batches import coco_entry
from tests.harness.pictures import folder_entry, write_photos
from tests.harness.processes import run_batchwell
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.watching import CODES, MARKUP, OWN_ENTRY, awkward_photos, series


@pytest.fixture(scope="module")
def file(tmp_path_factory, figures):
    folder = tmp_path_factory.mktemp("previewed")
    photos = awkward_photos(folder / "photos")
    write_photos(
        folder / "images", [(64, 64)] * 40 + [(48, 96)] * 2 + [(96, 48)], caption="x" * 600
    )
    return write_pipelines(
        folder,
        photos=photos,
        own=OWN_ENTRY,
        toy=toy_entry(5000, groups=3),
        buckets=folder_entry("buckets", resolution=64, factor=8, leftovers="drop"),
        pose=coco_entry(figures, size=96),
    )


def preview(gateway, pipeline, seed=0):
    return gateway.get("/v1/preview", params={"pipeline": pipeline, "seed": seed})


def test_a_preview_is_one_task_and_counts_in_nothing(gateway):
    first, again, other = (preview(gateway, "toy", seed).json() for seed in (1, 1, 2))
    assert first == again != other and first["samples"] == []
    assert {"name": "batch['image']", "value": "float32 (8, 3, 2, 2)"} in first["fields"]
    status = gateway.status()
    assert (status["verdict"]["bound"], status["backlog"], status["trainers"]) == ("idle", 0, [])
    for name in ("samples_total", "made_samples_total", "stage_seconds_total"):
        assert set(series(gateway, name).values()) == {0}


def test_names_and_captions_come_as_text(gateway):
    shown = preview(gateway, "photos").json()
    titles = "".join(panel["title"] for each in shown["samples"] for panel in each["panels"])
    assert MARKUP in titles and "<script>caption</script> 猫" in titles and "caf\udce9" in titles
    assert [bad["name"] for bad in shown["bad"]] == [f"{CODES}.png"]


def test_a_users_own_samples_are_drawn(gateway, file, tmp_path):
    (panel,) = preview(gateway, "own").json()["samples"][7]["panels"]
    jpeg = np.frombuffer(base64.b64decode(panel["image"].split(",")[1]), np.uint8)
    blue, green, red = cv2.imdecode(jpeg, cv2.IMREAD_COLOR).mean(axis=(0, 1))
    assert panel["title"] == "batch[0]" and red < green < blue
    result = run_batchwell("preview", file, "own", "-o", tmp_path / "own.png")
    assert (result.returncode, result.stderr) == (0, "")
    assert cv2.imread(str(tmp_path / "own.png")).shape[1] == 8 * 260


def test_a_bad_samples_name_is_spelt_out_in_the_terminal(gateway):
    result = run_batchwell("bench", gateway.grpc, "photos", "--seconds=3", "--step-seconds=0.05")
    assert "bad samples" in result.stdout and "\x1b" not in result.stdout + result.stderr


def test_the_fields_are_those_that_a_trainer_gets(gateway):
    with Loader(gateway.grpc, "pose", 8) as loader:
        batch = loader.peek()
    fields = {each["name"]: each["value"] for each in preview(gateway, "pose").json()["fields"]}
    arrays = {key: value for key, value in batch.items() if isinstance(value, np.ndarray)}
    assert arrays["image"].dtype == "float32"
    for key, array in arrays.items():
        assert fields[f"batch[{key!r}]"].startswith(f"{array.dtype} (8,")


def test_seeds_take_the_buckets_in_turn(gateway):
    shown = [preview(gateway, "buckets", seed).json() for seed in range(4)]
    assert [each["bucket"] for each in shown] == [{"number": n, "count": 3} for n in (1, 2, 3, 1)]
    assert sorted(len(each["samples"]) for each in shown[:3]) == [1, 2, 8]
    assert len({each["samples"][0]["panels"][0]["title"].split()[0] for each in shown}) == 3


def test_a_pose_is_named_and_a_cut_is_marked(gateway):
    assert all(each["name"].endswith(".jpg") for each in preview(gateway, "pose").json()["samples"])
    shown = preview(gateway, "buckets").json()
    (captions,) = (each["value"] for each in shown["fields"] if "'caption'" in each["name"])
    for text in (shown["samples"][0]["panels"][0]["title"], captions):
        assert "x… [" in text and text.endswith(" more characters]")


def test_a_preview_waits_for_the_roster(fleet, tmp_path):
    file, redis = write_pipelines(tmp_path, toy=toy_entry()), fleet.redis()
    gateway = fleet.gateway(file, redis.url)
    assert "no workers serve 'toy'" in preview(gateway, "toy").text
    fleet.worker(file, redis.url)
    assert preview(gateway, "toy").status_code == 200


def test_mistakes(gateway):
    missing, negative = preview(gateway, "phtos"), preview(gateway, "toy", -1)
    assert missing.status_code == 404 and "did you mean 'photos'" in missing.text
    assert negative.status_code == 400 and "seed" in negative.text
