"""Chooses the transport for an address."""

import os
from typing import Any

from batchwell._ranks import local_world_size
from batchwell._transport.base import Transport
from batchwell.wire.addresses import parse_target
from batchwell.wire.errors import Error, InvalidInput


def remote_transport(address: str, token: str | None) -> Transport:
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
    if "://" not in (url := parse_target(address)[0]):
        raise InvalidInput(f"{address!r} is not an address; write it like http://127.0.0.1:8080")
    transport = remote_transport(url, token or os.environ.get("BATCHWELL_TOKEN"))
    try:
        return transport.status(timeout)
    finally:
        transport.close()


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
    return LocalTransport(address, pipeline, workers, local_world_size)
