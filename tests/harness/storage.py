"""Servers on loopback: SeaweedFS for S3, and a web server that can be slow or faulty."""

import contextlib
import functools
import gzip
import http.server
import json
import os
import re
import tempfile
import threading
import urllib.parse
import zlib
from pathlib import Path
from xml.sax.saxutils import escape

import botocore.session
import httpx

from tests.harness.processes import Process, free_port, wait_until

KEY, SECRET, BUCKET = "dummy-key", "dummy-secret", "photos"
_CLOUD_SETTINGS = ("AWS_", "GOOGLE_", "GCE_", "SERVICE_ACCOUNT")


def use_endpoint(patch, url):
    """Points every cloud client at `url`, with dummy keys and no look-up of real ones."""
    for name in [name for name in os.environ if name.startswith(_CLOUD_SETTINGS)]:
        patch.delenv(name)
    address = url.partition("://")[2]
    for name, value in {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": url,
        "BOTO_CONFIG": os.devnull,
        "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
        "NO_GCE_CHECK": "true",
        "GOOGLE_SKIP_SIGNATURE": "true",
        "GOOGLE_BASE_URL": url,
        "GCE_METADATA_HOST": address,
        "GCE_METADATA_IP": address,
        "NO_PROXY": "127.0.0.1,localhost",
    }.items():
        patch.setenv(name, value)


class Seaweed(Process):
    """Anyone may read its bucket `public`."""

    def __init__(self, folder):
        folder.mkdir(parents=True)
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        users = [
            {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]},
            {"name": "anonymous", "actions": ["Read:public", "List:public"]},
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": users}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self.port = ports["s3.port"]
        self.url = f"http://127.0.0.1:{self.port}"
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        self._sockets = tempfile.TemporaryDirectory()  # their paths must be short
        command = [
            *("weed", f"-logdir={folder}", "server", f"-dir={folder}", "-s3"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=32"),
            *(f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
            *(f"-{part}.localSocket={self._sockets.name}/{part}" for part in ("filer", "s3")),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        super().__init__(command, folder / "weed.log")

    def ready(self):
        def answers():
            assert self.popen.poll() is None, self.log
            with contextlib.suppress(httpx.TransportError):
                web.get(self.url)
                paths = (f"{self._filer}/buckets/{name}/.ready" for name in (BUCKET, "public"))
                return all(web.put(path, content=b"ready").is_success for path in paths)

        with httpx.Client(trust_env=False) as web:
            wait_until(answers, "SeaweedFS")
        return self

    def kill(self):
        super().kill()
        self._sockets.cleanup()
        for socket in re.findall(r"listening on Unix socket (\S+)", self.log):
            Path(socket).unlink(missing_ok=True)

    @functools.cached_property
    def client(self):
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        session = botocore.session.get_session()
        return session.create_client("s3", "us-east-1", endpoint_url=self.url, **keys)

    def upload(self, prefix, files, bucket=BUCKET):
        for name, content in files.items():
            self.client.put_object(Bucket=bucket, Key=f"{prefix}/{name}", Body=content)
        return f"s3://{bucket}/{prefix}"


def s3_error(status, code, **headers):
    """For a WebServer's `before` or `refusal` to return."""
    body = f"<Error><Code>{code}</Code><Message>Said the server.</Message></Error>"
    return status, {key.replace("_", "-"): value for key, value in headers.items()}, body.encode()


class WebServer(http.server.ThreadingHTTPServer):
    """Serves `files`, and lists them as a bucket does.

    `before(name)` runs first for each request. It may return a status, or a status, headers and
    a body. `framing` says how a body's end is told: by "length", "chunks", "gzip" or "closing".
    `refusal(headers)` is like `before`.
    """

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.has_ranges = {}, [], True
        self.before, self.refusal = lambda name: None, lambda headers: None
        self.framing, self.has_tags, self.encodes_keys, self.page_size = "length", True, True, 1000
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url, server = urllib.parse.urlsplit(self.path), self.server
        name, query = urllib.parse.unquote(url.path[1:]), dict(urllib.parse.parse_qsl(url.query))
        server.requests.append((self.command, self.path))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        data = self._listing(name, query) if "list-type" in query else server.files.get(name)
        fault = server.before(name) or server.refusal(self.headers) or (data is None and 404)
        if fault:
            return self._send(*(fault if isinstance(fault, tuple) else (fault, {}, b"")))
        status, headers = 200, {"ETag": f'"{zlib.crc32(data)}"'} if server.has_tags else {}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and server.has_ranges:
            start, size = int(wanted[1]), len(data)
            data = data[start : int(wanted[2]) + 1]
            status = 206 if data else 416
            headers["Content-Range"] = f"bytes {start}-{start + len(data) - 1}/{size}"
        return self._send(status, headers, data)

    do_HEAD = do_POST = do_GET

    def _send(self, status, headers, data):
        if self.server.framing == "gzip":
            data, headers = gzip.compress(data), headers | {"Content-Encoding": "gzip"}
        if self.server.framing == "chunks":
            data = (b"%x\r\n%b\r\n" % (len(data), data) if data else b"") + b"0\r\n\r\n"
            headers = headers | {"Transfer-Encoding": "chunked"}
        elif self.server.framing == "closing":
            headers = headers | {"Connection": "close"}
        else:
            headers = {"Content-Length": len(data)} | headers
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def _listing(self, bucket, query):
        server, start = self.server, int(query.get("continuation-token", 0))
        names = sorted(n for n in server.files if n.startswith(bucket + query.get("prefix", "")))
        spell = urllib.parse.quote_plus if server.encodes_keys else escape
        parts = ["<EncodingType>url</EncodingType>"] if server.encodes_keys else []
        for name in names[start : (end := start + server.page_size)]:
            data = server.files[name]
            parts.append(
                f"<Contents><Key>{spell(name[len(bucket) :])}</Key><Size>{len(data)}</Size>"
                f"<ETag>&quot;{zlib.crc32(data)}&quot;</ETag></Contents>"
            )
        if end < len(names):
            parts.append(f"<NextContinuationToken>{end}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()

    def log_message(self, *arguments):
        pass
