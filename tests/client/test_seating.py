"""Which gateway each rank chooses, and which gateways a name stands for."""

import collections
import socket

import pytest

from batchwell._gateways import Directory, Gateway
from batchwell._seating import Seat, preferences, seat_of
from batchwell.wire.messages import Request


def gateways(count):
    return tuple(Gateway("grpc://many:1", f"127.0.0.{number}") for number in range(count))


def choices(ranks, among, job="job"):
    return [preferences(Seat(job, rank, ranks), among) for rank in range(ranks)]


def unevenness(chosen, among):
    loads = collections.Counter(chosen)
    return max(loads.values()) - min(loads[gateway] for gateway in among)


@pytest.mark.parametrize(("ranks", "count"), [(2, 1), (2, 5), (8, 8), (8, 3), (64, 10), (99, 7)])
def test_a_job_is_even_also_on_what_is_left_after_a_failure(ranks, count):
    among = gateways(count)
    orders = choices(ranks, among)
    assert all(sorted(order) == sorted(among) for order in orders)
    assert unevenness([order[0] for order in orders], among) <= 1
    assert orders == choices(ranks, among[::-1])
    if count > 1:
        failed = orders[0][0]
        fallbacks = [order[1] for order in orders if order[0] == failed]
        assert unevenness(fallbacks, set(among) - {failed}) <= 1


def test_a_new_gateway_moves_few_ranks():
    before, after = choices(128, gateways(15)), choices(128, gateways(16))
    moved = sum(old[0] != new[0] for old, new in zip(before, after, strict=True))
    assert 8 <= moved <= 24


def test_single_ranks_and_the_jobs_of_a_sweep_spread_too(monkeypatch):
    def first_choice(world_size, trainer):
        seat = seat_of(Request("it", 4, world_size=world_size), trainer)
        return preferences(seat, gateways(4))[0]

    assert unevenness([first_choice(1, f"t{n}") for n in range(400)], gateways(4)) < 50
    assert len({first_choice(2, f"t{n}") for n in range(20)}) == 1
    swept = []
    for number in range(400):
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        swept.append(first_choice(2, "t"))
    assert unevenness(swept, gateways(4)) < 50


@pytest.mark.parametrize(
    ("answers", "usual", "spare"),
    [
        (["127.0.0.3", "127.0.0.2", "127.0.0.3"], ["127.0.0.2", "127.0.0.3"], []),
        (["::1"], ["::1"], []),
        (["::1", "127.0.0.1"], [None], []),
        (["::1", "127.0.0.2", "127.0.0.1"], ["127.0.0.1", "127.0.0.2"], ["::1"]),
    ],
)
def test_a_machine_with_both_kinds_of_address_counts_once(monkeypatch, answers, usual, spare):
    def resolve(*_, **__):
        if not answers:
            raise socket.gaierror
        return [(0, 0, 0, "", (ip, 1, 0, 0) if ":" in ip else (ip, 1)) for ip in answers]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    found = (directory := Directory(["grpc://many:1"])).look_up()
    assert [each.ip for each in found] == usual + spare
    assert [each.ip for each in preferences(Seat("job", 0, 1), found)][len(usual) :] == spare
    answers = []
    assert directory.look_up() == found
