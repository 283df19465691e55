"""Which orders of starting ranks make a mixed job."""

import pytest

from batchwell.wire.errors import Changed
from batchwell.wire.messages import Request
from batchwell_service.gateway.cohorts import Cohorts


def start(number, rank, world_size=2, **more):
    more = {"is_first": True} | more
    return Request("it", 4, rank=rank, world_size=world_size, trainer=f"t{number}", **more)


def refused(starts):
    """`starts` is like "a0 b1": each one's version and rank."""
    cohorts, world_size = Cohorts(), max(int(each[1]) for each in starts.split()) + 1
    requests = []
    for number, (version, rank) in enumerate(starts.split()):
        requests.append(request := start(number, int(rank), world_size))
        try:
            cohorts.admit(request, version)
        except Changed as error:
            assert "different versions" in str(error)
    return [number for number, request in enumerate(requests) if cohorts.is_refused(request)]


@pytest.mark.parametrize(
    ("starts", "numbers"),
    [
        ("a0 b1", [0, 1]),
        ("a0 a2 b1 b3", [0, 1, 2, 3]),
        ("a0 a1 b1 b0", []),  # a job on each version
        ("a0 a0 a1 b1", [1, 3]),
        ("a0 a1 a1 b0", [2, 3]),  # the whole job goes on
        ("a0 b1 b1 b0", [0, 1]),  # it is started again
        ("a0 b0 b1", []),  # the first job died at its start
    ],
)
def test_ranks_that_are_left_over_on_two_versions(starts, numbers):
    assert refused(starts) == numbers


def test_other_jobs_and_ranks_that_only_reconnect_do_not_count():
    cohorts = Cohorts()
    cohorts.admit(start(0, 0), "a")
    cohorts.admit(start(1, 1, seed=1), "b")
    cohorts.admit(start(2, 1, is_first=False), "b")
    cohorts.admit(start(3, 1), "a")
    assert not any(cohorts.is_refused(start(number, 0)) for number in range(4))


def confer(first, second):
    first.hear([second.starts(["it"])])
    second.hear([first.starts(["it"])])


def test_gateways_notice_it_between_them():
    first, second = Cohorts(), Cohorts()
    first.admit(start(0, 0), "a")
    second.admit(start(1, 1), "b")
    confer(first, second)
    with pytest.raises(Changed, match="rank 0 on version a and rank 1 on version b"):
        second.admit(start(1, 1, is_first=False), "b")


def test_a_refusal_reaches_the_other_gateway_and_hides_no_later_mix():
    first, second = Cohorts(), Cohorts()
    second.admit(start(0, 1), "b")
    confer(first, second)
    with pytest.raises(Changed):
        first.admit(start(1, 0), "a")
    confer(first, second)
    assert second.is_refused(start(0, 1))
    second.admit(start(2, 0), "b")
    with pytest.raises(Changed, match="rank 0 on version b and rank 1 on version c"):
        second.admit(start(3, 1), "c")


def test_a_whole_job_at_another_gateway_goes_on():
    first, second = Cohorts(), Cohorts()
    for number, gateway, rank in ((0, first, 0), (1, first, 1), (2, second, 0)):
        gateway.admit(start(number, rank), "a")
    second.admit(start(4, 0, seed=1), "a")
    with pytest.raises(Changed):
        second.admit(start(3, 1), "b")
    confer(first, second)
    confer(second, first)
    assert [number for number in range(5) if first.is_refused(start(number, 0))] == [2, 3]


def test_a_rank_that_tries_two_gateways_counts_once():
    first, second = Cohorts(), Cohorts()
    for number, gateway, rank in ((0, first, 0), (1, first, 1), (1, second, 1), (2, first, 0)):
        gateway.admit(start(number, rank), "a")
    confer(first, second)
    with pytest.raises(Changed, match="rank 0 on version a and rank 1 on version b"):
        second.admit(start(3, 1), "b")


def test_a_gateway_by_itself_forgets_old_starts(monkeypatch):
    monkeypatch.setattr("batchwell_service.gateway.cohorts._REMEMBERED_SECONDS", 0)
    assert refused("a0 b1") == []
