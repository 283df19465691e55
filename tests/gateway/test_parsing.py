"""A request's parts are measured before they are parsed."""

import contextlib
import dataclasses
import json
import random
import tracemalloc

import pytest

from batchwell.v1 import batchwell_pb2 as pb
from batchwell.wire import proto
from batchwell.wire.errors import InvalidInput
from batchwell.wire.messages import Request
from batchwell_service.gateway import parsing
from batchwell_service.gateway.requests import resolve
from tests.harness.batches import open_pipeline

from_json, from_proto = parsing.request_from_json, parsing.request_from_proto
MANY = 500_000


def as_json(request, **settings):
    return json.dumps(vars(request), **settings).encode()


def with_field(name, value):
    return b'{"pipeline": "toy", "batch_size": 1, "%b": %b}' % (name.encode(), value)


def packed(**fields):
    return pb.Request(**fields).SerializeToString()


def comparable(request):
    return dataclasses.replace(
        request, subset_rows=tuple(request.subset_rows), codecs=tuple(request.codecs)
    )


@pytest.mark.parametrize("count", [0, 1, 65_536, 70_000])
def test_a_request_comes_back_as_it_was_sent(count):
    draw = random.Random(count)
    rows = tuple(draw.getrandbits(draw.randint(1, 63)) for _ in range(count))
    sent = Request("tøy", 3, seed=2**64 - 1, subset_rows=rows, options={"a": [1, {"b": "],"}]})
    assert comparable(from_proto(proto.pack_request(sent))) == sent
    for indent in (None, 2):
        assert comparable(from_json(as_json(sent, indent=indent))) == sent


def test_a_subset_has_one_fingerprint_however_it_came(toys):
    sent = Request("toy", 2, subset_rows=(5, 0, 5))
    pipelines = {"toy": open_pipeline(toys.file, "toy")}
    ways = (sent, from_json(as_json(sent)), from_proto(proto.pack_request(sent)))
    assert len({resolve(each, pipelines).plan_fingerprint for each in ways}) == 1


def test_protobufs_other_spellings_are_read():
    unpacked, unknown = b"\x58\x07\x58\x80\x01", b"\xf9\x01" + bytes(8) + b"\xfd\x01" + bytes(4)
    data = packed(subset_rows=[1]) + unpacked + unknown + packed(subset_rows=[2])
    assert list(from_proto(data).subset_rows) == [1, 7, 128, 2]


LISTS = b'{"a": [' + b"[]," * MANY + b"0]}"
TOO_LARGE = {
    "JSON options": (from_json, with_field("options", LISTS), "options is over"),
    "JSON subset": (from_json, with_field("subset_rows", b"[%b0]" % (b"999," * MANY)), "subset is"),
    "JSON codecs": (from_json, with_field("codecs", b'[%b""]' % (b'"ab",' * MANY)), "256 KiB"),
    "JSON, twice": (from_json, with_field("options", LISTS + b', "options": {}'), "256 KiB"),
    "JSON, unknown": (from_json, with_field("subset", LISTS), "256 KiB"),
    "JSON report": (parsing.report_from_json, with_field("name", LISTS), "256 KiB"),
    "proto options": (from_proto, packed(options_json=LISTS), "options is over"),
    "proto subset": (from_proto, packed(subset_rows=[999] * MANY), "subset is over"),
    "proto, in parts": (from_proto, packed(subset_rows=[999] * 1000) * 500, "subset is over"),
    "proto codecs": (from_proto, packed(codecs=["ab"]) * MANY, "4096 fields"),
    "proto report": (parsing.report_from_proto, packed(pipeline="x" * MANY), "256 KiB"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_what_is_past_a_limit_is_refused_unparsed(case, monkeypatch):
    read, data, message = TOO_LARGE[case]
    monkeypatch.setattr(parsing, "MAX_SUBSET_ROWS", MANY - 1)
    monkeypatch.setattr(parsing, "pb", None)  # whose memory tracemalloc would not see
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInput, match=message):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(data)
    finally:
        tracemalloc.stop()


def test_a_subset_may_be_as_long_as_the_limit(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_SUBSET_ROWS", 3)
    sent = Request("toy", 1, subset_rows=(300, 0, 2**40))
    assert comparable(from_json(as_json(sent))) == sent
    assert comparable(from_proto(proto.pack_request(sent))) == sent


@pytest.mark.parametrize(
    "rows", [b"null", b"7", b'"[1]"', b"[1.5]", b"[[1]]", b"[true]", b"[%d]" % 2**63, b"[1,]"]
)
def test_rows_are_whole_numbers(rows):
    with pytest.raises(InvalidInput, match=r"subset|JSON"):
        from_json(with_field("subset_rows", rows))


def test_a_damaged_request_is_read_or_refused():
    draw, sent = random.Random(0), Request("toy", 3, subset_rows=(1, 2**62), options={"a": [1]})
    for read, whole in ((from_json, as_json(sent)), (from_proto, proto.pack_request(sent))):
        for _ in range(2000):
            data, place = bytearray(whole), draw.randrange(len(whole))
            data[place : place + draw.randrange(3)] = draw.randbytes(draw.randrange(3))
            with contextlib.suppress(InvalidInput):
                assert isinstance(read(bytes(data)), Request)
