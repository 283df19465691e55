"""Keeps why the broker cannot be used, and logs each kind of cause once."""

import logging

from batchwell.wire.errors import Unavailable

log = logging.getLogger("batchwell")


class Outage:
    def __init__(self, reason: str | None = None) -> None:
        self.reason = reason
        self._logged: set[type[Unavailable]] = set()

    def note(self, error: Unavailable) -> None:
        self.reason = str(error)
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.warning("%s; trying again", error)

    def end(self) -> None:
        if self._logged:
            log.info("the broker answers again")
        self.reason = None
        self._logged.clear()
