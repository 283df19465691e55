"""Reads requests and reports from the network, and measures their parts before it parses them.

Parsed, a value can take 30 times its size, and a parser keeps the GIL from every stream until it
is done. So only the subset may be large, and it is read in pieces, into 8 bytes a row.
"""

import array
import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec
from google.protobuf.message import DecodeError

from batchwell.wire import proto
from batchwell.wire.errors import InvalidInput
from batchwell.wire.messages import Report, Request
from batchwell.wire.proto import pb
from batchwell_service.gateway.requests import MAX_OPTIONS_CHARACTERS, OPTIONS_ARE_TOO_LONG

T = TypeVar("T")

MAX_SUBSET_ROWS = 10_000_000  # more different rows than a request has room for
MAX_OTHER_BYTES = 16 * MAX_OPTIONS_CHARACTERS  # JSON may spell one character in 12 bytes
_MAX_PROTO_FIELDS = 4096
_PIECE = 1 << 16
_CONTINUING_BYTES = bytes(range(0x80, 0x100))  # of a varint
_VARINT, _SIZED = 0, 2
_SIZE_OF_WIRE_TYPE = {1: 8, 5: 4}
_SUBSET, _OPTIONS = pb.Request.SUBSET_ROWS_FIELD_NUMBER, pb.Request.OPTIONS_JSON_FIELD_NUMBER


class _Outline(msgspec.Struct):
    options: msgspec.Raw = msgspec.Raw()
    subset_rows: msgspec.Raw = msgspec.Raw()


def request_from_json(body: bytes) -> Request:
    outline = _from_json(body, _Outline)
    _check_sizes(len(outline.options), len(body) - len(outline.subset_rows))
    listed = bytes(outline.subset_rows) or b"[]"
    if not listed.startswith(b"["):
        raise InvalidInput("subset_rows must be a list of whole numbers")
    _check_row_count(listed.count(b",") + 1)
    others = _from_json(body, dict[str, msgspec.Raw])
    others.pop("subset_rows", None)
    request = _from_json(msgspec.json.encode(others), Request)
    return dataclasses.replace(request, subset_rows=_compact(_json_rows(listed)))


def report_from_json(body: bytes) -> Report:
    _check_sizes(0, len(body))
    return _from_json(body, Report)


def request_from_proto(data: bytes) -> Request:
    with _reading_proto():
        sizes, row_count = collections.Counter[int](), 0
        for number, value in _proto_fields(data):
            sizes[number] += len(value)
            if number == _SUBSET:
                row_count += _count_varints(value)
        _check_sizes(sizes[_OPTIONS], len(data) - sizes[_SUBSET])
        _check_row_count(row_count)
        message = pb.Request.FromString(data)
    rows = message.subset_rows
    subset = _compact(rows[start : start + _PIECE] for start in range(0, len(rows), _PIECE))
    message.ClearField("subset_rows")
    return dataclasses.replace(proto.unpack_request(message), subset_rows=subset)


def report_from_proto(data: bytes) -> Report:
    _check_sizes(0, len(data))
    with _reading_proto():
        return proto.unpack_report(pb.TrainerReport.FromString(data))


def reload_id_from_proto(data: bytes) -> str:
    _check_sizes(0, len(data))
    with _reading_proto():
        return pb.ReloadRequest.FromString(data).id


def _check_sizes(options: int, all_but_subset: int) -> None:
    if options > MAX_OTHER_BYTES:
        raise InvalidInput(OPTIONS_ARE_TOO_LONG)
    if all_but_subset > MAX_OTHER_BYTES:
        raise InvalidInput(
            f"the fields other than subset_rows are over the limit of {MAX_OTHER_BYTES >> 10} KiB"
        )


def _check_row_count(count: int) -> None:
    if count > MAX_SUBSET_ROWS:
        raise InvalidInput(f"subset is over the limit of {MAX_SUBSET_ROWS} rows; shorten it")


def _compact(pieces: Iterable[list[int]]) -> "array.array[int]":
    rows = array.array("q")
    try:
        for piece in pieces:
            rows.fromlist(piece)
    except OverflowError:
        raise InvalidInput("subset names a row that is not from 0 to 2**63 - 1") from None
    return rows


def _from_json(text: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidInput(f"the body is not a request in JSON: {error}") from None


def _json_rows(listed: bytes) -> Iterator[list[int]]:
    """A cut inside anything but a list of numbers leaves a piece that is refused."""
    start, stop = 1, len(listed) - 1
    while start < stop:
        end = comma if (comma := listed.find(b",", start + _PIECE)) > 0 else stop
        try:
            yield msgspec.json.decode(b"[%b]" % listed[start:end], type=list[int])
        except msgspec.DecodeError:
            raise InvalidInput("subset_rows must be a list of whole numbers") from None
        start = end + 1


@contextlib.contextmanager
def _reading_proto() -> Iterator[None]:
    try:
        yield
    except DecodeError:
        raise InvalidInput("the request is not a message of batchwell.proto") from None


def _proto_fields(data: bytes) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and bytes. protobuf itself can only parse all of them."""
    rest = memoryview(data)
    for _ in range(_MAX_PROTO_FIELDS):
        if not rest:
            return
        tag, rest = _take_varint(rest)
        number, wire_type = divmod(tag, 8)
        if wire_type == _SIZED:
            size, rest = _take_varint(rest)
        elif wire_type == _VARINT:
            size = len(rest) - len(_take_varint(rest)[1])
        elif not (size := _SIZE_OF_WIRE_TYPE.get(wire_type, 0)):
            raise DecodeError
        yield number, rest[:size]
        rest = rest[size:]
    raise InvalidInput(f"the request has {_MAX_PROTO_FIELDS} fields or more; pack subset_rows")


def _take_varint(data: memoryview) -> tuple[int, memoryview]:
    value = 0
    for place, byte in enumerate(data[:10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, data[place + 1 :]
    raise DecodeError


def _count_varints(data: memoryview) -> int:
    pieces = (bytes(data[start : start + _PIECE]) for start in range(0, len(data), _PIECE))
    return sum(len(piece.translate(None, _CONTINUING_BYTES)) for piece in pieces)
