"""Gives a column of text the type that all of its cells are written in."""

import pyarrow as pa
import pyarrow.compute as pc

from batchwell_service.data.columns import Column

# With a leading zero, or too long for a number to keep its digits, it is a name.
_WHOLE = r"-?(0|[1-9]\d{0,17})"
_DECIMAL = r"-?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]\d{1,3})?"
_WITH_COMMA = _DECIMAL.replace(r"\.", ",")
_THOUSANDS = r"-?[1-9]\d{0,2}(,\d{3})?|0"
_NO_NUMBER = "[nN]a[nN]|-?[iI]nf"


def typed(column: Column, separator: str = ",") -> Column:
    """Where 1,400 or 1.400 may be a whole number or not, the column stays text."""

    def all_match(pattern: str) -> bool:
        chunks = (pc.match_substring_regex(each, f"^(?:{pattern})$") for each in column.chunks)
        return all(pc.all(each, min_count=0).as_py() for each in chunks)

    if column.null_count == len(column):
        return column
    if all_match(_WHOLE):
        return column.cast(pa.int64())
    if separator == ";" and all_match(_THOUSANDS.replace("(,", r"(\.")):
        return column
    if all_match(f"{_DECIMAL}|{_NO_NUMBER}") and not all_match(_NO_NUMBER):
        return column.cast(pa.float64())
    if all_match("true|false|True|False|TRUE|FALSE"):
        return column.cast(pa.bool_())
    if separator != "," and all_match(_WITH_COMMA) and not all_match(_THOUSANDS):
        return pc.replace_substring(column, ",", ".").cast(pa.float64())
    return column
