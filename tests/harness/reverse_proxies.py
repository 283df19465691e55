"""Proxies that speak HTTP or gRPC themselves, and can answer in a gateway's place."""

import contextlib
import http.server
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx

from tests.harness.processes import NO_TRUST


class _ReverseProxy(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.answer = None  # while it is set, no request reaches the gateway
        self.answered = 0


class HttpProxy(_ReverseProxy):
    """An answer is a status and a body."""

    compression = None  # "gzip" or "deflate", whatever the client accepts

    def __init__(self, gateway):
        super().__init__()
        self._upstream = self.enter_context(
            httpx.Client(base_url=gateway.http, trust_env=False, verify=NO_TRUST)
        )
        methods = {"do_POST": lambda call: self._handle(call), "log_message": lambda *_: None}
        handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
        server = self.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        self.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(server.shutdown)

    def _handle(self, call):
        body = call.rfile.read(int(call.headers["content-length"]))
        with contextlib.suppress(OSError, httpx.HTTPError):
            if answer := self.answer:
                self.answered += 1
                self._reply(call, answer[0], "text/html", [answer[1]])
                return
            with self._upstream.stream("POST", call.path, content=body) as reply:
                self._reply(
                    call, reply.status_code, reply.headers["content-type"], reply.iter_raw()
                )

    def _reply(self, call, status, media_type, chunks):
        call.send_response(status)
        call.send_header("content-type", f"{media_type}; charset=utf-8")
        if self.compression:
            call.send_header("content-encoding", self.compression)
            chunks = _compressed(chunks, self.compression)
        call.end_headers()
        for chunk in chunks:
            call.wfile.write(chunk)


def _compressed(chunks, encoding):
    """It holds bytes back until it has enough, as a compressor does that nobody flushes."""
    packer = zlib.compressobj(1, wbits=31 if encoding == "gzip" else 15, memLevel=4)
    yield from map(packer.compress, chunks)
    yield packer.flush()


class GrpcProxy(_ReverseProxy, grpc.GenericRpcHandler):
    """An answer is a status's name and its details."""

    def __init__(self, gateway):
        super().__init__()
        self._upstream = self.enter_context(
            grpc.insecure_channel(f"127.0.0.1:{gateway.grpc_port}", [("grpc.enable_http_proxy", 0)])
        )
        server = grpc.server(self.enter_context(ThreadPoolExecutor(8)), [self])
        self.address = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.callback(lambda: server.stop(0).wait())

    def service(self, details):
        def relay(message, context):
            if answer := self.answer:
                self.answered += 1
                context.abort(grpc.StatusCode[answer[0]], answer[1])
            replies = self._upstream.unary_stream(details.method)(message)
            if context.add_callback(replies.cancel):
                with contextlib.suppress(grpc.RpcError):
                    yield from replies

        return grpc.unary_stream_rpc_method_handler(relay)
