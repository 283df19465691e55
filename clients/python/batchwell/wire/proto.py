"""The gRPC spelling of the messages."""

import json
from typing import Any

from batchwell.v1 import batchwell_pb2
from batchwell.wire.errors import InvalidInput, WireError
from batchwell.wire.frames import MAX_FRAME, Buffer
from batchwell.wire.messages import Description, Report, Request

pb = batchwell_pb2

SERVICE = "batchwell.v1.Batchwell"
STATUS_OF_CODE = {
    "invalid": "INVALID_ARGUMENT",
    "not_found": "NOT_FOUND",
    "unauthenticated": "UNAUTHENTICATED",
    "forbidden": "PERMISSION_DENIED",
    "changed": "FAILED_PRECONDITION",
    "unavailable": "UNAVAILABLE",
    "failed": "ABORTED",
}
REFUSAL = ("batchwell-error", "1")  # the trailer on a status that the gateway itself has set
MAX_FRAME_MESSAGE = MAX_FRAME + 1024
_DATA_FIELD = 0x0A


def pack_request(request: Request) -> bytes:
    fields = dict(vars(request))
    return pb.Request(options_json=json.dumps(fields.pop("options")), **fields).SerializeToString()


def unpack_request(message: pb.Request) -> Request:
    try:
        options = json.loads(message.options_json or "{}")
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise InvalidInput("options_json must be a JSON object")
    fields = {name: getattr(message, name, None) for name in Request.__dataclass_fields__}
    fields.update(
        options=options,
        world_size=message.world_size or 1,
        subset_rows=tuple(message.subset_rows),
        codecs=tuple(message.codecs),
    )
    return Request(**fields)  # type: ignore[arg-type]


def pack_description(description: Description) -> bytes:
    fields = dict(vars(description))
    return pb.Description(meta_json=json.dumps(fields.pop("meta")), **fields).SerializeToString()


def unpack_description(data: bytes) -> Description:
    message = pb.Description.FromString(data)
    return Description(
        message.plan_fingerprint,
        message.output_fingerprint,
        message.rows,
        message.steps,
        message.grouped,
        json.loads(message.meta_json),
        dict(message.checksums),
        message.samples,
        message.version,
        message.newest_version,
    )


def pack_column(page: bytes) -> bytes:
    return pb.ColumnPage(data=page).SerializeToString()


def unpack_column(data: bytes) -> bytes:
    return pb.ColumnPage.FromString(data).data


def pack_report(report: Report) -> bytes:
    return pb.TrainerReport(**vars(report)).SerializeToString()


def unpack_report(message: pb.TrainerReport) -> Report:
    return Report(**{name: getattr(message, name) for name in Report.__dataclass_fields__})


def pack_status(status: Any) -> bytes:
    return pb.Status(json=json.dumps(status)).SerializeToString()


def unpack_status(data: bytes) -> Any:
    return json.loads(pb.Status.FromString(data).json)


def frame_prefix(size: int) -> bytes:
    """What makes a frame of this size a `Frame` message."""
    prefix = bytearray([_DATA_FIELD])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def pack_frame(frame: Buffer) -> bytes:
    """A `Frame` message, written by hand: protobuf's copies of 1 MiB cost several times more."""
    return b"".join((frame_prefix(len(frame)), frame))


def unpack_frame(message: Buffer) -> memoryview:
    size = 0
    if message[:1] == bytes([_DATA_FIELD]):
        for place, byte in enumerate(message[1:4]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return memoryview(message)[place + 2 : place + 2 + size]
    raise WireError("a gRPC message is not a Batchwell frame")
