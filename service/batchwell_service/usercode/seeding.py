"""Seeds every generator that the user's code may draw from."""

import contextlib
import hashlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from batchwell_service.usercode.generators import HeldGenerators, state_of

T = TypeVar("T")
_SEEDED_IF_IMPORTED = ("torch", "cv2")
NONE_HELD = HeldGenerators({})


@dataclass(eq=False)
class _Run:
    seed: str
    held: HeldGenerators
    fresh_generators: int = 0

    def entropy(self, bits: int) -> int:
        self.fresh_generators += 1
        digest = hashlib.shake_128(f"{self.seed} fresh {self.fresh_generators}".encode())
        return int.from_bytes(digest.digest(bits // 8), "little")


_running: list[_Run] = []


def seed_of(rng: np.random.Generator) -> str:
    """Draws nothing, so a recipe's own draws stay as they are."""
    return str(rng.bit_generator.state["state"]["state"])


def seeded(
    seed: str, work: Callable[[], T], held: HeldGenerators = NONE_HELD, lent: object = None
) -> T:
    """`lent` is a generator that `work` hands to the user's code, and that is left alone."""
    for attempt in itertools.count():
        libraries = _imported()
        _seed_globals(seed)
        held.seed(seed)
        with _entered(_Run(seed, held)):
            result = work()
        # `work` may have drawn from a library that it imported or a generator that it made.
        has_more = held is not NONE_HELD and held.has_found_more(lent) and attempt < 2
        if _imported() == libraries and not has_more:
            break
    return result


def draws_in(work: Callable[[], T], rng: np.random.Generator) -> tuple[T, bool]:
    """Within a seeded call: what `work` returns, and whether it drew from any generator."""
    run, torch, cv2 = _running[-1], sys.modules.get("torch"), sys.modules.get("cv2")
    generators = [rng, random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
    generators += [torch.default_generator] if torch else []

    def states() -> list[Any]:
        return [run.fresh_generators, *run.held.states(), *map(state_of, generators)]

    def next_of_opencv() -> float:
        """It shows no state, but its next number does."""
        return float(cv2.randu(np.zeros(1), 0, 1)[0]) if cv2 else 0.0

    start = int(next_of_opencv() * 2**31)
    _seed_opencv(start)
    before = [*states(), next_of_opencv()]
    _seed_opencv(start)
    result = work()
    return result, [*states(), next_of_opencv()] != before


def current_run() -> object:
    """The same object throughout one seeded call, and never again."""
    return _running[-1] if _running else object()


@contextlib.contextmanager
def _entered(run: _Run) -> Iterator[None]:
    # Where `default_rng()` gets its seed when it is given none.
    numpys = vars(np.random.bit_generator)
    entropy, numpys["randbits"] = numpys["randbits"], run.entropy
    _running.append(run)
    try:
        yield
    finally:
        _running.pop()
        numpys["randbits"] = entropy


def _imported() -> list[str]:
    return [name for name in _SEEDED_IF_IMPORTED if name in sys.modules]


def _seed_globals(seed: str) -> None:
    # Each gets other bits: Python and numpy share an algorithm, and would draw the same numbers.
    bits = hashlib.blake2b(seed.encode(), digest_size=48).digest()
    random.seed(int.from_bytes(bits[:16], "little"))
    np.random.seed(np.frombuffer(bits[16:32], "<u4"))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(bits[32:40], "little"))
    _seed_opencv(int.from_bytes(bits[40:44], "little", signed=True))


def _seed_opencv(number: int) -> None:
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed(number)
