"""Seeded damage to what a loader reads. It gets the right bytes or a Batchwell error, and no other.

BATCHWELL_TEST_FUZZ multiplies the number of cases.
"""

import gc
import os
import random
import socket

import hpack
import msgpack
import numpy as np
import pytest
from hyperframe import frame as h2

from batchwell._transport.grpc_direct import DirectCall
from batchwell.wire import frames
from batchwell.wire.batch import UINT32, BadRow, Envelope, Normalization, Tensor, TupleOf
from batchwell.wire.decode import decode_batch
from batchwell.wire.encode import encode_batch
from batchwell.wire.errors import Error
from batchwell.wire.frames import Kind, control_frame, parse_frame, split_frames
from batchwell.wire.messages import Request
from batchwell.wire.stream import read_steps
from tests.client.test_direct_grpc import OK, message
from tests.client.test_wire import plain, stream_of
from tests.harness.batches import digest

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module", autouse=True)
def without_earlier_garbage():
    """A file that another test left open would warn during one of these."""
    gc.collect()


ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**63, 2**64 - 1, 1e-320, 1e308, float("nan"), ""]
ODD_VALUES += ["lz4", "raw", "uint8", b"\xff", [], [[]], [0] * 40, [0, 2**40, 2**40], {}, {1: 2}]
ODD_VALUES += [msgpack.ExtType(code, data) for code in (1, 2, 3) for data in (b"", b"\x09\0\0\0")]
ODD_VALUES += [msgpack.ExtType(2, b"def class"), msgpack.ExtType(2, b"\xff"), msgpack.Timestamp(1)]
ODD_HEADERS = [(":status", "100"), (":status", "1e3"), (":status", "²00"), (":path", "/"), ("", "")]
ODD_HEADERS += [("content-length", "x"), ("content-length", "9" * 5000), ("content-length", "1")]
ODD_HEADERS += [("grpc-status", "99"), ("grpc-message", "%ff%"), ("Upper", "\n"), ("te", "x")]


def cases(count):
    for seed in range(count * int(os.environ.get("BATCHWELL_TEST_FUZZ", 1))):
        yield random.Random(seed)


def damaged(data, draw):
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        start, other = (draw.randint(0, len(data)) for _ in range(2))
        size = draw.choice([1, 1, 1, 2, 4, 9, 40])
        data[start : start + draw.choice([0, size, size, size])] = draw.choice(
            [draw.randbytes(size), b"\xff" * size, bytes(size), data[other : other + size], b""]
        )
    return bytes(data[: draw.randint(0, len(data))] if draw.random() < 0.1 else data)


def with_an_odd_value(tree, draw):
    if not (isinstance(tree, dict | list) and tree) or draw.random() < 0.1:
        return draw.choice(ODD_VALUES)
    changed = tree.copy()
    key = draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    changed[key] = with_an_odd_value(tree[key], draw)
    if draw.random() < 0.05:
        del changed[key]
    return changed


def in_pieces(data, draw):
    cuts = sorted(draw.choices(range(len(data) + 1), k=draw.randrange(8)))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.fixture
def body(monkeypatch):
    monkeypatch.setattr(frames, "MAX_PAYLOAD", 150)  # so that a small batch has several frames
    pixels = np.arange(96, dtype=np.uint8).reshape(2, 3, 4, 4) // 9
    image = Tensor(pixels, "lz4", Normalization([0.5] * 3, [0.25] * 3))
    tree = {"image": image, "pair": TupleOf([np.arange(3), "é"], ("Pair", "a", "b"))}
    return b"".join(encode_batch(Envelope([4, 2], [True, False], [BadRow(1, "a", "b")], tree)))


def framed(body):
    return stream_of([b"".join(parts) for parts in frames.data_frames([memoryview(body)], 7)])


def read_batches(chunks):
    """The batches before the error, with which every stream ends."""
    batches = []
    with pytest.raises(Error):
        for header, payloads in read_steps(split_frames(chunks), lambda *_: None):
            batches.append(decode_batch(payloads, header.frames))
    return batches


def test_a_damaged_stream_gives_no_wrong_batch(body):
    def summary(batch):
        return batch.rows, batch.valid, batch.bad, digest(plain(batch.tree))

    stream = b"".join([control_frame(Kind.WAITING, reason="wait"), *framed(body)] * 3)
    right, counts = summary(read_batches([stream])[0]), set()
    for draw in cases(1000):
        batches = read_batches(in_pieces(damaged(stream, draw), draw))
        assert all(summary(batch) == right for batch in batches)
        counts.add(len(batches))
    assert counts >= {0, 1, 2}


def test_nonsense_under_good_checksums_is_read_or_refused(body):
    end = UINT32.size + UINT32.unpack_from(body)[0]
    header, counts = msgpack.unpackb(body[UINT32.size : end]), set()
    for draw in cases(1000):
        packed = msgpack.packb(with_an_odd_value(header, draw))
        step, *data = framed(body)
        fields = msgpack.unpackb(step[frames.HEADER_SIZE :])
        fields[draw.choice([*fields, "code", "message", "reason"])] = draw.choice(ODD_VALUES)
        kind = draw.choice([Kind.STEP, Kind.STEP, *Kind])
        for stream in (
            framed(damaged(body, draw)),
            framed(UINT32.pack(len(packed)) + packed + body[end:]),
            [control_frame(kind, **fields), *data],
        ):
            batches = read_batches(stream)
            counts.add(len(batches))
            for batch in batches:
                assert len(batch.rows) == len(batch.valid)
                assert all(isinstance(text, str) for bad in batch.bad for text in bad[1:])
    assert counts == {0, 1}


SENT = [control_frame(Kind.WAITING, reason="x" * size) for size in (0, 90, 300)]


def headers_frame(fields, *flags, stream=1):
    encoded = hpack.Encoder().encode(fields, huffman=False)
    return h2.HeadersFrame(stream, encoded, flags=["END_HEADERS", *flags]).serialize()


def lawful_reply(draw):
    """The HTTP/2 frames of a reply that holds SENT, cut and padded at random."""
    reply = [h2.SettingsFrame(0).serialize(), headers_frame(OK)]
    for piece in in_pieces(b"".join(map(message, SENT)), draw):
        padding = draw.choice([{}, {"flags": ["PADDED"], "pad_length": draw.choice([0, 1, 255])}])
        aside = draw.choice([h2.PingFrame(0), h2.WindowUpdateFrame(0, 5), h2.GoAwayFrame(0, 1)])
        reply += [h2.DataFrame(1, piece, **padding).serialize(), aside.serialize()]
    return [*reply, headers_frame([("grpc-status", "0")], "END_STREAM")]


def odd_frame(draw):
    stream = draw.choice([0, 1, 1, 1, 2, 3, 2**31 + 1])
    if draw.random() < 0.3:
        fields = draw.choice([[], OK]) + draw.sample(ODD_HEADERS, draw.randint(1, 2))
        return headers_frame(fields, *draw.choice([[], ["END_STREAM"]]), stream=stream or 1)
    size = draw.choice([0, 1, 4, 5, 6, 8, 12])
    payload = bytes(draw.choice([0, 0, 1, 4, 5, draw.randrange(256)]) for _ in range(size))
    kind, flags = draw.randrange(12), draw.choice([0, 1, 4, 5, 8, draw.randrange(256)])
    return size.to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + payload


@pytest.fixture
def read_reply():
    """Gives the frames that a call reads from a real socket, before the error that ends it."""

    def read_reply(reply):
        call, received = DirectCall("grpc://127.0.0.1:1", [], Request("toy", 1), 30), []
        with socket.create_connection(listener.getsockname()) as link, listener.accept()[0] as peer:
            peer.sendall(reply)
            peer.shutdown(socket.SHUT_WR)
            call._dial = lambda: link
            with pytest.raises(Error):
                for frame in call.frames():
                    parse_frame(frame)
                    received.append(bytes(frame))
        return received

    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield read_reply


def test_any_lawful_http2_reply_is_read(read_reply):
    for draw in cases(100):
        assert read_reply(b"".join(lawful_reply(draw))) == SENT


def test_a_damaged_http2_reply_gives_no_wrong_frame(read_reply):
    counts = set()
    for draw in cases(400):
        reply = lawful_reply(draw)
        for _ in range(draw.randint(1, 2)):
            place = draw.randrange(len(reply))
            reply[place : place + draw.randrange(2)] = draw.choice(
                [[odd_frame(draw)], [damaged(reply[place], draw)], [draw.choice(reply)]]
            )
        received = read_reply(b"".join(reply))
        assert set(received) <= set(SENT)
        counts.add(len(received))
    assert counts >= {0, 1, 2, 3}
