"""A machine that comes back helps the running jobs with its first worker processes."""

import signal

import pytest

from batchwell import Loader
from batchwell_service.broker.redis.keys import roster_keys
from tests.harness.albums import Album
from tests.harness.processes import wait_until


@pytest.mark.parametrize("role", ["worker", "gateway"])
def test_old_versions_in_use_are_opened_before_the_processes_start(fleet, tmp_path, role):
    album, redis = Album(tmp_path / "album"), fleet.redis()
    gateway = fleet.gateway(album.file, redis.url, 1)
    with Loader(gateway.grpc, "album", 2) as loader:
        next(batches := loader.forever())
        album.add()
        gateway.popen.send_signal(signal.SIGHUP)
        gateway.await_log("album changed")
        wait_until(lambda: next(batches) and redis.client.hlen(roster_keys("notices")[0]))
        log = getattr(fleet, role)(album.file, redis.url, 1).log
        assert f"version {loader.version} is opened again" in log.partition("INFO ready")[0]
