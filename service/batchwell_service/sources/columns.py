"""A source's columns, with `class`: the name that each label stands for."""

import pyarrow as pa

from batchwell_service.data.columns import TEXT, Column, Columns, as_column
from batchwell_service.sources.base import Source


def columns_of(source: Source) -> Columns:
    columns, facts = Columns(source.lazy_columns()), source.set_facts()
    names = [*facts.get("classes", ()), *facts.get("strays", ())]

    def class_names() -> Column:
        labels = columns.get("label").to_numpy()
        numbers = pa.array(labels, mask=(labels < 0) | (labels >= len(names)))
        return as_column(pa.DictionaryArray.from_arrays(numbers, pa.array(names, TEXT)))

    if names and columns.find("label") and not columns.find("class"):
        columns.makers["class"] = class_names
    return columns
