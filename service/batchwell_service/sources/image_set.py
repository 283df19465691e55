"""What the sources of plain pictures share."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell.wire.errors import BadSample
from batchwell_service.base.options import Options
from batchwell_service.data import kinds
from batchwell_service.data.imaging.decode import decode_image, open_plain_jpeg, warm_up_decoding
from batchwell_service.data.imaging.limits import MAX_PIXELS
from batchwell_service.data.imaging.picture import Pair, Picture
from batchwell_service.data.items import Color, Item, apart_from
from batchwell_service.data.storage import Wish
from batchwell_service.sources.base import Source, field_columns
from batchwell_service.sources.files import Place
from batchwell_service.sources.labels import label_facts


class ImageSetOptions(Options):
    color_profiles: bool = False


class ImageSet(Source):
    """Its index holds the array `sizes`, the fact `notices`, and perhaps a `Labelling`."""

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

    def _place(self, item: int) -> Place | None:
        """Where its picture lies, if that is in a FileTable."""
        return None

    def wish(self, item: int, is_cached: bool) -> Wish | None:
        """The slow request that the item will need, if any."""
        place = self._place(item)
        return place[0].wish(place[1], is_cached, place[2]) if place else None

    def item_version(self, item: int, is_cached: bool) -> bytes:
        place = self._place(item)
        return place[0].version(self.item_reader, place[1], is_cached, place[2]) if place else b""

    def __len__(self) -> int:
        return len(self.index["sizes"])

    @functools.cached_property
    def index_columns(self) -> dict[str, Any]:
        return {"size": self.index["sizes"], "repeats": self.index.arrays.get("repeats")}

    def lazy_columns(self) -> dict[str, Callable[[], Any]]:
        columns = super().lazy_columns() | field_columns(self.fields, len(self))
        columns["path"] = self.picture_names
        if "labels" in self.index.arrays:
            return columns | {"label": lambda: self.index["labels"]}
        return columns | {"label": columns.get("metadata_label", lambda: np.zeros(len(self), int))}

    def _label(self, item: int) -> dict[str, int]:
        labels = self.index.arrays.get("labels")
        return {} if labels is None else {"label": int(labels[item])}

    def set_facts(self) -> dict[str, Any]:
        return label_facts(self.index)

    def read_item(self, item: int) -> Item:
        return self._item(item, self._size_of(item), self.read)

    def _item(self, item: int, size: Pair, read: Callable[[int], bytes]) -> Item:
        photo = self.item_reader.photo(item, size, read, functools.partial(self._decode, size))
        return {"image": photo, **apart_from(self.fields(item), ["image"])}

    def _decode(
        self, size: Pair, item: int, data: bytes, background: Color, needed: Pair | None
    ) -> Picture:
        profiles = self.options.color_profiles
        picture = open_plain_jpeg(data, needed, profiles) or Picture.of(
            decode_image(data, background, needed, profiles).upright()
        )
        if 0 in size:
            raise BadSample("its header could not be read")
        return picture

    def example_item(self, item: int) -> Item:
        return self.fields(item)

    def item_wishes(self, items: list[int]) -> list[Wish | None]:
        return [self.wish(item, self.item_reader.is_cached(item)) for item in items]

    def read_ahead(self, items: list[int]) -> None:
        self.item_reader.ahead.expect(self.item_wishes(items))

    def warm_up(self) -> None:
        warm_up_decoding()

    def notices(self) -> list[str]:
        notices = list(self.index.facts["notices"])
        if (sizes := self.index_columns.get("size")) is None:
            return notices
        pixels = sizes.prod(axis=1, dtype=np.int64)
        for problem, found in (
            ("have no readable image header", pixels == 0),
            (f"are over the limit of {MAX_PIXELS:,} pixels", pixels > MAX_PIXELS),
        ):
            if found.any():
                examples = ", ".join(repr(self.name(int(n))) for n in np.flatnonzero(found)[:3])
                notices.append(f"{found.sum()} files, such as {examples}, {problem}")
        return notices
