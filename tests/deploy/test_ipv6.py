"""The image's own settings, reached over IPv6, and on a machine that has none."""

import socket
import subprocess
import sys

import httpx
import pytest

from batchwell import Loader
from batchwell_service.gateway.access import Access
from tests.deploy.containers import image_environment
from tests.harness.processes import ROOT, environment, free_port


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")


def is_healthy(variables):
    command = [sys.executable, "-I", ROOT / "docker/healthcheck.py"]
    return subprocess.run(command, env=environment(**variables)).returncode == 0


@pytest.mark.parametrize("only", [None, "::1"], ids=["the image's", "IPv6 alone"])
def test_probes_health_checks_and_streams_work_over_ipv6(ipv6, toys, fleet, only):
    hosts = dict.fromkeys(
        ("BATCHWELL_HOST", "BATCHWELL_PROBE_HOST"), only or image_environment()["BATCHWELL_HOST"]
    )
    url, port = fleet.redis().url, free_port()
    worker = fleet.worker(toys.file, url, wait=False, BATCHWELL_PROBE_PORT=str(port), **hosts)
    gateway = fleet.gateway(toys.file, url, BATCHWELL_TOKEN="sesame", **hosts)
    worker.ready()
    for host in ["[::1]"] if only else ["[::1]", "127.0.0.1"]:
        for probed in (gateway.http_port, port):
            assert httpx.get(f"http://{host}:{probed}/readyz", trust_env=False).is_success
        for address in (gateway.grpc, gateway.http):
            with Loader(address.replace("127.0.0.1", host), "toy", 4, token="sesame") as loader:
                assert len(loader.peek()["index"]) == 4
    assert is_healthy(worker.variables)
    assert is_healthy(hosts | {"BATCHWELL_HTTP_PORT": str(gateway.http_port)})
    assert not is_healthy(hosts | {"BATCHWELL_HTTP_PORT": str(free_port())})


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_without_ipv6_either_wildcard_is_all_of_ipv4(host, monkeypatch):
    monkeypatch.setattr(socket, "has_ipv6", False)
    with Access(host).bind(0, "--http-port") as listener:
        assert listener.getsockname()[0] == "0.0.0.0"
