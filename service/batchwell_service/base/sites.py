"""Keeps the pages of other sites away from a port that asks for no token.

A page can send requests to any address that its browser reaches, and it can read the answers once
its site's name resolves to that address. Its Origin and Host headers give it away.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from batchwell.wire.errors import Forbidden, InvalidInput
from batchwell.wire.http import NOT_A_PAGE

Headers = Iterable[tuple[str, str]]  # with names in lower case

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)(?:%[\w.-]+)?\]|([\w.-]+?)\.?)(?::(\d*))?", re.ASCII)
# Nobody can register a name under these.
_PRIVATE_SUFFIXES = (".local", ".internal", ".localdomain", ".home.arpa", ".svc")


def host_names(text: str) -> frozenset[str]:
    """Reads the value of --allow-hosts."""
    names = set()
    for entry in text.replace(",", " ").split():
        name, _ = _split(f"[{entry}]" if _as_address(entry) and ":" in entry else entry)
        if not name:
            raise InvalidInput(
                f"--allow-hosts has {entry!r}; give whole host names, as in a.example,b.example"
            )
        names.add(name)
    return frozenset(names)


@dataclass(frozen=True)
class Sites:
    names: frozenset[str]  # that the operator has given
    serves_network: bool

    def check(self, headers: Headers) -> None:
        headers = list(headers)
        hosts = [value for name, value in headers if name == "host"]
        for host in hosts:
            if not self._is_own(_split(host)[0]) and NOT_A_PAGE not in headers:
                raise Forbidden(
                    f"without a token, the gateway does not answer to the name {host[:100]!r}; "
                    "set --token, or add the name to --allow-hosts"
                )
        for origin in (value for name, value in headers if name == "origin"):
            if not self._is_own_page(origin, hosts[0] if hosts else ""):
                raise Forbidden(
                    f"without a token, the gateway does not answer the pages of {origin[:100]!r}; "
                    "set --token, or add that site's name to --allow-hosts"
                )

    def admits(self, headers: Headers) -> bool:
        try:
            self.check(headers)
        except Forbidden:
            return False
        return True

    def _is_own(self, name: str) -> bool:
        if name in self.names or _is_loopback(name) or name == socket.gethostname().lower():
            return True
        is_private = "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _as_address(name)
        return bool(self.serves_network and name and is_private)

    def _is_own_page(self, origin: str, host: str) -> bool:
        (name, port), (host_name, host_port) = _split(origin.partition("://")[2]), _split(host)
        is_same_host = name == host_name or (_is_loopback(name) and _is_loopback(host_name))
        return name in self.names or bool(name and is_same_host and port == host_port)


def _split(authority: str) -> tuple[str, str]:
    """The name and the port, or nothing if it is malformed."""
    match = _AUTHORITY.fullmatch(authority.strip().lower())
    return (match[1] or match[2], match[3] or "") if match else ("", "")


def _as_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(name: str) -> bool:
    if address := _as_address(name):
        return address.is_loopback or address.is_unspecified
    return name in ("localhost", "localhost.localdomain") or name.endswith(".localhost")
