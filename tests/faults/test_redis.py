"""Redis is flushed, killed, frozen or full. The trainer sees the undisturbed bytes."""

import signal

import pytest

import batchwell
from batchwell_service.broker.redis.keys import PREFIX
from tests.harness.batches import digest, digests
from tests.harness.processes import run_batchwell, wait_until
from tests.harness.tls_redis import redis_with_tls


@pytest.fixture(scope="module")
def service(module_fleet, file):
    redis = module_fleet.redis(password="s3cret")
    worker = module_fleet.worker(file, redis.url, 2, wait=False)
    gateway = module_fleet.gateway(file, redis.url)
    return redis, gateway, worker.ready()


_DAMAGE_ALL_FRAMES = f"""
local keys = redis.call('KEYS', '{PREFIX}:{{*}}:*:[0-9]')
for _, key in ipairs(keys) do redis.call('SETRANGE', key, 100, 'damage') end
return #keys
"""


def test_flushes_and_damaged_frames(service, connect, expected):
    redis, gateway, _ = service
    received, damaged = [], 0
    for step, batch in zip(range(90), connect(gateway.grpc).forever(), strict=False):
        received.append(digest(batch))
        if step % 20 == 4:
            redis.client.flushall()
        elif step % 10 == 0:
            damaged += redis.client.eval(_DAMAGE_ALL_FRAMES, 0)
    assert damaged and received == expected[:90]


def test_killed_and_back_empty(service, connect, expected, in_background):
    redis, gateway, worker = service
    batches = iter(connect(gateway.http))
    received = digests(batches, 3)
    redis.kill()
    trainer = in_background(digests, batches)
    wait_until(lambda: gateway.get("/readyz").status_code == 503)
    assert gateway.get("/healthz").status_code == 200
    with pytest.raises(batchwell.Error, match=r"Redis at redis://127.0.0.1:\d+ is down") as caught:
        digests(connect(gateway.grpc, seed=1, timeout=6))
    redis.restart()
    assert received + trainer.result() == expected[:30]
    wait_until(lambda: gateway.get("/readyz").status_code == 200)
    assert "s3cret" not in str(caught.value) + gateway.log + worker.log


def test_frozen(service, connect, expected, in_background):
    redis, gateway, _ = service
    batches = iter(connect(gateway.grpc))
    received = digests(batches, 3)
    redis.signal_group(signal.SIGSTOP)
    try:
        trainer = in_background(digests, batches)
        wait_until(lambda: gateway.get("/readyz").status_code == 503)
    finally:
        redis.signal_group(signal.SIGCONT)
    assert received + trainer.result() == expected[:30]


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
def test_maxmemory_is_back_pressure(service, connect, expected, policy, request):
    redis, gateway, _ = service
    request.addfinalizer(lambda: (redis.client.config_set("maxmemory", 0), redis.client.flushall()))
    batches = iter(connect(gateway.grpc, options={"gate": policy}))  # shares no earlier batch
    received = digests(batches, 2)
    # Half of it is somebody else's, so the gateway's own limit does not save it.
    redis.client.set("ballast", bytes(14 << 20))
    redis.client.config_set("maxmemory-policy", policy)
    redis.client.config_set("maxmemory", 24 << 20)
    assert received + digests(batches) == expected[:30]


def test_a_redis_with_no_room_at_all_is_named_and_then_waited_out(
    service, connect, expected, in_background
):
    redis, gateway, _ = service
    redis.client.config_set("maxmemory-policy", "noeviction")
    redis.client.config_set("maxmemory", 1)
    try:
        trainer = in_background(digests, connect(gateway.grpc, options={"gate": "full"}))
        with pytest.raises(batchwell.Error, match="out of memory; raise its maxmemory"):
            digests(connect(gateway.grpc, seed=2, timeout=9))
    finally:
        redis.client.config_set("maxmemory", 0)
    assert trainer.result() == expected[:30]


def test_every_key_expires(service, connect, gate, in_background):
    redis, gateway, _ = service
    trainer = in_background(digests, connect(gateway.grpc, seed=3, options=gate.at(9)), 3)
    wait_until(lambda: gate.entered)
    # The batch behind the one that waits stays in Redis, with keys of every kind.
    wait_until(lambda: redis.client.keys(f"{PREFIX}:*:result"))
    lives = {key: redis.client.pttl(key) for key in redis.client.keys(f"{PREFIX}:*")}
    gate.open()
    trainer.result()
    assert len(lives) > 5 and [key for key, life in lives.items() if life == -1] == []


def test_a_wrong_password_is_refused_at_once(service, file):
    result = run_batchwell("worker", file, "--redis", service[0].url.replace("s3cret", "guess"))
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "refuses the password" in result.stderr and "guess" not in result.stderr


def test_tls(fleet, file, connect, expected):
    _, url = redis_with_tls(fleet)
    assert digests(connect(fleet.gateway(file, url, workers=1).grpc), 5) == expected[:5]
