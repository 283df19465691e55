"""Reads a JSON object a line. Arrow's own reader would take text for dates, and name no line."""

from collections.abc import Iterator
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.sources.annotations import parse_record
from batchwell_service.sources.tabular.file import TableFile


def read_json_lines(file: TableFile, encoding: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each object, and its place."""
    name = file.where
    for number, line in enumerate(file.lines(encoding), 1):
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        where = f"{name}, line {number}"
        if line.startswith("[") or line == "{":
            raise InvalidInput(
                f"{where} is not a JSON object on a line of its own; write one {{...}} a line, "
                "with no list around them"
            )
        yield parse_record(line, where), where
