"""The trainer's handle on one worker process, with the thread that takes its batches in."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils.pin_memory import pin_memory

from batchwell._dataset import worker
from batchwell._dataset.making import Job, Maker, Task
from batchwell._dataset.outbox import Outbox
from batchwell._dataset.parcels import pack
from batchwell._dataset.shelf import Memories, copy_off
from batchwell._dataset.worker import Ends, Identity, close_end
from batchwell.wire.batch import Array

GRACE_SECONDS = 5.0  # for a batch that is no longer wanted, as in torch
_listened_to: "weakref.WeakSet[Child]" = weakref.WeakSet()


class Death(NamedTuple):
    how: str


class Landing:
    """Where batches are put: pinned for the GPU that is current now, or recycled."""

    def __init__(self, pins: bool, memories: Memories) -> None:
        usable = (each for each in (torch.cuda, getattr(torch, "xpu", None)) if pins and each)
        self._backend = next((each for each in usable if each.is_available()), None)
        self._gpu = self._backend.current_device() if self._backend else None
        self._memories = memories

    def enter_thread(self) -> None:
        if self._backend:
            torch.set_num_threads(1)  # of this thread; or pinning would start a team of its own
            self._backend.set_device(self._gpu)

    def allocate(self, size: int) -> Array:
        if self._backend:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return self._memories.allocate(size)

    def finish(self, batch: Any) -> Any:
        return pin_memory(batch) if self._backend else batch


class Child:
    """Puts `(self, outcome)` into `events` for each task in turn, and at last a Death."""

    def __init__(
        self, context: Any, cargo: Maker | Job, identity: Identity, memories: Memories
    ) -> None:
        tasks, results, receipts = (multiprocessing.Pipe(duplex=False) for _ in range(3))
        memory, self._memories = memories.take(), memories
        theirs = Ends(tasks[0], results[1], receipts[0], memory)
        self._ends = Ends(tasks[1], results[0], receipts[1], memory)
        self._outbox, self._is_forked = Outbox(tasks[1]), isinstance(cargo, Maker)
        self._writing_receipt = threading.RLock()  # the collector may stop it on its own thread
        self._thread: threading.Thread | None = None
        self._parent = os.getpid()
        self.tickets: list[int] = []  # of the tasks whose outcomes have not been seen
        worker.private_ends.update(self._ends[:3])
        try:
            self._process = _start(context, cargo, identity, theirs)
        except BaseException:
            self._ends.close()
            raise
        finally:
            theirs._replace(memory=None).close()
        if memory is not None:
            worker.private_ends.add(memory)

    @property
    def takes_tasks(self) -> bool:
        return self._outbox.is_open

    def send(self, ticket: int, task: Task) -> None:
        if self._is_forked:
            message, _ = pack(tuple(task), None, None)
        else:
            from batchwell._dataset.spawning import pack_task

            message = pack_task(task)
        self.tickets.append(ticket)
        self._outbox.send(message, len(self.tickets))

    def listen(self, events: "queue.SimpleQueue[tuple[Child, Any]]", landing: Landing) -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._receive,
                args=(events.put, landing),
                name="batchwell-worker",
                daemon=True,
            )
            self._thread.start()
            _listened_to.add(self)
        self._outbox.flush()

    def retire(self) -> None:
        """It ends after the tasks that it has."""
        self._outbox.close()

    def stop(self) -> None:
        """It ends after the batch that it is making, which may hold a lock or be writing a file."""
        self.retire()
        with self._writing_receipt:
            close_end(self._ends.receipts)
        if self.tickets:
            with contextlib.suppress(RuntimeError):  # Python is ending, and will end its children
                threading.Thread(target=self._end, name="batchwell-ending", daemon=True).start()

    def end_with_python(self) -> None:
        """A thread that is inside torch while Python shuts down aborts the process."""
        if self._parent == os.getpid() and self._thread and self._thread.is_alive():
            self.stop()
            self._process.terminate()
            self._thread.join(GRACE_SECONDS)

    def join(self) -> None:
        if self._thread:
            self._thread.join(2 * GRACE_SECONDS)

    def _receive(self, tell: Callable[[tuple["Child", Any]], None], landing: Landing) -> None:
        landing.enter_thread()
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self._ends.results.recv_bytes()
                if not self._ends.receipts.closed:
                    tell((self, self._unpack(message, landing)))
        close_end(self._ends.results)
        if self._ends.memory is not None:
            worker.private_ends.discard(self._ends.memory)
            self._memories.give_back(self._ends.memory)
        self._end()
        self._process.join(GRACE_SECONDS)
        tell((self, Death(_cause(self._process.exitcode))))

    def _unpack(self, message: bytes, landing: Landing) -> Any:
        parcel, spots = pickle.loads(message)
        try:
            try:
                buffers = [landing.allocate(spot.size) for spot in spots]
                for spot, buffer in zip(spots, buffers, strict=True):
                    assert self._ends.memory is not None
                    copy_off(self._ends.memory, spot, buffer)
            finally:
                if spots:
                    with self._writing_receipt, contextlib.suppress(OSError):
                        self._ends.receipts.send_bytes(b"1")
            return landing.finish(pickle.loads(parcel, buffers=buffers))
        except Exception:
            return ExceptionWrapper(where="while receiving a batch from a DataLoader worker")

    def _end(self) -> None:
        if not multiprocessing.connection.wait([self._process.sentinel], GRACE_SECONDS):
            self._process.kill()


@atexit.register
def _end_all() -> None:
    for child in list(_listened_to):
        child.end_with_python()


def _start(context: Any, cargo: Maker | Job, identity: Identity, ends: Ends) -> Any:
    if isinstance(cargo, Maker):
        process = context.Process(target=worker.run, args=(cargo, identity, ends), daemon=True)
        process.start()
        return process
    from batchwell._dataset.spawning import Luggage, script_hidden

    process = context.Process(target=worker.run, args=(Luggage(cargo), identity, ends), daemon=True)
    with script_hidden():
        process.start()
    return process


def _cause(code: int | None) -> str:
    if code is None or code >= 0:
        return "ended" if code is None else f"exited with status {code}"
    if code == -9:
        return "was killed, perhaps for lack of memory"
    return f"crashed ({signal.strsignal(-code)})"
