"""A worker process, from its start to its end."""

import contextlib
import ctypes
import gc
import mmap
import os
import pickle
import random
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.data._utils.worker as torch_worker
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import collate

from batchwell._dataset.making import Maker, Task
from batchwell._dataset.parcels import pack
from batchwell._dataset.shelf import Shelf
from batchwell._dataset.stacking import Stacker

# What mallopt calls the size from which memory is mapped, and that from which it is given back.
_MALLOC_SETTINGS = {-3: 32 << 20, -1: 128 << 20}
_HEAP_BLOCK, _MADV_HUGEPAGE = 30 << 20, 14

# A fork that kept one of these would hide from the other side that this process has closed it.
private_ends: set[Connection] = set()


class Ends(NamedTuple):
    """One side of the pipes between the trainer and a worker."""

    tasks: Connection  # closed when no more will come
    results: Connection
    receipts: Connection  # closed when no more results are wanted
    memory: Connection | None

    def close(self) -> None:
        for end in self:
            close_end(end)


class Identity(NamedTuple):
    number: int
    among: int
    base_seed: int


def close_end(end: Connection | None) -> None:
    if end is not None:
        private_ends.discard(end)  # first, or a fork could close the number's next owner
        end.close()


def run(cargo: Maker | bytes, identity: Identity, ends: Ends) -> None:
    # A collection would copy the trainer's pages, and could free its CUDA tensors, which aborts.
    gc.freeze()
    private_ends.update(end for end in ends if end is not None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the trainer decides what Ctrl+C ends
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # only glibc has mallopt
            _tune_malloc()
    with contextlib.suppress(EOFError, BrokenPipeError):
        _Worker(cargo, identity, ends).serve()
    ends.results.close()


def _tune_malloc() -> None:
    """Page faults are much of a young worker's time. Its heap gets huge pages, and keeps them."""
    libc = ctypes.CDLL(None)
    for setting in _MALLOC_SETTINGS.items():
        libc.mallopt(*setting)
    libc.malloc.restype = ctypes.c_void_p
    blocks = [libc.malloc(_HEAP_BLOCK) for _ in range(3)]
    for block in filter(None, blocks):
        page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(_HEAP_BLOCK), _MADV_HUGEPAGE)
    for block in blocks:
        libc.free(ctypes.c_void_p(block))


class _Worker:
    def __init__(self, cargo: Maker | bytes, identity: Identity, ends: Ends) -> None:
        self._ends, self._where = ends, f"in DataLoader worker process {identity.number}"
        self._shelf = None if ends.memory is None else Shelf(ends.memory, ends.receipts)
        self._stacker = self._shelf and Stacker(self._shelf)
        self._addresses: dict[int, int] | None = None
        self._failure: ExceptionWrapper | None = None
        try:
            self._maker = cargo if isinstance(cargo, Maker) else self._unpack(cargo)
            self._set_up(identity)
        except Exception:
            self._failure = ExceptionWrapper(where=self._where)

    def serve(self) -> None:
        while True:
            message = self._ends.tasks.recv_bytes()
            while self._ends.receipts.poll():
                self._ends.receipts.recv_bytes()
                if self._shelf:
                    self._shelf.is_full = False
            self._ends.results.send_bytes(pickle.dumps(self._answer(Task(*pickle.loads(message)))))

    def _answer(self, task: Task) -> tuple[bytes, list[Any]]:
        if self._shelf and self._stacker:
            self._stacker.clear()
            self._shelf.clear()
        try:
            parcel, spots = pack(
                self._failure or self._maker.make(task), self._shelf, self._addresses
            )
        except Exception:
            failure = ExceptionWrapper(where=f"{self._where}, for the indices {task.describe()}")
            return pack(failure, None, self._addresses)
        if self._shelf and spots:
            self._shelf.is_full = True
        return parcel, spots

    def _unpack(self, luggage: bytes) -> Maker:
        from batchwell._dataset.spawning import unpack

        job, self._addresses = unpack(luggage)
        return Maker(job)

    def _set_up(self, identity: Identity) -> None:
        job, seed = self._maker.job, identity.base_seed + identity.number
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=identity.number, num_workers=identity.among, seed=seed, dataset=job.dataset
        )
        collators = collate.default_collate_fn_map
        if self._stacker and collators.get(torch.Tensor) is collate.collate_tensor_fn:
            collators[torch.Tensor] = self._stacker.stack
            if job.collate is collate.default_collate:  # another one may keep or change samples
                self._maker.gather = self._stacker.gather
        if job.set_up is not None:
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            np.random.seed([identity.number, *divmod(identity.base_seed, 1 << 32)])
            job.set_up(identity.number)
            self._maker.find_generators()


def _close_private_ends() -> None:
    while private_ends:
        private_ends.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private_ends)
