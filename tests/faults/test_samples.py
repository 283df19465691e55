"""Samples that are bad, fatal or unreadable, and data that change."""

import os
import shutil

import numpy as np
import pytest

import batchwell
from batchwell import BadSampleWarning, Loader
from tests.harness.batches import digests, undisturbed
from tests.harness.processes import wait_until
from tests.harness.toy import toy_entry, write_pipelines


def faults(fault, *rows):
    return {"faults": dict.fromkeys(map(str, rows), fault)}


@pytest.fixture(scope="module")
def service(module_fleet):
    entries = {"toy": toy_entry(12), "impatient": toy_entry(12, sample_timeout=1)}
    file = write_pipelines(module_fleet.folder, **entries)
    return file, module_fleet.gateway(file, module_fleet.redis().url, workers=2)


def test_the_next_readable_row_stands_in(toys, connect):
    loader = connect(toys.grpc, options=faults("bad", 5, 6, 21), max_bad=0.2, with_info=True)
    with pytest.warns(BadSampleWarning, match="toy-(5|6|21) .*broken on purpose") as caught:
        passed = list(loader)
    assert [each.category for each in caught].count(BadSampleWarning) == 3
    (batch, info), (last, _) = passed[1], passed[-1]
    assert batch["index"].tolist() == info.index.tolist() == [4, 7, 7, 7]
    assert batch["valid"].tolist() == info.valid.tolist() == [True, False, False, True]
    assert [(bad.row, bad.name) for bad in info.bad] == [(5, "toy-5"), (6, "toy-6")]
    assert last["index"].tolist() == [20, 0]


@pytest.mark.filterwarnings("ignore::batchwell.BadSampleWarning")
def test_the_stand_in_is_of_the_same_group(toys, connect):
    for batch in connect(toys.grpc, "grouped", options=faults("bad", 3)):
        assert len(set(batch["index"] ** 2 % 7 % 3)) == 1 and 3 not in batch["index"]


@pytest.mark.filterwarnings("ignore::batchwell.BadSampleWarning")
def test_max_bad_counts_for_each_epoch(toys, connect):
    tolerant = connect(toys.grpc, options=faults("bad", 9))
    assert [len(digests(tolerant)) for _ in range(3)] == [6, 6, 6]
    with pytest.raises(batchwell.Error, match=r"toy-2 .*toy-9 .*raise max_bad"):
        digests(connect(toys.grpc, options=faults("bad", 2, 9)))
    with pytest.raises(batchwell.Error, match="toy-9"):
        digests(connect(toys.grpc, options=faults("bad", 9), max_bad=0))
    with pytest.raises(batchwell.Error, match="so are the 21 rows"):
        digests(connect(toys.grpc, options=faults("bad", *range(22)), max_bad=1))


def test_a_bug_in_a_recipe_ends_the_stream_at_its_batch(toys, connect):
    batches = iter(connect(toys.grpc, options=faults("raise", 9)))
    assert len(digests(batches, 2)) == 2
    with pytest.raises(
        batchwell.Error, match=r"(?s)row 9 \(toy-9\).*Traceback.*a bug in the recipe"
    ):
        next(batches)


@pytest.mark.parametrize(
    ("pipeline", "fault", "reason"),
    [("toy", "crash", "crashed .Segmentation fault"), ("impatient", "hang", "hung for 1 s")],
)
def test_a_fatal_sample_is_isolated(service, connect, pipeline, fault, reason):
    file, gateway = service
    # In the middle of a long epoch, so that the look-ahead meets it only once.
    subset = [0, 1, 5, 3, *[2] * 60]
    loader = connect(gateway.grpc, pipeline, options=faults(fault, 5), subset=subset)
    restarts = gateway.status()["workers"][0]["restarts"]
    with pytest.warns(BadSampleWarning, match=f"toy-5 .*{reason}"):
        received = digests(loader, 3)
    arguments = {"shuffle": False, "subset_rows": subset, "options": faults("bad", 5)}
    assert received == digests(undisturbed(file, "toy", 4, **arguments), 3)
    wait_until(lambda: len(gateway.status()["workers"][0]["pids"]) == 2)
    wait_until(lambda: gateway.status()["workers"][0]["restarts"] == restarts + 3)


def test_a_sample_that_kills_whole_workers_ends_the_stream(fleet, file, connect, in_background):
    redis = fleet.redis()
    worker = fleet.worker(file, redis.url, wait=False)
    gateway = fleet.gateway(file, redis.url, 0, "--lease", 1)
    trainer = in_background(digests, connect(gateway.grpc, options=faults("kill_supervisor", 0)))
    while wait_until(lambda: trainer.done() or worker.popen.poll()) and not trainer.done():
        worker.start()
    with pytest.raises(batchwell.Error, match=r"5 workers in turn vanished.*\[0, 1, 2, 3\]"):
        trainer.result()


def test_an_outage_is_waited_out_and_never_changes_the_data(service, connect, gate, in_background):
    file, gateway = service
    with pytest.raises(batchwell.Error, match=r"in 6 s.*cannot read toy-1: the disk is away"):
        digests(connect(gateway.grpc, options=gate.at(1, "io"), timeout=6))
    retries = gateway.metric("retries_total")
    trainer = in_background(digests, connect(gateway.grpc, options=gate.at(1, "io")))
    wait_until(lambda: gateway.metric("retries_total") > retries + 1)
    gate.open()
    assert trainer.result() == digests(undisturbed(file, "toy", 4, shuffle=False))


@pytest.fixture
def photos(figures, tmp_path):
    return shutil.copytree(figures, tmp_path / "data") / "images"


def test_missing_and_cut_photos_are_bad_samples(photos):
    (photos / "000000000002.jpg").unlink()
    cut = photos / "000000000004.jpg"
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 6 // 10])
    with Loader(photos.parent / "pipelines.yaml", "pose", 8, shuffle=False, max_bad=0.2) as loader:
        len(loader)
        (photos / "000000000006.jpg").unlink()  # after the scan
        with pytest.warns(BadSampleWarning, match=r"00000000000[246]\.jpg") as caught:
            batch = next(iter(loader))
    assert [each.category for each in caught].count(BadSampleWarning) == 3
    assert np.flatnonzero(~batch["valid"]).tolist() == [1, 3, 5]
    assert not batch["ignore_mask"][~batch["valid"]].any()


def overwrite_a_pixel(path):
    content = bytearray(path.read_bytes())
    content[30] ^= 1  # in a quantisation table, so the size stays and the photo still decodes
    path.write_bytes(content)


def test_changed_data_end_the_stream_and_an_unmounted_folder_is_an_outage(photos, fleet, connect):
    file, redis, small = photos.parent / "pipelines.yaml", fleet.redis(), {"size": 64}
    worker = fleet.worker(file, redis.url, wait=False)
    gateway = fleet.gateway(file, redis.url)
    assert len(digests(connect(gateway.grpc, "pose", options=small))) == 6

    os.rename(photos, photos.with_name("away"))
    with pytest.raises(batchwell.Error, match="is its disk mounted"):
        digests(connect(gateway.grpc, "pose", options=small, seed=1, timeout=8))
    os.rename(photos.with_name("away"), photos)

    overwrite_a_pixel(photos / "000000000009.jpg")
    with pytest.raises(batchwell.Error, match=r"000000000009\.jpg has changed since"):
        digests(connect(gateway.grpc, "pose", options=small, seed=2))
    worker.restart()  # it scans again, and finds the same names and sizes, but other bytes
    with pytest.raises(batchwell.Error, match="turned away because its data differ"):
        digests(connect(gateway.grpc, "pose", options=small, seed=3, timeout=4))


@pytest.mark.filterwarnings("ignore::batchwell.BadSampleWarning")
def test_an_unlucky_rank_does_not_end_a_run_that_is_within_max_bad(toys, connect):
    loader = connect(toys.grpc, options=faults("bad", 0, 4, 8), max_bad=0.14, rank=0, world_size=4)
    assert sum((~batch["valid"][:3]).sum() for batch in loader) == 4  # and one filler


def test_a_failed_batch_is_in_the_log_of_a_service_without_redis(toys, connect):
    with pytest.raises(batchwell.Error):
        list(connect(toys.grpc, options=faults("raise", 2)))
    assert "a batch failed: " in toys.log
