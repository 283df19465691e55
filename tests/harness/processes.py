"""Starts Redis, gateways and workers on loopback, and ends exactly those that it started."""

import contextlib
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import redis

from tests.harness.forking import is_template

ROOT = Path(__file__).parents[2]
BATCHWELL = [sys.executable, "-m", "batchwell_service"]
NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx takes 50 ms to load its own


def wait_until(condition, what="the condition", seconds=60, longest_pause=0.2):
    """It asks less often as time passes, since asking a gateway costs both sides milliseconds."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting for {what}"
        time.sleep(min(0.02 + waited / 8, longest_pause))
    return result


def _own_ports():
    """A range belongs to the process that holds its first port, so parallel runs share none."""
    for first in range(12000, 32500, 500):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", first)):
            yield from range(first + 1, first + 500)


_ports = _own_ports()


def free_port():
    """Below the kernel's ephemeral range, so it stays free while its server is restarted."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no free port")


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("BATCHWELL_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile everything anew
    kept = {k: os.environ[k] for k in ("BATCHWELL_CACHE_DIR",) if k in os.environ}
    paths = [str(ROOT / folder) for folder in ("", "clients/python", "service")]
    return inherited | kept | {"PYTHONPATH": os.pathsep.join(paths)} | extra


def run_batchwell(*arguments, cwd=None, **variables):
    command = [*BATCHWELL, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=environment(**variables), timeout=120
    )


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command, log_path, **variables):
        self.command, self.log_path = list(map(str, command)), log_path
        self.variables = variables
        self.start()

    def start(self):
        with self.log_path.open("w") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdout=log,
                stderr=log,
                stdin=subprocess.DEVNULL,
                cwd=self.log_path.parent,
                env=environment(**self.variables),
                process_group=0,
            )
        self.pid = self.popen.pid
        return self

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def await_log(self, pattern):
        def found():
            has_ended = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, f"{self.command} ended early:\n{self.log}"
            return match

        return wait_until(found, f"{pattern!r} in {self.log_path}", 120)

    def children(self):
        found = psutil.Process(self.pid).children(recursive=True)
        return [child for child in found if not is_template(child)]

    def signal_group(self, number):
        os.killpg(self.pid, number)

    def kill(self):
        if self.popen.poll() is None:
            self.signal_group(signal.SIGKILL)
            self.popen.wait()

    def restart(self):
        self.kill()
        return self.start().ready()


class Redis(Process):
    def __init__(self, log_path, *settings, password=None):
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2, retry=None)
        program = os.environ.get("BATCHWELL_TEST_REDIS", "redis-server")
        command = [program, "--port", self.port, "--bind", "127.0.0.1", "--save", ""]
        super().__init__(
            [*command, *settings, *(["--requirepass", password] if password else [])], log_path
        )

    def ready(self):
        self.await_log("Ready to accept connections")
        return self


class RedisCluster:
    """Three shards, each a master and a replica."""

    def __init__(self, fleet):
        self.nodes = [
            fleet.redis(
                *("--cluster-enabled", "yes", "--cluster-config-file", f"nodes-{number}.conf"),
                *("--cluster-port", free_port(), "--cluster-node-timeout", 1500),
                *("--cluster-require-full-coverage", "no", "--cluster-replica-validity-factor", 0),
                *("--repl-diskless-sync-delay", 0, "--dbfilename", f"dump-{number}.rdb"),
            )
            for number in range(6)
        ]
        masters, replicas = self.nodes[:3], self.nodes[3:]
        for number, master in enumerate(masters):
            master.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            master.client.execute_command(
                "CLUSTER", "ADDSLOTS", *range(16384)[number * 5462 :][:5462]
            )
        for node in self.nodes[1:]:
            bus_port = node.command[node.command.index("--cluster-port") + 1]
            masters[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)
        wait_until(lambda: self._all_see("master", 6), "the nodes to meet")
        for master, replica in zip(masters, replicas, strict=True):
            master_id = master.client.execute_command("CLUSTER", "MYID")
            replica.client.execute_command("CLUSTER", "REPLICATE", master_id)
        wait_until(
            lambda: (
                self._all_see("slave", 3)
                and all(
                    r.client.info("replication")["master_link_status"] == "up" for r in replicas
                )
                and all(b"cluster_state:ok" in self._ask(node, "INFO") for node in self.nodes)
            ),
            "the cluster to form",
        )
        self.masters = masters
        self.url = f"redis+cluster://127.0.0.1:{masters[0].port}"

    def master_of(self, key):
        return self.masters[self._ask(self.nodes[0], "KEYSLOT", key) // 5462]

    def _ask(self, node, *words):
        return node.client.execute_command("CLUSTER", *words)

    def _all_see(self, role, count):
        return all(self._ask(node, "NODES").count(role.encode()) == count for node in self.nodes)


class Worker(Process):
    def ready(self):
        self.await_log("ready with")
        return self


class Gateway(Process):
    def __init__(self, command, log_path, host=None, ports=None, **variables):
        self.grpc_port, self.http_port = ports or (free_port(), free_port())
        self.grpc = f"grpc://{host or '127.0.0.1'}:{self.grpc_port}"
        self.http = f"http://{host or '127.0.0.1'}:{self.http_port}"
        command = [*command, "--host", host] if host else command
        ports = ["--grpc-port", self.grpc_port, "--http-port", self.http_port]
        super().__init__([*command, *ports], log_path, **variables)
        # The gateway may close an idle connection just as it is used again.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.client = httpx.Client(
            base_url=self.http, trust_env=False, timeout=30, verify=NO_TRUST, limits=limits
        )

    def ready(self):
        self.await_log("ready at")
        return self

    def get(self, route, **settings):
        return self.client.get(route, **settings)

    def status(self):
        return self.get("/v1/status").json()

    def metric(self, name):
        lines = self.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"batchwell_{name}")
        )


class Fleet(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.processes = Path(folder), []
        self.folder.mkdir(parents=True, exist_ok=True)

    def redis(self, *settings, password=None):
        return self._own(Redis(self._log("redis"), *settings, password=password)).ready()

    def cluster(self):
        return RedisCluster(self)

    def worker(self, file, url, workers=1, *flags, wait=True, **variables):
        command = [*BATCHWELL, "worker", file, "--redis", url, "--workers", workers, *flags]
        worker = self._own(Worker(command, self._log("worker"), **variables))
        return worker.ready() if wait else worker

    def gateway(self, file, url=None, workers=None, *flags, wait=True, **variables):
        workers = (0 if url else 1) if workers is None else workers
        command = [*BATCHWELL, "serve", file, "--workers", workers, *flags]
        command += ["--redis", url] if url else []
        gateway = self._own(Gateway(command, self._log("gateway"), **variables))
        self.callback(gateway.client.close)
        return gateway.ready() if wait else gateway

    def script(self, source, *arguments, **variables):
        log = self._log("script")
        log.with_suffix(".py").write_text(source)
        command = [sys.executable, "-u", log.with_suffix(".py"), *arguments]
        return self._own(Process(command, log, **variables))

    def _log(self, kind):
        return self.folder / f"{kind}_{len(self.processes)}.log"

    def _own(self, process):
        self.processes.append(process)
        self.callback(process.kill)
        return process
