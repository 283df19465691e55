"""Where the files behind a URL are asked for, and with which credentials."""

import os

from requests.utils import get_auth_from_url, urldefragauth
from urllib3.util import make_headers


class Endpoint:
    """A web server. Subclasses stand for buckets."""

    advice = "check the credentials"  # for a refusal
    authorities: str | None = None  # a file of certificates, in place of the system's

    def __init__(self, url: str) -> None:
        address, _, self.query = url.partition("?")
        self.base = urldefragauth(address).rstrip("/")
        login = get_auth_from_url(address)
        self._login = make_headers(basic_auth=":".join(login)) if any(login) else {}

    def authorize(self, method: str, url: str, body: bytes = b"") -> dict[str, str]:
        """The headers that a request needs. Raises ConnectionError for a failure that may pass."""
        return self._login

    def renew(self) -> bool:
        """Called after a refusal. Whether the next request may have other credentials."""
        return False


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")
