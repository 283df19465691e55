"""The `classes` option of sources and recipes."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import pydantic

from batchwell_service.base.spelling import composed
from batchwell_service.base.text import read_text


def _class_names(value: Any, info: pydantic.ValidationInfo) -> Any:
    if isinstance(value, str):
        lines = read_text(Path((info.context or {}).get("folder", ""), Path(value).expanduser()))
        value = [name for line in lines.splitlines() if (name := line.strip())]
    if not isinstance(value, list | tuple):
        return value
    if any(type(name) not in (str, int) for name in value):
        raise ValueError("it should list names; put one such as true or 1.5 in quotes")
    names = [str(name) for name in value]
    for name, count in Counter(map(composed, names)).most_common(1):
        if count > 1:
            raise ValueError(f"it lists {name!r} twice; keep one")
    return names or None


# The type of a `classes` option: the names, or a text file with one on each line.
ClassNames = Annotated[tuple[str, ...] | None, pydantic.BeforeValidator(_class_names)]
