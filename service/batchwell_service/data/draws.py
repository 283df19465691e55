"""Random draws that outlive a numpy upgrade.

numpy keeps its bit streams stable but not its distributions, so each draw here is made from
exactly one `rng.random()`.
"""

from statistics import NormalDist
from typing import Any

import numpy as np

from batchwell.wire.batch import Array

_NORMAL = NormalDist()


def sample_rng(seed: int, epoch: int, draw: int) -> np.random.Generator:
    words = np.array([seed, epoch, draw], "<u8").view("<u4")
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(words)))


def rewind(rng: np.random.Generator) -> None:
    """Makes a sample's generator as `sample_rng` gave it, in what it spawns too."""
    bits: Any = rng.bit_generator
    bits.__init__(np.random.SeedSequence(bits.seed_seq.entropy))


def uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low + (high - low) * rng.random()


def integer(rng: np.random.Generator, low: int, high: int) -> int:
    """From `low` to `high`, both included."""
    return low + int(rng.random() * (high - low + 1))


def seed(rng: np.random.Generator) -> int:
    """For a generator whose many draws should not move those that follow."""
    return int(rng.random() * 2**53)


def chance(rng: np.random.Generator, probability: float) -> bool:
    return rng.random() < probability


def truncated_normal(rng: np.random.Generator, limit: float) -> float:
    """A standard normal number within +-`limit`."""
    tail = _NORMAL.cdf(-limit)
    return _NORMAL.inv_cdf(uniform(rng, tail, 1 - tail))


def shuffled(rng: np.random.Generator, values: list[str]) -> list[str]:
    return sorted(values, key=lambda _: rng.random())


def batch_rng(seed: int, epoch: int, first_draw: int) -> np.random.Generator:
    return sample_rng(seed, epoch, 2**63 + first_draw)


def for_each_row(seed: int, epoch: int, count: int) -> Array:
    """`count` numbers from 0 to 1 for planning an epoch, apart from every sample's own."""
    return sample_rng(seed, epoch, 2**64 - 1).random(count)
