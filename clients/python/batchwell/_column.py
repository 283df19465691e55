"""Fetches a column, page by page."""

import dataclasses
import itertools
from typing import Any

import msgpack
import numpy as np

from batchwell._connection import Connection
from batchwell.wire.batch import DTYPES
from batchwell.wire.errors import WireError
from batchwell.wire.messages import Request


def fetch_column(connection: Connection, request: Request) -> Any:
    parts: list[Any] = []
    position, rows = 0, 1
    while position < rows:
        rows, values = _parse(
            connection.column_page(dataclasses.replace(request, position=position))
        )
        parts.append(values)
        position += len(values)
    is_numbers = isinstance(parts[0], np.ndarray)
    return np.concatenate(parts) if is_numbers else list(itertools.chain.from_iterable(parts))


def _parse(data: bytes) -> tuple[int, Any]:
    try:
        page = msgpack.unpackb(data)
        values = np.frombuffer(page["values"], page["dtype"]) if "dtype" in page else page["values"]
        if len(values) and (isinstance(values, list) or values.dtype.name in DTYPES):
            return int(page["rows"]), values
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise WireError("the gateway's answer is not a page of a column")
