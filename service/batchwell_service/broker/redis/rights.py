"""Finds out which rights a Redis user lacks, by trying each command that Batchwell runs.

A hosted Redis seldom allows the ACL commands, and a refusal inside a script may not say what was
refused. docs/service.md lists the same rights.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

import redis

from batchwell.wire.errors import Unavailable
from batchwell_service.broker.redis import failures, keys
from batchwell_service.broker.redis.connection import Words
from batchwell_service.broker.redis.failures import RedisRefused
from batchwell_service.broker.redis.link import RedisLink, new_connection

log = logging.getLogger("batchwell")

_SECONDS_A_REFUSAL_STANDS = 1.0

# No queue, task or gateway has this name, so the trials disturb nothing.
_NOBODY = "0123456789abcdef" * 2
_STREAM, _ENTRIES = keys.queue_keys(_NOBODY)
_HOLDERS, _RESULT = keys.task_keys(_NOBODY)
_FRAME, _CHANNEL = keys.frame_key(_NOBODY, _NOBODY[:16], 0), keys.gateway_channel(_NOBODY[:16])
_WORKERS, _SEEN = keys.roster_keys("workers")

_Trial = tuple[str, Words]  # a right, and a command that needs it

_TRIALS: Sequence[_Trial] = (
    ("+eval", ("EVAL", "return", 2, _STREAM, _ENTRIES)),
    ("+eval", ("EVAL", "return", 2, _HOLDERS, _RESULT)),
    ("+eval", ("EVAL", "return", 2, _WORKERS, _SEEN)),
    ("+time", ("TIME",)),
    ("+get", ("GET", _FRAME)),
    ("+set", ("SET", _FRAME, "", "XX")),
    ("+exists", ("EXISTS", _RESULT)),
    ("+hset", ("HSET", _ENTRIES, "", "")),
    ("+hget", ("HGET", _ENTRIES, "")),
    ("+hdel", ("HDEL", _ENTRIES, "")),
    ("+sadd", ("SADD", _HOLDERS, "")),
    ("+smembers", ("SMEMBERS", _HOLDERS)),
    ("+srem", ("SREM", _HOLDERS, "")),
    ("+pexpire", ("PEXPIRE", _ENTRIES, 1)),
    ("+del", ("DEL", _HOLDERS)),
    ("+zadd", ("ZADD", _SEEN, "XX", 0, "")),
    ("+zrange", ("ZRANGE", _SEEN, 0, 0)),
    ("+zrangebyscore", ("ZRANGEBYSCORE", _SEEN, 0, 0)),
    ("+zrem", ("ZREM", _SEEN, "")),
    ("+xadd", ("XADD", _STREAM, "0-0", "", "")),  # no entry may have this id
    ("+xrange", ("XRANGE", _STREAM, "-", "+")),
    ("+xreadgroup", ("XREADGROUP", "GROUP", "", "", "STREAMS", _STREAM, ">")),
    ("+xpending", ("XPENDING", _STREAM, "")),
    ("+xclaim", ("XCLAIM", _STREAM, "", "", 0, "0-1")),
    ("+xack", ("XACK", _STREAM, "", "0-1")),
    ("+xdel", ("XDEL", _STREAM, "0-1")),
    ("+xgroup|create", ("XGROUP", "CREATE", _STREAM, "", 0)),
    ("+xgroup|delconsumer", ("XGROUP", "DELCONSUMER", _STREAM, "", "")),
    ("+xinfo|consumers", ("XINFO", "CONSUMERS", _STREAM, "")),
)
_CLUSTER_TRIALS: Sequence[_Trial] = (  # what redis-py runs to find a key's server
    ("+cluster|slots", ("CLUSTER", "SLOTS")),
    ("+command", ("COMMAND", "GETKEYS", "GET", _FRAME)),
    ("+asking", ("ASKING",)),
)
_CHANNEL_TRIALS: Sequence[_Trial] = (  # last, since a subscriber may run nothing else
    ("+publish", ("PUBLISH", _CHANNEL, "")),
    ("+subscribe", ("SUBSCRIBE", _CHANNEL)),
)
_CHANNEL_RIGHTS = (f"&{keys.PREFIX}:*", *(right for right, _ in _CHANNEL_TRIALS))


class Rights:
    def __init__(self, link: RedisLink) -> None:
        self.refusal: str | None = None  # what the last check found
        self.has_channels = True
        self._link = link
        self._checking = threading.Lock()
        self._checked = 0.0

    def check(self) -> None:
        """Blocks, and raises RedisRefused if a needed right is missing."""
        with self._checking:
            if not self.refusal or time.monotonic() > self._checked + _SECONDS_A_REFUSAL_STANDS:
                self.refusal, self._checked = self._find_refusal(), time.monotonic()
            if self.refusal:
                raise RedisRefused(self.refusal)

    def _find_refusal(self) -> str | None:
        """Each server of a cluster has its own users. One that is down is no reason to refuse."""
        try:
            pools, outages = self._link.pools_of_masters(), []
            for server, pool in pools.items():
                try:
                    self._check_server(server, pool)
                except RedisRefused:
                    raise
                except Unavailable as outage:
                    outages.append(outage)
        except RedisRefused as refusal:
            return str(refusal)
        if len(outages) == len(pools):
            raise outages[0]
        return None

    def _check_server(self, server: str, pool: Any) -> None:
        needed = [*_TRIALS, *(_CLUSTER_TRIALS if self._link.is_cluster else ())]
        with self._link.explaining(server), contextlib.ExitStack() as cleanup:
            connection = new_connection(pool)  # those that are open outlive a changed password
            cleanup.callback(connection.disconnect)
            if missing := _denied(connection, needed):
                raise failures.lacking(server, missing)
            self.has_channels = not _denied(connection, _CHANNEL_TRIALS)
        if not self.has_channels:
            _say_once_that_gateways_poll(self._link.name)


def _denied(connection: Any, trials: Sequence[_Trial]) -> list[str]:
    """Redis checks rights first, so other errors, such as another shard's key, mean "allowed"."""
    connection.send_packed_command(connection.pack_commands([words for _, words in trials]))
    missing = []
    for right, _ in trials:
        try:
            connection.read_response()
        except redis.ReadOnlyError:
            raise
        except redis.ResponseError as error:
            if failures.is_denial(error):
                missing.append(failures.KEY_RIGHT if failures.is_denied_key(error) else right)
    return list(dict.fromkeys(missing))


@functools.cache
def _say_once_that_gateways_poll(server: str) -> None:
    log.warning(
        "Redis at %s denies this user its channels, so gateways poll for finished batches, which "
        "come a little later; to avoid that, grant %s",
        server,
        " ".join(_CHANNEL_RIGHTS),
    )
