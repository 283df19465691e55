"""Three shards with replicas, shared by two gateways and two workers."""

import pytest

from batchwell.wire.errors import Unavailable
from batchwell_service.app.lifecycle import await_redis
from batchwell_service.broker.redis.keys import PREFIX
from tests.harness.batches import digests
from tests.harness.processes import run_batchwell
from tests.harness.redis_users import rules_in_the_manual, set_user


def test_frames_spread_over_shards_and_losing_masters_changes_nothing(
    fleet, file, connect, expected
):
    cluster = fleet.cluster()
    url = set_user(cluster, *rules_in_the_manual(), "-asking")
    with pytest.raises(Unavailable, match=r"\(node 127.0.0.1:\d+\) denies this user \+asking,"):
        await_redis(url)
    set_user(cluster, *rules_in_the_manual(), "-cluster|slots")
    with pytest.raises(Unavailable, match=r"denies this user \+cluster\|slots,"):
        await_redis(url)

    set_user(cluster, *rules_in_the_manual())
    workers = [fleet.worker(file, url, wait=False) for _ in range(2)]
    gateways = [fleet.gateway(file, url, wait=False) for _ in range(2)]
    for process in (*workers, *gateways):
        process.ready()
    first, second = (connect(gateway.grpc) for gateway in gateways)
    assert digests(first) == digests(second) == expected[:30]
    assert all(node.client.info("commandstats")["cmdstat_set"]["calls"] for node in cluster.masters)

    # The master of the task queues, then the one that the URL names, or else a third.
    queues = cluster.master_of(f"{PREFIX}:{{tasks}}")
    victims = [queues, next(master for master in cluster.masters if master is not queues)]
    assert cluster.masters[0] in victims
    for epoch, victim in enumerate(victims, 1):
        batches = iter(first)
        received = digests(batches, 3)
        victim.kill()
        assert received + digests(batches) == expected[30 * epoch :][:30]

    # New worker processes must find the cluster without that node.
    for worker in workers:
        worker.children()[0].kill()
    second.set_epoch(3)
    assert digests(second) == expected[90:]
    refused = run_batchwell("worker", file, "--redis", cluster.nodes[-1].url)
    assert "write redis+cluster://" in refused.stderr
