"""Ranks spread over the gateways behind one name, and follow them as they come and go."""

import contextlib
import socket

import pytest

from batchwell import Loader, _connection, gateway_status
from batchwell.wire.errors import Changed, Timeout, Unavailable
from batchwell.wire.messages import Request
from tests.harness.albums import Album
from tests.harness.batches import digest, digests, undisturbed
from tests.harness.certificates import write_certificate
from tests.harness.processes import free_port, wait_until
from tests.harness.toy import toy_entry, write_pipelines

NAME = "gateways.localhost"


class Name:
    """A stand-in resolver's record: gateways on the same ports of several loopback addresses."""

    def __init__(self, fleet):
        self.fleet, self.ips, self.ports = fleet, [], (free_port(), free_port())
        self.grpc, self.http = (
            f"{scheme}://{NAME}:{port}"
            for scheme, port in zip(("grpc", "http"), self.ports, strict=True)
        )

    def start(self, number, *arguments, listed=True):
        host = f"127.0.0.{number}"
        self.ips += [host] * listed
        return self.fleet.gateway(*arguments, wait=False, host=host, ports=self.ports)


@pytest.fixture
def name(fleet, monkeypatch):
    record, look_up = Name(fleet), socket.getaddrinfo

    def resolve(host, *more, **named):
        hosts = record.ips if host in (NAME, f"other.{NAME}") else [host]
        assert all(each.startswith("127.") for each in hosts)
        return [found for each in hosts for found in look_up(each, *more, **named)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(_connection, "LOOK_SECONDS", 0.1)
    return record


class Job(contextlib.ExitStack):
    """Its ranks go in step, and every batch is compared with the undisturbed one."""

    def __init__(self, address, file, pipeline, ranks, batch_size=2):
        super().__init__()
        self._ranks = []
        for rank in range(ranks):
            place = {"rank": rank, "world_size": ranks, "drop_last": True}
            loader = self.enter_context(Loader(address, pipeline, batch_size, timeout=30, **place))
            expected = undisturbed(file, pipeline, batch_size, 10**6, **place)
            self._ranks.append((loader.forever(), expected))

    def step(self):
        for batches, expected in self._ranks:
            assert digest(next(batches)) == digest(next(expected))

    def run_until(self, gateways, loads):
        def has_them():
            self.step()
            streams = (gateway.status()["streams"] for gateway in gateways)
            return [len({stream["rank"] for stream in each}) for each in streams] == loads

        wait_until(has_them, f"the loads {loads}", longest_pause=0.05)
        self.step()


@pytest.mark.parametrize(("scheme", "size"), [("grpc", 2_000_000), ("http", 64)])
def test_ranks_follow_gateways_that_come_and_go(name, fleet, tmp_path, scheme, size):
    """Large batches come in one endless call, and small ones in many."""
    file, url = write_pipelines(tmp_path, toy=toy_entry(60, size=size)), fleet.redis().url
    gateways = [name.start(2, file, url, 1), name.start(3, file, url)]
    gateways.append(name.start(4, file, url, listed=False))
    for gateway in gateways:
        gateway.ready()
    with Job(getattr(name, scheme), file, "toy", ranks=6) as job:
        job.step()
        assert [len(each.status()["trainers"]) for each in gateways] == [3, 3, 0]
        name.ips.append("127.0.0.4")
        job.run_until(gateways, [2, 2, 2])
        gateways[1].kill()
        job.run_until(gateways[::2], [3, 3])
        gateways[1].start().ready()
        job.run_until(gateways, [2, 2, 2])
        name.ips.remove("127.0.0.2")
        job.run_until(gateways, [0, 3, 3])


def test_a_failure_after_a_long_pause_asks_the_name_again(name, monkeypatch):
    """Each address of a machine that has gone may cost seconds of silence."""
    name.ips = [f"127.0.0.{number}" for number in range(2, 10)]
    monkeypatch.setattr(_connection, "LOOK_SECONDS", 1e6)
    with contextlib.closing(_connection.Connection([name.http], "toy", None, None, 30)) as it:
        name.ips = ["127.0.0.10", "127.0.0.11"]
        it.failed(it.gateway, Unavailable("timed out"))
        assert it.gateway.ip == "127.0.0.3"  # a resolver that hangs must not delay every failover
        monkeypatch.setattr(_connection, "LOOK_SECONDS", 0)
        it.failed(it.gateway, Unavailable("timed out"))
        assert it.gateway.ip == "127.0.0.10"


def test_a_waiting_rank_asks_nothing_of_its_only_gateway(name, monkeypatch):
    """The status of a crowded gateway is costly, and there is nowhere to go."""
    name.ips, asked = ["127.0.0.2"], []
    with contextlib.closing(_connection.Connection([name.http], "toy", None, None, 30)) as it:
        monkeypatch.setattr(it, "_is_fit", lambda gateway, _: asked.append(gateway.ip))
        it._move_if_better(Request("toy", 1), is_stuck=True)
        assert not asked
        name.ips.append("127.0.0.3")
        it._look_up()
        it._move_if_better(Request("toy", 1), is_stuck=True)
        assert asked == name.ips


def test_tls_checks_the_name_at_every_address(name, file, tmp_path, monkeypatch):
    certificate = write_certificate(tmp_path, NAME)
    monkeypatch.setenv("BATCHWELL_TLS_CA", str(certificate.authority))
    flags = "--tls-cert", certificate.cert, "--tls-key", certificate.key
    for gateway in [name.start(number, file, None, 1, *flags) for number in (2, 3)]:
        gateway.ready()
    addresses = [address.replace("://", "s://") for address in (name.grpc, name.http)]
    for address in addresses:
        with Job(address, file, "toy", ranks=2) as job:
            job.step()
        stranger = Loader(address.replace(NAME, f"other.{NAME}"), "toy", 4, timeout=0.2)
        with stranger, pytest.raises(Timeout, match=r"\[127\.0\.0\.[23]\].*(?i:hostname)"):
            len(stranger)
    for ip in list(name.ips):
        name.ips = [ip]
        assert len(gateway_status(addresses[1])["trainers"]) == 2


@pytest.mark.parametrize("has_redis", [True, False])
def test_a_gateway_that_lacks_a_jobs_version_is_passed_over(name, fleet, tmp_path, has_redis):
    album, url = Album(tmp_path / "album"), fleet.redis().url if has_redis else None
    old = name.start(3, album.file, url, 1).ready()
    ranks = [Loader(name.grpc, "album", 2, rank=rank, world_size=2) for rank in range(2)]
    expected = [
        digests(undisturbed(album.file, "album", 2, 2, rank=rank, world_size=2))
        for rank in range(2)
    ]
    state, _ = (loader.state_dict() for loader in ranks)
    album.add()
    new = name.start(2, album.file, url, 1, "--cache-dir", tmp_path / "new").ready()
    for loader, batches in zip(ranks, expected, strict=True):
        loader.close()  # it keeps its version, and finds both gateways when it goes on
        with loader:
            assert digests(loader) + digests(loader) == batches
    with Loader(name.http, "album", 2, rank=0, world_size=2) as resumed:
        assert len(resumed) == 4
        resumed.load_state_dict(state)
        assert digests(resumed) == expected[0][:3]
    assert not new.metric("batches_total")

    old.kill()
    name.ips.remove("127.0.0.3")
    with ranks[0], pytest.raises(Changed, match="has changed since this loader began"):
        digests(ranks[0])


def test_mixed_ranks_cannot_escape_to_another_gateway(name, fleet, tmp_path):
    """The gateways have no version in common, and the ranks may go to any of them."""
    album, url = Album(tmp_path / "album"), fleet.redis().url
    ranks = []
    for rank, number in enumerate((2, 4)):
        name.ips.clear()
        flags = "--cache-dir", tmp_path / f"cache{rank}"
        pair = [name.start(number + n, album.file, url, 1 - n, *flags) for n in range(2)]
        assert all(gateway.ready() for gateway in pair)
        ranks.append(Loader(name.grpc, "album", 2, rank=rank, world_size=2, timeout=30))
        assert len(ranks[-1]) == 3 + rank
        ranks[-1].close()
        album.add()
    name.ips = [f"127.0.0.{number}" for number in range(2, 6)]
    with ranks[0], ranks[1], pytest.raises(Changed, match="begun on different versions"):
        steps = zip(*(loader.forever() for loader in ranks), strict=True)
        wait_until(lambda: not next(steps), "the job to be refused", longest_pause=0.02)


def test_a_rank_leaves_a_gateway_that_has_no_workers(name, fleet, file):
    well, empty = name.start(2, file, None, 1), name.start(3, file, fleet.redis().url)
    gateways = [well.ready(), empty.ready()]
    with Job(name.http, file, "toy", 2) as job:
        job.run_until(gateways, [2, 0])
