"""Writes several buffers as one, without joining them first."""

from collections.abc import Callable, Sequence

from batchwell.wire.frames import Buffer

_MOST_A_CALL = 512  # the kernel's limit is 1024


def write_all(parts: Sequence[Buffer], write: Callable[[list[Buffer]], int]) -> None:
    """`write` says how many bytes it took, as `socket.sendmsg` does."""
    rest = list(parts)
    while rest:
        taken, done = write(rest[:_MOST_A_CALL]), 0
        while done < len(rest) and taken >= len(rest[done]):
            taken, done = taken - len(rest[done]), done + 1
        del rest[:done]
        if taken:
            rest[0] = memoryview(rest[0])[taken:]
