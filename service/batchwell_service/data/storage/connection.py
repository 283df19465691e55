"""Sends requests to an endpoint, waits out what may pass, and words what doesn't."""

import contextlib
import errno
import html
import logging
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urljoin, urlsplit

import urllib3
from requests.utils import get_auth_from_url, get_environ_proxies, select_proxy
from urllib3 import BaseHTTPResponse as Response
from urllib3.exceptions import HTTPError, InvalidHeader, LocationValueError

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.scanning import CONCURRENT_READS
from batchwell_service.data.storage.endpoint import Endpoint

log = logging.getLogger("batchwell")
Result = TypeVar("Result")
_Pool = urllib3.HTTPConnectionPool | urllib3.ProxyManager

SCAN_PATIENCE = 60.0  # seconds for which a request is tried again
# A worker gives up soon, since the gateway tries again too; later if the server asks it to wait.
_BRIEF_PATIENCE, _ASKED_PATIENCE = 0.5, 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_LONGEST_RETRY_AFTER = 300
_SECONDS_BETWEEN_WARNINGS = 10
_MAX_REDIRECTS = 10
_SENT_AT_ONCE = 1 << 16
# S3 and its imitators send some passing faults with a status such as 400 or 403.
_PASSING = re.compile(
    r"<Code>(RequestTimeout|PriorRequestNotComplete|SlowDown|TooManyRequests|\w*Throttl"
    r"|(Request|Bandwidth)?LimitExceeded|ProvisionedThroughputExceeded|TransactionInProgress)"
)
# A stalled read ends well before a worker's sample_timeout; a slow one may go on.
_TIMEOUT = urllib3.Timeout(connect=5, read=15)


class Refused(OSError):
    """An answer that asking again would not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
        self.errno = errno.EACCES if status in (401, 403) else None


class Connection:
    def __init__(self, endpoint: Endpoint, is_patient: bool) -> None:
        self._endpoint, self._is_patient = endpoint, is_patient
        self._pools: dict[tuple[str, str], _Pool] = {}
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        self._has_answered = False
        self._quiet_until, self._why_quiet = 0.0, ""  # a Retry-After holds for every thread
        self._next_warning = 0.0

    def close(self) -> None:
        """Ends the waits, which would keep an interrupted program from exiting."""
        self._is_closed.set()

    def request(
        self,
        method: str,
        key: str,
        take: Callable[[Response], Result],
        where: str,
        headers: dict[str, str] | None = None,
        query: dict[str, str] | None = None,
        body: bytes = b"",
    ) -> Result:
        """`take` reads a successful answer, and is called again if the connection breaks."""
        url = f"{self._endpoint.base}/{quote(key, errors='surrogateescape')}"
        if tail := urlencode(query, quote_via=quote) if query else self._endpoint.query:
            url += f"?{tail}"
        pause, failed_at, may_renew = _FIRST_PAUSE, None, True
        wait, reason, started = 0.0, self._why_quiet, time.monotonic()
        failure = f"cannot {'write' if method == 'PUT' else 'read'} {where}"
        while True:
            if (wait := max(wait, self._quiet_until - time.monotonic())) > 0:
                failed_at = failed_at or time.monotonic()
                self._wait(wait, started, failed_at, f"{failure}: {reason}")
            try:
                with self._answer(method, url, headers or {}, body) as answer:
                    self._check(answer)
                    return take(answer)
            except Refused as refusal:
                if not (refusal.status in (400, 401, 403) and may_renew and self._endpoint.renew()):
                    raise Refused(f"{failure}: {refusal}", refusal.status) from None
                may_renew, wait, reason = False, 0.0, str(refusal)
            except LocationValueError:
                raise InvalidInput(f"{where} has no valid address; correct it") from None
            except (HTTPError, ConnectionError) as error:
                reason = _plain(error)
                wait, pause = pause * random.uniform(0.5, 1), min(2 * pause, _LONGEST_PAUSE)
            except OSError as error:
                raise OSError(f"{failure}: {error}") from None

    def _wait(self, seconds: float, started: float, failed_at: float, trouble: str) -> None:
        now = time.monotonic()
        # An address that has never answered is more likely mistyped than busy.
        if not (self._is_patient and self._has_answered):
            patience = _ASKED_PATIENCE if self._quiet_until > now else _BRIEF_PATIENCE
            if now + seconds - started > patience:
                raise OSError(trouble)
        elif now - failed_at > SCAN_PATIENCE:
            raise OSError(f"{trouble}; the next start goes on from here")
        elif now + seconds - failed_at >= 1 and now >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            log.warning("%s; trying again", trouble)
        if self._is_closed.wait(seconds):
            raise OSError(trouble)

    def _check(self, answer: Response) -> None:
        self._has_answered, status = True, answer.status
        if status in (200, 206):
            return
        reason = f"{status} {answer.reason or ''}".strip()
        body = answer.read(1 << 14).decode(errors="replace")
        if said := re.findall(r"<(?:Code|Message)>([^<]+)<", body):
            reason += f" ({_plain(html.unescape(': '.join(said)))})"
        if status in (408, 429) or (status >= 500 and status != 501) or _PASSING.search(body):
            with contextlib.suppress(InvalidHeader):
                if asked := urllib3.Retry().get_retry_after(answer):
                    until = time.monotonic() + min(asked, _LONGEST_RETRY_AFTER)
                    self._quiet_until, self._why_quiet = max(until, self._quiet_until), reason
            raise ConnectionError(reason)
        if status in (301, 400) and (region := answer.headers.get("x-amz-bucket-region")):
            reason += f"; {self._endpoint.advice}: the bucket needs AWS_REGION={region}"
        elif status in (301, 400, 401, 403):
            reason += f"; {self._endpoint.advice}"
        raise Refused(reason, status)

    @contextlib.contextmanager
    def _answer(
        self, method: str, url: str, headers: dict[str, str], body: bytes
    ) -> Iterator[Response]:
        headers = headers | {"Content-Length": str(len(body))} if body else headers
        home = urlsplit(url)[:2]
        for _ in range(_MAX_REDIRECTS):
            parts = urlsplit(url)
            origin, path = parts[:2], f"{parts.path or '/'}?{parts.query}".removesuffix("?")
            if origin[0] != "https" and (home[0], origin[0]) != ("http", "http"):
                raise OSError("the server redirects to an address that is not https://")
            login = self._endpoint.authorize(method, url, body) if origin == home else {}
            pool = self._pool(origin)
            target = url if isinstance(pool, urllib3.ProxyManager) else path
            # In pieces, since the time limit holds for each.
            pieces = [body[at : at + _SENT_AT_ONCE] for at in range(0, len(body), _SENT_AT_ONCE)]
            answer = pool.urlopen(
                method,
                target,
                body=pieces or None,
                redirect=False,
                headers=headers | login,
                preload_content=False,
            )
            try:
                if not (location := answer.get_redirect_location()):
                    yield answer
                    return
                url = urljoin(url, location)
            finally:
                if answer.length_remaining is not None and answer.length_remaining < 1 << 14:
                    answer.drain_conn()
                answer.close()  # the socket too, if a body is still coming
                answer.release_conn()
        raise OSError("the server redirects without end")

    def _pool(self, origin: tuple[str, str]) -> _Pool:
        with self._lock:
            if origin not in self._pools:
                self._pools[origin] = _new_pool("://".join(origin), self._endpoint.authorities)
            return self._pools[origin]


def _new_pool(origin: str, authorities: str | None) -> _Pool:
    is_secure = origin.startswith("https")
    settings: dict[str, Any] = {"maxsize": CONCURRENT_READS, "timeout": _TIMEOUT, "retries": False}
    if is_secure:
        settings["ssl_context"] = ssl.create_default_context(cafile=authorities)
    if not (proxy := select_proxy(origin, get_environ_proxies(origin))):
        return urllib3.connection_from_url(origin, **settings)  # a manager parses each URL twice
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = get_auth_from_url(proxy)
    headers = urllib3.make_headers(proxy_basic_auth=":".join(login)) if any(login) else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers, **settings)


def _plain(error: object) -> str:
    """On one line, and without a URL's password or query."""
    return re.sub(r"(?<=://)[^/\s]*@|\?\S+|<urllib3[^>]*>: ", "", " ".join(str(error).split()))[
        :400
    ]
