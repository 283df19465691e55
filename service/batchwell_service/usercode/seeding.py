"""Seeds every generator that the user's code may draw from."""

import contextlib
import hashlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from batchwell_service.usercode.generators import HeldGenerators, state_of, torch_generators

T = TypeVar("T")


def seed_of(rng: np.random.Generator) -> str:
    """Draws nothing, so a recipe's own draws stay as they are."""
    return str(rng.bit_generator.state["state"]["state"])


class Seeder:
    def __init__(self, held: HeldGenerators | None = None) -> None:
        self._held, self._seed, self._fresh_generators = held, "", 0

    def run(self, seed: str, work: Callable[[], T], lent: object = None, on_gpus: bool = True) -> T:
        """`lent` is a generator that `work` hands to the user's code, and that is left alone."""
        for attempt in itertools.count():
            at_hand, modules = _globals_at_hand(), len(sys.modules)
            _seed_globals(seed, on_gpus)
            if self._held:
                self._held.seed(seed)
            self._seed, self._fresh_generators = seed, 0
            with self._seeding_fresh_generators():
                result = work()
            # `work` may have drawn from a library or GPU that it began to use, or a new generator.
            has_more = bool(self._held and self._held.has_found_more(lent))
            has_more |= self._fresh_generators > 0 and len(sys.modules) != modules
            if _globals_at_hand() == at_hand and not (has_more and attempt < 2):
                break
        return result

    @contextlib.contextmanager
    def _seeding_fresh_generators(self) -> Iterator[None]:
        """Those that are made without a seed, which they would take from the system."""
        numpys, pythons = vars(np.random.bit_generator), random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            caller = sys._getframe(2).f_globals.get("__name__", "")
            # tempfile and its like rely on other names in each process.
            is_users = a is None and caller.partition(".")[0] not in sys.stdlib_module_names
            pythons(generator, self._entropy(128) if is_users else a, version)

        entropy, numpys["randbits"] = numpys["randbits"], self._entropy
        random.Random.seed = seed  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            numpys["randbits"], random.Random.seed = entropy, pythons  # type: ignore[method-assign]

    def draws_in(self, work: Callable[[], T], rng: np.random.Generator) -> tuple[T, bool]:
        """Within `run`: what `work` returns, and whether it drew from any generator."""
        cv2 = sys.modules.get("cv2")
        generators = [rng, random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
        generators += torch_generators()

        def states() -> list[Any]:
            held = self._held.states() if self._held else []
            return [self._fresh_generators, *held, *map(state_of, generators)]

        def next_of_opencv() -> float:
            """It shows no state, but its next number does."""
            return float(cv2.randu(np.zeros(1), 0, 1)[0]) if cv2 else 0.0

        start = int(next_of_opencv() * 2**31)
        _seed_opencv(start)
        before = [*states(), next_of_opencv()]
        _seed_opencv(start)
        modules, result = len(sys.modules), work()
        # A library may make generators as it is imported. Then the next sample decides.
        return result, [*states(), next_of_opencv()] != before and len(sys.modules) == modules

    def _entropy(self, bits: int) -> int:
        self._fresh_generators += 1
        digest = hashlib.shake_128(f"{self._seed} fresh {self._fresh_generators}".encode())
        return int.from_bytes(digest.digest(bits // 8), "little")


def _globals_at_hand() -> tuple[int, bool]:
    return len(torch_generators()), "cv2" in sys.modules


def _seed_globals(seed: str, on_gpus: bool) -> None:
    # Each gets other bits: Python and numpy share an algorithm, and would draw the same numbers.
    bits = hashlib.blake2b(seed.encode(), digest_size=48).digest()
    random.seed(int.from_bytes(bits[:16], "little"))
    np.random.seed(np.frombuffer(bits[16:32], "<u4"))
    for generator in torch_generators(on_gpus):
        generator.manual_seed(int.from_bytes(bits[32:40], "little"))
    _seed_opencv(int.from_bytes(bits[40:44], "little", signed=True))


def _seed_opencv(number: int) -> None:
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed(number)
