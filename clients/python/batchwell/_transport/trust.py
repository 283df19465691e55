"""The authorities that a client trusts, which are the same for https:// and grpcs://."""

import contextlib
import os
import re
import ssl
from pathlib import Path

from batchwell.wire.errors import InvalidInput

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def tls_context() -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=os.environ.get("BATCHWELL_TLS_CA") or None)
    except OSError as error:
        raise InvalidInput(f"BATCHWELL_TLS_CA names no certificate file: {error}") from None


def grpc_roots() -> bytes | None:
    """As PEM. grpcio reads no system's store, and its own list serves where there is none."""
    # These include Windows' store, but neither a folder's certificates nor a server's own.
    loaded = tls_context().get_ca_certs(binary_form=True)
    found = [ssl.DER_cert_to_PEM_cert(each).strip().encode() for each in loaded]
    for file in _files():
        with contextlib.suppress(OSError):  # as OpenSSL passes over what it cannot read
            found += _CERTIFICATE.findall(Path(file).read_bytes())
    return b"\n".join(dict.fromkeys(found)) or None


def _files() -> list[str | Path]:
    if chosen := os.environ.get("BATCHWELL_TLS_CA"):
        return [chosen]
    system = ssl.get_default_verify_paths()
    folders = os.environ.get(system.openssl_capath_env, system.openssl_capath).split(os.pathsep)
    hashed = [file for each in folders if each for file in Path(each).glob("????????.[0-9]")]
    named = [system.cafile, os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")]
    return [*filter(None, named), *hashed]
