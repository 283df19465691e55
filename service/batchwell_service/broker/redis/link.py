"""A connection to Redis, Valkey or a cluster, whose every failure is one clear Unavailable."""

import asyncio
import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.exceptions import AuthenticationError, OutOfMemoryError
from redis.retry import Retry

from batchwell._errors import Error, InvalidInput, Unavailable
from batchwell_service.broker.base import BrokerFull

T = TypeVar("T")

PREFIX = "bw1"
# Every key expires this long after its owner last asked for it.
TTL_MS = 30_000
_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_THREADS = 32  # more than the reads of frames, all of which may wait for a frozen shard
_SETTINGS = {
    "protocol": 2,
    "socket_timeout": 4,  # longer than any blocking read
    "socket_connect_timeout": 2,
    "max_connections": 256,
}


class RedisRefused(Unavailable):
    """Wrong credentials. At the start, waiting will not help."""


class QueueGone(Unavailable):
    """A task queue has expired or been flushed."""


class RedisLink:
    """Its calls block, unless they say otherwise."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        credentials, at, rest = rest.rpartition("@")
        hosts = rest.split("/")[0].split("?")[0]
        self.name = f"{scheme}://{hosts}" if hosts else "the URL"  # without the password
        self.is_cluster = scheme.endswith("+cluster")
        try:
            parts = [urlsplit(f"//{host}") for host in hosts.split(",")]
            self._seeds = [(part.hostname or "", part.port or 6379) for part in parts]
            if scheme not in _SCHEMES or not all(host for host, _ in self._seeds):
                raise ValueError
            if len(parts) > 1 and not self.is_cluster:
                raise ValueError
            plain = f"{scheme.removesuffix('+cluster')}://{credentials}{at}"
            # Replies are read as RESP2, whatever the URL asks for.
            options = re.sub(r"(?<=[?&]protocol=)3", "2", rest[len(hosts) :])
            self._url = plain + hosts.split(",")[0] + options
            redis.connection.parse_url(self._url)
        except ValueError:
            raise InvalidInput(
                "--redis is not a Redis URL; write redis://[:PASSWORD@]HOST:PORT, with rediss:// "
                "for TLS, or redis+cluster://HOST:PORT[,HOST:PORT] for a cluster"
            ) from None
        self._client: Any = None
        self._connecting = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "redis")

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a blocking function on a thread."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # during a failover, the cluster client raises odd kinds too
            raise self._explain(error) from None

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

    def open_connection(self, key: str) -> Any:
        """To the key's server, and for the caller to keep."""
        pool = self.pool_of(key)
        with self.explaining():
            connection = pool.connection_class(**pool.connection_kwargs)
            connection.connect()
            return connection

    def check(self) -> None:
        with self.client() as client:
            if not self.is_cluster and client.info("cluster").get("cluster_enabled"):
                raise InvalidInput(f"{self.name} is part of a cluster; write redis+cluster://")

    def memory_limit(self) -> int | None:
        """All shards' maxmemory together."""
        with self.client() as client:
            nodes = client.get_primaries() if self.is_cluster else []
            info = client.info("memory", target_nodes="random") if nodes else client.info("memory")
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

    def _explain(self, error: BaseException) -> Unavailable:
        if isinstance(error, OutOfMemoryError):
            return BrokerFull(
                f"Redis at {self.name} is out of memory; raise its maxmemory or lower batch_size"
            )
        if str(error).startswith(("NOGROUP", "UNBLOCKED")):
            return QueueGone(f"Redis at {self.name} has lost a task queue")
        if isinstance(error, AuthenticationError) or isinstance(
            error.__cause__, AuthenticationError
        ):
            return RedisRefused(
                f"Redis at {self.name} refuses the password; give it as redis://:PASSWORD@HOST:PORT"
            )
        if "cluster mode is not enabled" in str(error).lower():
            return RedisRefused(f"{self.name} is not a cluster; write redis:// or rediss://")
        return Unavailable(
            f"Redis at {self.name} is down or unreachable ({str(error)[:160].rstrip('.')}); "
            "check that it runs and that --redis is right"
        )
