"""What a pipeline's rows hold, from columns alone: for `check`, and for a loader's `column`."""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.columns import TEXT, Column, is_number, retyped
from batchwell_service.data.geometry import FOLLOWING
from batchwell_service.sources import Source
from batchwell_service.sources.columns import columns_of

_CLASSES_LISTED = 1000
_PAGE_ROWS, _PAGE_BYTES = 1 << 20, 8 << 20


class Census:
    def __init__(self, source: Source) -> None:
        self._source, self._columns = source, columns_of(source)
        self._last: tuple[str, Column] | None = None  # its pages are asked for one after another

    def _column(self, name: str) -> Column:
        if not (last := self._last) or last[0] != name:
            last = self._last = name, self._columns.get(name, "column()")
        return last[1]

    def page(self, name: str, items: Array, start: int) -> bytes:
        """A column's values for these items, from `start` on. docs/protocol.md has the format."""
        column, taken = self._column(name), items[start : start + _PAGE_ROWS]
        kind = retyped(column.type, for_sending=True)
        taken = taken[: max(_PAGE_BYTES * len(column) // max(column.nbytes, 1), 1)]
        lowest = int(taken.min()) if len(taken) else 0
        values = column.slice(lowest, int(taken.max(initial=0)) + 1 - lowest).take(taken - lowest)
        values, page = values.cast(kind, safe=False), {"rows": len(items)}
        while values.nbytes > 2 * _PAGE_BYTES and len(values) > 1:
            values = values.slice(0, len(values) // 2)
        if not is_number(kind) or (column.null_count and not pa.types.is_floating(kind)):
            return msgspec.msgpack.encode(page | {"values": values.to_pylist()})
        numbers = values.to_numpy()
        if numbers.dtype.kind in "iu" and numbers.dtype != np.uint64:
            numbers = numbers.astype(np.int64)
        return msgspec.msgpack.encode(
            page | {"dtype": numbers.dtype.str, "values": numbers.tobytes()}
        )

    def refuse_strays(self, items: Array) -> None:
        facts = self._source.set_facts()
        strays = np.flatnonzero((labels := self._labels()[items]) >= len(facts["classes"]))
        if len(strays):
            name = facts["strays"][labels[strays[0]] - len(facts["classes"])]
            raise InvalidInput(
                f"{self._source.name(int(items[strays[0]]))} has the class {name!r}, which "
                "'classes' lacks; add it there, or leave such rows out with 'where'"
            )

    def _labels(self) -> Array:
        labels: Array = self._column("label").to_numpy()
        return labels

    def empty_captions(self, items: Array) -> int | None:
        """None if the source has no such column."""
        if (
            not self._columns.find("caption")
            or (captions := self._columns.get("caption")).type != TEXT
        ):
            return None
        return int(pc.equal(captions, "").fill_null(True).to_numpy()[items].sum())

    def lines(self, items: Array) -> Iterator[str]:
        """The classes with their counts, and the captions."""
        facts = self._source.set_facts()
        if not self._columns.makers.keys() - {"width", "height", "source"}:
            yield "classes and captions: not counted, since that would read every sample"
            return
        if objects := self._source.annotation_counts(items):
            yield "classes of annotations: " + ", ".join(f"{n} ({c})" for n, c in objects.items())
        elif facts.get("has_labels", facts.get("classes")) and self._columns.find("label"):
            yield f"classes: {self._classes(items)}"
        else:
            yield "classes: none"
        if (empty := self.empty_captions(items)) is None and not self._has_only_pictures():
            yield "captions: none"
        else:
            yield f"captions: {len(items) if empty is None else empty} of {len(items)} are empty"

    def _has_only_pictures(self) -> bool:
        """With no boxes, keypoints or partners, their captions may be what a model learns from."""
        kinds = self._source.field_kinds
        return [name for name, kind in kinds.items() if isinstance(kind, FOLLOWING)] == ["image"]

    def _classes(self, items: Array) -> str:
        names = dict(enumerate(self._source.set_facts().get("classes", [])))
        numbers, counts = np.unique(self._labels()[items], return_counts=True)
        found = dict.fromkeys(names, 0) | dict(zip(numbers.tolist(), counts.tolist(), strict=True))
        listed = [
            f"{names.get(number, number if number >= 0 else 'no label')} ({count})"
            for number, count in list(found.items())[:_CLASSES_LISTED]
        ]
        hidden = len(found) - len(listed)
        return ", ".join(listed) + (f", and {hidden} more" if hidden else "")
