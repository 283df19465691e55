"""Tells a broker that has no room at all from one that only pushes back now and then."""

import time

_LASTING_SECONDS, _FORGOTTEN_SECONDS = 2.0, 5.0


class Shortage:
    def __init__(self) -> None:
        self._reason = ""
        self._first = self._last = -float("inf")

    @property
    def reason(self) -> str | None:
        """Set if it has refused for some time, and stored no batch meanwhile."""
        is_recent = time.monotonic() - self._last < _FORGOTTEN_SECONDS
        return self._reason if is_recent and self._last - self._first >= _LASTING_SECONDS else None

    def note(self, reason: str) -> None:
        now = time.monotonic()
        if now - self._last >= _FORGOTTEN_SECONDS:
            self._first = now
        self._reason, self._last = reason, now

    def end(self) -> None:
        self._last = -float("inf")
