"""The manifests in docker/kubernetes. No cluster is needed."""

import re

import httpx
import pytest
import yaml

import batchwell
from batchwell import Loader
from batchwell_service.app.lifecycle import DRAIN_SECONDS
from batchwell_service.base.sizes import bytes_in
from tests.deploy.containers import Engine
from tests.harness.batches import digests, undisturbed
from tests.harness.processes import ROOT

pytestmark = pytest.mark.slow

OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each
    for path in sorted((ROOT / "docker/kubernetes").rglob("*.yaml"))
    for each in yaml.safe_load_all(path.read_text())
}
SECRET = {"token": "open-sesame", "redis-password": "0123abcd"}


def template(component):
    return OBJECTS["Deployment", f"batchwell-{component}"]["spec"]["template"]


def container(component):
    (only,) = template(component)["spec"]["containers"]
    return only


def started_with(component):
    """The arguments and the environment, as a kubelet fills them in."""
    variables = {}

    def expanded(text):
        return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)

    for entry in container(component)["env"]:
        source = entry.get("valueFrom", {})
        if "secretKeyRef" in source:
            variables[entry["name"]] = SECRET[source["secretKeyRef"]["key"]]
        elif "resourceFieldRef" in source:
            group, name = source["resourceFieldRef"]["resource"].split(".")
            variables[entry["name"]] = container(component)["resources"][group][name]
        else:
            variables[entry["name"]] = expanded(entry["value"])
    words = [*container(component).get("command", ()), *container(component)["args"]]
    return list(map(expanded, words)), variables


@pytest.mark.parametrize("release", ["1.28", "1.37"])
def test_the_manifests_fit_the_schemas(release):
    from kubernetes_validate import ValidationError, validate

    assert {validate(each, release, strict=True) for each in OBJECTS.values()} == {release}
    with pytest.raises(ValidationError):
        validate(OBJECTS["Service", "batchwell"] | {"spec": {"prots": []}}, release, strict=True)


@pytest.mark.parametrize(
    ("name", "component"), [("batchwell", "gateway"), ("batchwell-redis", "redis")]
)
def test_a_service_finds_its_pods_and_ports(name, component):
    service = OBJECTS["Service", name]["spec"]
    assert service["selector"] == template(component)["metadata"]["labels"]
    assert service.get("type", "ClusterIP") == "ClusterIP"
    assert (service.get("clusterIP") == "None") == (component == "gateway")
    offered = {port["name"]: port["containerPort"] for port in container(component)["ports"]}
    assert {port["targetPort"]: port["port"] for port in service["ports"]} == offered


@pytest.mark.parametrize("component", ["gateway", "worker"])
def test_an_autoscaler_owns_the_pods_and_lets_their_workers_finish(component):
    scaler = OBJECTS["HorizontalPodAutoscaler", f"batchwell-{component}"]["spec"]
    pods = OBJECTS[scaler["scaleTargetRef"]["kind"], scaler["scaleTargetRef"]["name"]]["spec"]
    assert "replicas" not in pods and pods["template"] == template(component)
    assert scaler["metrics"][0]["resource"]["name"] in container(component)["resources"]["requests"]
    assert template(component)["spec"]["terminationGracePeriodSeconds"] > DRAIN_SECONDS + 5


def test_the_pods_own_commands_stream_and_pass_their_probes(fleet, monkeypatch):
    engine, folders = Engine(fleet), {}
    for name, text in OBJECTS["ConfigMap", "batchwell"]["data"].items():
        folders["config"] = engine.folder / "config"
        folders["config"].mkdir()
        (folders["config"] / name).write_text(text)
    redis = engine.redis(started_with("redis")[0], SECRET["redis-password"])
    pods, folders["indexes"] = {}, engine.folder / "indexes"  # a claim that the pods share
    folders["indexes"].mkdir()
    for component in ("gateway", "worker"):
        mounts = {}
        for mount in container(component)["volumeMounts"]:
            empty = engine.folder / component / mount["name"]
            empty.mkdir(parents=True)
            mounts[mount["mountPath"]] = folders.get(mount["name"], empty)
        pods[component] = engine.batchwell(*started_with(component), mounts)
        pods[component].await_log(r"ready (at|with)")

    for component, pod in pods.items():
        ports = {port["name"]: port["containerPort"] for port in container(component)["ports"]}
        wanted = started_with(component)[1].get("BATCHWELL_PROBE_PORT", "8080")
        port = pod.variables.get("BATCHWELL_PROBE_PORT", engine.ports[8080])
        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            probe = container(component)[kind]["httpGet"]
            assert ports[probe["port"]] == int(wanted)
            url = f"http://127.0.0.1:{port}{probe['path']}"
            assert httpx.get(url, trust_env=False, timeout=30).status_code == 200

    monkeypatch.setenv("BATCHWELL_DEMO", str(engine.demo))
    address = f"grpc://127.0.0.1:{engine.ports[50051]}"
    with Loader(address, "pose", 8, token=SECRET["token"]) as loader:
        assert digests(loader) == digests(
            undisturbed(folders["config"] / "pipelines.yaml", "pose", 8)
        )
    with pytest.raises(batchwell.Error, match="token is missing or wrong"):
        len(Loader(address, "pose", 8))
    assert "with 4 local workers" in pods["gateway"].log
    assert "ready with 2 workers" in pods["worker"].log and "takes the index" in pods["worker"].log
    assert not any(secret in pod.log for pod in pods.values() for secret in SECRET.values())
    gateways = OBJECTS["HorizontalPodAutoscaler", "batchwell-gateway"]["spec"]["maxReplicas"]
    budget = bytes_in(pods["gateway"].variables["BATCHWELL_BUDGET"])
    assert int(redis.client.config_get()["maxmemory"]) >= 2 * gateways * budget
