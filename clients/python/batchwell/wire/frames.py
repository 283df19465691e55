"""Frames: the numbered, checksummed pieces in which everything travels."""

import enum
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import xxhash

from batchwell.wire.errors import WireError

Buffer = bytes | bytearray | memoryview
Parts = list[Buffer]  # of one frame

VERSION = 1
# Under 1 MiB: Redis's allocator gives a value of exactly 1 MiB a quarter more.
MAX_FRAME = (1 << 20) - 1024
_MAGIC = b"BW"
_FIELDS = struct.Struct("<2sBBIIIQ")
_CHECKSUM = struct.Struct("<Q")
HEADER_SIZE = _FIELDS.size + _CHECKSUM.size
MAX_PAYLOAD = MAX_FRAME - HEADER_SIZE


class Kind(enum.IntEnum):
    STEP = 1
    DATA = 2
    WAITING = 3
    ERROR = 4


class Frame(NamedTuple):
    kind: int
    number: int
    total: int
    tag: int
    payload: memoryview


def _checksum(fields: Buffer, payload: Iterable[Buffer]) -> int:
    digest = xxhash.xxh3_64(fields)
    for part in payload:
        digest.update(part)
    return digest.intdigest()


def _framed(payload: Parts, kind: Kind, number: int, total: int, tag: int) -> Parts:
    fields = _FIELDS.pack(_MAGIC, VERSION, kind, sum(map(len, payload)), number, total, tag)
    return [fields + _CHECKSUM.pack(_checksum(fields, payload)), *payload]


def control_frame(kind: Kind, **fields: Any) -> bytes:
    payload = msgpack.packb(fields, unicode_errors="backslashreplace")
    return b"".join(_framed([payload], kind, 0, 1, 0))


def count_and_size(pieces: Sequence[memoryview]) -> tuple[int, int]:
    """How many frames a body makes, and their bytes together."""
    size = sum(map(len, pieces))
    count = -(-size // MAX_PAYLOAD)
    return count, size + count * HEADER_SIZE


def data_frames(pieces: Sequence[memoryview], tag: int) -> Iterator[Parts]:
    """Cuts a body into frames, and copies none of it."""
    total, number, room = count_and_size(pieces)[0], 0, MAX_PAYLOAD
    payload: Parts = []
    for piece in pieces:
        while piece:
            part, piece = piece[:room], piece[room:]
            payload.append(part)
            room -= len(part)
            if not room:
                yield _framed(payload, Kind.DATA, number, total, tag)
                payload, number, room = [], number + 1, MAX_PAYLOAD
    if payload:
        yield _framed(payload, Kind.DATA, number, total, tag)


def _frame_size(header: Buffer) -> int:
    magic, version, _, length, *_ = _FIELDS.unpack_from(header)
    if magic != _MAGIC:
        raise WireError("received bytes that are not a Batchwell frame")
    if version != VERSION:
        raise WireError(f"received a frame of version {version}; this side reads {VERSION}")
    if length > MAX_PAYLOAD:
        raise WireError(f"a frame claims {length} bytes; the limit is {MAX_PAYLOAD}")
    return int(HEADER_SIZE + length)


def parse_frame(data: Buffer) -> Frame:
    view = memoryview(data)
    if len(view) < HEADER_SIZE or _frame_size(view) != len(view):
        raise WireError(f"a frame of {len(view)} bytes does not match its header")
    fields, payload = view[: _FIELDS.size], view[HEADER_SIZE:]
    if _CHECKSUM.unpack_from(view, _FIELDS.size)[0] != _checksum(fields, [payload]):
        raise WireError("a frame has a wrong checksum")
    _, _, kind, _, number, total, tag = _FIELDS.unpack_from(view)
    return Frame(kind, number, total, tag, payload)


def is_followed(frame: Buffer) -> bool:
    """Whether more frames of the same batch are to come."""
    _, _, kind, _, number, total, _ = _FIELDS.unpack_from(frame)
    return bool(kind == Kind.STEP or (kind == Kind.DATA and number + 1 < total))


def split_frames(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Finds the frames in a byte stream that arrives in chunks of any size."""
    parts: list[memoryview] = []
    held, needed, header_read = 0, HEADER_SIZE, False
    for chunk in chunks:
        view = memoryview(chunk)
        while view:
            part, view = view[: needed - held], view[needed - held :]
            parts.append(part)
            held += len(part)
            if held == needed and not header_read:
                needed, header_read = _frame_size(b"".join(parts)), True
            if held == needed:
                yield b"".join(parts)
                parts, held, needed, header_read = [], 0, HEADER_SIZE, False
    if held:
        raise WireError("the stream ended inside a frame")


def unpack_map(payload: Buffer) -> dict[Any, Any]:
    """Reads a msgpack map. msgpack bounds every declared length by the payload's own."""
    try:
        fields = msgpack.unpackb(payload, strict_map_key=False, unicode_errors="surrogateescape")
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise WireError(f"received malformed msgpack ({error!r})") from None
    if not isinstance(fields, dict):
        raise WireError("received msgpack that is not a map")
    return fields
