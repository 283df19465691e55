"""Where a dataset's loader stands, pass after pass, and how it gets back there."""

import dataclasses
import functools
import logging
import weakref
from typing import Any

import torch
from torch.utils.data import IterableDataset

from batchwell._dataset.passes import IndexedPass, IterablePass, job_of
from batchwell._dataset.pool import Pool, choose_context
from batchwell._dataset.shelf import Memories
from batchwell._dataset.snapshots import Chance, samplers_of
from batchwell._dataset.state import State, share_of, sizes_of
from batchwell._stats import WaitClock
from batchwell.wire.errors import InvalidInput

Pass = IndexedPass | IterablePass


class Course:
    """It holds no loader, so that dropping one ends its workers at once."""

    def __init__(self, loader: Any) -> None:
        self.place = State(epoch=0)  # of the pass that was used last, or the one that was loaded
        self.clock = WaitClock()
        self.restores = 0
        self.is_loaded = False  # and no pass has begun since
        self._is_strict = True
        self._chosen_epoch: int | None = None
        self._epochs_as_loaded: list[Any] = []
        self._chance = Chance(loader)
        self._memories = Memories()
        self._kept_pool: Pool | None = None
        self._pools: weakref.WeakSet[Pool] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept_pool": None, "_pools": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pools=weakref.WeakSet())

    @property
    def epoch(self) -> int:
        return self.place.epoch if self._chosen_epoch is None else self._chosen_epoch

    def choose_epoch(self, epoch: int) -> None:
        self._chosen_epoch = epoch

    def begin(self, loader: Any) -> Pass:
        if self._goes_on(loader):
            begun = self._resume(loader, self.place)
        else:
            coming = self.place.epoch + self.place.is_under_way
            epoch = coming if self._chosen_epoch is None else self._chosen_epoch
            begun = self._open(loader, epoch, self.place.seed)
        self.place, self.is_loaded, self._chosen_epoch = begun.state, False, None
        begun.prefetch()
        return begun

    def end_pass(self) -> None:
        if self.place.is_under_way:
            self.place = State(self.place.epoch + 1, seed=self.place.seed)

    def save(self, loader: Any, as_ended: bool = False) -> dict[str, Any]:
        place, now = self.place, self._chance.of_generators(loader)
        if place.is_under_way and as_ended:
            place = State(place.epoch + 1, seed=place.seed)
        if not place.is_under_way:
            now |= self._chance.of_attributes(loader)
            place = self._signed(loader, place)
            if self._chosen_epoch is not None:
                place.epoch = self._chosen_epoch
        return dataclasses.replace(place, now=now).dump()

    def load(self, loader: Any, saved: State, strict: bool) -> None:
        if strict and saved.is_under_way:
            saved.check_sizes(sizes_of(loader))
        self._chance.restore(loader, saved.at_start | saved.now, *self._trust(loader, saved))
        self.place, self.is_loaded, self._is_strict = saved, True, strict
        self._chosen_epoch, self._epochs_as_loaded = None, _epochs(loader)
        self.restores += 1

    def close(self) -> None:
        pools, self._kept_pool = list(self._pools), None
        for pool in pools:
            pool.stop()
        for pool in pools:
            pool.join()
        self._memories.clear()

    def _goes_on(self, loader: Any) -> bool:
        """Whether a pass was loaded, and the trainer has not asked for another epoch since."""
        if not (self.is_loaded and self.place.is_under_way):
            return False
        is_chosen = self._chosen_epoch in (None, self.place.epoch)
        return is_chosen and _epochs(loader) == self._epochs_as_loaded

    def _open(self, loader: Any, epoch: int, seed_before: int) -> Pass:
        state = self._signed(loader, State(epoch, is_under_way=True, seed_before=seed_before))
        state.at_start = self._chance.of_generators(loader) | self._chance.of_attributes(loader)
        state.sizes = sizes_of(loader)
        if isinstance(loader.dataset, IterableDataset):
            return IterablePass(loader, state)
        return IndexedPass(loader, state, functools.partial(self._pool, loader))

    def _resume(self, loader: Any, saved: State) -> Pass:
        """Draws the pass again from its start, and then leaves the generators as they are now."""
        is_own, with_globals = self._trust(loader, saved)
        now = self._chance.of_generators(loader)
        self._chance.restore(loader, saved.at_start, is_own, with_globals)
        if isinstance(loader.dataset, IterableDataset) and saved.step:
            logging.getLogger("batchwell").warning(
                "an IterableDataset cannot seek, so %d batches are read again and dropped",
                saved.step,
            )
        try:
            begun = self._open(loader, saved.epoch, saved.seed_before)
            differs = begun.skip_to(saved)
        finally:
            if saved.draws or saved.step:  # else the sampler has yet to draw its order
                self._chance.restore(loader, now, with_globals=with_globals)
        if differs and is_own and self._is_strict:
            raise InvalidInput(
                f"the first {saved.step} batches of epoch {saved.epoch} are not those that the "
                "checkpoint had, so going on would repeat some rows and miss others. Make the "
                "sampler as before, and have it draw from a generator that it keeps as an "
                "attribute; or pass strict=False to load_state_dict to go on from the same step"
            )
        return begun

    def _pool(self, loader: Any, seed: int, is_probe: bool) -> Pool:
        if self._kept_pool and self._kept_pool.is_usable and not is_probe:
            return self._kept_pool
        size = 1 if is_probe else loader.num_workers
        context = choose_context(loader.multiprocessing_context)
        pool = Pool(job_of(loader), size, context, seed, loader.pin_memory, self._memories)
        self._pools.add(pool)
        if loader.persistent_workers and not is_probe:
            self._kept_pool = pool
        return pool

    def _signed(self, loader: Any, state: State) -> State:
        rank, ranks = share_of(loader)
        seed = str(torch.initial_seed())
        return dataclasses.replace(state, rank=rank, ranks=ranks, torch_seed=seed)

    def _trust(self, loader: Any, saved: State) -> tuple[bool, bool]:
        """Whether this rank saved it, and whether its global generators are meant for this one.

        Ranks that were seeded apart must stay apart.
        """
        rank, ranks = share_of(loader)
        is_seeded_alike = saved.torch_seed == str(torch.initial_seed())
        return (rank, ranks) == (saved.rank, saved.ranks), rank == saved.rank or is_seeded_alike


def _epochs(loader: Any) -> list[Any]:
    samplers = samplers_of(loader).values()
    return [vars(each).get(name) for each in samplers for name in ("epoch", "_epoch")]
