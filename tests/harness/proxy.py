"""A loopback TCP relay that slows connections, or cuts, silences or damages them at a byte.

With several ports it is a load balancer, which gives each the next connection in turn.
"""

import contextlib
import itertools
import socket
import threading
import time


class Proxy(contextlib.AbstractContextManager):
    def __init__(self, *ports, bytes_per_second=None):
        self._bytes_per_second = bytes_per_second  # of each connection's replies
        self._upstreams = itertools.cycle(("127.0.0.1", port) for port in ports)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.connections, self.replied, self._counting = 0, 0, threading.Lock()
        self.struck = threading.Event()
        self._sockets, self._fault, self._countdown = [self._listener], None, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self, fault, after_bytes=0):
        """`fault` is "cut", "silence", "damage", or a function to call before cutting."""
        self.struck.clear()
        self._countdown, self._fault = after_bytes, fault

    def __exit__(self, *_):
        _close(*self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                try:
                    server = socket.create_connection(next(self._upstreams))
                except OSError:
                    client.close()
                    continue
                self._sockets = [each for each in self._sockets if each.fileno() >= 0]
                self._sockets += [client, server]
                silenced = threading.Event()
                for ends in ((client, server, silenced, False), (server, client, silenced, True)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, silenced, may_strike):
        with contextlib.suppress(OSError):
            while (data := bytearray(source.recv(1 << 16))) and not silenced.is_set():
                fault = self._fault if may_strike else None
                if fault and self._countdown >= len(data):
                    self._countdown -= len(data)
                elif fault:
                    self._fault = None
                    self.struck.set()
                    if fault == "damage":
                        data[self._countdown] ^= 0x10
                    else:
                        target.sendall(data[: self._countdown])
                        if fault == "silence":
                            silenced.set()
                        elif callable(fault):
                            fault()
                        break
                with self._counting:
                    self.replied += len(data) if may_strike else 0
                target.sendall(data)
                if may_strike and self._bytes_per_second:
                    time.sleep(len(data) / self._bytes_per_second)
        if not silenced.is_set():
            _close(source, target)


def _close(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
