"""The addresses that a loader and the commands take."""

import contextlib
import os
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from batchwell.wire.errors import InvalidInput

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
