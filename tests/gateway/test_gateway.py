"""The gateway's routes and services, as a client in another language would use them."""

import asyncio
import json
import math
import struct

import grpc
import lz4.block
import msgpack
import numpy as np
import pytest
import xxhash
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

from batchwell import Loader
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.wire.frames import Kind, parse_frame
from batchwell.wire.messages import Request
from batchwell_service.gateway.core import Gateway
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.worker.embedded import embedded_broker
from tests.harness.batches import digest, digests, open_pipeline, undisturbed


@pytest.fixture
def channel(toys):
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{toys.grpc_port}", options) as opened:
        yield opened


def test_probes_pipelines_and_metrics(toys):
    assert [toys.get(route).status_code for route in ("/healthz", "/readyz")] == [200, 200]
    listed = toys.get("/v1/pipelines").json()["pipelines"]
    assert [(each["name"], each["rows"]) for each in listed][:2] == [("toy", 22), ("grouped", 22)]
    with Loader(toys.grpc, "other", 4) as loader:
        digests(loader)
    families = {f.name: f for f in text_string_to_metric_families(toys.get("/metrics").text)}
    sent = {s.labels["pipeline"]: s.value for s in families["batchwell_samples"].samples}
    assert sent["other"] >= 20 and families["batchwell_workers"].samples[0].value == 2


def test_grpc_health_and_reflection(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert "batchwell.v1.Batchwell" in reflected.get_services()
    file = reflected.FindFileContainingSymbol("batchwell.v1.Batchwell")
    methods = [method.name for method in file.service[0].method]
    assert methods == ["Describe", "Stream", "GetColumn", "GetStatus", "Report", "Reload"]


def batch_by_the_docs(read_frame):
    """Written from docs/protocol.md alone."""

    def payload(expected_kind):
        while (frame := read_frame())[3] == 3:
            pass
        magic, version, kind, length, _, _, _, checksum = struct.unpack("<2sBBIIIQQ", frame[:32])
        assert (magic, version, kind, length) == (b"BW", 1, expected_kind, len(frame) - 32)
        assert checksum == xxhash.xxh3_64_intdigest(frame[:24] + frame[32:])
        return frame[32:]

    step = msgpack.unpackb(payload(1))
    body = b"".join(payload(2) for _ in range(step["frames"]))
    at = 4 + struct.unpack("<I", body[:4])[0]
    header, tensors = msgpack.unpackb(body[4:at]), []
    for tensor in header["tensors"]:
        size, data = math.prod(tensor["shape"]) * np.dtype(tensor["dtype"]).itemsize, b""
        if tensor["codec"] == "raw":
            data, at = body[at : at + size], at + size
        while len(data) < size:
            raw_size, packed_size = struct.unpack_from("<II", body, at)
            data += lz4.block.decompress(body[at + 8 :][:packed_size], raw_size)
            at += 8 + packed_size
        tensors.append(np.frombuffer(data, tensor["dtype"]).reshape(tensor["shape"]))
    return {
        key: tensors[struct.unpack("<I", v.data)[0]] if isinstance(v, msgpack.ExtType) else v
        for key, v in header["tree"].items()
    }


def test_a_client_written_from_the_docs(toys, channel):
    fields = {"protocol": 1, "codecs": ["lz4"], "pipeline": "toy", "batch_size": 4, "position": 4}
    options = {"size": 300_000}
    batches = undisturbed(toys.file, "toy", 4, shuffle=False, normalize=False, options=options)
    expected = digests(batches, 2)[1]
    stream = channel.unary_stream(
        "/batchwell.v1.Batchwell/Stream", pb.Request.SerializeToString, pb.Frame.FromString
    )(pb.Request(**fields, options_json=json.dumps(options)))
    assert digest(batch_by_the_docs(lambda: next(stream).data)) == expected
    stream.cancel()

    body = fields | {"options": options}
    with toys.client.stream("POST", "/v1/stream", json=body) as response:
        octets = (octet for chunk in response.iter_raw() for octet in chunk)

        def read_frame():
            head = bytes(next(octets) for _ in range(32))
            return head + bytes(next(octets) for _ in range(struct.unpack("<I", head[4:8])[0]))

        assert digest(batch_by_the_docs(read_frame)) == expected


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "not a request"),
        (b'{"pipeline": "toy"}', 400, "batch_size"),
        (b'{"pipeline": "toy", "batch_size": 1, "protocol": 2}', 400, "speaks 1"),
        (b'{"pipeline": "toy", "batch_size": 1, "codecs": []}', 400, "lz4"),
        (b'{"pipeline": "toy", "batch_size": 1, "epoch": -1}', 400, "epoch"),
        (b'{"pipeline": "toy", "batch_size": 1, "limit": -1}', 400, "limit"),
        (b'{"pipeline": "../x", "batch_size": 1}', 404, "no pipeline"),
        (b'{"pipeline": "toy", "batch_size": 1, "output_fingerprint": "0"}', 409, "changed"),
        (b" " * (32 << 20) + b"{}", 400, "32 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_request_is_refused(toys, body, status, message):
    response = toys.client.post("/v1/stream", content=body)
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_a_stream_that_nobody_reads_gives_up_its_batches(toys):
    async def scenario():
        catalog = Catalog.of(open_pipeline(toys.file, "toy"))
        gateway = Gateway(catalog, linger=0, stall=0.3)
        await gateway.start(embedded_broker(catalog, 1))
        try:
            frames = (await gateway.open(Request("toy", 4))).frames()
            await anext(frames)
            assert gateway.status()["held_bytes"]
            while gateway.status()["streams"]:
                await asyncio.sleep(0.01)
            assert gateway.status()["held_bytes"] == 0
            return [parse_frame(frame) async for frame in frames]
        finally:
            await gateway.close()

    (last,) = asyncio.run(scenario())
    assert last.kind == Kind.ERROR and msgpack.unpackb(last.payload)["code"] == "unavailable"
