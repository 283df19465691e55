"""Reads the URL that --redis gives."""

import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import redis

from batchwell.wire.errors import InvalidInput

_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_OPTIONS = re.compile(r"(?=\?[a-z_]+=)")


class Address(NamedTuple):
    name: str  # without the password
    is_cluster: bool
    nodes: list[tuple[str, int]]
    url: str  # of the first node, as redis-py takes it


def parse_address(url: str) -> Address:
    try:
        address = _split(url.strip())
        pool = redis.ConnectionPool.from_url(address.url)
        pool.make_connection()  # which connects to nothing yet
    except (ValueError, redis.RedisError):
        raise InvalidInput(
            "--redis is not a Redis URL; write redis://[[USER]:PASSWORD@]HOST:PORT[/DB], with "
            "rediss:// for TLS, or redis+cluster://HOST:PORT[,HOST:PORT] for a cluster"
        ) from None
    except TypeError:
        raise InvalidInput(
            f"--redis has an option after its ? that {url.partition(':')[0]}:// does not take; "
            "check its spelling, and write rediss:// for TLS"
        ) from None
    if address.is_cluster and pool.connection_kwargs.get("db"):
        raise InvalidInput("--redis names a database, but a cluster has only one; leave it out")
    return address


def with_patience(url: str, seconds: float) -> str:
    """The seconds that a reply may take, unless the URL says: of two settings the first counts."""
    url = url.strip().removesuffix("?")
    return f"{url}{'&' if re.search(_OPTIONS, url) else '?'}socket_timeout={seconds}"


def _split(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    # Both a password and an option's value may hold an @ or a ?.
    rest, *query = re.split(_OPTIONS, rest, maxsplit=1)
    credentials, at, rest = rest.rpartition("@")
    # redis-py would take any other path for database 0.
    if not (place := re.fullmatch(r"([^/?]+)((?:/\d*/?)?)\??", rest)):
        raise ValueError
    hosts, is_cluster = place[1].split(","), scheme.endswith("+cluster")
    parts = [urlsplit(f"//{host}") for host in hosts]
    nodes = [(part.hostname or "", part.port or 6379) for part in parts]
    if scheme not in _SCHEMES or not all(host for host, _ in nodes):
        raise ValueError
    if len(nodes) > 1 and not is_cluster:
        raise ValueError
    # A generated password often holds a / or a #, which would end the host's part.
    login = quote(credentials, safe="%:") + at
    # Replies are read as RESP2, whatever the URL asks for.
    options = re.sub(r"(?<=[?&]protocol=)3", "2", "".join(query))
    plain = f"{scheme.removesuffix('+cluster')}://{login}{hosts[0]}{place[2]}{options}"
    return Address(f"{scheme}://{place[1]}", is_cluster, nodes, plain)
