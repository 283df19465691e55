"""Draws a pass's tasks from the sampler, and from torch's generators just as torch would."""

import array
from typing import Any

import torch
import xxhash

from batchwell._dataset.making import Task

_END = object()


class Order:
    def __init__(self, loader: Any, last_seed: int | None) -> None:
        self._indices = iter(loader._index_sampler)
        if loader.persistent_workers and last_seed is not None:  # then torch draws only once
            self.seed = xxhash.xxh3_64_intdigest(str(last_seed).encode()) >> 1
        else:
            self.seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        self.draws = 0  # the last of which may have found the end
        self.has_ended = False
        self._history = xxhash.xxh3_64()

    @property
    def digest(self) -> str:
        """Of all indices so far."""
        return self._history.hexdigest()

    def draw(self) -> Task | None:
        if self.has_ended:
            return None
        indices = next(self._indices, _END)
        self.draws += 1
        if indices is _END:
            self.has_ended = True
            return None
        if type(indices) is list:  # a sampler may go on to clear and refill it
            indices = indices.copy()
        self._history.update(_as_bytes(indices))
        # With the indices in it, ranks that have one seed draw alike only for the same rows.
        return Task(indices, f"{self.seed} {self.draws} {self.digest}")


def _as_bytes(indices: Any) -> bytes:
    """The same in every process, whatever a sampler takes for an index."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if isinstance(indices, int | float | str | bytes | slice | range):
        return repr(indices).encode()
    if not isinstance(indices, list | tuple | dict):
        return type(indices).__name__.encode()
    parts: Any = indices.items() if isinstance(indices, dict) else indices
    try:
        return array.array("q", parts).tobytes()
    except (TypeError, OverflowError):
        return b" ".join(map(_as_bytes, parts))
