"""A connection to Redis, Valkey or a cluster, whose every failure is one clear Unavailable."""

import asyncio
import contextlib
import functools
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
Script = tuple[str, Sequence[str], Sequence[Any]]  # source, keys, arguments

PREFIX = "bw1"
# Every key expires this long after its owner last asked for it.
TTL_MS = 30_000
_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_SETTINGS = {
    "protocol": 2,
    "socket_timeout": 4,  # longer than any blocking read
    "socket_connect_timeout": 2,
    "socket_read_size": 1 << 20,
    "max_connections": 256,
}


class RedisRefused(Unavailable):
    """Wrong credentials. At the start, waiting will not help."""


class RedisLink:
    """Blocking calls on threads: redis-py reads 1 MiB with fewer copies there than in asyncio."""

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
            self._url = plain + hosts.split(",")[0] + rest[len(hosts) :]
            redis.connection.parse_url(self._url)
        except ValueError:
            raise InvalidInput(
                "--redis is not a Redis URL; write redis://[:PASSWORD@]HOST:PORT, with rediss:// "
                "for TLS, or redis+cluster://HOST:PORT[,HOST:PORT] for a cluster"
            ) from None
        self._client: Any = None
        self._connecting = threading.Lock()
        self._threads = ThreadPoolExecutor(16, "redis")
        self._urgent_thread = ThreadPoolExecutor(2, "redis-urgent")

    async def call(self, function: Callable[..., T], *arguments: Any, urgent: bool = False) -> T:
        """Runs a blocking function. An urgent one never waits behind frames."""
        threads = self._urgent_thread if urgent else self._threads
        work = functools.partial(function, *arguments)
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._client or self._connect()
        except OutOfMemoryError:
            raise BrokerFull(
                f"Redis at {self.name} is out of memory; raise its maxmemory or lower batch_size"
            ) from None
        except Error:
            raise
        except Exception as error:  # during a failover, the cluster client raises odd kinds too
            raise self._explain(error) from None

    def run(self, script: str, keys: Sequence[str], arguments: Sequence[Any]) -> Any:
        # EVAL rather than EVALSHA: a restarted Redis has forgotten its scripts.
        with self.client() as client:
            return client.execute_command("EVAL", script, len(keys), *keys, *arguments)

    def run_all(self, scripts: Sequence[Script]) -> list[Any]:
        """Runs scripts in one round trip to each shard."""
        if len(scripts) <= 1:
            return [self.run(*script) for script in scripts]
        with self.client() as client:
            pipeline = client.pipeline(transaction=False)
            for script, keys, arguments in scripts:
                pipeline.execute_command("EVAL", script, len(keys), *keys, *arguments)
            return list(pipeline.execute())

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
        self._urgent_thread.shutdown(wait=False, cancel_futures=True)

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
