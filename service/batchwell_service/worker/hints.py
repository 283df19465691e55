"""Tells a busy worker process of its next task, so that it can start that task's slow reads.

A hint may be lost or wrong. That costs a wait or some reads, and never changes a batch.
"""

import contextlib
import socket

import msgspec

from batchwell_service.broker.task import Task

_MAX_BYTES = 64 << 10


def hint_sockets() -> tuple[socket.socket, socket.socket]:
    sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
    sender.setblocking(False)  # MSG_DONTWAIT would wait out a trainer's default timeout
    return sender, receiver


def send_hint(sender: socket.socket, task: Task) -> None:
    if len(task.encoded) <= _MAX_BYTES:
        with contextlib.suppress(OSError):
            sender.send(task.encoded)


def rows_after(receiver: socket.socket, task: Task) -> list[int]:
    """Of the latest new hint, if that is for another batch of the same recipe."""
    coming = task
    with contextlib.suppress(OSError):
        while message := receiver.recv(_MAX_BYTES, socket.MSG_DONTWAIT):
            coming = msgspec.msgpack.decode(message, type=Task)
    is_alike = (coming.queue, coming.overrides) == (task.queue, task.overrides)
    return coming.rows if is_alike and coming != task else []
