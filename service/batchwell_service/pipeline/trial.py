"""Tries a pipeline's user code on a few samples, in a process like a worker's.

That is how a gateway learns a dataset's length and content, and which fields cannot be stacked.
Its own process would not do: a sample may crash or hang, and a trainer's has other settings.
A service that is at work scans in such a process too, since a scan would hold its interpreter up.
"""

import collections
import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from batchwell.wire.errors import InvalidInput, Unavailable, error_from_code
from batchwell_service.base.processes import is_ready, pack, receive, start_child
from batchwell_service.data.index import Index
from batchwell_service.data.scanning import ScanWatch, current_watch
from batchwell_service.pipeline import trial_messages as messages
from batchwell_service.pipeline.config import Findings, PipelineSpec, own_arguments
from batchwell_service.usercode.fingerprints import Digests

FACTORY_TIMEOUTS = 10  # times sample_timeout, for a dataset that is made for a trainer
_MOST_FATAL_ITEMS = 3
_TICK_SECONDS = 0.2


def run_trial(
    spec: PipelineSpec, indexes: Sequence[Index], cache_dir: Path
) -> tuple[list[Index], Findings]:
    """Without `indexes`, the trial scans too.

    A trainer's arguments are held to more, since workers that others use would suffer from them.
    """
    patience = spec.entry.sample_timeout
    for_factory = patience * FACTORY_TIMEOUTS if spec.arguments else math.inf
    deaths = collections.Counter[int]()
    descriptors = [index.file.fileno() for index in indexes]
    while True:
        fatal = [item for item, count in deaths.items() if count >= 2]
        gives_up = len(fatal) >= _MOST_FATAL_ITEMS or len(deaths) > 4 * _MOST_FATAL_ITEMS
        if gives_up and spec.arguments:
            raise InvalidInput("its samples crash their process, or hang")
        order = messages.Order(spec.model_dump_json(), descriptors, str(cache_dir), fatal, gives_up)
        end = _run_once(order, patience, for_factory)
        if isinstance(end, messages.Done):
            return [*indexes, *_indexes_of(end)], Findings.model_validate_json(end.findings)
        deaths[end] += 1


def scan_apart(spec: PipelineSpec, cache_dir: Path) -> tuple[list[Index], Digests]:
    """The indexes, unless they are a trial's to make, and the files of the user's code."""
    spec = spec.model_copy(update={"argv": spec.argv or own_arguments()})
    end = _run_once(messages.Order(spec.model_dump_json(), [], str(cache_dir), job="scan"))
    assert isinstance(end, messages.Done)
    return _indexes_of(end), end.code_files


def check_apart(spec: PipelineSpec, indexes: Sequence[Index]) -> None:
    """Raises Changed unless the data still give what these indexes list."""
    descriptors = [index.file.fileno() for index in indexes]
    _run_once(messages.Order(spec.model_dump_json(), descriptors, "", job="check"))


def _refuse_if_stopped(watch: ScanWatch) -> None:
    if watch.is_stopped:
        raise Unavailable("its scan was stopped")


def _indexes_of(done: messages.Done) -> list[Index]:
    return [Index(Path(os.fsdecode(path)).open("rb")) for path in done.index_paths]


def _run_once(
    order: messages.Order, patience: float = math.inf, for_factory: float = math.inf
) -> messages.Done | int:
    """The result, or the item at which the process crashed or hung."""
    watch, module = current_watch.get(None) or ScanWatch(), f"{__package__}.process"
    with watch.starting:
        _refuse_if_stopped(watch)
        process, channel = start_child(module, order.index_descriptors, order.job == "scan")
        watch.child, watch.runs_user_code = process, True
    with channel:
        try:
            channel.sendall(pack(order))
            return _follow(channel, process, patience, for_factory)
        finally:
            process.kill()
            process.wait()


def _follow(
    channel: socket.socket, process: "subprocess.Popen[bytes]", patience: float, for_factory: float
) -> messages.Done | int:
    item, silent, watch = None, 0.0, current_watch.get(None) or ScanWatch()
    with contextlib.suppress(ConnectionError):
        while item is None or silent < patience:
            if silent >= for_factory:
                raise InvalidInput(
                    f"its dataset was not made in {for_factory:g} s, which is {FACTORY_TIMEOUTS} "
                    "times its sample_timeout"
                )
            is_alive = process.poll() is None
            if not is_ready(channel, _TICK_SECONDS):
                if not is_alive:  # its own children may keep the socket open
                    break
                silent += _TICK_SECONDS
                continue
            report: messages.Report = receive(channel, messages.Report)[0]
            match report:
                case messages.At():
                    item, silent = report.item, 0.0
                case messages.Note(logger, level, text):
                    logging.getLogger(logger).log(level, "%s", text)
                case messages.Progress(text):
                    watch.show(text)
                case messages.Loaded():
                    watch.runs_user_code = False
                case messages.Failed(kind, message):
                    raise error_from_code(kind, message)
                case messages.Done():
                    return report
    _refuse_if_stopped(watch)
    if item is not None:
        return item
    code = process.wait()
    how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    raise InvalidInput(f"the process that loads its code and makes its dataset {how}")
