"""What the sources of plain pictures share."""

import functools
from abc import abstractmethod
from typing import Any

import numpy as np

from batchwell.wire.errors import BadSample
from batchwell_service.base.options import Options
from batchwell_service.data import kinds
from batchwell_service.data.imaging.decode import (
    decode_image,
    open_plain_jpeg,
    warm_up_decoding,
)
from batchwell_service.data.imaging.limits import MAX_PIXELS
from batchwell_service.data.imaging.picture import Pair, Picture
from batchwell_service.data.items import Color, Item, apart_from
from batchwell_service.data.storage.ahead import Wish
from batchwell_service.sources.base import Source


class ImageSetOptions(Options):
    color_profiles: bool = False


class ImageSet(Source):
    """Its index holds the array `sizes` and the fact `notices`."""

    is_cacheable = True
    other_kind = kinds.Record()
    field_kinds = {  # noqa: RUF012
        "image": kinds.Picture(),
        **dict.fromkeys(["path", "caption"], kinds.Text()),
        **dict.fromkeys(["label", "image_id"], kinds.Number()),
    }

    @abstractmethod
    def read(self, item: int) -> bytes:
        """The image file."""

    @abstractmethod
    def fields(self, item: int) -> Item:
        """All but the picture. Every item of a source has the same keys."""

    def wish(self, item: int, is_cached: bool) -> Wish | None:
        """The slow request that the item will need, if any."""
        return None

    def __len__(self) -> int:
        return len(self.index["sizes"])

    @functools.cached_property
    def index_columns(self) -> dict[str, Any]:
        return {"size": self.index["sizes"]}

    def read_item(self, item: int) -> Item:
        photo = self.item_reader.photo(item, self._size_of(item), self.read, self._decode)
        return {"image": photo, **apart_from(self.fields(item), ["image"])}

    def _decode(self, item: int, data: bytes, background: Color, needed: Pair | None) -> Picture:
        profiles = self.options.color_profiles
        picture = open_plain_jpeg(data, needed, profiles) or Picture.of(
            decode_image(data, background, needed, profiles).upright()
        )
        if 0 in self._size_of(item):
            raise BadSample("its header could not be read")
        return picture

    def read_ahead(self, items: list[int]) -> None:
        reader = self.item_reader
        reader.ahead.expect(self.wish(item, reader.cache.holds(item)) for item in items)

    def warm_up(self) -> None:
        warm_up_decoding()

    def notices(self) -> list[str]:
        sizes, notices = self.index["sizes"], list(self.index.facts["notices"])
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
