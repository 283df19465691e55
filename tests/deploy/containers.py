"""Runs a container's own command and environment as a local process.

Only what a container would isolate is changed: paths move under a folder that holds the mounts
as links, ports become free ones, and the names of services become 127.0.0.1.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import redis

from batchwell_service.cli.figures import write_figure_set
from tests.harness.processes import BATCHWELL, ROOT, Process, environment, free_port, wait_until


def program(name):
    found = shutil.which(name)
    assert found, f"this test needs {name} on PATH"
    return found


def image_instructions(word):
    """The arguments of each such instruction in the Dockerfile's last stage."""
    stage = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "").rpartition("\nFROM ")[2]
    return re.findall(rf"^{word} (.*)", stage, re.MULTILINE)


def image_environment():
    pairs = (pair.split("=", 1) for line in image_instructions("ENV") for pair in shlex.split(line))
    return {name: value for name, value in pairs if name != "PATH"}


class Engine:
    def __init__(self, fleet):
        self.fleet, self.folder = fleet, fleet.folder
        self.ports = {number: free_port() for number in (6379, 8080, 9090, 50051)}
        self.demo = write_figure_set(self.folder / "demo", photos=16).parent

    def redis(self, command, password=None):
        assert command[0] == "redis-server"
        where = ["--port", self.ports[6379], "--bind", "127.0.0.1"]
        process = self.start("redis", [program("redis-server"), *command[1:], *where])
        process.await_log("Ready to accept connections")
        process.client = redis.Redis("127.0.0.1", self.ports[6379], password=password, protocol=2)
        return process

    def batchwell(self, arguments, variables, mounts):
        """`mounts` maps a path in the container to one here."""
        assert image_instructions("ENTRYPOINT") == ['["batchwell"]']
        root = self.folder / f"root-{len(self.fleet.processes)}"
        in_image = {
            "/opt/batchwell/demo": self.demo,
            "/opt/batchwell/healthcheck.py": ROOT / "docker/healthcheck.py",
        }
        for target, source in sorted((in_image | mounts).items()):
            link = Path(os.path.normpath(f"{root}/{target}"))
            if not link.exists():  # a file inside a folder that is mounted already
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(source)

        def moved(text):
            if text.startswith(("/", "./")):
                return os.path.normpath(f"{root}/{text}")
            return re.sub(r"[\w-]*redis:6379$", f"127.0.0.1:{self.ports[6379]}", text)

        variables = {name: moved(text) for name, text in (image_environment() | variables).items()}
        if "BATCHWELL_PROBE_PORT" in variables:
            variables["BATCHWELL_PROBE_PORT"] = str(free_port())
        variables["BATCHWELL_GRPC_PORT"] = str(self.ports[50051])
        variables["BATCHWELL_HTTP_PORT"] = str(self.ports[8080])
        process = self.start(arguments[0], [*BATCHWELL, *map(moved, arguments)], **variables)
        process.moved = moved
        return process

    def start(self, name, command, **variables):
        process = Process(
            command, self.folder / f"{name}-{len(self.fleet.processes)}.log", **variables
        )
        self.fleet.processes.append(process)
        self.fleet.callback(process.kill)
        return process

    def is_healthy(self, process, test):
        assert test[:2] == ["CMD", "python"]
        command = [sys.executable, *map(process.moved, test[2:])]
        result = subprocess.run(command, env=environment(**process.variables), capture_output=True)
        assert result.returncode in (0, 1) and b"Traceback" not in result.stderr, result.stderr
        return result.returncode == 0

    def await_health(self, process, test):
        process.await_log(r"ready (at|with)")
        wait_until(lambda: self.is_healthy(process, test), "the health check to pass")
