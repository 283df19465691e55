"""What buckets and web servers do besides serving files: throttle, expire keys, omit lengths."""

import json
import logging
import re
import sys
import threading
import time

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.data.storage import aws, connection
from tests.harness.image_sets import column, open_source, png, sizes_of, tar_bytes, write_files
from tests.harness.processes import free_port, wait_until
from tests.harness.storage import KEY, SECRET, WebServer, s3_error, use_endpoint

IMAGES = {f"{kind}/{n} +.png": png(n, 8 + n) for n, kind in enumerate(["cat", "dog"] * 3)}
LISTED = "\n".join(json.dumps({"file_name": name, "label": 1}) for name in IMAGES).encode()
URL = "s3://b/set"


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    with WebServer() as server:
        use_endpoint(monkeypatch, server.url)
        files = IMAGES | {"metadata.jsonl": LISTED, "0.tar": tar_bytes(IMAGES)}
        server.files = {f"b/set/{name}": content for name, content in files.items()}
        yield server


@pytest.fixture
def profile(server, tmp_path, monkeypatch):
    """Writes the default profile, which the environment's keys then make way for."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    def write(**settings):
        lines = (f"{key} = {value}\n" for key, value in settings.items())
        (tmp_path / "config").write_text("".join(["[default]\n", *lines]))

    return write


def signer(headers):
    """The key and the region."""
    return re.search(r"Credential=([^/]+)/\d+/([^/]+)/", headers["Authorization"]).groups()


def test_keys_are_renewed_before_they_expire(server, profile, tmp_path, monkeypatch):
    script = """
import datetime, json, time
end = time.time() + 55
stamp = datetime.datetime.fromtimestamp(end, datetime.UTC).isoformat()
print(json.dumps(dict(Version=1, AccessKeyId=str(end), SecretAccessKey="s", Expiration=stamp)))
"""
    write_files(tmp_path, {"login.py": script})
    profile(credential_process=f"{sys.executable} -S {tmp_path / 'login.py'}")
    monkeypatch.setattr(aws, "_LEAST_HOLD_SECONDS", 0.2)
    ends = []
    server.refusal = lambda headers: ends.append(float(signer(headers)[0]))
    source = open_source("tar", f"{URL}/0.tar")
    wait_until(lambda: source.read(0) and len(set(ends)) > 2, "new keys")
    assert len(set(ends)) < len(ends) and time.time() < ends[0]


def test_keys_that_a_login_tool_replaced_are_read_again(server, profile, monkeypatch):
    monkeypatch.setattr(aws, "_LEAST_HOLD_SECONDS", 0)
    profile(aws_access_key_id="old", aws_secret_access_key="s")
    source = open_source("tar", f"{URL}/0.tar")
    source.read(0)
    server.refusal = lambda headers: signer(headers)[0] == "old" and s3_error(400, "ExpiredToken")
    with pytest.raises(OSError, match=r"0\.tar: 400 .*ExpiredToken: Said the server.*credentials"):
        source.read(0)
    profile(aws_access_key_id="new", aws_secret_access_key="s")
    assert source.read(0) == png(0, 8)


def test_a_lack_of_keys_names_the_ways_to_get_some(server, profile):
    profile(region="eu-west-1")
    with pytest.raises(OSError, match=r"no credentials.*AWS_SKIP_SIGNATURE"):
        open_source("folder", URL)
    assert server.requests == []


@pytest.mark.parametrize(
    ("variables", "region"),
    [
        ({"AWS_REGION": "eu-west-1", "AWS_DEFAULT_REGION": "eu-west-2"}, "eu-west-1"),
        ({"AWS_DEFAULT_REGION": "eu-west-2"}, "eu-west-2"),
        ({}, "eu-west-3"),
        ({"AWS_ACCESS_KEY_ID": "k", "AWS_SECRET_ACCESS_KEY": "s"}, "eu-west-3"),
    ],
)
def test_the_region_is_chosen_as_by_the_aws_cli(server, profile, monkeypatch, variables, region):
    profile(aws_access_key_id="k", aws_secret_access_key="s", region="eu-west-3")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    seen = set()
    server.refusal = lambda headers: seen.add(signer(headers)[1])
    open_source("tar", f"{URL}/0.tar")
    assert seen == {region}


@pytest.mark.parametrize(
    ("kind", "path", "answer", "message"),
    [
        ("folder", "", s3_error(404, "NoSuchBucket"), "NoSuchBucket"),
        ("tar", "/0.tar", s3_error(403, "InvalidObjectState"), "403 .*InvalidObjectState"),
        ("folder", "", s3_error(301, "Moved", x_amz_bucket_region="r-1"), "AWS_REGION=r-1"),
        ("folder", "", (200, {}, b"<html>Log in</html>"), "not a whole listing"),
    ],
)
def test_an_error_keeps_the_services_own_code(server, kind, path, answer, message):
    server.refusal = lambda headers: answer
    with pytest.raises(OSError, match=f"{URL}.*{message}"):
        open_source(kind, URL + path)


def test_a_google_account_gets_tokens_and_renews_them(server, monkeypatch):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"client_email": "a@example.test", "private_key": key.decode()}
    account["token_uri"] = f"{server.url}/token"
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.delenv("GOOGLE_SKIP_SIGNATURE")
    seen = []
    server.refusal = lambda headers: seen.append(headers["Authorization"])
    server.files["token"] = b'{"access_token": "brief", "expires_in": 10}'
    source = open_source("tar", "gs://b/set/0.tar")
    source.read(0)
    assert seen[-1] == "Bearer brief"
    server.files["token"] = b'{"access_token": "lasting", "expires_in": 3600}'
    source.read(0), source.read(1)
    assert seen[-3:] == [None, "Bearer lasting", "Bearer lasting"]


@pytest.mark.parametrize("victim", ["b/", "b/set/dog/3 +.png"])
def test_a_scan_waits_as_long_as_it_is_asked_to(server, victim):
    times = []

    def before(name):
        if name == victim:
            times.append(time.monotonic())
            return len(times) == 1 and s3_error(503, "SlowDown", Retry_After=1)
        return None

    server.before = before
    assert sizes_of(open_source("folder", URL)).all()
    assert len(times) == 2 + victim.endswith("png")  # a picture is read again for the checksum
    assert times[1] - times[0] >= 1


def test_a_scan_outlasts_a_long_run_of_faults(server, monkeypatch):
    monkeypatch.setattr(connection, "_LONGEST_PAUSE", 0.03)
    faults = iter(
        [503, 500, 429, 408, (200, {"Content-Length": 9, "Connection": "close"}, b"")] * 8
    )
    server.before = lambda name: name.endswith("3 +.png") and next(faults, None)
    assert sizes_of(open_source("folder", URL)).all()
    assert next(faults, None) is None


def test_a_scan_that_gives_up_leaves_no_thread_waiting(server):
    is_waiting = threading.Event()

    def before(name):
        if name.endswith("2 +.png"):
            is_waiting.set()
            return 503
        return name.endswith("0 +.png") and is_waiting.wait(20) and 403

    server.before = before
    with pytest.raises(OSError, match="403"):
        open_source("folder", URL)
    threads = [each for each in threading.enumerate() if each.name.startswith("batchwell-scan")]
    wait_until(lambda: not any(each.is_alive() for each in threads), "the threads' end")


def test_an_address_that_never_answers_is_not_waited_for(server, monkeypatch):
    monkeypatch.setattr(connection, "SCAN_PATIENCE", 1e9)
    with pytest.raises(OSError, match="refused"):
        open_source("tar", f"http://127.0.0.1:{free_port()}/0.tar")


@pytest.mark.parametrize("encodes_keys", [True, False])
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_keys_that_are_no_paths_are_passed_over(server, caplog, scheme, encodes_keys):
    clean = open_source("folder", URL).index.content
    odd = ["logs//run.log", "Icon\r", "cat/Icon\r", "x/\x01", "/a", "../b.png", "cat//c.png"]
    server.files |= {f"b/set/{name}": png() for name in odd}
    server.encodes_keys, server.page_size = encodes_keys, 4
    with caplog.at_level(logging.WARNING, "batchwell"):
        assert open_source("folder", f"{scheme}://b/set").index.content == clean
    assert f"1 images or shards in {scheme}://b/set, such as 'set/cat//c.png'" in caplog.text
    assert len(open_source("tar", f"{scheme}://b/set")) == len(IMAGES)


@pytest.mark.parametrize(
    ("framing", "has_ranges"),
    [("chunks", True), ("chunks", False), ("closing", True), ("closing", False), ("gzip", False)],
)
def test_a_web_server_need_not_send_a_length(server, tmp_path, framing, has_ranges):
    server.framing, server.has_ranges, server.has_tags = framing, has_ranges, has_ranges
    server.files["b/set/cat/0 +.png"] = b""
    root = write_files(tmp_path, server.files)
    for kind, path in [("folder", "b/set"), ("tar", "b/set/0.tar")][: 1 + has_ranges]:
        remote, local = open_source(kind, f"{server.url}/{path}"), open_source(kind, root / path)
        assert remote.index.content == local.index.content
        assert [remote.read(n) for n in range(6)] == [local.read(n) for n in range(6)]


def test_an_answer_that_is_broken_off_is_an_outage_and_no_change(server):
    server.framing, server.has_tags = "closing", False
    source = open_source("folder", f"{server.url}/b/set")
    faults = iter([(200, {}, png(0, 8)[:50])])
    server.before = lambda name: next(faults, None)
    with pytest.raises(OSError, match="cut short"):
        source.read(0)
    server.files["b/set/cat/0 +.png"] = b"short"
    with pytest.raises(Changed):
        source.read(0)


def test_edited_metadata_is_read_again_from_a_server_without_tags(server):
    server.has_tags = False
    assert set(column(open_source("folder", f"{server.url}/b/set"), "label")) == {1}
    server.files["b/set/metadata.jsonl"] = LISTED.replace(b": 1}", b": 2}")
    assert set(column(open_source("folder", f"{server.url}/b/set"), "label")) == {2}


def test_a_password_goes_to_its_own_server_and_not_where_that_redirects(server):
    with WebServer() as front:
        logins = {front: set(), server: set()}
        server.refusal = lambda headers: logins[server].add(headers["Authorization"])
        front.refusal = lambda headers: (
            logins[front].add(headers["Authorization"])
            or (302, {"Location": f"{server.url}/b/set/0.tar"}, b"")
        )
        source = open_source("tar", front.url.replace("://", "://me:p%40ss@") + "/0.tar")
        assert source.read(1) == png(1, 9)
    assert logins == {front: {"Basic bWU6cEBzcw=="}, server: {None}}


def test_a_proxy_is_used_unless_the_address_is_exempt(server, monkeypatch):
    for name in ("http_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", server.url)
    url = f"http://127.0.0.1:{free_port()}/b/set/0.tar"
    assert len(open_source("tar", url)) == len(IMAGES)
    assert {path for _, path in server.requests} == {url}
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    with pytest.raises(OSError, match="refused"):
        open_source("tar", url)


@pytest.mark.parametrize(
    "address", ["http://a..b:1", "http://[::1", "http://127.0.0.1:x", "http:///"]
)
def test_an_impossible_address_is_refused(server, address):
    with pytest.raises(InvalidInput, match="valid address"):
        open_source("folder", address)


@pytest.mark.parametrize("code", ["RequestTimeout", "ThrottlingException", "RequestLimitExceeded"])
def test_a_passing_fault_with_status_400_is_waited_out(server, code):
    faults = iter([s3_error(400, code)] * 2)
    server.before = lambda name: next(faults, None)
    assert len(open_source("folder", URL)) == len(IMAGES)


def test_a_buckets_folder_markers_are_folders(server, tmp_path):
    server.files = {f"b/set/{name}": data for name, data in (IMAGES | {"cow/.keep": b""}).items()}
    root = write_files(tmp_path, server.files) / "b/set"
    for marker in ("", "ant/", "cat/", "cat/d.png/", "cat/e.tar/"):
        (root / marker).mkdir(exist_ok=True)
        server.files[f"b/set/{marker}"] = b""
    remote = open_source("folder", URL)
    assert remote.index.content == open_source("folder", root).index.content
    assert column(remote, "label") == [1] * 3 + [3] * 3
    server.files["b/set/0.tar"] = tar_bytes(IMAGES)
    assert len(open_source("tar", URL)) == 6


@pytest.mark.parametrize(
    "url",
    ["https://S3.example.test:443/b/%C3%A9%20%2B.png", "http://[::1]:9/b/?p=a%2F&a-b=1&a=&z"],
)
def test_a_request_is_signed_as_botocore_signs_it(server, monkeypatch, url):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    headers = aws.AwsEndpoint("b").authorize("GET", url)
    signature = headers.pop("Authorization").rpartition("=")[2]
    assert headers["x-amz-security-token"] == "token"
    request = AWSRequest("GET", url, {k: v for k, v in headers.items() if k != "host"})
    request.context["timestamp"] = headers["x-amz-date"]
    auth = S3SigV4Auth(Credentials(KEY, SECRET, "token"), "s3", "us-east-1")
    text = auth.string_to_sign(request, auth.canonical_request(request))
    assert signature == auth.signature(text, request)
