"""Deals tasks to worker processes, and has those of a dead one done again."""

import collections
import itertools
import logging
import multiprocessing
import os
import queue
import sys
import time
import weakref
from typing import Any

from torch._utils import ExceptionWrapper

from batchwell._dataset.child import Child, Death, Landing
from batchwell._dataset.making import Job, Maker, Task
from batchwell._dataset.shelf import Memories
from batchwell._dataset.worker import Identity
from batchwell.wire.errors import Error

_TRIES = 3
log = logging.getLogger("batchwell")


class WorkerError(Error, RuntimeError):
    """A RuntimeError, as torch raises."""


def choose_context(chosen: Any) -> Any:
    """Forks, unless that is unsafe on this system or the user has asked for another way."""
    if chosen is not None:
        return chosen
    method = multiprocessing.get_start_method(allow_none=True)
    forks = method == "fork" or (sys.platform == "linux" and method != "spawn")
    return multiprocessing.get_context("fork" if forks else "spawn")


class Pool:
    """Only the thread that iterates calls it. Each worker starts with its first task."""

    def __init__(
        self, job: Job, size: int, context: Any, base_seed: int, pins: bool, memories: Memories
    ) -> None:
        self._memories = memories
        self._cargo = Maker(job) if context.get_start_method() == "fork" else job
        self._context, self._base_seed, self._landing = context, base_seed, Landing(pins, memories)
        self._places: list[Child | None] = [None] * size
        self._children: list[Child] = []  # also those that have retired
        self._events: queue.SimpleQueue[tuple[Child, Any]] = queue.SimpleQueue()
        self._tickets = itertools.count()
        self._tasks: dict[int, Task] = {}  # those that are wanted, and not yet done
        self._outcomes: dict[int, Any] = {}
        self._deaths: collections.Counter[int] = collections.Counter()
        self._pid = os.getpid()
        self._stop = weakref.finalize(self, _stop, self._children, self._pid)
        self.turn = 0  # the tickets of earlier turns are void

    @property
    def is_usable(self) -> bool:
        return self._stop.alive and self._pid == os.getpid()

    def begin_turn(self) -> int:
        self._tasks, self._outcomes = {}, {}
        self.turn += 1
        return self.turn

    def submit(self, tasks: list[Task]) -> list[int]:
        tickets = [next(self._tickets) for _ in tasks]
        try:
            while not self._events.empty():
                self._notice(*self._events.get())
            self._tasks.update(zip(tickets, tasks, strict=True))
            self._deal(tickets)
        except BaseException:
            self.stop()  # a ticket may have been lost, and the rest would get each other's batches
            raise
        return tickets

    def wait(self, ticket: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while ticket not in self._outcomes:
            try:
                patience = max(deadline - time.monotonic(), 0) if timeout else None
                self._notice(*self._events.get(timeout=patience))
            except queue.Empty:
                raise WorkerError(
                    f"DataLoader timed out after {timeout} seconds, waiting for the indices "
                    f"{self._tasks[ticket].describe()}"
                ) from None
            except BaseException:
                self.stop()
                raise

    def take(self, ticket: int) -> Any:
        outcome = self._outcomes.pop(ticket)
        if isinstance(outcome, ExceptionWrapper):
            outcome.reraise()
        if isinstance(outcome, WorkerError):
            raise outcome
        return outcome

    def retire(self) -> None:
        """No more tasks are to come, so each worker can end while the last batches are used."""
        for child in self._children:
            child.retire()

    def stop(self) -> None:
        self._stop()

    def join(self) -> None:
        for child in self._children if self._pid == os.getpid() else ():
            child.join()

    def _deal(self, tickets: list[int]) -> None:
        try:
            for ticket in tickets:
                self._least_busy().send(ticket, self._tasks[ticket])
        finally:
            for child in self._children:  # only now, as forking is safer with fewer threads
                child.listen(self._events, self._landing)

    def _least_busy(self) -> Child:
        loads = [len(each.tickets) if each and each.takes_tasks else 0.5 for each in self._places]
        number = loads.index(min(loads))
        child = self._places[number]
        if child is None or not child.takes_tasks:
            identity = Identity(number, len(self._places), self._base_seed)
            child = self._places[number] = Child(
                self._context, self._cargo, identity, self._memories
            )
            self._children.append(child)
        return child

    def _notice(self, child: Child, outcome: Any) -> None:
        if isinstance(outcome, Death):
            self._replace(child, outcome)
        elif self._tasks.pop(ticket := child.tickets.pop(0), None):
            self._outcomes[ticket] = outcome

    def _replace(self, child: Child, death: Death) -> None:
        tickets, child.tickets = child.tickets, []
        child.stop()
        self._children.remove(child)
        if tickets and (task := self._tasks.get(suspect := tickets[0])):
            self._deaths[suspect] += 1
            what = f"a DataLoader worker {death.how} while making the indices {task.describe()}"
            if self._deaths[suspect] < _TRIES:
                log.warning("%s; they are made again", what)
            else:
                del self._tasks[suspect]
                self._outcomes[suspect] = WorkerError(
                    f"{what}, as did {_TRIES - 1} before it. Read these samples with "
                    "num_workers=0 to see why"
                )
        self._deal([ticket for ticket in tickets if ticket in self._tasks])


def _stop(children: list[Child], pid: int) -> None:
    for child in children if pid == os.getpid() else ():
        child.stop()
