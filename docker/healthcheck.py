"""Asks this container's gateway or worker whether it is ready. The image has no curl."""

import http.client
import os
import ssl
import sys

LOOPBACK = ["127.0.0.1", "::1"]


def connect(host: str, port: int) -> http.client.HTTPConnection:
    if not os.environ.get("BATCHWELL_TLS_CERT") or is_worker:
        return http.client.HTTPConnection(host, port, timeout=8)
    # The certificate names the gateway as trainers see it, and nothing secret is sent here.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=8, context=context)


is_worker = bool(os.environ.get("BATCHWELL_PROBE_PORT"))
port = int(os.environ.get("BATCHWELL_PROBE_PORT" if is_worker else "BATCHWELL_HTTP_PORT") or 8080)
bound = os.environ.get("BATCHWELL_PROBE_HOST" if is_worker else "BATCHWELL_HOST", "").strip("[]")
failures = []
for host in LOOPBACK if bound in ("", "0.0.0.0", "::") else [bound]:
    try:
        connection = connect(host, port)
        connection.request("GET", "/readyz")
        response = connection.getresponse()
    except (OSError, http.client.HTTPException) as error:
        failures.append(f"{host}: {error}")
    else:
        print(response.read().decode())
        sys.exit(response.status != 200)
sys.exit(f"no answer on port {port} ({'; '.join(failures)})")
