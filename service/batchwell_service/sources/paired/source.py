"""A source with `paired`: its own items, each with its partners as further fields."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from batchwell_service.data import kinds
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.index import Index, Scan
from batchwell_service.data.items import Item, Photo, apart_from
from batchwell_service.data.sampling import Share
from batchwell_service.data.storage import Wish
from batchwell_service.sources.base import Source
from batchwell_service.sources.composite import Composite
from batchwell_service.sources.paired import reading
from batchwell_service.sources.paired.holders import field_of
from batchwell_service.sources.paired.options import PairedOptions
from batchwell_service.sources.paired.scan import is_black_and_white, match_partners, zoom_of
from batchwell_service.usercode.attempts import Attempt

_IGNORE_ID = 255


class PairedSource(Composite):
    """Its first member has the pictures. Each other holds a partner, if a sample does not."""

    options_type = PairedOptions
    index_version = 2

    @classmethod
    def _scan(cls, options: PairedOptions, members: Sequence[Source], attempt: Attempt) -> Scan:
        main, holders = members[0], dict(zip(options.paired, members[1:], strict=False))
        fields = {name: field_of(name, each, not holders) for name, each in options.paired.items()}
        scan = match_partners(options, main, holders, fields)
        scan.facts["fields"] = fields
        paired = cls(options, cast(Index, scan), members)

        def tried(read: Callable[[int, str], Any], name: str) -> Callable[[int], Any]:
            return lambda item: attempt(item, read, item, name)

        scan.facts["zooms"] = {
            name: zoom_of(name, scan, main, holders.get(name), tried(paired._sizes, name))
            for name in options.paired
        }
        scan.facts["black_and_white"] = [
            name
            for name, each in options.paired.items()
            if each.kind == "mask"
            and each.ignore_id is None
            and not each.colors
            and is_black_and_white(scan, main, tried(paired._ids, name))
        ]
        return scan

    def __init__(self, options: PairedOptions, index: Index, members: Sequence[Source]) -> None:
        super().__init__(options, index, members)
        self._main, self._partners = members[0], options.paired
        self._holders: Mapping[str, Any] = dict(zip(options.paired, members[1:], strict=False))
        self.is_cacheable, self.other_kind = self._main.is_cacheable, self._main.other_kind

    def __len__(self) -> int:
        return len(self._main)

    def name(self, item: int) -> str:
        return self._main.name(item)

    @functools.cached_property
    def field_kinds(self) -> dict[str, kinds.Kind]:
        found = dict(self._main.field_kinds)
        for name, partner in self._partners.items():
            zoom = self.index.facts["zooms"][name]
            found[name] = {
                "image": kinds.Picture(zoom=zoom),
                "mask": kinds.Mask(
                    zoom=zoom,
                    fill=_IGNORE_ID if partner.ignore_id is None else partner.ignore_id,
                    is_fill_an_object=name in self.index.facts["black_and_white"],
                    dtype="int64",
                    is_sparse=True,
                ),
                "depth": kinds.Depth(zoom=zoom),
            }[partner.kind]
        return found

    def read_item(self, item: int) -> Item:
        fields, partners = self._main.read_item(item), {}
        for name, partner in self._partners.items():
            key = self.index.facts["fields"][name]
            if holder := self._holders.get(name):
                partners[name] = reading.from_file(holder, self._partner(name, item), name, partner)
            else:
                partners[name] = reading.from_sample(fields, key, item, partner)
        return self._with(fields, partners)

    def example_item(self, item: int) -> Item:
        if not self._holders:
            return self.read_item(item)
        return self._with(self._main.example_item(item), dict.fromkeys(self._partners))

    def _with(self, fields: Item, partners: Item) -> Item:
        """A partner replaces the field that names it, and moves any other of its name aside."""
        replaced = {name for name, key in self.index.facts["fields"].items() if name == key}
        return apart_from(fields, partners.keys() - replaced) | partners

    def _partner(self, name: str, item: int) -> int:
        return int(self.index[f"partners.{name}"][item])

    def _ids(self, item: int, name: str) -> set[int]:
        return set(np.unique(self.read_item(item)[name]).tolist())

    def _sizes(self, item: int, name: str) -> tuple[Pair, ...]:
        fields = self.read_item(item)
        pair = fields["image"], fields[name]
        return tuple(each.size if isinstance(each, Photo) else each.shape for each in pair)

    @functools.cached_property
    def index_columns(self) -> Mapping[str, Any]:
        repeats = {"repeats": self.index["repeats"]} if "repeats" in self.index.arrays else {}
        return {**self._main.index_columns, **repeats}

    def lazy_columns(self) -> dict[str, Callable[[], Any]]:
        return self._main.lazy_columns()

    def picture_names(self) -> Any:
        return self._main.picture_names()

    def epoch_shares(self) -> list[Share]:
        """Columns of one table have the same row groups, and a window must fit each column."""
        each = [blocks for member in self._members if (blocks := member.epoch_shares()[0].blocks)]
        if not each:
            return [Share()]
        return [Share(blocks=each[0]._replace(sizes=np.max([b.sizes for b in each], axis=0)))]

    def set_facts(self) -> Mapping[str, Any]:
        return self._main.set_facts()

    def item_wishes(self, items: list[int]) -> list[Wish | None]:
        wishes = self._main.item_wishes(items)
        for name, holder in self._holders.items():
            wishes += [holder.wish(self._partner(name, item), False) for item in items]
        return wishes

    def item_version(self, item: int, is_cached: bool) -> object:
        return self._main.item_version(item, is_cached)

    def notices(self) -> list[str]:
        """Those of the main source about pictures that are left out no longer hold for partners."""
        outdated = (
            "look like masks",
            "are not read, only those in",
            "share their key with another",
        )
        own = [
            each for each in self._main.notices() if not any(words in each for words in outdated)
        ]
        return [*own, *self.index.facts["notices"]]

    def caption_lookalikes(self) -> list[str]:
        return self._main.caption_lookalikes()
