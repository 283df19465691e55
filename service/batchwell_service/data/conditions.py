"""Evaluates a pipeline's `where` with DuckDB, which gets no access to files or the network."""

import json
import re
from collections.abc import Iterator
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.columns import Column, Columns

_SETTINGS: Any = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_OF_THE_MOMENT = re.compile(r"(^|_)(now|today|ago?e?|current|transaction|localtime(stamp)?)(_|$)")
_SELECTED_AT_MOST = {"type", "select_list", "from_table", "aggregate_handling", "cte_map"}


def meets(condition: str, columns: Columns, count: int) -> Array:
    """For each of `count` items, whether the condition is true."""
    with duckdb.connect(config=_SETTINGS) as database:
        database.execute("SET TimeZone = 'UTC'")
        nodes = _checked_nodes(database, condition)
        named = [node["column_names"][0] for node in nodes if node["class"] == "COLUMN_REF"]
        used = {
            found: _without_nan(columns.get(found))
            for name in named
            if (found := columns.find(name))
        }
        if "label" in used and columns.find("class") and any(map(_sets_label_against_text, nodes)):
            used["label"] = columns.get("class")
        unknown = [name for name in named if not columns.find(name)]
        for name in filter(_OF_THE_MOMENT.search, map(str.lower, unknown)):  # such as current_date
            raise columns.unknown(name, "'where'")
        try:
            return _evaluate(database, condition, used, count)
        except duckdb.Error as error:
            raise _explained(error, condition, unknown, columns) from None


def _without_nan(column: Column) -> Column:
    """It means a missing value, and SQL would order it above every number."""
    if pa.types.is_floating(column.type) and pc.any(is_nan := pc.is_nan(column)).as_py():
        return pc.if_else(is_nan, None, column)
    return column


def _sets_label_against_text(node: dict[str, Any]) -> bool:
    """As in label = '2', which means the class of that name, and not the third."""
    operands = list(_nodes([part for key, part in node.items() if key != "class"], is_deep=False))
    has_label = any(str(each.get("column_names")).lower() == "['label']" for each in operands)
    constants = json.dumps([each for each in operands if each["class"] == "CONSTANT"])
    return has_label and ('"VARCHAR"' in constants or '"STRING"' in constants)


def _checked_nodes(database: Any, condition: str) -> list[dict[str, Any]]:
    """Its syntax tree. Refuses what is more than a condition on one row, alike on every machine."""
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
    return nodes


def _nodes(tree: Any, is_deep: bool = True) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict) and "class" in tree:
        yield tree
        if not is_deep:
            return
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(part, is_deep)


def _evaluate(database: Any, condition: str, columns: dict[str, Any], count: int) -> Array:
    rows = database.from_arrow(pa.table(columns or {"row": np.zeros(count, bool)}))
    answer = rows.select(duckdb.SQLExpression(condition))
    if str(answer.types[0]) != "BOOLEAN":
        raise InvalidInput(
            f"'where' gives {answer.types[0]} and not true or false; compare it with a value"
        )
    if len(answers := pa.table(answer).column(0)) != count:
        raise InvalidInput(
            "'where' may look only at one row's columns; remove count(), unnest() and their like"
        )
    return np.asarray(answers.fill_null(False).to_numpy(), bool)


def _explained(
    error: Exception, condition: str, unknown: list[str], columns: Columns
) -> InvalidInput:
    reason = str(error).partition("\n")[0]
    if name := next((name for name in unknown if f'"{name}"' in reason), None):
        quoting = " If it is text, put it in single quotes" if f'"{name}"' in condition else ""
        return InvalidInput(f"{columns.unknown(name, repr('where'))}{quoting}")
    return InvalidInput(
        f"'where' cannot be evaluated ({reason}); correct it. If a column of numbers has text "
        "such as NA in it, write TRY_CAST(column AS DOUBLE). A class's name is in the column "
        "class"
    )
