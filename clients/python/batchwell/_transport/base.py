"""What the loader needs of a way to reach a gateway."""

from collections.abc import Iterator
from typing import Any, Protocol

from batchwell.wire.frames import Buffer
from batchwell.wire.messages import Description, Report, Request


class Call(Protocol):
    """One open stream."""

    def frames(self) -> Iterator[Buffer]:
        """They may share one buffer, so use each before asking for the next."""

    def report(self, report: Report) -> None:
        """Tells this stream's gateway. It may block and raise, so it is for a thread of its own."""

    def abort(self) -> None:
        """Frees the stream and wakes its reader. Safe from any thread, any number of times."""


class Transport(Protocol):
    """Its calls raise Unavailable for whatever is worth another try."""

    def describe(self, request: Request, patience: float) -> Description: ...

    def column(self, request: Request, patience: float) -> bytes: ...

    def open(self, request: Request, patience: float) -> Call: ...

    def status(self, patience: float) -> Any: ...

    def report(self, report: Report) -> None:
        """For a trainer that has no stream just now."""

    def close(self) -> None: ...


class RemoteTransport(Transport, Protocol):
    def at(self, ip: str) -> "RemoteTransport":
        """The same, to one address of its host. A certificate must still name the host."""

    def reload(self, reload_id: str, patience: float) -> Any: ...
