"""What one very large request costs a gateway, in CPU time and in peak memory. Needs Linux."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import httpx
import psutil

from batchwell.v1 import batchwell_pb2 as pb
from tests.harness.processes import Fleet, Gateway
from tests.harness.toy import toy_entry, write_pipelines

ROWS = 3_000_000
BASE = {"protocol": 1, "codecs": ["lz4"], "pipeline": "toy", "batch_size": 32}


def over_http(gateway: Gateway, field: str, value: str) -> str:
    body = f'{json.dumps(BASE)[:-1]}, "{field}": {value}}}'
    reply = httpx.post(f"{gateway.http}/v1/describe", content=body, trust_env=False, timeout=300)
    return "accepted" if reply.is_success else reply.json()["error"]["message"]


def over_grpc(gateway: Gateway, more: bytes, **settings: object) -> str:
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{gateway.grpc_port}", options) as channel:
        describe = channel.unary_unary("/batchwell.v1.Batchwell/Describe")
        try:
            describe(pb.Request(**BASE).SerializeToString() + more, 300, **settings)
        except grpc.RpcError as error:
            return error.details()
    return "accepted"


def packed(**fields: object) -> bytes:
    return pb.Request(**fields).SerializeToString()


def cases() -> Iterator[tuple[str, Callable[[Gateway], str]]]:
    lists = '{"a": [' + "[]," * 10_000_000 + "0]}"
    yield "HTTP, options of 30 MB", lambda to: over_http(to, "options", lists)
    yield "gRPC, options of 30 MB", lambda to: over_grpc(to, packed(options_json=lists))
    zeros, codecs = "[" + "0," * 15_000_000 + "0]", "[" + '"ab",' * 6_000_000 + '"lz4"]'
    yield "HTTP, 15 million rows", lambda to: over_http(to, "subset_rows", zeros)
    yield "gRPC, 30 million rows", lambda to: over_grpc(to, packed(subset_rows=[0] * 30_000_000))
    yield "HTTP, codecs of 30 MB", lambda to: over_http(to, "codecs", codecs)
    yield "gRPC, codecs of 30 MB", lambda to: over_grpc(to, packed(codecs=["ab"]) * 7_500_000)
    gzip = {"compression": grpc.Compression.Gzip}
    yield "gRPC, 400 MB in gzip", lambda to: over_grpc(to, bytes(400_000_000), **gzip)
    rows = list(range(ROWS - 1, -1, -1))
    yield "HTTP, 3 million rows", lambda to: over_http(to, "subset_rows", json.dumps(rows))
    yield "gRPC, 3 million rows", lambda to: over_grpc(to, packed(subset_rows=rows))


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Fleet(Path(scratch)) as fleet:
        file, url = write_pipelines(scratch, toy=toy_entry(ROWS)), fleet.redis().url
        for title, ask in cases():
            gateway = fleet.gateway(file, url)  # a new one, since freed memory would be used again
            over_http(gateway, "seed", "0")
            over_grpc(gateway, b"")
            Path(f"/proc/{gateway.pid}/clear_refs").write_text("5")  # resets the peak
            process = psutil.Process(gateway.pid)
            seconds, megabytes = sum(process.cpu_times()[:2]), peak_megabytes(gateway.pid)
            answer = ask(gateway)
            seconds = sum(process.cpu_times()[:2]) - seconds
            megabytes = peak_megabytes(gateway.pid) - megabytes
            print(f"{title:24}{seconds:6.2f} s {megabytes:5.0f} MB  {answer[:70]}", flush=True)
            gateway.kill()


if __name__ == "__main__":
    main()
