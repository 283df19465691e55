"""Turns the way a gRPC call failed into an error for the trainer."""

import re

from batchwell._transport import failures
from batchwell.wire import proto
from batchwell.wire.errors import Error, error_from_code

_CODE_OF_STATUS = {status: code for code, status in proto.STATUS_OF_CODE.items()}
# Only the words tell: RESOURCE_EXHAUSTED is also a proxy's rate limit, and 413 becomes UNKNOWN.
_OF_SIZE = re.compile(r"larger than|too large|exceeds maximum size", re.IGNORECASE)
_HTTP_STATUS = re.compile(r"Received http2 header with status: (\d{3})")  # in grpcio's words


def error_of_status(address: str, status: str, details: str, is_refusal: bool, sent: int) -> Error:
    """A refusal is the gateway's own answer, and not one of gRPC or a proxy.

    `sent` is the request's size in bytes.
    """
    if is_refusal:
        return error_from_code(_CODE_OF_STATUS.get(status, "failed"), details)
    if http_status := _HTTP_STATUS.search(details):
        return failures.of_http_status(address, int(http_status[1]), sent)
    if status == "UNIMPLEMENTED":
        return failures.not_a_gateway(address, "the gRPC status UNIMPLEMENTED")
    if status in ("RESOURCE_EXHAUSTED", "UNKNOWN") and _OF_SIZE.search(details):
        return failures.too_large(address, details, sent)
    return failures.unreachable(address, details)
