"""Batchwell's child processes: their start, their messages, and their end with their parent."""

import ctypes
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from typing import Any

import msgspec

LENGTH = struct.Struct("<I")  # of the msgpack that follows
_PR_SET_PDEATHSIG = 1
_MOST_DESCRIPTORS = 253  # that Linux passes with one message
_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# glibc would hand every freed frame back to the kernel, and fault its pages in again.
MMAP_THRESHOLD, TRIM_THRESHOLD = 32 << 20, 128 << 20
MALLOC_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD),
    "MALLOC_TRIM_THRESHOLD_": str(TRIM_THRESHOLD),
}
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def worker_environment(uses_all_cores: bool = False) -> dict[str, str]:
    return {
        **MALLOC_VARIABLES,
        **os.environ,
        "PYTHONHASHSEED": "0",  # or the order of a set would differ between processes
        **dict.fromkeys(() if uses_all_cores else _THREAD_VARIABLES, "1"),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
    }


def start_child(
    module: str, lent: list[int], uses_all_cores: bool = False
) -> "tuple[subprocess.Popen[bytes], socket.socket]":
    """A fresh interpreter: nothing is forked, and the trainer's script is not run again."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # whatever default timeout a trainer has set
    lent = [theirs.fileno(), *lent]
    # Blocked until the child has its handlers, so that an early Ctrl-C prints no traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        command = [sys.executable, "-P", "-m", module, *map(str, [os.getpid(), *lent])]
        null, variables = subprocess.DEVNULL, worker_environment(uses_all_cores)
        return subprocess.Popen(command, stdin=null, pass_fds=lent, env=variables), ours
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()


def join_parent() -> socket.socket:
    """The child's side of `start_child`."""
    parent, *lent = map(int, sys.argv[1:])
    _die_with(parent)
    # These may reach the whole process group, and are for the parent to answer.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    for descriptor in lent:  # or programs that user code starts would hold them
        os.set_inheritable(descriptor, False)
    return socket.socket(fileno=lent[0])


def pack(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def is_ready(channel: socket.socket, seconds: float, to_write: bool = False) -> bool:
    poller = select.poll()
    poller.register(channel, select.POLLOUT if to_write else select.POLLIN)
    return bool(poller.poll(1000 * seconds))


def receive(channel: socket.socket, kind: Any) -> tuple[Any, list[int]]:
    """A message, and the descriptors that came with it."""
    prefix, descriptors, _, _ = socket.recv_fds(channel, LENGTH.size, _MOST_DESCRIPTORS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if len(prefix) < LENGTH.size:
        raise ConnectionError
    body, (size,) = bytearray(), LENGTH.unpack(prefix)
    while len(body) < size:
        if not (part := channel.recv(size - len(body))):
            raise ConnectionError
        body += part
    return msgspec.msgpack.decode(body, type=kind), descriptors


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":  # works even while a sample holds the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()
