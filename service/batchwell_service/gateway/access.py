"""Who may connect, and where the gateway listens."""

import errno
import functools
import hashlib
import hmac
import ipaddress
import logging
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from batchwell.wire.errors import InvalidInput, Unauthenticated
from batchwell_service.base.sites import Headers, Sites, host_names

log = logging.getLogger("batchwell")


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_anonymous: bool = False
    allow_hosts: str = ""
    host_flag: str = "--host"
    # In the processes of `serve --gateways`: what `host` stood for when their parent checked it.
    shared_address: str | None = None

    @property
    def shares_ports(self) -> bool:
        return bool(self.shared_address)

    def check(self) -> None:
        is_loopback = ipaddress.ip_address(self.address).is_loopback
        if not (is_loopback or self.token or self.allow_anonymous):
            raise InvalidInput(
                f"--host {self.host} would open the data to the network; "
                "set --token, or pass --allow-anonymous"
            )
        host_names(self.allow_hosts)
        if self.token and not all("!" <= character <= "~" for character in self.token):
            raise InvalidInput("--token must be printable ASCII without spaces")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidInput("--tls-cert and --tls-key go together; give both")
        if self.tls_cert:
            try:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
            except OSError as error:
                raise InvalidInput(
                    f"cannot use --tls-cert {self.tls_cert} with --tls-key {self.tls_key} "
                    f"({error.strerror}); give a PEM certificate and its unencrypted key"
                ) from None
        elif self.token and not is_loopback:
            log.warning(
                "without --tls-cert and --tls-key, the token and the data travel unencrypted"
            )

    @functools.cached_property  # so that the address that was checked is the one that is bound
    def address(self) -> str:
        if self.shared_address:
            return self.shared_address
        try:
            found = socket.getaddrinfo(self.host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise InvalidInput(
                f"{self.host_flag} {self.host!r} is not a known name or address"
            ) from None
        return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])

    def endpoint(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"

    def addresses(self, grpc_port: int, http_port: int) -> str:
        tail = "s://" if self.tls_cert else "://"
        return f"grpc{tail}{self.endpoint(grpc_port)} and http{tail}{self.endpoint(http_port)}"

    def reserve(self, port: int, flag: str) -> socket.socket:
        """Keeps a free port for processes that share it. It takes no connections itself."""
        with self.bind(port, flag) as listener:
            family, where = listener.family, listener.getsockname()
        held = socket.socket(family)
        if family == socket.AF_INET6:
            held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            held.setsockopt(socket.SOL_SOCKET, option, 1)
        held.bind(where)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or a stranger could listen
        return held

    def bind(self, port: int, flag: str) -> socket.socket:
        """Either family's wildcard stands for all addresses of both, as it does for gRPC."""
        address, is_dual = self.address, False
        if ipaddress.ip_address(address).is_unspecified:
            is_dual = socket.has_dualstack_ipv6()
            address = "::" if is_dual else "0.0.0.0"
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            return socket.create_server(
                (address, port),
                family=family,
                backlog=1024,
                dualstack_ipv6=is_dual,
                reuse_port=self.shares_ports,
            )
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            problem = "the port is in use" if in_use else str(error.strerror).split(" (")[0]
            raise InvalidInput(
                f"cannot listen on {self.endpoint(port)}: {problem}; "
                f"choose another {flag}{'' if in_use else f' or {self.host_flag}'}"
            ) from None

    @functools.cached_property
    def sites(self) -> Sites:
        names = host_names(self.allow_hosts) | {self.host.lower()}
        return Sites(names, serves_network=self.allow_anonymous)

    def authorize(self, headers: Headers) -> None:
        if not self.token:
            self.sites.check(headers)
            return
        scheme, _, offered = dict(headers).get("authorization", "").partition(" ")
        if not (
            hmac.compare_digest(_digest(offered), _digest(self.token))
            and scheme.lower() == "bearer"
        ):
            raise Unauthenticated(
                "the gateway's token is missing or wrong; pass token= or set BATCHWELL_TOKEN"
            )


def _digest(token: str) -> bytes:
    """Digests have one length, so the time of a comparison doesn't tell the token's."""
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()
