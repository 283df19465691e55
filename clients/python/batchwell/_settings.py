"""Checks the loader's arguments, so that a mistake is reported where it was made."""

import json
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchwell.wire.errors import InvalidInput

Columns = Sequence[str] | Mapping[str, str] | None


def whole_number(name: str, value: Any, least: int = 0, bits: int = 31) -> int:
    try:
        if not isinstance(value, bool) and least <= operator.index(value) < 1 << bits:
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidInput(
        f"{name} must be a whole number from {least} to 2**{bits} - 1, not {value!r}"
    )


def optional_number(name: str, value: Any, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)


def optional_name(name: str, value: Any) -> str:
    if value is None or (isinstance(value, str) and value):
        return value or ""
    raise InvalidInput(f"{name} must be a name in text, not {value!r}")


def share(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and 0 <= float(value) <= 1:
        return float(value)
    raise InvalidInput(f"{name} must be a share from 0 to 1, not {value!r}")


def seconds(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and float(value) > 0:
        return float(value)
    raise InvalidInput(f"{name} must be a number of seconds above 0, not {value!r}")


def subset_fields(subset: Any) -> dict[str, Any]:
    if subset is None:
        return {}
    if hasattr(subset, "tolist"):
        subset = subset.tolist()
    if not isinstance(subset, Iterable):
        return {"subset_first": whole_number("subset", subset, 1, 63)}
    rows = tuple(whole_number("each row of subset", row, 0, 63) for row in subset)
    if not rows:
        raise InvalidInput("subset is empty; give at least one row, or None for all")
    return {"subset_rows": rows}


def plain_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        text = json.dumps(dict(options or {}), default=lambda v: v.tolist(), allow_nan=False)
    except (TypeError, ValueError, AttributeError):
        raise InvalidInput(
            f"options must be a dict of JSON values, such as {{'augment': False}}, not {options!r}"
        ) from None
    return dict(json.loads(text))


def checked_columns(columns: Any) -> Columns:
    if columns is None or isinstance(columns, Mapping):
        return None if columns is None else dict(columns)
    if isinstance(columns, str) or not isinstance(columns, Sequence):
        raise InvalidInput(f"columns must be a tuple of keys or a dict; write ({columns!r},)")
    return tuple(columns)
