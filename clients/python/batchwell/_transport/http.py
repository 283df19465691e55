"""Reaches a gateway over HTTP."""

import contextlib
import copy
import dataclasses
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

import httpx

from batchwell._transport import failures
from batchwell._transport.trust import tls_context
from batchwell.wire.errors import Error, InvalidInput, error_from_code
from batchwell.wire.frames import split_frames
from batchwell.wire.http import NOT_A_PAGE, STATUS_OF_CODE
from batchwell.wire.messages import (
    COLUMN_MEDIA_TYPE,
    FRAMES_MEDIA_TYPE,
    REPORT_SECONDS,
    Description,
    Report,
    Request,
)

# A proxy that compresses is slow, and may hold the end of a batch back.
_HEADERS = [NOT_A_PAGE, ("accept-encoding", "identity")]


class HttpTransport:
    def __init__(self, address: str, token: str | None) -> None:
        self._address = address
        self._ip: str | None = None
        try:
            httpx.Request("GET", address)
        except (httpx.InvalidURL, UnicodeError) as error:
            raise InvalidInput(f"{address!r} is not an address; {error}") from None
        # The system's authorities are slow to load, so plain HTTP gets a context that trusts none.
        is_plain = address.startswith("http://")
        self._client = httpx.Client(
            base_url=address,
            headers=[*_HEADERS, *([("authorization", f"Bearer {token}")] if token else [])],
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else tls_context(),
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def at(self, ip: str) -> "HttpTransport":
        pinned = copy.copy(self)
        pinned._address, pinned._ip = failures.shown(self._address, ip), ip
        return pinned

    def describe(self, request: Request, patience: float) -> Description:
        fields = self._fetch("POST", "/v1/describe", patience, vars(request))
        try:
            known = Description.__dataclass_fields__
            return Description(**{name: fields[name] for name in known if name in fields})
        except TypeError:
            raise failures.not_a_gateway(self._address, "other JSON") from None

    def column(self, request: Request, patience: float) -> bytes:
        response = self._send("POST", "/v1/column", patience, vars(request))
        if response.headers.get("content-type") != COLUMN_MEDIA_TYPE:
            raise self._refusal(response)
        return response.content

    def status(self, patience: float) -> Any:
        return self._fetch("GET", "/v1/status", patience)

    def reload(self, reload_id: str, patience: float) -> Any:
        return self._fetch("POST", f"/v1/reload?id={quote(reload_id)}", patience)

    def report(self, report: Report) -> None:
        self._fetch("POST", "/v1/report", REPORT_SECONDS, vars(report))

    def _request(self, method: str, route: str, patience: float, body: Any) -> httpx.Request:
        request = self._client.build_request(method, route, json=body, timeout=patience)
        if self._ip:  # the Host header keeps the name too
            request.extensions["sni_hostname"] = request.url.raw_host.decode()
            request.url = request.url.copy_with(host=self._ip)
        return request

    def _send(self, method: str, route: str, patience: float, body: Any) -> httpx.Response:
        with _reaching(self._address):
            response = self._client.send(self._request(method, route, patience, body))
        if not response.is_success:
            raise self._refusal(response)
        return response

    def _fetch(self, method: str, route: str, patience: float, body: Any = None) -> Any:
        response = self._send(method, route, patience, body)
        try:
            return response.json()
        except ValueError:
            raise self._refusal(response) from None

    def open(self, request: Request, patience: float) -> "HttpCall":
        post = self._request("POST", "/v1/stream", patience, vars(request))
        with _reaching(self._address):
            response = self._client.send(post, stream=True)
            if request.limit and "content-encoding" in response.headers:
                response.close()  # only further batches push the last one out of a compressor
                return self.open(dataclasses.replace(request, limit=0), patience)
            if response.headers.get("content-type", "").startswith(FRAMES_MEDIA_TYPE):
                return HttpCall(self._address, response, self.report)
            response.read()
        raise self._refusal(response)

    def close(self) -> None:
        self._client.close()

    def _refusal(self, response: httpx.Response) -> Error:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            refusal = response.json()["error"]
            if STATUS_OF_CODE[refusal["code"]] == response.status_code:  # proxies have codes too
                return error_from_code(refusal["code"], refusal["message"])
        sent = len(response.request.content)
        return failures.of_http_status(self._address, response.status_code, sent)


class HttpCall:
    def __init__(
        self, address: str, response: httpx.Response, report: Callable[[Report], None]
    ) -> None:
        self._address, self._response, self.report = address, response, report
        self._socket = response.extensions["network_stream"].get_extra_info("socket")

    def frames(self) -> Iterator[bytes]:
        with _reaching(self._address), contextlib.closing(self._response):
            yield from split_frames(self._response.iter_bytes())

    def abort(self) -> None:
        # Unlike close(), this wakes the reader, and works while a forked child holds a copy.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


@contextlib.contextmanager
def _reaching(address: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise failures.unreachable(address, str(error) or type(error).__name__) from None
