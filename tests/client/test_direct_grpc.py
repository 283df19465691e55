"""The loader's own reader of gRPC streams, against what gateways and proxies may send."""

import contextlib
import itertools
import logging
import os
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import h2.config
import h2.connection
import h2.events
import hpack
import pytest
from hyperframe.frame import GoAwayFrame

from batchwell import Loader
from batchwell._transport.grpc_direct import DirectCall
from batchwell._transport.http2 import WINDOW_BYTES
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.wire import proto
from batchwell.wire.errors import InvalidInput, NotAGateway, NotFound, Unauthenticated, Unavailable
from batchwell.wire.frames import MAX_FRAME, Kind, parse_frame
from batchwell.wire.messages import Report, Request
from tests.harness.batches import digests, undisturbed
from tests.harness.processes import free_port, wait_until

OK = [(":status", "200"), ("content-type", "application/grpc")]


def message(frame):
    packed = proto.pack_frame(frame)
    return b"\0" + len(packed).to_bytes(4, "big") + packed


class Server:
    """The other end of one call. h2 holds both sides to the rules, flow control included."""

    def __init__(self, link):
        self.link, self.events = link, []
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.h2.initiate_connection()

    def flush(self):
        self.link.sendall(self.h2.data_to_send())

    def listen_until(self, condition):
        while not condition():
            self.flush()
            data = self.link.recv(1 << 16)
            assert data
            for event in self.h2.receive_data(data):
                self.events.append(event)
                if isinstance(event, h2.events.DataReceived):
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)

    def heard(self, kind, stream):
        return [e for e in self.events if isinstance(e, kind) and e.stream_id == stream]

    def request(self, stream=1):
        self.listen_until(lambda: self.heard(h2.events.StreamEnded, stream))
        return b"".join(event.data for event in self.heard(h2.events.DataReceived, stream))[5:]

    def send(self, data, sizes=(1 << 20,), padding=None):
        rest = memoryview(data)
        for size in itertools.cycle(sizes):
            if not rest:
                return self.flush()
            self.listen_until(lambda size=size: self.h2.local_flow_control_window(1) > size + 256)
            self.h2.send_data(1, bytes(rest[:size]), pad_length=padding)
            rest = rest[size:]
        return None


@pytest.fixture
def call_to():
    """Starts a call, and runs a script as its server."""
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor())
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(30)

        def call_to(script, request=None):
            address = f"grpc://127.0.0.1:{listener.getsockname()[1]}"
            call = DirectCall(address, [], request or Request("toy", 1), 30)
            stack.callback(call.abort)
            return call, threads.submit(serve, script)

        def serve(script):
            link = stack.enter_context(listener.accept()[0])
            link.settimeout(30)
            return script(Server(link))

        yield call_to


@pytest.mark.parametrize(
    ("sizes", "padding"), [((1, 0, 3, 16384, 70_000), None), ((5, 8192), 7), ((2_000_000,), 0)]
)
def test_messages_arrive_whole_however_they_are_cut(call_to, sizes, padding):
    sent = [os.urandom(size) for size in (32, MAX_FRAME, 40, 65_536, MAX_FRAME, 127, 128)]

    def script(server):
        server.request()
        server.h2.send_headers(1, OK)
        server.send(b"".join(map(message, sent)), sizes, padding)

    call, served = call_to(script)
    assert [bytes(frame) for frame in itertools.islice(call.frames(), len(sent))] == sent
    served.result()


@pytest.mark.parametrize("bits", [15, 31], ids=["deflate", "gzip"])
def test_a_proxy_may_compress_some_messages(call_to, bits):
    sent = [bytes(MAX_FRAME), b"plain", os.urandom(MAX_FRAME)]

    def script(server):
        server.request()
        server.h2.send_headers(1, OK)
        for frame in [*sent, bytes(2 * MAX_FRAME - 9000)]:
            packer = zlib.compressobj(wbits=bits)
            packed = packer.compress(proto.pack_frame(frame)) + packer.flush()
            compressed = b"\1" + len(packed).to_bytes(4, "big") + packed
            server.send(message(frame) if frame == b"plain" else compressed)

    call, served = call_to(script)
    frames = call.frames()
    assert [bytes(next(frames)) for _ in sent] == sent
    assert len(next(frames)) <= proto.MAX_FRAME_MESSAGE
    served.result()


def test_flow_control_lets_both_sides_send_more_than_a_window(call_to):
    request = Request("toy", 1, subset_rows=tuple(range(300_000)))
    frame, count = os.urandom(MAX_FRAME), 3 * WINDOW_BYTES // MAX_FRAME

    def script(server):
        assert proto.unpack_request(pb.Request.FromString(server.request())) == request
        server.h2.send_headers(1, OK)
        for _ in range(count):
            server.send(message(frame))
            assert server.h2.local_flow_control_window(1) <= WINDOW_BYTES

    call, served = call_to(script, request)
    assert all(each == frame for each in itertools.islice(call.frames(), count))
    served.result()


def test_pings_reports_and_a_graceful_goodbye_leave_the_stream_alone(call_to):
    report = Report("me", "toy", samples=5)

    def script(server):
        server.request()
        server.h2.send_headers(1, OK)
        server.h2.ping(b"12345678")
        server.listen_until(lambda: h2.events.PingAckReceived in map(type, server.events))
        server.send(message(b"first"))
        assert proto.unpack_report(pb.TrainerReport.FromString(server.request(3))) == report
        server.h2.send_headers(3, OK)
        server.h2.send_data(3, bytes(5))
        server.h2.send_headers(3, [("grpc-status", "12")], end_stream=True)
        server.flush()
        server.link.sendall(GoAwayFrame(0, last_stream_id=3).serialize())
        server.send(message(b"second"))

    call, served = call_to(script)
    frames = call.frames()
    assert next(frames) == b"first"
    call.report(report)
    assert next(frames) == b"second"
    with pytest.raises(Unavailable):
        call.report(report)
    served.result()


def trailers(*fields):
    return lambda server: server.h2.send_headers(1, [*OK, *fields], end_stream=True)


def reply(data, end_stream=False, headers=OK):
    def script(server):
        server.h2.send_headers(1, headers)
        server.h2.send_data(1, data, end_stream)

    return script


ENDINGS = {
    "refusal": (
        trailers(("grpc-status", "5"), ("grpc-message", "no 'caf%C3%A9'"), proto.REFUSAL),
        NotFound,
        "no 'café'",
    ),
    "another service": (trailers(("grpc-status", "12")), NotAGateway, "not a Batchwell gateway"),
    "a proxy's status": (trailers(("grpc-status", "5")), Unavailable, "no gateway answers"),
    "a proxy's page": (reply(b"<html>", True, [(":status", "502")]), Unavailable, "HTTP 502"),
    "a proxy's 404": (reply(b"<html>", False, [(":status", "404")]), NotAGateway, "HTTP 404"),
    "a proxy's 413": (reply(b"<html>", True, [(":status", "413")]), InvalidInput, "size limit"),
    "an end in mid-message": (reply(message(b"frame")[:-1], True), Unavailable, "has ended"),
    "a huge message": (reply(b"\0\xff\xff\xff\xff"), Unavailable, "not a Batchwell frame"),
    "odd compression": (reply(b"\1\0\0\0\2xy"), Unavailable, "neither gzip nor deflate"),
    "reset": (lambda server: server.h2.reset_stream(1), Unavailable, "has ended"),
    "HTTP/1": (lambda server: server.link.sendall(b"HTTP/1.1 400"), Unavailable, "not HTTP/2"),
    "hanging up": (lambda server: server.link.shutdown(socket.SHUT_WR), Unavailable, "closed"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_ending_is_a_clear_error(call_to, ending):
    end, kind, text = ENDINGS[ending]

    def script(server):
        server.request()
        server.flush()
        end(server)
        with contextlib.suppress(OSError):
            server.flush()

    call, served = call_to(script)
    with pytest.raises(kind, match=text):
        next(call.frames())
    served.result()


def test_abort_wakes_the_reader(call_to, in_thread):
    call, served = call_to(Server.request)
    reading = in_thread(next, call.frames())
    served.result()
    call.abort()
    assert isinstance(reading.exception(30), Unavailable)


@pytest.fixture
def in_thread():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def test_a_closed_port_is_named():
    with pytest.raises(Unavailable, match=r"\(connection refused\)"):
        next(DirectCall(f"grpc://127.0.0.1:{free_port()}", [], Request("toy", 1), 30).frames())


@pytest.fixture
def silent_port():
    """Its backlog is full, so a connection to it is neither made nor refused."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()[1]


def first_frame_from_a_host_with(ports, gateway, monkeypatch):
    """Each port stands for one of the host's addresses."""
    found = [socket.getaddrinfo("127.0.0.1", port, type=socket.SOCK_STREAM)[0] for port in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    return parse_frame(next(DirectCall(gateway.grpc, [], Request("toy", 1), 3600).frames()))


def test_any_address_of_a_host_will_do(toys, silent_port, monkeypatch):
    ports = (silent_port, free_port(), toys.grpc_port)
    frame = first_frame_from_a_host_with(ports, toys, monkeypatch)
    assert frame.kind in (Kind.STEP, Kind.WAITING)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_an_address_that_accepts_but_does_not_serve_is_passed_over(
    toys, in_thread, monkeypatch, hangs_up
):
    with socket.create_server(("127.0.0.1", 0)) as useless:
        if hangs_up:
            useless.settimeout(30)
            in_thread(lambda: useless.accept()[0].close())
        ports = (useless.getsockname()[1], toys.grpc_port)
        frame = first_frame_from_a_host_with(ports, toys, monkeypatch)
        assert frame.kind in (Kind.STEP, Kind.WAITING)


def test_connecting_ends_with_patience_or_an_abort(silent_port, in_thread):
    address = f"grpc://127.0.0.1:{silent_port}"
    with pytest.raises(Unavailable, match="timed out"):
        next(DirectCall(address, [], Request("toy", 1), 0.3).frames())
    call = DirectCall(address, [], Request("toy", 1), 3600)
    reading = in_thread(next, call.frames())
    wait_until(reading.running)
    call.abort()
    assert isinstance(reading.exception(30), Unavailable)


WRITES_AFTER_AN_ABORT = """
import signal, sys
from batchwell.wire.errors import Unavailable
from batchwell._transport.grpc_direct import DirectCall
from batchwell.wire.messages import Report, Request

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
call = DirectCall(sys.argv[1], [], Request("toy", 1), 30)
next(frames := call.frames())
call.abort()
for _ in range(2):  # the first error may be a reset
    try:
        call.report(Report("me", "toy"))
    except Unavailable as error:
        print(error)
"""


def test_a_broken_pipe_sends_no_signal(toys, fleet):
    trainer = fleet.script(WRITES_AFTER_AN_ABORT, toys.grpc)
    assert trainer.popen.wait(60) == 0 and "Broken pipe" in trainer.log


def test_headers_stay_out_of_a_debug_log(toys, caplog):
    caplog.set_level(logging.DEBUG)
    with Loader(toys.grpc, "toy", 4, token="sesame") as loader:
        loader.peek()
    assert not [record for record in caplog.records if record.name == "hpack.hpack"]
    hpack.Encoder().encode([("the trainer's", "own")])
    assert "the trainer's" in caplog.text


def test_a_gateway_checks_its_token_and_reads_a_long_request(toys, fleet):
    gateway = fleet.gateway(toys.file, BATCHWELL_TOKEN="sesame")
    with pytest.raises(Unauthenticated, match="BATCHWELL_TOKEN"):
        next(DirectCall(gateway.grpc, [], Request("toy", 1), 30).frames())
    long = Request("n", 1, subset_rows=(2**60,) * 1_000_000)
    with pytest.raises(NotFound):
        next(DirectCall(gateway.grpc, [("authorization", "Bearer sesame")], long, 30).frames())
    with Loader(gateway.grpc, "toy", 4, token="sesame") as loader:
        assert digests(loader) == digests(undisturbed(toys.file, "toy", 4))
