"""Counts what a scan derives or leaves out, and keeps examples for `batchwell check`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array

_EXAMPLES = 3


def examples(things: Sequence[Any] | Array, describe: Callable[[Any], str] = repr) -> str:
    return ", ".join(map(describe, things[:_EXAMPLES]))


def finding(
    things: Sequence[Any] | Array, what: str, describe: Callable[[Any], str] = repr
) -> list[str]:
    """One notice about these things, or none if there are none."""
    return [f"{len(things)} {what} (such as {examples(things, describe)})"] if len(things) else []


def findings(cases: Mapping[str, Array], describe: Callable[[int], str]) -> list[str]:
    """A notice for each case whose array of booleans holds any."""
    found = (finding(np.flatnonzero(applies), what, describe) for what, applies in cases.items())
    return [notice for notices in found for notice in notices]
