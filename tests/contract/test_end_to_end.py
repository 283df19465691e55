"""The same pose batches, byte for byte, by every route."""

import pytest

from batchwell import Loader
from tests.harness.batches import coco_entry, digests, undisturbed
from tests.harness.toy import write_pipelines


@pytest.mark.parametrize(
    "fixture", [pytest.param("figures", marks=pytest.mark.fresh_interpreters), "data"]
)
def test_every_route_gives_the_same_bytes(fixture, request, fleet, tmp_path):
    folder = request.getfixturevalue(fixture)
    file = write_pipelines(
        tmp_path, pose=coco_entry(folder / "coco" if fixture == "data" else folder)
    )
    redis = fleet.redis()
    worker = fleet.worker(file, redis.url, 2, wait=False)
    remote, embedded = fleet.gateway(file, redis.url, wait=False), fleet.gateway(file, wait=False)
    expected = digests(undisturbed(file, "pose", 32))
    for process in (worker, remote, embedded):
        process.ready()
    for target in (remote.grpc, remote.http, embedded.grpc, embedded.http, file):
        with Loader(target, "pose", batch_size=32) as loader:
            assert digests(loader) == expected, target
    assert remote.metric("sent_bytes_total") / remote.metric("samples_total") <= 450_000


def test_a_pose_batch_is_as_documented(figures):
    with Loader(figures / "pipelines.yaml", "pose", 5, workers=1) as loader:
        batch, meta = loader.peek(), loader.meta
    assert {key: (value.dtype.name, value.shape) for key, value in batch.items()} == {
        "image": ("float32", (5, 3, 368, 368)),
        "pafs": ("float32", (5, 38, 46, 46)),
        "heatmaps": ("float32", (5, 19, 46, 46)),
        "ignore_mask": ("float32", (5, 46, 46)),
        "keypoints": ("float32", (5, 3, 18, 3)),
        "transform": ("float32", (5, 2, 3)),
        "image_id": ("int64", (5,)),
        "index": ("int64", (5,)),
        "valid": ("bool", (5,)),
    }
    assert all(list(batch[key].shape[1:]) == shape for key, shape in meta["shapes"].items())
    assert meta["skeleton"]["joints"][1] == "neck" and meta["options"]["stride"] == 8
