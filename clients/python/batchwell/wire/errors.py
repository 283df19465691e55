"""Errors, and the codes under which they cross the wire."""

from batchwell.wire.text import safe_lines


class Error(Exception):
    """The base of everything that Batchwell raises."""

    code = "failed"


class BadSample(Error):
    """A sample that can never be made. Another row stands in for it."""


class BadSampleWarning(UserWarning):
    """Names a sample that was replaced by a stand-in."""


class InvalidInput(Error, ValueError):
    """A wrong argument, option or file."""

    code = "invalid"


class NotFound(Error):
    code = "not_found"


class Unauthenticated(Error):
    code = "unauthenticated"


class Forbidden(Error):
    """A request that a web page may have sent to a gateway without a token."""

    code = "forbidden"


class Changed(Error):
    """The data or the pipeline are no longer what the stream began with."""

    code = "changed"


class Unavailable(Error):
    """A fault that may heal, so the client opens its stream again."""

    code = "unavailable"


class WireError(Unavailable):
    """Bytes that break the wire format."""


class NotAGateway(Unavailable):
    """The answer of another server, or of a proxy that has no route to a gateway just now."""


class Timeout(Error, TimeoutError):
    pass


def error_from_code(code: str, message: str) -> Error:
    message = safe_lines(str(message))  # it may name a file, and ends up in the trainer's log
    for kind in (InvalidInput, NotFound, Unauthenticated, Forbidden, Changed, Unavailable):
        if kind.code == code:
            return kind(message)
    return Error(message)
