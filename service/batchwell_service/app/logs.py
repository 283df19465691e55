"""The commands' log, on standard error: plain lines, or one JSON object a line."""

import atexit
import datetime
import json
import logging
import os
import sys
import threading
from typing import TextIO

from batchwell.wire.errors import InvalidInput
from batchwell.wire.text import safe_lines

log = logging.getLogger("batchwell")

FORMATS = ("plain", "json")
_OWN_LEVELS = {"batchwell": logging.INFO, "uvicorn": logging.ERROR, "py.warnings": logging.WARNING}
_CHATTY = ("batchwell", "stdout")
_MAX_LINE_BYTES = 1 << 16

_relays: list["_Relay"] = []


def indented(text: str) -> str:
    """No further line can pass for an entry of its own."""
    return safe_lines(text.rstrip("\n")).replace("\n", "\n    ")


def set_up_logging(format: str = "plain") -> None:
    """May be called again. JSON takes in standard output too, so it is for the services only."""
    if format not in FORMATS:
        raise InvalidInput(f"--log-format (BATCHWELL_LOG_FORMAT) is {format!r}; use plain or json")
    _stop_relays()
    if format == "json":
        handler = _json_handler()
        _relays[:] = [_Relay(sys.stdout, "stdout", handler), _Relay(sys.stderr, "stderr", handler)]
        sys.excepthook = lambda *error: log.critical("a bug ended the command", exc_info=error)
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(_Plain("%(asctime)s %(levelname)s %(message)s", "%F %T"))
        sys.excepthook = sys.__excepthook__
    for name, level in _OWN_LEVELS.items():
        logger = logging.getLogger(name)
        logger.handlers[:], logger.propagate = [handler], False
        logger.setLevel(level)
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name in _CHATTY)
    # In JSON, a complaint that the log cannot be written would come back to the log, without end.
    logging.raiseExceptions = format != "json"
    logging.lastResort = handler  # for libraries that have no handler of their own
    logging.captureWarnings(True)


def unrelayed_streams() -> list[int]:
    """The real standard output and error, if they are being relayed, for a child that logs."""
    return [relay.original for relay in _relays]


def report_failure(message: str) -> None:
    """A command's last words."""
    if _relays:
        log.error("%s", message)
    else:
        print(f"error: {indented(message)}", file=sys.stderr)


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return indented(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        entry = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        # Strict parsers refuse the lone surrogates of a file name that is not UTF-8.
        return json.dumps(
            {key: text.encode(errors="backslashreplace").decode() for key, text in entry.items()}
        )


def _json_handler() -> logging.Handler:
    handler = logging.StreamHandler(os.fdopen(os.dup(sys.stderr.fileno()), "w"))
    handler.setFormatter(_Json())
    return handler


class _Relay:
    """Logs each line that C libraries, `print` and worker processes write to a standard stream."""

    def __init__(self, stream: TextIO, name: str, handler: logging.Handler) -> None:
        self._stream, self._name, self._handler = stream, name, handler
        stream.flush()
        self.original = os.dup(stream.fileno())
        self._outlet, inlet = os.pipe()
        os.dup2(inlet, stream.fileno())
        os.close(inlet)
        self._thread = threading.Thread(target=self._run, name=f"batchwell-{name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stream.flush()
        os.dup2(self.original, self._stream.fileno())
        os.close(self.original)
        self._thread.join(1)  # some process of the user's may keep the pipe open

    def _run(self) -> None:
        level = logging.INFO if self._name == "stdout" else logging.WARNING
        with open(self._outlet, "rb") as lines:
            while line := lines.readline(_MAX_LINE_BYTES):
                if text := line.decode(errors="backslashreplace").rstrip():
                    record = logging.LogRecord(self._name, level, "", 0, text, None, None)
                    self._handler.handle(record)


@atexit.register
def _stop_relays() -> None:
    while _relays:
        _relays.pop().stop()
