"""Without a token, the pages of other sites get nothing, and everybody else still does."""

import signal
import socket

import grpc
import httpx
import pytest

from batchwell import Loader
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.wire.errors import Forbidden, InvalidInput
from batchwell_service.gateway.access import Access
from tests.harness.processes import NO_TRUST, free_port
from tests.harness.proxy import Proxy

BODY = {"pipeline": "toy", "batch_size": 4, "trainer": "me"}
ROUTES = [("GET", f"/v1/{name}") for name in ("pipelines", "status", "preview?pipeline=toy")]
ROUTES += [("POST", f"/v1/{name}") for name in ("describe", "stream", "report")]
ROUTES += [("GET", route) for route in ("/metrics", "/", "/page.js")]

LOOPBACK = Access()
COMPOSE = Access("0.0.0.0", allow_anonymous=True)
OWN = ["127.0.0.1:8080", "127.1.2.3", "localhost", "LocalHost.:9000", "a.localhost:1", "[::1]:8080"]
OWN += ["[::ffff:127.0.0.1]", "0.0.0.0:8080", socket.gethostname()]
PRIVATE = ["gateway:8080", "batchwell_gateway_1", "172.18.0.3:8080", "[fd00::3]:8080"]
PRIVATE += ["host.docker.internal", "batchwell.team.svc", "batchwell.team.svc.cluster.local."]
FOREIGN = ["other.example", "other.example.:8080", "localhost.other.example", "", "[::1"]
FOREIGN += ["127.0.0.1.other.example", "localhost@other.example", "localhost:1.other.example"]
FOREIGN += ["other.example/localhost", "localhost, other.example", "other.notlocalhost"]


def admitted(access, hosts):
    return [host for host in hosts if access.sites.admits([("host", host)])]


def status_of(gateway, method, route, **headers):
    url = gateway.http + route
    with httpx.stream(
        method, url, json=BODY, headers=headers, trust_env=False, verify=NO_TRUST
    ) as response:
        return response.status_code


@pytest.mark.parametrize(("method", "route"), ROUTES)
def test_no_route_answers_a_foreign_host_or_origin(toys, method, route):
    assert status_of(toys, method, route, host="other.example") == 403
    assert status_of(toys, method, route, origin="http://other.example") == 403
    tunnel = {"host": "localhost:9000", "origin": "http://localhost:9000"}
    assert status_of(toys, method, route, **tunnel) == 200


def test_which_names_are_a_gateways_own():
    assert admitted(LOOPBACK, OWN + PRIVATE + FOREIGN) == OWN
    assert admitted(COMPOSE, OWN + PRIVATE + FOREIGN) == OWN + PRIVATE
    named = Access(allow_hosts="Other.example:80, fd00::3")
    assert admitted(named, PRIVATE + FOREIGN) == ["[fd00::3]:8080", *FOREIGN[:2]]
    assert not LOOPBACK.sites.admits([("host", "localhost"), ("host", "other.example")])


@pytest.mark.parametrize("access", [LOOPBACK, COMPOSE], ids=["loopback", "compose"])
def test_only_the_gateways_own_page_is_an_origin_that_it_answers(access):
    for origin in ("http://127.0.0.1:8080", "https://localhost:8080"):
        access.authorize([("host", "127.0.0.1:8080"), ("origin", origin)])
    for origin in ("null", "", "http://localhost:3000", "http://192.0.2.1:8080", "http://a:8080"):
        with pytest.raises(Forbidden, match="set --token, or add"):
            access.authorize([("host", "127.0.0.1:8080"), ("origin", origin)])


@pytest.mark.parametrize("names", ["*", "*.example", "http://a.example"])
def test_a_pattern_is_no_host_name(names):
    with pytest.raises(InvalidInput, match="--allow-hosts has"):
        Access(allow_hosts=names).check()


def test_grpc_refuses_what_a_proxy_passes_on_for_a_page(toys):
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{toys.grpc_port}", options) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Batchwell"].methods_by_name:
            call = channel.unary_stream(f"/batchwell.v1.Batchwell/{method}")
            with pytest.raises(grpc.RpcError) as refusal:
                next(call(b"", metadata=[("origin", "http://other.example")]))
            assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_a_loader_may_use_any_name_and_a_tunnel(toys, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))
    with Proxy(toys.http_port) as tunnel:
        for host in ("data.example", "localhost"):
            with Loader(f"http://{host}:{tunnel.port}", "toy", 4) as loader:
                assert len(loader.peek()["index"]) == 4


def test_probes_answer_to_any_name_but_keep_their_reasons(toys, fleet):
    redis, port = fleet.redis(), free_port()
    redis.signal_group(signal.SIGSTOP)  # which holds both in their start
    gateway = fleet.gateway(toys.file, redis.url, 0, "--allow-hosts=mine.example", wait=False)
    worker = fleet.worker(toys.file, redis.url, 1, "--probe-port", port, wait=False)
    worker.await_log("answering probes")
    for address, own in ((gateway.http, "mine.example"), (f"http://127.0.0.1:{port}", "10.0.0.7")):
        transport = httpx.HTTPTransport(verify=NO_TRUST, retries=6)
        with httpx.Client(base_url=address, transport=transport, timeout=30) as client:
            foreign = {"host": "other.example"}
            assert client.get("/healthz", headers=foreign).status_code == 200
            refusal = client.get("/readyz", headers=foreign)
            assert refusal.status_code == 503 and refusal.text.count("is not ready") == 1
            assert "is starting" in client.get("/readyz", headers={"host": own}).text
