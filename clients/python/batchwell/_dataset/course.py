"""Where a dataset's loader stands, pass after pass, and how it gets back there."""

import dataclasses
import functools
import math
import threading
import weakref
from typing import Any

from torch.utils.data import IterableDataset

from batchwell._dataset.loops import Loop
from batchwell._dataset.passes import IndexedPass, IterablePass, job_of
from batchwell._dataset.pool import Pool, choose_context, log
from batchwell._dataset.shares import refuse_second_split, samplers_share, share_of
from batchwell._dataset.shelf import Memories
from batchwell._dataset.snapshots import Chance, samplers_of
from batchwell._dataset.state import State, sizes_of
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
        self.batches_ahead = 0  # which a framework has taken, and not yet handed over
        self._is_strict, self._thread = True, threading.get_ident()
        self._resumed: tuple[State, State] | None = None  # as loaded, and of the pass that went on
        self._chosen_epoch: int | None = None
        self._epochs_as_loaded: list[Any] = []
        self._epochs_as_begun: list[Any] = []
        self._interrupted: State | None = None  # by the pass that began last
        self._loop: Loop | None = None  # of the pass that `place` comes from
        self._unsaved: list[State] = []  # open passes that the last state does not hold
        self._warnings: frozenset[str] = frozenset()
        self._chance = Chance(loader)
        self._memories = Memories()
        self._kept_pool: Pool | None = None
        self._pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self._passes: weakref.WeakKeyDictionary[Pass, Loop] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_kept_pool", "_pools", "_passes", "_loop"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pools=weakref.WeakSet(), _passes=weakref.WeakKeyDictionary())

    @property
    def epoch(self) -> int:
        return self.place.epoch if self._chosen_epoch is None else self._chosen_epoch

    @property
    def step(self) -> int:
        return self._step_of(self.place)

    @property
    def is_on_trainers_thread(self) -> bool:
        return threading.get_ident() in (self._thread, threading.main_thread().ident)

    def choose_epoch(self, epoch: int) -> None:
        self._chosen_epoch = epoch

    def begin(self, loader: Any, loop: Loop) -> Pass:
        if self._is_aside(loop):
            loop.began_inside = self._loop
            begun = self._open_next(loader)
        else:
            begun = self._take_over(loader, loop)
        self._passes[begun], self._chosen_epoch = loop, None
        begun.prefetch()
        return begun

    def go_on(self, state: State, loop: Loop) -> None:
        """A look aside, with another pass, is then forgotten."""
        if self._is_aside(loop):
            return
        other, self.place, self._loop = self._loop, state, loop
        if other and self._unsaved and any(each is state for each in self._unsaved):
            self._unsaved = []
            words = (
                "the last state_dict() holds the position of another pass, and not step %d of "
                "epoch %d. If this is the pass that trains, a run that resumed from it would miss "
                "rows. Save before the other pass, or give one of them another loader"
            )
            other_may_train = other.has_been_saved or (other.is_a_for and not loop.has_been_saved)
            if not other_may_train:
                raise InvalidInput(words % (state.step, state.epoch))
            self._warn_once(words, state)

    def lead_with(self, iterators: list[Any]) -> bool:
        """For a framework that knows which iterators train. Says whether the place has moved."""
        for each, loop in [] if self.is_loaded else list(self._passes.items()):
            if each.state is not self.place and any(loop.iterator() is it for it in iterators):
                self.place, self._loop = each.state, loop
                return True
        return False

    def end_pass(self, state: State) -> None:
        if self.place is state:
            self.place = State(self.place.epoch + 1, seed=self.place.seed)

    def save(self, loader: Any, as_ended: bool = False) -> dict[str, Any]:
        place, now = self._place_to_save(loader), self._chance.of_generators(loader)
        self._note_save(place)
        if place.is_under_way and as_ended:
            place = State(place.epoch + 1, seed=place.seed)
        if not place.is_under_way:
            now |= self._chance.of_attributes(loader)
            place = self._signed(loader, place)
            if self._chosen_epoch is not None:
                place.epoch = self._chosen_epoch
        step = self._step_of(place) if place.is_under_way else 0
        return dataclasses.replace(place, step=step, now=now).dump()

    def load(self, loader: Any, saved: State, strict: bool) -> None:
        if strict and saved.is_under_way:
            saved.check_sizes(sizes_of(loader))
        self._chance.restore(loader, saved.at_start | saved.now, *self._trust(loader, saved))
        self.place, self.is_loaded, self._is_strict = saved, True, strict
        self._chosen_epoch, self._epochs_as_loaded = None, epochs_of(loader)
        self._interrupted = self._loop = None
        self.restores += 1

    def close(self) -> None:
        pools, self._kept_pool = list(self._pools), None
        for pool in pools:
            pool.stop()
        for pool in pools:
            pool.join()
        self._memories.clear()

    def _is_aside(self, loop: Loop) -> bool:
        """A pass inside a `for` loop over another never moves the place."""
        if self._loop is None or self._loop is loop:
            return False
        if loop.began_inside is self._loop and not self.is_on_trainers_thread:
            return True
        return self._loop.is_running

    def _take_over(self, loader: Any, loop: Loop) -> Pass:
        is_second_try = self._reload_after_a_look(loader)
        before, resumed = self.place, None
        if self._goes_on(loader):
            begun = self._resume(loader, before)
            resumed = None if is_second_try else (before, begun.state)
        else:
            begun = self._open_next(loader)
        self._interrupted = None
        if (other := self._pass_at(before)) and not self._is_a_look(before):
            weakref.finalize(begun, self._return_to, weakref.ref(other), begun.state)
            if self._is_in_epoch_of(loader, before, self._epochs_as_begun):
                self._interrupted = before
        elif not resumed:
            weakref.finalize(begun, self._forget_look, loop, begun.state)
        self._epochs_as_begun = epochs_of(loader)
        self.place, self._loop, self._resumed, self.is_loaded = begun.state, loop, resumed, False
        return begun

    def _open_next(self, loader: Any) -> Pass:
        before = self.place
        counts = before.is_under_way and (self.is_loaded or not self._is_a_look(before))
        epoch = before.epoch + counts if self._chosen_epoch is None else self._chosen_epoch
        return self._open(loader, epoch, before.seed)

    def _note_save(self, place: State) -> None:
        self._unsaved = []
        for each, loop in [] if self.is_loaded else list(self._passes.items()):
            if each.state is place:
                loop.has_been_saved |= place is self.place
            elif loop.began_inside and loop.is_running:
                self._warn_once(
                    "the state is that of the outer loop, at step %d of epoch %d, not of the pass "
                    "that is running inside it. If that one trains, give it another loader",
                    place,
                )
            elif each.state.step and self._has_more(each.state):
                self._unsaved.append(each.state)

    def _warn_once(self, words: str, state: State) -> None:
        if words not in self._warnings:
            self._warnings |= {words}
            log.warning(words, state.step, state.epoch)

    def _step_of(self, state: State) -> int:
        return max(state.step - (0 if self.is_loaded else self.batches_ahead), 0)

    def _pass_at(self, state: State) -> Pass | None:
        return next((each for each in self._passes if each.state is state), None)

    def _has_more(self, state: State) -> bool:
        step = state.step - self.batches_ahead
        return state.is_under_way and step < state.sizes.get("batches", math.inf)

    def _is_a_look(self, state: State, first_step: int = 0) -> bool:
        """Whether the pass has given no more than `next(iter(loader))` takes."""
        return self._has_more(state) and state.step - self.batches_ahead <= first_step + 1

    def _is_in_epoch_of(self, loader: Any, state: State, samplers_epochs: list[Any]) -> bool:
        return self._chosen_epoch in (None, state.epoch) and epochs_of(loader) == samplers_epochs

    def _place_to_save(self, loader: Any) -> State:
        """After a pass inside one that `next` drives, as to score the training set, the outer's."""
        outer = self._interrupted
        if self._pass_at(self.place):
            self._interrupted = None  # a pass that is saved while it runs is the one that trains
        elif outer and self._pass_at(outer) and self._has_more(outer):
            if not self._is_in_epoch_of(loader, outer, self._epochs_as_begun):
                return self.place
            self._warn_once(
                "the state is that of the pass which is still open at step %d of epoch %d, not "
                "of the one that ran inside it. If you have given that iterator up, delete it",
                outer,
            )
            return outer
        return self.place

    def _return_to(self, interrupted: "weakref.ref[Pass]", dropped: State) -> None:
        if self.place is dropped and self._is_a_look(dropped) and (other := interrupted()):
            self.place, self._loop = other.state, self._passes.get(other)

    def _forget_look(self, loop: Loop, dropped: State) -> None:
        """Or a run that resumed from a later state would miss the batch that was looked at."""
        if self.place is dropped and self._is_a_look(dropped) and loop.is_still_asking:
            self.place = State(dropped.epoch, seed=dropped.seed)

    def _reload_after_a_look(self, loader: Any) -> bool:
        """So that a look at one batch does not use up a checkpoint."""
        if self._resumed is None or self.place is not self._resumed[1]:
            return False
        saved, chosen = self._resumed[0], self._chosen_epoch
        if not (self._is_a_look(self.place, saved.step) and self._is_in_loaded_epoch(loader)):
            return False
        if chosen is None and not self._epochs_as_loaded:  # or the trainer has cut the epoch short
            log.warning(
                "the pass that went on from the checkpoint was left after one batch, and this is a "
                "whole new one. If that was a look at a batch, take it before load_state_dict, or "
                "call loader.set_epoch(epoch) before each pass"
            )
            return False
        self.load(loader, saved, self._is_strict)
        return True

    def _goes_on(self, loader: Any) -> bool:
        return self.is_loaded and self.place.is_under_way and self._is_in_loaded_epoch(loader)

    def _is_in_loaded_epoch(self, loader: Any) -> bool:
        return self._is_in_epoch_of(loader, self.place, self._epochs_as_loaded)

    def _open(self, loader: Any, epoch: int, seed_before: int) -> Pass:
        refuse_second_split(loader)
        state = self._signed(loader, State(epoch, is_under_way=True, seed_before=seed_before))
        state.at_start = self._chance.of_generators(loader) | self._chance.of_attributes(loader)
        state.sizes = sizes_of(loader)
        if isinstance(loader.dataset, IterableDataset):
            return IterablePass(loader, state)
        return IndexedPass(loader, state, functools.partial(self._pool, loader))

    def _resume(self, loader: Any, saved: State) -> Pass:
        """Draws the pass again from its start, and then leaves the generators as they are now."""
        is_own, apart = self._trust(loader, saved)
        now = self._chance.of_generators(loader)
        self._chance.restore(loader, saved.at_start, is_own, apart)
        try:
            begun = self._open(loader, saved.epoch, saved.seed_before)
            # Each pass takes its seed from one of these two, whatever its order.
            opened = self._chance.of_generators(loader)
            before = now | {path: opened[path] for path in opened.keys() & {"torch", "generator"}}
            differs = begun.skip_to(saved)
            after = self._chance.of_generators(loader)
        finally:
            if saved.draws or saved.step:  # else the sampler has yet to draw its order
                self._chance.restore(loader, now, True, apart)
        if saved.step and any(before.get(path) != after.get(path) for path in apart):
            log.warning(
                "this rank draws its order under another seed than rank %d, whose state it has "
                "loaded, so the rest of epoch %d may repeat some rows and miss others. Save and "
                "load each rank's own state",
                saved.rank,
                saved.epoch,
            )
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
        return dataclasses.replace(state, rank=rank, ranks=ranks, origins=self._chance.origins())

    def _trust(self, loader: Any, saved: State) -> tuple[bool, set[str]]:
        """Whether this rank saved it, and which of its generators are not meant for this one.

        Ranks that were seeded apart must stay apart.
        """
        rank, ranks = share_of(loader)
        if rank == saved.rank:
            return ranks == saved.ranks, set()
        return False, self._chance.seeded_apart(loader, saved.origins, bool(samplers_share(loader)))


def epochs_of(loader: Any) -> list[Any]:
    """Of the samplers that have one."""
    found = (vars(each) for each in samplers_of(loader).values())
    return [each[name] for each in found for name in ("epoch", "_epoch") if name in each]
