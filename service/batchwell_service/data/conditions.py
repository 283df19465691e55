"""Evaluates a pipeline's `where` with DuckDB, which gets no access to files or the network."""

import json
import re
from collections.abc import Iterator
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.columns import Columns

_SETTINGS: Any = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_OF_THE_MOMENT = re.compile(r"(^|_)(now|today|ago?e?|current|transaction)(_|$)")
_SELECTED_AT_MOST = {"type", "select_list", "from_table", "aggregate_handling", "cte_map"}


def meets(condition: str, columns: Columns, count: int) -> Array:
    """For each of `count` items, whether the condition is true."""
    with duckdb.connect(config=_SETTINGS) as database:
        database.execute("SET TimeZone = 'UTC'")
        named = _named_columns(database, condition)
        used = {found: columns.get(found) for name in named if (found := columns.find(name))}
        try:
            try:
                return _evaluate(database, condition, used, count)
            except duckdb.Error:
                if "label" not in used or not columns.find("class"):
                    raise
                used["label"] = columns.get("class")  # as in label = 'cat'
                return _evaluate(database, condition, used, count)
        except duckdb.Error as error:
            raise _explained(
                error, condition, [n for n in named if not columns.find(n)], columns
            ) from None


def _named_columns(database: Any, condition: str) -> list[str]:
    """Also refuses what is more than a condition on one row, alike on every machine."""
    ((text,),) = database.execute(
        "SELECT json_serialize_sql(?)", [f"SELECT {condition}"]
    ).fetchall()
    parsed, example = json.loads(text), "write a condition such as \"score >= 3 AND site <> 'x'\""
    if parsed["error"]:
        raise InvalidInput(f"'where' is no SQL condition ({parsed['error_message']}); {example}")
    select, nodes = parsed["statements"][0]["node"], list(_nodes(parsed["statements"]))
    if (
        len(parsed["statements"]) > 1
        or not {key for key, value in select.items() if value} <= _SELECTED_AT_MOST
        or select["from_table"]["type"] != "EMPTY"
        or len(select["select_list"]) > 1
        or any(node["class"] in ("SUBQUERY", "WINDOW", "STAR") for node in nodes)
    ):
        raise InvalidInput(f"'where' may look only at one row's columns; {example}")
    if functions := {node["function_name"].lower() for node in nodes if "function_name" in node}:
        query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
        changing = {name for (name,) in database.execute(query).fetchall()}
        for name in sorted(functions):
            if name in changing or _OF_THE_MOMENT.search(name):
                raise InvalidInput(
                    f"'where' calls {name}(), which would choose other rows on each machine; "
                    "write a fixed value, or use 'splits' for a random share"
                )
    return [node["column_names"][0] for node in nodes if node["class"] == "COLUMN_REF"]


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict) and "class" in tree:
        yield tree
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(part)


def _evaluate(database: Any, condition: str, columns: dict[str, Any], count: int) -> Array:
    rows = database.from_arrow(pa.table(columns or {"row": np.zeros(count, bool)}))
    answer = rows.select(duckdb.SQLExpression(condition))
    if str(answer.types[0]) != "BOOLEAN":
        raise InvalidInput(
            f"'where' gives {answer.types[0]} and not true or false; compare it with a value"
        )
    return np.asarray(pa.table(answer).column(0).fill_null(False).to_numpy(), bool)


def _explained(
    error: Exception, condition: str, unknown: list[str], columns: Columns
) -> InvalidInput:
    reason = str(error).partition("\n")[0]
    if name := next((name for name in unknown if f'"{name}"' in reason), None):
        quoting = " If it is text, put it in single quotes" if f'"{name}"' in condition else ""
        return InvalidInput(f"{columns.unknown(name, repr('where'))}{quoting}")
    return InvalidInput(
        f"'where' cannot be evaluated ({reason}); correct it. If a column of numbers has "
        "text such as NA in it, write TRY_CAST(column AS DOUBLE)"
    )
