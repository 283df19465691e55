"""A connection to Redis, Valkey or a cluster, whose every failure is one clear Unavailable."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.retry import Retry

from batchwell.wire.errors import Error, InvalidInput, Unavailable
from batchwell_service.broker.redis.address import parse_address
from batchwell_service.broker.redis.failures import explained, is_denial

T = TypeVar("T")

_THREADS = 32  # more than the reads of frames, all of which may wait for a frozen shard
_SETTINGS = {
    "protocol": 2,
    "socket_timeout": 4,  # longer than any blocking read
    "socket_connect_timeout": 2,
    "max_connections": 256,
    "driver_info": None,  # or it would run CLIENT SETINFO, which a user may have no right to
}


def new_connection(pool: Any) -> Any:
    """With the pool's settings, and for the caller to keep."""
    connection = pool.connection_class(**pool.connection_kwargs)
    connection.connect()
    return connection


def socket_of(connection: Any) -> socket.socket:
    """redis-py has no public way to it. This is why pyproject.toml bounds its version."""
    opened: socket.socket = connection._get_socket()
    return opened


class RedisLink:
    """Its calls block, unless they say otherwise."""

    def __init__(self, url: str) -> None:
        self.name, self.is_cluster, self._seeds, self._url = parse_address(url)
        self._has_info = True
        self._client: Any = None
        self._connecting = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "redis")

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a blocking function on a thread."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    @contextlib.contextmanager
    def explaining(self, server: str | None = None) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # during a failover, the cluster client raises odd kinds too
            raise explained(error, server or self.name) from None

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        with self.explaining():
            yield self._client or self._connect()

    def server_of(self, key: str) -> str:
        """Who had the key when redis-py last looked. It does not block."""
        if not self.is_cluster:
            return self.name
        if not self._client:
            raise Unavailable(f"the servers of {self.name} are not known yet")
        with self.explaining():
            return str(self._client.get_node_from_key(key).name)

    def pool_of(self, key: str) -> Any:
        with self.client() as client:
            if self.is_cluster:
                return client.get_redis_connection(client.get_node_from_key(key)).connection_pool
            return client.connection_pool

    def pools_of_masters(self) -> dict[str, Any]:
        """By the names that messages give them."""
        with self.client() as client:
            if not self.is_cluster:
                return {self.name: client.connection_pool}
            return {
                f"{self.name} (node {node.name})": client.get_redis_connection(node).connection_pool
                for node in client.get_primaries()
            }

    def open_connection(self, key: str) -> Any:
        """To the key's server."""
        pool = self.pool_of(key)
        with self.explaining():
            return new_connection(pool)

    def check(self) -> None:
        """That Redis answers, and is of the kind that the URL says."""
        with self.client() as client:
            if not self.is_cluster and _mode(client) == b"cluster":
                raise InvalidInput(f"{self.name} is part of a cluster; write redis+cluster://")

    def memory_limit(self) -> int | None:
        """All shards' maxmemory together, if the user may run INFO."""
        if not self._has_info:
            return None
        with self.client() as client:
            nodes = client.get_primaries() if self.is_cluster else []
            try:
                info = client.info("memory", **({"target_nodes": "random"} if nodes else {}))
            except redis.ResponseError as error:
                self._has_info = not is_denial(error)
                return None
        return int(info.get("maxmemory", 0)) * max(len(nodes), 1) or None

    def known_nodes(self) -> list[tuple[str, int]]:
        if not (self.is_cluster and self._client):
            return []
        return [(node.host, node.port) for node in self._client.get_nodes()]

    def learn_nodes(self, nodes: Sequence[tuple[str, int]]) -> None:
        self._seeds = list(nodes) or self._seeds

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _connect(self) -> Any:
        with self._connecting:
            if self._client is None:
                # One retry replaces a connection that died in the pool. All commands can bear it.
                settings = _SETTINGS | {"retry": Retry(NoBackoff(), 1)}
                if self.is_cluster:
                    self._client = redis.RedisCluster(
                        url=self._url,
                        startup_nodes=[ClusterNode(host, port) for host, port in self._seeds],
                        require_full_coverage=False,
                        **settings,  # type: ignore[arg-type]
                    )
                else:
                    self._client = redis.Redis.from_url(self._url, **settings)
            return self._client


def _mode(client: Any) -> Any:
    """HELLO needs no right, but a proxy may not know it."""
    try:
        words = client.execute_command("HELLO", 2)
    except redis.ResponseError:
        return None
    return dict(zip(words[::2], words[1::2], strict=True)).get(b"mode")
