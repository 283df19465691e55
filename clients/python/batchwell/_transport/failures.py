"""Errors for what a gateway did not say itself: a proxy's answer, another server's, or none."""

from batchwell.wire.errors import Error, InvalidInput, NotAGateway, Unavailable
from batchwell.wire.text import one_line


def shown(address: str, ip: str | None) -> str:
    return f"{address} [{ip}]" if ip else address


def of_http_status(address: str, status: int, sent: int) -> Error:
    if status == 413:
        return too_large(address, "HTTP 413", sent)
    if status in (408, 429) or status >= 500:
        return Unavailable(f"{address} answers with HTTP {status}")
    return not_a_gateway(address, f"HTTP {status}")


def not_a_gateway(address: str, answer: str) -> Error:
    return NotAGateway(
        f"{address} is not a Batchwell gateway (it answers with {answer}); check the host and "
        "port, and the routes of any proxy on the way"
    )


def too_large(address: str, answer: str, sent: int) -> Error:
    return InvalidInput(
        f"a request of {sent} bytes to {address}, or its reply, is over the size limit "
        f"({one_line(answer)[:200]}); shorten subset, or raise the limit of any proxy on the way"
    )


def unreachable(address: str, details: str) -> Error:
    protocol, secure = ("gRPC", "grpcs") if address.startswith("grpc") else ("HTTP", "https")
    advice = (
        f"check that `batchwell serve` runs there, that this is its {protocol} port, and that "
        f"{secure}:// is used exactly if it has TLS"
    )
    if "connection refused" in details.lower():
        details = "connection refused"
    if "CERTIFICATE_VERIFY_FAILED" in details:
        advice = (
            "its certificate must name this host, and come from an authority in the system's "
            "store or in the file that BATCHWELL_TLS_CA names"
        )
    return Unavailable(f"no gateway answers at {address} ({one_line(details)[:200]}); {advice}")
