"""Turns the way a gRPC call failed into an error for the trainer."""

from batchwell._errors import Error, InvalidInput, Unavailable, error_from_code
from batchwell._wire import proto

_CODE_OF_STATUS = {status: code for code, status in proto.STATUS_OF_CODE.items()}


def error_of_status(address: str, status: str, details: str, is_refusal: bool = False) -> Error:
    """A refusal is the gateway's own answer, and not one of gRPC or a proxy."""
    if is_refusal:
        return error_from_code(_CODE_OF_STATUS.get(status, "failed"), details)
    if status == "UNIMPLEMENTED":
        return InvalidInput(f"{address} is not a Batchwell gateway; check the host and port")
    if status == "RESOURCE_EXHAUSTED":
        return Error(f"a message to or from {address} is over the size limit: {details}")
    if "connection refused" in details.lower():
        details = "connection refused"
    return Unavailable(
        f"no gateway answers at {address} ({details[:200]}); check that `batchwell serve` runs "
        "there, that this is its gRPC port, and that grpcs:// is used exactly if it has TLS"
    )
