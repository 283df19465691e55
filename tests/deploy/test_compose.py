"""docker-compose.yml, as the real Compose reads it. No Docker engine is needed."""

import json
import os
import re
import shutil
import signal
import subprocess

import httpx
import pytest

import batchwell
from batchwell import Loader
from batchwell_service.app.lifecycle import DRAIN_SECONDS
from batchwell_service.base.machine import usable_cores
from batchwell_service.base.sizes import bytes_in
from tests.deploy.containers import Engine, image_instructions, program
from tests.harness.batches import digests, undisturbed
from tests.harness.certificates import write_certificate
from tests.harness.processes import ROOT, run_batchwell, wait_until

pytestmark = pytest.mark.slow

TOKEN = "s3same\"'#:${x}\\"  # whatever YAML or Compose might read as their own


def compose(*flags, env_file=os.devnull, **variables):
    command = [program("docker-compose"), "--env-file", env_file, *flags]
    result = subprocess.run(
        [*command, "config", "--format", "json"],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={name: str(value) for name, value in variables.items()}
        | {"COMPOSE_FILE": "docker-compose.yml"},
    )
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout.replace("$$", "$"))


def published(project):
    return {
        (name, port["target"]): port["host_ip"]
        for name, service in project["services"].items()
        for port in service.get("ports", ())
    }


class Stack(Engine):
    def __init__(self, fleet, **variables):
        super().__init__(fleet)
        self.project = compose("--profile", "prometheus", **variables)
        self.services = self.project["services"]
        self.grpc = f"127.0.0.1:{self.ports[50051]}"
        self.http = f"127.0.0.1:{self.ports[8080]}"

    def run(self, name):
        service, mounts = self.services[name], {}
        for volume in service["volumes"]:
            mounts[volume["target"]] = self.folder / volume["source"]
            if volume["type"] == "volume":
                mounts[volume["target"]].mkdir(exist_ok=True)
        process = self.batchwell(service["command"], service["environment"], mounts)
        process.check = service["healthcheck"]["test"]
        return process

    def up(self):
        self.broker = self.redis(self.services["redis"]["command"])
        assert self.services["worker"]["deploy"]["replicas"] == 0
        self.gateway, self.workers = self.run("gateway"), []
        self.await_health(self.gateway, self.gateway.check)
        return self

    def scraped_workers(self):
        """Starts Prometheus, and returns what it has learnt from the gateway."""
        service, address = self.services["prometheus"], f"127.0.0.1:{self.ports[9090]}"
        (config,) = service["configs"]
        content = self.project["configs"][config["source"]]["content"]
        (self.folder / "prometheus.yml").write_text(content.replace("gateway:8080", self.http))
        flags = [
            flag.replace(config["target"], "prometheus.yml").replace("=/prometheus", "=tsdb")
            for flag in service["command"]
        ]
        command = [program("prometheus"), *flags, f"--web.listen-address={address}"]
        self.start("prometheus", command).await_log("ready to receive web requests")
        _, name, *check = service["healthcheck"]["test"]
        check = [word.replace("127.0.0.1:9090", address) for word in check]
        subprocess.run([program(name), *check], check=True, env={})
        query = f"http://{address}/api/v1/query?query=batchwell_workers"
        found = wait_until(lambda: httpx.get(query, trust_env=False).json()["data"]["result"])
        return int(found[0]["value"][1])


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"BATCHWELL_TOKEN": ""},
        {"BATCHWELL_HOST": "0.0.0.0"},
        {"BATCHWELL_HOST": "0.0.0.0", "BATCHWELL_TOKEN": "", "BATCHWELL_ALLOW_ANONYMOUS": "1"},
    ],
)
def test_without_a_token_every_port_is_on_loopback(variables):
    ports = [("gateway", 50051), ("gateway", 8080), ("prometheus", 9090)]
    project = compose("--profile", "prometheus", **variables)
    assert published(project) == dict.fromkeys(ports, "127.0.0.1")


@pytest.mark.parametrize(("line", "host"), [("", "0.0.0.0"), ("BATCHWELL_HOST=::1", "::1")])
def test_a_token_opens_only_the_gateway_and_ends_anonymous_access(tmp_path, line, host):
    (tmp_path / ".env").write_text(f"BATCHWELL_TOKEN=sesame\nBATCHWELL_ALLOW_ANONYMOUS=1\n{line}")
    project = compose("--profile", "prometheus", env_file=tmp_path / ".env")
    assert published(project) == {
        ("gateway", 50051): host,
        ("gateway", 8080): host,
        ("prometheus", 9090): "127.0.0.1",
    }
    variables = project["services"]["gateway"]["environment"]
    assert variables["BATCHWELL_TOKEN"] == "sesame" and "BATCHWELL_ALLOW_ANONYMOUS" not in variables


def test_a_blank_token_stops_the_gateway(fleet):
    gateway = Stack(fleet, BATCHWELL_TOKEN=" ").run("gateway")
    assert gateway.popen.wait() == 1 and "error: --token must be" in gateway.log


def test_every_service_is_watched_and_confined():
    project = compose("--profile", "prometheus")
    services = project["services"]
    assert set(compose()["services"]) == {"gateway", "worker", "redis"}
    for service in services.values():
        assert service["restart"] == "unless-stopped" and service["healthcheck"]["test"]
    assert all(project["networks"][name]["internal"] for name in services["redis"]["networks"])
    for service in (services["gateway"], services["worker"]):
        assert [service["user"]] == image_instructions("USER") == ["10001:10001"]
        assert all(each["read_only"] for each in service["volumes"] if each["type"] == "bind")
        assert int(service["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS + 5
        assert set(services["redis"]["networks"]) <= set(service["networks"])
        assert (ROOT / service["build"]["dockerfile"]).is_file()
    assert "container_name" not in services["worker"]  # it would forbid --scale


@pytest.mark.timeout(600)
def test_the_demo_streams_scales_and_stops(fleet, monkeypatch):
    stack = Stack(fleet).up()
    monkeypatch.setenv("BATCHWELL_DEMO", str(stack.demo))
    for name in ("pose", "people", "photos"):
        expected = digests(undisturbed(ROOT / "docker/demo/pipelines.yaml", name, 8))
        for address in (f"grpc://{stack.grpc}", f"http://{stack.http}"):
            with Loader(address, name, 8) as loader:
                assert digests(loader) == expected

    settings = stack.broker.client.config_get()
    assert (settings["save"], settings["appendonly"]) == ("", "no")
    budget = bytes_in(stack.gateway.variables["BATCHWELL_BUDGET"])

    def status():
        return httpx.get(f"http://{stack.http}/v1/status", trust_env=False).json()

    assert int(settings["maxmemory"]) >= 2 * budget == 2 * status()["budget_bytes"]
    stack.workers.append(stack.run("worker"))
    processes = usable_cores() + 1
    wait_until(lambda: [each["workers"] for each in status()["pipelines"]] == [processes] * 3)
    assert stack.scraped_workers() == processes

    assert (
        "1 gateway and 1 worker answered" in run_batchwell("reload", f"grpc://{stack.grpc}").stdout
    )

    stack.broker.kill()
    wait_until(lambda: not stack.is_healthy(stack.workers[0], stack.workers[0].check))
    wait_until(lambda: status()["broker"]["problem"])
    assert stack.is_healthy(stack.gateway, stack.gateway.check)  # its own workers go on
    stack.broker.start()
    for process in (stack.gateway, *stack.workers):
        stack.await_health(process, process.check)
        process.popen.send_signal(signal.SIGTERM)
        assert process.popen.wait() == 0 and "Traceback" not in process.log
        assert not stack.is_healthy(process, process.check)


def test_own_data_with_a_token_and_tls(fleet, figures, tmp_path, monkeypatch):
    data, file = tmp_path / "sets/my figures", tmp_path / "project/mine.yaml"
    shutil.copytree(figures, data)
    file.parent.mkdir()
    text = (data / "pipelines.yaml").read_text()
    file.write_text(re.sub(r"(annotations|images): ", r"\1: ../sets/my figures/", text))
    before = {path: path.stat().st_mtime_ns for path in (data, *data.rglob("*"))}
    certificate = write_certificate(tmp_path)
    stack = Stack(
        fleet,
        BATCHWELL_DATA=data,
        BATCHWELL_PIPELINES=file,
        BATCHWELL_TOKEN=TOKEN,
        BATCHWELL_TLS_CERT=certificate.cert,
        BATCHWELL_TLS_KEY=certificate.key,
        BATCHWELL_WORKERS=1,
        BATCHWELL_GATEWAYS=2,
    ).up()
    monkeypatch.setenv("BATCHWELL_TLS_CA", str(certificate.authority))
    for address in (f"grpcs://{stack.grpc}", f"https://{stack.http}"):
        with Loader(address, "pose", 8, token=TOKEN) as loader:
            assert digests(loader) == digests(undisturbed(file, "pose", 8))
        with pytest.raises(batchwell.Error, match="token is missing or wrong"):
            len(Loader(address, "pose", 8))
    assert stack.scraped_workers() == 1
    assert {path: path.stat().st_mtime_ns for path in (data, *data.rglob("*"))} == before
    assert not any("s3same" in process.log for process in fleet.processes)


def test_several_machines_may_share_a_redis_and_an_index_store():
    url, store = "redis://:secret@redis-host:6379", "s3://bucket/indexes"
    services = compose(BATCHWELL_SHARED_REDIS=url, BATCHWELL_INDEX_STORE=store)["services"]
    for name in ("gateway", "worker"):
        variables = services[name]["environment"]
        assert (variables["BATCHWELL_REDIS"], variables["BATCHWELL_INDEX_STORE"]) == (url, store)


def test_a_data_folder_alone_brings_its_pipelines_file():
    worker = compose(BATCHWELL_DATA="./sets/coco")["services"]["worker"]
    mounts = {os.path.normpath(each["target"]): each["source"] for each in worker["volumes"]}
    assert image_instructions("WORKDIR") == ["/"]
    file = os.path.normpath("/" + worker["command"][1])
    assert file == "/sets/coco/pipelines.yaml" and file not in mounts  # or edits would not show
    assert mounts["/sets/coco"] == f"{ROOT}/sets/coco"


def test_the_override_file_in_the_docs_adds_to_both_services(tmp_path):
    (snippet,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    (tmp_path / "override.yml").write_text(snippet)
    files = ["-f", "docker-compose.yml", "-f", tmp_path / "override.yml"]
    project = compose(*files, AWS_ACCESS_KEY_ID="dummy")
    for name in ("gateway", "worker"):
        service = project["services"][name]
        assert service["environment"]["AWS_ACCESS_KEY_ID"] == "dummy"
        assert {"/cache", "/home/me/project"} <= {each["target"] for each in service["volumes"]}
    assert set(published(project).values()) == {"127.0.0.1"}
