"""One pass over a dataset: where its batches come from, for each kind of dataset."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from batchwell._dataset.child import Landing
from batchwell._dataset.making import PROBE, Job, Maker, Task
from batchwell._dataset.order import Order
from batchwell._dataset.pool import Pool, log
from batchwell._dataset.shares import samplers_share
from batchwell._dataset.shelf import Memories
from batchwell._dataset.state import State


def job_of(loader: Any) -> Job:
    is_batched = loader.batch_sampler is not None
    return Job(loader.dataset, loader.collate_fn, is_batched, loader.worker_init_fn)


class IndexedPass:
    """Over a dataset with `__getitem__`."""

    def __init__(self, loader: Any, state: State, get_pool: Callable[[int, bool], Pool]) -> None:
        self.state, self._loader, self._get_pool = state, loader, get_pool
        self._order = Order(loader, state.seed_before if state.seed_before >= 0 else None)
        self._workers = loader.num_workers
        self._ahead = self._workers * max(loader.prefetch_factor or 2, 1)
        self._tasks: collections.deque[Task] = collections.deque()  # drawn, and not handed over
        self._tickets: collections.deque[int] = collections.deque()  # for the first of these
        self._pool: Pool | None = None
        self._turn = 0
        self._salt: str | None = None
        self._maker: Maker | None = None
        self.samples_taken = 0  # in the batch that was handed over last
        state.seed = self._order.seed

    @functools.cached_property
    def _landing(self) -> Landing:
        return Landing(self._loader.pin_memory, Memories())

    def skip_to(self, saved: State) -> bool:
        """Returns whether the order has turned out to be another than the saved one."""
        for step in range(saved.draws):
            if (task := self._order.draw()) and step >= saved.step:
                self._tasks.append(task)
        self.state.step = saved.step
        self._note_draws()
        return bool(saved.draws) and self._order.digest != saved.digest

    def prefetch(self) -> None:
        self._draw(self._ahead)
        if not (self._workers and self._tasks):
            return
        if not (self._pool and self._pool.is_usable and self._pool.turn == self._turn):
            self._salt = self._find_salt() if self._salt is None else self._salt
            self._pool = self._get_pool(self._order.seed, False)
            self._turn = self._pool.begin_turn()
            self._tickets.clear()
        if unsent := list(itertools.islice(self._tasks, len(self._tickets), self._ahead)):
            salted = [Task(task.indices, f"{task.seed}{self._salt}") for task in unsent]
            self._tickets.extend(self._pool.submit(salted))
        is_all_sent = self._order.has_ended and len(self._tickets) == len(self._tasks)
        if is_all_sent and not self._loader.persistent_workers:
            self._pool.retire()

    def take(self) -> Any:
        self._draw(1)
        if not self._tasks:
            raise StopIteration
        if not self._workers:
            self._maker = self._maker or Maker(job_of(self._loader))
            # Beside a thread that only prefetches, the trainer is drawing on its GPU meanwhile.
            on_gpus = self._loader._course.is_on_trainers_thread
            return self._landing.finish(self._maker.make_in_trainer(self._advance(), on_gpus))
        self.prefetch()
        pool = self._pool
        assert pool is not None
        pool.wait(self._tickets[0], self._loader.timeout)
        # As in torch, a batch that fails counts as taken, and the pass can go on after it.
        self._advance()
        batch = pool.take(self._tickets.popleft())
        self.prefetch()
        if not self._tasks:
            self._pool = None
        return batch

    def _find_salt(self) -> str:
        """Ranks with the same indices and seed may rely on worker_init_fn to draw differently.

        Or they may hold one model between them, and rely on drawing alike. So a worker is asked.
        """
        loader = self._loader
        if loader.worker_init_fn is None or self.state.ranks == 1 or samplers_share(loader):
            return ""
        pool = self._get_pool(self._order.seed, True)
        (ticket,) = pool.submit([PROBE])
        pool.wait(ticket, loader.timeout)
        return str(pool.take(ticket))

    def _advance(self) -> Task:
        task = self._tasks.popleft()
        self.state.step += 1
        is_sized = self._loader.batch_sampler is not None and hasattr(task.indices, "__len__")
        self.samples_taken = len(task.indices) if is_sized else 1
        return task

    def _draw(self, wanted: int) -> None:
        while len(self._tasks) < wanted and not self._order.has_ended:
            if task := self._order.draw():
                self._tasks.append(task)
            self._note_draws()

    def _note_draws(self) -> None:
        self.state.draws, self.state.digest = self._order.draws, self._order.digest


class IterablePass:
    """Only the dataset knows how it is split between workers, so torch's own iterator runs it."""

    def __init__(self, loader: Any, state: State) -> None:
        self.state, self.samples_taken = state, loader.batch_size or 1
        self._batches: Iterator[Any] = torch.utils.data.DataLoader.__iter__(loader)

    def skip_to(self, saved: State) -> bool:
        state = self.state
        if saved.step:
            log.warning(
                "an IterableDataset cannot seek, so %d batches are read again and dropped",
                saved.step,
            )
        with contextlib.suppress(StopIteration):
            while state.step < saved.step:
                self.take()
        # No refusal, since the rows may be the same and only their augmentation another.
        if saved.step and state.rank == saved.rank and state.digest != saved.digest:
            log.warning(
                "the IterableDataset began epoch %d with another batch than before the checkpoint. "
                "If its order has changed, this epoch repeats some rows and misses others. Have "
                "its order follow from the epoch's number, as with a set_epoch method",
                saved.epoch,
            )
        return state.step != saved.step

    def prefetch(self) -> None:
        """torch's iterator does so by itself."""

    def take(self) -> Any:
        batch = next(self._batches)
        if not self.state.step:
            self.state.digest = xxhash.xxh3_64_hexdigest(ascii(_glimpse(batch)).encode())
        self.state.step += 1
        return batch


def _glimpse(batch: Any) -> Any:
    """Some of its plain values, from all over it."""
    if isinstance(batch, Mapping):
        return [_glimpse(batch[key]) for key in sorted(batch, key=str)]
    if isinstance(batch, list | tuple):
        return [_glimpse(part) for part in batch[:64]]
    if isinstance(batch, torch.Tensor | np.ndarray):
        with contextlib.suppress(RuntimeError):  # a sparse or nested tensor
            return _glimpse((flat := batch.reshape(-1))[:: len(flat) // 61 + 1].tolist())
    return batch if isinstance(batch, int | float | str | bytes) else None
