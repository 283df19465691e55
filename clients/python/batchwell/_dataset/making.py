"""Makes one batch of the user's dataset, under the batch's own seed."""

import os
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from batchwell._dataset.snapshots import generator_state, set_generator_state
from batchwell_service.usercode.generators import HeldGenerators, torch_generators
from batchwell_service.usercode.seeding import Seeder

# Their datasets keep no generator in a module, and their code is slow to search.
_LIBRARIES = {"datasets", "timm", "torch", "torchvision"}
_lending = threading.RLock()  # of the process's generators, to one thread's batch at a time


class Task(NamedTuple):
    indices: Any  # one index, where the loader makes no batches
    seed: str

    def describe(self) -> str:
        text = repr(self.indices)
        return text if len(text) <= 400 else f"{text[:400]}..."


PROBE = Task(None, "")  # asks for a number from each generator, as worker_init_fn has left it


@dataclass
class Job:
    """All of the user's that a worker needs."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    set_up: Callable[[int], None] | None


class Maker:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.gather: Callable[[Any, Any], list[Any]] = _gather
        self.find_generators()

    def find_generators(self) -> None:
        packages = {"__main__", str(type(self.job.dataset).__module__).partition(".")[0]}
        roots = {"dataset": self.job.dataset, "collate": self.job.collate}
        self._held = HeldGenerators(roots, frozenset(packages - _LIBRARIES), is_eager=False)
        self._seeder = Seeder(self._held)

    def make(self, task: Task) -> Any:
        if not task.seed:
            return f"{random.random()} {np.random.rand()} {torch.rand((), device='cpu').item()}"
        return self._seeder.run(task.seed, lambda: self._fetch(task))

    def make_in_trainer(self, task: Task, on_gpus: bool) -> Any:
        """Leaves the trainer's generators as a worker would: untouched."""
        with _lending:
            generators = [random, np.random, *torch_generators(on_gpus), *self._held.found]
            states = {each: generator_state(each) for each in generators}

            def fetch() -> Any:
                try:
                    return self._fetch(task)
                finally:  # if that has started CUDA, its generators have only had their seed
                    for each in set(torch_generators(on_gpus)) - states.keys():
                        fresh = torch.Generator(each.device).manual_seed(each.initial_seed())
                        states[each] = fresh.get_state()

            try:
                return self._seeder.run(task.seed, fetch, on_gpus=on_gpus)
            finally:
                for generator, state in states.items():
                    set_generator_state(generator, state)

    def _fetch(self, task: Task) -> Any:
        dataset = self.job.dataset
        try:
            if not self.job.is_batched:
                return self.job.collate(dataset[task.indices])
            if read_all := getattr(dataset, "__getitems__", None):
                return self.job.collate(read_all(task.indices))
            return self.job.collate(self.gather(dataset, task.indices))
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(
                f"the dataset or collate_fn raised StopIteration for the indices {task.describe()}"
            ) from error


def _gather(dataset: Any, indices: Any) -> list[Any]:
    return [dataset[index] for index in indices]


def _forget_other_threads() -> None:
    global _lending
    _lending = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
