"""The verdict and the preview tell the truth while something is wrong, and afterwards."""

import signal
import threading

import pytest

from batchwell import _feed
from tests.harness.image_sets import image_entry, png, write_files
from tests.harness.processes import wait_until
from tests.harness.proxy import Proxy
from tests.harness.storage import WebServer, s3_error, use_endpoint
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.watching import await_verdict, series, training, verdicts_until

PHOTOS = {f"photo-{number}.png": png(number) for number in range(8)}
TRAINER = """
import sys, time, batchwell
options = {"size": 500_000, "sleep": float(sys.argv[2])}
for batch in batchwell.Loader(sys.argv[1], "toy", 4, options=options).forever():
    time.sleep(float(sys.argv[3]))
"""


def assert_recovers(gateway, cause):
    """Nothing else is blamed while the wait is still in the figures."""
    seen = verdicts_until(gateway, lambda: gateway.status()["verdict"]["bound"] == "trainer")
    assert cause in seen["recovering"] and seen.keys() <= {"fault", "recovering", "trainer"}


def test_a_renamed_folder_is_named(fleet, tmp_path):
    folder = write_files(tmp_path / "photos", PHOTOS)
    gateway = fleet.gateway(write_pipelines(tmp_path, it=image_entry("folder", str(folder))))
    with training(gateway.grpc, "it", step=0.2):
        await_verdict(gateway, "trainer")
        moved = folder.rename(tmp_path / "moved")
        try:
            verdict = await_verdict(gateway, "fault")["verdict"]
            preview = gateway.get("/v1/preview?pipeline=it").json()["error"]["message"]
            assert series(gateway, "missing_workers")["it",] == 0
        finally:
            moved.rename(folder)
        for text in (verdict["text"], preview):
            assert "cannot read photo-" in text and str(folder) in text
        await_verdict(gateway, "recovering", "cannot read photo-")
    assert series(gateway, "trainer_wait_seconds_total")["fault", "it"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["refuses", "hangs"])
def test_an_object_store_that_fails(fleet, tmp_path, monkeypatch, trouble):
    with WebServer() as store:
        use_endpoint(monkeypatch, store.url)
        store.files = {f"bucket/set/{name}": data for name, data in PHOTOS.items()}
        gateway = fleet.gateway(
            write_pipelines(tmp_path, it=image_entry("folder", "s3://bucket/set"))
        )
        mended = threading.Event()

        def fail(_):
            if trouble == "hangs":
                mended.wait()
            return None if mended.is_set() else s3_error(500, "InternalError")

        with training(gateway.http, "it", step=0.2):
            await_verdict(gateway, "trainer")
            store.before = fail
            try:
                cause = "check the storage" if trouble == "hangs" else "500"
                assert "photo-" in await_verdict(gateway, "fault", cause)["verdict"]["text"]
                assert "photo-" in gateway.get("/v1/preview?pipeline=it").text
            finally:
                mended.set()
            await_verdict(gateway, "recovering")
            assert_recovers(gateway, "photo-")


@pytest.mark.slow
def test_a_restarted_gateway_blames_nothing_else(fleet, file):
    gateway = fleet.gateway(file)
    with training(gateway.grpc, step=0.2, options={"size": 500_000}) as loader:
        await_verdict(gateway, "trainer")
        gateway.kill()
        waited = loader.stats()["wait_seconds"]
        wait_until(lambda: loader.stats()["wait_seconds"] > waited + 2)
        gateway.restart()
        await_verdict(gateway, "recovering")
        assert_recovers(gateway, "the gateway was restarted")


@pytest.mark.slow
@pytest.mark.parametrize("part", ["redis", "worker"])
def test_another_restarted_part(fleet, file, part):
    redis = fleet.redis()
    worker, gateway = fleet.worker(file, redis.url), fleet.gateway(file, redis.url)
    with training(gateway.http, step=0.2, options={"size": 500_000}) as loader:
        await_verdict(gateway, "trainer")
        (killed := redis if part == "redis" else worker).kill()
        waited = loader.stats()["wait_seconds"]
        wait_until(lambda: loader.stats()["wait_seconds"] > waited + 5)
        killed.restart()
        await_verdict(gateway, "recovering")
        assert_recovers(gateway, "")


@pytest.mark.parametrize("transport", ["grpc", pytest.param("http", marks=pytest.mark.slow)])
def test_a_trainer_that_closes_its_stream_in_each_step(gateway, monkeypatch, transport):
    monkeypatch.setattr(_feed, "PARK_SECONDS", 0.2)
    with training(getattr(gateway, transport), step=600) as loader:
        await_verdict(gateway, "trainer")
        seen = verdicts_until(gateway, lambda: loader.stats()["seconds"] > 5)
        assert seen.keys() == {"trainer"} and not gateway.status()["streams"]
        (trainer,) = gateway.status()["trainers"]
        minutes = {"trainer": trainer["id"], "pipeline": "toy", "seconds": 120}
        gateway.client.post("/v1/report", json=minutes)
        await_verdict(gateway, "paused", "has taken no batch for 12")


@pytest.mark.slow
def test_steps_of_10_and_20_seconds(gateway):
    """They outlast the gateway's patience with a stream, and the loader's."""
    with (
        training(gateway.grpc, step=10) as loader,
        training(gateway.http, step=10),
        training(gateway.grpc, step=20),
    ):

        def bounds():
            return [each["verdict"]["bound"] for each in gateway.status()["trainers"]]

        wait_until(lambda: bounds() == ["trainer"] * 3)
        wait_until(
            lambda: bounds() != ["trainer"] * 3 or loader.stats()["batches"] > 9, seconds=150
        )
        assert bounds() == ["trainer"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("sleep", "step", "bound"), [(0, 0.2, "trainer"), (0.1, 0, "workers")])
def test_a_suspended_trainer(fleet, gateway, sleep, step, bound):
    """In its step, or while it waits for a batch; and for longer than its stream is kept."""
    trainer = fleet.script(TRAINER, gateway.grpc, sleep, step)
    await_verdict(gateway, bound, "the trainer waits")
    trainer.signal_group(signal.SIGSTOP)
    seen = verdicts_until(gateway, lambda: "reported for 4" in str(gateway.status()))
    status = await_verdict(gateway, "paused", "suspended")
    assert seen.keys() == {bound, "paused"} and not status["streams"]
    assert status["trainers"][0]["samples_per_second"] == 0
    trainer.signal_group(signal.SIGCONT)
    seen = verdicts_until(gateway, lambda: gateway.status()["verdict"]["bound"] == bound)
    assert "delivery" not in seen and "would not help" not in str(seen)


def test_one_slow_worker_is_named(fleet, file):
    redis = fleet.redis()
    fleet.worker(file, redis.url, 2, wait=False)
    slow = fleet.worker(file, redis.url, TOY_SLOWNESS="100")
    gateway = fleet.gateway(file, redis.url)
    pids = {child.pid for child in slow.children()}
    (name,) = wait_until(
        lambda: [w["id"] for w in gateway.status()["workers"] if pids & {*w["pids"]}]
    )
    with training(gateway.grpc, step=0.05, options={"sleep": 0.004}):
        await_verdict(gateway, "trainer", f"The worker {name} takes")
    with training(gateway.grpc, options={"sleep": 0.004}):
        status = await_verdict(gateway, "workers", f"The worker {name} takes")
        assert [w["id"] for w in status["workers"] if w["slowness"].get("toy", 1) > 3] == [name]


def test_slow_samples_are_not_put_down_to_the_network(fleet, tmp_path):
    faults = {str(row): "slow" for row in range(0, 200, 40)}
    gateway = fleet.gateway(write_pipelines(tmp_path, toy=toy_entry(200, faults=faults)), None, 3)
    with training(gateway.grpc, step=0.05, shuffle=False):
        await_verdict(gateway, "workers", "look for slow samples")


def test_a_neighbours_slow_pipeline_is_named(fleet, tmp_path):
    file = write_pipelines(tmp_path, light=toy_entry(999), heavy=toy_entry(999, sleep=0.2))
    gateway = fleet.gateway(file)

    def texts():
        return [each["verdict"]["text"] for each in gateway.status()["pipelines"]]

    with training(gateway.grpc, "light", step=0.01), training(gateway.grpc, "heavy"):
        wait_until(lambda: "The pipeline 'heavy' takes" in texts()[0])
        assert "'light'" not in texts()[1]


@pytest.mark.parametrize("room", ["none", "less than a batch"])
def test_a_full_redis_is_named_and_not_ready(fleet, file, room):
    redis = fleet.redis()
    fleet.worker(file, redis.url, wait=False)
    gateway = fleet.gateway(file, redis.url)
    if room == "none":
        redis.client.config_set("maxmemory", 1)
        wait_until(lambda: "out of memory" in gateway.get("/readyz").text)  # with no trainer
    else:
        redis.client.config_set("maxmemory", redis.client.info()["used_memory"] + (3 << 20))
    with training(gateway.grpc, step=0.1, options={"size": 2_000_000}):
        try:
            await_verdict(gateway, "delivery", "raise its maxmemory")
            assert gateway.get("/readyz").status_code == 503
        finally:
            redis.client.config_set("maxmemory", 0)
        wait_until(lambda: gateway.get("/readyz").status_code == 200)


@pytest.fixture(scope="module")
def pair(module_fleet, file):
    redis = module_fleet.redis()
    gateways = [module_fleet.gateway(file, redis.url, wait=False) for _ in range(2)]
    module_fleet.worker(file, redis.url)
    return [gateway.ready() for gateway in gateways]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["grpc", "http"])
@pytest.mark.parametrize("bound", ["workers", "trainer", "delivery"])
def test_a_balancer_before_two_gateways(pair, transport, bound):
    """Each connection goes to the other gateway, so the trainer moves every few seconds."""
    ports = [getattr(gateway, f"{transport}_port") for gateway in pair]
    speed, step, options = {
        "workers": (None, 0.1, {"sleep": 0.1}),  # 4 processes' work
        "trainer": (None, 0.3, {}),
        "delivery": (400_000, 0.01, {"size": 50_000}),
    }[bound]

    def verdicts():
        trainer = loader._open_session().connection.trainer
        lists = (gateway.status()["trainers"] for gateway in pair)
        return [each["verdict"] for listed in lists for each in listed if each["id"] == trainer]

    def agree():
        print(now := verdicts())
        return [each["bound"] for each in now] == [bound] * 2

    with (
        Proxy(*ports, bytes_per_second=speed) as balancer,
        training(f"{transport}://127.0.0.1:{balancer.port}", step=step, options=options) as loader,
    ):
        wait_until(lambda: loader.stats()["seconds"] > 12 and agree())
        until = loader.stats()["seconds"] + 7
        wait_until(lambda: not agree() or loader.stats()["seconds"] > until)
        assert agree()
        if bound == "workers":
            assert all(3 <= each["more_workers"] <= 4 for each in verdicts())
