"""Chooses the transport for an address."""

import contextlib
import os
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from batchwell._transport.base import Transport
from batchwell.wire.errors import Error, InvalidInput

Target = str | os.PathLike[str] | Sequence[str]

_DEFAULT_PORTS = {"grpc": 50051, "grpcs": 50051, "http": 80, "https": 443}
_FORMS = "use grpc://HOST:PORT, grpcs://, http://, https:// or the path of a pipelines file"


def parse_target(target: Target) -> list[str]:
    """Gateway URLs, or the absolute path of one pipelines file. Opens nothing."""
    if isinstance(target, str | os.PathLike):
        text = os.fspath(target)
        if re.fullmatch(r"[\w.\-\[\]:]+:\d+", text):
            raise InvalidInput(f"the address {text!r} has no scheme; write grpc://{text}")
        if "://" not in text:
            return [os.path.abspath(os.path.expanduser(text))]
        target = text.split(",")
    if not isinstance(target, Sequence) or not target:
        raise InvalidInput(f"{target!r} is not an address; {_FORMS}")
    return [_checked_url(str(address).strip()) for address in target]


def _checked_url(address: str) -> str:
    problem = _FORMS
    with contextlib.suppress(ValueError):
        url = urlsplit(address)
        is_plain = address.isprintable() and "@" not in url.netloc
        if url.scheme in _DEFAULT_PORTS and url.hostname and is_plain:
            port = "" if url.port is not None else f":{_DEFAULT_PORTS[url.scheme]}"
            problem = f"{url.hostname!r} is not a host name"
            # The codec is the one that sockets use. It refuses an empty label and a long one.
            if re.fullmatch(rb"[\w.:%-]+", url.hostname.encode("idna")):
                return f"{url.scheme}://{url.netloc.rstrip(':')}{port}{url.path.rstrip('/')}"
    raise InvalidInput(f"{address!r} is not an address; {problem}")


def remote_transport(address: str, token: str | None) -> Transport:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("the token must be printable ASCII; check token= and BATCHWELL_TOKEN")
    if address.startswith("grpc"):
        from batchwell._transport.grpc import GrpcTransport

        return GrpcTransport(address, token)
    from batchwell._transport.http import HttpTransport

    return HttpTransport(address, token)


def connect(address: str, pipeline: str, token: str | None, workers: int | None) -> Transport:
    if "://" in address:
        return remote_transport(address, token)
    try:
        from batchwell_service.app.local import LocalTransport
    except ModuleNotFoundError as error:
        raise Error(
            f"local mode needs the service's packages ({error.name} is missing); "
            "install Batchwell with its [service] extra, or give a gateway's address"
        ) from None
    return LocalTransport(address, pipeline, workers)
