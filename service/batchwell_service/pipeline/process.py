"""The process in which a trial runs."""

import functools
import logging
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from batchwell.wire.errors import Error, Unavailable
from batchwell.wire.text import printable
from batchwell_service.base.processes import join_parent, pack, receive
from batchwell_service.data.index import Index
from batchwell_service.data.reader import Reader
from batchwell_service.data.scanning import ScanWatch, current_watch
from batchwell_service.pipeline import Blueprint, Pipeline
from batchwell_service.pipeline import trial_messages as messages
from batchwell_service.pipeline.config import Findings
from batchwell_service.usercode.fingerprints import digests_of

_LONGEST_OUTAGE_SECONDS = 10.0
_NICENESS = 5  # workers that share its cores get three times as much of them


class Trial(logging.Handler, ScanWatch):
    def __init__(self, channel: socket.socket) -> None:
        logging.Handler.__init__(self)
        ScanWatch.__init__(self)
        self._channel, self._sending = channel, threading.Lock()
        self._order: messages.Order = receive(channel, messages.Order)[0]

    def send(self, report: messages.Report) -> None:
        if isinstance(report, messages.Done | messages.Failed):  # it is killed next
            sys.stdout.flush()
        with self._sending:  # a scan has threads
            self._channel.sendall(pack(report))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(messages.Note(record.name, record.levelno, printable(self.format(record))))

    def show(self, progress: str) -> None:
        self.send(messages.Progress(printable(progress)))

    def run(self) -> messages.Done:
        current_watch.set(self)
        return {"try": self._try, "scan": self._scan, "check": self._check}[self._order.job]()

    def _scan(self) -> messages.Done:
        os.nice(_NICENESS)
        blueprint, cache_dir = Blueprint.afresh(self._order.spec), Path(self._order.cache_dir)
        self.send(messages.Loaded())
        indexes = [] if blueprint.scans_in_trial else blueprint.current_indexes(cache_dir)
        return messages.Done(_paths(indexes), code_files=blueprint.code_files())

    def _check(self) -> messages.Done:
        indexes = [Index(os.fdopen(number, "rb")) for number in self._order.index_descriptors]
        Blueprint.afresh(self._order.spec).source.open(indexes, Reader()).refuse_if_changed()
        return messages.Done()

    def _try(self) -> messages.Done:
        order, start = self._order, time.time()
        own_modules = {*sys.modules, "__mp_main__"}  # what multiprocessing calls this one
        blueprint = Blueprint.afresh(order.spec)
        spec = blueprint.spec
        attempt = functools.partial(self._attempt, spec.entry.sample_timeout)
        given = [Index(os.fdopen(number, "rb")) for number in order.index_descriptors]
        scanned = [] if given else blueprint.current_indexes(Path(order.cache_dir), attempt=attempt)
        pipeline = Pipeline(blueprint, given or scanned)
        pipeline.default.maker.warm_up()
        folders = [str(spec.file.parent), *(spec.import_path or ())]
        lists = pipeline.default.maker.uneven_fields(attempt)
        modules = digests_of(sys.modules.keys() - own_modules, folders, start)
        findings = Findings(lists=lists, modules=modules)
        return messages.Done(_paths(scanned), findings.model_dump_json())

    def _attempt(self, patience: float, item: int, function: Any, /, *args: Any) -> Any:
        if self._order.skips_all or item in self._order.fatal_items:
            return None
        deadline = time.monotonic() + min(patience, _LONGEST_OUTAGE_SECONDS)
        while True:
            self.send(messages.At(item))
            try:
                return function(*args)
            except OSError as error:
                # To go on without it would give this machine other findings than the rest.
                if time.monotonic() > deadline:
                    raise Unavailable(f"the data cannot be read: {error}") from None
            except Exception:  # a worker reports it when its turn comes
                return None
            finally:
                self.send(messages.At(None))
            time.sleep(0.2)


def _paths(indexes: list[Index]) -> list[bytes]:
    return [os.fsencode(each.file.name) for each in indexes]


def main() -> None:
    logging.root.addHandler(trial := Trial(join_parent()))
    logging.getLogger("batchwell").setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        trial.send(trial.run())
    except (Error, OSError) as error:
        trial.send(messages.Failed(getattr(error, "code", "invalid"), printable(str(error))))
    except Exception:
        trial.send(messages.Failed("invalid", printable(traceback.format_exc())))


if __name__ == "__main__":
    main()
