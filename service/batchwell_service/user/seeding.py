"""Seeds the global generators, which most augmentation code draws from."""

import hashlib
import random
import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

T = TypeVar("T")
_SEEDED_IF_IMPORTED = ("torch", "cv2")
_running: list[object] = []


def seed_of(rng: np.random.Generator) -> str:
    """Draws nothing, so a recipe's own draws stay as they are."""
    return str(rng.bit_generator.state["state"]["state"])


def seeded(seed: str, work: Callable[[], T]) -> T:
    while True:
        libraries = _imported()
        _seed_all(seed)
        _running.append(object())
        try:
            result = work()
        finally:
            _running.pop()
        if _imported() == libraries:  # else `work` imported one, and may have drawn unseeded
            return result


def seeded_aside(seed: str, work: Callable[[], T]) -> T:
    """Also puts the generators back, since in local mode they are the trainer's."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch = sys.modules.get("torch")
    torch_state = torch.get_rng_state() if torch else None
    try:
        return seeded(seed, work)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
        elif torch := sys.modules.get("torch"):
            torch.default_generator.seed()


def current_run() -> object:
    """The same object throughout one seeded call, and never again."""
    return _running[-1] if _running else object()


def _imported() -> list[str]:
    return [name for name in _SEEDED_IF_IMPORTED if name in sys.modules]


def _seed_all(seed: str) -> None:
    # Each gets other bits: Python and numpy share an algorithm, and would draw the same numbers.
    bits = hashlib.blake2b(seed.encode(), digest_size=48).digest()
    random.seed(int.from_bytes(bits[:16], "little"))
    np.random.seed(np.frombuffer(bits[16:32], "<u4"))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(bits[32:40], "little"))
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed(int.from_bytes(bits[40:44], "little", signed=True))
