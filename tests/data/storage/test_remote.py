import json
import re
import shutil
import ssl
import subprocess
import sys
import threading

import pytest
import trustme

from batchwell import BadSample, Loader
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.data.reader import ReadLog
from batchwell_service.data.storage import ahead
from batchwell_service.pipeline import Blueprint, Pipeline
from batchwell_service.pipeline.config import NEWEST, read_pipelines
from tests.harness.batches import digests, open_pipeline, undisturbed
from tests.harness.image_sets import (
    column,
    image_entry,
    jpeg,
    open_source,
    png,
    sizes_of,
    tar_bytes,
    write_files,
)
from tests.harness.processes import environment, free_port, run_batchwell
from tests.harness.storage import BUCKET, KEY, SECRET, Seaweed, WebServer, use_endpoint
from tests.harness.toy import write_pipelines

NAMES = ["cat/a b.jpg", "cat/é#1%20+?.jpg", "cat/deep/c.jpg", "dog/d[1].jpg", "dog/e.jpg"]
IMAGES = {name: jpeg(n, 40 + n, orientation=6) for n, name in enumerate(NAMES)}
FOLDER = IMAGES | {"dog/e.txt": "a dog", "cat/._a.jpg": "junk", "dog/empty.jpg": ""}
SHARDS = {f"{n}.tar": tar_bytes(FOLDER | {f"{n}.png": png(n)}) for n in range(2)}


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    use_endpoint(monkeypatch, f"http://127.0.0.1:{free_port()}")


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    server = Seaweed(tmp_path_factory.mktemp("seaweed") / "data")
    try:
        yield server.ready()
    finally:
        server.kill()


@pytest.fixture
def s3(seaweed, monkeypatch):
    use_endpoint(monkeypatch, seaweed.url)
    return seaweed


@pytest.fixture
def web():
    with WebServer() as server:
        server.files = {"0.tar": tar_bytes({f"{n}.png": png(n) for n in range(8)})}
        yield server


def assert_alike(remote, local):
    assert remote.index.content == local.index.content
    assert remote.options.portable() == local.options.portable()
    items = list(range(len(local)))
    remote.read_ahead(items)
    assert list(map(remote.read, items)) == list(map(local.read, items))


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize(
    ("kind", "path"),
    [("folder", "set/"), ("tar", "shards"), ("tar", "shards/*.tar"), ("tar", "shards/{0..1}.tar")],
)
def test_a_bucket_equals_the_same_files_on_disk(s3, tmp_path, scheme, kind, path):
    """Google's XML API is S3's, so one server stands for both."""
    files = {f"set/{name}": content for name, content in FOLDER.items()} | {"set2/x.png": png()}
    files |= {f"shards/{name}": content for name, content in SHARDS.items()}
    s3.upload("alike", files, "public")
    remote = open_source(kind, f"{scheme}://public/alike/{path}")
    assert_alike(remote, open_source(kind, write_files(tmp_path, files) / path))


def test_worker_processes_stream_from_s3_what_they_would_from_disk(s3, tmp_path):
    write_files(tmp_path / "set", IMAGES)
    url = s3.upload("streamed", IMAGES)
    file = write_pipelines(
        tmp_path, s3=image_entry("folder", url), disk=image_entry("folder", "set")
    )
    with Loader(file, "s3", 2, workers=1) as loader:
        assert digests(loader) == digests(undisturbed(file, "disk", 2))
    queue = open_pipeline(file, "s3").queue
    file = write_pipelines(tmp_path, s3=image_entry("folder", "set"))
    assert open_pipeline(file, "s3").queue == queue


def test_a_bucket_holds_the_index_of_shards_for_all_machines(s3, tmp_path):
    file = write_pipelines(tmp_path, it=image_entry("tar", s3.upload("shared/shards", SHARDS)))
    store = f"s3://{BUCKET}/shared/an index+é"
    done = run_batchwell("index", file, "--index-store", store, "--cache-dir", tmp_path / "first")
    assert done.returncode == 0, done.stderr
    s3.upload("shared/shards", {"later.tar": SHARDS["0.tar"]})
    (spec,) = read_pipelines(file)
    joined = Pipeline.open(Blueprint(spec.with_store(store, NEWEST)), tmp_path / "second")
    assert f"version {joined.version}, published" in done.stdout
    assert joined.source.read(0) == IMAGES["cat/a b.jpg"]

    inside = run_batchwell("index", file, "--index-store", f"s3://{BUCKET}/shared/shards/index")
    assert "lies inside the data" in inside.stderr
    public = write_pipelines(tmp_path, it=image_entry("tar", s3.upload("it", SHARDS, "public")))
    flags = ("--index-store", "s3://public/index")
    refused = run_batchwell("index", public, *flags, AWS_SKIP_SIGNATURE="true")
    assert refused.returncode == 1 and re.search("cannot write s3://public/.*403", refused.stderr)


def test_changed_deleted_and_vanished_objects_are_told_apart(s3):
    url = s3.upload("changing", {"a.png": png(), "b.png": png(), "c.png": png()})
    source = open_source("folder", url)
    s3.upload("changing", {"a.png": png()[:-1] + b"!", "c.png": png()})
    s3.client.delete_object(Bucket=BUCKET, Key="changing/b.png")
    with pytest.raises(Changed, match=r"s3://photos/changing/a\.png has changed"):
        source.read(0)
    with pytest.raises(BadSample, match="missing"):
        source.read(1)
    assert source.read(2) == png()  # uploaded again, but the same
    assert column(open_source("folder", url), "path") == ["a.png", "c.png"]
    for name in "ac":
        s3.client.delete_object(Bucket=BUCKET, Key=f"changing/{name}.png")
    with pytest.raises(OSError, match="gone or empty"):
        source.read(2)


def test_credentials_come_from_a_profile_and_wrong_ones_are_named(s3, tmp_path, monkeypatch):
    file = write_pipelines(tmp_path, p=image_entry("folder", s3.upload("private", IMAGES)))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InvalidInput, match=r"s3://photos/private.* credentials") as refusal:
        open_pipeline(file, "p")
    assert "\n" not in str(refusal.value)
    profile = f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    write_files(tmp_path, {"credentials": profile})
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    source = open_pipeline(file, "p").source
    source.read_ahead([0])
    assert source.read(0) == IMAGES[NAMES[0]]


def test_https_serves_shards_and_a_folder_that_its_metadata_lists(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    rows = "\n".join(json.dumps({"file_name": name, "text": name}) for name in NAMES)
    files = IMAGES | SHARDS | {"metadata.jsonl": rows.encode()}
    with WebServer(tls) as server:
        server.files = {f"my set/{name}": content for name, content in files.items()}
        for kind, path in (("folder", ""), ("tar", "{0..1}.tar")):
            remote = open_source(kind, f"{server.url}/my%20set/{path}?token=t")
            assert_alike(remote, open_source(kind, write_files(tmp_path / "set", files) / path))
        assert all(path.endswith("?token=t") for _, path in server.requests)


def test_what_a_web_server_cannot_do_is_explained(web):
    with pytest.raises(InvalidInput, match="cannot be listed; name its shards"):
        open_source("tar", f"{web.url}/*.tar")
    with pytest.raises(InvalidInput, match=r"metadata\.jsonl does not exist"):
        open_source("folder", web.url)
    web.has_ranges = False
    with pytest.raises(InvalidInput, match="does not serve byte ranges"):
        open_source("tar", f"{web.url}/0.tar")
    web.files |= {"a.png": png(), "metadata.jsonl": b'{"file_name": "a.png"}'}
    assert sizes_of(open_source("folder", web.url)).tolist() == [[32, 48]]


def test_a_batchs_reads_are_all_under_way_at_once(web, tmp_path):
    file = write_pipelines(tmp_path, p=image_entry("tar", f"{web.url}/0.tar"))
    open_pipeline(file, "p")
    web.requests.clear()
    together = threading.Barrier(8, timeout=20)
    web.before = lambda name: web.requests[-1][0] == "GET" and together.wait() < 0
    (batch,) = undisturbed(file, "p", 8)
    assert batch["valid"].all() and not together.broken
    assert [method for method, _ in web.requests] == ["HEAD"] + ["GET"] * 8


def test_a_worker_reads_for_its_next_batch_during_this_one(web, tmp_path):
    names = [f"{n:02}.png" for n in range(32)]
    web.files = {name: png(n) for n, name in enumerate(names)}
    web.files["metadata.jsonl"] = "\n".join(json.dumps({"file_name": n}) for n in names).encode()
    file = write_pipelines(tmp_path, p=image_entry("folder", web.url))
    expected = digests(undisturbed(file, "p", 8, shuffle=False))
    is_asked, overlapped = threading.Event(), []

    def before(name):
        """The second batch cannot end before the third's reads have begun."""
        if name == names[16]:
            is_asked.set()
        elif name in names[8:16]:  # each may delay the worker, until its hint has come
            overlapped.append(is_asked.wait(names.index(name) - 7))

    web.before = before
    with Loader(file, "p", 8, shuffle=False, workers=1) as loader:
        assert digests(loader) == expected
    assert any(overlapped[:8])


def test_reads_for_the_next_batch_are_kept_for_it():
    reader, started = ahead.ReadAhead(), []

    def wishes(keys):
        return [ahead.Wish(key, 10, lambda key=key: started.append(key) or key) for key in keys]

    reader.expect(wishes("ab"))
    with reader.extending():
        reader.expect(wishes("bc"))
    taken = [reader.take(key, lambda: "direct") for key in "ab"]
    reader.expect(wishes("bcd"))
    taken += [reader.take(key, lambda: "direct") for key in "bcd"]
    assert taken == list("abbcd") and sorted(started) == list("abcd")


def test_a_read_that_failed_before_its_batch_began_is_made_again():
    reader = ahead.ReadAhead()

    def missing():
        raise BadSample("the file is missing")

    with reader.extending():
        reader.expect([ahead.Wish("a", 10, missing)])
    assert reader._started["a"][1].exception()
    reader.expect([ahead.Wish("a", 10, lambda: b"restored")])
    assert reader.take("a", missing) == b"restored"


def test_reading_ahead_is_bounded_and_outlives_an_abandoned_batch(monkeypatch):
    monkeypatch.setattr(ahead, "MAX_BYTES_AHEAD", 20)
    reader, started = ahead.ReadAhead(), []

    def wishes(keys):
        return [ahead.Wish(key, 10, lambda key=key: started.append(key) or key) for key in keys]

    reader.expect(wishes("xyz"))
    reader.expect(wishes("abacd"))
    assert reader.take("d", lambda: "direct") == "direct"
    assert [reader.take(key, lambda: "direct") for key in "abac"] == list("abac")
    assert sorted(set(started) - set("xy")) == list("abc") and started.count("a") == 1


def test_faults_are_retried_and_an_outage_is_no_bad_sample(web):
    source = open_source("tar", f"{web.url}/0.tar?token=secret")
    faults = iter([503, 500, 429])
    web.before = lambda name: next(faults, None)
    assert source.read(1) == png(1)
    for status in (503, 403):
        web.before = lambda name, status=status: status
        source.read_ahead([2, 2])
        with pytest.raises(OSError, match=r"0\.tar") as outage:
            source.read(2)
        assert "secret" not in str(outage.value)
    web.before, signals = lambda name: None, []
    source.item_reader.log = log = ReadLog(signals.append)
    assert source.read(2) == png(2)
    assert (signals, len(log.digests)) == ([True, False], 1)


def test_a_shard_that_shrank_has_changed(web):
    source = open_source("tar", f"{web.url}/0.tar")
    web.files["0.tar"] = web.files["0.tar"][:1024]
    for item in (0, 7):
        with pytest.raises(Changed):
            source.read(item)


def test_local_data_need_no_remote_package_and_a_url_names_the_extra(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["botocore", "requests", "urllib3", "lmdb"]))
from tests.harness.image_sets import open_source
print(len(open_source("folder", sys.argv[1])))
open_source("tar", "http://127.0.0.1/0.tar")
"""
    command = [sys.executable, "-c", script, write_files(tmp_path, IMAGES)]
    run = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert run.stdout == "5\n" and "install 'batchwell[remote]'" in run.stderr
