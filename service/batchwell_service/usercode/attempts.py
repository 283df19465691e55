"""How a few samples are tried before any worker runs."""

from typing import Any, Protocol

from batchwell_service.base.hashing import fingerprint


class Attempt(Protocol):
    def __call__(self, item: int, function: Any, /, *args: Any) -> Any:
        """Calls a function that reads this item. None if it fails, crashes or hangs."""


def spread(length: int, count: int) -> list[int]:
    """The first, the last, and others off the even grid, which a pattern in the data could meet."""
    edges = [length * part // count for part in range(count + 1)]
    chosen = (
        edges[part] + int(fingerprint(part), 16) % max(edges[part + 1] - edges[part], 1)
        for part in range(1, count - 1)
    )
    return sorted({0, *chosen, length - 1})
