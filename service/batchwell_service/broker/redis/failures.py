"""Turns whatever Redis or redis-py raises into one Unavailable that names the cause."""

import re
from collections.abc import Iterable, Iterator

from redis import exceptions

from batchwell.wire.errors import Unavailable
from batchwell_service.broker.base import BrokerFull
from batchwell_service.broker.redis.keys import PREFIX

KEY_RIGHT = f"~{PREFIX}:*"

_ERRORS_BY_CODE = {
    "OOM": exceptions.OutOfMemoryError,
    "NOPERM": exceptions.NoPermissionError,
    "NOAUTH": exceptions.AuthenticationError,
    "READONLY": exceptions.ReadOnlyError,
}
# Inside a script a refusal has no code of its own, and its words differ between releases.
_DENIAL = re.compile(r"ACL failure|user executing the script|unknown (\w+ )?(sub)?command", re.I)
_DENIED_COMMAND = re.compile(r"(?:permissions to run the|unknown command) ['`]([\w|]+)")


class RedisRefused(Unavailable):
    """Redis answers, but will not serve this URL. At the start, waiting will not help."""


class RedisSilent(Unavailable):
    """Another try at once would take as long again."""


class QueueGone(Unavailable):
    """A task queue has expired or been flushed."""


def error_in_reply(text: str) -> Exception:
    """Of the class that redis-py gives it."""
    return _ERRORS_BY_CODE.get(text.partition(" ")[0], exceptions.ResponseError)(text)


def is_denial(error: BaseException) -> bool:
    """The user lacks a right, or the server has the command turned off."""
    if isinstance(error, exceptions.NoPermissionError):
        return True
    return isinstance(error, exceptions.ResponseError) and bool(_DENIAL.search(str(error)))


def is_denied_key(error: BaseException) -> bool:
    return is_denial(error) and bool(re.search(r"access .*\bkeys?\b", str(error)))


def lacking(server: str, rights: Iterable[str]) -> RedisRefused:
    return RedisRefused(
        f"Redis at {server} denies this user {' '.join(rights)}, which Batchwell needs; "
        "grant that with ACL SETUSER"
    )


def explained(error: BaseException, server: str) -> Unavailable:
    for cause in _chain(error):
        if isinstance(cause, exceptions.AuthenticationError):
            return RedisRefused(
                f"Redis at {server} refuses the password, or has no such user; give them as "
                "redis://[USER]:PASSWORD@HOST:PORT"
            )
        if is_denial(cause):
            return lacking(server, [_denied_right(cause)])
    text = str(error)[:160].rstrip(".")
    if isinstance(error, exceptions.OutOfMemoryError):
        return BrokerFull(
            f"Redis at {server} is out of memory; raise its maxmemory or lower batch_size"
        )
    if text.startswith(("NOGROUP", "UNBLOCKED")):
        return QueueGone(f"Redis at {server} has lost a task queue")
    if "cluster mode is not enabled" in text.lower():
        return RedisRefused(f"{server} is not a cluster; write redis:// or rediss://")
    if isinstance(error, exceptions.ReadOnlyError):
        return Unavailable(f"Redis at {server} is a read-only replica; give --redis its master")
    if isinstance(error, exceptions.ResponseError):
        return Unavailable(f"Redis at {server} answers with an error ({text})")
    is_silent = isinstance(error, exceptions.TimeoutError | TimeoutError)
    return (RedisSilent if is_silent else Unavailable)(
        f"Redis at {server} is down or unreachable ({text}); "
        "check that it runs and that --redis is right"
    )


def _denied_right(denial: BaseException) -> str:
    if command := _DENIED_COMMAND.search(str(denial)):
        return f"+{command[1].lower()}"
    return KEY_RIGHT if is_denied_key(denial) else f"a right ({str(denial)[:160]})"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """redis-py's cluster client wraps a refusal in errors that say something else."""
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
