"""What is known of every item without reading any, as Arrow columns that are made on request."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.base.spelling import folded
from batchwell_service.data.index import Texts
from batchwell_service.data.items import Captions

Column: TypeAlias = pa.ChunkedArray
TEXT = pa.large_string()


class Columns:
    def __init__(self, makers: Mapping[str, Callable[[], Any]]) -> None:
        """A maker returns what `as_column` takes."""
        self.makers = dict(makers)

    def find(self, name: str) -> str | None:
        """Its own spelling of the name. As in SQL, case does not count."""
        alike = (each for each in self.makers if folded(each) == folded(name))
        return name if name in self.makers else next(alike, None)

    def unknown(self, name: str, asker: str) -> InvalidInput:
        advice = suggest(name, self.makers) if self.makers else "this source has no columns"
        return InvalidInput(f"{asker} names the unknown column {name!r:.100}; {advice}")

    def get(self, name: str, asker: str = "") -> Column:
        if (found := self.find(name)) is None:
            raise self.unknown(name, asker)
        return as_column(self.makers[found]())


def as_column(values: Any) -> Column:
    """From Arrow's or numpy's array, `Texts`, a list of values, or a tuple of such parts."""
    if isinstance(values, tuple):
        return joined([as_column(part) for part in values])
    if isinstance(values, Texts):
        values = _from_texts(values)
    elif isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        values = pa.array(values)
    elif not isinstance(values, pa.Array | pa.ChunkedArray):
        values = from_values(values.tolist() if isinstance(values, np.ndarray) else list(values))
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def _from_texts(texts: Texts) -> pa.Array:
    array = pa.Array.from_buffers(TEXT, len(texts), [None, *map(pa.py_buffer, texts.buffers())])
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:  # a file's name need not be UTF-8
        return pa.array(map(_as_text, texts), TEXT)
    return array


def from_values(values: Sequence[Any]) -> pa.Array:
    """Values of no one type become text."""
    if any(isinstance(value, Captions) for value in values):
        values = ["\n".join(each) if isinstance(each, Captions) else each for each in values]
    try:
        array = pa.array(values, from_pandas=True)  # which takes NaN for a gap, as pandas means it
        return array.cast(retyped(array.type))
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array(map(_as_text, values), TEXT)


def _as_text(value: Any) -> str | None:
    if value is None or value != value:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode("utf-8", "backslashreplace").decode()


def common_type(types: Iterable[pa.DataType]) -> pa.DataType | None:
    schemas = [pa.schema({"": each}) for each in dict.fromkeys(types)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def joined(parts: Sequence[Column]) -> Column:
    """One after another. Parts of no one type become text."""
    if (kind := common_type(part.type for part in parts)) is None:
        kind, parts = TEXT, [as_text(part) for part in parts]
    chunks = [chunk for part in parts for chunk in part.cast(kind, safe=False).chunks]
    return pa.chunked_array(chunks, kind)


def encoded(column: Column) -> tuple[list[Any], Array]:
    """The different values, in the order of their first rows, and each row's place among them."""
    values, codes = codes_of(column)
    return values.cast(retyped(values.type, for_sending=True)).to_pylist(), codes


def codes_of(column: Column) -> tuple[pa.Array, Array]:
    """As `encoded`, with no object for each value."""
    chunks = column.dictionary_encode(null_encoding="encode").chunks
    if not chunks:
        return pa.nulls(0), np.zeros(0, np.int32)
    return chunks[-1].dictionary, np.concatenate([each.indices.to_numpy() for each in chunks])


def as_text(column: Column) -> Column:
    if not pa.types.is_nested(column.type):
        return column.cast(TEXT)
    return pa.chunked_array([pa.array(map(_as_text, column.to_pylist()), TEXT)])


def retyped(kind: pa.DataType, for_sending: bool = False) -> pa.DataType:
    """One type for all of Arrow's ways to store a thing. No batch can hold a time or a decimal."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return retyped(kind.storage_type, for_sending)
    if types.is_dictionary(kind):
        return retyped(kind.value_type, for_sending)
    if types.is_map(kind):
        kind = pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type}))
    if types.is_struct(kind):
        return pa.struct({each.name: retyped(each.type, for_sending) for each in kind})
    if hasattr(kind, "value_type"):
        return pa.large_list(retyped(kind.value_type, for_sending))
    if kind in (pa.string(), pa.string_view()) or (for_sending and types.is_temporal(kind)):
        return TEXT
    if kind in (pa.binary(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_float16(kind):
        return pa.float32()
    return pa.float64() if for_sending and types.is_decimal(kind) else kind


def is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )
