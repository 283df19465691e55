"""What a client cannot ask for. A refusal is an answer at once, never a wait for the timeout."""

import contextlib
import json
import re
import socket

import grpc
import httpx
import pytest

import batchwell
from batchwell import Loader
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.wire.errors import InvalidInput, NotFound, Timeout
from batchwell.wire.messages import MAX_REQUEST_BYTES
from batchwell_service.gateway import core, parsing, requests
from batchwell_service.recipes import RECIPES
from batchwell_service.usercode.importing import load
from tests.harness.processes import ROOT, wait_until
from tests.harness.toy import toy_entry, write_pipelines


@pytest.fixture(params=["grpc", "http"])
def address(toys, request):
    return getattr(toys, request.param)


def test_the_docs_state_the_limits():
    page = (ROOT / "docs/security.md").read_text()
    limits = [requests.MAX_BATCH_SIZE, requests.MAX_WORLD_SIZE, requests.MAX_OPTIONS_CHARACTERS]
    wire = [parsing.MAX_SUBSET_ROWS, parsing.MAX_OTHER_BYTES >> 10]
    for limit in [*limits, *wire, core.MAX_STREAMS, MAX_REQUEST_BYTES >> 20]:
        assert f"| {limit:,} " in page


def test_the_limits_themselves_are_allowed(address):
    assert len(Loader(address, "toy", 65_536, rank=0, world_size=1 << 20)) == 1
    for character in "x😀":
        assert len(Loader(address, "toy", 22, options={"gate": character * 16_000})) == 1
    assert len(Loader(address, "toy", 1000, subset=[21] * 1_000_000)) == 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 65_537}, "batch_size is 65537; it must be from 1 to 65536"),
        ({"rank": 0, "world_size": 1_048_577}, "world_size is 1048577"),
        ({"options": {"gate": "x" * 16_384}}, "limit of 16384 characters"),
        ({"options": {"gate": "x" * (1 << 20)}}, "limit of 16384 characters"),
        ({"options": {"gate": "x" * (32 << 20)}}, "over the (size )?limit"),
    ],
    ids=["batch_size", "world_size", "options", "unparsed options", "request"],
)
def test_a_loader_past_a_limit_is_refused(address, arguments, message):
    with pytest.raises(batchwell.Error, match=message) as refusal:
        Loader(address, "toy", **{"batch_size": 4, **arguments}).peek()
    assert not isinstance(refusal.value, Timeout)


def test_headers_that_do_not_end_are_refused(toys):
    assert toys.get("/healthz", headers={"cookie": "x" * 60_000}).is_success
    with socket.create_connection(("127.0.0.1", toys.http_port), timeout=30) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\ncookie: ".ljust((64 << 10) + 1, b"x"))
        assert b"headers are over the limit" in connection.makefile("rb").read()


_WITH_TWO_STREAMS = """
from batchwell_service.__main__ import main
from batchwell_service.gateway import core
core.MAX_STREAMS = 2
main()
"""


def test_a_stream_past_the_limit_is_refused_and_a_loader_moves_on(toys, fleet, preload):
    preload()
    flags = ("--workers=1", "--grpc-port=0", "--http-port=0")
    ready = fleet.script(_WITH_TWO_STREAMS, "serve", toys.file, *flags).await_log(
        r"ready at grpc://(\S+) and (\S+),"
    )
    body = {"protocol": 1, "codecs": ["lz4"], "pipeline": "toy", "batch_size": 4, "limit": 1}
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(httpx.Client(base_url=ready[2], trust_env=False, timeout=30))
        channel = grpc.insecure_channel(ready[1], [("grpc.enable_http_proxy", 0)])
        call = stack.enter_context(channel).unary_stream("/batchwell.v1.Batchwell/Stream")
        message = pb.Request(**body).SerializeToString()
        next(held := call(message))
        assert stack.enter_context(client.stream("POST", "/v1/stream", json=body)).is_success

        refusal = client.post("/v1/stream", json=body)
        assert refusal.status_code == 503 and "limit of 2 streams" in refusal.text
        with pytest.raises(grpc.RpcError, match="limit of 2 streams"):
            next(call(message))
        with Loader([ready[2], toys.grpc], "toy", 4) as loader:
            assert len(loader.peek()["index"]) == 4

        held.cancel()
        wait_until(lambda: len(client.get("/v1/status").json()["streams"]) == 1)
        assert next(call(message))


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_built_in_option_that_a_client_may_set_is_a_path_or_code(recipe):
    """Free text could name either, so each such option is listed here after a look at its use."""
    free_text = {"tag_separator", "lower_body"}
    schema = load(RECIPES[recipe]).options_type.model_json_schema()
    for name, option in schema["properties"].items():
        if option.get("overridable") and name not in free_text:
            without_choices = re.sub(r'\{[^{}]*"enum"[^{}]*\}', "", json.dumps(option))
            assert not re.search(r'"string"|\$ref', without_choices), name


def test_a_client_names_no_path_and_no_code(figures, fleet, tmp_path):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    source = {"type": "folder", "path": str(figures / "images")}
    photos = {"source": source, "recipe": {"type": "image", "size": 32}}
    file = write_pipelines(tmp_path, photos=photos, toy=toy_entry())
    gateway = fleet.gateway(file)
    for address in (gateway.grpc, gateway.http):
        for name in (str(figures / "pipelines.yaml"), "../pipelines.yaml", "planted:Recipe"):
            with pytest.raises(NotFound):
                len(Loader(address, name, 4))
        for options in (
            {"type": "planted:Recipe"},
            {"source": source},
            {"path": str(figures)},
        ):
            with pytest.raises(InvalidInput, match="unknown key"):
                len(Loader(address, "photos", 4, options=options))
        for transforms in (["planted:blur"], {"0": {"function": "planted:blur"}}):
            with pytest.raises(InvalidInput, match=r"write 'transforms' like|no transform '0'"):
                len(Loader(address, "photos", 4, options={"transforms": transforms}))
        with pytest.raises(InvalidInput, match="cannot override 'groups'"):
            len(Loader(address, "toy", 4, options={"groups": 2}))
        # Only the pipelines file reads the environment.
        assert (
            Loader(address, "toy", 4, options={"gate": "${PATH}"}).meta["options"]["gate"]
            == "${PATH}"
        )
    assert not (tmp_path / "ran").exists()
    assert "planted" not in gateway.get("/metrics").text + gateway.log
