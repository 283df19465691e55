"""What `Source.as_images` returns."""

from abc import ABC, abstractmethod
from typing import Any

from batchwell.wire.batch import Array


class Images(ABC):
    """A source's items, as plain pictures with a few fields."""

    @abstractmethod
    def sizes(self) -> Array:
        """(N, 2) heights and widths, upright. Both are 0 where they could not be read."""

    @abstractmethod
    def load(
        self, item: int, background: tuple[int, int, int], needed: tuple[int, int] | None = None
    ) -> Array:
        """Upright uint8 BGR pixels, with transparency laid over the RGB `background`.

        `needed` is the (height, width) to which the whole picture will be resized. A much
        larger JPEG may then come back reduced, so scale by the result's own shape.
        """

    @abstractmethod
    def fields(self, item: int) -> dict[str, Any]:
        """`path`, and where the source has them `label`, `caption`, `image_id` and others.

        Every item of a source has the same keys.
        """

    def repeats(self) -> Array | None:
        """For each item, how often an epoch holds it. None means once each."""
        return None

    def classes(self) -> list[str]:
        return []

    def prefetch(self, items: list[int]) -> None:  # noqa: B027
        """Says which items are about to be loaded, so that slow reads can overlap."""
