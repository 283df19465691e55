"""Each cause of an idle GPU is forced, with margins that a loaded machine cannot close."""

import threading

import httpx
import pytest

from tests.harness.processes import run_batchwell, wait_until
from tests.harness.proxy import Proxy
from tests.harness.watching import await_verdict, series, training


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_a_slow_trainer(gateway, transport):
    with training(getattr(gateway, transport), step=0.1, rank=1, world_size=2):
        (trainer,) = await_verdict(gateway, "trainer")["trainers"]
        assert trainer["wait_share"] < 0.05 and 0 < trainer["samples_per_second"] <= 50
        assert series(gateway, "trainer_rank") == {("toy", "0"): 1}
        assert series(gateway, "trainer_wait_ratio").keys() == {("toy", "0")}
        # It opens a stream for every few batches, and stays one trainer.
        wait_until(lambda: gateway.status()["trainers"][0]["position"] > 8 * 50)
        assert [each["id"] for each in gateway.status()["trainers"]] == [trainer["id"]]
    await_verdict(gateway, "idle")
    assert series(gateway, "trainer_wait_ratio") == {}


def test_slow_workers_and_the_advice_ends_the_waiting(fleet, file):
    redis = fleet.redis()
    gateway = fleet.gateway(file, redis.url)
    # A batch takes 0.7 s, of which 0.5 s are reading, and a step 0.2 s: 3.5 processes' work.
    with training(gateway.grpc, batch_size=1, step=0.2, options={"read_sleep": 0.5, "sleep": 0.2}):
        await_verdict(gateway, "workers", "no workers serve 'toy'")
        fleet.worker(file, redis.url)
        wait_until(lambda: series(gateway, "batches_total")["toy",] >= 10)
        status = await_verdict(gateway, "workers", "Add about")
        more, stages = (
            status["verdict"]["more_workers"],
            status["pipelines"][0]["seconds_per_sample"],
        )
        assert 2 <= more <= 4 and stages["read"] >= 0.5 and stages["transform"] >= 0.2
        reading = stages["read"] / sum(stages.values())
        assert f"Reading takes {reading:.0%} of their time" in status["verdict"]["text"]
        assert series(gateway, "bound")["workers", "toy"] == 1
        assert series(gateway, "trainer_wait_seconds_total")["workers", "toy"] > 1
        shown = run_batchwell("status", gateway.grpc).stdout
        assert "toy: Bound by the workers" in shown and "ms a sample: read" in shown

        fleet.worker(file, redis.url, more + 1)
        await_verdict(gateway, "trainer")


@pytest.mark.parametrize(("transport", "size"), [("grpc", 50_000), ("http", 1_000_000)])
def test_a_slow_network(gateway, transport, size):
    """Small batches come a few to a stream, large ones in one stream."""
    with (
        Proxy(getattr(gateway, f"{transport}_port"), bytes_per_second=size * 8) as proxy,
        training(f"{transport}://127.0.0.1:{proxy.port}", step=0.01, options={"size": size}),
    ):
        status = await_verdict(gateway, "delivery", "check the network")
        assert status["trainers"][0]["wait_share"] > 0.5
        assert status["verdict"]["more_workers"] is None


def test_a_slow_or_absent_redis(fleet, file):
    redis = fleet.redis()
    fleet.worker(file, redis.url, wait=False)
    with Proxy(redis.port, bytes_per_second=4_000_000) as proxy:
        gateway = fleet.gateway(file, f"redis://127.0.0.1:{proxy.port}")
        with training(gateway.grpc, step=0.01, options={"size": 500_000}):
            await_verdict(gateway, "delivery", "check Redis")
            redis.kill()
            await_verdict(gateway, "delivery", "down or unreachable")
            redis.restart()


def test_a_budget_that_keeps_workers_idle(fleet, file):
    gateway = fleet.gateway(file, None, 3, "--budget", "1MiB")
    with training(gateway.grpc, step=0.01, options={"size": 200_000, "sleep": 0.05}):
        await_verdict(gateway, "delivery", "raise --budget")


@pytest.mark.parametrize(("sleep", "bound"), [(0.05, "workers"), (0, "trainer_or_delivery")])
def test_a_client_that_does_not_report(gateway, sleep, bound):
    body = {"pipeline": "toy", "batch_size": 4, "options": {"sleep": sleep, "size": 10_000}}
    stop = threading.Event()

    def read():
        with httpx.stream("POST", f"{gateway.http}/v1/stream", json=body, trust_env=False) as reply:
            for _ in reply.iter_raw():
                if stop.wait(0 if sleep else 0.2):
                    break

    reader = threading.Thread(target=read)
    reader.start()
    try:
        (trainer,) = await_verdict(gateway, bound)["trainers"]
    finally:
        stop.set()
        reader.join()
    assert trainer["wait_share"] is None
