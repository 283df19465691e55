"""One of a scan's processes. It has a thread for each channel that it is lent."""

import contextlib
import importlib
import itertools
import json
import logging
import os
import socket
import sys
import threading
import traceback
from pathlib import Path

from batchwell.wire.errors import Error
from batchwell.wire.text import printable
from batchwell_service.base.options import Url
from batchwell_service.base.processes import join_parent, pack, receive
from batchwell_service.data.scan_processes import Job, Reply, Work
from batchwell_service.data.scanning import reading_in_parallel
from batchwell_service.data.storage import open_store


class _Helper(logging.Handler):
    def __init__(self, work: Work) -> None:
        super().__init__(logging.WARNING)
        self._work, self._sending = work, threading.Lock()
        self._busy: set[socket.socket] = set()

    def emit(self, record: logging.LogRecord) -> None:
        with self._sending:
            for channel in itertools.islice(self._busy, 1):
                channel.sendall(pack(Reply(warning=printable(self.format(record)))))

    def serve(self, channel: socket.socket) -> None:
        with channel, contextlib.suppress(ConnectionError):
            while True:
                jobs = json.loads(receive(channel, str)[0])
                with self._sending:
                    self._busy.add(channel)
                reply = self._answer(jobs)
                with self._sending:
                    self._busy.remove(channel)
                channel.sendall(pack(reply))

    def _answer(self, jobs: list[Job]) -> Reply:
        work = self._work
        try:
            return Reply(list(reading_in_parallel(work.do, jobs, work.store.is_remote)))
        except Error as error:
            return Reply(error=(error.code, None, printable(str(error))))
        except OSError as error:
            return Reply(error=("", error.errno, printable(str(error))))
        except Exception:
            return Reply(error=(Error.code, None, printable(traceback.format_exc())))


def main() -> None:
    with join_parent() as parent:
        module, name, is_url, root, settings = json.loads(receive(parent, str)[0])
    store = open_store(Url(root) if is_url else Path(root), is_patient=True)
    helper = _Helper(Work(getattr(importlib.import_module(module), name), store, settings))
    logging.root.addHandler(helper)
    channels = [socket.socket(fileno=int(number)) for number in sys.argv[3:]]
    threads = [threading.Thread(target=helper.serve, args=(each,)) for each in channels]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os._exit(0)


if __name__ == "__main__":
    main()
