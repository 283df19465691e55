"""Finds and seeds the random generators that the user's objects keep for themselves."""

import hashlib
import random
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell_service.usercode.reach import reachable

_SEARCH_SHARE = 0.01  # of the time, spent on looking for generators that were made since


class HeldGenerators:
    def __init__(
        self,
        roots: Mapping[str, Any],
        packages: frozenset[str] = frozenset(),
        is_eager: bool = True,
    ) -> None:
        """It searches after the first run, and if `is_eager` also after runs 2, 4, 8 and so on."""
        self._roots, self._packages, self._is_eager = roots, packages, is_eager
        self._by_path: dict[str, Any] = {}
        self._known_paths: set[str] = set()
        self._runs, self._next_search = 0, 0.0
        self._search(None)

    @property
    def found(self) -> list[Any]:
        return list(self._by_path.values())

    def seed(self, seed: str) -> None:
        for path, generator in self._by_path.items():
            bits = hashlib.blake2b(f"{seed} {path}".encode(errors="replace"), digest_size=16)
            _seed(generator, int.from_bytes(bits.digest(), "little"))

    def states(self) -> list[Any]:
        return [state_of(generator) for generator in self._by_path.values()]

    def has_found_more(self, lent: object) -> bool:
        """Whether the last run made one that was not seeded. `lent` is the sample's own."""
        self._runs += 1
        is_due = self._runs.bit_count() == 1 if self._is_eager else self._runs == 1
        return (is_due or time.monotonic() >= self._next_search) and self._search(lent)

    def _search(self, lent: object) -> bool:
        start, kinds = time.monotonic(), _kinds()
        # The global ones are seeded in their own way, and a user may have kept the last `lent`.
        others = [lent, random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
        others += torch_generators()
        found = reachable(self._roots, self._packages, lambda each: type(each) not in kinds)
        self._by_path = {
            path: each
            for path, each in found
            if issubclass(type(each), kinds)
            and type(each) is not random.SystemRandom
            and not any(each is other for other in others)
        }
        self._next_search = start + (time.monotonic() - start) / _SEARCH_SHARE
        known = len(self._known_paths)
        self._known_paths.update(self._by_path)
        return len(self._known_paths) > known


def torch_generators(of_gpus: bool = True) -> list[Any]:
    """The global ones: the CPU's, and each GPU's once this process uses CUDA."""
    if not (torch := sys.modules.get("torch")):
        return []
    on_gpus = torch.cuda.default_generators if of_gpus and torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


def _kinds() -> tuple[type, ...]:
    kinds = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
    return (*kinds, torch.Generator) if (torch := sys.modules.get("torch")) else kinds


def _seed(generator: Any, number: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.BitGenerator):
        type(generator).__init__(generator, number)  # also resets what `spawn` draws from
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(number % 2**63)
    elif isinstance(bits := generator._bit_generator, np.random.MT19937):
        generator.seed(np.frombuffer(number.to_bytes(16, "little"), "<u4"))
    else:
        generator.set_state({**type(bits)(number).state, "has_gauss": 0, "gauss": 0.0})


def state_of(generator: Any) -> Any:
    """A value that differs after any draw."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _comparable(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        return _comparable(generator.state), getattr(generator.seed_seq, "n_children_spawned", 0)
    return generator.get_state().numpy().tobytes()


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
