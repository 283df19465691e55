"""Chooses the transport for an address."""

import contextlib
import os
from typing import Any

from batchwell._ranks import local_world_size
from batchwell._transport.base import RemoteTransport, Transport
from batchwell.wire.addresses import parse_target
from batchwell.wire.errors import Error, InvalidInput
from batchwell.wire.pythons import why_no_service


def remote_transport(address: str, token: str | None) -> RemoteTransport:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("the token must be printable ASCII; check token= and BATCHWELL_TOKEN")
    if address.startswith("grpc"):
        from batchwell._transport.grpc import GrpcTransport

        return GrpcTransport(address, token)
    from batchwell._transport.http import HttpTransport

    return HttpTransport(address, token)


def gateway_status(address: str, token: str | None = None, timeout: float = 5) -> Any:
    """What `/v1/status` gives: a gateway's pipelines, workers and trainers."""
    with contextlib.closing(_to_gateway(address, token)) as transport:
        return transport.status(timeout)


def gateway_reload(
    address: str, reload_id: str, token: str | None = None, timeout: float = 5
) -> Any:
    """What `/v1/reload` gives. The first call with an id begins the reload."""
    with contextlib.closing(_to_gateway(address, token)) as transport:
        return transport.reload(reload_id, timeout)


def _to_gateway(address: str, token: str | None) -> RemoteTransport:
    if "://" not in (url := parse_target(address)[0]):
        raise InvalidInput(f"{address!r} is not an address; write it like http://127.0.0.1:8080")
    return remote_transport(url, token or os.environ.get("BATCHWELL_TOKEN"))


def connect(address: str, pipeline: str, token: str | None, workers: int | None) -> Transport:
    if "://" in address:
        return remote_transport(address, token)
    if reason := why_no_service():
        raise Error(f"local mode {reason}")
    try:
        from batchwell_service.app.local import LocalTransport
    except ModuleNotFoundError as error:
        raise Error(
            f"local mode needs the service's packages ({error.name} is missing); "
            "install Batchwell with its [service] extra, or give a gateway's address"
        ) from None
    return LocalTransport(address, pipeline, workers, local_world_size)
