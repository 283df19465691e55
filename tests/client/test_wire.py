import contextlib
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from batchwell.v1 import batchwell_pb2
from batchwell.wire import proto
from batchwell.wire.batch import DTYPES, BadRow, Envelope, Normalization, Tensor
from batchwell.wire.decode import decode_batch, map_leaves
from batchwell.wire.encode import encode_batch
from batchwell.wire.errors import InvalidInput, WireError
from batchwell.wire.frames import (
    MAX_FRAME,
    MAX_PAYLOAD,
    Kind,
    control_frame,
    data_frames,
    parse_frame,
    split_frames,
)
from batchwell.wire.messages import StepHeader
from batchwell.wire.stream import read_steps
from tests.harness.batches import digest

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)

tensors = st.builds(
    Tensor,
    arrays.arrays(
        st.sampled_from(sorted(DTYPES)), arrays.array_shapes(min_dims=0, min_side=0, max_side=4)
    ),
    st.sampled_from(["raw", "lz4"]),
)
trees = st.recursive(
    tensors | st.text() | st.integers(-(2**63), 2**63 - 1) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def frames_of(tree, tag=7):
    pieces = encode_batch(Envelope([4, 2], [True, False], [BadRow(1, "é.jpg", "cut")], tree))
    return [b"".join(frame) for frame in data_frames(pieces, tag)]


def plain(tree):
    return map_leaves(tree, lambda leaf: leaf.data if isinstance(leaf, Tensor) else leaf)


def in_one_buffer(frames):
    """As a transport may give them."""
    buffer = memoryview(bytearray(max(map(len, frames), default=0)))
    for frame in frames:
        buffer[: len(frame)] = frame
        yield buffer[: len(frame)]


def decode(frames, **settings):
    payloads = (parse_frame(frame).payload for frame in in_one_buffer(frames))
    return decode_batch(payloads, len(frames), **settings)


def stream_of(frames, tag=7):
    header = StepHeader(0, 0, 0, 2, False, tag, len(frames))
    return [control_frame(Kind.STEP, **header._asdict()), *frames]


def first_batch(stream):
    header, payloads = next(read_steps(stream, lambda *_: None))
    return decode_batch(payloads, header.frames)


@seeded
@given(trees)
def test_any_tree_comes_back(tree):
    envelope = decode(frames_of(tree))
    assert digest(plain(envelope.tree)) == digest(plain(tree))
    assert (envelope.rows, envelope.valid) == ([4, 2], [True, False])
    assert envelope.bad == [BadRow(1, "é.jpg", "cut")]


@pytest.mark.parametrize("codec", ["raw", "lz4"])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("shape", [(3, 3, 501, 499), (90, 3, 95, 97)])
def test_images_cross_frame_boundaries(codec, normalize, shape):
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    frames = frames_of(Tensor(list(images), codec, Normalization(list(mean), list(std))))
    assert [len(frame) for frame in frames[:-1]] == [MAX_FRAME] * 2
    result = decode(frames, normalize=normalize).tree.data
    expected = (images / 255 - mean[:, None, None]) / std[:, None, None] if normalize else images
    assert result.dtype == (np.float32 if normalize else np.uint8) and result.flags.writeable
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6)


def test_odd_memory_layouts_keep_their_values():
    values = np.arange(24).reshape(2, 3, 4)
    tree = [values.T, values[:, ::-1], values.astype(">i4")]
    for sent, received in zip(tree, plain(decode(frames_of(tree)).tree), strict=True):
        assert np.array_equal(sent, received)


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_a_body_of_about_one_frame(extra):
    frames = list(map(b"".join, data_frames([memoryview(bytes(MAX_PAYLOAD + extra))], 1)))
    assert [parse_frame(frame).total for frame in frames] == ([2, 2] if extra > 0 else [1])


def test_objects_are_refused_rather_than_pickled():
    for value in (np.array([{}]), object(), {1, 2}):
        with pytest.raises(InvalidInput, match="cannot hold"):
            frames_of({"x": value})


@seeded
@given(st.data())
def test_a_byte_stream_may_be_cut_anywhere(data):
    frames = stream_of(frames_of(np.arange(30))) * 2
    joined = b"".join(frames)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(joined)))))
    chunks = [joined[a:b] for a, b in zip([0, *cuts], [*cuts, len(joined)], strict=True)]
    assert list(split_frames(chunks)) == frames


def test_every_flipped_bit_and_every_truncation_is_noticed():
    (frame,) = frames_of(np.arange(5))
    for place in range(len(frame)):
        with pytest.raises(WireError):
            parse_frame(frame[:place])
        for bit in range(8):
            with pytest.raises(WireError):
                parse_frame(frame[:place] + bytes([frame[place] ^ 1 << bit]) + frame[place + 1 :])


def test_frames_out_of_order_missing_or_of_another_task_are_noticed():
    step, a, b, c = stream_of(frames_of(np.ones(2 * MAX_PAYLOAD, np.uint8)))
    foreign = frames_of(np.ones(2 * MAX_PAYLOAD, np.uint8), tag=8)[1]
    for broken in ([step, a, c, b], [step, a, a, b], [step, a, foreign, c], [a], [step, a, step]):
        with pytest.raises(WireError):
            first_batch(broken)


def test_unknown_kinds_and_fields_are_skipped():
    step, frame = stream_of(frames_of("x"))
    later = control_frame(Kind.STEP, **msgpack.unpackb(step[32:]), novelty=1)
    assert first_batch([control_frame(99, news="!"), later, frame]).tree == "x"


@seeded
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_body_under_a_good_checksum_never_crashes(changes):
    image = Tensor(np.zeros((1, 3, 4, 4), np.uint8), "lz4", Normalization([0] * 3, [1] * 3))
    body = bytearray(b"".join(encode_batch(Envelope([1], [True], [], [image, np.arange(3)]))))
    for place, value in changes:
        body[place % len(body)] = value
    with contextlib.suppress(WireError):
        assert isinstance(decode_batch(iter([memoryview(body)]), 1), Envelope)


def body_with(tensor, rest=b""):
    header = msgpack.packb({"rows": [], "valid": [], "bad": [], "tree": 0, "tensors": [tensor]})
    return struct.pack("<I", len(header)) + header + rest


@pytest.mark.parametrize(
    "body",
    [
        struct.pack("<I", 2**32 - 1),
        struct.pack("<I", 5) + b"\xdd\xff\xff\xff\xff",
        struct.pack("<I", 5000) + b"\x91" * 5000,
        body_with({"dtype": "uint8", "shape": [2**30], "codec": "raw"}),
        body_with({"dtype": "uint8", "shape": [2**30], "codec": "lz4"}),
        body_with({"dtype": "float64", "shape": [2**62, 2**62, 0], "codec": "raw"}),
        body_with({"dtype": "uint8", "shape": [-1], "codec": "raw"}),
        body_with({"dtype": "object", "shape": [1], "codec": "raw"}, bytes(8)),
        body_with({"dtype": "uint8", "shape": [9], "codec": "lz4"}, struct.pack("<II", 2**31, 1)),
        body_with({"dtype": "uint8", "shape": [1], "codec": "raw"}, b"too long"),
    ],
    ids=range(10),
)
def test_false_claims_are_refused_without_allocating(body):
    tracemalloc.start()
    try:
        with pytest.raises(WireError):
            decode_batch(iter([memoryview(body)]), 1)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_an_oversized_frame_is_refused_from_its_header():
    def chunks():
        yield struct.pack("<2sBBIIIQQ", b"BW", 1, 2, 2**31, 0, 1, 0, 0)
        pytest.fail("the body was asked for")

    with pytest.raises(WireError, match="limit"):
        list(split_frames(chunks()))


@pytest.mark.parametrize("size", [32, 127, 128, 16383, 16384, MAX_FRAME])
def test_the_hand_written_grpc_message_is_protobufs(size):
    message = batchwell_pb2.Frame(data=b"x" * size).SerializeToString()
    assert proto.pack_frame(b"x" * size) == message
    assert proto.unpack_frame(message) == b"x" * size


def test_the_frame_layout_is_pinned():
    fields = b"BW\x01\x02" + struct.pack("<IIIQ", 3, 0, 1, 9)
    checksum = struct.pack("<Q", xxhash.xxh3_64_intdigest(fields + b"abc"))
    assert b"".join(next(data_frames([memoryview(b"abc")], 9))) == fields + checksum + b"abc"
