"""What the sources of plain pictures share."""

from abc import abstractmethod

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.base.options import Options
from batchwell_service.data.current_cache import current_cache
from batchwell_service.data.imaging.decode import (
    decode_image,
    open_plain_jpeg,
    warm_up_decoding,
)
from batchwell_service.data.imaging.limits import MAX_PIXELS
from batchwell_service.data.imaging.picture import Picture
from batchwell_service.data.storage.ahead import READ_AHEAD, Wish
from batchwell_service.sources.base import Source
from batchwell_service.sources.images import Images


class ImageSetOptions(Options):
    color_profiles: bool = False


class ImageSet(Source, Images):
    """Its index holds the array `sizes` and the fact `notices`."""

    @abstractmethod
    def read(self, item: int) -> bytes:
        """The image file."""

    def __len__(self) -> int:
        return len(self.index["sizes"])

    def as_images(self) -> Images:
        return self

    def sizes(self) -> Array:
        return self.index["sizes"]

    def load(
        self, item: int, background: tuple[int, int, int], needed: tuple[int, int] | None = None
    ) -> Array:
        return self.open_picture(item, background, needed).whole()

    def open_picture(
        self, item: int, background: tuple[int, int, int], needed: tuple[int, int] | None
    ) -> Picture:
        data, profiles = self.read(item), self.options.color_profiles
        picture = open_plain_jpeg(data, needed, profiles) or Picture.of(
            decode_image(data, background, needed, profiles).upright()
        )
        if 0 in self.sizes()[item].tolist():
            raise BadSample("its header could not be read")
        return picture

    def wish(self, item: int, is_cached: bool) -> Wish | None:
        """The slow request that the item will need, if any."""
        return None

    def prefetch(self, items: list[int]) -> None:
        READ_AHEAD.expect(self.wish(item, current_cache().holds(item)) for item in items)

    def warm_up(self) -> None:
        warm_up_decoding()

    def notices(self) -> list[str]:
        sizes, notices = self.sizes(), list(self.index.facts["notices"])
        pixels = sizes.prod(axis=1, dtype=np.int64)
        for problem, found in (
            ("have no readable image header", pixels == 0),
            (f"are over the limit of {MAX_PIXELS:,} pixels", pixels > MAX_PIXELS),
        ):
            if found.any():
                examples = ", ".join(repr(self.name(int(n))) for n in np.flatnonzero(found)[:3])
                notices.append(f"{found.sum()} files, such as {examples}, {problem}")
        return notices


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def list_suffixes(counts: dict[str, int]) -> str:
    commonest = sorted(counts, key=lambda suffix: (-counts[suffix], suffix))[:8]
    return ", ".join(f"{counts[s]} {f'.{s}' if s else 'without a suffix'}" for s in commonest)
