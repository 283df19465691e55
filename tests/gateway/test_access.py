"""The token, TLS, and the refusal to open the data by accident."""

import json
import shutil
import ssl
import subprocess

import grpc
import httpx
import pytest

import batchwell
from batchwell import Loader
from batchwell._transport.trust import grpc_roots
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.wire.errors import InvalidInput
from batchwell_service.gateway.access import Access
from tests.deploy.containers import image_environment, program
from tests.harness.batches import digests, undisturbed
from tests.harness.certificates import write_certificate
from tests.harness.processes import run_batchwell, wait_until
from tests.harness.proxy import Proxy

TOKEN = "open-sesame"
WRONG = [None, "", "Bearer", "Bearer open-sesam", f"Bearer {TOKEN}e", TOKEN, f"Basic {TOKEN}"]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def guarded(toys, module_fleet, certificate):
    flags = ("--tls-cert", certificate.cert, "--tls-key", certificate.key)
    # With a newline, as a secret that was read from a file has.
    gateway = module_fleet.gateway(toys.file, None, 1, *flags, BATCHWELL_TOKEN=f"{TOKEN}\n")
    gateway.secure = {
        "grpc": gateway.grpc.replace(":", "s:", 1),
        "http": gateway.http.replace(":", "s:", 1),
    }
    return gateway


@pytest.fixture
def trusted(certificate, monkeypatch):
    monkeypatch.setenv("BATCHWELL_TLS_CA", str(certificate.authority))


@pytest.fixture
def https(guarded, certificate):
    trust = ssl.create_default_context(cafile=certificate.authority)
    address = guarded.secure["http"]
    with httpx.Client(base_url=address, verify=trust, trust_env=False, timeout=30) as client:
        yield client


@pytest.mark.parametrize("port", ["grpc", "http"])
def test_tls_and_the_token_guard_both_ports(toys, guarded, trusted, port):
    with Loader(guarded.secure[port], "toy", 4, token=TOKEN) as loader:
        assert digests(loader) == digests(undisturbed(toys.file, "toy", 4))
    for token in (None, "open-sesam"):
        with pytest.raises(batchwell.Error, match="BATCHWELL_TOKEN"):
            len(Loader(guarded.secure[port], "toy", 4, token=token))


@pytest.mark.parametrize("store", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_both_ports_trust_the_systems_store(guarded, certificate, monkeypatch, tmp_path, store):
    place = shutil.copy(certificate.authority, tmp_path)
    if store == "SSL_CERT_DIR":
        subprocess.run([program("openssl"), "rehash", tmp_path], check=True)
        place = f"{tmp_path / 'none'}:{tmp_path}"
    monkeypatch.setenv(store, place)
    for address in guarded.secure.values():
        with Loader(address, "toy", 4, token=TOKEN, timeout=20) as loader:
            assert len(loader.peek()["index"]) == 4
    monkeypatch.setenv("BATCHWELL_TLS_CA", str(write_certificate(tmp_path).authority))
    assert certificate.authority.read_bytes().strip() not in grpc_roots()


@pytest.mark.parametrize("port", ["grpc", "http"])
def test_a_file_of_authorities_that_holds_none_is_named(guarded, monkeypatch, port):
    for file in (__file__, "missing.pem"):
        monkeypatch.setenv("BATCHWELL_TLS_CA", file)
        with pytest.raises(InvalidInput, match="BATCHWELL_TLS_CA names no certificate file"):
            len(Loader(guarded.secure[port], "toy", 4))


def test_with_tls_a_damaged_stream_reopens_and_its_reports_arrive(toys, guarded, trusted, https):
    def has_reported():
        status = https.get("/v1/status", headers={"authorization": f"Bearer {TOKEN}"}).json()
        return any(each["batch_size"] == 3 and each["name"] for each in status["trainers"])

    large = {"options": {"size": 500_000}}
    with (
        Proxy(guarded.grpc_port) as proxy,
        Loader(f"grpcs://127.0.0.1:{proxy.port}", "toy", 3, token=TOKEN, **large) as loader,
    ):
        proxy.arm("damage", 2_500_000)
        batches = loader.forever()
        assert digests(batches, 7) == digests(undisturbed(toys.file, "toy", 3, **large), 7)
        assert proxy.struck.is_set()
        wait_until(lambda: next(batches) and has_reported(), "a report")


@pytest.mark.parametrize("port", ["grpc", "http"])
def test_neither_plain_text_nor_an_unknown_certificate_gets_through(guarded, port):
    with pytest.raises(batchwell.Error, match="exactly if it has TLS"):
        len(Loader(getattr(guarded, port), "toy", 4, token=TOKEN, timeout=1))
    with pytest.raises(batchwell.Error, match="certificate must name this host, and come from"):
        len(Loader(guarded.secure[port], "toy", 4, token=TOKEN, timeout=3))


def test_only_the_probes_answer_without_the_token(https):
    assert [https.get(route).status_code for route in ("/healthz", "/readyz")] == [200, 200]
    routes = [("GET", f"/v1/{name}") for name in ("pipelines", "status", "preview")]
    routes += [("POST", f"/v1/{name}") for name in ("describe", "stream", "report")]
    for method, route in [*routes, ("GET", "/metrics")]:
        for header in WRONG:
            headers = {} if header is None else {"authorization": header}
            assert https.request(method, route, headers=headers).status_code == 401
    assert https.get("/metrics", params={"token": TOKEN}).status_code == 401
    assert https.get("/metrics", headers={"authorization": b"Bearer \xff"}).status_code == 401


@pytest.mark.parametrize("method", pb.DESCRIPTOR.services_by_name["Batchwell"].methods_by_name)
def test_every_grpc_method_wants_the_token(guarded, certificate, method):
    credentials = grpc.ssl_channel_credentials(certificate.authority.read_bytes())
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{guarded.grpc_port}", credentials, options) as channel:
        call = channel.unary_stream(f"/batchwell.v1.Batchwell/{method}")
        for header in WRONG:
            with pytest.raises(grpc.RpcError) as refusal:
                next(call(b"", metadata=[] if header is None else [("authorization", header)]))
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_the_token_is_written_nowhere(toys, guarded, trusted, https):
    texts, headers = [], {"authorization": f"Bearer {TOKEN}"}
    for address in guarded.secure.values():
        with Loader(address, "toy", 4, token=TOKEN) as loader:
            next(iter(loader))
            texts += [repr(loader), json.dumps(loader.state_dict()), repr(loader.meta)]
            for route in ("/metrics", "/v1/status", "/v1/pipelines"):
                texts.append(https.get(route, headers=headers).raise_for_status().text)
        failing = {"token": TOKEN, "options": {"faults": {"0": "raise"}}}
        for arguments in (failing, {"token": f"{TOKEN}!"}):
            with pytest.raises(batchwell.Error) as failure:
                list(Loader(address, "toy", 4, **arguments))
            texts.append(str(failure.value))
    for words in (
        ["serve", "--help"],
        ["serve", toys.file, "--token", "open sesame"],
        ["serve", toys.file, f"--tokne={TOKEN}"],
    ):
        result = run_batchwell(*words, BATCHWELL_TOKEN=TOKEN)
        texts.append(result.stdout + result.stderr)
    texts += [guarded.log, repr(Access(token=TOKEN))]
    assert [text for text in texts if "sesam" in text] == []


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "[::]", "192.0.2.1"])
def test_an_address_beyond_loopback_needs_a_token_or_consent(host, caplog):
    with pytest.raises(InvalidInput, match="set --token, or pass --allow-anonymous"):
        Access(host).check()
    Access(host, allow_anonymous=True).check()
    Access(host, TOKEN).check()
    assert "travel unencrypted" in caplog.text


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "set --token"),
        ({"BATCHWELL_TOKEN": "", "BATCHWELL_ALLOW_ANONYMOUS": ""}, "set --token"),
        ({"BATCHWELL_ALLOW_ANONYMOUS": "false"}, "set --token"),
        ({"BATCHWELL_TOKEN": " \n", "BATCHWELL_ALLOW_ANONYMOUS": "1"}, "--token must be"),
        ({"BATCHWELL_TOKEN": TOKEN, "BATCHWELL_TLS_CERT": __file__}, "give both"),
        (
            {"BATCHWELL_TOKEN": TOKEN, "BATCHWELL_TLS_CERT": __file__, "BATCHWELL_TLS_KEY": "none"},
            "give a PEM certificate",
        ),
    ],
)
def test_the_images_gateway_does_not_start_half_guarded(toys, variables, message):
    host = image_environment()["BATCHWELL_HOST"]
    assert "BATCHWELL_ALLOW_ANONYMOUS" not in image_environment()
    result = run_batchwell("serve", toys.file, BATCHWELL_HOST=host, **variables)
    assert result.returncode == 1 and message in result.stderr


def test_the_demo_runs_beside_a_real_gateways_settings(toys, certificate, tmp_path):
    settings = {"BATCHWELL_TLS_CERT": certificate.cert, "BATCHWELL_TLS_KEY": certificate.key}
    settings |= {"BATCHWELL_TOKEN": TOKEN, "BATCHWELL_HOST": "0.0.0.0"}
    words = ["demo", toys.file, "--batches=1", "--workers=1"]
    result = run_batchwell(*words, cwd=tmp_path, **settings)
    assert result.returncode == 0 and "from grpc://127.0.0.1" in result.stdout


def test_with_a_token_a_proxy_may_pass_on_any_host_and_origin(https):
    headers = {"host": "data.example", "origin": "https://data.example"}
    assert https.get("/", headers=headers).is_success
    assert https.get("/v1/status", headers=headers).status_code == 401
    assert https.get(
        "/v1/status", headers=headers | {"authorization": f"Bearer {TOKEN}"}
    ).is_success
