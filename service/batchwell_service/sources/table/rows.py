"""A table's stored columns, a row at a time."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.wire.batch import Array
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.columns import is_number, retyped
from batchwell_service.data.index import Index, Texts
from batchwell_service.data.shuffle import hashed, salt_of
from batchwell_service.sources.table.scan import CONTENT
from batchwell_service.sources.table.storing import stored_table

Cell = Callable[[pa.Array, int], Any]


class Rows:
    def __init__(self, index: Index) -> None:
        self.table = stored_table(index[CONTENT])
        self._batches = [each for each in self.table.to_batches() if len(each)]
        self._firsts = list(itertools.accumulate(map(len, self._batches), initial=0))
        self._starts, self._files = index["starts"], Texts(index.arrays, "tables.names")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, item: int, cells: Mapping[str, Cell]) -> dict[str, Any]:
        number = bisect.bisect_right(self._firsts, item) - 1
        batch, row = self._batches[number], int(item) - self._firsts[number]
        return {name: cell(batch.column(name), row) for name, cell in cells.items()}

    def place(self, item: int) -> str:
        file = int(self._starts.searchsorted(item, "right")) - 1
        return f"{self._files[file]}, row {item - int(self._starts[file]) + 1}"

    def places(self) -> pa.ChunkedArray:
        """`place` of every item."""
        counts, text = np.diff(self._starts).tolist(), pa.large_string()
        rows = pa.array(np.arange(1, max(counts) + 1)).cast(text)
        names = (name.encode("utf-8", "backslashreplace").decode() for name in self._files)
        parts = [
            pc.binary_join_element_wise(
                pa.scalar(name, text), rows[:count], pa.scalar(", row ", text)
            )
            for name, count in zip(names, counts, strict=True)
        ]
        return pa.chunked_array(parts, text)

    def hashed_places(self) -> tuple[Array, ...]:
        """In a tenth of the time that spelling them takes."""
        files = zip(self._files, np.diff(self._starts).tolist(), strict=True)
        return tuple(
            hashed(np.arange(count), salt_of(int(fingerprint(name)[:16], 16)))
            for name, count in files
        )

    def value(self, name: str) -> Cell:
        """What gives a column's cell as JSON's values, or as bytes."""
        stored = self.table.schema.field(name).type
        if (sent := retyped(stored, for_sending=True)) == stored:
            return lambda column, row: column[row].as_py()
        return lambda column, row: column.slice(row, 1).cast(sent, safe=False)[0].as_py()

    def array(self, name: str) -> Cell:
        """The same as numpy's values, for numbers and lists of them."""
        stored, value = self.table.schema.field(name).type, self.value(name)
        kind = retyped(stored, for_sending=True)
        if kind == stored and pa.types.is_large_list(kind) and is_number(kind.value_type):
            return lambda column, row: column[row].values.to_numpy(
                zero_copy_only=False, writable=True
            )
        while pa.types.is_large_list(kind):
            kind = kind.value_type
        dtype = np.dtype(kind.to_pandas_dtype())
        return lambda column, row: np.array(value(column, row), dtype)[()]
