"""Finds the gateways behind a loader's addresses. A name may stand for many."""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit


class Gateway(NamedTuple):
    address: str
    ip: str | None = None  # None leaves the host to the transport
    is_spare: bool = False  # probably another of the gateways, under its other kind of address


class Directory:
    def __init__(self, addresses: Sequence[str]) -> None:
        self._found = {address: [Gateway(address)] for address in addresses}
        self._names = [address for address in self._found if _has_name(address)]

    @property
    def may_be_several(self) -> bool:
        return bool(self._names) or len(self._found) > 1

    def look_up(self) -> tuple[Gateway, ...]:
        """In an order that all ranks agree on. A name that fails keeps its last answer."""
        for address in self._names:
            with contextlib.suppress(OSError):
                self._found[address] = _behind(address)
        found = (gateway for gateways in self._found.values() for gateway in gateways)
        return tuple(sorted(found, key=lambda gateway: gateway.is_spare))


def _has_name(address: str) -> bool:
    if "://" not in address:
        return False
    try:
        ipaddress.ip_address(urlsplit(address).hostname or "")
    except ValueError:
        return True
    return False


def _behind(address: str) -> list[Gateway]:
    url = urlsplit(address)
    answers = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_STREAM)
    ips = sorted({str(where[0]) for *_, where in answers if not any(where[3:])})  # has no zone
    families = [ip for ip in ips if ":" not in ip], [ip for ip in ips if ":" in ip]
    usual, spare = sorted(families, key=len, reverse=True)
    if len(usual) == len(spare) <= 1:  # one machine, and the transport finds the way that works
        return [Gateway(address)]
    return [Gateway(address, ip, ip in spare) for ip in (*usual, *spare)]
