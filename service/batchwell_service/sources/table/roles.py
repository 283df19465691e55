"""Decides which of a table's columns hold its pictures, labels and captions."""

import re
import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.data.columns import TEXT, as_column, common_type, retyped
from batchwell_service.sources.table.options import TableOptions
from batchwell_service.sources.tabular.file import find_column
from batchwell_service.sources.tabular.inference import typed
from batchwell_service.sources.tabular.tables import Table

_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")


class Roles(NamedTuple):
    types: dict[str, pa.DataType]  # of all columns that the files have
    picture: str | None
    label: str | None
    caption: str | None
    further_pictures: list[str]


def find_roles(tables: Sequence[Table], options: TableOptions, wants_pictures: bool) -> Roles:
    first, types = tables[0], _common_types(tables)
    names = [*types, *partitions(tables)]

    def column(option: str, wanted: Sequence[str], among: Sequence[str]) -> str | None:
        if (found := find_column(wanted, among)) is None and getattr(options, option):
            raise InvalidInput(
                f"{first.file.where} has no column {wanted[0]!r}; for {option!r}, "
                f"{suggest(wanted[0], names)}"
            )
        return found

    inside = [name for name in types if _holds_pictures(first, name, types[name], options)]
    picture = column("image_field", options.image_fields, list(types))
    if inside and not options.image_field and picture not in inside:
        picture = find_column(options.image_fields, inside) or (
            inside[0] if len(inside) == 1 else None
        )
    if not wants_pictures and (inside or options.images or options.image_field):
        raise InvalidInput(
            f"{first.file.where} has pictures in {picture or [*inside, 'a column'][0]!r}; add a "
            "recipe, such as {type: image, size: 224}"
        )
    if wants_pictures and not (picture and _may_name_pictures(types[picture], picture in inside)):
        raise InvalidInput(
            f"{first.file.where} has no column of pictures or their paths (found: "
            f"{', '.join(names[:20])}); name it in 'image_field', or remove the recipe to get the "
            "rows"
        )
    picture = picture if wants_pictures else None
    others = [name for name in names if name != picture and name not in inside]
    declared = [name for name in types if first.feature(name).get("_type") == "ClassLabel"]
    label = column(
        "label_field", options.label_fields, others if not options.label_field else names
    )
    label = label or (declared[0] if len(declared) == 1 else None)
    caption = column("caption_field", options.caption_fields, others) if wants_pictures else None
    return Roles(types, picture, label, caption, [name for name in inside if name != picture])


def _holds_pictures(table: Table, name: str, kind: pa.DataType, options: TableOptions) -> bool:
    if pa.types.is_struct(kind) and "bytes" in kind.names:
        return bool(table.feature(name).get("_type", "Image") == "Image")
    named = options.image_fields[: 1 if options.image_field else -3]  # an id in bytes is no picture
    return bool(kind == pa.large_binary() and find_column(named, [name]))


def _may_name_pictures(kind: pa.DataType, is_inside: bool) -> bool:
    has_path = pa.types.is_struct(kind) and "path" in kind.names
    return bool(is_inside or has_path or kind == TEXT or pa.types.is_integer(kind))


def _common_types(tables: Sequence[Table]) -> dict[str, pa.DataType]:
    first = tables[0]
    for table in tables:
        if len(set(table.schema.names)) < len(table.schema.names):
            raise InvalidInput(f"{table.file.where} has two columns of one name; rename one")
        if odd := set(table.schema.names) ^ set(first.schema.names):
            raise InvalidInput(
                f"{first.file.where} and {table.file.name!r} differ in the column {min(odd)!r}; "
                "name the files of one table in 'path'"
            )
    types = {}
    for name in first.schema.names:
        kinds = {retyped(table.schema.field(name).type): table for table in tables}
        if (kind := common_type(kinds)) is None:
            (a, one), (b, other), *_ = kinds.items()
            raise InvalidInput(
                f"the column {name!r} is {a} in {one.file.where} and {b} in {other.file.name!r}; "
                "save them with one type"
            )
        types[name] = kind
    return types


def partitions(tables: Sequence[Table]) -> dict[str, Any]:
    """Columns that are written in folders' names, as in label=cat/: a value for each file."""
    found = [dict(_PARTITION.findall(table.file.name)) for table in tables]
    names = [name for name in found[0] if name not in tables[0].schema.names]

    def value(written: str | None) -> str | None:
        is_gap = written in (None, "__HIVE_DEFAULT_PARTITION__")
        return None if is_gap else urllib.parse.unquote(str(written))

    return {
        n: typed(as_column(pa.array([value(each.get(n)) for each in found], TEXT))) for n in names
    }
