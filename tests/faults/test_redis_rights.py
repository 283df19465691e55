"""Redis users that lack rights, and servers or URLs that cannot serve. Each cause is named."""

import re
from pathlib import Path

import pytest

from batchwell.wire.errors import InvalidInput, Unavailable
from batchwell_service.app.lifecycle import await_redis
from batchwell_service.broker import redis as redis_broker
from batchwell_service.broker.redis.address import parse_address
from batchwell_service.broker.redis.link import RedisLink
from batchwell_service.broker.redis.rights import Rights
from tests.harness.batches import digests
from tests.harness.processes import free_port, run_batchwell, wait_until
from tests.harness.redis_users import denials, rules_in_the_manual, set_user

MANUAL = rules_in_the_manual()
CHANNELS = {"&bw1:*", "+publish", "+subscribe"}
OPTIONAL = {"+info", "+select", "+cluster|slots", "+command", "+asking"}
LOGIN = ("on", ">PASSWORD")


@pytest.fixture(scope="module")
def server(module_fleet):
    return module_fleet.redis(password="of-the-admin")


def without(*rights):
    return [rule for rule in MANUAL if rule not in rights]


def test_the_manuals_user_streams_and_is_denied_nothing(fleet, file, connect, expected):
    server = fleet.redis("--maxmemory", "100mb", password="of-the-admin")
    gateway = fleet.gateway(file, set_user(server, *MANUAL) + "/2", workers=1)
    assert digests(connect(gateway.grpc), 5) == expected[:5]
    assert gateway.status()["budget_bytes"] == 50 << 20
    assert denials(server) == [] and "WARNING" not in gateway.log


def test_the_manual_grants_what_the_scripts_run_only_after_a_fault():
    source = "".join(path.read_text() for path in Path(redis_broker.__file__).parent.glob("*.py"))
    calls = re.findall(r"redis\.p?call\('(\w+)'(?:, '([A-Z]+)')?", source)
    assert len(calls) > 40
    assert {f"+{'|'.join(filter(None, call))}".lower() for call in calls} <= set(MANUAL)


@pytest.mark.parametrize("right", sorted({*MANUAL} - CHANNELS - OPTIONAL - {*LOGIN}))
def test_each_needed_right_is_named(server, right):
    with pytest.raises(Unavailable, match=f"denies this user {re.escape(right)}, "):
        await_redis(set_user(server, *without(right)))


def test_all_missing_rights_are_named_at_once_and_the_trials_leave_nothing(server):
    server.client.flushall()
    with pytest.raises(Unavailable, match=r"user \+eval \+time, "):
        await_redis(set_user(server, *without("+eval", "+time")))
    assert server.client.keys() == []


def test_optional_rights(server):
    await_redis(url := set_user(server, *without(*OPTIONAL)))
    with pytest.raises(Unavailable, match=r"denies this user \+select, "):
        await_redis(url + "/1")


@pytest.mark.parametrize("right", sorted(CHANNELS))
def test_any_missing_right_to_channels_is_noticed(server, right):
    rights = Rights(RedisLink(set_user(server, *without(right))))
    rights.check()
    assert not rights.has_channels


def test_a_user_without_dangerous_commands_or_channels_and_then_without_more(
    fleet, file, connect, expected, in_background
):
    server, rules = fleet.redis(), (*LOGIN, "~*", "+@all", "-@dangerous")
    url = set_user(server, *rules, "-@scripting")
    refused = run_batchwell("serve", file, "--redis", url, "--grpc-port=0", "--http-port=0")
    assert refused.returncode == 1 and "denies this user +eval" in refused.stderr
    assert "ready" not in refused.stderr and "PASSWORD" not in refused.stderr

    fleet.worker(file, url := set_user(server, *rules), wait=False)
    gateway = fleet.gateway(file, url)
    assert digests(connect(gateway.grpc), 5) == expected[:5]
    assert gateway.log.count("WARNING") == 1
    # Refused outright, and inside a script, where Redis does not say what it has refused.
    for epoch, right in enumerate(("eval", "xadd"), 1):
        set_user(server, *rules, f"-{right}")
        loader = connect(gateway.grpc)
        loader.set_epoch(epoch)
        trainer = in_background(digests, loader, 3)
        wait_until(lambda right=right: f"this user +{right}," in gateway.get("/readyz").text)
        set_user(server, *rules)
        assert trainer.result() == expected[30 * epoch :][:3]
        wait_until(lambda: gateway.get("/readyz").status_code == 200)
    assert gateway.log.count("gateways poll") == 1 and "down or unreachable" not in gateway.log


def test_a_worker_that_loses_a_right_is_turned_away(fleet, file, connect, expected, in_background):
    server = fleet.redis()
    worker = fleet.worker(file, set_user(server, *MANUAL), wait=False)
    gateway = fleet.gateway(file, server.url)
    worker.ready()
    set_user(server, *without("+set"))
    trainer = in_background(digests, connect(gateway.grpc), 3)
    wait_until(lambda: "turned away because Redis" in gateway.status()["verdict"]["text"])
    assert "denies this user +set," in gateway.status()["verdict"]["text"]
    set_user(server, *MANUAL)
    assert trainer.result() == expected[:3]


def test_a_server_that_has_eval_turned_off(fleet):
    with pytest.raises(Unavailable, match=r"denies this user \+eval, "):
        await_redis(fleet.redis("--rename-command", "EVAL", "").url)


def test_a_replica_is_named(fleet):
    replica = fleet.redis("--replicaof", "127.0.0.1", free_port())
    with pytest.raises(Unavailable, match="read-only replica"):
        Rights(RedisLink(replica.url)).check()


@pytest.mark.parametrize(
    ("password", "typed"),
    [("a/b+c=", "a/b+c="), ("a#b@c?d:e", "a#b@c?d:e"), ("a%41?b=/", "a%2541%3Fb=%2F")],
)
def test_a_password_as_it_was_generated(server, password, typed):
    url = set_user(server, *without(">PASSWORD"), f">{password}")
    await_redis(url.replace("PASSWORD", typed) + "/1?socket_timeout=3")
    with pytest.raises(Unavailable, match="refuses the password"):
        await_redis(url)


def test_an_at_sign_in_an_option_is_not_the_end_of_a_password():
    url = "rediss://:secret@127.0.0.1:1/2?ssl_ca_certs=/home/me@corp/ca.pem"
    assert parse_address(url) == ("rediss://127.0.0.1:1", False, [("127.0.0.1", 1)], url)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:secret@127.0.0.1:1/db1", "write redis://"),
        ("redis://:secret@127.0.0.1:1,127.0.0.1:2", "write redis://"),
        ("redis://:secret@127.0.0.1:1?ssl_ca_certs=ca.pem", "write rediss:// for TLS"),
        ("redis+cluster://:secret@127.0.0.1:1/1", "a cluster has only one"),
    ],
)
def test_a_mistaken_url(url, message):
    with pytest.raises(InvalidInput, match=message) as caught:
        parse_address(url)
    assert "secret" not in str(caught.value)
