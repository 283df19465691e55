"""Reaches a gateway over HTTP."""

import contextlib
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import Any

import httpx

from batchwell._errors import Error, InvalidInput, Unavailable, error_from_code
from batchwell._wire.frames import split_frames
from batchwell._wire.http import NOT_A_PAGE
from batchwell._wire.messages import FRAMES_MEDIA_TYPE, REPORT_SECONDS, Description, Report, Request


class HttpTransport:
    def __init__(self, address: str, token: str | None) -> None:
        self._address = address
        authorities = os.environ.get("BATCHWELL_TLS_CA") or None
        try:
            trust = ssl.create_default_context(cafile=authorities)
        except OSError as error:
            raise InvalidInput(f"BATCHWELL_TLS_CA names no certificate file: {error}") from None
        self._client = httpx.Client(
            base_url=address,
            headers=[NOT_A_PAGE, *([("authorization", f"Bearer {token}")] if token else [])],
            verify=trust,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def describe(self, request: Request, patience: float) -> Description:
        fields = self._fetch("POST", "/v1/describe", patience, vars(request))
        try:
            return Description(**{name: fields[name] for name in Description.__dataclass_fields__})
        except (KeyError, TypeError):
            raise self._not_a_gateway() from None

    def status(self, patience: float) -> Any:
        return self._fetch("GET", "/v1/status", patience)

    def _report(self, report: Report) -> None:
        self._fetch("POST", "/v1/report", REPORT_SECONDS, vars(report))

    def _fetch(self, method: str, route: str, patience: float, body: Any = None) -> Any:
        try:
            response = self._client.request(method, route, json=body, timeout=patience)
        except httpx.HTTPError as error:
            raise _unreachable(self._address, error) from None
        if not response.is_success:
            raise self._refusal(response)
        try:
            return response.json()
        except ValueError:
            raise self._not_a_gateway() from None

    def open(self, request: Request, patience: float) -> "HttpCall":
        post = self._client.build_request(
            "POST", "/v1/stream", json=vars(request), timeout=patience
        )
        try:
            response = self._client.send(post, stream=True)
            if response.headers.get("content-type") == FRAMES_MEDIA_TYPE:
                return HttpCall(self._address, response, self._report)
            response.read()
        except httpx.HTTPError as error:
            raise _unreachable(self._address, error) from None
        raise self._refusal(response)

    def close(self) -> None:
        self._client.close()

    def _refusal(self, response: httpx.Response) -> Error:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            refusal = response.json()["error"]
            return error_from_code(refusal["code"], refusal["message"])
        if response.status_code in (408, 429, 500, 502, 503, 504):  # from a proxy on the way
            return Unavailable(f"{self._address} answers with HTTP {response.status_code}")
        return self._not_a_gateway()

    def _not_a_gateway(self) -> Error:
        return InvalidInput(f"{self._address} is not a Batchwell gateway; check the host and port")


class HttpCall:
    def __init__(
        self, address: str, response: httpx.Response, report: Callable[[Report], None]
    ) -> None:
        self._address, self._response, self._report = address, response, report
        self._socket = response.extensions["network_stream"].get_extra_info("socket")

    def frames(self) -> Iterator[bytes]:
        try:
            yield from split_frames(self._response.iter_raw())
        except httpx.HTTPError as error:
            raise _unreachable(self._address, error) from None
        finally:
            self._response.close()

    def report(self, report: Report) -> None:
        self._report(report)

    def abort(self) -> None:
        # Unlike close(), this wakes the reader, and works while a forked child holds a copy.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


def _unreachable(address: str, error: httpx.HTTPError) -> Unavailable:
    return Unavailable(
        f"no gateway answers at {address} ({str(error)[:200] or type(error).__name__}); check that "
        "`batchwell serve` runs there, that this is its HTTP port, and that https:// is used "
        "exactly if it has TLS"
    )
