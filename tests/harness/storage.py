"""Servers on loopback: SeaweedFS for S3, and a web server that can be slow or faulty."""

import contextlib
import http.server
import json
import os
import re
import tempfile
import threading
import urllib.parse
import zlib
from pathlib import Path

import httpx

from tests.harness.processes import Process, free_port, wait_until

KEY, SECRET, BUCKET = "dummy-key", "dummy-secret", "photos"
_CLOUD_SETTINGS = ("AWS_", "GOOGLE_", "GCE_", "SERVICE_ACCOUNT")


def use_endpoint(patch, url):
    """Points every cloud client at `url`, with dummy keys and no look-up of real ones."""
    for name in [name for name in os.environ if name.startswith(_CLOUD_SETTINGS)]:
        patch.delenv(name)
    account = {"private_key": "", "private_key_id": "", "client_email": ""}
    address = url.partition("://")[2]
    for name, value in {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": url,
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
            account | {"gcs_base_url": url, "disable_oauth": True}
        ),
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

    def bucket(self, name=BUCKET):
        from obstore.store import S3Store

        keys = {"access_key_id": KEY, "secret_access_key": SECRET}
        return S3Store(name, endpoint=self.url, client_options={"allow_http": True}, **keys)

    def upload(self, prefix, files, bucket=BUCKET):
        client = self.bucket(bucket)
        for name, content in files.items():
            client.put(
                f"{prefix}/{name}", content.encode() if isinstance(content, str) else content
            )
        return f"s3://{bucket}/{prefix}"


class WebServer(http.server.ThreadingHTTPServer):
    """Serves `files`. `before(name)` runs first for each request, and may return a status."""

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.has_ranges = {}, [], True
        self.before = lambda name: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        name = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path[1:])
        self.server.requests.append((self.command, self.path))
        data = self.server.files.get(name)
        status = self.server.before(name) or (404 if data is None else 200)
        data = data if status == 200 else b""
        headers = {"ETag": f'"{zlib.crc32(data)}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and status == 200 and self.server.has_ranges:
            start, size = int(wanted[1]), len(data)
            data = data[start : int(wanted[2]) + 1]
            status = 206 if data else 416
            headers["Content-Range"] = f"bytes {start}-{start + len(data) - 1}/{size}"
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
