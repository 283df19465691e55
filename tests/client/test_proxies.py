"""A loader behind a proxy that loses its route, compresses, or has limits of its own."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchwell import Loader, _connection
from batchwell.wire.errors import InvalidInput, Timeout
from tests.harness.batches import digests, undisturbed
from tests.harness.processes import wait_until
from tests.harness.reverse_proxies import GrpcProxy, HttpProxy

NO_ROUTE = [(HttpProxy, (404, b"<html>")), (GrpcProxy, ("UNIMPLEMENTED", ""))]
PASSING = [
    *NO_ROUTE,
    (HttpProxy, (404, b'{"error": {"code": 404, "message": "no route"}}')),
    (HttpProxy, (503, b'{"error": {"code": "ServiceUnavailable", "message": "busy"}}')),
    (HttpProxy, (403, b"")),
    (HttpProxy, (302, b"")),
    (HttpProxy, (522, b"")),
    (HttpProxy, (200, b"<html>back soon")),
    (HttpProxy, (200, b"{}")),
    (GrpcProxy, ("RESOURCE_EXHAUSTED", "rate limited")),
    (GrpcProxy, ("PERMISSION_DENIED", "")),
]


def after_an_outage(proxy, answer, work):
    proxy.answer, proxy.answered = answer, 0
    with ThreadPoolExecutor() as threads:
        working = threads.submit(work)
        wait_until(lambda: proxy.answered >= 2 or working.done())
        proxy.answer = None
        assert proxy.answered >= 2
        return working.result()


@pytest.mark.parametrize(("kind", "answer"), PASSING)
def test_a_proxys_own_answers_are_waited_out(toys, monkeypatch, kind, answer):
    with kind(toys) as proxy, Loader(proxy.address, "grouped", 4) as loader:
        assert after_an_outage(proxy, answer, lambda: len(loader))
        # From now on the address is known to be right, so only the timeout counts.
        monkeypatch.setattr(_connection, "STRANGER_SECONDS", 0)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        received = digests(batches, 2)
        received += after_an_outage(proxy, answer, lambda: digests(batches, 10))
        loader.close()
        loader.set_epoch(99)
        assert after_an_outage(proxy, answer, lambda: len(loader))
    assert received == digests(undisturbed(toys.file, "grouped", 4, epochs=2))


@pytest.mark.parametrize(("kind", "answer"), NO_ROUTE)
def test_a_route_that_stays_away_is_named(toys, monkeypatch, kind, answer):
    monkeypatch.setattr(_connection, "STRANGER_SECONDS", 0)
    with kind(toys) as proxy, Loader(proxy.address, "toy", 4, timeout=1) as loader:
        len(loader)
        proxy.answer = answer
        with pytest.raises(Timeout, match=r"HTTP 404|UNIMPLEMENTED"):
            loader.peek()
        with pytest.raises(InvalidInput, match="not a Batchwell gateway"):
            len(Loader(proxy.address, "toy", 4))
        assert len(Loader([proxy.address, toys.http], "toy", 4)) == 6


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_a_proxy_may_compress(toys, compression):
    with HttpProxy(toys) as proxy, Loader(proxy.address, "toy", 4, timeout=20) as loader:
        proxy.compression = compression
        assert digests(loader) == digests(undisturbed(toys.file, "toy", 4))


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        (HttpProxy, (413, b"<html>")),
        (GrpcProxy, ("UNKNOWN", "Payload Too Large")),
        (GrpcProxy, ("RESOURCE_EXHAUSTED", "received message larger than max (9 vs. 4)")),
    ],
)
def test_a_proxys_size_limit_is_named(toys, kind, answer):
    with kind(toys) as proxy, Loader(proxy.address, "toy", 4) as loader:
        len(loader)
        proxy.answer = answer
        for ask in (loader.peek, Loader(proxy.address, "toy", 4).peek):
            with pytest.raises(InvalidInput, match=r"a request of \d+ bytes .* shorten subset"):
                ask()
