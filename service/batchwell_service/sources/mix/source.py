"""The `mix` source."""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.geometry import FOLLOWING
from batchwell_service.data.index import Index, Scan
from batchwell_service.data.items import Item, apart_from
from batchwell_service.data.sampling import Share
from batchwell_service.data.stacking import stack
from batchwell_service.data.storage import Wish
from batchwell_service.sources.base import Need, Source
from batchwell_service.sources.composite import Composite
from batchwell_service.sources.labels import NO_LABEL
from batchwell_service.sources.mix.objects import joined_object_facts
from batchwell_service.sources.mix.options import MixOptions
from batchwell_service.sources.mix.poses import joined_poses
from batchwell_service.sources.mix.scan import scan_mix
from batchwell_service.usercode.attempts import Attempt

# For a field that a source lacks. Any other is None.
_FILLERS: Item = {"label": NO_LABEL, "image_id": -1, "caption": "", "path": ""}


class MixSource(Composite):
    """Its items are those of its first source, then those of its second, and so on."""

    options_type = MixOptions

    @classmethod
    def mixed_entries(cls, options: MixOptions) -> list[dict[str, Any]]:
        return [{key: each[key] for key in each if key != "weight"} for each in options.sources]

    @classmethod
    def classes_by_need(cls) -> dict[Need, type[Source]]:
        return {"samples": MixOfSamples}

    @classmethod
    def _scan(cls, options: MixOptions, members: Sequence[Source], attempt: Attempt) -> Scan:
        return scan_mix(options, members, cls._example, attempt)

    @staticmethod
    def _example(member: Source, item: int) -> Any:
        return member.example_item(item)

    def __init__(self, options: MixOptions, index: Index, members: Sequence[Source]) -> None:
        super().__init__(options, index, members)
        self._firsts = [0, *itertools.accumulate(map(len, members))]
        self._fields = [set(each) - {"image"} for each in index.facts["fields"]]
        keys = dict.fromkeys(
            key for each in index.facts["fields"] for key in each if key != "image"
        )
        self._fillers = {key: _FILLERS.get(key) for key in keys}
        if index.facts["has_text_ids"]:
            self._fillers["image_id"] = None
        self.is_cacheable = all(member.is_cacheable for member in members)
        if all(isinstance(member.other_kind, kinds.Record) for member in members):
            self.other_kind = kinds.Record()

    def __len__(self) -> int:
        return self._firsts[-1]

    def _locate(self, item: int) -> tuple[int, int]:
        place = bisect.bisect_right(self._firsts, item) - 1
        return place, int(item) - self._firsts[place]

    def name(self, item: int) -> str:
        place, own = self._locate(item)
        return f"{self._members[place].name(own)} of sources[{place}]"

    @functools.cached_property
    def field_kinds(self) -> dict[str, kinds.Kind]:
        members, found = self._members, {}
        if all("image" in member.field_kinds for member in members):
            found["image"] = members[0].field_kinds["image"]
        for key in self._fillers:
            holders = [m for m, fields in zip(members, self._fields, strict=True) if key in fields]
            declared = [m.field_kinds[key] for m in holders if key in m.field_kinds]
            if any(
                key not in m.field_kinds and isinstance(m.other_kind, kinds.Record) for m in holders
            ):
                declared.insert(0, kinds.Record())
            follows = [
                kind for kind in declared if isinstance(kind, FOLLOWING) and not kind.on_request
            ]
            if follows and follows.count(follows[0]) < len(members):
                raise InvalidInput(
                    f"{key!r} follows the picture, so all sources of the mix need it, of one kind "
                    "and size, and if it is a mask with the same 'ignore_id' given"
                )
            found |= {key: declared[0]} if declared else {}
        return apart_from(found, ["source"]) | {"source": kinds.Number()}

    def read_item(self, item: int) -> Item:
        place, own = self._locate(item)
        return self._completed(self._members[place].read_item(own), place)

    def _completed(self, fields: Mapping[str, Any], place: int) -> Item:
        facts = self.index.facts
        item: Item = {**self._fillers, **fields}
        if len(table := self.index[f"labels.{place}"]) and facts["has_labels"][place]:
            item["label"] = (
                int(table[item["label"]]) if 0 <= item["label"] < len(table) else NO_LABEL
            )
        elif any(facts["has_labels"]) and not facts["has_labels"][place]:
            item["label"] = NO_LABEL
        if len(table) and isinstance(self.field_kinds.get("labels"), kinds.ObjectValues):
            item["labels"] = table[np.asarray(item["labels"], np.intp)]
        if facts["has_text_ids"] and item["image_id"] is not None:
            item["image_id"] = str(item["image_id"])
        return apart_from(item, ["source"]) | {"source": place}

    @functools.cached_property
    def index_columns(self) -> Mapping[str, Any]:
        each = [member.index_columns for member in self._members]
        numbers = np.arange(len(each), dtype=np.uint8)
        columns: dict[str, Any] = {"source": np.repeat(numbers, np.diff(self._firsts))}
        if all(own.get("size") is not None for own in each):
            columns["size"] = np.concatenate([own["size"] for own in each])
        if any(own.get("repeats") is not None for own in each):
            pairs = zip(self._members, (own.get("repeats") for own in each), strict=True)
            columns["repeats"] = np.concatenate(
                [np.ones(len(m), int) if r is None else r for m, r in pairs]
            )
        if all(own.get("poses") for own in each):
            columns["poses"] = joined_poses([own["poses"] for own in each])
        return columns

    def lazy_columns(self) -> dict[str, Callable[[], Any]]:
        import pyarrow as pa

        from batchwell_service.data.columns import Columns, as_column

        each = [Columns(member.lazy_columns()) for member in self._members]

        def part(name: str, place: int) -> Any:
            own, count = each[place], len(self._members[place])
            if name == "label" and any(self.index.facts["has_labels"]):
                return self._labels(place, own)
            filler = _FILLERS.get(name)
            return own.get(name) if own.find(name) else as_column(pa.repeat(filler, count))

        def column(name: str) -> tuple[Any, ...]:
            return tuple(part(name, place) for place in range(len(each)))

        names = dict.fromkeys(name for own in each for name in own.makers)
        columns = apart_from({name: functools.partial(column, name) for name in names}, ["source"])
        return columns | {"source": lambda: self.index_columns["source"]}

    def _labels(self, place: int, own: Any) -> Any:
        if not self.index.facts["has_labels"][place]:
            return np.full(len(self._members[place]), NO_LABEL)
        if not own.find("label"):
            raise InvalidInput(
                f"the labels of sources[{place}] are known only by reading it, so 'label' is no "
                "column; name another"
            )
        labels, table = own.get("label"), self.index[f"labels.{place}"]
        return np.append(table, NO_LABEL)[labels.to_numpy().clip(min=-1)] if len(table) else labels

    def picture_names(self) -> tuple[Any, ...]:
        return tuple(member.picture_names() for member in self._members)

    def annotation_counts(self, items: Array) -> dict[str, int]:
        counts = collections.Counter[str]()
        for member, first in zip(self._members, self._firsts, strict=False):
            counts.update(member.annotation_counts(items - first))
        return counts

    def epoch_shares(self) -> list[Share]:
        parts = zip(self._firsts, self.options.weights, self._members, strict=False)
        return [
            Share(first, weight, each.epoch_shares()[0].blocks) for first, weight, each in parts
        ]

    def set_facts(self) -> dict[str, Any]:
        each = [member.set_facts() for member in self._members]
        lacked = {key for key in self._fillers if not all(key in own for own in self._fields)}
        lists = {key: key in lacked and filler is None for key, filler in self._fillers.items()}
        lists |= {key: True for facts in each for key in facts.get("list_fields", ())}
        renamed = apart_from(lists, ["source"])
        doubts = (facts.get("caption_doubt") for facts in each)
        return {
            "classes": self.index.facts["classes"],
            "strays": self.index.facts["strays"],
            "has_labels": any(self.index.facts["has_labels"]),
            "list_fields": [key for key, is_list in renamed.items() if is_list],
            "caption_doubt": next(filter(None, doubts), None),
        } | joined_object_facts(each, self.index.facts["classes"])

    def item_wishes(self, items: list[int]) -> list[Wish | None]:
        owns = collections.defaultdict(list)
        for place, own in map(self._locate, items):
            owns[place].append(own)
        return [wish for place in owns for wish in self._members[place].item_wishes(owns[place])]

    def item_version(self, item: int, is_cached: bool) -> object:
        place, own = self._locate(item)
        return self._members[place].item_version(own, is_cached)

    def notices(self) -> list[str]:
        each = (member.notices() for member in self._members)
        return [f"sources[{at}]: {notice}" for at, notices in enumerate(each) for notice in notices]

    def caption_lookalikes(self) -> list[str]:
        return [name for member in self._members for name in member.caption_lookalikes()]


class MixOfSamples(MixSource):
    @staticmethod
    def _example(member: Any, item: int) -> Any:
        return member[item]

    def __getitem__(self, item: int) -> Any:
        place, own = self._locate(item)
        sample = self._example(self._members[place], own)
        return self._completed(sample, place) if isinstance(sample, Mapping) else sample

    def collate(self, samples: Sequence[Any], rows: Array, lists: Collection[str]) -> Any:
        owners = [each for each in self._members if getattr(each.options, "collate", None)]
        if len({getattr(each.options, "collate", None) or None for each in self._members}) > 1:
            raise InvalidInput(
                "the sources of a mix share their batches; give all the same 'collate'"
            )
        return owners[0].collate(samples, rows, lists) if owners else stack(samples, (), lists)  # type: ignore[attr-defined]
